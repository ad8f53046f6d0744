"""What a command asks for, once what it leaves out has been filled in from the run that it resumes or starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.config import defaults
from sparseloom.config.column_changes import ColumnChange
from sparseloom.config.command import TrainCommand
from sparseloom.config.job import Job
from sparseloom.data import discovery
from sparseloom.data.join_files import parse_join
from sparseloom.errors import InputError
from sparseloom.models.catalog import is_built_in
from sparseloom.repro import environment
from sparseloom.training import refit, resume
from sparseloom.training.daily.calendar import as_texts, names_days
from sparseloom.training.daily.columns import flags as column_flags
from sparseloom.training.inputs import input_paths
from sparseloom.training.state import RunState
from sparseloom.training.warm_start import WarmStart


@dataclass(frozen=True, kw_only=True)
class Request:
    """A command with its gaps filled in. No data has been read yet."""

    command: TrainCommand
    job: Job
    """The settings in force. A resumed run's are resolved, and a new run's are still open."""
    data: Any
    valid: Any
    given: dict[str, Any]
    """The flags that the run's commands have given, this one's included."""
    relative_paths: dict[str, str]
    """As `RunState.relative_paths`."""
    previous: RunState | None = None
    """The run that is resumed."""
    step: int = 0
    """The step that it has come to."""
    warm_start: WarmStart | None = None
    """The model that a new run starts from."""
    column_changes: Sequence[ColumnChange] = ()
    """Those that it asks for. Some may have been made already."""
    is_search: bool = False
    """Whether it stands for the trials of `tune`. They are new runs whatever the folder holds, and share their data."""

    @property
    def paths(self) -> dict[str, list[str]]:
        """The paths of `data` and `valid`, as `RunState.paths` stores them."""
        folder = self.command.folder
        paths = {"data": input_paths.paths_of(self.data, folder), "valid": input_paths.paths_of(self.valid, folder)}
        return {name: paths[name] for name in paths if paths[name]}


def request_of(command: TrainCommand, *, is_search: bool = False) -> Request:
    """Return what a command is to train, or refuse it."""
    command.flags.check_unset()
    if command.valid is not None and "valid" in command.flags.unset:
        raise InputError("--valid is both given and named in --unset. Leave one out.")

    if is_search or command.folder.head().latest is None:
        request = replace(_new_run(command), is_search=is_search)
    else:
        request = _resumed_run(command, command.folder.manifest("latest"))

    if request.data is None:
        raise InputError("Give the data to train on.")
    if request.job.days is None and names_days(request.data):
        raise InputError("The data's path holds {day}. Say which days to train on, with --days FIRST..LAST.")
    if request.job.days is None and names_days(request.valid):
        raise InputError("--valid holds {day}, which goes with --days and data whose paths hold it too.")
    request.job.check()
    refit.check(request.job, has_valid=request.valid is not None)
    if request.previous:
        refit.check_can_begin(request.job, request.previous.position, command.folder)
    return request


def _new_run(command: TrainCommand) -> Request:
    flags, column_changes, _ = column_flags.take_apart(command, None)
    job = Job.of({name: value for name, value in flags.given().items() if name != "unset"})
    given = resume.flags_so_far({}, flags)

    warm_start = None
    if flags.init_from is not None:
        warm_start = WarmStart(flags.init_from, flags.unset)
        job = warm_start.job_for(job)
        given = warm_start.flags_for(job) | given

    defaults.refuse_unused(job.model, flags)
    return Request(
        command=command,
        job=job,
        data=command.data,
        valid=command.valid,
        given=given,
        relative_paths=_relative_paths(command),
        warm_start=warm_start,
        column_changes=column_changes,
    )


def _resumed_run(command: TrainCommand, latest: Manifest) -> Request:
    flags = command.flags
    folder = command.folder
    previous = RunState.of(latest, folder.path)
    if previous.is_updated:
        raise InputError(
            f"{folder.path} holds a model that was updated after its run, so the run can't be resumed. To go on from "
            "the model, give it as --init-from, with a new --out."
        )
    changes = environment.changes(latest.environment)
    if changes:
        notices.note(f"Since this run was saved, {', '.join(changes)}. Its bits may differ from an unbroken run's.")
    check_is_same_run(command, previous.job)

    asked = column_flags.take_apart(command, previous)
    job = resume.apply_overrides(asked.previous or previous, latest.step, asked.flags, folder.path)
    job = _with_remembered_keep(job, flags, folder)

    stored_paths = input_paths.StoredPaths(previous.relative_paths, folder)
    if "join" not in asked.flags.given():
        job = job.model_copy(update={"join": tuple(map(stored_paths.follow_join, job.join))})
    data = command.data
    if data is None and "data" in previous.paths:
        data = [stored_paths.follow(path) for path in previous.paths["data"]]
    valid = command.valid
    has_valid = bool(previous.valid) or "valid" in previous.paths
    if valid is None and has_valid and "valid" not in flags.unset:
        valid = _stored_valid(previous, stored_paths, folder)

    return Request(
        command=command,
        job=job,
        data=data,
        valid=valid,
        given=column_flags.flags_so_far(previous.given, command, asked),
        relative_paths=stored_paths.ways | _relative_paths(command),
        previous=previous,
        step=latest.step,
        column_changes=asked.changes,
    )


def _relative_paths(command: TrainCommand) -> dict[str, str]:
    joined = [parse_join(join).path for join in command.flags.join]
    return input_paths.from_run_folder([*as_texts(command.data), *as_texts(command.valid), *joined], command.folder)


def check_is_same_run(command: TrainCommand, stored: Job) -> None:
    """Refuse a command that is meant for another kind of run than the folder holds."""
    flags = command.flags
    path = command.folder.path
    was_daily = stored.days is not None
    if was_daily:
        has_daily_data = command.data is None or names_days(command.data)
        is_daily = (flags.days is not None or has_daily_data) and "days" not in flags.unset
    else:
        is_daily = flags.days is not None
    if is_daily != was_daily:
        raise InputError(
            f"{path} holds a run {'with' if was_daily else 'without'} --days. To go on from its model, give it as "
            "--init-from, with a new --out."
        )

    if flags.init_from not in (None, stored.init_from):
        began = f"from {stored.init_from}" if stored.init_from else "afresh"
        raise InputError(
            f"{path} holds a run that began {began}. To start from {flags.init_from}, choose another --out."
        )

    # What a checkpoint names is never imported.
    if command.model_fn is None and not is_built_in(stored.model) and "model" not in flags.model_fields_set:
        raise InputError(
            f"{path} was trained with the model {stored.model}. Give that function again, as model= or --model."
        )


def _with_remembered_keep(job: Job, flags: Job, folder: CheckpointDirectory) -> Job:
    """Return the job with the folder's last --keep, which may be newer than its latest checkpoint's."""
    remembered = folder.head().keep
    if remembered is None or flags.keep is not None or "keep" in flags.unset:
        return job
    return job.model_copy(update={"keep": None if remembered == "default" else remembered})


def _stored_valid(previous: RunState, stored_paths: input_paths.StoredPaths, folder: CheckpointDirectory) -> list[str]:
    """Return the paths of the run's validation data, or refuse to go on without it."""
    advice = "Give --valid again."
    if previous.job.days:
        advice = "Give --valid again, or go on without it by --unset valid."

    paths = [stored_paths.follow(path) for path in previous.paths.get("valid", ())]
    if not paths:
        raise InputError(f"The run in {folder.path} was validated on a table in memory, or a pipe. {advice}")
    if names_days(paths):  # Each day's is looked for with the day.
        return paths
    try:
        discovery.find(paths)
    except discovery.NoFilesError:
        raise InputError(f"The run in {folder.path} was validated on {paths[0]}, which is gone. {advice}") from None
    return paths
