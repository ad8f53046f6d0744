"""What a later day is checked for before it is trained on."""

from sparseloom import notices
from sparseloom.data.contents import Contents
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


def note_new_columns(state: RunState, source: Source, day: str) -> None:
    """Name the columns that the run has never had, and remember them so that it is said once."""
    source.discover()
    known = {name.casefold() for name in (*state.known_columns, *state.encoding.columns)}
    known |= {name.casefold() for name in state.given.get("ignore", ())}
    present = {name.casefold(): name for reader in source.readers for name in reader.columns}
    new = [name for folded, name in present.items() if folded not in known]
    if not new:
        return

    names = ", ".join(f'"{name}"' for name in new[:_COLUMNS_NAMED])
    more = f" and {len(new) - _COLUMNS_NAMED:,} more" if len(new) > _COLUMNS_NAMED else ""
    notices.note(
        f"{day} has the new column(s) {names}{more}, which the model leaves out. To learn from them, start a new "
        "run with --init-from."
    )
    state.known_columns += new
