"""What some checkpoints of a chain change, read and verified, but not yet applied to the rows that they rest on."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sparseloom import notices
from sparseloom.arrays import Array, Floats, Ids
from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.manifest import Ageing, ChainLink
from sparseloom.checkpoint.row_files import Rows, stream_part
from sparseloom.errors import InputError, StorageError
from sparseloom.kernels.table.gather_update import MINUTES_A_DAY
from sparseloom.kernels.table.hash_index import ABSENT, MINUTES
from sparseloom.store.share import Share
from sparseloom.store.spec import COUNTS, TableSpec
from sparseloom.store.spilled_memory import SpilledMemory
from sparseloom.store.table_memory import TableMemory
from sparseloom.store.unique_ids import UniqueIds

_LEAST_SAVED_BYTES = 28
"""What a row takes in a file besides its weights: its id, its counts and its idle word."""
_SCATTERED_ROWS_AT_ONCE = 128
"""Each row of a spilled table that is touched brings the 64 KiB around it into memory, until those are released."""


class StagedRows:
    """The changes of some links of a chain, over the `base` rows. An id's row is, in this order:

        the one in `memory`                          it is new or has changed
        none, if the id is among `removed`
        the one in `base`, with `ageing` applied

    That stays true all through `apply`, so requests are answered between its steps.

    The links are read newest first, so a row is staged once, as it is at the end, and is never written again.

    Args:
        base: The rows that the first link rests on, which are only read here. It has all the tables in `specs`.
        links: The checkpoints to read.
        specs: The last one's tables.
        share: The ids to keep.
        spill: Whether the rows go to a temporary file, and not into memory.
    """

    def __init__(
        self, base: TableMemory, links: Sequence[ChainLink], specs: Mapping[str, TableSpec], share: Share, spill: bool
    ) -> None:
        self._base = base
        self._share = share
        self.memory = _room_for(links, specs, share, spill)
        self._removed: dict[str, Ids] = {name: np.zeros(0, np.uint64) for name in specs}  # Sorted.
        self._ageing: dict[str, list[Ageing]] = {name: [] for name in specs}
        self._num_aged = dict.fromkeys(specs, 0)  # The base's first rows, which `apply` has aged so far.
        self._applied: set[str] = set()  # The tables whose changes are all in the base by now.
        self.sizes = {name: base.size(name) for name in specs}
        """How many rows each table has with the changes."""

        # Looking these up in a spilled table would take a call for every few ids, each of which waits for the GIL.
        later_ids = dict(self._removed)  # Sorted: those whose rows the links that have been read have staged.
        for link in reversed(links):
            self._read(link, later_ids, is_oldest=link is links[0])

    # Reading the files

    def _read(self, link: ChainLink, later_ids: dict[str, Ids], is_oldest: bool) -> None:
        """Take what the later links, which have been read, leave of this one, and add to `later_ids`."""
        manifest, folder = link
        specs = self.memory.specs
        staged: defaultdict[str, list[Ids]] = defaultdict(list)
        removed: defaultdict[str, list[Ids]] = defaultdict(list)
        for part in filter(self._share.overlaps, manifest.parts):
            try:
                for name, content in stream_part(folder, part):
                    if name in manifest.tables and name not in specs:
                        continue
                    self.memory.index_of(name)  # Refuses a table that the manifest lacks.
                    if isinstance(content, Rows):
                        rows = self._share.filter(replace(content, state=content.state[:, :0]))
                        ids = self._stage(name, rows, later_ids[name])
                        if not is_oldest:
                            staged[name].append(ids.copy())  # A view would keep the whole chunk.
                    else:
                        removed[name].append(content)
            except InputError as error:
                raise damaged(folder / part.name, f"doesn't fit its manifest ({error})") from None

        while staged:
            name, parts = staged.popitem()
            later_ids[name] = np.concatenate([later_ids[name], *parts])
            later_ids[name].sort()

        # A link's removals and its ageing came before its own rows, so they hold only for earlier ones.
        for name, parts in removed.items():
            self._remove(name, np.concatenate(parts))
        for name in manifest.tables.keys() & specs:
            self._ageing[name][:0] = manifest.tables[name].ageing

    def _stage(self, name: str, rows: Rows, later_ids: Ids) -> Ids:
        """Add the rows that no later link removes or replaces, aged as the later links say, and return their ids."""
        is_outdated = self._is_removed(name, rows.ids) | _is_among(later_ids, rows.ids)
        if is_outdated.any():
            rows = rows[~is_outdated]

        first = self.memory.size(name)
        self.memory.write(name, rows, changed=False)
        added = range(first, self.memory.size(name))
        for ageing in self._ageing[name]:
            self.memory.age(name, ageing, added)
        self._release_pages()
        self.sizes[name] += len(added) - int(np.count_nonzero(self._is_in_base(name, rows.ids)))
        return rows.ids

    def _remove(self, name: str, ids: Ids) -> None:
        ids = np.setdiff1d(ids, self._removed[name])
        leaving_base = ids[self._is_in_base(name, ids)]
        self.sizes[name] -= int(np.count_nonzero(~self._is_staged(name, leaving_base)))
        self._removed[name] = np.union1d(self._removed[name], ids)

    def _a_few_at_a_time(self, num_ids: int) -> Iterator[slice]:
        """Cut some ids into parts, and after each let go of the pages of the file that its rows have brought in."""
        step = _SCATTERED_ROWS_AT_ONCE if isinstance(self.memory, SpilledMemory) else max(num_ids, 1)
        for start in range(0, num_ids, step):
            yield slice(start, start + step)
            self._release_pages()

    def _release_pages(self) -> None:
        if isinstance(self.memory, SpilledMemory):
            self.memory.release_pages()

    # Reading the rows

    def has(self, name: str, ids: Ids) -> NDArray[np.bool_]:
        """Return whether each id has a row, here or in the base."""
        is_in_base = self._is_in_base(name, ids)
        if name in self._applied:
            return is_in_base
        return self._is_staged(name, ids) | (is_in_base & ~self._is_removed(name, ids))

    def _is_in_base(self, name: str, ids: Ids) -> NDArray[np.bool_]:
        return np.asarray(self._base.find(name, ids) != ABSENT)

    def _is_staged(self, name: str, ids: Ids) -> NDArray[np.bool_]:
        is_staged = np.empty(len(ids), np.bool_)
        for some in self._a_few_at_a_time(len(ids)):
            is_staged[some] = self.memory.find(name, ids[some]) != ABSENT
        return is_staged

    def _is_removed(self, name: str, ids: Ids) -> NDArray[np.bool_]:
        return _is_among(self._removed[name], ids)

    def overlay(self, request: UniqueIds, values: Floats) -> None:
        """Make the changes to a flat array that was pulled from the base."""
        for t, table in enumerate(request.tables):
            name = table.removeprefix(COUNTS)
            if name in self._applied:
                continue
            ids = request.ids[request.id_offsets[t] : request.id_offsets[t + 1]]
            pulled: Array = request.rows(values, t)
            if request.asks_for_counts:
                pulled = pulled.view(np.float64)
                self._age_counts(name, ids, pulled)
            pulled[self._is_removed(name, ids)] = 0

            for some in self._a_few_at_a_time(len(ids)):
                row_indices = self.memory.find(name, ids[some])
                is_staged = row_indices != ABSENT
                rows = self.memory.read(name, row_indices[is_staged])
                pulled[some][is_staged] = _as_pulled_counts(rows) if request.asks_for_counts else rows.weights

    def _age_counts(self, name: str, ids: Ids, counts: Array) -> None:
        """Do what `TableMemory.age` has yet to do to some shows, clicks and idle days, [ids, 3]."""
        if not self._ageing[name]:
            return
        is_pending = self._base.find(name, ids) >= self._num_aged[name]
        pending = counts[is_pending]
        for ageing in self._ageing[name]:
            if not ageing.fading:
                pending[:, :2] *= ageing.old
                minutes = np.rint(pending[:, 2] * MINUTES_A_DAY) + ageing.minutes
                pending[:, 2] = np.minimum(minutes, MINUTES) / MINUTES_A_DAY
        counts[is_pending] = pending

    # Applying them

    def apply(self) -> Iterator[None]:
        """Make the changes to the base, in short steps. No thread may read during one. It can be begun again."""
        for name in self.memory.specs:
            if name in self._applied:
                continue
            yield from self._age_base(name)
            removed = self._removed[name]
            step = self._base.rows_per_chunk(name)
            for start in range(0, len(removed), step):
                self._base.remove(name, removed[start : start + step])
                yield

            num_new = max(self.sizes[name] - self._base.size(name), 0)
            self._base.reserve(np.array([self._base.index_of(name)]), np.array([num_new]))
            for rows in self.memory.row_ranges(name):
                self._base.write(name, self.memory.read(name, np.arange(rows.start, rows.stop)), changed=False)
                self._release_pages()
                yield
            self._applied.add(name)

    def _age_base(self, name: str) -> Iterator[None]:
        if self._ageing[name]:
            for rows in self._base.row_ranges(name, start=self._num_aged[name]):
                for ageing in self._ageing[name]:
                    self._base.age(name, ageing, rows)
                self._num_aged[name] = rows.stop
                yield
        self._ageing[name] = []


def _is_among(ascending: Ids, ids: Ids) -> NDArray[np.bool_]:
    if not len(ascending):
        return np.zeros(len(ids), np.bool_)
    return np.asarray(ascending.take(np.searchsorted(ascending, ids), mode="clip") == ids)


def _as_pulled_counts(rows: Rows) -> Array:
    return np.column_stack([rows.shows, rows.clicks, rows.idle_minutes / MINUTES_A_DAY])


def _room_for(links: Sequence[ChainLink], specs: Mapping[str, TableSpec], share: Share, spill: bool) -> TableMemory:
    """Return empty tables. Their indexes get room for the rows that are expected, as growing one reads all its rows."""
    last = links[-1].manifest
    most_rows = {name: last.tables[name].rows for name in specs}
    memory = _spilled_if_possible(last.seed, specs, most_rows) if spill else TableMemory.of(last.seed, specs)

    saved_bytes = sum(link.manifest.size for link in links)
    whole_bytes = sum(last.tables[name].rows * (_LEAST_SAVED_BYTES + spec.weight_bytes) for name, spec in specs.items())
    changed_share = min(saved_bytes / max(whole_bytes, 1), 1)
    for name in specs:
        expected = int(last.tables[name].rows * changed_share) // share.of
        if isinstance(memory, SpilledMemory):
            memory.reserve_rows(name, expected)
        else:
            memory.reserve(np.array([memory.index_of(name)]), np.array([expected]))
    return memory


def _spilled_if_possible(seed: int, specs: Mapping[str, TableSpec], most_rows: Mapping[str, int]) -> TableMemory:
    """A read-only container has no temporary folder, and its server must still take up new checkpoints."""
    try:
        return SpilledMemory(seed, specs, most_rows)
    except StorageError as error:
        notices.warn(f"{error} They are read into memory, beside the old ones.")
        return TableMemory.of(seed, specs)
