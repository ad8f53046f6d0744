"""The backend that holds its rows in this process."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from sparseloom.checkpoint.manifest import Manifest, PartEntry, damaged
from sparseloom.checkpoint.parts import Rows, read_part, write_part
from sparseloom.errors import InputError
from sparseloom.kernels import index, memory, rows, threads
from sparseloom.kernels.jit import Floats, Ints
from sparseloom.store.arena import Arena
from sparseloom.store.backend import Digest
from sparseloom.store.dense import first_rows
from sparseloom.store.keys import Keys, Update
from sparseloom.store.saving import check_sizes
from sparseloom.store.share import Share
from sparseloom.store.spec import TableSpec, describe

PART_BYTES = 128 << 20
"""About the most that one file of a checkpoint holds, and so the most that restoring needs beside the rows."""


class LocalBackend:
    """See `Backend`. Kernels run without the GIL, so a lock keeps users' threads out of each other's way."""

    def __init__(self, seed: int, share: Share | None = None) -> None:
        """With a `share`, it is one shard's: callers bring only its ids, and it restores only its rows."""
        self.step, self.share = 0, share or Share()
        self.checkpoints: dict[str, str] = {}
        self._arena = Arena(seed)
        self._lock = threading.Lock()

    @property
    def seed(self) -> int:
        return self._arena.seed

    @property
    def specs(self) -> Mapping[str, TableSpec]:
        return self._arena.specs

    def remember(self, folder: str, checkpoint: str) -> None:
        self.checkpoints = {
            **{key: each for key, each in self.checkpoints.items() if key != folder},
            folder: checkpoint,
        }

    def create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        with self._lock:
            for name, spec in specs.items():
                if self.specs.get(name, spec) != spec:
                    raise InputError(f"The {describe(name)} exists with {self.specs[name].differences(spec)}.")
            new = {name: spec for name, spec in specs.items() if name not in self.specs}
            first = {
                name: first_rows(name, spec, values.get(name)) for name, spec in new.items() if spec.shape is not None
            }
            for name, spec in new.items():
                self._arena.add(name, spec)
                if name in first:
                    self._arena.write(name, self.share.filter(first[name]))
            return list(new)

    def pull(self, requests: Sequence[Keys], train: bool) -> list[Floats]:
        with self._lock:
            return [self._gather(keys, bool(train)) for keys in requests]

    def _gather(self, keys: Keys, train: bool) -> Floats:
        arena, count = self._arena, len(keys.ids)
        found, values = memory.empty(count, np.int64), keys.new_values()
        request = (arena.which(keys), keys.ids, keys.bounds, keys.starts)
        threads.split(rows.gather, count, keys.width, arena.records, *request, train, found, values)
        keys.memo = (arena.era, found)
        return values

    def push(self, updates: Sequence[Update]) -> None:
        for update in updates:
            update.check()
        with self._lock:
            for update, (which, found) in zip(updates, self._claim([update.keys for update in updates]), strict=True):
                keys, rates = update.keys, update.rates
                if rates is None:
                    rates = np.array([self.specs[name].optimizer.lr for name in keys.tables], np.float32)
                arguments = (which, found, keys.counts, keys.bounds, keys.starts, rates, update.gradients)
                threads.split(rows.update, len(found), keys.width, self._arena.records, *arguments)
            self.step += 1

    def assign(self, keys: Keys, values: Floats) -> None:
        keys.check_values(values)
        with self._lock:
            [(which, found)] = self._claim([keys])
            rows.overwrite(self._arena.records, which, found, keys.bounds, keys.starts, values)

    def _claim(self, requests: Sequence[Keys]) -> list[tuple[Ints, Ints]]:
        """Each request's table numbers and row numbers. No row is added until there is room for all of them."""
        arena = self._arena
        claims, unfinished = [], []
        for keys in requests:
            which = arena.which(keys)
            known = isinstance(keys.memo, tuple) and keys.memo[0] is arena.era
            found = keys.memo[1] if known else np.full(len(keys.ids), index.ABSENT, np.int64)
            absent = np.empty(len(which), np.int64)
            if count := rows.count_absent(found, keys.bounds, absent):
                arena.reserve(which, absent)
                unfinished.append((count, which, keys, found))
            claims.append((which, found))
        for count, which, keys, found in unfinished:
            threads.split(rows.claim, count, arena.records, which, keys.ids, keys.bounds, found)
        return claims

    def size(self, name: str) -> int:
        with self._lock:
            return self._arena.size(name)

    def digest(self, name: str) -> Digest:
        with self._lock:
            return self._arena.digest(name)

    def export(self, name: str) -> Rows:
        with self._lock:
            return self._arena.read(name, np.arange(self._arena.size(name), dtype=np.uint32))

    def replace(self, name: str, rows: Rows) -> None:
        with self._lock:
            self._arena.number(name)
            fresh = Arena(self.seed)
            fresh.add(name, self.specs[name])
            fresh.write(name, rows)
            self._arena.adopt(name, fresh)

    def save(self, folder: Path) -> tuple[list[PartEntry], dict[str, Digest], int]:
        with self._lock:
            arena, names = self._arena, list(self.specs)
            size = int((arena.records["count"] * arena.records["stride"]).sum())
            files = 1 << (size // PART_BYTES).bit_length()
            ranges, own = files * self.share.of, range(files * self.share.number, files * (self.share.number + 1))
            members = threads.each(lambda name: arena.by_range(name, ranges), names)

            def chunks(number: int) -> Iterator[tuple[str, Rows]]:
                for name, by_range in zip(names, members, strict=True):
                    yield from ((name, chunk) for chunk in arena.chunks(name, by_range[number]))

            parts = threads.each(lambda number: write_part(folder, number, ranges, chunks(number)), own)
            return parts, dict(zip(names, threads.each(arena.digest, names), strict=True)), self.step

    def restore(self, manifest: Manifest, folder: Path, specs: Mapping[str, TableSpec]) -> None:
        arena = self.read(manifest, folder, specs)
        check_sizes(manifest, folder, {name: arena.size(name) for name in specs})
        self.become(arena, manifest.step)

    def read(self, manifest: Manifest, folder: Path, specs: Mapping[str, TableSpec]) -> Arena:
        """The first half of restoring, which can fail and changes nothing."""
        arena = Arena(manifest.seed)
        for name, spec in specs.items():
            arena.add(name, spec)
        expected = np.array([manifest.tables[name].rows for name in specs], np.int64) // self.share.of
        arena.reserve(np.arange(len(specs)), expected)
        for entry in filter(self.share.overlaps, manifest.parts):
            try:
                for name, chunk in read_part(folder, entry):
                    arena.write(name, self.share.filter(chunk))
            except InputError as error:
                raise damaged(folder / entry.name, f"doesn't fit its manifest ({error})") from None
        return arena

    def become(self, arena: Arena, step: int) -> None:
        with self._lock:
            self._arena, self.step = arena, step

    def close(self) -> None:
        pass
