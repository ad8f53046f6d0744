"""The memory of a set of tables: the descriptors that kernels read, and the rows and indexes that those point at."""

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
from sparseloom.store.eviction import WAITING_PER_ROW, EvictionThreshold
from sparseloom.store.initializers import distribution_of
from sparseloom.store.spec import COUNTS, COUNTS_DIM, WAITING, TableSpec, describe
from sparseloom.store.unique_ids import UniqueIds

_MAX_LOAD = 0.7  # The share of an index's slots in use, beyond which it doubles.
_MIN_SLOTS = 1024
_MAX_ROWS = int(_MAX_LOAD * 2**32)
_SLOT_BYTES = 4
_MAX_GROWTH_BYTES = 1 << 30
_CHUNK_BYTES = 4 << 20
_MAX_CACHED_REQUESTS = 4096


class TableMemory:
    """Some tables' rows in this process, laid out as `kernels.table.hash_index` says. It takes no locks."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.specs: dict[str, TableSpec] = {}
        """Replaced and never changed, so that any thread may read it."""
        self.tables: Array = np.zeros(0, hash_index.TABLE)
        """[tables]: the descriptors. A table's index is its place here."""
        self.learning_rates: Floats = np.zeros(0, np.float32)
        """[tables]: those of their optimizers."""
        self.row_limits: dict[str, int] = {}
        """The most rows that each table with a `max_rows` may hold, and the most ids that may wait for it."""
        self.float16_scratch_size = 0
        """Floats of scratch that a thread needs to update any float16 row, with a cache line to spare. 0 if none is."""
        self.generation = object()
        """Row indices, and the initial rows that have been read, hold for as long as this is the same object."""
        self._indices: dict[str, int] = {}
        self._row_regions: dict[int, memory.Region] = {}
        self._slot_regions: dict[int, list[memory.Region]] = {}
        self._capacities: Ints = np.zeros(0, np.int64)  # Rows that each table can hold before anything must grow.
        self._indices_by_request: dict[tuple[tuple[str, ...], bytes], Ints] = {}

    @classmethod
    def of(cls, seed: int, specs: Mapping[str, TableSpec]) -> Self:
        """Return the memory of these tables, with no rows."""
        table_memory = cls(seed)
        for name, spec in specs.items():
            table_memory.add(name, spec)
        return table_memory

    def clear(self) -> None:
        """Drop every table, and its memory."""
        vars(self).update(vars(TableMemory(self.seed)))

    # Tables and their settings

    def add(self, name: str, spec: TableSpec) -> None:
        """Add an empty table."""
        index = len(self.tables)
        rows = memory.Region(1)
        slots = memory.Region(1)
        descriptor = np.zeros(1, hash_index.TABLE)
        descriptor["rows"] = rows.address
        descriptor["slots"] = slots.address
        descriptor["slot_mask"] = len(slots) // _SLOT_BYTES - 1
        descriptor["stride"] = spec.stride
        descriptor["dim"] = spec.dim
        descriptor["weight_bytes"] = spec.weight_bytes
        descriptor["state_offset"] = spec.state_offset
        descriptor["state_size"] = spec.rule.state_size
        descriptor["stream"] = self._stream(name)
        descriptor["rule"] = spec.rule.code
        descriptor["waiting_table"] = hash_index.ABSENT
        descriptor["is_float16"] = spec.dtype == "float16"
        descriptor["averaged"] = spec.average

        self._row_regions[index] = rows
        self._slot_regions[index] = [slots]
        self._capacities = np.append(self._capacities, 0)
        self.tables = np.concatenate([self.tables, descriptor])
        self.learning_rates = np.append(self.learning_rates, np.float32(0))
        self._indices[name] = index
        self.configure(name, spec)

        owner = name.removeprefix(WAITING)
        if owner in self._indices and WAITING + owner in self._indices:  # Either may have come first.
            self.tables["waiting_table"][self._indices[owner]] = self._indices[WAITING + owner]
            self._set_row_limits(owner)

    def configure(self, name: str, spec: TableSpec) -> None:
        """Apply the settings that don't change what a row holds."""
        index = self.index_of(name)
        rule = spec.rule
        distribution = distribution_of(spec.init)
        descriptor = self.tables[index]
        descriptor["init"] = distribution.code
        descriptor["init_shift"] = distribution.shift
        descriptor["init_scale"] = distribution.scale
        descriptor["initial_state"] = rule.initial_state
        descriptor["settings"][: len(rule.settings)] = rule.settings
        descriptor["admit_after"] = spec.admit_after
        descriptor["frozen"] = spec.frozen

        if name in self.specs:
            self.generation = object()
        self.specs = {**self.specs, name: spec}
        self.learning_rates[index] = spec.optimizer.lr
        if spec.dtype == "float16":
            scratch_size = spec.dim + rule.state_size + memory.FLOATS_PER_LINE
            self.float16_scratch_size = max(self.float16_scratch_size, scratch_size)
        if not name.startswith(WAITING):
            self._set_row_limits(name)

    def _set_row_limits(self, name: str) -> None:
        spec = self.specs[name]
        self.row_limits.pop(name, None)
        self.row_limits.pop(WAITING + name, None)
        if spec.max_rows and not spec.frozen:
            self.row_limits[name] = spec.max_rows
            if WAITING + name in self.specs:
                self.row_limits[WAITING + name] = WAITING_PER_ROW * spec.max_rows

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self.generation = object()
        for name, index in self._indices.items():
            self.tables["stream"][index] = self._stream(name)

    def _stream(self, name: str) -> np.uint64:
        return seeds.stream(self.seed, "table", name.casefold())  # As columns are matched in any case.

    def index_of(self, name: str) -> int:
        """Return a table's index, or raise InputError if there is no such table."""
        if name not in self._indices:
            raise InputError(f"The store has no {describe(name)}: the checkpoint that it restored doesn't have one.")
        return self._indices[name]

    def table_indices(self, unique_ids: UniqueIds) -> Ints:
        """Return the indices of a request's tables, or refuse it if they don't have its dims."""
        request = (unique_ids.tables, unique_ids.dims.tobytes())
        if request not in self._indices_by_request:
            prefix = COUNTS if unique_ids.asks_for_counts else ""
            indices = np.array([self.index_of(name.removeprefix(prefix)) for name in unique_ids.tables], np.int64)
            for name, dim in zip(unique_ids.tables, unique_ids.dims, strict=True):
                table_dim = COUNTS_DIM if prefix else self.specs[name].dim
                if dim != table_dim:
                    raise InputError(f"The {describe(name)} has dim {table_dim}, not {dim}.")
            if len(self._indices_by_request) > _MAX_CACHED_REQUESTS:
                self._indices_by_request.clear()
            self._indices_by_request[request] = indices
        return self._indices_by_request[request]

    def size(self, name: str) -> int:
        """Return how many rows a table has."""
        return int(self.tables["num_rows"][self.index_of(name)])

    @property
    def total_rows(self) -> int:
        return int(self.tables["num_rows"].sum())

    @property
    def total_bytes(self) -> int:
        """The bytes of all the rows, apart from the indexes."""
        return int((self.tables["num_rows"] * self.tables["stride"]).sum())

    # Growing

    def reserve(self, table_indices: Ints, num_new_rows: Ints) -> None:
        """Make room for `num_new_rows[t]` more rows in the table with the index `table_indices[t]`."""
        needed = self.tables["num_rows"][table_indices] + num_new_rows
        for t in np.flatnonzero(needed > self._capacities[table_indices]):
            if needed[t] > _MAX_ROWS:
                raise InputError(f"A table can hold {_MAX_ROWS:,} rows in one process.")
            guards.completion(partial(self._grow, int(table_indices[t]), int(needed[t])))

    def _grow(self, index: int, num_rows: int) -> None:
        descriptor = self.tables[index]
        region = self._row_regions[index]
        stride = int(descriptor["stride"])
        if num_rows * stride > len(region):
            doubled = len(region) + min(len(region), _MAX_GROWTH_BYTES)
            region.grow(max(num_rows * stride, doubled))
        descriptor["rows"] = region.address  # Also if an attempt that was interrupted has moved them.

        if num_rows > self._index_capacity(index):
            self._reindex(index, num_rows, partial(hash_index.reindex, self.tables, index))
        self._capacities[index] = min(len(region) // stride, self._index_capacity(index))

    def _index_capacity(self, index: int) -> int:
        return int(_MAX_LOAD * (int(self.tables["slot_mask"][index]) + 1))

    def _reindex(self, index: int, num_rows: int, fill: Callable[[int, int], None]) -> None:
        """Make a hash index with room for `num_rows`, and have the kernel `fill(address, num_slots)` move to it."""
        num_slots = _MIN_SLOTS
        while num_rows > _MAX_LOAD * num_slots:
            num_slots *= 2
        self._capacities[index] = 0
        # Both indexes are held until the kernel has switched over, so Ctrl-C can't leave a dangling address.
        regions = self._slot_regions[index]
        regions.append(memory.Region(_SLOT_BYTES * num_slots))
        fill(regions[-1].address, num_slots)
        del regions[:-1]

    # Ageing and eviction

    def age(self, name: str, ageing: Ageing, row_indices: range | None = None) -> None:
        """Age all of a table's rows, or some consecutive ones."""
        table = self.tables[[self.index_of(name)]]  # A copy of its descriptor.
        if row_indices is not None:
            table["rows"] += row_indices.start * table["stride"]
            table["num_rows"] = len(row_indices)
        if ageing.fading:
            eviction.fade(table, 0, int(ageing.fading))
        else:
            eviction.age(table, 0, int(ageing.minutes), float(ageing.old), float(ageing.new))

    def evict(self, name: str, threshold: EvictionThreshold) -> Ids:
        """Drop the rows that fail a threshold, give their memory back, and return their ids."""
        index = self.index_of(name)
        num_rows = self.size(name)
        show_bits, key = _rank_words(threshold.rank)
        test = eviction.ColdTest(
            show_bits, key, idle_minutes=threshold.idle, both=threshold.both, faded=threshold.faded
        )
        fading = threshold.fading(self.specs[name].admit_after)

        cold_ids = np.empty(num_rows, np.uint64)  # Only the pages that are written to cost anything.
        num_cold = eviction.list_cold(self.tables, index, test, cold_ids)
        if num_cold:
            num_kept = num_rows - num_cold
            self.generation = object()
            self._reindex(index, num_kept, partial(eviction.drop_cold, self.tables, index, test, fading))
            self._row_regions[index].trim(num_kept * int(self.tables["stride"][index]))
        elif fading:  # The cold rows are all on other shards.
            eviction.fade(self.tables, index, fading)
        return cold_ids[:num_cold].copy()

    def remove(self, name: str, ids: Ids) -> None:
        """Drop any rows that these ids have, or that they have while they wait."""
        self.generation = object()
        names = [name, WAITING + name] if WAITING + name in self.specs else [name]
        for table in names:
            if self.size(table):
                eviction.remove(self.tables, self.index_of(table), _read_only(ids))

    def rank_histogram(self, name: str, prefix: int, digits: int, listing: bool) -> Array:
        """Count, by their next digit, the rows whose ranks start with the first `digits` digits of `prefix`.

        With `listing`, return those rows' ranks instead, as flat pairs of show bits and id.
        """
        mask = (1 << 128) - (1 << (eviction.DIGITS - digits) * eviction.DIGIT_BITS)
        bins = np.zeros(0 if listing else 1 << eviction.DIGIT_BITS, np.int64)
        ranks = np.empty(2 * self.size(name) if listing else 0, np.uint64)
        num_matches = eviction.rank_histogram(
            self.tables, self.index_of(name), _rank_words(prefix), _rank_words(mask), digits, bins, ranks
        )
        return ranks[: 2 * num_matches] if listing else bins

    # Whole rows in and out

    def adopt(self, name: str, other: "TableMemory") -> None:
        """Take over the rows that another `TableMemory` holds under the same name and settings."""
        mine = self.index_of(name)
        theirs = other.index_of(name)
        self.generation = object()
        other.tables["waiting_table"][theirs] = self.tables["waiting_table"][mine]
        self._row_regions[mine] = other._row_regions[theirs]
        self._slot_regions[mine] = other._slot_regions[theirs]
        self._capacities[mine] = other._capacities[theirs]
        self.tables[mine] = other.tables[theirs]

    def digest(self, name: str) -> Digest:
        num_rows = self.size(name)
        num_tasks = parallel.count()
        sums = np.zeros((num_tasks, 2 + bulk_io.SHOW_BINS), np.uint64)
        num_threads = parallel.threads_for(num_rows)
        parallel.parallel_for(bulk_io.digest, num_threads, num_tasks, self.tables, self.index_of(name), sums)
        first_sum, second_sum, *show_histogram = sums.sum(axis=0).tolist()
        return Digest(num_rows, first_sum, second_sum, np.trim_zeros(show_histogram, "b"))

    def by_range(self, name: str, num_ranges: int, changed_only: bool) -> list[Indices]:
        """Return the indices of a table's rows in each of some equal hash ranges. This clears their CHANGED marks."""
        labels = np.empty(self.size(name), np.uint32)
        label_counts = np.zeros(num_ranges + 1, np.int64)
        bulk_io.label_rows(self.tables, self.index_of(name), num_ranges, changed_only, labels, label_counts)

        range_sizes = label_counts[:-1]  # The last label is that of the rows that are left out.
        range_ends = np.cumsum(range_sizes)
        row_indices = np.empty(range_ends[-1], np.uint32)
        bulk_io.sort_by_label(labels, range_ends - range_sizes, row_indices)
        return np.split(row_indices, range_ends[:-1])

    def ids(self, name: str) -> Ids:
        """Return a table's ids, in the order of their rows."""
        ids = np.empty(self.size(name), np.uint64)
        bulk_io.list_ids(self.tables, self.index_of(name), ids)
        return ids

    def find(self, name: str, ids: Ids) -> Ints:
        """Return each id's row index, or ABSENT."""
        row_indices = np.empty(len(ids), np.int64)
        bulk_io.find_rows(self.tables, self.index_of(name), _read_only(ids), row_indices)
        return row_indices

    def read(self, name: str, row_indices: Array | None = None) -> Rows:
        """Return a copy of some rows, or of all."""
        index = self.index_of(name)
        if row_indices is None:
            row_indices = np.arange(self.size(name), dtype=np.uint32)
        columns = self.specs[name].columns.values()
        rows = Rows(*(memory.empty((len(row_indices), *shape), dtype) for dtype, shape in columns))
        bulk_io.read_rows(self.tables, index, row_indices.astype(np.uint32, copy=False), *_flat_columns(rows))
        return rows

    def rows_per_chunk(self, name: str) -> int:
        """Return how many of a table's rows make a few megabytes."""
        return max(1, _CHUNK_BYTES // self.specs[name].stride)

    def row_ranges(self, name: str, start: int = 0) -> list[range]:
        """Return a table's row indices from `start` on, a few megabytes at a time."""
        size = self.size(name)
        step = self.rows_per_chunk(name)
        return [range(first, min(first + step, size)) for first in range(start, size, step)]

    def chunks(self, name: str, row_indices: Array) -> Iterator[Rows]:
        """Read some rows, a few megabytes at a time."""
        rows_per_chunk = self.rows_per_chunk(name)
        starts = range(0, len(row_indices), rows_per_chunk)
        return (self.read(name, row_indices[start : start + rows_per_chunk]) for start in starts)

    def write(self, name: str, rows: Rows, changed: bool = True) -> None:
        """Add whole rows, replacing any with the same ids. `changed` says whether the next increment needs them."""
        index = self.index_of(name)
        self.specs[name].check(name, rows)
        self.reserve(np.array([index]), np.array([len(rows)]))
        if WAITING + name in self.specs:
            self.remove(WAITING + name, rows.ids)
        mark = hash_index.CHANGED if changed else 0
        bulk_io.write_rows(self.tables, index, mark, *map(_read_only, _flat_columns(rows)))


def _rank_words(rank: int) -> Ids:
    """Return a rank's high and low 64 bits."""
    return np.array(divmod(rank, 1 << 64), np.uint64)


def _flat_columns(rows: Rows) -> list[Array]:
    """Return the columns as `bulk_io` takes them."""
    ids, counts, idle, weights, state = (
        np.require(array, requirements=("C", "A")).reshape(-1) for array in rows.arrays
    )
    return [ids, counts, idle, weights.view(np.uint8), state.view(np.uint8)]


def _read_only(array: Array) -> Array:
    """Return a flat and read-only view. Arrow's arrays are read-only, and so one compiled kernel serves all callers."""
    view = np.require(array, requirements=("C", "A")).reshape(-1).view()
    view.flags.writeable = False
    return view
