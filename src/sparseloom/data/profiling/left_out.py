"""Columns that say where or when an example was logged. No later example has their values, so they teach nothing.

Dropping a real feature costs far more than keeping a useless one. So a column stays unless its name and its values
agree, or its values leave no doubt. Where files begin plays no part, as the same rows must give the same model however
they are divided.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array
from sparseloom.data.bad_rows import without_bad_cells
from sparseloom.data.cells.ids import to_id
from sparseloom.data.cells.numbers import to_numbers
from sparseloom.data.cells.rules import MISSING
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.profiling.column_names import name_words, plain_name
from sparseloom.data.profiling.sample import ColumnSample, count_distinct, share, without_words

Head: TypeAlias = Callable[[Sequence[str], int], IndexedDataset]
"""Returns a dataset that has these columns, and begins with so many of the data's first examples."""

DATES = "dates"
TIMESTAMPS = "timestamps"
ROW_NUMBERS = "row numbers"

FIRST_EXAMPLES = 2048
_EXAMPLES_SEARCHED_FOR_REPEATS = 1 << 18
_FEWEST_EXAMPLES = 20
_CELLS_MATCHED = 64

_DATE = r"^((19|20)\d\d[-/.]?[01]\d[-/.]?[0-3]\d|\d\d?[-/.]\d\d?[-/.](19|20)\d\d)"
_DATE_IN_WORDS = r"^(\d\d?[-. ]+[A-Za-z]{3,9}|[A-Za-z]{3,9}\.? \d\d?)[-., ]+(19|20)?\d\d$"
_DATE_BEFORE_TIME = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})[T ]"  # 2026-01-05T
    r"|\[?\d\d/[A-Za-z]{3}/\d{4}:"  # Apache's 05/Jan/2026:
    r"|([A-Za-z]{3}, )?\d\d? [A-Za-z]{3} \d{4} "  # RFC 2822's Mon, 05 Jan 2026
)
_TIMESTAMP = rf"^({_DATE_BEFORE_TIME})\d\d?:\d\d[-+:.,\d ]*[A-Z]{{0,4}}\]?$"
_MIDNIGHT = rf"^({_DATE_BEFORE_TIME})0?0:00(:00([.,]0+)?)?($|[^:.,\d])"
_COMPACT_TIMESTAMP = _DATE + r"[0-2]\d[0-5]\d([0-5]\d)?$"
_NUMBER = r"^-?\d[\d.,]*(e\+\d+)?$"

_SERIAL_DATES = range(36_526, 55_000)
"""The years 2000 to 2050, as a spreadsheet numbers their days."""
_TICKS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_SECONDS_PER_DAY = 86_400

_DAY_WORDS = {"day", "date", "dt", "ds"}
_PERIOD_NAMES = {*_DAY_WORDS, "week", "month", "year"}
_TIME_WORDS = {"time", "timestamp", "datetime", "unixtime", "stamp", "epoch", "date", "ts", "t", "dt", "when"}
_MOMENT_WORDS = {*_TIME_WORDS, "at", "created", "updated"}
_LOG_WORDS = {"log", "click", "impression", "request", "server", "unix", "utc", "local"}
"""Beside a word for a time or a day, these leave no doubt that it is the log's. An `event` may be a concert."""
_DURATION_WORDS = {"response", "elapsed", "duration", "latency", "dwell", "watch", "load", "run", "wait", "cpu"}
_CODE_WORDS = {"id", "no", "nr", "num", "number", "key", "code", "hash", "phone", "account"}

_PANDAS_INDEX_NAME = re.compile(r"unnamed: \d+|level_0")
_ROW_NUMBER_NAME = re.compile(rf"{_PANDAS_INDEX_NAME.pattern}|index|idx|#|(row|line)[ _]?(id|no|num|number|index)?")
_UNIQUE_KEY_NAME = re.compile(rf"{_ROW_NUMBER_NAME.pattern}|_c0|id")
_LOG_KEY_NAME = re.compile(r"(event|log|click|impression|request)[ _]?id")
_ENTITY_NAME = re.compile(r"(user|item|customer|member|account|device|product|movie|sku)s?|.+id")


def find_left_out(head: Head, names: Sequence[str], partitions: Collection[str] = ()) -> dict[str, str]:
    """Return those of the columns that hold `TIMESTAMPS`, `DATES` or `ROW_NUMBERS`, each with what it holds.

    It goes by the first examples, so that `peek` and every kind of run leave out the same columns.

    Args:
        head: Gives the first examples.
        names: The columns to judge.
        partitions: The names, case-folded, of those that come from folders such as `day=2026-01-01/`.
    """
    chunks = _first_chunks(head, names, FIRST_EXAMPLES)
    contents = {}
    for name in names:
        content = _what_it_holds(name, ColumnSample.of(chunks, name), is_partition=name.casefold() in partitions)
        if content is not None:
            contents[name] = content

    # A catalogue that is listed for one user after another counts up too, until it begins again.
    counters = [
        name
        for name, content in contents.items()
        if content == ROW_NUMBERS and not _ROW_NUMBER_NAME.fullmatch(plain_name(name))
    ]
    if counters and sum(len(chunk.rows) for chunk in chunks) == FIRST_EXAMPLES:
        chunks = _first_chunks(head, counters, _EXAMPLES_SEARCHED_FOR_REPEATS)
        for name in counters:
            if _has_repeats(chunks, name):
                del contents[name]
    return contents


def _first_chunks(head: Head, names: Sequence[str], count: int) -> list[Chunk]:
    dataset = head(names, count)
    return list(dataset.take(np.arange(min(len(dataset), count)), names))


def _has_repeats(chunks: list[Chunk], name: str) -> bool:
    """Return whether more ids come again than a few rows that were logged twice would explain."""
    ids = np.concatenate([without_bad_cells(to_id, chunk.batch[name]).ids for chunk in chunks])
    ids.sort()
    return bool(np.mean(ids[1:] == ids[:-1]) > 0.01)


def _what_it_holds(name: str, sample: ColumnSample, is_partition: bool) -> str | None:
    """Return `TIMESTAMPS`, `DATES` or `ROW_NUMBERS` if a column's first cells, in their order, are that."""
    if is_partition and plain_name(name) in _PERIOD_NAMES:
        return DATES

    words = name_words(name)
    cells = without_words(sample.cells, MISSING)
    first_cells = cells[:_CELLS_MATCHED]
    are_dates = share(first_cells, f"{_DATE}$|{_DATE_IN_WORDS}") > 0.9
    if share(first_cells, _TIMESTAMP) > 0.9:
        are_dates = share(cells, _MIDNIGHT) > 0.99
        if not are_dates and _are_the_log_s_timestamps(words, cells):
            return TIMESTAMPS
        if names_the_log_s_time(words):
            return DATES
    if are_dates and (is_partition or _is_the_log_s_day(words, cells)):
        return DATES

    if share(first_cells, _NUMBER) < 0.9:
        return None
    return _what_numbers_hold(name, cells)


def _what_numbers_hold(name: str, cells: pa.Array) -> str | None:
    words = name_words(name)
    name = plain_name(name)
    # Users who are numbered as they first appear come again on later days.
    if _ENTITY_NAME.fullmatch(name) and not (_UNIQUE_KEY_NAME.fullmatch(name) or _LOG_KEY_NAME.fullmatch(name)):
        return None

    values = to_numbers(cells).values
    if _are_between(values, _SERIAL_DATES.start, _SERIAL_DATES.stop) and _is_the_log_s_day(words, cells):
        return DATES
    if _are_unix_times(words, cells, values):
        return TIMESTAMPS
    if len(cells) >= _FEWEST_EXAMPLES and (values == np.floor(values)).all() and _are_row_numbers(name, values):
        return ROW_NUMBERS
    return None


def names_the_log_s_time(words: list[str]) -> bool:
    """Tell `timestamp` and `click_time` from `signup_time`, which belongs to a user and comes again."""
    return bool(_TIME_WORDS.intersection(words)) and set(words) <= _TIME_WORDS | _LOG_WORDS


def _is_the_log_s_day(words: list[str], cells: pa.Array) -> bool:
    if not _DAY_WORDS.intersection(words):
        return False
    others = set(words) - _DAY_WORDS - _LOG_WORDS
    if others == {"event"}:
        comes_in_runs = 2 * _count_runs(cells) <= len(cells)
        return comes_in_runs and _seldom_return(cells)
    return not others


def _are_the_log_s_timestamps(words: list[str], cells: pa.Array) -> bool:
    if names_the_log_s_time(words) or _seldom_return(cells):
        return True
    days = pc.extract_regex(cells, f"^(?P<day>{_DATE_BEFORE_TIME.replace('(', '(?:')})").drop_null()
    return bool(_MOMENT_WORDS.intersection(words)) and count_distinct(days.field("day")) <= 2


def _are_unix_times(words: list[str], cells: pa.Array, values: Array) -> bool:
    """Tell seconds, or their thousandths, millionths or billionths, since 1970, and digits such as 202601051000."""
    if names_the_log_s_time(words):
        return _span_in_days(values, 3e8, 4.2e9) is not None or share(cells, _COMPACT_TIMESTAMP) > 0.9
    if _CODE_WORDS.intersection(words) or _DURATION_WORDS.intersection(words):
        return False

    if _MOMENT_WORDS.intersection(words):
        days = _span_in_days(values, 6e8, 2.2e9)
        if days is None:
            return share(cells, _COMPACT_TIMESTAMP) > 0.9 and _seldom_return(cells)
        return days <= 2 or _seldom_return(cells)

    # The years 2014 to 2033 leave out ids that count from a billion, and North American telephone numbers.
    days = _span_in_days(values, 1.4e9, 2e9)
    nearly_all_distinct = len(cells) >= _FEWEST_EXAMPLES and count_distinct(cells) >= 0.8 * len(cells)
    return days is not None and days <= 3 * 365 and nearly_all_distinct


def _span_in_days(values: Array, first_second: float, last_second: float) -> float | None:
    """Return how many days the values span as Unix times, or None unless nearly all lie between these two."""
    for ticks in _TICKS_PER_SECOND:
        seconds = values / ticks
        if _are_between(seconds, first_second, last_second):
            in_range = seconds[(seconds >= first_second) & (seconds < last_second)]
            return float(np.ptp(in_range)) / _SECONDS_PER_DAY
    return None


def _are_between(values: Array, start: float, stop: float) -> bool:
    return bool(np.mean((values >= start) & (values < stop)) > 0.9)


def _count_runs(cells: pa.Array) -> int:
    """Return the number of runs of equal cells: 3 for a, a, b, a."""
    return 1 + int(pc.not_equal(cells[1:], cells[:-1]).true_count)


def _seldom_return(cells: pa.Array) -> bool:
    """Return whether most changes are to a new value, as a clock's are, in a sorted log or a shuffled one."""
    return 3 * count_distinct(cells) >= 2 * _count_runs(cells)


def _are_row_numbers(name: str, values: Array) -> bool:
    steps = np.diff(values)
    repeats = len(values) - len(np.unique(values))
    if 100 * repeats > len(values):
        # Tables that were numbered apart begin again, but so does a position in a ranking, whose runs are shorter.
        mean_run = len(values) / (1 + np.count_nonzero(steps != 1))
        if _PANDAS_INDEX_NAME.fullmatch(name):
            return bool(mean_run >= _FEWEST_EXAMPLES)
        return bool(_ROW_NUMBER_NAME.fullmatch(name) and mean_run >= 500)
    if np.mean(steps == 1) >= 0.985:
        return True
    if repeats:
        return False

    was_shuffled = np.ptp(values) < 2 * len(values)
    # A quantity by which the file is sorted rises too, but in larger steps.
    was_filtered = (steps > 0).all() and (np.ptp(values) < 10 * len(values) or _LOG_KEY_NAME.fullmatch(name))
    return bool(was_shuffled or was_filtered or _UNIQUE_KEY_NAME.fullmatch(name))
