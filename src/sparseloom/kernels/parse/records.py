"""What the parsers of records with named values write: one entry for each value, later sorted into columns."""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.parse.lexing import report
from sparseloom.kernels.table.hashing import mix

MOST_COLUMNS = 4096
LONGEST_LIST = 1_000_000

# An entry's kind, as bits. The first two alone hold no value, and only say that the column is there.
NOTHING, LIST, TEXT, INTEGER, FLOAT = (1 << n for n in range(5))

ENTRY = np.dtype(
    [("word", "u8"), ("size", "u4"), ("weight", "f4"), ("row", "u4"), ("column", "u2"), ("kind", "u1")], align=True
)
"""`word` is an integer, a float32's bits, or where a text of `size` bytes starts."""
NAME = np.dtype([("hash", "u8"), ("start", "u4"), ("size", "u4"), ("parent", "i4"), ("record", "i4")], align=True)

# The places in `Output.counts`.
ENTRIES, NAMES, RECORDS, ROWS, FIRST_ENTRY, KEYS, MOST_KEYS, FULLEST_START, FULLEST_STOP, CROWDED = range(10)
COUNTS = 10

TOO_MANY_VALUES, REPEATED_NAME, FIRST_FAULT = range(1, 4)


class Output(NamedTuple):
    entries: Array
    """With room for one a byte, and likewise `records`."""
    records: Array
    names: Array
    slots: Array
    """A hash table of the names' numbers plus one: zeros, twice as many as there may be names."""
    counts: Ints


@inline
def add(out: Output, column: int, kind: int, word: Native, size: int, weight: float) -> None:
    count = out.counts[ENTRIES]
    if count - out.counts[FIRST_ENTRY] <= LONGEST_LIST:
        entry = out.entries[u64(count)]
        entry["word"], entry["size"], entry["weight"] = word, size, weight
        entry["row"], entry["column"], entry["kind"] = out.counts[ROWS], column, kind
        out.counts[ENTRIES] = count + 1


@inline
def add_text(out: Output, column: int, start: int, stop: int) -> None:
    add(out, column, TEXT, u64(start), stop - start, 1.0)


@inline
def column_of(out: Output, data: Array, start: int, stop: int, parent: int) -> tuple[int, bool]:
    """The number of the column with this name, and whether the record has had it already. `parent` may be -1."""
    hashed = mix(u64(parent + 2))
    for at in range(start, stop):
        hashed = (hashed ^ u64(data[u64(at)])) * u64(0x100000001B3)
    mask = u64(len(out.slots) - 1)
    slot = mix(hashed) & mask
    while out.slots[slot] and out.names[u64(out.slots[slot] - 1)]["hash"] != hashed:
        slot = (slot + u64(1)) & mask
    if not out.slots[slot]:
        if out.counts[NAMES] == len(out.names):
            out.counts[CROWDED] = 1
            return 0, False
        new = out.names[u64(out.counts[NAMES])]
        new["hash"], new["start"], new["size"], new["parent"], new["record"] = hashed, start, stop - start, parent, -1
        out.counts[NAMES] += 1
        out.slots[slot] = out.counts[NAMES]
    column = i64(out.slots[slot]) - 1
    name = out.names[u64(column)]
    repeated = name["record"] == out.counts[RECORDS]
    name["record"] = out.counts[RECORDS]
    out.counts[KEYS] += not repeated
    return column, repeated


@inline
def finish(out: Output, line: int, fault: int, detail: int) -> None:
    """End a record. One with a fault leaves no entries."""
    counts = out.counts
    if not fault and counts[ENTRIES] - counts[FIRST_ENTRY] > LONGEST_LIST:
        fault = TOO_MANY_VALUES
    report(out.records, counts[RECORDS], line, fault, detail)
    if fault:
        counts[ENTRIES] = counts[FIRST_ENTRY]
    elif counts[KEYS] > counts[MOST_KEYS]:
        counts[MOST_KEYS], counts[FULLEST_START] = counts[KEYS], counts[FIRST_ENTRY]
        counts[FULLEST_STOP] = counts[ENTRIES]
    counts[RECORDS] += 1
    counts[ROWS] += not fault
    counts[FIRST_ENTRY], counts[KEYS] = counts[ENTRIES], 0


@kernel
def tally(entries: Array, sizes: Ints, kinds: Ints, last_rows: Ints) -> None:
    """Each column's number of values and the kinds among them. They start as 0, and `last_rows` as -1."""
    for entry in entries:
        column = entry["column"]
        kinds[column] |= entry["kind"]
        if entry["kind"] >= TEXT:
            kinds[column] |= LIST * (last_rows[column] == entry["row"])
            sizes[column] += 1
            last_rows[column] = entry["row"]


@kernel
def sort(
    entries: Array, cursors: Ints, words: Ids, sizes: Indices, weights: Floats, rows: Indices, kinds: Array
) -> None:
    """Deal the values out by column. A column's start at its cursor."""
    for entry in entries:
        if entry["kind"] >= TEXT:
            at = u64(cursors[entry["column"]])
            cursors[entry["column"]] += 1
            words[at], sizes[at], weights[at] = entry["word"], entry["size"], entry["weight"]
            rows[at], kinds[at] = entry["row"], entry["kind"]


@kernel
def rows_to_offsets(rows: Indices, offsets: Ints) -> None:
    """From each value's row, ascending, to where each row's values start. `offsets` starts as zeros."""
    for i in range(len(rows)):
        offsets[u64(rows[i]) + u64(1)] = i + 1
    for row in range(1, len(offsets)):
        offsets[row] = max(offsets[row], offsets[row - 1])
