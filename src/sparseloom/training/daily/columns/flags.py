"""From a command's flags to the changes that it asks for, and to the flags that are left for the run as it stands.

A nightly script goes on saying what it always said. So a flag about a column that has yet to be added waits in its
change, and one about a column that has gone is passed over.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import permutations
from typing import Any, NamedTuple, TypeAlias

from sparseloom.config.column_changes import CHANGE_FLAGS, ColumnChange
from sparseloom.config.command import TrainCommand
from sparseloom.config.derived import time_parts
from sparseloom.config.histories import items_by_history
from sparseloom.config.job import Job, flag
from sparseloom.config.reading import reader_options, sequence_readings
from sparseloom.config.roles import ROLES
from sparseloom.config.whole_numbers import BUCKETS
from sparseloom.data.features.crosses import cross_name
from sparseloom.data.join_files import SideFile, parse_join
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.fs.files import locate
from sparseloom.training import resume
from sparseloom.training.daily.calendar import Period
from sparseloom.training.inputs.input_paths import absolute
from sparseloom.training.state import RunState

_Settings: TypeAlias = dict[str, Any]

STORED_LISTS = ("fold", "counts", "user_features", "item_features")
"""The settings that list columns, and that a resolved job still has."""
_LISTS = (*ROLES, *STORED_LISTS)
_AT_A_DAY = re.compile(r"(.+)@(\d{4}-\d\d?-\d\d?(?:T\d\d?)?)")


class Asked(NamedTuple):
    """A command, taken apart."""

    flags: Job
    """Without the changes, and without what belongs to them."""
    changes: list[ColumnChange]
    """In the order of their days. Some may have been made already."""
    previous: RunState | None
    """The run to lay `flags` over."""


def take_apart(command: TrainCommand, previous: RunState | None) -> Asked:
    """Return what a command asks of the run `previous`, or for None, of a new one."""
    flags = command.flags
    named = [name for name in CHANGE_FLAGS if getattr(flags, name)]
    if named and not (previous.job.days if previous else flags.days):
        raise InputError(
            f"{flag(named[0])} changes a run with --days in place, and this is a run without. Choose its columns with "
            "--features or --ignore. To keep what another run has learnt, give it as --init-from."
        )
    if not (named or command.column_changes or (previous and previous.column_changes)):
        return Asked(flags, [], previous)

    settings = {name: value for name, value in flags.given().items() if name not in CHANGE_FLAGS}
    changes = [*(change for change in command.column_changes if not _is_past(change, previous))]
    changes += _changes_in(flags, previous)
    changes.sort(key=lambda change: change.day)

    waiting = [_names_to_come(change, flags, previous) for change in changes]
    for index in reversed(range(len(changes))):  # A cross belongs to the last of its columns to come.
        if waiting[index]:
            taken = _take_flags_about(waiting[index], settings, previous)
            changes[index] = changes[index].model_copy(update={"settings": changes[index].settings or taken})

    to_come = {name for names in waiting for name in names}
    if previous is None:
        _go_back_to_first_day(settings, changes, to_come)
        return Asked(Job.of(settings), changes, None)

    if to_come:
        settings.pop("separator", None)
    going = {name for change in changes for name in (*change.dropped, *change.renamed)}
    _pass_over_the_gone(settings, previous)
    _follow_the_run(settings, previous, to_come, going)
    return Asked(Job.of(settings), changes, _without_ignoring(previous, {*to_come, *_ever_added(previous), *going}))


def flags_so_far(earlier: _Settings, command: TrainCommand, asked: Asked) -> _Settings:
    """Do as `resume.flags_so_far` does. What a flag says of an added column comes on top of what it said of others."""
    given = resume.flags_so_far(earlier, command.flags)
    for change in asked.changes:
        for key in given.keys() & earlier.keys() & change.settings.keys() & {*_LISTS, "cross", "history"}:
            has_other_role = {entry for role in ROLES if key in ROLES for entry in change.settings.get(role, ())}
            kept = [entry for entry in earlier[key] if key == "cross" or entry not in has_other_role]
            given[key] = [*(entry for entry in kept if entry not in given[key]), *given[key]]
    return given


def without_later_columns(job: Job, changes: Sequence[ColumnChange], data: Any) -> Job:
    """Return a new run's job, set to ignore those of its first day's columns that are to be added on a later one."""
    later = [name for change in changes for name in _names_to_come(change, job, None)]
    if not later or job.features is not None:
        return job
    options = reader_options(job)
    source = Source(data, options._replace(known=[*options.known, *later]))
    source.discover()
    present = {*source.columns, *(name for join in job.join for name in SideFile(join, options).columns)}
    ignore = dict.fromkeys([*job.ignore, *(name for name in later if name in present)])
    return job.model_copy(update={"ignore": tuple(ignore)})


def _go_back_to_first_day(settings: _Settings, changes: Sequence[ColumnChange], to_come: Collection[str]) -> None:
    """Take out of a new run's settings what later days are to bring, and put back the joins that they end."""
    if "features" in settings:
        settings["features"] = [name for name in settings["features"] if name not in to_come]
    if "ignore" in settings:
        settings["ignore"] = [name for name in settings["ignore"] if name not in to_come]
    joins = [*settings.get("join", ()), *(join for change in changes for join in change.unjoined)]
    later_joins = {join for change in changes if change.day for join in change.settings.get("join", ())}
    if joins:
        settings["join"] = [join for join in dict.fromkeys(joins) if join not in later_joins]
    if any("time" in change.settings for change in changes):
        settings.pop("time", None)
        settings.pop("date_order", None)


def _is_past(change: ColumnChange, previous: RunState | None) -> bool:
    return previous is not None and any(made.day >= change.day for made in previous.column_changes)


def _changes_in(flags: Job, previous: RunState | None) -> list[ColumnChange]:
    """Return a change for each day that the flags name, and one for the names without a day."""
    known = [*previous.job.columns, *previous.known_columns, *_gone(previous)] if previous else []
    spellings = {name.casefold(): name for name in reversed(known)}

    def spelled(name: str) -> str:
        return name if name in known else spellings.get(name.casefold(), name)

    by_day: dict[str, dict[str, Any]] = {}
    for setting, field in zip(CHANGE_FLAGS, ("added", "dropped", "refitted"), strict=True):
        for text in getattr(flags, setting):
            dated = _AT_A_DAY.fullmatch(text)
            name, day = (dated[1], str(Period.parse(dated[2]))) if dated else (text, "")
            fields = by_day.setdefault(day, {"added": {}, "dropped": {}, "refitted": {}, "renamed": {}})
            new, is_renamed, old = name.partition("=")
            if field == "added" and is_renamed and spelled(old) in known:
                fields["renamed"][spelled(old)] = spelled(new)
            else:
                fields[field][spelled(name)] = None

    changes = []
    for day, fields in by_day.items():
        change = ColumnChange(
            day=day,
            added=tuple(fields["added"]),
            renamed=fields["renamed"],
            dropped=tuple(name for name in fields["dropped"] if name not in fields["renamed"]),
            refitted=tuple(fields["refitted"]),
        )
        _check_each_once(change)
        changes.append(change)

    for first, second in permutations(changes, 2):
        for name in set(first.new_names) & set(second.dropped):
            if not (first.day and second.day):
                raise InputError(f'"{name}" is both added and dropped. Say when, each time, as in {name}@2026-01-31.')
    return changes


def _check_each_once(change: ColumnChange) -> None:
    for option, names in (("--add-columns", change.new_names), ("--refit-buckets", change.refitted)):
        for name in names:
            if name in change.dropped:
                raise InputError(f'The column "{name}" is in both {option} and --drop-columns. Name it once.')
    if len(set(change.new_names)) < len(change.new_names):
        raise InputError("--add-columns gives one name to two columns. Name each once.")


def _names_to_come(change: ColumnChange, flags: Job, previous: RunState | None) -> list[str]:
    """Return the names that a change is yet to bring. A new run finds those of its first day by itself."""
    if previous is None:
        first_day, _, _ = (flags.days or "").partition("..")
        return list(change.new_names) if change.day > first_day.strip() else []
    return [name for name in change.new_names if name not in previous.job.columns]


def _take_flags_about(names: Sequence[str], settings: _Settings, previous: RunState | None) -> _Settings:
    """Take what the settings say of some columns out of them, and return it."""
    job = previous.job if previous else Job.of(settings)
    labels = job.label or tuple(job.labels)
    folded = {name.casefold() + suffix for name in names for suffix in ("", BUCKETS)}

    def is_about(*columns: str) -> bool:
        return any(column.casefold() in folded for column in columns)

    taken: _Settings = {}

    def take(key: str, entries: Iterable[Any]) -> None:
        entries = list(entries)
        if entries:
            taken[key] = entries
            settings[key] = [entry for entry in settings[key] if entry not in entries]

    for key in _LISTS:
        take(key, (entry for entry in settings.get(key, ()) if is_about(*_columns_in(key, entry))))
    take("cross", (parts for parts in settings.get("cross", ()) if is_about(cross_name(parts), *parts)))
    take("history", (text for text in settings.get("history", ()) if is_about(*_histories_of(text, labels))))

    sections = settings.get("columns", {})
    taken["columns"] = {name: sections.pop(name) for name in list(sections) if is_about(name)}
    if "separator" in settings:
        taken["separator"] = settings["separator"]
    if previous is None:
        return taken

    time = Job.of({"time": settings.get("time")})
    if job.time is None and time.time and is_about(time.time, *time_parts(time)):
        taken |= {key: settings.pop(key) for key in ("time", "date_order") if key in settings}
    new_joins = [join for join in map(absolute, settings.get("join", ())) if _stored_join(join, job) is None]
    if new_joins:
        taken["join"] = new_joins
    return taken


def _columns_in(key: str, entry: str) -> list[str]:
    return [reading.column for reading in sequence_readings(entry)] if key == "sequence" else [entry]


def _histories_of(text: str, labels: Sequence[str]) -> list[str]:
    return list(items_by_history(Job.of({"history": [text]}), labels))


def _stored_join(join: str, job: Job) -> str | None:
    """Return the run's --join that this one repeats, or that has the same key and a file which is no longer there."""
    if join in job.join:
        return join
    key = parse_join(join).key.casefold()
    with_key = [stored for stored in job.join if parse_join(stored).key.casefold() == key]
    return next((stored for stored in with_key if not locate(parse_join(stored).path).exists()), None)


def _gone(previous: RunState) -> set[str]:
    return {name for change in previous.column_changes for name in change.gone} - previous.job.columns.keys()


def _ever_added(previous: RunState) -> set[str]:
    return {name for change in previous.column_changes for name in change.new_names}


def _pass_over_the_gone(settings: _Settings, previous: RunState) -> None:
    gone = _gone(previous)
    for key in (*_LISTS, "frozen", "features"):
        if key in settings:
            settings[key] = [entry for entry in settings[key] if gone.isdisjoint(_columns_in(key, entry))]
    if "cross" in settings:
        settings["cross"] = [parts for parts in settings["cross"] if gone.isdisjoint([cross_name(parts), *parts])]
    if "history" in settings:
        labels = previous.job.label
        settings["history"] = [text for text in settings["history"] if gone.isdisjoint(_histories_of(text, labels))]
    if "columns" in settings:
        settings["columns"] = {name: section for name, section in settings["columns"].items() if name not in gone}
    if settings.get("group") in gone and previous.job.group is None:
        del settings["group"]
    if settings.get("time") in gone and previous.job.time is None:
        del settings["time"]
        settings.pop("date_order", None)


def _follow_the_run(settings: _Settings, previous: RunState, to_come: Collection[str], going: Collection[str]) -> None:
    """Let each list of columns stand for the run's, whether it is the list from before a change or from after it."""
    stored = previous.job.model_dump(mode="json")
    for key in (*STORED_LISTS, "cross", "history"):
        if key in settings:
            settings[key] = [*stored[key], *(entry for entry in settings[key] if entry not in stored[key])]

    added = _ever_added(previous)
    if "sequence" in settings:  # An added one may have been given a table of its own.
        settings["sequence"] = [
            text for text in settings["sequence"] if added.isdisjoint(_columns_in("sequence", text))
        ]
    if "ignore" in settings:
        settings["ignore"] = [name for name in settings["ignore"] if name not in {*to_come, *added, *going}]
    if "features" in settings:
        listed = set(settings["features"]) - set(to_come)
        plain = {feature.name for feature in previous.encoding.column_features if feature.source is None}
        plain -= {history.name for history in previous.encoding.histories}
        if listed <= {*stored["features"], stored["time"]} and plain <= {*listed, *added, *going}:
            del settings["features"]
    if "join" in settings:
        settings["join"] = _joins_in_force(settings["join"], previous, adds_columns=bool(to_come))
        if settings["join"] == stored["join"]:
            del settings["join"]


def _joins_in_force(given: Sequence[str], previous: RunState, adds_columns: bool) -> list[str]:
    """Return the run's joins, with the new path of any that has moved, and then those given that it doesn't have."""
    job = previous.job
    unjoined = {join for change in previous.column_changes for join in change.unjoined}
    joins = list(job.join)
    given = [absolute(join) for join in given]
    for join in given:
        if join in job.join or join in unjoined:
            continue
        stored = _stored_join(join, job)
        if stored is None and not adds_columns:
            key = parse_join(join).key.casefold()
            stored = next((old for old in job.join if old not in given and parse_join(old).key.casefold() == key), None)
        if stored in joins:
            joins[joins.index(stored)] = join
        elif not adds_columns:
            joins.append(join)
    return joins


def _without_ignoring(previous: RunState, names: Collection[str]) -> RunState:
    """Return the run as if no --ignore had named these columns, so that a later one needn't."""
    if "ignore" not in previous.given:
        return previous
    ignored = [name for name in previous.given["ignore"] if name not in names]
    return previous.model_copy(update={"given": previous.given | {"ignore": ignored}})
