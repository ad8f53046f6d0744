"""Feed damaged input to the parsers that we wrote. Each must read it, or refuse it with one of our own errors.

`make fuzz` runs this with NUMBA_BOUNDSCHECK=1, under which a kernel that strays raises IndexError. A case that fails is
printed with its seed, and its input is kept in FOLDER/failures.
"""

import argparse
import faulthandler
import json
import logging
import random
import shutil
import sys
import time
import traceback
import warnings
import zlib
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from support import writers
from support.oracles import contents

import sparseloom as sl
from sparseloom.data import discovery
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells import ids
from sparseloom.data.cells import numbers as numerals
from sparseloom.data.examples import concatenate
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.blocks import BlockReader
from sparseloom.data.formats.csv import CsvReader
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.records import ParsedRecords
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, SparseloomError
from sparseloom.fs import files
from sparseloom.kernels import memory
from sparseloom.kernels.parse import libsvm
from sparseloom.kernels.parse.csv import find_marks
from sparseloom.serving import request_scanner
from sparseloom.serving.encoding import Encoder
from sparseloom.serving.requests import BadRequest, Limits, ParsedInstances
from sparseloom.tools import id_files, vectors

TESTS = Path(__file__).parent.parent

SLOW_SECONDS = 5

ROW = {"label": 1, "user": 2**64 - 1, "name": 'é😀\\"\n', "tags": ["a:1.5", "b"], "price": -1.5e-7, "none": []}
LINES = {
    "csv": [b'1,1.5e+10, "a""b,\nc" ,-0.0\n', b"0,68fd1e64,,18446744073709551615\n"],
    "tsv": [b"1\t2\t3\t4\n", b'0\t"\t"\t1,5\t1.2E7\r\n'],
    "::": [b'1::a: b::"c::d"::\n'],
    "spark": [b'1,"24\\" a,\nb","\\\\",""\n', b'0,"\\"",a\\,"\\"x\\", y"\n'],
    "spaces": [b'  1  "a b"   c 4 \n', b"0 1 2 3\n"],
    "jsonl": [writers.json_lines([ROW]), b'{"a":{"b":[{"c":null},[true,NaN]]},"d":{}}\n'],
    "libsvm": [b"+1 qid:3 1:0.5 22:-1e-3 # note\n", b"3:1\n", b"0,1:1,2:1\n"],
    "xgboost": [b"1:0.5 1:0.5 22:1\n", b"0:2;3:1|4:1\n"],
    "libffm": [b"0 1:2:0.5 10:3:1\n"],
    "vw": [b"1 2 0.5 'tag|a:2 b c:0.5 | d |e\n", b"-1 t| x\n", b"t|a b:text :0.5 :1 c:-\n"],
    "tfrecord": [writers.example(ROW), writers.example(ROW, packed=False)],
}
HEADERS = {
    "csv": b"label,a,b,c\n",
    "tsv": b"label\ta\tb\tc\n",
    "::": b"label::a::b::c\n",
    "spark": b"label,a,b,c\n",
    "spaces": b"label a b c\n",
}
FORMAT_NAMES = {"::": None, "spark": None, "spaces": None}
VECTORS = [
    (b"", b"word 0.5 -1e-3 2 \n"),
    (b"2 2\n", b'" 0.5 1\n'),
    (b"", b"7\t0.5,1.5\n"),
    (b"id,embedding,show\n", b'7,"[0.5, 1]",3\n'),
    (b",word,0,1\n", b"0,a,0.5,1.5\n"),
    (b"", b'{"id": 7, "embedding": [0.5, 1]}\n'),
]
VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    2**31,
    2**64,
    0.5,
    -1e300,
    "",
    "a|b:2",
    "../x",
    "é",
    [],
    [1],
    [[1, "a"]],
    {},
    {"a": 1},
]
FRAGMENTS = [
    *(bytes([byte]) for byte in b"\"'\\,:|{}[]#\n\r\t .-+eE0\0\x7f\x80\xff"),
    b"\\u",
    b"\\ud83d",
    b"9" * 25,
    b"\xff" * 11,
]


def damaged(rng, data):
    """Return the bytes with up to six stretches replaced, which may be empty or reach to the end."""
    for _ in range(rng.choice([0, 1, 1, 2, 6])):
        at = rng.randint(0, len(data))
        size = rng.choice([0, 1, 1, 4, len(data)])
        replacements = [b"", rng.choice(FRAGMENTS), rng.choice(FRAGMENTS) * 70, rng.randbytes(1), data[at // 2 : at]]
        data = data[:at] + rng.choice(replacements) + data[at + size :]
    return data


def saved(rng, path, data):
    """Write a file, at times damaged as a whole, in UTF-16, or compressed."""
    if rng.random() < 0.05:
        data = data.decode("latin-1").encode("utf-16")
    if rng.random() < 0.05:
        data = zlib.compress(data)
    path.write_bytes(damaged(rng, data) if rng.random() < 0.2 else data)
    BlockReader._block_size = CsvReader._block_size = rng.choice([200, 4096])
    return path


def data_file(kind, rng, path):
    """Read a damaged file of examples, and convert each column in every way."""
    lines = [damaged(rng, rng.choice(LINES[kind])) for _ in range(rng.choice([1, 3, 25]))]
    if kind == "tfrecord":  # With good checksums, or the damage would never reach the protocol buffer's parser.
        lines = [writers.record(line) for line in lines]
    saved(rng, path, HEADERS.get(kind, b"") + b"".join(lines))
    options = Options(
        format=None if rng.random() < 0.2 else FORMAT_NAMES.get(kind, kind),
        targets=rng.choice([(), ("label", "weight")]),
        skip_bad_rows=rng.random() < 0.9,
        encoding=rng.choice([None, None, None, "utf-8", "gbk"]),
    )
    source = Source(path, options)
    source.discover()
    rows = 0
    for batch, numbers in source.chunks(source.columns):
        batch.validate(full=True)
        source.locate(int(numbers[-1]))
        rows += len(numbers)
        for column in batch.columns:
            for convert in (ids.to_bags, ids.to_weighted, numerals.to_numbers):
                with suppress(BadCell):
                    convert(column)
    check_early_conversion(source, rng)
    return rows


def check_early_conversion(source, rng):
    """A reader that knows the columns' uses gives the examples, or the refusal, that the stored cells do."""
    kinds = [{"role": "categorical"}, {"role": "numeric", "transform": "buckets", "edges": (0, 1, 10)}]
    schema = Schema(features=[Feature(name=name, **rng.choice(kinds)) for name in source.columns], labels=[])

    def outcome(columns):
        try:
            parts = [schema.encode(chunk, source.locate) for chunk in source.chunks(columns)]
        except InputError:
            return None
        return parts and contents(concatenate(parts))

    assert outcome(schema.projection) == outcome(schema.columns)


def json_as_python_reads_it(rng, path):
    """Whatever line Python reads as an object is a row here too."""
    line = damaged(rng, rng.choice(LINES["jsonl"])[:-1]).replace(b"\n", b"").replace(b"\r", b"")
    try:
        if not isinstance(json.loads(line.decode()), dict):
            return 0
    except (ValueError, RecursionError):
        return 0
    path.write_bytes(b'{"label": 1}\n' + line)
    try:
        assert sum(len(chunk.rows) for chunk in Source(path).chunks(["label"])) == 2
    except InputError as error:
        assert "twice" in str(error) or "nested" in str(error)  # noqa: PT017
    return 1


def vector_file(rng, path):
    """Read a damaged file of ids and vectors, as `import` does."""
    header, line = rng.choice(VECTORS)
    saved(rng, path, damaged(rng, header + line * rng.choice([1, 3])))
    batches = vectors.read_vectors(discovery.find(path)[0], None, id_files.IdReading())
    return sum(len(batch.vectors) for batch in batches)


@cache
def request_readers():
    features = [
        Feature(name="id", role="categorical"),
        Feature(name="straße", role="categorical"),
        Feature(name="a.b", role="numeric", transform="buckets", edges=(0, 1, 10)),
        Feature(name="tags", role="multi"),
        Feature(name="bag", role="weighted"),
    ]
    encoder = Encoder(Schema(features=features, labels=[Label(name="y", task="binary")]))
    request_scanner.MIN_SCANNED_BYTES = 0
    return encoder, request_scanner.RequestReader(encoder.columns)


def request(rng, path):
    """The kernel that scans a request gives the ids, or the refusal, that Python's JSON parser does."""
    encoder, reader = request_readers()
    limits = Limits(instances=4)

    def row():
        values = VALUES if rng.random() < 0.1 else [None, 7, -0.25, "12"]
        return {name: rng.choice(values) for name in encoder.columns if rng.random() < 0.8}

    def outcome(read):
        try:
            instances = read()
            return contents(encoder.encode(instances)) if len(instances) else []
        except BadRequest as error:
            return str(error)

    content = {"instances": [row() for _ in range(rng.randrange(6))], "context": row()}
    body = damaged(rng, json.dumps(content, ensure_ascii=False).encode())
    path.write_bytes(body)
    expected = outcome(partial(ParsedInstances, body, reader.columns, limits))
    assert outcome(partial(reader.read, body, limits)) == expected
    if isinstance(expected, str):
        raise InputError(expected)
    return len(content["instances"])


def altered(rng, document):
    """Return a JSON document with one value, at any depth, replaced, removed or repeated."""
    if not isinstance(document, dict | list) or not document or rng.random() < 0.05:
        return rng.choice(VALUES)
    result = document.copy()
    key = rng.choice(list(document) if isinstance(document, dict) else range(len(document)))
    for name in ("run", "tables", "job", "encoding", "features"):  # These hold most of the values.
        if isinstance(document, dict) and name in document and rng.random() < 0.4:
            key = name
            break
    if rng.random() < 0.05:
        del result[key]
    elif isinstance(result, list) and rng.random() < 0.1:
        result.append(result[key])
    else:
        result[key] = altered(rng, document[key])
    return result


def manifest(rng, path):
    """Open a stored model whose manifest is wrong but has the right checksum, or whose head is wrong."""
    stored = rng.choice(sorted(rows.parent for rows in TESTS.glob("formats/*/rows.csv")))
    shutil.copytree(stored / "run", path)
    head = json.loads((path / "head.json").read_bytes())
    target = path / "checkpoints" / head["best"] / "manifest.json"
    if rng.random() < 0.15:
        head = altered(rng, head)
    else:
        data = target.read_bytes()
        data = damaged(rng, data) if rng.random() < 0.1 else json.dumps(altered(rng, json.loads(data))).encode()
        target.write_bytes(data)
        head["checkpoints"][head["best"]]["checksum"] = files.checksum(data)
    (path / "head.json").write_text(json.dumps(head))
    return len(sl.load(path, threads=1).predict(stored / "rows.csv"))


TARGETS = {
    **{kind: partial(data_file, kind) for kind in LINES},
    "json": json_as_python_reads_it,
    "vectors": vector_file,
    "requests": request,
    "manifests": manifest,
}


def has_bounds_checks():
    """Tell whether the checks are on, both for a read past the text's end and for a write past an output's."""
    unended = ParsedRecords(np.frombuffer(b"1 2:3", np.uint8), libsvm.FIXED_COLUMNS)
    caught = 0
    for call in (
        lambda: libsvm.parse(unended.data, has_fields=False, has_weights=False, out=unended.out),
        lambda: find_marks(np.frombuffer(b",,,", np.uint8), ord(","), memory.empty(64, np.int32)[:1]),
    ):
        try:
            call()
        except IndexError:
            caught += 1
    return caught == 2


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", type=int, default=5000, help="for each target")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    arguments = parser.parse_args()

    assert has_bounds_checks(), "Run this with NUMBA_BOUNDSCHECK=1 and a NUMBA_CACHE_DIR of its own."
    faulthandler.enable()
    warnings.filterwarnings("ignore", ".*Cannot cache compiled function")  # It may start with a colour.
    logging.getLogger("sparseloom").setLevel(logging.ERROR)
    pa.set_cpu_count(1)
    path = arguments.folder / "case"
    (arguments.folder / "failures").mkdir(parents=True, exist_ok=True)

    rows = Counter()
    refusals = Counter()
    failures = Counter()
    for target in arguments.targets:
        for case in range(arguments.cases):
            name = f"{target}-{arguments.seed}-{case}"
            remove(path)
            started = time.process_time()
            try:
                try:
                    rows[target] += TARGETS[target](random.Random(name), path)
                except SparseloomError:
                    refusals[target] += 1
                is_compiling = case < 100
                assert is_compiling or time.process_time() - started < SLOW_SECONDS, "It took too long."
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                kind = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
                failures[kind] += 1
                if failures[kind] == 1:
                    print(f"{name}:\n{traceback.format_exc()}", file=sys.stderr)
                    remove(arguments.folder / "failures" / name)
                    path.rename(arguments.folder / "failures" / name)
    print(json.dumps({"rows": rows, "refusals": refusals, "failures": failures}))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
