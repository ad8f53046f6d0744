"""Feed damaged files to every reader. With NUMBA_BOUNDSCHECK=1, a kernel that strays raises IndexError.

python tests/scripts/fuzz_parsers.py FOLDER [CASES] [SEED]
"""

import json
import random
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from sparseloom.data import cells, numerals
from sparseloom.data.base import Options
from sparseloom.data.faults import BadCell
from sparseloom.data.keyed import Grid
from sparseloom.data.parsed import ParsedInput
from sparseloom.data.source import Source
from sparseloom.data.text import TextInput
from sparseloom.errors import InputError
from sparseloom.kernels import memory, sparse_text
from sparseloom.kernels.delimited import mark

sys.path.append(str(Path(__file__).parent.parent / "data"))
import writers

ROW = {"label": 1, "user": 2**64 - 1, "name": 'é😀\\"\n', "tags": ["a:1.5", "b"], "price": -1.5e-7, "none": []}
LINES = {
    "csv": [b'1,1.5e+10, "a""b,\nc" ,-0.0\n', b"0,68fd1e64,,18446744073709551615\n"],
    "tsv": [b"1\t2\t3\t4\n", b'0\t"\t"\t1,5\t1.2E7\r\n'],
    "::": [b'1::a: b::"c::d"::\n'],
    "jsonl": [writers.json_lines([ROW]), b'{"a":{"b":[{"c":null},[true,NaN]]},"d":{}}\n'],
    "libsvm": [b"+1 qid:3 1:0.5 22:-1e-3 # note\n", b"3:1\n"],
    "libffm": [b"0 1:2:0.5 10:3:1\n"],
    "vw": [b"1 2 0.5 'tag|a:2 b c:0.5 | d |e\n", b"-1 t| x\n"],
    "tfrecord": [writers.example(ROW), writers.example(ROW, packed=False)],
}
HEADERS = {"csv": b"label,a,b,c\n", "tsv": b"label\ta\tb\tc\n", "::": b"label::a::b::c\n"}
PIECES = [
    *(bytes([each]) for each in b"\"'\\,:|{}[]#\n\r\t .-+eE0\0\x7f\x80\xff"),
    b"\\u",
    b"\\ud83d",
    b"9" * 25,
    b"\xff" * 11,
]


def damaged(rng, data):
    for _ in range(rng.choice([0, 1, 1, 2, 6])):
        at, size = rng.randint(0, len(data)), rng.choice([0, 1, 1, 4, len(data)])
        new = rng.choice([b"", rng.choice(PIECES), rng.choice(PIECES) * 70, rng.randbytes(1), data[at // 2 : at]])
        data = data[:at] + new + data[at + size :]
    return data


def content(rng, kind):
    lines = [damaged(rng, rng.choice(LINES[kind])) for _ in range(rng.choice([1, 3, 25]))]
    if kind == "tfrecord":  # With good checksums, or the damage would never reach the protocol buffer's parser.
        lines = [writers.record(each) for each in lines]
    whole = HEADERS.get(kind, b"") + b"".join(lines)
    return damaged(rng, whole) if rng.random() < 0.2 else whole


def read(path, kind):
    source, rows = Source(path, Options(format=kind, skip_bad_rows=True)), 0
    source.discover()
    for batch, numbers in source.chunks(source.columns):
        batch.validate(full=True)
        rows += len(numbers)
        for column in batch.columns:
            for convert in (cells.to_bags, numerals.to_numbers):
                with suppress(BadCell):
                    convert(column)
    return rows


def agrees_with_python(rng, path):
    """Whatever line Python reads as an object is a row here too."""
    line = damaged(rng, rng.choice(LINES["jsonl"])[:-1]).replace(b"\n", b"").replace(b"\r", b"")
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(line.decode()), dict):
            path.write_bytes(b'{"label": 1}\n' + line)
            try:
                assert sum(len(chunk.rows) for chunk in Source(path).chunks(["label"])) == 2, line
            except InputError as error:
                assert "twice" in str(error) or "nested" in str(error), line  # noqa: PT017


def strays():
    """Whether the bounds checks are on: for a read past the text's end, and for a write past an output's."""
    unended, caught = Grid(np.frombuffer(b"1 2:3", np.uint8), sparse_text.FIXED_COLUMNS), 0
    for call in (
        lambda: sparse_text.parse_pairs(unended.data, False, False, unended.out),
        lambda: mark(np.frombuffer(b",,,", np.uint8), ord(","), memory.empty(64, np.uint32)[:1]),
    ):
        try:
            call()
        except IndexError:
            caught += 1
    return caught == 2


def main(folder, cases="250", seed="0"):
    assert strays(), "Run this with NUMBA_BOUNDSCHECK=1 and an empty NUMBA_CACHE_DIR."
    pa.set_cpu_count(1)
    path, rows, refusals = Path(folder) / "case", Counter(), Counter()
    for case in range(int(cases)):
        for kind in LINES:
            rng = random.Random(f"{seed} {case} {kind}")
            ParsedInput._block_size = TextInput._block_size = rng.choice([200, 4096])
            path.write_bytes(content(rng, kind))
            try:
                rows[kind] += read(path, None if kind == "::" or rng.random() < 0.2 else kind)
            except InputError:
                refusals[kind] += 1
        agrees_with_python(rng, path)
    print(json.dumps({"rows": rows, "refusals": refusals}))


if __name__ == "__main__":
    main(*sys.argv[1:])
