"""How a column of times is written, as far as a sample from all over the data shows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Ints
from sparseloom.data.bad_rows import Locate, column_errors, shown
from sparseloom.data.cells.arrow_text import as_large_text, is_text, matches
from sparseloom.data.cells.numbers import single_values, to_numbers
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.cells.times import AMBIGUOUS, BLANK, SECOND, UNREADABLE, Digits
from sparseloom.data.features.time import TimeColumn
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.options import DateOrder
from sparseloom.data.profiling.sample import share, without_words
from sparseloom.errors import InputError

_NEARLY_ALL = 0.98
_PLAUSIBLE_SECONDS = (3e8, 4.2e9)
"""From 1979 to 2103. Numbers that would be other times count something else."""
_DATE_IN_NUMBERS = r"^\W*([A-Za-z]+\W+|\d\d?:[\d:]+( ?[AaPp][Mm])?,? )?\d\d?[-/.] ?\d\d?[-/.] ?\d\d"
_MAY_BEGIN_WITH_YEAR = r"^\W*\d\d-\d\d-\d\d(\D|$)"
_DATE_WITH_DOTS = r"\d\. ?\d\d?\. ?\d\d"
_MAY_BE_A_DATE = r"\d[-/.年]\d+[-/.月]|[A-Za-z]{3}.*\d\d"
_CELLS_MATCHED = 64
_ROUNDED = r"^\d([.,]\d{1,5})?E\+1\d$"
_READINGS_OF_NUMBERS: tuple[Digits | None, ...] = ("YYYYMMDDHH", None, "YYMMDDHH", "YYMMDD")
"""In the order that they are tried. 2026032514 would also do for seconds since 1970, and 20101012 for YYMMDDHH."""
_MOST_NUMBERS_TRIED = 4096


def settle_time(declared: TimeColumn, sample: Sequence[Chunk], locate: Locate) -> tuple[TimeColumn, Ints]:
    """Return a time column with what one value can't tell, and the sample's instants that can be read by it.

    Raises:
        InputError: If the sample has no time, or doesn't tell days from months.
    """
    parts = []
    for chunk in sample:
        with column_errors("time", declared.name, chunk, locate) as cells:
            cells = single_values(cells)
            parts.append(cells if _is_stored_time(cells) else as_large_text(cells))

    column = declared
    texts = [part for part in parts if is_text(part.type)]
    if texts:
        text = pa.concat_arrays(texts).unique()
        _check_not_rounded(declared.name, text)
        if len(texts) == len(parts):
            column = _with_reading_of_numbers(column, text)
        if not column.is_ordinal:
            column = _with_order(column, text.filter(matches(text, _DATE_IN_NUMBERS)))

    instants = np.concatenate([column.read(part) for part in parts])
    if (instants == BLANK).all():
        raise InputError(f'--time names "{declared.name}", which is blank in all the rows that were looked at.')
    if (instants <= AMBIGUOUS).all():  # Then it is no bad row, but the wrong column.
        example = next(cell for part in parts for cell in part.filter(column.read(part) != BLANK))
        raise InputError(
            f'--time names "{declared.name}", which holds no dates, times or numbers that can be read. One cell is '
            f'"{shown(example)}". Name another column, or write times as 2026-12-31 23:59:00.'
        )
    return column, instants[instants > AMBIGUOUS]


def find_dates(name: str, cells: pa.Array, rules: CellRules, order: DateOrder | None) -> TimeColumn | None:
    """Return how to read a sample's text as dates, or None unless nearly all of it is. Numbers don't count as such."""
    column = TimeColumn(name=name, order=order, rules=CellRules(missing_numbers=rules.missing_numbers))
    cells = without_words(cells, (*rules.missing_numbers, "nat"))
    if share(cells[:_CELLS_MATCHED], _MAY_BE_A_DATE) < 0.5:
        return None
    is_date = matches(cells, _MAY_BE_A_DATE) & (column.read(cells) != UNREADABLE)
    if is_date.mean() < _NEARLY_ALL:
        return None
    distinct = cells.unique()
    return _with_order(column, distinct.filter(matches(distinct, _DATE_IN_NUMBERS)))


def _is_stored_time(cells: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type))


def _check_not_rounded(name: str, distinct: pa.Array) -> None:
    rounded = distinct.filter(matches(distinct, _ROUNDED))
    if 2 * len(rounded) > len(distinct):
        raise InputError(
            f'The times in "{name}", such as "{shown(rounded[0])}", have been rounded by a spreadsheet. Export the '
            "column again, as text or as dates."
        )


def _with_reading_of_numbers(column: TimeColumn, distinct: pa.Array) -> TimeColumn:
    """Tell times in digits, counts since 1970 and plain numbers apart, by the reading that suits nearly all."""
    distinct = distinct[:: len(distinct) // _MOST_NUMBERS_TRIED + 1]
    distinct = distinct.filter(column.read(distinct) != BLANK)
    values = to_numbers(distinct).values
    if 2 * np.count_nonzero(~np.isnan(values)) <= len(values):
        return column
    values = values[values > 0]  # 0 and -1 are often written for no time.
    for digits in _READINGS_OF_NUMBERS:
        reading = column.model_copy(update={"digits": digits})
        if len(values) and _suits(reading, values):
            return reading
    return column.model_copy(update={"is_ordinal": True})


def _suits(column: TimeColumn, values: Array) -> bool:
    """Return whether nearly all the numbers are plausible times by this reading, with all its digits."""
    seconds = column.read(pa.array(values)) / SECOND
    is_plausible = (seconds >= _PLAUSIBLE_SECONDS[0]) & (seconds < _PLAUSIBLE_SECONDS[1])
    if column.digits is not None:
        size = len(column.digits)
        is_plausible &= (values >= 10 ** (size - 1)) & (values < 10**size) & (values == np.floor(values))
    return bool(is_plausible.mean() >= _NEARLY_ALL)


def _with_order(column: TimeColumn, dates: pa.Array) -> TimeColumn:
    """Return the column with the order of day and month under which most of the dates exist."""
    if column.order is not None or not len(dates):
        return column
    orders: list[DateOrder] = ["dmy", "mdy"]
    if matches(dates, _MAY_BEGIN_WITH_YEAR).all():
        orders.append("ymd")
    readings = {order: column.model_copy(update={"order": order}).read(dates) for order in orders}
    most = max(np.count_nonzero(instants > AMBIGUOUS) for instants in readings.values())
    best = [order for order in orders if np.count_nonzero(readings[order] > AMBIGUOUS) == most]
    if not most:
        return column
    if len(best) == 1 or matches(dates, _DATE_WITH_DOTS).all():
        return column.model_copy(update={"order": best[0]})

    differs = readings[best[0]] != readings[best[1]]
    example = shown(dates[int(differs.argmax())])
    raise InputError(
        f'The dates in "{column.name}", such as "{example}", can be read in more than one way, and none shows which '
        f"is meant. Pass --date-order {' or '.join(best)}, for the order of day, month and year."
    )
