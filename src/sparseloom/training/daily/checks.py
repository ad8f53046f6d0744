"""What a later day is checked for before it is trained on."""

import shlex
from collections.abc import Collection

from sparseloom import notices
from sparseloom.data.contents import Contents
from sparseloom.data.features.feature import Feature
from sparseloom.data.joins import source_columns
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.runtime.metrics import score_key
from sparseloom.training.state import Day, RunState

_COLUMNS_NAMED = 20
_TOO_MANY_TO_MISS = 20
"""By chance, none of this many expected examples would come on one day in 500 million."""
_ENOUGH_TO_DOUBT = 100
"""Rows. In fewer, a sparse column may well be blank."""


def check_both_classes(schema: Schema, day: Day, contents: Contents) -> None:
    """Refuse a day without positives, or without negatives, where the model expects many. A log has failed."""
    for label, labelled in zip(schema.labels, contents.labelled, strict=True):
        mean_label = day.scores.get(score_key("mean_label", label.name, len(schema.labels)))
        mean_prediction = day.scores.get(score_key("mean_prediction", label.name, len(schema.labels)))
        if mean_label not in (0, 1) or mean_prediction is None:
            continue
        expected = labelled * abs(mean_prediction - mean_label)
        if expected >= _TOO_MANY_TO_MISS:
            missing = "negatives" if mean_label else "positives"
            raise InputError(
                f'"{label.name}" has no {missing} in the {labelled:,} rows of {day.day}, where about {expected:,.0f} '
                f"would be usual. Mend the day's log, pass --skip-days {day.day}, or if it is right, "
                f"--accept-days {day.day} or --publish-anyway."
            )


def warn_of_blank_columns(state: RunState, day: Day) -> None:
    """Name the columns that have had values, and have none on this day."""
    gone_blank = [name for name in day.blank_columns if name not in state.guesses.unsettled]
    if gone_blank and state.days and day.rows >= _ENOUGH_TO_DOUBT:
        names = ", ".join(f'"{name}"' for name in gone_blank[:_COLUMNS_NAMED])
        notices.warn(f"{names} is blank in every row of {day.day}. Check the log. Its ids don't age by this day.")


def check_has_columns(state: RunState, source: Source) -> None:
    """Refuse a day that lacks a column, and say how to go on without it."""
    schema = state.encoding
    try:
        schema.for_training(source)
    except InputError as error:
        missing = [name for name in schema.columns if not all(reader.has(name) for reader in source.readers)]
        needing = [feature.name for feature in schema.column_features if _needs(feature, missing, schema)]
        names = [*(name for name in missing if name in (*needing, state.job.time, state.job.group))]
        names += [
            feature.name for feature in schema.features if feature.name in needing and feature.column not in missing
        ]
        if not names:
            raise
        advice = f"If it is gone for good, pass --drop-columns {shlex.quote(','.join(names))}."
        new = _new_columns(state, source)
        if len(new) == len(names) == 1:
            advice += (
                f' If it has been renamed to "{new[0]}", pass --add-columns {shlex.quote(f"{new[0]}={names[0]}")}.'
            )
        elif new:
            advice += " If it has been renamed, pass --add-columns NEW=OLD."
        raise InputError(f"{error} {advice}") from None


def _needs(feature: Feature, columns: Collection[str], schema: Schema) -> bool:
    """Return whether a feature is made from any of these columns of the data."""
    history = next((history for history in schema.histories if history.name == feature.name), None)
    return any(
        name in columns for name in source_columns(schema.joins, history.columns if history else [feature.column])
    )


def _new_columns(state: RunState, source: Source) -> list[str]:
    source.discover()
    known = {name.casefold() for name in (*state.known_columns, *state.encoding.columns)}
    known |= {name.casefold() for name in state.given.get("ignore", ())}
    present = {name.casefold(): name for reader in source.readers for name in reader.columns}
    return [name for folded, name in present.items() if folded not in known]


def note_new_columns(state: RunState, source: Source, day: str) -> None:
    """Name the columns that the run has never had, and remember them so that it is said once."""
    new = _new_columns(state, source)
    if not new:
        return

    names = ", ".join(f'"{name}"' for name in new[:_COLUMNS_NAMED])
    more = f" and {len(new) - _COLUMNS_NAMED:,} more" if len(new) > _COLUMNS_NAMED else ""
    notices.note(
        f"{day} has the new column(s) {names}{more}, which the model leaves out. To learn from them, pass "
        f"--add-columns {shlex.quote(','.join(new[:_COLUMNS_NAMED]))} with the next day."
    )
    state.known_columns += new
