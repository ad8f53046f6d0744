"""The kernel for a request's plain cells gives what the schema makes of a file's, under any rules."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from sparseloom.data.cells.rules import MISSING, CellRules
from sparseloom.data.features.feature import Feature
from sparseloom.data.loader import encode_all
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.serving.encoding import Encoder
from sparseloom.serving.limits import BadRequest, Limits
from sparseloom.serving.request_scanner import RequestReader

BUCKETS = {"role": "numeric", "transform": "buckets", "edges": (-1, 0, 7, 1e6)}
FEATURES = [
    Feature(name="id", role="categorical"),
    Feature(name="folded", role="categorical", rules=CellRules(fold=True)),
    Feature(name="whole", role="categorical", rules=CellRules(whole_numbers=True, missing_ids=MISSING)),
    Feature(name="coded", role="categorical", rules=CellRules(missing_ids=("-999",))),
    Feature(name="whole:buckets", source="whole", **BUCKETS),
    Feature(name="price", **BUCKETS),
    Feature(name="weight", rules=CellRules(units=("kg",), missing_numbers=(*MISSING, "-999")), **BUCKETS),
]
SCHEMA = Schema(features=FEATURES, labels=[])
NUMBERS = ["", "0", "7", "8", "-999", "123456789012"]
ODD_NUMBERS = ["7.0", "0.25", " 3 ", "1e3", "NA", "-0"]
WORDS = ["Paris", "a1b2c3d4", "007", "TRUE", "Cafe\N{COMBINING ACUTE ACCENT}", "1,013", "nan"]


@pytest.mark.parametrize("num_instances", [1, 5, 70])
def test_generated_requests(num_instances):
    rng = random.Random(num_instances)
    encoder = Encoder(SCHEMA)
    reader = RequestReader(encoder.columns)
    for _ in range(60):
        columns = {}
        for name in encoder.columns:
            odd = ODD_NUMBERS if name in ("price", "weight") else ODD_NUMBERS + WORDS
            columns[name] = rng.choices(NUMBERS + rng.sample(odd, rng.randrange(2)), k=num_instances)
        context = {name: columns.pop(name)[0] for name in rng.sample(encoder.columns, rng.randrange(4))}
        instances = pa.table(columns).to_pylist()

        body = json.dumps({"context": context, "instances": instances}).encode()
        actual = encoder.encode(reader.read(body, Limits())).examples
        [expected] = encode_all(Source(pa.Table.from_pylist([context | row for row in instances])), SCHEMA)
        np.testing.assert_array_equal(actual.present, expected.present)
        np.testing.assert_array_equal(actual.ids * actual.present, expected.ids * expected.present)


@pytest.mark.parametrize(("name", "cell"), [("price", "1e20"), ("price", "cheap"), ("id", "1.23457E+11")])
def test_a_bad_cell_is_still_refused(name, cell):
    encoder = Encoder(SCHEMA)
    body = json.dumps({"context": dict.fromkeys(encoder.columns, 1), "instances": [{}, {name: cell}]}).encode()
    with pytest.raises(BadRequest, match=rf"instances\[1\].{name}"):
        encoder.encode(RequestReader(encoder.columns).read(body, Limits()))
