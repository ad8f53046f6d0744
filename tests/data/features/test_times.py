"""Times in every spelling, against Python's own, and what a sample settles of a column."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest

from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.ids import IdColumn
from sparseloom.data.cells.rules import MISSING, CellRules
from sparseloom.data.cells.times import BLANK
from sparseloom.data.features.time import TimeColumn, parts_shown_by, write_part
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.profiling.time_forms import settle_time
from sparseloom.errors import InputError

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MOMENTS = [
    EPOCH + timedelta(microseconds=int(count)) for count in np.random.default_rng(0).integers(10**15, 19 * 10**14, 300)
]
INDIA = timezone(timedelta(hours=5, minutes=30))
DAY, HOUR, MINUTE, SECOND, MICROSECOND = (86_400 * 10**9, 3600 * 10**9, 60 * 10**9, 10**9, 1000)


def nanoseconds(moments, precision=MICROSECOND):
    return [(moment - EPOCH) // timedelta(microseconds=1) * 1000 // precision * precision for moment in moments]


def settled(cells, **declared):
    cells = pa.array(cells)
    chunk = Chunk(pa.record_batch([cells], ["t"]), np.arange(len(cells)))
    return settle_time(TimeColumn(name="t", **declared), [chunk], str)[0]


def instants(cells, **declared):
    return settled(cells, **declared).instants(pa.array(cells)).tolist()


@pytest.mark.parametrize(
    ("spelling", "precision"),
    [
        ("%Y-%m-%d", DAY),
        ("%Y-%m-%d %H:%M:%S", SECOND),
        ("%Y-%m-%dT%H:%M:%S.%fZ", MICROSECOND),
        ("%Y-%m-%d %H:%M:%S,%f", MICROSECOND),
        ("%Y-%m-%d %H:%M:%S UTC", SECOND),
        ("%Y-%m-%dT%H", HOUR),
        (" %Y/%-m/%-d %-H:%M ", MINUTE),
        ("%Y.%m.%d", DAY),
        ("%Y年%-m月%-d日 %H:%M", MINUTE),
        ("%Y年%m月%d日%H:%M", MINUTE),
        ("%Y年%-m月%-d日 %H时%M分%S秒", SECOND),
        ("%Y-%m-%d_%H-%M-%S", SECOND),
        ("%Y-%m-%d-%H", HOUR),
        ("%Y-%m-%d-%H.%M.%S.%f", MICROSECOND),
        ("%m %-d, %Y", DAY),
        ("%H:%M %d/%m/%Y", MINUTE),
        ("%-I:%M %p, %m/%d/%Y", MINUTE),
        ("%d/%m/%Y %H:%M", MINUTE),
        ("%-m/%-d/%y %-I:%M:%S %p", SECOND),
        ("%m/%d/%Y, %I:%M\N{NARROW NO-BREAK SPACE}%p", MINUTE),
        ("%d-%m-%Y", DAY),
        ("%d.%m.%Y %H:%M:%S", SECOND),
        ("%d-%b-%y %I.%M.%S.%f %p", MICROSECOND),
        ("%-d %B %Y", DAY),
        ("%A, %B %-dth, %Y at %-I%p", HOUR),
        ("%b %d %Y %H:%M:%S", SECOND),
        ("%b %d, %Y @ %H:%M:%S.%f", MICROSECOND),
        ("%d%b%Y:%H:%M:%S", SECOND),
        ("%a %b %e %H:%M:%S %Y", SECOND),
        ("%Y%m%dT%H%M%SZ", SECOND),
        ("%Y%m%d", DAY),
        ("%y%m%d", DAY),
        ("%y%m%d%H", HOUR),
        ("%Y%m%d%H", HOUR),
        ("%Y%m%d%H%M", MINUTE),
        ("%Y%m%d%H%M%S", SECOND),
    ],
)
def test_spellings(spelling, precision):
    moments = [moment for moment in MOMENTS if moment.year >= 2010]
    cells = [moment.strftime(spelling) for moment in moments]
    assert instants([*cells, "", None, "NA"]) == [*nanoseconds(moments, precision), BLANK, BLANK, BLANK]
    assert instants(cells) == nanoseconds(moments, precision)
    if cells[0].isdigit():
        assert instants([int(cell) for cell in cells]) == nanoseconds(moments, precision)
        assert instants([f"{cell}.0" for cell in cells]) == nanoseconds(moments, precision)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S%z",
        "%Y-%m-%d %H:%M:%S+05:30",
        "%Y-%m-%dT%H:%M:%S+05:30[Asia/Kolkata]",
        "%Y-%m-%d %H:%M:%S %z IST",
        "%a, %d %b %Y %H:%M:%S %z",
        "[%d/%b/%Y:%H:%M:%S %z]",
        "%a %b %d %H:%M:%S %z %Y",
        "%a %b %d %Y %H:%M:%S GMT%z (India Standard Time)",
    ],
)
def test_zones(spelling):
    assert instants([moment.astimezone(INDIA).strftime(spelling) for moment in MOMENTS]) == nanoseconds(MOMENTS, SECOND)


@pytest.mark.parametrize("tick", [SECOND, 10**6, 1000, 1])
def test_counts_since_1970(tick):
    expected = [instant + (123 if tick == 1 else 0) for instant in nanoseconds(MOMENTS, tick)]
    counts = [instant // tick for instant in expected]
    assert instants(counts) == expected
    assert instants([*map(str, counts), "null"]) == [*expected, BLANK]


@pytest.mark.parametrize("spelling", ["%Y-%m", "%Y/%-m", "%m/%Y", "%b-%Y", "%B %Y", "%Y年%-m月"])
def test_a_month_is_its_first_day_and_has_no_weekday(spelling):
    read = instants([moment.strftime(spelling) for moment in MOMENTS])
    assert read == nanoseconds([moment.replace(day=1) for moment in MOMENTS], DAY)
    assert parts_shown_by(np.array(read)) == ()
    assert parts_shown_by(np.array(read) + DAY) == ("weekday",)


def test_the_halves_of_the_day_in_chinese():
    assert instants(["2026/3/25 上午12:30", "2026/3/25 下午2:30:05"]) == instants(
        ["2026-03-25 00:30", "2026-03-25 14:30:05"]
    )


def test_a_spreadsheet_s_numbers_of_days():
    moments = [moment.replace(microsecond=0) for moment in MOMENTS]
    days = [(moment - datetime(1899, 12, 30, tzinfo=UTC)) / timedelta(days=1) for moment in moments]
    assert instants(days) == instants([f"{day:.5f}" for day in days]) == nanoseconds(moments)
    assert instants([int(day) for day in days]) == nanoseconds(moments, DAY)
    assert instants(["2026-03-25", "2026-03-26", "46106"])[2] == instants(["2026-03-25"])[0]


def test_fractions_of_seconds():
    seconds = [moment.timestamp() for moment in MOMENTS]
    assert instants(seconds) == instants(list(map(str, seconds))) == nanoseconds(MOMENTS)


@pytest.mark.parametrize(
    ("arrow_type", "precision"),
    [(pa.timestamp("s"), SECOND), (pa.timestamp("ns", "Asia/Tokyo"), 1000), (pa.date32(), DAY), (pa.date64(), DAY)],
)
def test_stored_times(arrow_type, precision):
    expected = nanoseconds(MOMENTS, precision)
    assert instants(pa.array([*expected, None], pa.timestamp("ns")).cast(arrow_type)) == [*expected, BLANK]


def test_one_column_may_mix_spellings():
    cells = ["2026-01-05T10:00:00Z", "2026-01-05 05:00 EST", "5 Jan 2026 10am", "1767607200", "1767607200000"]
    assert instants(cells) == nanoseconds([datetime(2026, 1, 5, 10, tzinfo=UTC)] * 5)


def test_hours_and_weekdays():
    moments = [*MOMENTS, datetime(1969, 12, 31, 23, tzinfo=UTC)]
    column = IdColumn(np.empty(len(moments) + 1, np.uint64), np.empty(len(moments) + 1, bool))
    write_part(np.array([*nanoseconds(moments), BLANK]), "hour", column)
    assert column.as_bags().ids.tolist() == [moment.hour for moment in moments]
    write_part(np.array([*nanoseconds(moments), BLANK]), "weekday", column)
    assert column.as_bags().ids.tolist() == [moment.weekday() for moment in moments]


@pytest.mark.parametrize("numbers", [[3, 1, 2, 0, 20], [-2.5, 7, 0.25, -30, 1e30], list(range(100_000, 130_000, 7))])
def test_plain_numbers_give_an_order(numbers):
    assert settled(numbers).is_ordinal
    for cells in (numbers, list(map(str, numbers))):
        assert np.argsort(instants([*cells, None])).tolist() == [len(numbers), *np.argsort(numbers)]
    with pytest.raises(BadCell):
        settled(numbers).instants(pa.array(["1", "soon"]))


def test_words_and_numbers_for_no_time():
    rules = CellRules(missing_numbers=(*MISSING, "never", "0", "1970-01-01"))
    cells = ["1767607200", "never", "0", "1970-01-01", "NaT"]
    assert instants(cells, rules=rules) == [1767607200 * SECOND, *[BLANK] * 4]


def test_the_order_of_day_and_month():
    march, april = nanoseconds([datetime(2026, 3, 4, tzinfo=UTC), datetime(2026, 4, 3, tzinfo=UTC)])
    assert instants(["03/04/2026", "25/04/2026"])[0] == april
    assert instants(["03/04/2026", "04/25/2026"])[0] == march
    assert instants(["03.04.2026"]) == [april]
    assert instants(["03/04/2026"], order="mdy") == [march]
    assert instants(["26-03-04"], order="ymd") == [march]
    for cells in (["03/04/2026", "05/04/2026"], ["26-03-04", "26-03-25"], ["25/04/2026", "04/25/2026"]):
        with pytest.raises(InputError, match="--date-order"):
            settled(cells)

    with pytest.raises(BadCell, match="day first"):
        settled(["25/04/2026"]).instants(pa.array(["04/25/2026"]))
    with pytest.raises(BadCell, match="may come first") as refusal:
        settled(["2026-04-25"]).instants(pa.array(["25/04/2026", "03/04/2026"]))
    assert refusal.value.wrong.tolist() == [False, True]


@pytest.mark.parametrize(
    "cell",
    [
        *("2026-02-30", "2026-13-01", "2026-01-05 25:00", "2026-01-05 10:61", "2026-01-05 13:00 PM", "9999-12-31"),
        *("2026-01-05 10:00 XYZ", "5 Foo 2026", "10:00", "20260231", "1e30", "99999999999999999999", "1.5.", b"\xff"),
        *("2026", "202603", "14"),
    ],
)
def test_what_is_no_time_is_refused(cell):
    with pytest.raises(BadCell) as refusal:
        TimeColumn(name="t").instants(pa.array(["2026-01-05", cell]))
    assert refusal.value.wrong.tolist() == [False, True]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["", "red", "blue"], '"red"'),
        (["", None], "blank"),
        ([True], "true"),
        (["1.77445E+12", "1.7745E+12"], "rounded"),
    ],
)
def test_a_column_without_times_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        settled(cells)
