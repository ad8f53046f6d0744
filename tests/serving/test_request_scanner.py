"""The kernel that reads large requests agrees with Python's JSON parser, or leaves the request to it."""

import json
import random
from collections import Counter

from sparseloom.data.features.feature import Feature
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema
from sparseloom.serving import request_scanner
from sparseloom.serving.encoding import Encoder
from sparseloom.serving.limits import BadRequest, Limits
from sparseloom.serving.requests import ParsedInstances

FEATURES = [
    Feature(name="id", role="categorical"),
    Feature(name="ID", role="categorical"),
    Feature(name="straße", role="categorical"),
    Feature(name="a.b", role="numeric", transform="buckets", edges=(0, 1, 10)),
    Feature(name="n", role="numeric", transform="buckets", edges=(-1, 2)),
    Feature(name="tags", role="multi"),
]
PLAIN = [None, 0, -7, 2**64 - 1, 0.25, -1.5e-7, "", "12", " 3 "]
OTHERS = [True, False, "é|x", "a{b", 'q"', 1e22, [], [5], [1, "x"], {"b": 2}, {"instances": [{"id": 1}]}]


def outcome(encoder, read):
    try:
        instances = read()
        if not len(instances):
            return []
        found = encoder.encode(instances).examples
        return [array.tolist() for array in (found.ids, found.lengths, found.bag_ids, found.bag_weights)]
    except BadRequest as error:
        return str(error)


def test_on_generated_requests_whole_and_damaged(monkeypatch):
    monkeypatch.setattr(request_scanner, "MIN_SCANNED_BYTES", 0)
    rng, limits, tally = random.Random(0), Limits(instances=4), Counter()
    encoder = Encoder(Schema(features=FEATURES, labels=[Label(name="y", task="binary")]))
    reader = request_scanner.RequestReader(encoder.columns)

    def row(share):
        names = [name for name in encoder.columns if rng.random() < share]
        names += [name for name in ("y", "N", "STRASSE", "a", "") if rng.random() < 0.02]
        return {name: rng.choice(OTHERS if rng.random() < 0.06 else PLAIN) for name in rng.sample(names, len(names))}

    for _ in range(4000):
        parts = [("instances", [row(0.7) for _ in range(rng.randrange(6))]), ("context", row(0.8))]
        style = rng.choice([{}, {"indent": 1}, {"separators": ",:"}])
        body = bytearray(json.dumps(dict(rng.sample(parts, 2)), ensure_ascii=False, **style).encode())
        if rng.random() < 0.5:
            at = rng.randrange(len(body))
            body[at : at + rng.choice([0, 1, 1, 999])] = rng.choice(
                [b"", *(bytes([b]) for b in b'{}[]",:\\\n\0\xff0.eE-+')]
            )
        body = bytes(body)
        expected = outcome(encoder, lambda body=body: ParsedInstances(body, reader.columns, limits))
        assert outcome(encoder, lambda body=body: reader.read(body, limits)) == expected, body
        if not isinstance(expected, str):
            tally[type(reader.read(body, limits))] += 1
    assert min(tally[request_scanner.ScannedInstances], tally[ParsedInstances]) > 200
