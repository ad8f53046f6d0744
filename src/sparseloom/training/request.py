"""What a command asks for, once what it leaves out has been filled in from the run that it resumes or starts from."""

from dataclasses import dataclass
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config import defaults
from sparseloom.config.job import Job
from sparseloom.data import discovery
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.models.catalog import BUILT_IN, ModelFn
from sparseloom.repro import environment
from sparseloom.training import inheriting, resume
from sparseloom.training.daily.calendar import as_texts, names_days
from sparseloom.training.state import RunState
from sparseloom.training.warm_start import WarmStart


@dataclass(frozen=True)
class Request:
    command: Job
    """The flags that were given."""
    job: Job
    data: Any
    valid: Any
    given: dict[str, Any]
    """As `RunState.given`."""
    paths: dict[str, list[str]]
    """As `RunState.paths`."""
    previous: RunState | None
    """The run that is resumed."""
    step: int
    """The step that it has come to."""
    warm: WarmStart | None
    """The model that a new run starts from."""


def request_of(command: Job, own: ModelFn | None, data: Any, valid: Any, folder: CheckpointDirectory) -> Request:
    """Return what to train. `command` has the flags that were given, and `data` and `valid` are None if left out."""
    command.check_unset()
    if valid is not None and "valid" in command.unset:
        raise InputError("--valid is both given and named in --unset. Leave one out.")

    previous, step = _stored_run(folder)
    warm = None
    if previous is not None:
        _check_is_same_run(previous, command, own, data, folder)
        job = resume.resumed_job(previous, step, command, folder.path)
        job = _with_remembered_keep(job, command, folder)
        given = resume.flags_so_far(previous.given, command)
        if data is None:
            data = previous.paths.get("data")
        if valid is None and previous.valid and "valid" not in command.unset:
            valid = _stored_valid(previous, folder)
    else:
        given = resume.flags_so_far({}, command)
        job = Job.of({key: value for key, value in command.given().items() if key != "unset"})
        if command.init_from is not None:
            warm = WarmStart(command.init_from, command.unset)
            job = warm.job_for(job)
            given = inheriting.flags_for(job, warm.record) | given
        defaults.refuse_unused(job, command)

    if data is None:
        raise InputError("Give the data to train on.")
    if job.days is None and names_days(data):
        raise InputError("The data's path holds {day}. Say which days to train on, with --days FIRST..LAST.")
    job.check()
    stored_paths = {"data": _absolute_paths(data, folder), "valid": _absolute_paths(valid, folder)}
    stored_paths = {key: each for key, each in stored_paths.items() if each}
    return Request(command, job, data, valid, given, stored_paths, previous, step, warm)


def _stored_run(folder: CheckpointDirectory) -> tuple[RunState | None, int]:
    """Return the folder's run, if any, and the step that it has come to."""
    if folder.head().latest is None:
        return None, 0
    manifest = folder.manifest("latest")
    record = RunState.of(manifest, folder.path)
    if changes := environment.changes(manifest.environment):
        notices.note(f"Since this run was saved, {', '.join(changes)}. Its bits may differ from an unbroken run's.")
    return record, manifest.step


def _with_remembered_keep(job: Job, command: Job, folder: CheckpointDirectory) -> Job:
    """Return the job with the folder's last --keep, which may be newer than its latest checkpoint's."""
    remembered = folder.head().keep
    if remembered is None or command.keep is not None or "keep" in command.unset:
        return job
    return job.model_copy(update={"keep": None if remembered == "default" else remembered})


def _check_is_same_run(
    previous: RunState, command: Job, own: ModelFn | None, data: Any, folder: CheckpointDirectory
) -> None:
    stored = previous.job
    was_daily = stored.days is not None
    is_daily = command.days is not None or (was_daily and (data is None or names_days(data)))
    if is_daily != was_daily or (was_daily and "days" in command.unset):
        raise InputError(
            f"{folder.path} holds a run {'with' if was_daily else 'without'} --days. To go on from its model, give it "
            "as --init-from, with a new --out."
        )
    if command.init_from not in (None, stored.init_from):
        began = f"from {stored.init_from}" if stored.init_from else "afresh"
        raise InputError(
            f"{folder.path} holds a run that began {began}. To start from {command.init_from}, choose another --out."
        )
    # What a checkpoint names is never imported.
    if own is None and stored.model not in BUILT_IN and "model" not in command.model_fields_set:
        raise InputError(
            f"{folder.path} was trained with the model {stored.model}. Give that function again, as model= or --model."
        )


def _stored_valid(previous: RunState, folder: CheckpointDirectory) -> list[str]:
    stored = previous.paths.get("valid")
    ways_on = "Give --valid again" + (", or go on without it by --unset valid." if previous.job.days else ".")
    if not stored:
        raise InputError(f"The run in {folder.path} was validated on a table in memory. {ways_on}")
    try:
        discovery.find(stored)
    except discovery.NoFilesError:
        raise InputError(f"The run in {folder.path} was validated on {stored[0]}, which is gone. {ways_on}") from None
    return stored


def _absolute_paths(data: Any, folder: CheckpointDirectory) -> list[str]:
    """Return the data's paths, or nothing for a table in memory or an engine's temporary copy of one."""
    texts = as_texts(data)
    if not all(texts) or any(text.startswith(str(folder.scratch)) for text in texts):
        return []
    return [text if "://" in text else str(files.locate(text).absolute()) for text in texts]
