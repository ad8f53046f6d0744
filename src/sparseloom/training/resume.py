"""The one way to resume: the stored job, with the flags that were given laid over it.

The stored job is resolved: `--lr` has become its optimizer's `lr`, and `--numeric price` that column's `role`. So each
flag is put where resolving would have put it. The result is then compared with the stored job, and a difference is
refused unless the setting's field allows it.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from sparseloom.config import schedules
from sparseloom.config.about import Resume, Unset
from sparseloom.config.features import LIST_ROLES
from sparseloom.config.job import FREE_ON_RESUME, NOT_REMEMBERED, OPTIMIZERS, RATES, SCHEDULES, SETTINGS, Job, flag
from sparseloom.config.roles import ROLES, named_roles
from sparseloom.config.whole_numbers import BUCKETS
from sparseloom.data.cells.ids import SEPARATOR
from sparseloom.data.cells.numbers import word
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.settings import from_dict, to_dict
from sparseloom.training.inputs.input_paths import absolute
from sparseloom.training.state import RunState, differences, shown

_Settings: TypeAlias = dict[str, Any]
"""A job, or a part of one, as JSON's types."""

_BETWEEN_DAYS = frozenset(name for name in SETTINGS if SETTINGS[name].resume is Resume.BETWEEN_DAYS)
_ABOUT_COLUMNS = ("--ignore", "no feature", "--cross", "--join", "--history", "--time")


def apply_overrides(previous: RunState, step: int, flags: Job, folder: Location) -> Job:
    """Return the stored job with a command's flags laid over it, or refuse a change that the run can't take.

    Args:
        previous: The run as its latest checkpoint has it.
        step: The step that it has come to.
        flags: What the command gives.
        folder: The run's folder, for the message.
    """
    stored = previous.job
    changeable = FREE_ON_RESUME | _changeable_now(previous, step, flags)
    if previous.position.refit:  # Its length follows from the first fit, whose last weights are gone.
        changeable = FREE_ON_RESUME - {"epochs", "refit"}
    given = _without_repeats(flags.given(), previous.given, always_kept=changeable if stored.days else FREE_ON_RESUME)

    overlay = _Overlay(previous)
    overlay.unset(flags.unset, changeable)
    overlay.apply(given)
    job = schedules.resolve(Job.of(overlay.settings), last_step=None, previous=stored)

    refused = [*overlay.refused, *_fixed_changes(stored, job, changeable)]
    if refused:
        run = "a run that has begun its --refit," if previous.position.refit else "a run"
        in_place = ""
        if stored.days and any(word in phrase for phrase in refused for word in _ABOUT_COLUMNS):
            in_place = " To change its columns in place, name them in --add-columns or --drop-columns."
        raise InputError(
            f"{folder} holds {run} with other settings: {'; '.join(refused[:6])}. To resume it, leave those out. To go "
            f"on from its model with them, give it as --init-from, with another --out.{in_place}"
        )
    return job


def flags_so_far(earlier: Mapping[str, Any], flags: Job) -> _Settings:
    """Return the flags that a run's commands have given, each with its newest value."""
    newest = {**earlier, **flags.given()}
    forgotten = {*NOT_REMEMBERED, *flags.unset}
    return {name: value for name, value in newest.items() if name not in forgotten}


def _changeable_now(previous: RunState, step: int, flags: Job) -> frozenset[str]:
    """Return the settings that shape the model and may still change, as nothing is half done with them."""
    if previous.job.days:
        return _BETWEEN_DAYS
    changeable = frozenset(schedules.spent(previous.job, step))
    epochs = previous.job.epochs
    adds_epochs = epochs is not None and previous.position.epochs >= epochs and (flags.epochs or 0) > epochs
    if adds_epochs:
        changeable |= {*OPTIMIZERS, *RATES.values()}
    return changeable


def _without_repeats(given: _Settings, earlier: Mapping[str, Any], always_kept: Collection[str]) -> _Settings:
    """Drop what an earlier command said in the same words, since the stored job is what that came to.

    The sections of `columns` stay, and are compared key by key when they are applied.
    """
    return {
        name: value
        for name, value in given.items()
        if name in always_kept or name == "columns" or value != earlier.get(name)
    }


class _Overlay:
    """A stored job's settings, while a command's flags are put into them."""

    def __init__(self, previous: RunState) -> None:
        self._previous = previous
        self.settings: _Settings = previous.job.model_dump(mode="json", exclude=set(NOT_REMEMBERED))
        self.refused: list[str] = []
        """A phrase for each change that is refused, and that the settings themselves wouldn't show."""

    def unset(self, names: Collection[str], changeable: Collection[str]) -> None:
        """Put these settings back to their defaults."""
        earlier = self._previous.given
        for name in names:
            rule = SETTINGS[name].unset if name in SETTINGS else Unset.KEEPS  # --unset also takes `valid`.
            if rule is Unset.REFUSED:
                raise InputError(
                    f"A run that has begun always has its {flag(name)}. Give it a value in place of --unset."
                )
            if name in earlier and name not in changeable:
                self.refused.append(f"{flag(name)} was {shown(earlier[name])} and is now unset")
            elif rule is Unset.RESETS:
                self.settings.pop(name, None)

    def apply(self, given: _Settings) -> None:
        """Put the given flags into the settings. Each step takes out of `remaining` those that it has placed."""
        remaining = dict(given)
        self._apply_features(remaining)
        self._apply_labels(remaining)
        self._apply_optimizers(remaining)
        self._apply_columns(remaining)

        if "join" in remaining:
            remaining["join"] = [absolute(join) for join in remaining["join"]]
        if remaining.get("negative_rate") == 1:
            remaining["negative_rate"] = None
        remaining.pop("unset", None)
        self.settings.update(remaining)

    def _apply_features(self, remaining: _Settings) -> None:
        ignored = set(remaining.get("ignore", ()))
        ignored |= {name for name, role in named_roles(remaining).items() if role == "ignore"}
        features = remaining.pop("features", self.settings["features"])
        stored = self.settings["features"]
        if [name for name in stored if not name.endswith(BUCKETS)] == list(features):
            features = stored
        self.settings["features"] = [name for name in features if name not in ignored]

        if remaining.pop("ignore", None) is not None:
            returning = [name for name in self._previous.given.get("ignore", ()) if name not in ignored]
            if returning:
                self.refused.append(f"--ignore no longer names {', '.join(returning[:8])}")

    def _apply_labels(self, remaining: _Settings) -> None:
        labels = self.settings["labels"]
        for name, section in remaining.pop("labels", {}).items():
            if name in labels:
                labels[name].update(section)
            elif "label" not in remaining:
                remaining["label"] = [*self.settings["label"], name]

        for_all_labels = {key: remaining.pop(key) for key in ("task", "positive") if key in remaining}
        for label in labels.values():
            label.update(for_all_labels)
            if label["positive"]:
                label["positive"] = word(label["positive"])

    def _apply_optimizers(self, remaining: _Settings) -> None:
        """Place the optimizers and the schedules, and then --lr and --dense-lr, each in its optimizer."""
        settings = self.settings
        stored_optimizer = settings["optimizer"]
        for name in OPTIMIZERS:
            if name in remaining:
                settings[name] = merged_optimizer(settings.get(name), remaining.pop(name))
        for name in SCHEDULES:
            if name in remaining:
                settings[name] = _merged(settings.get(name), remaining.pop(name))
        for name, rate in RATES.items():
            if rate in remaining:
                settings[name] = merged_optimizer(settings[name], {"lr": remaining.pop(rate)})
        self._pass_rate_to_columns(stored_optimizer)

    def _pass_rate_to_columns(self, stored_optimizer: _Settings) -> None:
        """Give the job's rate to each column whose own optimizer took its rate from the job's."""
        job_optimizer = self.settings["optimizer"]
        for name, column in self.settings["columns"].items():
            optimizer = column["optimizer"]
            section = self._previous.given.get("columns", {}).get(name, {})
            if optimizer is None or "lr" in section.get("optimizer", {}):
                continue
            is_same_kind = optimizer["name"] == stored_optimizer["name"] == job_optimizer["name"]
            if is_same_kind and optimizer["lr"] == stored_optimizer["lr"]:
                optimizer["lr"] = job_optimizer["lr"]

    def _apply_columns(self, remaining: _Settings) -> None:
        columns = self.settings["columns"]
        about_columns = {name: remaining.pop(name) for name in (*ROLES, "columns") if name in remaining}

        separator = remaining.pop("separator", None)
        for column in columns.values():
            if separator and column["role"] in LIST_ROLES:
                column["separator"] = separator
        for name, section in about_columns.get("columns", {}).items():
            if name in columns:
                self._apply_section(name, section)
        for column in columns.values():
            if column["separator"] == SEPARATOR:
                column["separator"] = None

        for sequence in about_columns.get("sequence", ()):
            self._apply_shared_table(sequence)
        self._apply_roles(named_roles(about_columns))

    def _apply_section(self, name: str, section: _Settings) -> None:
        """Apply a config's `[columns.NAME]`, but for its role."""
        column = self.settings["columns"][name]
        earlier = self._previous.given.get("columns", {}).get(name, {})
        for key, value in section.items():
            may_have_changed = self.settings["days"] and key in _BETWEEN_DAYS
            is_repeat = value == earlier.get(key) and not may_have_changed
            if key == "role" or is_repeat:
                continue
            if key == "optimizer":
                column[key] = merged_optimizer(column[key] or self.settings[key], value)
            elif key == "schedule":
                column[key] = _merged(column[key], value)
            else:
                column[key] = value

    def _apply_shared_table(self, sequence: str) -> None:
        """Apply the TABLE of a `--sequence COLUMN:TABLE`."""
        columns = self.settings["columns"]
        name, _, table = sequence.partition(":")
        if name not in columns or not table:
            return
        owner = next((other for other in columns if other.casefold() == table.casefold()), table)
        columns[name]["table"] = columns.get(owner, {}).get("table") or owner

    def _apply_roles(self, roles: Mapping[str, str]) -> None:
        previous = self._previous
        columns = self.settings["columns"]
        earlier_roles = named_roles(previous.given)
        for name, role in roles.items():
            is_still_doubtful = name in previous.encoding.read_both_ways and name in previous.guesses.roles
            if is_still_doubtful and role == "categorical" and name + BUCKETS not in roles:
                self.refused.append(f'"{name}" was read both as ids and as a quantity, and is now ids alone')
            # A daily run takes a role in place of a guess as its next day begins.
            replaces_guess = previous.job.days and name in previous.guesses.roles and role != "sequence"
            if replaces_guess or role in ("ignore", earlier_roles.get(name)):
                continue
            if name in columns:
                columns[name]["role"] = role
            else:
                self.refused.append(f'"{name}" was no feature and is now {role}')


def _merged(stored: _Settings | None, given: _Settings) -> _Settings:
    """Return an optimizer or a schedule with the given settings. Under the same name, it keeps its others."""
    stored = stored or {}
    name = schedules.name_of(stored | given)
    kept = stored if name == stored.get("name") else {}
    return {**kept, **given, "name": name}


def merged_optimizer(stored: _Settings | None, given: _Settings) -> _Settings:
    """As `_merged`, checked and filled in. If the run has no such optimizer, the comparison will refuse it."""
    merged = _merged(stored, given)
    return to_dict(from_dict(Optimizer, merged)) if stored else merged


def _fixed_changes(stored: Job, job: Job, changeable: Collection[str]) -> list[str]:
    """Return a phrase for each difference that the run can't take."""
    changes = []
    if (job.epochs is None) != (stored.epochs is None):  # That decides how the run ends, so only the number is free.
        changes.append(f"--epochs was {shown(stored.epochs)} and is now {shown(job.epochs)}")
    if _join_keys(job) != _join_keys(stored):  # A joined file may move.
        changes.append(f"--join was {shown(list(stored.join))} and is now {shown(list(job.join))}")
    changes += differences(_fixed_settings(stored, changeable), _fixed_settings(job, changeable))
    return changes


def _join_keys(job: Job) -> list[str]:
    return [join.rpartition(":")[2].casefold() for join in job.join]


def _fixed_settings(job: Job, changeable: Collection[str]) -> _Settings:
    """Return the job's settings without those that may change, for the whole job or for one column."""
    settings = {name: value for name, value in job.to_dict().items() if name not in changeable}
    settings["columns"] = {
        name: {key: value for key, value in column.items() if key not in changeable}
        for name, column in settings["columns"].items()
    }
    return settings
