"""The memory of a set of tables: the records that kernels read, and the rows and indexes that those point at."""

from collections.abc import Iterator

import numpy as np

from sparseloom.checkpoint.parts import Rows
from sparseloom.errors import InputError
from sparseloom.kernels import bulk, index, memory
from sparseloom.kernels.jit import Array, Indices, Ints
from sparseloom.repro import seeds
from sparseloom.store.backend import Digest
from sparseloom.store.keys import Keys
from sparseloom.store.spec import TableSpec, describe

_FULLEST = 0.7  # The share of an index's slots in use, beyond which it doubles.
_MOST_SLOTS = 2**32
_CHUNK_BYTES = 4 << 20


class Arena:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.specs: dict[str, TableSpec] = {}
        self.records: Array = np.zeros(0, index.TABLE)
        self.era = object()
        """Row numbers hold for as long as this is the same object."""
        self._numbers: dict[str, int] = {}
        self._rows: dict[int, memory.Region] = {}
        self._slots: dict[int, list[memory.Region]] = {}
        self._which: dict[tuple[tuple[str, ...], bytes], Ints] = {}
        self._room: Ints = np.zeros(0, np.int64)  # Rows that each table can hold before anything must grow.

    def add(self, name: str, spec: TableSpec) -> None:
        number, rule = len(self.records), spec.rule
        rows, slots = memory.Region(1), memory.Region(1)
        record = np.zeros(1, index.TABLE)
        record["rows"], record["slots"], record["mask"] = rows.address, slots.address, len(slots) // 4 - 1
        record["dim"], record["stride"] = spec.dim, index.stride_for(spec.dim + rule.state_size)
        record["stream"] = seeds.stream(self.seed, "table", name)
        record["init"], record["init_shift"], record["init_scale"] = spec.init._draw()
        record["rule"], record["state_size"], record["state_start"] = rule.code, rule.state_size, rule.state_start
        record["settings"][0, : len(rule.settings)] = rule.settings
        self._rows[number], self._slots[number] = rows, [slots]
        self._room, self.records = np.append(self._room, 0), np.concatenate([self.records, record])
        self._numbers[name], self.specs[name] = number, spec

    def number(self, name: str) -> int:
        if name not in self._numbers:
            raise InputError(f"The store has no {describe(name)}: the checkpoint that it restored doesn't have one.")
        return self._numbers[name]

    def which(self, keys: Keys) -> Ints:
        """The numbers of the keys' tables."""
        asked = (keys.tables, keys.dims.tobytes())
        if asked not in self._which:
            which = np.array([self.number(name) for name in keys.tables], np.int64)
            for name, dim in zip(keys.tables, keys.dims, strict=True):
                if dim != self.specs[name].dim:
                    raise InputError(f"The {describe(name)} has dim {self.specs[name].dim}, not {dim}.")
            if len(self._which) > 4096:
                self._which.clear()
            self._which[asked] = which
        return self._which[asked]

    def size(self, name: str) -> int:
        return int(self.records["count"][self.number(name)])

    def reserve(self, which: Ints, more: Ints) -> None:
        """Make room for `more[t]` new rows in table `which[t]`."""
        needed = self.records["count"][which] + more
        for t in np.flatnonzero(needed > self._room[which]):
            self._grow(int(which[t]), int(needed[t]))

    def _grow(self, number: int, needed: int) -> None:
        record, rows = self.records[number], self._rows[number]
        stride, slots = int(record["stride"]), int(record["mask"]) + 1
        if needed > _FULLEST * _MOST_SLOTS:
            raise InputError(f"A table can hold {int(_FULLEST * _MOST_SLOTS):,} rows in one process.")
        if needed * stride > len(rows):
            try:
                rows.grow(max(needed * stride, len(rows) + min(len(rows), 1 << 30)))
            finally:
                record["rows"] = rows.address
        if needed > _FULLEST * slots:
            while needed > _FULLEST * slots:
                slots *= 2
            # Both indexes are held until the kernel has switched over, so Ctrl-C can't leave a dangling address.
            self._slots[number].append(memory.Region(4 * slots))
            index.reindex(self.records, number, self._slots[number][-1].address, slots)
            del self._slots[number][:-1]
        self._room[number] = min(len(rows) // stride, int(_FULLEST * slots))

    def adopt(self, name: str, other: "Arena") -> None:
        """Take over the rows that another arena holds under the same name and settings."""
        mine, theirs = self.number(name), other.number(name)
        self.era = object()
        self._rows[mine], self._slots[mine], self._room[mine], self.records[mine] = (
            other._rows[theirs],
            other._slots[theirs],
            other._room[theirs],
            other.records[theirs],
        )

    def digest(self, name: str) -> Digest:
        sums = np.zeros(2, np.uint64)
        bulk.digest(self.records, self.number(name), sums)
        return Digest(self.size(name), int(sums[0]), int(sums[1]))

    def by_range(self, name: str, ranges: int) -> list[Indices]:
        """The numbers of a table's rows in each of some equal hash ranges."""
        bounds, order = np.zeros(ranges + 1, np.int64), np.empty(self.size(name), np.uint32)
        bulk.sort_by_range(self.records, self.number(name), bounds, order)
        return np.split(order, bounds[1:-1])

    def read(self, name: str, numbers: Indices) -> Rows:
        spec, count = self.specs[name], len(numbers)
        ids, shows = memory.empty(count, np.uint64), memory.empty(count, np.float64)
        weights, state = (memory.empty((count, width), np.float32) for width in (spec.dim, spec.rule.state_size))
        bulk.read_rows(self.records, self.number(name), numbers, ids, shows, weights.reshape(-1), state.reshape(-1))
        return Rows(ids, shows, weights, state)

    def chunks(self, name: str, numbers: Indices) -> Iterator[Rows]:
        step = max(1, _CHUNK_BYTES // int(self.records["stride"][self.number(name)]))
        return (self.read(name, numbers[start : start + step]) for start in range(0, len(numbers), step))

    def write(self, name: str, rows: Rows) -> None:
        number, count = self.number(name), rows.ids.size
        self.specs[name].check(name, rows)
        self.reserve(np.array([number]), np.array([count]))
        bulk.write_rows(self.records, number, *map(_frozen, rows.arrays))


def _frozen(array: Array) -> Array:
    """Flat and read-only, as Arrow's arrays are, so that one compiled kernel serves every caller."""
    view = np.require(array, requirements=("C", "A")).reshape(-1).view()
    view.flags.writeable = False
    return view
