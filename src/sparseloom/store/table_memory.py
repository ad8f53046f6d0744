"""The memory of a set of tables: the records that kernels read, and the rows and indexes that those point at."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Self

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.checkpoint.manifest import Ageing
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.table import bulk_io, eviction, hash_index
from sparseloom.repro import seeds
from sparseloom.store import guards
from sparseloom.store.backend import Digest
from sparseloom.store.eviction import WAITING_A_ROW, EvictionThreshold
from sparseloom.store.spec import COUNTS, COUNTS_DIM, WAITING, TableSpec, describe
from sparseloom.store.unique_ids import UniqueIds

_FULLEST = 0.7  # The share of an index's slots in use, beyond which it doubles.
_MOST_SLOTS = 2**32
_CHUNK_BYTES = 4 << 20


class TableMemory:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.specs: dict[str, TableSpec] = {}
        """Replaced and never changed, so that any thread may read it."""
        self.records: Array = np.zeros(0, hash_index.TABLE)
        self.rates: Floats = np.zeros(0, np.float32)
        """Each table's own learning rate."""
        self.row_limits: dict[str, int] = {}
        """The most rows that each table with a `max_rows` may hold, and the most ids that may wait for it."""
        self.widest_half = 0
        """Floats of scratch that a thread needs to update any float16 row, with a cache line to spare."""
        self.era = object()
        """Row numbers hold for as long as this is the same object."""
        self._numbers: dict[str, int] = {}
        self._rows: dict[int, memory.Region] = {}
        self._slots: dict[int, list[memory.Region]] = {}
        self._which: dict[tuple[tuple[str, ...], bytes], Ints] = {}
        self._room: Ints = np.zeros(0, np.int64)  # Rows that each table can hold before anything must grow.

    @classmethod
    def of(cls, seed: int, specs: Mapping[str, TableSpec]) -> Self:
        arena = cls(seed)
        for name, spec in specs.items():
            arena.add(name, spec)
        return arena

    def clear(self) -> None:
        """Drop every table, and its memory."""
        vars(self).update(vars(TableMemory(self.seed)))

    def add(self, name: str, spec: TableSpec) -> None:
        number, rule = len(self.records), spec.rule
        rows, slots = memory.Region(1), memory.Region(1)
        record = np.zeros(1, hash_index.TABLE)
        record["rows"], record["slots"], record["mask"] = rows.address, slots.address, len(slots) // 4 - 1
        record["dim"], record["weight_bytes"] = spec.dim, spec.dim * np.dtype(spec.dtype).itemsize
        record["state_at"], record["stride"] = spec.state_at, spec.stride
        record["half"], record["averaged"], record["waiting"] = spec.dtype == "float16", spec.average, hash_index.ABSENT
        record["stream"] = self._stream(name)
        record["rule"], record["state_size"] = rule.code, rule.state_size
        self._rows[number], self._slots[number] = rows, [slots]
        self._room, self.records = np.append(self._room, 0), np.concatenate([self.records, record])
        self._numbers[name], self.rates = number, np.append(self.rates, np.float32(0))
        self.configure(name, spec)
        for owner in {name, name.removeprefix(WAITING)} & self._numbers.keys():
            self.records["waiting"][self._numbers[owner]] = self._numbers.get(WAITING + owner, hash_index.ABSENT)
            self._set_bounds(owner)

    def reseed(self, seed: int) -> None:
        self.seed = seed
        for name, number in self._numbers.items():
            self.records["stream"][number] = self._stream(name)

    def _stream(self, name: str) -> np.uint64:
        return seeds.stream(self.seed, "table", name.casefold())  # As columns are matched in any case.

    def configure(self, name: str, spec: TableSpec) -> None:
        """The settings that don't change what a row holds."""
        record, rule = self.records[self.number(name)], spec.rule
        record["init"], record["init_shift"], record["init_scale"] = spec.init._draw()
        record["settings"][: len(rule.settings)], record["state_start"] = rule.settings, rule.state_start
        record["admit_after"], record["frozen"] = spec.admit_after, spec.frozen
        self.specs = {**self.specs, name: spec}
        self.rates[self.number(name)] = spec.optimizer.lr
        if spec.dtype == "float16":
            self.widest_half = max(self.widest_half, spec.dim + rule.state_size + memory.FLOATS_PER_LINE)
        self._set_bounds(name)

    def _set_bounds(self, name: str) -> None:
        if name.startswith(WAITING):
            return
        spec = self.specs[name]
        self.row_limits.pop(name, None)
        self.row_limits.pop(WAITING + name, None)
        if spec.max_rows and not spec.frozen:
            self.row_limits[name] = spec.max_rows
            if WAITING + name in self.specs:
                self.row_limits[WAITING + name] = WAITING_A_ROW * spec.max_rows

    def number(self, name: str) -> int:
        if name not in self._numbers:
            raise InputError(f"The store has no {describe(name)}: the checkpoint that it restored doesn't have one.")
        return self._numbers[name]

    def which(self, keys: UniqueIds) -> Ints:
        """The numbers of the keys' tables."""
        asked = (keys.tables, keys.dims.tobytes())
        if asked not in self._which:
            prefix = COUNTS if keys.asks_for_counts else ""
            which = np.array([self.number(name.removeprefix(prefix)) for name in keys.tables], np.int64)
            for name, dim in zip(keys.tables, keys.dims, strict=True):
                if dim != (own := COUNTS_DIM if prefix else self.specs[name].dim):
                    raise InputError(f"The {describe(name)} has dim {own}, not {dim}.")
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
            if needed[t] > _FULLEST * _MOST_SLOTS:
                raise InputError(f"A table can hold {int(_FULLEST * _MOST_SLOTS):,} rows in one process.")
            guards.completion(partial(self._grow, int(which[t]), int(needed[t])))

    def _grow(self, number: int, needed: int) -> None:
        record, rows = self.records[number], self._rows[number]
        stride, slots = int(record["stride"]), int(record["mask"]) + 1
        if needed * stride > len(rows):
            rows.grow(max(needed * stride, len(rows) + min(len(rows), 1 << 30)))
        record["rows"] = rows.address  # Also if an attempt that was interrupted has moved them.
        if needed > _FULLEST * slots:
            self._reindex(number, needed, partial(hash_index.reindex, self.records, number))
        self._room[number] = min(len(rows) // stride, int(_FULLEST * (int(record["mask"]) + 1)))

    def _reindex(self, number: int, rows: int, kernel: Callable[[int, int], None]) -> None:
        """Have a kernel fill a new index, with room for this many rows."""
        slots = 1024
        while rows > _FULLEST * slots:
            slots *= 2
        self._room[number] = 0
        # Both indexes are held until the kernel has switched over, so Ctrl-C can't leave a dangling address.
        self._slots[number].append(memory.Region(4 * slots))
        kernel(self._slots[number][-1].address, slots)
        del self._slots[number][:-1]

    def age(self, name: str, ageing: Ageing) -> None:
        if ageing.fading:
            eviction.fade(self.records, self.number(name), int(ageing.fading))
        else:
            eviction.age(self.records, self.number(name), int(ageing.minutes), float(ageing.old), float(ageing.new))

    def evict(self, name: str, cutoff: EvictionThreshold) -> Ids:
        """Drop rows and give their memory back. Returns their ids."""
        number, size = self.number(name), self.size(name)
        show, key = _words(cutoff.rank)
        test = (self.records, number, show, key, cutoff.idle, cutoff.both, cutoff.faded)
        fading = cutoff.fading(self.specs[name].admit_after)
        ids = np.empty(size, np.uint64)  # Only the pages that are written to cost anything.
        if count := eviction.list_cold(*test, ids):
            self.era = object()
            self._reindex(number, size - count, partial(eviction.drop_cold, *test, fading))
            self._rows[number].trim((size - count) * int(self.records["stride"][number]))
        elif fading:  # The cold rows are all on other shards.
            eviction.fade(self.records, number, fading)
        return ids[:count].copy()

    def remove(self, name: str, ids: Ids) -> None:
        """Drop any rows that these ids have, or that they have while they wait."""
        self.era = object()
        for each in (name, *{WAITING + name} & self.specs.keys()):
            if self.size(each):
                eviction.remove(self.records, self.number(each), _frozen(ids))

    def census(self, name: str, prefix: int, digits: int, listing: bool) -> Array:
        """See `eviction.Census`."""
        mask = (1 << 128) - (1 << (eviction.DIGITS - digits) * eviction.DIGIT_BITS)
        bins = np.zeros(0 if listing else 1 << eviction.DIGIT_BITS, np.int64)
        ranks = np.empty(2 * self.size(name) if listing else 0, np.uint64)
        count = eviction.rank_histogram(
            self.records, self.number(name), _words(prefix), _words(mask), digits, bins, ranks
        )
        return ranks[: 2 * count] if listing else bins

    def adopt(self, name: str, other: "TableMemory") -> None:
        """Take over the rows that another arena holds under the same name and settings."""
        mine, theirs = self.number(name), other.number(name)
        self.era = object()
        other.records["waiting"][theirs] = self.records["waiting"][mine]
        self._rows[mine], self._slots[mine], self._room[mine], self.records[mine] = (
            other._rows[theirs],
            other._slots[theirs],
            other._room[theirs],
            other.records[theirs],
        )

    def digest(self, name: str) -> Digest:
        size, sums = self.size(name), np.zeros((parallel.count(), 2 + bulk_io.SHOW_BINS), np.uint64)
        parallel.parallel_for(
            bulk_io.digest, parallel.threads_for(size), len(sums), self.records, self.number(name), sums
        )
        first, second, *spread = sums.sum(axis=0).tolist()
        return Digest(size, first, second, np.trim_zeros(spread, "b"))

    def by_range(self, name: str, ranges: int, changed_only: bool) -> list[Indices]:
        """The numbers of a table's rows in each of some equal hash ranges. After this, none counts as changed."""
        labels, sizes = np.empty(self.size(name), np.uint32), np.zeros(ranges + 1, np.int64)
        bulk_io.label_rows(self.records, self.number(name), ranges, changed_only, labels, sizes)
        ends = np.cumsum(sizes[:-1])
        order = np.empty(ends[-1], np.uint32)
        bulk_io.sort_by_label(labels, ends - sizes[:-1], order)
        return np.split(order, ends[:-1])

    def ids(self, name: str) -> Ids:
        """In the order of their rows' numbers."""
        ids = np.empty(self.size(name), np.uint64)
        bulk_io.list_ids(self.records, self.number(name), ids)
        return ids

    def find(self, name: str, ids: Ids) -> Ints:
        """Each id's row number, or ABSENT."""
        numbers = np.empty(len(ids), np.int64)
        bulk_io.find_rows(self.records, self.number(name), _frozen(ids), numbers)
        return numbers

    def read(self, name: str, numbers: Array | None = None) -> Rows:
        """Some rows by number, or all."""
        numbers = np.arange(self.size(name), dtype=np.uint32) if numbers is None else numbers.astype(np.uint32)
        rows = Rows(*(memory.empty((len(numbers), *shape), kind) for kind, shape in self.specs[name].columns.values()))
        bulk_io.read_rows(self.records, self.number(name), numbers, *_flat(rows))
        return rows

    def chunks(self, name: str, numbers: Array) -> Iterator[Rows]:
        step = max(1, _CHUNK_BYTES // int(self.records["stride"][self.number(name)]))
        return (self.read(name, numbers[start : start + step]) for start in range(0, len(numbers), step))

    def write(self, name: str, rows: Rows, changed: bool = True) -> None:
        number = self.number(name)
        self.specs[name].check(name, rows)
        self.reserve(np.array([number]), np.array([len(rows)]))
        if WAITING + name in self.specs:
            self.remove(WAITING + name, rows.ids)
        bulk_io.write_rows(self.records, number, changed * hash_index.CHANGED, *map(_frozen, _flat(rows)))


def _words(rank: int) -> Ids:
    return np.array(divmod(rank, 1 << 64), np.uint64)


def _flat(rows: Rows) -> list[Array]:
    ids, counts, idle, weights, state = (np.require(each, requirements=("C", "A")).reshape(-1) for each in rows.arrays)
    return [ids, counts, idle, weights.view(np.uint8), state.view(np.uint8)]


def _frozen(array: Array) -> Array:
    """Flat and read-only, as Arrow's arrays are, so that one compiled kernel serves every caller."""
    view = np.require(array, requirements=("C", "A")).reshape(-1).view()
    view.flags.writeable = False
    return view
