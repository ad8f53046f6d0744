"""Whether a day's feed is plainly broken, going by its `drift` and that of the days before.

A false alarm stops a nightly job, so each test compares with the lowest of what could be called usual. A day that has
been accepted is among those, and so a lasting change is asked about once.
"""

import math
import shlex
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sparseloom import notices
from sparseloom.config.job import Job
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError, RejectedModelError
from sparseloom.training.daily import drift
from sparseloom.training.daily.calendar import Period, span
from sparseloom.training.state import Day, RunState

_FEW_ROWS = 1 / 7
"""As a share of the usual. It takes in a tenth of a day that is itself somewhat busy."""
_NEW_LEVEL = 1 / 3
"""A day that was trained on with less than this share of its usual rows lowers what the next is held to."""
_ENOUGH_ROWS = 100
"""Where fewer are usual, their number says little."""

_FEW_VALUES = 1 / 10
"""As a share of the rows that usually have a value."""
_SPARSE = 0.2
"""A column with a value in a lesser share of the rows may come and go, as a campaign does."""
_DAYS_OF_A_STEADY_COLUMN = 7
_ENOUGH_VALUES = 30
_ENOUGH_SPARSE_VALUES = 100

_SKILL_LEFT = 1 / 3
_BEYOND_CHANCE = 4
_BELOW_CHANCE = 2
"""Both in standard errors."""
_COLUMNS_NAMED = 8


class _GoneBlank(NamedTuple):
    column: str
    blank: float
    usual: float


def is_accepted(job: Job, period: Period) -> bool:
    """Return whether the command overrules the day's checks."""
    spans = [span(days, period.hourly) for days in job.accept_days]
    return job.publish_anyway or any(first <= period <= last for first, last in spans)


def check(state: RunState, day: Day, schema: Schema, blank_on: Callable[[Day], Mapping[str, float]]) -> None:
    """Refuse a day with far too few rows, or with a column gone blank. Either way, its drift lists what was found.

    `blank_on` measures the `Drift.blank` of an earlier day, in case the run has stored none.
    """
    assert day.drift is not None
    gone_blank = list(_gone_blank(state, day, schema, blank_on))
    faults = [*_too_few_rows(state, day), *map(_describe, gone_blank)]
    day.drift.alerts += faults
    if not faults or day.accepted:
        return

    named = "; ".join(faults[:_COLUMNS_NAMED])
    if len(faults) > _COLUMNS_NAMED:
        named += f"; and so are {len(faults) - _COLUMNS_NAMED:,} more"
    labels = {label.name for label in schema.labels}
    droppable = [found.column for found in gone_blank if found.column not in labels]
    drop = ""
    if 0 < len(droppable) <= _COLUMNS_NAMED:
        drop = f" If a column is gone for good, pass --drop-columns {shlex.quote(','.join(droppable))}."
    raise InputError(
        f"The feed of {day.day} looks broken, so it was not trained on: {named}. Mend it and run this again, leave it "
        f"out with --skip-days {day.day}, or if it is right, pass --accept-days {day.day}.{drop}"
    )


def check_labels(state: RunState, day: Day, look_shuffled: Callable[[int], bool]) -> None:
    """Look for labels that the model can no longer predict, as when they are shuffled or inverted.

    A small day can look so by chance, so this refuses the day only under --require. No score of the new model would
    show it: that learns inverted labels as readily as true ones. `look_shuffled` tests the label at a given place.
    """
    assert day.drift is not None
    faults = list(_unpredicted_labels(state, day, look_shuffled))
    day.drift.alerts += faults
    if not faults or day.accepted:
        return
    if state.job.require:
        raise refusal(day, f"{'; '.join(faults)}. Its labels may be shuffled or inverted")
    notices.warn(f"On {day.day}, {'; '.join(faults)}. Check its labels. With any --require, such a day is refused.")


def refusal(day: Day, reason: str) -> RejectedModelError:
    """Return the error for a day that fails --require before it is trained on."""
    return RejectedModelError(
        f"{day.day} was not trained on or published, as on its rows {reason}. Mend it and run this again, leave it out "
        f"with --skip-days {day.day}, or if it is right, pass --accept-days {day.day}."
    )


# Rows.


def _too_few_rows(state: RunState, day: Day) -> Iterator[str]:
    usual = day.drift.usual_rows if day.drift else None
    if usual is None:
        return
    period = Period.parse(day.day)
    least: float = usual
    if period.hourly:  # A quiet night may begin or end an hour sooner, as when the clocks change.
        for neighbour in (period.preceding(), period.following()):
            of_neighbour = drift.usual_rows(state, neighbour)
            least = least if of_neighbour is None else min(least, of_neighbour)
    least *= _level(state, period)
    if least >= _ENOUGH_ROWS and day.rows <= _FEW_ROWS * least:
        yield f"it has {day.rows:,} rows, where {usual:,} are usual"


def _level(state: RunState, period: Period) -> float:
    """Return the share of their usual rows that the days have come down to, or 1.

    An hourly feed can fail unnoticed in a quiet night. So once a weekend would be known, its level must be accepted.
    """
    last = next((day for day in reversed(state.days) if not day.skipped), None)
    if not (last and last.drift and last.drift.usual_rows and last.rows < _NEW_LEVEL * last.drift.usual_rows):
        return 1.0
    week_ago = drift.days_before(period, 7)
    if period.hourly and week_ago in drift.recent_rows(state) and not any(day.accepted for day in state.days):
        return 1.0
    return last.rows / last.drift.usual_rows


# Blanks.


def _gone_blank(
    state: RunState, day: Day, schema: Schema, blank_on: Callable[[Day], Mapping[str, float]]
) -> Iterator[_GoneBlank]:
    assert day.drift is not None
    blanks = day.drift.blank
    suspects = {
        name: column
        for name, column in _fed_columns(schema, state.job).items()
        if blanks.get(name, 0.0) >= 1 - _FEW_VALUES
    }
    if not suspects:
        return

    period = Period.parse(day.day)
    cycle_ago = drift.days_before(period, 1 if period.hourly else 7)
    with_rows = [earlier for earlier in state.days if earlier.rows]
    earlier_days = [(earlier, earlier.drift.blank) for earlier in with_rows if earlier.drift]
    if with_rows and not earlier_days:
        earlier_days = [(with_rows[-1], dict(blank_on(with_rows[-1])))]

    named = set()
    for name, column in suspects.items():
        blank = blanks[name]
        if column in named:
            continue
        usual, enough = _usual_share_filled(name, earlier_days, cycle_ago)
        rows_seen = sum(earlier.rows for earlier, shares in earlier_days if name in shares)
        if usual * min(day.rows, rows_seen) >= enough and 1 - blank <= _FEW_VALUES * usual:
            named.add(column)
            yield _GoneBlank(column, blank, 1 - usual)


def _fed_columns(schema: Schema, job: Job) -> dict[str, str]:
    """Return the features and labels that come from the feed, each with its column there."""
    exempt = {history.name for history in schema.histories}
    if job.allow_unmatched:
        exempt |= {column for join in schema.joins for column in join.columns}
    columns = {
        feature.name: feature.column
        for feature in schema.column_features
        if not {feature.name, feature.column} & exempt
    }
    return columns | {label.name: label.name for label in schema.labels}


def _usual_share_filled(name: str, days: Sequence[tuple[Day, dict[str, float]]], cycle_ago: str) -> tuple[float, int]:
    """Return the share of rows in which a column is expected to have a value, and how many it takes to miss them."""
    filled = {day.day: 1 - blanks[name] for day, blanks in days if name in blanks}
    if not filled:
        return 0.0, _ENOUGH_VALUES
    shares = list(filled.values())
    usual = min(statistics.median_low(shares), shares[-1], filled.get(cycle_ago, 1.0))
    if usual >= _SPARSE:
        return usual, _ENOUGH_VALUES
    is_steady = len(shares) >= _DAYS_OF_A_STEADY_COLUMN
    return (min(shares) if is_steady else 0.0), _ENOUGH_SPARSE_VALUES


def _describe(found: _GoneBlank) -> str:
    rows = "every row" if found.blank == 1 else f"{found.blank:.1%} of the rows"
    return f'"{found.column}" is blank in {rows}, where up to {found.usual:.1%} is usual'


# Labels.


def _unpredicted_labels(state: RunState, day: Day, look_shuffled: Callable[[int], bool]) -> Iterator[str]:
    assert day.drift is not None
    for place, label in enumerate(state.encoding.labels):
        today = day.drift.labels.get(label.name)
        if today is None or today.skill is None or today.mean is None:
            continue
        usual = _usual_skill(state, label.name)
        examples = day.rows * (1 - day.drift.blank[label.name])
        is_binary = label.task == "binary"
        # For a binary label this is Mann and Whitney's. For a number it is a bound.
        error = 1 / math.sqrt(3 * examples * today.mean * (1 - today.mean)) if is_binary else 2 / math.sqrt(examples)
        if today.skill >= min(_SKILL_LEFT * usual, usual - _BEYOND_CHANCE * error):
            continue
        # Weather or a campaign can bring a sound day down to chance, but then its labels still go with its features.
        is_below_chance = today.skill < -_BELOW_CHANCE * error
        if not (is_below_chance or look_shuffled(place)):
            continue
        if is_binary:
            was = f", where {(usual + 1) / 2:.3f} is usual" if usual else ""
            yield f'the served model\'s AUC for "{label.name}" is {(today.skill + 1) / 2:.3f}{was}'
        elif usual:
            yield f'the served model\'s R² for "{label.name}" is {today.skill:.3f}, where {usual:.3f} is usual'


def _skills_on(days: Sequence[Day], label: str) -> list[float]:
    figures = [day.drift.labels.get(label) for day in days if day.drift]
    return [of_label.skill for of_label in figures if of_label and of_label.skill is not None]


def _usual_skill(state: RunState, label: str) -> float:
    """Return the skill of the recent days, or if it is lower, of those from the last one that had an alert.

    On a run's second day, it is what the first was judged by, or else 0.
    """
    skills = _skills_on(state.days, label)
    if skills:
        alerted = max((place for place, day in enumerate(state.days) if day.drift and day.drift.alerts), default=0)
        since_alert = _skills_on(state.days[alerted:], label) or skills
        return max(min(statistics.median_low(skills), statistics.median_low(since_alert)), 0.0)
    judged = state.position.on_last_batches or state.position.best
    if judged is None or judged.insight is None:
        return 0.0
    return max(drift.skills_of(judged.scores, judged.insight, len(state.encoding.labels)).get(label, 0.0), 0.0)
