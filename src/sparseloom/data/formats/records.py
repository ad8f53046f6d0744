"""Formats whose records name their own columns: from a parser's entries to Arrow columns."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.data.formats.blocks import UNDECODABLE_LINE, Block, BlockReader, gather, undecodable_lines
from sparseloom.data.formats.file_reader import HEAD, FileReader
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError
from sparseloom.kernels import memory
from sparseloom.kernels.parse import records
from sparseloom.kernels.parse.lexing import RECORD
from sparseloom.kernels.parse.records import FLOAT, INTEGER, LIST, MOST_COLUMNS, NOTHING, TEXT, Output

_LONGEST_NAME = 1000


class _Values(NamedTuple):
    words: Ids
    sizes: Indices
    weights: Floats
    rows: Indices
    kinds: Array


class ParsedRecords:
    """What a parser found in one block."""

    def __init__(self, data: Array, fixed: tuple[str, ...] = ()) -> None:
        """The first columns have `fixed` names."""
        self.data, self._fixed = data.view(), fixed
        self.data.flags.writeable = False
        room = len(data) + 1
        self.out = Output(
            memory.empty(room, records.ENTRY),
            memory.empty(room, RECORD),
            np.empty(MOST_COLUMNS + len(fixed), records.NAME),
            np.zeros(2 * MOST_COLUMNS, np.int32),
            np.zeros(records.COUNTS, np.int64),
        )
        self.out.counts[records.NAMES] = len(fixed)

    @property
    def records(self) -> Array:
        return self.out.records[: self.out.counts[records.RECORDS]]

    @property
    def rows(self) -> int:
        return int(self.out.counts[records.ROWS])

    @cached_property
    def names(self) -> list[str]:
        """Each after its parent's and a point. A name that a fixed column has gets a bar before it."""
        names = list(self._fixed)
        for _, start, size, parent, _ in self.out.names[len(names) : self.out.counts[records.NAMES]].tolist():
            name = self.data[start : start + size].tobytes().decode(errors="backslashreplace")
            name = f"{names[parent]}.{name}" if parent >= 0 else f"|{name}" if name in self._fixed else name
            names.append(name[: _LONGEST_NAME + 1])  # Enough to refuse it by.
        return names

    @cached_property
    def _tally(self) -> tuple[Ints, Ints]:
        sizes, kinds, last_rows = (np.full(len(self.names), start, np.int64) for start in (0, 0, -1))
        records.tally(self.out.entries[: self.out.counts[records.ENTRIES]], sizes, kinds, last_rows)
        return sizes, kinds

    def kinds(self) -> dict[str, int]:
        """Of the columns that are there: first the fullest record's in its order, then the others as they came."""
        counts, kinds = self.out.counts, self._tally[1].tolist()
        fullest = self.out.entries["column"][counts[records.FULLEST_START] : counts[records.FULLEST_STOP]]
        order = dict.fromkeys([*fullest.tolist(), *range(len(kinds))])
        return {self.names[number]: kinds[number] for number in order if kinds[number]}

    @cached_property
    def _numbers(self) -> dict[str, int]:
        numbers: dict[str, int] = {}
        for number in np.flatnonzero(self._tally[0]).tolist():
            if numbers.setdefault(self.names[number], number) != number:
                raise KeyError(self.names[number])
        return numbers

    @cached_property
    def _sorted(self) -> tuple[Ints, _Values]:
        sizes = self._tally[0]
        ends, types = np.cumsum(sizes), (np.uint64, np.uint32, np.float32, np.uint32, np.uint8)
        values = _Values(*(memory.empty(int(sizes.sum()), kind) for kind in types))
        records.sort(self.out.entries[: self.out.counts[records.ENTRIES]], ends - sizes, *values)
        return ends, values

    def column(self, name: str, text: pa.DataType, as_lists: bool, weighted: bool) -> pa.Array:
        """One value a row, unless `as_lists` or the block has a list."""
        if (number := self._numbers.get(name)) is None:
            empty = pa.LargeListArray.from_arrays(np.zeros(self.rows + 1, np.int64), pa.array([], text))
            return empty if as_lists or weighted else pa.nulls(self.rows, text)
        (sizes, kinds), (ends, everything) = self._tally, self._sorted
        own = slice(int(ends[number] - sizes[number]), int(ends[number]))
        values = _Values._make(each[own] for each in everything)
        kind, listed = int(kinds[number]) & ~(NOTHING | LIST), as_lists or kinds[number] & LIST
        if not listed and len(values.rows) < self.rows:
            return self._with_nulls(values, kind, text)
        array = self._array(values, kind, text, weighted)
        if not listed:
            return array
        offsets = np.zeros(self.rows + 1, np.int64)
        records.rows_to_offsets(values.rows, offsets)
        if weighted:
            array = pa.StructArray.from_arrays([array, pa.array(values.weights)], ["id", "weight"])
        return pa.LargeListArray.from_arrays(offsets, array)

    def _with_nulls(self, values: _Values, kind: int, text: pa.DataType) -> pa.Array:
        rows, (words, sizes, kinds) = values.rows.astype(np.intp), (np.zeros(self.rows, t) for t in ("u8", "u4", "u1"))
        words[rows], sizes[rows], kinds[rows] = values.words, values.sizes, values.kinds
        valid = pa.py_buffer(np.packbits(kinds, bitorder="little"))
        kinds |= (kinds == 0) * np.uint8(TEXT)
        array = self._array(values._replace(words=words, sizes=sizes, kinds=kinds), kind, text, False)
        return pa.Array.from_buffers(array.type, self.rows, [valid, *array.buffers()[1:]])

    def _array(self, values: _Values, kind: int, text: pa.DataType, unsigned: bool) -> pa.Array:
        if kind == TEXT:
            return gather(self.data, values.words.astype(np.uint32), values.sizes, text)
        if kind == INTEGER:
            return pa.array(values.words if unsigned else values.words.view(np.int64))
        if kind == FLOAT:
            return pa.array(values.words.astype(np.uint32).view(np.float32))
        # Records that disagree on the type. As text, each value means what it did.
        places = {each: np.flatnonzero(values.kinds & each) for each in (TEXT, INTEGER, FLOAT)}
        parts = [
            self._array(values._replace(words=values.words[at], sizes=values.sizes[at]), each, text, unsigned)
            for each, at in places.items()
        ]
        texts = [parts[0], *(part.cast(pa.string()).cast(text) for part in parts[1:])]
        return pa.concat_arrays(texts).take(np.argsort(np.concatenate(list(places.values()))))


class KeyedReader(BlockReader[ParsedRecords]):
    keyed = True
    _text = pa.string()

    def __init__(self, content: FileReader, options: Options) -> None:
        super().__init__(content, options)
        self._kinds: dict[str, int] = {}
        self._most_keys, self._discovered = -1, False
        for _, block in self._blocks(HEAD):
            if block.found.rows:
                self._learn(block.found)
                self.estimated_rows = None if content.compression else content.size * block.found.rows // block.used
                break
            if len(block.records) or block.fatal:
                break
        if not self.stored_columns:
            self.discover()  # Which reports the fault, or finds the first good row.

    def discover(self) -> None:
        if not self._discovered:
            self.estimated_rows = sum(self._learn(block.found) for block in self._checked())
            self._discovered = True

    def _learn(self, grid: ParsedRecords) -> int:
        """Take note of a block's columns, and return its number of rows."""
        kinds, keys = grid.kinds(), int(grid.out.counts[records.MOST_KEYS])
        order = kinds | self._kinds if keys > self._most_keys else self._kinds | kinds
        self._kinds = {name: self._kinds.get(name, 0) | kinds.get(name, 0) for name in order}
        self._most_keys = max(keys, self._most_keys)
        if grid.out.counts[records.CROWDED] or len(self._kinds) > len(grid.out.names):
            raise self._crowded()
        if max(map(len, kinds), default=0) > _LONGEST_NAME:
            raise InputError(
                f"{self.name} has a column whose name is longer than the limit of {_LONGEST_NAME:,} characters. "
                "Keep ids in values, not names."
            )
        self._arrange(grid)
        return grid.rows

    def _arrange(self, grid: ParsedRecords) -> None:
        """Settle `stored` and `roles` from the kinds of value so far. An object that is at times null is no column."""
        ordered = sorted(self._kinds)

        def is_parent(name: str) -> bool:
            following = bisect_left(ordered, f"{name}.")
            return following < len(ordered) and ordered[following].startswith(f"{name}.")

        self.stored_columns = [name for name, kind in self._kinds.items() if kind >= TEXT or not is_parent(name)]
        self.roles = {name: "multi" for name in self.stored_columns if self._kinds[name] & LIST}

    def _columns(self, found: ParsedRecords, names: Sequence[str]) -> list[pa.Array]:
        return [self._column(found, name) for name in names]

    def _column(self, found: ParsedRecords, name: str) -> pa.Array:
        if found.out.counts[records.CROWDED]:
            raise self._crowded()
        try:
            return found.column(name, self._text, bool(self._kinds.get(name, 0) & LIST), self._is_weighted(name))
        except KeyError as error:
            raise InputError(f"{self.name} has two columns named {error}, one of them nested. Rename one.") from None

    def _is_weighted(self, name: str) -> bool:
        return False

    def _crowded(self) -> InputError:
        return InputError(f"{self.name} has over {MOST_COLUMNS:,} columns, the limit. Keep ids in values, not names.")

    def _explain(self, found: ParsedRecords, fault: int, detail: int) -> str:
        if fault == records.TOO_MANY_VALUES:
            return f" has more than the limit of {records.LONGEST_LIST:,} values. Shorten or remove it"
        return " has the same name twice. Fix or remove it"


class KeyedTextReader(KeyedReader):
    """A keyed format with a record on each line of text."""

    @abstractmethod
    def _parse_lines(self, data: bytes) -> tuple[ParsedRecords, int]:
        """Return what the lines hold, and their number."""

    def _parse(self, data: bytes, final: bool) -> Block[ParsedRecords]:
        undecodable = undecodable_lines(data)
        if not len(undecodable):
            grid, count = self._parse_lines(data)
            return Block(grid, grid.records, len(data), count)

        lines = data.split(b"\n")
        for number in undecodable.tolist():
            lines[number] = b""
        grid, count = self._parse_lines(b"\n".join(lines))
        faults = np.zeros(len(undecodable), RECORD)
        faults["line"] = undecodable
        faults["fault"] = UNDECODABLE_LINE
        records = np.insert(grid.records, np.searchsorted(grid.records["line"], undecodable), faults)
        return Block(grid, records, len(data), count)
