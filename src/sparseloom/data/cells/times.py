"""An Arrow column as instants, however its dates and times are written.

An instant is a count of nanoseconds since 1970, in UTC. A time without a zone is taken as it is written.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Ints
from sparseloom.data.cells.arrow_text import all_bytes, lower_case
from sparseloom.data.options import DateOrder

Digits: TypeAlias = Literal["YYMMDD", "YYMMDDHH", "YYYYMMDDHH"]
"""A way to write a time in digits alone, which its value doesn't tell from a date's or from seconds since 1970."""

SECOND = 10**9
HOUR = 3600 * SECOND
DAY = 24 * HOUR

BLANK = np.iinfo(np.int64).min
"""Stands for a missing time, and is older than any other."""
UNREADABLE = BLANK + 1
AMBIGUOUS = BLANK + 2
"""Stands for a date such as 03/04/2026, which has two readings."""

FIRST_YEAR = 1678
LAST_YEAR = 2261
_LAST_SECOND = 9_214_646_399

SERIAL_DAYS = range(32_874, 58_441)
"""The years 1990 to 2059, as a spreadsheet numbers their days."""
_SERIAL_DAY_OF_1970 = 25_569
_LEAST_COUNT = 10**6
"""A smaller number, such as 2026 or 202603, is hardly meant as seconds into the January of 1970."""

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:size]: number for number, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}
_ZONES = {
    -8: ("pst",),
    -7: ("mst", "pdt"),
    -6: ("cst", "mdt"),  # As in RFC 2822, and not China's.
    -5: ("est", "cdt"),
    -4: ("edt",),
    0: ("", "z", "ut", "utc", "gmt", "wet"),
    1: ("cet", "west", "bst"),
    2: ("cest", "eet"),
    3: ("eest", "msk"),
    8: ("hkt", "sgt"),
    9: ("jst", "kst"),
    10: ("aest",),
    11: ("aedt",),
}
_ZONE_HOURS = {name: hours for hours, names in _ZONES.items() for name in names}

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH_NAME = r"(?P<name>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_CLOCK = (
    r"(?P<hour>\d\d?)(?:[:.h]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d)(?:[.,:](?P<fraction>\d+))?)?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>[a-z]{1,4})? ?(?:(?P<sign>[-+])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?"
    r"(?: [a-z]{3,4}| \([a-z ]+\)|\[[a-z_/]+\])?"  # Go, JavaScript and Java add the zone's name to its offset.
)
_THEN_CLOCK = rf"(?:(?:,? +(?:at |[-@] )?|[t:_]){_CLOCK})?"
_LAYOUTS = (
    rf"(?P<year>\d{{4}})(?:[-/.]|\. |年)(?P<month>\d\d?)(?:[-/.]|\. |月)(?P<day>\d\d?)[.日]?{_THEN_CLOCK}",
    rf"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<middle>\d\d?)[-/.] ?(?P<last>\d{{4}}|\d\d){_THEN_CLOCK}",
    rf"{_DAY}[-/. ]*(?:of )?{_MONTH_NAME}[-/, ]*{_YEAR}{_THEN_CLOCK}",
    rf"{_MONTH_NAME}[-/ ]+{_DAY}[-/, ]+{_YEAR}{_THEN_CLOCK}",
    rf"(?P<year>\d{{4}})[-/ ]{_MONTH_NAME}[-/ ]{_DAY}{_THEN_CLOCK}",
    rf"{_MONTH_NAME} +{_DAY} {_CLOCK} (?P<year>\d{{4}})",  # C's ctime
    rf"(?P<year>\d{{4}})(?P<month>\d\d)(?P<day>\d\d)[t _-]{_CLOCK}",
)
_RESPELLINGS = (
    (r"^(\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?),? (.+)", r"\2 \1"),  # 14:30 25/03/2026
    (r"^(\d{4}-\d\d-\d\d)[-_t ](\d\d)-(\d\d)-(\d\d)", r"\1 \2:\3:\4"),  # As in a file's name
    (r"^(\d{4}-\d\d-\d\d)-(\d\d)", r"\1 \2"),  # An hour's partition, and Db2
    (r"^(\d\d?) (\d\d?), (\d{4})$", r"\3-\1-\2"),  # Amazon's reviews
    (r"^(\d{4})[-/年](\d\d?)月?$", r"\1-\2-1"),  # A month begins with its first day.
    (r"^(\d\d?)[-/](\d{4})$", r"\2-\1-1"),
    (r"^([a-z]{3,9})[-., ]+(\d{4})$", r"1 \1 \2"),
    (r"[时時点](\d\d)分(\d\d)秒", r":\1:\2"),  # Chinese and Japanese clocks
    (r"[时時点](\d\d)分", r":\1"),
    (r"(?:上午|午前) ?([\d:]+)", r" \1am"),
    (r"(?:下午|午後) ?([\d:]+)", r" \1pm"),
    (r"日(\d)", r"日 \1"),
)
"""Patterns and their replacements, which bring rarer spellings into one of the layouts."""
_DIGITS_OF_A_DATE = 8


class _Parts(NamedTuple):
    """The groups that a layout has found in some cells. One that the layout or a cell lacks is empty text."""

    groups: dict[str, pa.Array]
    size: int

    def text(self, name: str) -> pa.Array:
        return self.groups[name] if name in self.groups else pa.repeat(pa.scalar("", pa.large_string()), self.size)

    def number(self, name: str) -> Ints:
        return np.asarray(pc.ascii_lpad(self.text(name), 1, "0").cast(pa.int64()))

    def equals(self, name: str, text: str) -> Array:
        return np.asarray(pc.equal(self.text(name), text))

    def looked_up(self, name: str, table: dict[str, int], default: int) -> Ints:
        places = pc.index_in(self.text(name), pa.array(table.keys(), pa.large_string())).fill_null(len(table))
        return np.take([*table.values(), default], np.asarray(places))


def from_stored(cells: pa.Array) -> Ints:
    """Return the instants of Arrow's timestamps or dates."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"), safe=False)
    tick = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}[cells.type.unit]
    ticks = np.asarray(cells.cast(pa.int64()).fill_null(0))
    instants = np.where(np.abs(ticks // (SECOND // tick)) <= _LAST_SECOND, ticks * tick, UNREADABLE)
    return np.where(np.asarray(cells.is_valid()), instants, BLANK)


def from_numbers(wholes: Ints, fractions: Array, digits: Digits | None) -> Ints:
    """Return the instants of times in digits, such as 20260105, or of seconds to nanoseconds since 1970.

    Those units are a thousand times apart, so a number's size says which it is in. So it does for `SERIAL_DAYS`.
    """
    thousands = np.searchsorted([10**11, 10**14, 10**17], np.abs(wholes), side="right")
    ticks = SECOND // 1000**thousands
    microseconds = np.round(fractions * ticks / 1000).astype(np.int64)  # A float of seconds holds no more.
    is_in_range = np.abs(wholes) // (SECOND // ticks) <= _LAST_SECOND
    instants = np.where(is_in_range, wholes * ticks + 1000 * microseconds, UNREADABLE)

    instants[(wholes > 0) & (wholes < _LEAST_COUNT)] = UNREADABLE
    is_serial = (wholes >= SERIAL_DAYS.start) & (wholes < SERIAL_DAYS.stop)
    seconds = np.round(fractions[is_serial] * (DAY // SECOND)).astype(np.int64)
    instants[is_serial] = (wholes[is_serial] - _SERIAL_DAY_OF_1970) * DAY + seconds * SECOND

    for size in (8, 12, 14):
        scale = 10 ** (size - _DIGITS_OF_A_DATE)
        is_dated = (wholes >= 1900_00_00 * scale) & (wholes < 2200_00_00 * scale)
        instants[is_dated] = _from_digits(wholes[is_dated], size)

    if digits is not None:
        has_digits = (wholes > 0) & (wholes < 10 ** len(digits))
        century = 0 if digits.startswith("YYYY") else 20 * 10 ** len(digits)
        instants[has_digits] = _from_digits(wholes[has_digits] + century, len(digits) + 2 * bool(century))
    return instants


def _from_digits(values: Ints, size: int) -> Ints:
    """Read the first `size` digits of YYYYMMDDHHMMSS."""
    dates, clocks = np.divmod(values * 10 ** (14 - size), 10**6)
    days = _midnights(dates // 10**4, dates // 100 % 100, dates % 100)
    return _at_time_of_day(days, clocks // 10**4, clocks // 100 % 100, clocks % 100)


def from_iso(text: pa.Array) -> Ints | None:
    """Return the instants of a column that is all in ISO 8601, which Arrow reads quickly, or else None."""
    text = pc.if_else(pc.equal(pc.binary_length(text), 0), None, text)
    for zone in (None, "UTC"):
        try:
            text[:16].cast(pa.timestamp("ns", zone))  # Arrow fails slowly, making a message for every cell.
            return from_stored(text.cast(pa.timestamp("ns", zone)))
        except pa.ArrowInvalid:
            continue
    return None


def from_words(text: pa.Array, order: DateOrder | None) -> Ints:
    """Return the instants of dates in any of the `_LAYOUTS`, each cell by the first that it fits.

    Arrow's `strptime` would need every combination of a date, a clock and a zone, and reads 31 April as 1 May.
    """
    text = lower_case(text)
    if all_bytes(text).max(initial=0) >= 0x80:
        text = pc.replace_substring_regex(text, r"[\x{a0}\x{202f}]", " ")
    instants = _by_layouts(text, order)

    is_unread = instants == UNREADABLE
    if is_unread.any():
        respelt = text.filter(is_unread)
        for pattern, replacement in _RESPELLINGS:
            respelt = pc.replace_substring_regex(respelt, pattern, replacement)
        instants[is_unread] = _by_layouts(respelt, order)
    return instants


def _by_layouts(text: pa.Array, order: DateOrder | None) -> Ints:
    instants = np.full(len(text), UNREADABLE)
    unread = np.arange(len(text))
    for layout in _LAYOUTS:
        if not len(unread):
            break
        found = pc.extract_regex(text.take(unread), rf"^\[?{_WEEKDAY}{layout}\]?$")
        fits = np.asarray(found.is_valid())
        if fits.any():
            found = found.filter(fits)
            parts = _Parts(dict(zip(found.type.names, found.flatten(), strict=True)), len(found))
            instants[unread[fits]] = _with_clock(_dates(parts, order), parts)
            unread = unread[~fits]
    return instants


def _dates(parts: _Parts, order: DateOrder | None) -> Ints:
    if "first" not in parts.groups:
        months = parts.looked_up("name", _MONTH_NUMBERS, 0) if "name" in parts.groups else parts.number("month")
        return _midnights(_full_years(parts, "year"), months, parts.number("day"))

    first = parts.number("first")
    middle = parts.number("middle")
    if order == "ymd":
        return _midnights(_full_years(parts, "first"), middle, parts.number("last"))
    day_first = _midnights(_full_years(parts, "last"), middle, first)
    month_first = _midnights(_full_years(parts, "last"), first, middle)
    if order is not None:
        return day_first if order == "dmy" else month_first
    # Whoever writes dots puts the day first.
    is_day_first = (month_first == UNREADABLE) | (month_first == day_first) | parts.equals("mark", ".")
    return np.where(is_day_first, day_first, np.where(day_first == UNREADABLE, month_first, AMBIGUOUS))


def _full_years(parts: _Parts, name: str) -> Ints:
    """Read a year of two digits as one from 1969 to 2068, as POSIX does."""
    years = parts.number(name)
    has_century = np.asarray(pc.binary_length(parts.text(name))) > 2
    return np.select([has_century, years >= 69], [years, 1900 + years], 2000 + years)


def _midnights(years: Ints, months: Ints, days: Ints) -> Ints:
    """Return the instant at which each date begins, or `UNREADABLE` if the calendar has no such date."""
    month_starts = ((years - 1970) * 12 + months - 1).astype("datetime64[M]")
    dates = month_starts.astype("datetime64[D]") + (days - 1)
    exists = (months >= 1) & (months <= 12) & (dates.astype("datetime64[M]") == month_starts)
    exists &= (years >= FIRST_YEAR) & (years <= LAST_YEAR)
    return np.where(exists, dates.astype(np.int64) * DAY, UNREADABLE)


def _with_clock(midnights: Ints, parts: _Parts) -> Ints:
    hours = parts.number("hour")
    has_half = ~parts.equals("half", "")
    is_valid = ~has_half | (hours <= 12)
    hours = np.where(has_half, hours % 12 + 12 * parts.equals("half", "p"), hours)
    instants = _at_time_of_day(midnights, hours, parts.number("minute"), parts.number("second"))

    unknown_zone = 99
    zone_hours = parts.looked_up("zone", _ZONE_HOURS, unknown_zone)
    offset_minutes = 60 * parts.number("zone_hour") + parts.number("zone_minute")
    offset_minutes = np.where(parts.equals("sign", "-"), -offset_minutes, offset_minutes)
    offset_minutes = np.where(parts.equals("sign", ""), 60 * zone_hours, offset_minutes)
    is_valid &= np.abs(offset_minutes) < 24 * 60

    nine_digits = pc.utf8_slice_codeunits(pc.ascii_rpad(parts.text("fraction"), 9, "0"), 0, 9)
    in_utc = instants + np.asarray(nine_digits.cast(pa.int64())) - offset_minutes * 60 * SECOND
    return np.where(instants <= AMBIGUOUS, instants, np.where(is_valid, in_utc, UNREADABLE))


def _at_time_of_day(midnights: Ints, hours: Ints, minutes: Ints, seconds: Ints) -> Ints:
    since_midnight = (3600 * hours + 60 * minutes + seconds) * SECOND
    is_valid = (minutes < 60) & (seconds <= 60) & (since_midnight <= DAY)  # A leap second and 24:00 are times.
    return np.where(midnights <= AMBIGUOUS, midnights, np.where(is_valid, midnights + since_midnight, UNREADABLE))
