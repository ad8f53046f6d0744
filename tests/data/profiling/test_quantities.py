"""Whole numbers and dates as ids, as quantities or as both."""

import numpy as np
import pyarrow as pa
import pytest
from support import train

from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.quantities import read_whole_numbers
from sparseloom.data.profiling.quantity_names import named_as
from sparseloom.data.profiling.sample import ColumnSample


def kind_of(values, name="c1"):
    cells = pa.array(values)
    stats = ColumnStats("undecided")
    stats.add(cells, np.arange(len(cells)))
    reading = read_whole_numbers(name, ColumnSample([cells[:4096]]), stats, len(cells))
    return reading and reading.kind


def ranks(rng, size, rows, exponent=1.0):
    weights = np.arange(1, size + 1) ** -exponent
    return rng.choice(size, rows, p=weights / weights.sum())


IDS = {
    "equally popular": lambda rng, rows: rng.integers(3000, size=rows),
    "hardly seen twice": lambda rng, rows: rng.integers(10**7, size=rows),
    "numbered by popularity": lambda rng, rows: ranks(rng, 20_000, rows),
    "with popularity that falls slowly": lambda rng, rows: rng.exponential(400, rows).astype(int) + 1000,
    "shuffled": lambda rng, rows: rng.permutation(5000)[ranks(rng, 5000, rows)],
    "in steps of ten": lambda rng, rows: 10 * rng.integers(100, 900, rows),
    "signed hashes": lambda rng, rows: rng.integers(-(10**6), 10**6, 2000)[ranks(rng, 2000, rows, 0.5)],
    "zip codes": lambda rng, rows: rng.choice([2100, 10_000, 60_600, 94_000], rows) + rng.integers(200, size=rows),
    "news of one week": lambda rng, rows: rng.normal(50_000, 3000, 800).astype(int)[ranks(rng, 800, rows)],
    "with guests as -1": lambda rng, rows: np.where(rng.random(rows) < 0.6, -1, rng.integers(3000, size=rows)),
}
QUANTITIES = {
    "age": lambda rng, rows: rng.integers(18, 80, rows),
    "count": lambda rng, rows: rng.geometric(0.03, rows),
    "cents": lambda rng, rows: rng.lognormal(7, 1.2, rows).astype(int),
    "prices in 99": lambda rng, rows: (100 * rng.integers(1, 400, 3000) - 1)[ranks(rng, 3000, rows)],
    "mostly zero": lambda rng, rows: np.where(rng.random(rows) < 0.9, 0, rng.lognormal(8, 1, rows).astype(int)),
    "weeks, often whole years": lambda rng, rows: np.where(
        rng.random(rows) < 0.4, rng.choice([52, 104], rows), rng.gamma(3, 20, rows).astype(int) % 105
    ),
    "timetable": lambda rng, rows: (100 * rng.integers(24, size=900) + rng.integers(60, size=900))[
        ranks(rng, 900, rows)
    ],
}
BELLS = {
    "height": lambda rng, rows: rng.normal(170, 10, rows).round(),
    "income in hundreds": lambda rng, rows: 100 * rng.gamma(6, 80, rows).astype(int),
    "balance": lambda rng, rows: rng.laplace(0, 5000, rows).astype(int),
}


@pytest.mark.parametrize("rows", [100, 600, 3000, 30_000])
@pytest.mark.parametrize("make", IDS.values(), ids=IDS)
def test_ids_without_a_name_never_become_buckets_alone(make, rows):
    assert {kind_of(make(np.random.default_rng(seed), rows)) for seed in range(10)} <= {"ids", "both"}


@pytest.mark.parametrize("make", QUANTITIES.values(), ids=QUANTITIES)
def test_quantities_get_buckets_without_a_name_and_only_buckets_with_one(make):
    for seed in range(5):
        values = make(np.random.default_rng(seed), 10_000)
        assert kind_of(values) in ("quantity", "both")
        assert kind_of(values, "amount") == "quantity"
        assert kind_of(values, "shop_id") == "ids"


@pytest.mark.parametrize("make", BELLS.values(), ids=BELLS)
def test_a_smooth_peak_is_a_quantity_in_any_type(make):
    values = make(np.random.default_rng(0), 10_000)
    assert kind_of(values.astype(int)) == kind_of(values.astype(float)) == kind_of(values.astype(str)) == "quantity"


def test_clear_ids_get_no_buckets_and_a_name_does_not_make_them_a_quantity():
    rng = np.random.default_rng(0)
    hashes = rng.integers(2**64, size=500, dtype=np.uint64)[rng.integers(500, size=5000)]
    padded = [f"{code:05d}" for code in rng.integers(30_000, size=5000)]
    shuffled = IDS["shuffled"](rng, 5000)
    assert [kind_of(values) for values in (hashes, padded, shuffled, rng.integers(31, size=5000))] == ["ids"] * 4
    assert [kind_of(values, "price") for values in (hashes, padded, shuffled)] == ["ids", "both", "both"]


def test_words_among_a_quantity_keep_their_ids():
    ages = [str(age) for age in np.random.default_rng(0).integers(18, 80, 5000)]
    assert kind_of([*ages, "n/a", ""], "age") == "quantity"
    assert kind_of([*ages, "90+"], "age") == "both"
    assert kind_of(["young", "old", "30"], "age") is None


def test_a_column_that_is_nearly_always_zero_may_have_more_values_than_the_sample():
    rng = np.random.default_rng(0)
    is_zero = rng.random(100_000) < 0.997
    assert kind_of(np.where(is_zero, 0, rng.integers(10_000, size=100_000))) == "both"
    assert kind_of(np.where(is_zero, 0, rng.integers(3, size=100_000))) == "ids"
    assert kind_of([None] * 4000 + [5] + [None] * 1000 + [70]) == "both"


def test_a_quantity_that_the_sample_misses_is_still_one():
    assert kind_of([None] * 5000 + [3, 70], "age") == "quantity"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("id userId USER_ID movieid id_of_price zip ZipCode item_number orderNo store price_type age_id", "id"),
        ("item_id:token app_version user2 count_id total_code user_id_encoded zip_prefix item_index barcode", "id"),
        ("age user_age Price2 unitprice num_items n_users item_count clicks_per_user days_since_order", "quantity"),
        ("hours-per-week capital.gain dep_time user_id_count late_fees", "quantity"),
        (
            "c1 x0 12 paid valid education_num year price_plan bankaccount 年龄 num_client age_user heat_index area",
            None,
        ),
    ],
)
def test_the_noun_of_a_name_decides(names, expected):
    assert {name: named_as(name) for name in names.split()} == dict.fromkeys(names.split(), expected)


def dated_rows():
    """Returns labels that follow a date of joining, and those dates."""
    days = np.random.default_rng(0).integers(15_000, 20_000, 1000)
    return {"label": (days > 17_000).astype(int), "site": days % 2}, days.astype("datetime64[D]")


@pytest.mark.parametrize("spelling", [None, "%Y-%m-%d", "%m/%d/%Y", "%d.%m.%Y 00:00", "%b %-d, %Y"])
def test_numeric_dates_give_the_model_of_their_days(spelling):
    rows, dates = dated_rows()
    cells = dates if spelling is None else [date.strftime(spelling) for date in dates.tolist()]
    of_dates, of_days = (
        train(rows | {"joined": column}, numeric="joined", max_steps=5) for column in (cells, dates.astype(int))
    )
    assert of_dates.fingerprint == of_days.fingerprint


def test_many_dates_are_read_both_ways_so_that_a_new_one_is_like_its_neighbours(caplog):
    rows, dates = dated_rows()
    model = train(rows | {"joined": dates.astype(str)}, model="lr", epochs=3)
    assert 'The dates of "joined" are read both' in caplog.text
    early, late, _ = model.predict({"site": [0, 0, 0], "joined": ["2009-01-01", "2030-01-01", "unknown"]})
    assert early < 0.4 < 0.7 < late
