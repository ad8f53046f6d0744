"""The rules by which a column's cells are read. They are data, so a stored model keeps those that it was trained by."""

from contextlib import suppress
from functools import cache
from math import isnan

from pydantic import BaseModel, ConfigDict

MISSING = ("", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n")
"""What writers put in place of a number. Like every word for a missing value, these are matched in any ASCII case."""


class CellRules(BaseModel):
    """What training, `predict`, `serve` and an export all apply to one column.

    A checkpoint's manifest stores these fields by name.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    missing_ids: tuple[str, ...] = ()
    """The words that are no id."""
    missing_numbers: tuple[str, ...] = MISSING
    """The words that are no number."""
    normalize: bool = True
    """Whether an accent, a space, a UUID, a timestamp or a decimal zero is one id however it is written or stored."""
    whole_numbers: bool = False
    """Whether the ids are whole numbers, so that 1,013 is 1013. It goes with `normalize`."""
    fold: bool = False
    """Whether ids that differ only in case, width, spacing or final punctuation are one."""
    pad: str | None = None
    """The id that only fills lists up to one length."""
    brackets: str = "[]"
    """The pair that encloses a printed list, or nothing if no text is read as one."""
    units: tuple[str, ...] = ()
    """The spellings, in lower case, of the unit that may stand before or after a number."""


DEFAULT_RULES = CellRules()


@cache
def numbers_among(words: tuple[str, ...]) -> dict[str, float]:
    """Return the words that are numbers, such as the -999 that stands for a missing value, with their values."""
    values = {}
    for word in words:
        with suppress(ValueError):
            value = float(word)
            if not isnan(value):
                values[word] = value
    return values
