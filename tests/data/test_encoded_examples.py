"""`Examples` and the shuffle's buffer, against lists of each example's cells."""

from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pytest
from support.oracles import contents

from sparseloom.data.bad_rows import BadRows
from sparseloom.data.examples import concatenate, rebatch
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema
from sparseloom.data.shuffle_buffer import ShuffleBuffer

ROWS = 150
SHAPES = {"one-hot": (3, 0), "bags": (0, 2), "both": (5, 3), "a word of fields": (64, 1), "wide": (131, 70)}


def encoded(schema, rows):
    batch = pa.RecordBatch.from_pylist(rows)
    return schema.encode(Chunk(batch, np.arange(len(rows))), str)


@pytest.fixture(params=SHAPES.values(), ids=SHAPES, scope="module")
def data(request):
    """A schema whose two kinds of field are mixed up, and rows for it."""
    one_hot_fields, bag_fields = request.param
    rng = np.random.default_rng(0)
    roles = rng.permutation(["categorical"] * one_hot_fields + ["multi"] * bag_fields)
    features = [Feature(name=f"f{field}", role=role) for field, role in enumerate(roles)]

    def cell(role):
        ids = rng.integers(-2, 50, size=rng.integers(4)).tolist()
        return ids if role == "multi" else ids[0] if ids else None

    rows = [
        {"y": row, "w": row % 3, "g": row % 5 or None} | {feature.name: cell(feature.role) for feature in features}
        for row in range(ROWS)
    ]
    return Schema(features=features, labels=[Label(name="y", task="regression")], weight="w", group="g"), rows


def test_fields_hold_their_cells(data):
    schema, rows = data
    examples = encoded(schema, rows)
    for field, feature in enumerate(schema.features):
        cells = [row[feature.name] for row in rows]
        bags = [cell if feature.is_list else [cell] * (cell is not None) for cell in cells]
        assert examples.field(field).lengths.tolist() == examples.lengths[field].tolist() == list(map(len, bags))
        assert examples.field(field).ids.view(np.int64).tolist() == [item for bag in bags for item in bag]
    assert examples.num_ids == examples.lengths.sum()
    assert not examples.ids[~examples.present].any()


def test_taking_and_cutting_give_what_encoding_those_rows_does(data):
    schema, rows = data
    examples = encoded(schema, rows)
    buffer = ShuffleBuffer(schema, ROWS)
    for start in (100, 0, 50):
        buffer.put(start, examples.part(start, start + 50))

    for count in (20, 32, 333):
        picks = np.random.default_rng(count).integers(ROWS, size=count)
        expected = contents(encoded(schema, [rows[pick] for pick in picks]))
        assert contents(examples.take(picks)) == expected
        assert contents(buffer.take(picks)) == expected
        assert contents(concatenate(list(rebatch(buffer.take(picks).split(7), 30)))) == expected
    assert contents(concatenate([examples.take(picks[:0]), examples])) == contents(examples)


def test_a_batch_of_long_lists_ends_with_the_slice_that_passes_the_limit(data):
    schema, rows = data
    examples = encoded(schema, rows)
    ids_before = np.append(0, (len(examples.ids) + examples.bag_lengths.sum(axis=0)).cumsum()).astype(int)
    most_ids = ids_before[25]
    start = 0
    for batch in list(rebatch(examples.split(11), 1000, 4, most_ids))[:-1]:
        stop = start + len(batch)
        assert len(batch) % 4 == 0
        assert ids_before[stop - 4] <= ids_before[start] + most_ids < ids_before[stop]
        start = stop
    assert start > ROWS // 2
    assert {48, 96, 144, ROWS} <= set(accumulate(map(len, rebatch(examples.split(11), 48, 4, most_ids))))


@pytest.mark.parametrize("kind", ["int8", "int32", "int64", "uint32", "uint64", "float32", "float64"])
def test_stored_numbers_are_encoded_into_batches_from_any_offset(kind):
    rng = np.random.default_rng(0)
    values = rng.integers(0 if kind[0] == "u" else -100, 100, ROWS)
    is_blank = rng.random(ROWS) < 0.3
    edges = (-50, 0, 7)
    cells = pa.array(values.astype(kind), mask=is_blank)
    batch = pa.record_batch({"id": cells, "text": cells.cast(pa.string()), "full": values.astype(kind), "x": cells})
    features = [Feature(name=name, role="categorical") for name in ("id", "text", "full")]
    features.append(Feature(name="x", role="numeric", transform="buckets", edges=edges))
    schema = Schema(features=features, labels=[])

    for size in (1, 13, 64, ROWS):
        chunks = (Chunk(batch[start:stop], np.arange(start, stop)) for start, stop in pairwise([0, 3, 67, ROWS]))
        examples = concatenate(list(rebatch((schema.partly_encode(chunk, str) for chunk in chunks), size)))
        buckets = np.searchsorted(edges, values) + 1
        expected = [values * ~is_blank, values * ~is_blank, values, buckets * ~is_blank]
        np.testing.assert_array_equal(examples.ids.view(np.int64), expected)
        np.testing.assert_array_equal(examples.present, [~is_blank, ~is_blank, [True] * ROWS, [True] * ROWS])


@pytest.mark.parametrize("value", [np.inf, -1.0000001e19])
def test_a_stored_number_that_is_too_large_is_refused_with_its_place(value):
    features = [Feature(name=name, role="numeric", transform="buckets") for name in "ab"]
    schema = Schema(features=[Feature(name="tags", role="multi"), *features], labels=[])
    chunk = Chunk(pa.record_batch({"tags": ["x"] * 3, "a": [1, 2, 1e19], "b": [0, 0, value]}), np.arange(5, 8))
    with pytest.raises(BadRows, match=r'^7: column "b" is .* must be finite'):
        list(rebatch([schema.partly_encode(chunk, str)], 2))


def test_an_examples_hash_follows_all_its_cells_and_nothing_else():
    roles = {"a": "categorical", "b": "categorical", "c": "weighted", "d": "weighted"}
    features = [Feature(name=name, role=role) for name, role in roles.items()]
    schema = Schema(features=features, labels=[Label(name="y", task="regression")], weight="w")
    row = {"a": "0", "b": "", "c": "1|2", "d": "", "y": 0, "w": 1}
    changes = [{}, {"a": ""}, {"a": "", "b": "0"}, {"b": "0"}, {"c": "2|1"}, {"c": "1", "d": "2"}, {"c": "1|2:3"}]
    changes += [{"d": "0"}, {"y": 1}, {"y": 1, "w": 0}]
    rows = [row | change for change in changes]
    hashes = encoded(schema, rows).hashes().tolist()
    assert len(set(hashes)) == len(rows)
    assert hashes == [encoded(schema, [row]).hashes()[0] for row in rows]
