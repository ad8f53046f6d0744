import random
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells import ids, numbers
from sparseloom.data.examples import concatenate, rebatch
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.arrow_types import plain
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema


def id_of(text):
    if re.fullmatch(r"-?(0|[1-9][0-9]*)(\.0+)?", text) and -(2**63) <= int(text.split(".")[0]) < 2**64:
        return int(text.split(".")[0]) % 2**64
    return xxhash.xxh64_intdigest(text.encode())


def as_lists(bags):
    return [bag.tolist() for bag in np.split(bags.ids, np.cumsum(bags.lengths)[:-1])]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()], ids=str)
def test_text_is_its_integer_or_its_xxh64(kind):
    rng = random.Random(0)
    texts = [
        "",
        "0",
        "-0",
        "007",
        "-",
        "1.",
        "1.0",
        "260.000",
        "1.01",
        "+1",
        "1e3",
        "12e45678",
        "1.5e-3",
        "1.25e+1",
        "68fd1e64",
        "ü",
        "1" * 40,
    ]
    texts += [
        str(edge + step) for edge in (2**63, -(2**63), 2**64, 10**19, 10**20, 3 * 2**63) for step in range(-11, 11)
    ]
    texts += ["".join(rng.choices("0123456789-.", k=rng.randint(1, 22))) for _ in range(3000)]
    texts += [sign + "".join(rng.choices("0123456789", k=size)) for size in range(1, 22) for sign in ["", "-"] * 9]
    texts += ["".join(rng.choices("abcé€\0", k=length)) for length in range(200)]
    array = pa.array(["skipped", *texts, None]).cast(kind).slice(1)
    assert as_lists(ids.to_id(array)) == [[id_of(text)] if text else [] for text in [*texts, ""]]


@pytest.mark.parametrize(
    "array",
    [
        pa.array([260, None, -4], pa.int16()),
        pa.array([260, None, 2**64 - 4], pa.uint64()),
        pa.array([260.0, float("nan"), -4.0]),
        pa.array([260.0, None, -4.0], pa.float32()),
        pa.array(["260.0", "", "-4"], pa.string_view()),
        pa.array(["260", None, "-4"]).dictionary_encode(),
        pa.array([Decimal("260.00"), None, Decimal(-4)]),
    ],
    ids=lambda array: str(array.type),
)
def test_a_value_is_the_same_id_in_every_type(array):
    assert as_lists(ids.to_id(plain(pa.record_batch([array], ["x"]))["x"])) == [[260], [], [2**64 - 4]]


def test_a_float_is_the_same_id_however_it_is_printed():
    values = [1e10, 1.5e7, -1234e9, 2.0**53, 0.0, 5.0, float("nan")]
    expected = as_lists(ids.to_id(pa.array(values)))
    for printed in (pa.array(values).cast(pa.string()), [f"{v:.18e}" for v in values], [f" {v} " for v in values]):
        assert as_lists(ids.to_id(pa.array(printed))) == expected
    assert as_lists(ids.to_id(pa.array(["1.0E10", "1.5E7", "260,0"]))) == [[10**10], [15 * 10**6], [260]]


@pytest.mark.parametrize(
    "array",
    [
        pa.array([1.0, 2.0**53 + 2]),
        pa.array([1.0, 2.0**24 + 2], pa.float32()),
        *(
            pa.array(["1", text])
            for text in ("1.23E+18", "1,23E+18", "1.23457E+11", "1.0000094181510943e+18", "9.1e+15")
        ),
    ],
)
def test_floats_that_may_have_lost_digits_are_not_ids(array):
    with pytest.raises(BadCell) as error:
        ids.to_id(array)
    assert error.value.position == 1


def test_lists_and_joined_text_are_the_same_bags():
    expected = [[id_of("a"), 7], [], [], [id_of("b")]]
    assert as_lists(ids.to_bags(pa.array(["a|7", "", None, "|b|"]))) == expected
    assert as_lists(ids.to_bags(pa.array([["x"], ["a", "7"], [], None, [None, "b"]]).slice(1))) == expected


def test_weighted_ids_are_the_same_as_text_pairs_or_a_map():
    pairs = [[("a", 0.5), ("7", -2.0)], [], [("x:y", 1.0)]]
    kind = pa.struct([("id", pa.string()), ("weight", pa.float64())])
    for array in (
        pa.array(["a:0.5; 7:-2", None, "x:y:1;"]),
        pa.array([["a:0.5", "7:-2e0"], [], ["x:y:1"]]),
        pa.array(pairs, pa.list_(kind)),
        pa.array(pairs, pa.map_(pa.string(), pa.float32())),
    ):
        bags, weights = ids.to_weighted(plain(pa.record_batch([array], ["x"]))["x"], ";")
        assert (as_lists(bags), weights.tolist()) == ([[id_of("a"), 7], [], [id_of("x:y")]], [0.5, -2, 1])
    assert ids.to_weighted(pa.array(["a|b:3"]))[1].tolist() == [1, 3]
    with pytest.raises(BadCell) as error:
        ids.to_weighted(pa.array(["a:1|b:2", "", "a:1|b:x"]))
    assert error.value.wrong.tolist() == [False, False, True]


def test_decimals_have_the_bits_that_python_gives_them():
    rng = random.Random(0)
    texts = [
        f"{rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30):.{rng.randint(0, 22)}{rng.choice('efg')}}"
        for _ in range(5000)
    ]
    assert numbers.to_numbers(pa.array(texts)).values.tolist() == list(map(float, texts))


@pytest.mark.parametrize(
    ("texts", "mark", "expected"),
    [
        (
            ["12,5", "-0,125", "1.234,5", "1\u00a0234,5", "1,5E+03", "1,234", "7"],
            None,
            [12.5, -0.125, 1234.5, 1234.5, 1500, 1.234, 7],
        ),
        (["1,234.5", "1,234,567", "1,234", "1.234"], None, [1234.5, 1234567, 1234, 1.234]),
        (["1,001"], ",", [1.001]),
        (["1,001"], ".", [1001]),
    ],
)
def test_commas_in_numbers(texts, mark, expected):
    assert numbers.numbers(pa.array(texts), "", decimal_separator=mark).tolist() == np.float32(expected).tolist()


@pytest.mark.parametrize("extra", [[], ["four"]], ids=["all numbers", "with text"])
def test_numbers_read_as_python_reads_them(extra):
    texts = ["1", "-7", "0.1", ".5", "5.", "1e-3", "+2.5E4", "007", "1" * 25, "inf", "18446744073709551615"]
    missing = ["", None, "nan"] + (["NA", "?", "null", " n/a "] if extra else [])
    values, styles = numbers.to_numbers(pa.array([*texts, *missing, *extra]))
    text = styles == numbers.TEXT
    np.testing.assert_array_equal(values, [*map(float, texts), *[np.nan] * (len(missing) + len(extra))])
    assert text.sum() == len(extra) == text[-1]


@pytest.mark.parametrize("count", [0, 1, 2, 7, 8, 255])
def test_buckets_agree_with_searchsorted(count):
    rng = np.random.default_rng(count)
    edges = np.sort(rng.normal(size=count)).astype(np.float32)
    values = np.concatenate([rng.normal(size=500).astype(np.float32), edges])
    feature = Feature(name="x", role="numeric", transform="buckets", edges=edges.tolist())
    bags, _ = feature.encode(pa.array([*values.tolist(), None]))
    assert bags.ids.tolist() == [*(np.searchsorted(edges, values) + 1), 0]


@pytest.mark.parametrize("count", [3, 50, 20_000])
def test_buckets_are_right_however_the_edges_lie(count):
    rng = np.random.default_rng(count)
    crowded = 1.7e9 + 128 * np.arange(60)
    for edges in ([0], [-0.0, 1], [-1e19, 0, 1e-30, 1e19], [-5, 0, *crowded], crowded, np.arange(-40, 4000) / 8):
        edges = np.array(edges, np.float32)
        near = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, 1e10), [0, -0.0, -1e19, 1e19]])
        values = rng.choice(near, count).astype(np.float32)
        feature = Feature(name="x", role="numeric", transform="buckets", edges=edges.tolist())
        np.testing.assert_array_equal(feature.encode(pa.array(values))[0].ids, np.searchsorted(edges, values) + 1)


def test_what_lies_under_a_null_is_no_id():
    is_valid = pa.py_buffer(np.packbits([0] * 9 + [1, 0, 1], bitorder="little"))
    for full in (pa.array(range(12)), pa.array(range(12), pa.int8()), pa.array(map(str, range(12)))):
        cells = pa.Array.from_buffers(full.type, 12, [is_valid, *full.buffers()[1:]])[9:]
        assert as_lists(ids.to_id(cells)) == [[9], [], [11]]


def test_encoded_rows_keep_their_bags_through_taking_cutting_and_joining():
    rng = np.random.default_rng(0)
    tags = [rng.integers(9, size=rng.integers(4)).tolist() for _ in range(50)]
    table = {
        "y": np.arange(50),
        "id": [None if n % 7 == 0 else n for n in range(50)],
        "tags": tags,
        "x": np.arange(50) - 9,
    }
    features = [
        Feature(name="id", role="categorical"),
        Feature(name="tags", role="multi"),
        Feature(name="x", role="numeric", transform="log"),
    ]
    schema = Schema(features=features, labels=[Label(name="y", task="regression")])
    examples = schema.encode(Chunk(pa.record_batch(table), np.arange(50)), str)
    picks = rng.integers(50, size=80)
    batches = list(rebatch(examples.take(picks).split(7), 30))
    assert [len(batch) for batch in batches] == [30, 30, 20]
    result = concatenate(batches)
    assert result.labels[:, 0].tolist() == picks.tolist()
    assert as_lists(result.field(0)) == [[] if n % 7 == 0 else [n] for n in picks]
    assert as_lists(result.field(1)) == [tags[n] for n in picks]
    assert as_lists(result.field(2)) == [[1]] * len(picks)
    weights = [1 / len(tags[n]) for n in picks for _ in tags[n]] + [
        np.sign(n - 9) * np.log1p(abs(n - 9)) for n in picks
    ]
    np.testing.assert_allclose(result.bag_weights, weights, rtol=1e-6)
