"""Columns that say where or when a row was logged. No later row has their values, so a model learns nothing of use."""

import re

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array
from sparseloom.data.cells.numbers import to_numbers
from sparseloom.data.cells.rules import MISSING
from sparseloom.data.profiling.sample import ColumnSample, count_distinct, share, without_words

_FEWEST_ROWS = 20
_FIRST_CELLS = 64
_DATE = r"^((19|20)\d\d[-/.]?[01]\d[-/.]?[0-3]\d|\d\d?[-/.]\d\d?[-/.](19|20)\d\d)"
_DATE_IN_WORDS = r"^(\d\d?[-. ]+[A-Za-z]{3,9}|[A-Za-z]{3,9}\.? \d\d?)[-., ]+(19|20)?\d\d$"
_TIMESTAMP = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})[T ]\d\d?:\d\d[-+:.,\d ]*[A-Z]{0,4}$"

_SERIAL_DATES = range(36_526, 55_000)
"""The years 2000 to 2050, as a spreadsheet numbers their days."""
_DAY_NAMES = ("day", "date", "dt", "ds")
_PERIOD_NAMES = (*_DAY_NAMES, "week", "month", "year")
_TIME_NAME = re.compile(r"time|stamp|epoch|date|created|(\b|_)(ts|t|dt|at|when)(\b|_)")
_INDEX_NAME = re.compile(r"unnamed: \d+|_c0|level_0|index|idx|id|#|(row|line)[ _]?(id|no|num|number|index)?")
_ID_NAME = re.compile(r"(user|item|customer|member|account|device|product|movie|sku)s?|.+id")


def plain_name(name: str) -> str:
    """Return a column's name in lower case, and without the type that RecBole adds to it."""
    return re.sub(r":(token|float)(_seq)?$", "", name.lower())


def what_it_holds(name: str, head: ColumnSample, is_partition: bool) -> str | None:
    """Return "timestamps", "dates" or "row numbers" if a column's first rows are that, and otherwise None."""
    name = plain_name(name)
    if is_partition and name in _PERIOD_NAMES:
        return "dates"
    cells = without_words(head.cells, MISSING)
    first = cells[:_FIRST_CELLS]
    if share(first, _TIMESTAMP) > 0.9:
        return "timestamps"
    if (is_partition or name in _DAY_NAMES) and share(first, f"{_DATE}$|{_DATE_IN_WORDS}") > 0.9:
        return "dates"
    # Users who are numbered as they first appear come again on later days.
    if _ID_NAME.fullmatch(name) and not _INDEX_NAME.fullmatch(name):
        return None
    if share(first, r"^-?\d[\d.,]*(e\+\d+)?$") < 0.9:
        return None
    values = to_numbers(cells).values
    if name in _DAY_NAMES and np.mean((values >= _SERIAL_DATES.start) & (values < _SERIAL_DATES.stop)) > 0.9:
        return "dates"
    if _are_times(name, cells, values):
        return "timestamps"
    if len(cells) >= _FEWEST_ROWS and (values == np.floor(values)).all() and _are_row_numbers(name, cells, values):
        return "row numbers"
    return None


def _are_times(name: str, cells: pa.Array, values: Array) -> bool:
    """Tell seconds, or their thousandths, millionths or billionths, since 1970."""

    def are_between(first: float, last: float) -> bool:
        return any(np.mean((values >= first * unit) & (values < last * unit)) > 0.9 for unit in (1, 1e3, 1e6, 1e9))

    if _TIME_NAME.search(name):
        return are_between(3e8, 4.2e9) or share(cells, _DATE + r"[0-2]\d[0-5]\d([0-5]\d)?$") > 0.9
    nearly_all_distinct = len(cells) >= _FEWEST_ROWS and count_distinct(cells) >= 0.8 * len(cells)
    return name != "id" and nearly_all_distinct and are_between(1e9, 2.2e9)


def _are_row_numbers(name: str, cells: pa.Array, values: Array) -> bool:
    steps = np.diff(values)
    if np.mean(steps == 1) >= 0.985:  # They may begin again in each file.
        return True
    if count_distinct(cells) < len(cells):
        return False
    was_filtered = (steps > 0).all()
    was_shuffled = np.ptp(values) < 2 * len(values)
    return bool(was_filtered or was_shuffled or _INDEX_NAME.fullmatch(name))
