"""--time: the column that says when an example happened, and the features that follow from it."""

from contextlib import suppress
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.data.bad_rows import BadCell, raise_if_any
from sparseloom.data.cells import times
from sparseloom.data.cells.arrow_text import as_large_text, lower_case, matches
from sparseloom.data.cells.ids import IdColumn
from sparseloom.data.cells.numbers import single_values, to_numbers
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules, numbers_among
from sparseloom.data.cells.times import AMBIGUOUS, BLANK, DAY, HOUR, SECOND, UNREADABLE, Digits
from sparseloom.data.options import DateOrder

TimePart: TypeAlias = Literal["hour", "weekday"]

_THURSDAY = 3
"""The weekday on which 1970 began."""
_LARGEST_COUNT = 2.0**63
_WHOLE_NUMBER = r"^-?(\d{1,18}|[1-8]\d{18})$"
_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


class TimeColumn(BaseModel):
    """How a column of times is read, such as that of --time. A checkpoint's manifest stores these fields by name.

    Each cell is read by its value, so spellings may be mixed. The fields settle what one value can't tell.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    is_ordinal: bool = False
    """Whether it holds plain numbers, such as 1, 2, 3. Those give an order, but no hour or weekday."""
    digits: Digits | None = None
    order: DateOrder | None = None
    rules: CellRules = DEFAULT_RULES

    def instants(self, cells: pa.Array) -> Ints:
        """Return int64s that are in the order of time, or raise a `BadCell`. A missing time is `BLANK`, the least.

        Unless the column `is_ordinal`, they are nanoseconds since 1970 in UTC.
        """
        instants = self.read(cells)
        if instants.min(initial=0) > AMBIGUOUS:
            return instants
        if (instants == AMBIGUOUS).any():
            fault = "in which the day may come first or the month. Write dates as 2026-12-31"
            raise BadCell(instants == AMBIGUOUS, fault, may_be_skipped=False, advice="pass --date-order dmy or mdy")
        raise_if_any(instants == UNREADABLE, self._fault, advice="name words for no time in --missing")
        return instants

    def days(self, cells: pa.Array, is_strict: bool) -> Floats:
        """Return the days since 1970, with NaN for a blank. So is a bad cell, unless the reading `is_strict`."""
        instants = self.instants(cells) if is_strict else self.read(cells)
        return np.where(instants > AMBIGUOUS, instants // SECOND / (DAY // SECOND), np.nan).astype(np.float32)

    @property
    def _fault(self) -> str:
        if self.is_ordinal:
            return "not a number, as the other times are. Fix the row"
        written = f" in the form {self.digits}" if self.digits else ""
        written += f" with the {_ORDER_NAMES[self.order]}" if self.order else ""
        return f"not a date or time{written}. Write it as 2026-12-31 23:59:00"

    def read(self, cells: pa.Array) -> Ints:
        """Return the `instants`, with `UNREADABLE` or `AMBIGUOUS` for a bad cell."""
        cells = single_values(cells)
        if self.is_ordinal:
            return self._ordinals(cells)
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return times.from_stored(cells)
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            return self._from_numbers(cells)

        text = as_large_text(cells)
        if self.rules.missing_numbers == DEFAULT_RULES.missing_numbers:
            instants = times.from_iso(text)
            if instants is not None:
                return instants
        with suppress(pa.ArrowInvalid):
            text[:16].cast(pa.int64())  # Arrow fails slowly, making a message for every cell.
            return self._from_numbers(text.cast(pa.int64()))
        distinct = text.dictionary_encode()
        return self._from_text(distinct.dictionary).take(np.asarray(distinct.indices))

    def _from_text(self, text: pa.Array) -> Ints:
        instants = np.full(len(text), BLANK)
        text = lower_case(text)
        is_given = ~np.asarray(pc.is_in(text, pa.array([*self.rules.missing_numbers, "nat"], text.type)))
        is_whole = is_given & matches(text, _WHOLE_NUMBER)
        is_fraction = is_given & ~is_whole & matches(text, r"^-?\d+([.,]\d+)?(e\+?\d+)?$")
        is_words = is_given & ~is_whole & ~is_fraction

        instants[is_whole] = self._from_numbers(text.filter(is_whole).cast(pa.int64()))
        fractions = pc.replace_substring(text.filter(is_fraction), ",", ".")
        instants[is_fraction] = self._from_numbers(fractions.cast(pa.float64()))
        instants[is_words] = times.from_words(text.filter(is_words), self.order)
        return instants

    def _from_numbers(self, cells: pa.Array) -> Ints:
        values = to_numbers(cells).values
        is_count = np.abs(values) < _LARGEST_COUNT
        counts = np.where(is_count, values, 0)
        wholes = np.floor(counts).astype(np.int64)
        fractions: Array = counts - wholes
        if pa.types.is_integer(cells.type):  # A float would round nanoseconds.
            wholes = np.asarray(cells.fill_null(0)).astype(np.int64)
            fractions = np.zeros(len(cells))
        instants = times.from_numbers(wholes, fractions, self.digits)
        return np.select([self._is_missing(values), is_count], [BLANK, instants], UNREADABLE)

    def _ordinals(self, cells: pa.Array) -> Ints:
        """Return the numbers' float64 bits, rearranged to be in the order of the numbers."""
        rules = self.rules.model_copy(update={"missing_numbers": self._missing_words})
        values, styles = to_numbers(cells, rules=rules)
        bits = (values + 0).view(np.int64)  # Adding 0 makes -0.0 into 0.0.
        ordinals = np.where(self._is_missing(values), BLANK, np.where(bits < 0, BLANK - bits, bits))
        return ordinals if styles is None else np.where(np.isnan(values) & (styles != 0), UNREADABLE, ordinals)

    @property
    def _missing_words(self) -> tuple[str, ...]:
        """Without the numbers, which `to_numbers` would compare as float32s: too coarsely for a time."""
        sentinels = numbers_among(self.rules.missing_numbers)
        return tuple(word for word in self.rules.missing_numbers if word not in sentinels)

    def _is_missing(self, values: Array) -> Array:
        return np.isnan(values) | np.isin(values, list(numbers_among(self.rules.missing_numbers).values()))


def part_name(column: str, part: TimePart) -> str:
    """Return the name of a feature that follows from the time, such as `ts:hour`."""
    return f"{column}:{part}"


def parts_shown_by(instants: Ints) -> tuple[TimePart, ...]:
    """Return the parts that these times have. Dates have no hour, and months no weekday either."""
    if (instants % DAY).any():
        return ("hour", "weekday")
    dates = (instants // DAY).astype("datetime64[D]")
    are_months = (dates == dates.astype("datetime64[M]")).all()
    return () if are_months else ("weekday",)


def write_part(instants: Ints, part: TimePart, out: IdColumn) -> None:
    """Write each instant's hour, from 0 to 23, or its weekday, from 0 for Monday to 6."""
    values = instants // HOUR % 24 if part == "hour" else (instants // DAY + _THURSDAY) % 7
    out.present[:] = instants != BLANK
    out.ids[:] = values * out.present
