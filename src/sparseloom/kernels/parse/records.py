"""What the parsers of records with named values write: one entry for each value, later sorted into columns.

For each record, a parser calls `column_of` with each name, `add` with each value, and then `finish`.
"""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.parse.lexing import report
from sparseloom.kernels.table.hashing import mix

MOST_COLUMNS = 4096
LONGEST_LIST = 1_000_000

# An entry's kind, as bits. The first two alone hold no value, and only say that the column is there.
NOTHING = 1
LIST = 2
TEXT = 4
INTEGER = 8
FLOAT = 16
GAP = NOTHING | TEXT
"""A null in an array. It is empty text, so that later items keep their places, but tells nothing of its column."""

ENTRY = np.dtype(
    [("word", "u8"), ("size", "u4"), ("weight", "f4"), ("example", "u4"), ("column", "u2"), ("kind", "u1")], align=True
)
"""One value. `word` is an integer, a float32's bits, or where a text of `size` bytes starts."""

NAME = np.dtype([("hash", "u8"), ("start", "u4"), ("size", "u4"), ("parent", "i4"), ("last_record", "i4")], align=True)
"""One column's name, as a place in the text. `parent` is the column of the object that it is in, or NO_PARENT."""
NO_PARENT = -1

# The places in `Output.counters`.
NUM_ENTRIES = 0
NUM_NAMES = 1
NUM_RECORDS = 2
NUM_EXAMPLES = 3
_RECORD_START = 4  # The first entry of the record in hand,
_RECORD_NAMES = 5  # and its number of names.
MOST_NAMES = 6  # The same number for the fullest example,
FULLEST_START = 7  # and the bounds of its entries.
FULLEST_STOP = 8
TOO_MANY_COLUMNS = 9  # 1 if a name found no room.
NUM_COUNTERS = 10

TOO_MANY_VALUES = 1
REPEATED_NAME = 2
FIRST_FAULT = 3
"""Each parser numbers its own faults from here."""

_FNV_PRIME = 0x100000001B3


class Output(NamedTuple):
    """What a parser writes for one block of text.

    The JSON lines `{"a": 7, "b": "x"}` and `{"b": "yz"}` give the names a and b, two records, and these entries:

        example  column  kind  word  size
        0        0       TEXT  6     1
        0        1       TEXT  15    1
        1        1       TEXT  26    2
    """

    entries: Array  # [bytes + 1] of ENTRY
    records: Array  # [bytes + 1] of RECORD
    names: Array  # [most columns] of NAME
    name_slots: Array  # [2 * MOST_COLUMNS] int32: a hash table of each name's column plus one. It starts as zeros.
    counters: Ints  # [NUM_COUNTERS]


class Values(NamedTuple):
    """The fields of the entries that hold a value, sorted by column and then by example. Each is [values]."""

    words: Ids
    sizes: Indices
    weights: Floats
    examples: Indices
    kinds: Array


@inline
def add(out: Output, column: int, kind: int, word: Native, size: int, weight: float) -> None:
    """Add an entry to the record in hand. Beyond the limit nothing is kept, and `finish` gives the record a fault."""
    num_entries = out.counters[NUM_ENTRIES]
    if num_entries - out.counters[_RECORD_START] <= LONGEST_LIST:
        entry = out.entries[u64(num_entries)]
        entry["word"] = word
        entry["size"] = size
        entry["weight"] = weight
        entry["example"] = out.counters[NUM_EXAMPLES]
        entry["column"] = column
        entry["kind"] = kind
        out.counters[NUM_ENTRIES] = num_entries + 1


@inline
def add_text(out: Output, column: int, start: int, stop: int) -> None:
    add(out, column, TEXT, u64(start), stop - start, 1.0)


@inline
def _hash_name(data: Array, start: int, stop: int, parent: int) -> Native:
    hashed = mix(u64(parent + 2))
    for at in range(start, stop):
        hashed = (hashed ^ u64(data[u64(at)])) * u64(_FNV_PRIME)
    return hashed


@inline
def _find_slot(out: Output, hashed: Native) -> Native:
    """Return the slot of the name with this hash, or the free one where it belongs."""
    mask = u64(len(out.name_slots) - 1)
    slot = mix(hashed) & mask
    while out.name_slots[slot] and out.names[u64(out.name_slots[slot] - 1)]["hash"] != hashed:
        slot = (slot + u64(1)) & mask
    return slot


@inline
def column_of(out: Output, data: Array, start: int, stop: int, parent: int) -> tuple[int, bool]:
    """Return the column with this name, which is added if it is new; and whether the record has had it already."""
    counters = out.counters
    hashed = _hash_name(data, start, stop, parent)
    slot = _find_slot(out, hashed)
    if not out.name_slots[slot]:
        if counters[NUM_NAMES] == len(out.names):
            counters[TOO_MANY_COLUMNS] = 1
            return 0, False
        new_name = out.names[u64(counters[NUM_NAMES])]
        new_name["hash"] = hashed
        new_name["start"] = start
        new_name["size"] = stop - start
        new_name["parent"] = parent
        new_name["last_record"] = -1
        counters[NUM_NAMES] += 1
        out.name_slots[slot] = counters[NUM_NAMES]

    column = i64(out.name_slots[slot]) - 1
    name = out.names[u64(column)]
    is_repeated = name["last_record"] == counters[NUM_RECORDS]
    name["last_record"] = counters[NUM_RECORDS]
    counters[_RECORD_NAMES] += not is_repeated
    return column, is_repeated


@inline
def finish(out: Output, line: int, fault: int, detail: int) -> None:
    """End the record in hand. One with a fault leaves no entries."""
    counters = out.counters
    if not fault and counters[NUM_ENTRIES] - counters[_RECORD_START] > LONGEST_LIST:
        fault = TOO_MANY_VALUES
    report(out.records, counters[NUM_RECORDS], line, fault, detail)

    if fault:
        counters[NUM_ENTRIES] = counters[_RECORD_START]
    elif counters[_RECORD_NAMES] > counters[MOST_NAMES]:
        counters[MOST_NAMES] = counters[_RECORD_NAMES]
        counters[FULLEST_START] = counters[_RECORD_START]
        counters[FULLEST_STOP] = counters[NUM_ENTRIES]

    counters[NUM_RECORDS] += 1
    counters[NUM_EXAMPLES] += not fault
    counters[_RECORD_START] = counters[NUM_ENTRIES]
    counters[_RECORD_NAMES] = 0


@kernel
def count_values(entries: Array, num_values: Ints, kinds: Ints, last_examples: Ints) -> None:
    """Count each column's values, and collect their kinds. A column with two values in one example is a LIST.

    num_values, kinds:  [columns], zeros that are added to.
    last_examples:      [columns], scratch that starts as -1.
    """
    for entry in entries:
        column = entry["column"]
        is_gap = entry["kind"] & GAP == GAP
        kinds[column] |= NOTHING | LIST if is_gap else entry["kind"]
        if entry["kind"] >= TEXT:
            kinds[column] |= LIST * (last_examples[column] == entry["example"])
            num_values[column] += 1
            last_examples[column] = entry["example"]


@kernel
def sort_by_column(entries: Array, cursors: Ints, values: Values) -> None:
    """Deal the entries out to `values`. `cursors` [columns] has where each column starts, and is moved on."""
    for entry in entries:
        if entry["kind"] >= TEXT:
            at = u64(cursors[entry["column"]])
            cursors[entry["column"]] += 1
            values.words[at] = entry["word"]
            values.sizes[at] = entry["size"]
            values.weights[at] = entry["weight"]
            values.examples[at] = entry["example"]
            values.kinds[at] = entry["kind"]


@kernel
def examples_to_offsets(examples: Indices, offsets: Ints) -> None:
    """Turn each value's example into where each example's values start: [0, 0, 2] gives [0, 2, 2, 3].

    examples:  [values], ascending.
    offsets:   [examples + 1], zeros that are written over.
    """
    for i in range(len(examples)):
        offsets[u64(examples[i]) + u64(1)] = i + 1
    for i in range(1, len(offsets)):
        offsets[i] = max(offsets[i], offsets[i - 1])
