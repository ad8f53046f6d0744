"""Crosses, text, vectors and positions as ids, against plain Python and NumPy."""

import math
from itertools import pairwise, product

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from sparseloom.config.derived import crossed
from sparseloom.data.bad_rows import BadRows
from sparseloom.data.cells.ids import IdColumn
from sparseloom.data.features.crosses import MOST_PAIRS, count_pairs
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.positions import NUM_SLOTS, Positions
from sparseloom.data.features.vectors import VectorScaling
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.schema import Schema


def mix(word):
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def pair(left, right):
    return mix(mix(left + 0x9E3779B97F4A7C15) + right)


def encoded(features, columns, crosses=()):
    batch = pa.record_batch(columns)
    schema = crossed(Schema(features=features, labels=()), crosses)
    return schema.encode(Chunk(batch, np.arange(len(batch))), lambda row: f"row {row}")


def bags_of(examples, field):
    lengths, ids = examples.field(field)
    pairs = list(zip(ids.tolist(), examples.id_weights(field).tolist(), strict=True))
    return [pairs[start:stop] for start, stop in pairwise([0, *np.cumsum(lengths).tolist()])]


def assert_same_bags(actual, expected):
    assert [[key for key, _ in bag] for bag in actual] == [[key for key, _ in bag] for bag in expected]
    weights = [[weight for bag in bags for _, weight in bag] for bags in (actual, expected)]
    np.testing.assert_allclose(*weights, rtol=1e-5, atol=1e-6)


def test_crosses_of_every_kind():
    rng = np.random.default_rng(0)
    features = [
        Feature(name="tags", role="multi"),
        Feature(name="user", role="categorical"),
        Feature(name="price", role="numeric", transform="buckets", edges=(0.3, 0.6)),
        Feature(name="words", role="weighted", transform="none"),
    ]
    columns = {
        "tags": [rng.integers(9, size=rng.integers(4)).tolist() for _ in range(200)],
        "user": pa.array(rng.integers(5, size=200), mask=rng.random(200) < 0.2),
        "price": pa.array(rng.random(200), mask=rng.random(200) < 0.2),
        "words": [[f"w{key}:{rng.random():.2f}" for key in range(rng.integers(3))] for _ in range(200)],
    }
    crosses = [("tags", "user"), ("user", "price"), ("price", "tags", "words")]
    examples = encoded(features, columns, crosses)
    assert examples.is_bag.tolist() == [True, False, False, True, True, False, True]

    parts = {feature.name: bags_of(examples, field) for field, feature in enumerate(features)}
    for field, names in enumerate(crosses, len(features)):
        expected = parts[names[0]]
        for name in names[1:]:
            expected = [
                [(pair(a, b), x * y) for (a, x), (b, y) in product(left, right)]
                for left, right in zip(expected, parts[name], strict=True)
            ]
        assert_same_bags(bags_of(examples, field), expected)
    assert count_pairs(examples, [2, 0, 3]) == len(examples.field(6).ids)


@pytest.mark.parametrize(
    ("lengths", "kept"), [((900, 900), (16, 16)), ((900, 2), (128, 2)), ((1, 900), (1, 256)), ((20, 12), (20, 12))]
)
def test_the_product_of_long_bags_keeps_their_newest_ids(lengths, kept):
    features = [Feature(name=name, role="multi") for name in "ab"]
    left, right = (list(range(length)) for length in lengths)
    [bag] = bags_of(encoded(features, {"a": [left], "b": [right]}, [("a", "b")]), 2)
    assert [key for key, _ in bag] == [pair(a, b) for a, b in product(left[-kept[0] :], right[-kept[1] :])]
    assert len(bag) <= MOST_PAIRS


def bag_of_words(words):
    ids = [xxhash.xxh64_intdigest(word.encode()) for word in words]
    bag = ids[:1] + [key for left, right in pairwise(ids) for key in (right, pair(left, right))]
    return [(key, 1 / math.sqrt(len(bag))) for key in bag]


TEXTS = {
    "Red SHOES, size 42!": ["red", "shoes", "size", "42"],
    "  don't_stop\tnow ": ["don", "t", "stop", "now"],
    "": [],
    "...": [],
    "STRASSE Straße": ["strasse", "strasse"],
    "CAFÉ cafe\N{COMBINING ACUTE ACCENT}": ["cafe\N{COMBINING ACUTE ACCENT}"] * 2,
    "ΛΟΓΟΣ λογος Москва": ["λογοσ", "λογοσ", "москва"],
    "新款ｉＰｈｏｎｅ１５手机\N{FULLWIDTH COMMA}好。": ["新", "款", "iphone15", "手", "机", "好"],
    "great👍👍—really": ["great", "👍", "👍", "really"],
    "हिन्दी भाषा।": ["हिन्दी", "भाषा"],
}


def test_words_and_pairs():
    feature = Feature(name="title", role="text")
    expected = [bag_of_words(words) for words in TEXTS.values()]
    assert_same_bags(bags_of(encoded([feature], {"title": [*TEXTS, None]}), 0), [*expected, []])
    for text, bag in zip(TEXTS, expected, strict=True):  # A text's neighbours make no difference.
        assert_same_bags(bags_of(encoded([feature], {"title": pa.array(["x", text])[1:]}), 0), [bag])
    assert_same_bags(
        bags_of(encoded([feature], {"title": [["Red", "shoes"], None]}), 0), [bag_of_words(["red", "shoes"]), []]
    )


def test_text_must_be_unicode():
    with pytest.raises(BadRows, match=r"row 1.*not UTF-8") as refusal:
        encoded([Feature(name="title", role="text")], {"title": ["é".encode(), b"caf\xe9", b"\xf0"]})
    assert refusal.value.wrong.tolist() == [False, True, True]


@pytest.mark.parametrize("written", [list, str, lambda vector: "|".join(map(str, vector))])
def test_vectors_are_standardised(written):
    vectors = np.random.default_rng(0).normal([5, -100, 0, 0], [1, 30, 1e-3, 0], (50, 4)).astype(np.float32)
    feature = Feature(name="v", role="vector", scaling=VectorScaling.of(vectors))
    cells = [written(vector) for vector in [*vectors.tolist(), [1e9, math.nan, 0.0, 0.0]]]

    deviations = np.where(vectors.std(axis=0) > 0, vectors.std(axis=0), 1)
    standard = ((vectors.astype(np.float64) - vectors.mean(axis=0)) / deviations).tolist()
    standard.append([8, 0, -vectors[:, 2].mean() / deviations[2], 0])
    expected = [list(enumerate(np.array(vector) / 2)) for vector in standard]
    assert_same_bags(bags_of(encoded([feature], {"v": [*cells, None]}), 0), [*expected, [(4, 1)]])
    with pytest.raises(BadRows, match=r"row 1.*not a list of 4 numbers"):
        encoded([feature], {"v": [cells[0], written([1.0, 2.0])]})


def test_rare_and_new_positions_share_a_slot():
    positions = Positions.of(np.uint64([*range(1000), *range(700, 700 + NUM_SLOTS - 1)]))
    assert positions.counts == (*[2] * (NUM_SLOTS - 1), 1000 - NUM_SLOTS + 1)
    column = IdColumn(np.uint64([700, 702, 5, 2**63, 0]), np.array([True, True, True, True, False]))
    positions.to_slots(column)
    assert column.ids.tolist() == [0, 2, NUM_SLOTS - 1, NUM_SLOTS - 1, 0]
