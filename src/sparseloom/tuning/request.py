"""What a `tune` command asks for, once what it leaves out has been filled in from the search that it resumes."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from sparseloom.config.command import TrainCommand
from sparseloom.config.job import FREE_ON_RESUME, NOT_REMEMBERED, Job, flag
from sparseloom.errors import InputError, missing_extra
from sparseloom.models.catalog import is_built_in
from sparseloom.store.settings import check_int
from sparseloom.training.daily.calendar import names_days
from sparseloom.training.inputs import input_paths
from sparseloom.training.state import shown
from sparseloom.training.trials import SearchLog

TRIALS = 20
MAX_CROSSES = 8
ANEW = "To search afresh, choose another --out."
_MOST_TRIALS = 10_000
_MOST_CROSSES = 64
_SHAPE_A_TRIAL = frozenset(
    {"epochs", "max_steps", "publish_anyway", "require", "mode", "staleness", "join", "allow_unmatched"}
)
"""A run may change these as it resumes. A search can't, or its trials couldn't be compared."""
_FREE = FREE_ON_RESUME - _SHAPE_A_TRIAL
_FORGOTTEN = NOT_REMEMBERED - _SHAPE_A_TRIAL
_CHANGES_NAMED = 6


@dataclass(frozen=True, kw_only=True)
class SearchRequest:
    """A `tune` command with its gaps filled in. No data has been read yet."""

    command: TrainCommand
    """What every trial has in common."""
    num_trials: int
    max_crosses: int
    log: SearchLog | None = None
    """The search that is resumed."""

    @property
    def flags(self) -> dict[str, Any]:
        """The settings for a later command to take over."""
        return _remembered(self.command.flags)


def search_request_of(command: TrainCommand, trials: int | None, max_crosses: int | None) -> SearchRequest:
    """Return what a command is to search, or refuse it."""
    if find_spec("optuna") is None:
        raise missing_extra("tune", "tune")
    if trials is not None:
        trials = check_int("--trials", trials, 1, _MOST_TRIALS)
    if max_crosses is not None:
        max_crosses = check_int("--max-crosses", max_crosses, 0, _MOST_CROSSES)
    command.flags.check_unset()
    _refuse_what_cannot_be_searched(command, max_crosses)

    log = SearchLog.of(command.folder.path)
    if log is not None:
        return _resumed(command, log, trials, max_crosses)
    if command.folder.head().latest is not None:
        raise InputError(f"{command.folder.path} holds a run that is no search, which tune would replace. {ANEW}")
    return SearchRequest(
        command=command,
        num_trials=TRIALS if trials is None else trials,
        max_crosses=MAX_CROSSES if max_crosses is None else max_crosses,
    )


def _refuse_what_cannot_be_searched(command: TrainCommand, max_crosses: int | None) -> None:
    flags = command.flags
    if flags.days is not None or names_days(command.data):
        raise InputError(
            "tune can't go with --days, as a daily run holds no rows out. Tune on a few days' files, with --time or "
            "--valid for the last, and give train --days the flags that it prints."
        )
    if flags.init_from is not None:
        raise InputError("tune can't go with --init-from, as each trial begins with a model of its own. Leave it out.")
    if flags.holdout == 0 and command.valid is None:
        raise InputError("tune compares trials on held-out rows, and --holdout 0 has none. Raise it, or give --valid.")
    if max_crosses and "cross" in flags.model_fields_set:
        raise InputError("tune holds the crosses of --cross fixed, and proposes no others. Leave out --max-crosses.")
    if max_crosses and command.model_fn is not None:
        raise InputError("tune proposes no crosses for a model of your own. Leave out --max-crosses.")


def _resumed(command: TrainCommand, log: SearchLog, trials: int | None, max_crosses: int | None) -> SearchRequest:
    folder = command.folder
    stored_paths = input_paths.StoredPaths(log.relative_paths, folder)
    stored = dict(log.flags)
    if "join" in stored:
        stored["join"] = [stored_paths.follow_join(join) for join in stored["join"]]

    settings = {name: value for name, value in stored.items() if name not in command.flags.unset}
    flags = Job.of(settings | command.flags.given() | {"unset": []})
    changes = _fixed_changes(stored, _remembered(flags))
    if max_crosses not in (None, log.max_crosses):
        changes.append(f"--max-crosses was {log.max_crosses} and is now {max_crosses}")
    if changes:
        named = "; ".join(changes[:_CHANGES_NAMED])
        raise InputError(
            f"{folder.path} holds a search with other settings: {named}. To resume it, leave those out. {ANEW}"
        )
    if command.model_fn is None and not is_built_in(flags.model):  # What a file names is never imported.
        raise InputError(f"{folder.path} was tuned with the model {flags.model}. Give it again, as model= or --model.")

    paths = {}
    for name, given in (("data", command.data), ("valid", command.valid)):
        paths[name] = given
        if given is None and name in log.paths:
            paths[name] = [stored_paths.follow(path) for path in log.paths[name]]
    if log.valid_digest and paths["valid"] is None:
        raise InputError(f"The search in {folder.path} was validated on a table in memory. Give --valid again.")
    return SearchRequest(
        command=replace(command, flags=flags, data=paths["data"], valid=paths["valid"]),
        num_trials=log.num_trials if trials is None else trials,
        max_crosses=log.max_crosses,
        log=log,
    )


def _remembered(flags: Job) -> dict[str, Any]:
    settings = {name: value for name, value in flags.given().items() if name not in _FORGOTTEN}
    if "join" in settings:
        settings["join"] = [input_paths.absolute(join) for join in settings["join"]]
    return settings


def _fixed_changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return a phrase for each flag that differs and mayn't. A refit may be added, but not taken back."""
    free = _FREE - {"refit"} if before.get("refit") else _FREE
    return [
        f"{flag(name)} was {shown(before.get(name))} and is now {shown(now.get(name))}"
        for name in before | now
        if name not in free and before.get(name) != now.get(name)
    ]


def fixed_flags(given: dict[str, Any]) -> dict[str, Any]:
    """Return those of a run's given flags that tell which trial it is."""
    return {name: value for name, value in given.items() if name not in _FREE | NOT_REMEMBERED | {"join"}}
