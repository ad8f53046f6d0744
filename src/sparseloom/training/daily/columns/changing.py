"""Which of a command's changes a day is to begin with, and the run's state once one of them is made."""

from collections.abc import Sequence
from typing import NamedTuple

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.column_changes import ColumnChange
from sparseloom.config.resolved import check_life_cycle
from sparseloom.config.tower_columns import columns_to_remember
from sparseloom.data import spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.profiling.sample import quoted
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices
from sparseloom.store.backend import Backend
from sparseloom.training.daily.calendar import Period, PlannedDay
from sparseloom.training.daily.carrying import Overlap, carry_rows
from sparseloom.training.daily.columns import dropping, refitting
from sparseloom.training.daily.columns.adding import Addition, tables_of
from sparseloom.training.daily.day_reader import DayReader
from sparseloom.training.inputs import rereading
from sparseloom.training.state import RunState


class Changed(NamedTuple):
    """A change that has been worked out. Nothing has been touched yet."""

    before: RunState
    """The run as it was, but with any new names."""
    after: RunState
    joined: list[rereading.Rejoined]
    overlaps: dict[str, Overlap]

    def carry_buckets(self, backend: Backend) -> None:
        for name, overlap in self.overlaps.items():
            carry_rows(backend, self.after.job.columns[name].table or name, overlap)


def outstanding(change: ColumnChange, state: RunState) -> ColumnChange:
    """Return what is left to do of a change, which is nothing once it has been made. Refuse an unknown column."""
    made = [earlier for earlier in state.column_changes if change.day and earlier.day >= change.day]
    schema = state.encoding
    in_use = {*state.job.columns, *(feature.column for feature in schema.features)}
    targets = {*state.job.label, state.job.weight, state.job.user, state.job.time, state.job.group}
    gone = {name for earlier in state.column_changes for name in earlier.gone}

    was_added = {name for earlier in made for name in earlier.new_names}
    added = [name for name in change.added if name not in in_use and name not in was_added]

    renamed = {}
    for old, new in change.renamed.items():
        if old in in_use or old in schema.columns:
            renamed[old] = new
        elif new not in in_use and new not in was_added:
            raise InputError(
                f'--add-columns would rename "{old}", which is no feature. {choices(old, state.job.columns)}'
            )

    dropped = []
    for name in change.dropped:
        if any(name in earlier.dropped for earlier in made):
            continue
        if name in in_use or (name in targets and name not in gone):
            dropped.append(name)
        elif name not in {*state.known_columns, *gone, *change.gone}:
            raise InputError(f'--drop-columns names "{name}", which is no feature. {choices(name, state.job.columns)}')

    was_refitted = {name for earlier in made for name in earlier.refitted} if change.day else state.standing_refits
    refitted = [name for name in change.refitted if name not in was_refitted and name not in gone - in_use]
    left = {"added": tuple(added), "renamed": renamed, "dropped": tuple(dropped), "refitted": tuple(refitted)}
    return change.model_copy(update=left)


def standing_refits(changes: Sequence[ColumnChange]) -> list[str]:
    """Return what --refit-buckets names without a day."""
    return [name for change in changes if not change.day for name in change.refitted]


def lets_go_at_once(changes: Sequence[ColumnChange], previous: RunState | None, days: Sequence[PlannedDay]) -> bool:
    """Return whether the run is to lose a column before it trains again, so that no file need have that one."""
    if previous is None or previous.today is not None:
        return False
    first = next((str(day.period) for day in days if not day.skipped), None)
    due = [outstanding(change, previous) for change in changes if first and change.day <= first]
    return any(change.dropped or change.renamed for change in due)


def check_can_be_made(
    changes: Sequence[ColumnChange], previous: RunState, days: Sequence[PlannedDay], folder: CheckpointDirectory
) -> None:
    """Refuse a change that the command has no day to begin with. Say if a refit is passed over."""
    begun = previous.today.day if previous.today else ""
    has_new_day = any(not day.skipped and str(day.period) > begun for day in days)
    for change in changes:
        if change.day:
            continue
        left = outstanding(change, previous)
        if not (left.is_empty or has_new_day):
            last = begun or previous.days[-1].day
            advice = previous.undoing(last, folder, *left.as_flags().split(" "))
            raise InputError(
                f"{left.as_flags()} takes effect as a day begins, and the run has come to {last} already. Give it with "
                f"the next day's --days. Or {advice}"
            )
        standing = [name for name in change.refitted if name in previous.standing_refits]
        if standing and has_new_day:
            notices.note(
                f"The buckets of {quoted(standing)} were refitted when --refit-buckets first named them, and stay. To "
                f"refit them again, name the day: --refit-buckets {standing[0]}@{days[-1].period}."
            )


@spread.task
def has_rows(source: Source) -> bool:
    return len(IndexedDataset.head(source, [], 1)) > 0


def work_out(change: ColumnChange, state: RunState, period: Period, reader: DayReader) -> Changed:
    """Return the run as it is to be from a day on, or refuse the change. `reader` is left with that day open."""
    day = str(period)
    change = change.model_copy(update={"day": day})
    reader.close()  # It may have the day's old columns.
    source = reader.source(period, state)

    before = dropping.renamed(state, change.renamed) if change.renamed else state.model_copy()
    after = dropping.dropped(before, change.dropped, source) if change.dropped else before
    if change.added:
        addition = Addition(after, change, source)
        after = addition.apply(reader.paths(period), reader.folder, reader.callbacks, tables_of(before.job))
    if all(feature.role == "position" for feature in after.encoding.features):
        raise InputError("--drop-columns would leave no column to learn from.")
    check_life_cycle(after.job, has_rows=True)

    joined = rereading.rejoined(after.encoding, after.job)
    schema = after.encoding.model_copy(update={"joins": tuple(file.join for file in joined)})
    after = after.model_copy(update={"encoding": schema})
    dataset = reader.open(period, after).dataset

    overlaps: dict[str, Overlap] = {}
    if change.refitted:
        names = list(dict.fromkeys(refitting.bucketed_feature(after, name) for name in change.refitted))
        dataset = rereading.valid_rows(after.job, schema, dataset)
        schema, overlaps = spread.run(refitting.refitted, after, names, dataset, day)

    job = after.job
    names_before = [*state.job.columns, *filter(None, (state.job.time, state.job.group))]
    gone = [name for name in names_before if name not in job.columns and name != job.time]
    gone = [name for name in gone if name != job.group or name in change.dropped]
    unjoined = [join for join in state.job.join if join not in job.join]
    made = change.model_copy(update={"gone": tuple(dict.fromkeys(gone)), "unjoined": tuple(unjoined)})
    has_profiles = after.user_profiles is not None and len(columns_to_remember(schema, "user")) > 1
    remembered = {
        "encoding": schema,
        "column_changes": [*state.column_changes, made],
        "known_columns": list(dict.fromkeys([*state.known_columns, *state.encoding.columns, *schema.columns])),
        "user_profiles": after.user_profiles if has_profiles else None,
    }
    return Changed(before, after.model_copy(update=remembered), joined, overlaps)


def describe(changed: Changed) -> str:
    """Return a sentence that says what has changed."""
    made = changed.after.column_changes[-1]
    old = changed.before.job.columns
    new = changed.after.job.columns
    added = ", ".join(f'"{name}" ({column.role})' for name, column in new.items() if name not in old)
    dropped = [name for name in old if name not in new]
    parts = [f'reads "{old_name}" under the name "{name}"' for old_name, name in made.renamed.items()]
    if added:
        parts.append(f"also reads {added}")
    if dropped:
        parts.append(f"does without {quoted(dropped)}")
    if made.refitted:
        parts.append(f"has new buckets for {quoted(made.refitted)}")
    return f"From {made.day} on, the model {', and '.join(parts or [f'does without {quoted(made.dropped)}'])}."
