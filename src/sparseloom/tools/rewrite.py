"""`reshard`, `evict` and `merge`: checkpoints in, a new one out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sparseloom import notices
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError, choices
from sparseloom.fs.files import Uri
from sparseloom.kernels.table.hash_index import ABSENT
from sparseloom.store.eviction import EvictionThreshold
from sparseloom.store.settings import MOST_SHARDS, check_int
from sparseloom.store.spec import RESERVED, WAITING, TableSpec, describe
from sparseloom.store.table_memory import TableMemory
from sparseloom.tools.ranges import Checkpoint, ranges_for, write_new

CONFLICT_RULES = ("last", "first", "most-shown", "error")


def reshard(uri: Uri, shards: int, out: Uri) -> Manifest:
    """Write a full checkpoint in which no file holds ids of two of the shards."""
    source = Checkpoint.open(uri)
    count = check_int("--shards", shards, 1, MOST_SHARDS) * ranges_for(source.size // shards)
    return write_new(
        out, source.read_ranges(count), count, source.manifest.step, source.manifest.run, source.manifest.day
    )


def evict(uri: Uri, tables: Sequence[str], cutoff: EvictionThreshold, out: Uri) -> tuple[Manifest, int]:
    """Evict from the named tables, or else from all that aren't frozen. Also return how many rows went."""
    source = Checkpoint.open(uri)
    for name in tables:
        source.require(name)
    chosen = source.only(source.with_twins(tables) or [name for name in source.tables if not source.specs[name].frozen])
    count, before = ranges_for(source.size), source.manifest

    def arenas() -> Iterator[TableMemory]:
        for arena in source.read_ranges(count):
            for name in chosen.specs:
                arena.evict(name, cutoff)
            yield arena

    after = write_new(out, arenas(), count, before.step, before.run, before.day)
    for name in chosen.tables:
        if before.tables[name].rows and not after.tables[name].rows:
            notices.warn(f"No row of {describe(name)} is left in {out}.")
    return after, sum(before.tables[name].rows - after.tables[name].rows for name in chosen.tables)


def merge(uris: Sequence[Uri], tables: Sequence[str], rule: str, out: Uri) -> tuple[Manifest, int]:
    """Merge the named tables, or else everything. Also return how many rows met a different one with their id."""
    if rule not in CONFLICT_RULES:
        raise InputError(f'There is no rule "{rule}" for conflicts. {choices(rule, CONFLICT_RULES)}')
    sources = list(map(Checkpoint.open, uris))
    known = [name for source in sources for name in source.tables]
    for name in tables:
        if name not in known:
            raise InputError(f'None of the checkpoints has a table "{name}". {choices(name, dict.fromkeys(known))}')
    sources = [source.only(source.with_twins(tables)) for source in sources] if tables else sources
    # A run's record only fits its own tables' settings and seed, so those lead.
    runs = [source for source in sources if source.manifest.run]
    leader = (runs or sources)[0 if rule == "first" else -1]
    specs, conflicts = _common_specs(sources, leader), Counter[str]()
    count = ranges_for(sum(source.size for source in sources))

    def arenas() -> Iterator[TableMemory]:
        streams = [source.read_ranges(count) for source in sources]
        for _ in range(count):
            merged = TableMemory.of(leader.manifest.seed, specs)
            for source, stream in zip(sources, streams, strict=True):
                arena = next(stream)
                for name in source.specs:
                    for rows in arena.chunks(name, np.arange(arena.size(name))):
                        conflicts[name] += _add(merged, name, rows, rule, source)
                arena.clear()
            yield merged
            merged.clear()

    step = max(source.manifest.step for source in sources)
    run = leader.manifest.run if not tables and _read_alike(runs) else None
    manifest = write_new(out, arenas(), count, step, run, leader.manifest.day if run else None)
    return manifest, sum(number for name, number in conflicts.items() if not name.startswith(WAITING))


def _common_specs(sources: Sequence[Checkpoint], leader: Checkpoint) -> dict[str, TableSpec]:
    specs: dict[str, TableSpec] = {}
    for source in sources:
        for name, spec in source.specs.items():
            if not specs.setdefault(name, spec).same_rows(spec):
                raise InputError(
                    f"In {source.folder.path}, {describe(name)} has {spec.differences(specs[name])}. Rows of different "
                    "kinds can't be merged: leave it out with --tables."
                )
    return specs | dict(leader.specs)


def _read_alike(runs: Sequence[Checkpoint]) -> bool:
    """Whether they make one model: a bucket's id means nothing under other edges."""

    def kind(source: Checkpoint) -> Any:
        run = source.manifest.run or {}
        labels = [(label["name"], label["task"]) for label in run["encoding"]["labels"]]
        return run["job"]["model"], run["encoding"]["features"], labels

    return all(kind(each) == kind(runs[0]) for each in runs)


def _add(merged: TableMemory, name: str, rows: Rows, rule: str, source: Checkpoint) -> int:
    """A row is taken whole, with its optimizer state and counts. An id that has a row anywhere no longer waits."""
    if name.startswith(WAITING):
        rows = rows[merged.find(name.removeprefix(WAITING), rows.ids) == ABSENT]
    numbers = merged.find(name, rows.ids)
    taken, clashes = numbers == ABSENT, np.flatnonzero(numbers != ABSENT)
    old, new = merged.read(name, numbers[clashes]), rows[clashes]
    differ = new.differs(old)
    if rule == "error" and differ.any() and not name.startswith(WAITING):
        what = describe(name) if name.startswith(RESERVED) else f"id {new.ids[differ][0]} in {describe(name)}"
        raise InputError(
            f"{source.folder.path} has another value for {what} than a checkpoint before it, and merging would lose "
            "one of the two. Say which to keep with --on-conflict last, first or most-shown."
        )
    taken[clashes] = new.shows >= old.shows if rule == "most-shown" else rule != "first"
    merged.write(name, rows[taken])
    return int(differ.sum())
