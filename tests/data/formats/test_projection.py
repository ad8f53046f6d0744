"""A reader that converts cells early gives the examples, and the errors, that their text does."""

import csv
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from support import writers
from support.oracles import contents

from sparseloom.data.cells.rules import CellRules
from sparseloom.data.examples import concatenate
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.csv import CsvReader
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError

PLAIN_IDS = [
    "",
    "0",
    "7",
    "-7",
    "007",
    "12345678",
    "01234567",
    "68fd1e64",
    "12e45678",
    "us",
    "True",
    "nan",
    "-",
    "NULL",
]
PLAIN_IDS += ["123456789", str(2**64 - 1), str(2**64), "-999", "0e1e2e3e-1e2e-4e3e-8e4e-5e6e7e8e9e0e", "Paris", "a b"]
ODD_IDS = [
    "7.0",
    "1.5",
    "1e-5",
    "1,013",
    "0E-8",
    "1e+3",
    "e\N{COMBINING ACUTE ACCENT}abcde",
    'a"b',
    "Paris.",
    "\x0c0E-8",
]
ODD_IDS += ["2026-01-01T00:00:00Z", "7\N{NO-BREAK SPACE}"]
PLAIN_NUMBERS = ["", "0", "3", "007", "-1", "+2", "0.25", "1e3", "99999999", "16777217", "123456789012", "-999"]
ODD_NUMBERS = ["n/a", "1,5", "0.30000000000000004", "1 000", "5kg"]
ID_RULES = [
    CellRules(),
    CellRules(normalize=False),
    CellRules(fold=True),
    CellRules(pad="0"),
    CellRules(missing_ids=("null", "-", "-999", "007")),
    CellRules(whole_numbers=True, missing_ids=("null",)),
]
NUMBER_RULES = [CellRules(units=("kg",)), CellRules(units=("kg",), missing_numbers=("", "n/a", "-999"))]
LABEL = Label(name="click", task="binary")


def numeric(name, rules=NUMBER_RULES[0], transform="buckets"):
    return Feature(name=name, role="numeric", transform=transform, edges=(-1, 0.25, 7, 16777216), rules=rules)


def encoded(source, schema, columns):
    return concatenate([schema.encode(chunk, source.locate) for chunk in source.chunks(columns)])


def types_read(source, schema):
    return next(source.chunks(schema.projection)).batch.schema.types


def as_csv(columns):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()


def parquet(columns, path):
    pq.write_table(pa.table(columns), path)
    return path


FORMS = {
    "csv": lambda columns, save: save(as_csv(columns)),
    "jsonl": lambda columns, save: save(writers.json_lines(pa.table(columns).to_pylist())),
    "parquet": lambda columns, save: parquet(columns, save("")),
    "frame": lambda columns, save: {name: pa.array(cells).dictionary_encode() for name, cells in columns.items()},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_kind_of_cell_means_what_its_text_does(form, save):
    rng = random.Random(0)
    columns = {"click": rng.choices("01", k=200)}
    features = []
    for cell in PLAIN_IDS + ODD_IDS:
        for rules in ID_RULES:
            features.append(Feature(name=f"c{len(features)}", role="categorical", rules=rules))
            columns[features[-1].name] = rng.choices(["", "5", cell], k=200)
    for cell in PLAIN_NUMBERS + ODD_NUMBERS:
        for rules in NUMBER_RULES:
            features.append(numeric(f"c{len(features)}", rules, transform=rng.choice(["buckets", "none"])))
            columns[features[-1].name] = rng.choices(["", "5", cell], k=200)
    schema = Schema(features=features, labels=[LABEL])
    source = Source(form(columns, save))
    assert {pa.uint64(), pa.string()} <= set(types_read(source, schema))
    assert contents(encoded(source, schema, schema.projection)) == contents(encoded(Source(columns), schema, columns))


def test_bare_text_is_converted_in_blocks_of_any_size(save, monkeypatch):
    rng = random.Random(0)
    tokens = [rng.choice(["", f"{rng.getrandbits(28):07x}f"]) for _ in range(1000)]
    counts = [rng.randrange(-3, 10 ** rng.randrange(7)) for _ in tokens]
    path = save(as_csv({"click": ["1"] * 1000, "count": counts, "token": tokens}))
    schema = Schema(
        features=[numeric("count", transform="none"), Feature(name="token", role="categorical")], labels=[LABEL]
    )
    for size in (100, 3000, 1 << 20):
        monkeypatch.setattr(CsvReader, "_block_size", size)
        source = Source(path)
        assert types_read(source, schema) == [pa.float32(), pa.uint64(), pa.float32()]
        examples = encoded(source, schema, schema.projection)
        assert examples.ids[0].tolist() == [xxhash.xxh64_intdigest(token.encode()) if token else 0 for token in tokens]
        assert examples.present[0].tolist() == list(map(bool, tokens))
        np.testing.assert_array_equal(examples.bag_weights, counts)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    ("column", "cell"), [("id", "1.23E+15"), ("id", "1e+17"), ("x", "2e19"), ("x", "no"), ("click", "2.0")]
)
def test_a_bad_cell_is_reported_as_it_is_written(form, column, cell, save):
    columns = {"click": ["1"] * 200, "id": ["a"] * 200, "x": ["3"] * 200}
    columns[column][130] = cell
    schema = Schema(features=[Feature(name="id", role="categorical"), numeric("x")], labels=[LABEL])
    source = Source(form(columns, save))
    with pytest.raises(InputError) as error:
        encoded(source, schema, schema.projection)
    assert str(error.value).startswith(source.locate(130))
    assert f'"{column}" is "{cell}"' in str(error.value)


@pytest.mark.parametrize("values", [["a", "", "7"], ["a", None, "7"], [3, 5, 7]], ids=str)
def test_a_dictionary_may_have_blanks_among_its_values_and_its_indices(values):
    indices = pa.array([0, 1, None, 2, 1, 0, None, 2, 2], pa.int8())
    cells = pa.DictionaryArray.from_arrays(indices, pa.array(values))[1:]
    schema = Schema(features=[Feature(name="id", role="categorical")], labels=[])
    expected = encoded(Source({"id": cells.to_pylist()}), schema, ["id"])
    assert contents(encoded(Source({"id": cells}), schema, schema.projection)) == contents(expected)


@pytest.mark.parametrize("write", [writers.json_lines, writers.tfrecord])
def test_typed_records_are_converted_whichever_values_they_have(write, save):
    rng = random.Random(0)
    values = {
        "integer": [-4, 2**40, 7],
        "mixed": [7, "7", "seven"],
        "float": [7.0, 0.5],
        "list": [7, [8]],
        "x": [-3, 0.5, "8", 2**40],
        "y": [0.25, 7.0],
    }
    rows = [{name: rng.choice(cells) for name, cells in values.items() if rng.random() < 0.7} for _ in range(200)]
    features = [Feature(name=name, role="categorical") for name in list(values)[:4]] + [numeric("x"), numeric("y")]
    schema = Schema(features=features, labels=[])
    source = Source(save(write([row for row in rows if row])))
    is_converted = [kind == pa.uint64() for kind in types_read(source, schema)[:3]]
    assert is_converted == [True, True, False]
    assert contents(encoded(source, schema, schema.projection)) == contents(encoded(source, schema, schema.columns))


def test_a_column_with_another_purpose_keeps_its_text(save):
    source = Source(save("click,user,item\n1,a,b\n"))
    features = [Feature(name=name, role="categorical") for name in ("user", "item", "ITEM")]
    assert types_read(source, Schema(features=features[:2], labels=[], group="user")) == [pa.string(), pa.uint64()]
    assert types_read(source, Schema(features=features[1:], labels=[])) == [pa.string(), pa.string()]
    kept = Schema(features=features[:2], labels=[]).projection.with_text(["item", "click"])
    assert next(source.chunks(kept)).batch.to_pylist() == [
        {"user": xxhash.xxh64_intdigest(b"a"), "item": "b", "click": "1"}
    ]
