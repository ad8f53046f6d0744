"""Columns that look like one thing and are another: a guess must neither drop a feature nor refuse a code."""

import numpy as np
import pyarrow as pa
import pytest
from support import train

import sparseloom as sl
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.profiling.cell_forms import Form, guess_form
from sparseloom.data.profiling.left_out import find_left_out
from sparseloom.data.profiling.sample import ColumnSample
from sparseloom.data.source import Source
from sparseloom.inference.model import scorer_of

EXAMPLES = 1500
COUNT = np.arange(EXAMPLES)
NEW_YEAR = 1_767_225_600
QUICK = {"model": "lr", "max_steps": 2, "publish_anyway": True}
rng = np.random.default_rng(0)


def drawn(values):
    values = list(values)
    return [values[index] for index in rng.integers(len(values), size=EXAMPLES)]


def drawn_lists(values, longest, separator=","):
    lengths = rng.integers(1, longest + 1, EXAMPLES)
    return [separator.join(map(str, rng.choice(values, length, replace=False))) for length in lengths]


def left_out_as(name, cells):
    source = Source(pa.table({name: cells}))
    return find_left_out(lambda names, count: IndexedDataset.head(source, names, count), [name]).get(name)


def form_of(cells, name="x", role=None):
    return guess_form(Form(name, role), ColumnSample([pa.array(cells)]))


def feature_of(cells, name="x", **options):
    model = train({"label": COUNT % 2, "site": COUNT % 3, name: cells}, **QUICK, **options)
    assert name in model.store
    return scorer_of(model).schema.features[-1]


TEN_DIGITS = rng.integers(10**9, 2 * 10**9, EXAMPLES)
FEATURES = {
    "joke": COUNT % 100 + 1,
    "position": COUNT % 500,
    "index": COUNT % 100,
    "title": np.arange(15_000) % 5000,
    "price": np.sort(rng.choice(10**6, EXAMPLES, replace=False)),
    "request_id": COUNT // 10,
    "candidate": drawn(TEN_DIGITS[:40]),
    "update_channel": drawn(TEN_DIGITS[:4]),
    "lifetime_value": TEN_DIGITS,
    "response_time": TEN_DIGITS,
    "account_no": NEW_YEAR + rng.permutation(10**6)[:EXAMPLES],
    "caller": 2_125_000_000 + rng.permutation(10**6)[:EXAMPLES],
    "seller": 10**9 + rng.permutation(10**6)[:EXAMPLES],
    "created_at": drawn(TEN_DIGITS[:40]),
    "signup_time": drawn(f"2020-01-{day:02} 10:00:00" for day in range(1, 20)),
    "birthday": [f"{np.datetime64('1960-01-01') + int(days)} 00:00:00" for days in rng.integers(15_000, size=EXAMPLES)],
    "event_date": drawn(f"2026-06-{day:02}" for day in range(1, 30)),
}


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_that_resembles_times_or_row_numbers_stays(name):
    assert left_out_as(name, FEATURES[name]) is None


LEFT_OUT = {
    "n": (np.arange(5000), "row numbers"),
    "kept": (np.sort(rng.choice(3 * EXAMPLES, EXAMPLES, replace=False)), "row numbers"),
    "Unnamed: 0": (COUNT % 100, "row numbers"),
    "row": (COUNT % 750, "row numbers"),
    "impression_id": (COUNT, "row numbers"),
    "requestId": (1000 * COUNT, "row numbers"),
    "timestamp": (drawn(TEN_DIGITS[:40]), "timestamps"),
    "ratedAt": (TEN_DIGITS, "timestamps"),
    "created_at": (NEW_YEAR + rng.integers(60, size=EXAMPLES), "timestamps"),
    "seen_at": (drawn(f"2026-01-05 10:00:{second:02}" for second in range(60)), "timestamps"),
    "apache": ([f"05/Jan/2026:10:{n // 60:02}:{n % 60:02} +0000" for n in COUNT], "timestamps"),
    "sent": ([f"Mon, 05 Jan 2026 10:{n // 60:02}:{n % 60:02} GMT" for n in COUNT], "timestamps"),
    "event_date": ([f"2026-01-{1 + n // 100:02}" for n in COUNT], "dates"),
    "logDate": (drawn(["2026-01-01", "2026-01-02"]), "dates"),
    "day": (drawn(["2026-01-01 00:00:00", "2026-01-02 00:00:00"]), "dates"),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_the_log_s_times_and_row_numbers_are_left_out(name):
    cells, content = LEFT_OUT[name]
    assert left_out_as(name, cells) == content


@pytest.mark.parametrize(
    "values",
    [
        [*(f"{n / 10}K" for n in range(10, 99)), *map(str, range(1, 999, 10))],
        [*(f"{n / 10}万" for n in range(10, 999)), "950", "12", "800", "7"],
        [f"{n / 10}{suffix}" for n in range(10, 99) for suffix in "KM"],
        [*(f"{n / 10}K views" for n in range(10, 99)), *(f"{n} views" for n in range(1, 999, 10))],
        [f"{n} {unit}" for n in range(1, 60) for unit in ("m", "ms")],
        [*(f"{n / 10} kg" for n in range(10, 99)), *map(str, range(100, 999, 50))],
    ],
    ids=["thousands", "ten thousands", "two multipliers", "views", "m and ms", "kg and none"],
)
def test_a_unit_that_is_not_the_same_throughout_is_refused(values):
    with pytest.raises(sl.InputError, match="different units"):
        form_of(drawn(values))


CODES = {
    "postcode": [f"{start + n} {city}" for start, city in ((75000, "Paris"), (69000, "Lyon")) for n in range(1, 21)],
    "district": [f"{75000 + n} Paris" for n in range(1, 21)],
    "room": [f"{n} {wing}" for n in range(1, 30) for wing in "ABGH"],
    "shoe": [f"{n / 2:g} {width}" for n in range(10, 26) for width in "MW"],
    "street": [f"{n} {street}" for n in range(1, 50) for street in ("Elm", "Main St", "Mile")],
    "engine": [f"{n / 10}{kind}" for n in range(10, 40, 2) for kind in "LT"],
    "decade": [f"{year}s" for year in range(1900, 2030, 10)],
    "variant": [f"rs{n}" for n in range(1000, 1300)],
    "os_version": [*(f"{major}.{minor}" for major in range(10, 18) for minor in range(6)), "unknown", "unknown"],
    "appVersion": [f"{major}.{minor}{beta}" for major in range(1, 4) for minor in range(6) for beta in ("", "b")],
    "location": ["Paris, France", "Lyon, France", "France", "Berlin, Germany", "Germany", "New York, New York"],
    "place": ["Paris,France", "Lyon,France", "France", "Berlin,Germany", "Germany"],
    "region": ["Austin, Texas, USA", "Dallas, Texas, USA", "Texas, USA", "USA", "Lyon, France"],
    "person": [f"{last}, {first}" for last in ("Smith", "James", "Lee", "Jones") for first in ("James", "Lee", "Ann")],
    "author": ["[deleted]", "[removed]"],
}


@pytest.mark.parametrize("name", CODES)
def test_codes_and_names_are_one_id_a_cell(name):
    assert feature_of(drawn(CODES[name]), name).role == "categorical"


@pytest.mark.parametrize("layout", ["{} sq ft", "{} fl oz", "Rs. {}", "Rs {}", "{}s", "{}g", "{} m", "{}元"])
def test_common_units_are_dropped(layout):
    values = rng.integers(300, 900, EXAMPLES)
    feature = feature_of([layout.format(value) for value in values])
    assert feature.edges == feature_of(values, numeric="x").edges


def test_a_bare_number_needs_no_unit_if_it_is_zero_or_money_or_declared():
    masses = [f"{n / 10} kg" for n in range(10, 99)]
    assert form_of([*masses, *["0"] * 20]).role == "numeric"
    assert form_of([*masses, *["7"] * 20], role="numeric").rules.units == ("kg",)
    assert form_of([*(f"${n / 10}" for n in range(10, 99)), *["7"] * 20]).role == "numeric"


POPULARITY = [0.5, 0.2, 0.15, 0.1, 0.05]


@pytest.mark.parametrize(
    "lists",
    [
        np.sort(rng.integers(5, size=(EXAMPLES, 3))).tolist(),
        np.sort(rng.choice(5, size=(EXAMPLES, 6), p=POPULARITY)).tolist(),
        [sorted(rng.integers(8, size=length).tolist(), reverse=True) for length in rng.integers(1, 6, EXAMPLES)],
        [[*pair, 7, 7] for pair in rng.integers(1, 5, (EXAMPLES, 2)).tolist()],
        [[4, 0, 0], *rng.integers(1, 500, (EXAMPLES, 3)).tolist()],
    ],
    ids=["sorted", "sorted and skewed", "falling", "constant slots", "one run"],
)
def test_a_real_id_at_the_edge_of_lists_is_no_padding(lists):
    assert form_of(lists).rules.pad is None


def test_padding_is_found_in_sorted_sets_and_among_repeats():
    sets = [sorted(rng.choice(50, length, replace=False) + 1) for length in rng.integers(1, 6, EXAMPLES)]
    assert form_of([[0] * (5 - len(ids)) + ids for ids in sets]).rules.pad == "0"
    replays = [np.repeat(rng.integers(1, 50, length), 2).tolist() for length in rng.integers(1, 6, EXAMPLES)]
    assert form_of([ids + [0] * (10 - len(ids)) for ids in replays]).rules.pad == "0"


@pytest.mark.parametrize(
    "cells",
    [
        drawn_lists(np.arange(10**6, 10**6 + 20_000), 2),
        drawn_lists(np.arange(1, 10**5, 7), 2),
        drawn_lists(np.arange(1, 40), 2),
        drawn_lists(["red", "blue", "silk", "wool", "new"], 2, ", "),
        drawn_lists(["red", "blue", "silk", "wool", "new"], 4, ", "),
    ],
    ids=["wide ids", "ids of several widths", "small ids", "two tags", "four tags"],
)
def test_short_lists_are_lists(cells):
    assert form_of(cells).role == "multi"


@pytest.mark.parametrize("layout", ["{:.2f}", "{:g}", "{:.5f}"])
def test_decimal_commas_are_no_lists(layout, caplog):
    cells = [layout.format(value).replace(".", ",") for value in rng.uniform(1, 99, EXAMPLES).round(2)]
    assert feature_of(cells).role == "numeric"
    assert "commas" not in caplog.text


@pytest.mark.parametrize(
    ("values", "flags"),
    [(["1,5", "2", "3,5", "4,2"], {"decimal": ","}), (["300,250", "728,90", "160,600"], {"numeric": "x"})],
)
def test_commas_that_may_be_either_get_a_note(values, flags, caplog):
    cells = drawn(values)
    feature_of(cells, **flags)
    assert "commas" not in caplog.text
    assert feature_of(cells).role == "numeric"
    assert "name it in --multi" in caplog.text
    assert feature_of(cells, multi="x").separator == ","
