"""An arena's rows to and from a checkpoint's files."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.manifest import Manifest, PartEntry, read_chain
from sparseloom.checkpoint.row_files import Chunk, Rows, read_part, write_part
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.kernels import parallel
from sparseloom.store.change_log import ChangeLog
from sparseloom.store.share import Share, owners
from sparseloom.store.spec import TableSpec
from sparseloom.store.table_memory import TableMemory

PART_BYTES = 128 << 20
"""About the most that one file of a checkpoint holds. Restoring needs room for two beside the rows."""

_REMOVED_AT_ONCE = 1 << 20


def write(arena: TableMemory, share: Share, folder: Location, changes: ChangeLog | None) -> list[PartEntry]:
    """All the rows, or with `changes` an increment."""
    names, size = list(arena.specs), int((arena.records["count"] * arena.records["stride"]).sum())
    files = 1 << (size // PART_BYTES).bit_length()
    ranges, own = files * share.of, range(files * share.number, files * (share.number + 1))
    members = parallel.parallel_map(lambda name: arena.by_range(name, ranges, changes is not None), names)
    removed = {name: np.concatenate(ids) for name, ids in (changes.removed if changes else {}).items()}
    homes = {name: owners(ids, ranges) for name, ids in removed.items()}

    def chunks(number: int) -> Iterator[Chunk]:
        for name, ids in removed.items():
            here = ids[homes[name] == number]
            yield from (Chunk(name, here[at : at + _REMOVED_AT_ONCE]) for at in range(0, len(here), _REMOVED_AT_ONCE))
        for name, by_range in zip(names, members, strict=True):
            yield from (Chunk(name, rows) for rows in arena.chunks(name, by_range[number]))

    with parallel.limit(2 * parallel.count()):  # While some wait for the disk, others fill files.
        return parallel.parallel_map(lambda number: write_part(folder, number, ranges, chunks(number)), own)


def read(manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec], share: Share) -> TableMemory:
    """A share of the tables in `specs`, from the checkpoint's base on through its increments."""
    links = read_chain(manifest, folder)
    arena = room_for(manifest, specs, share)
    for link, path in links:
        apply(arena, link, path, share)
    return arena


def room_for(manifest: Manifest, specs: Mapping[str, TableSpec], share: Share) -> TableMemory:
    arena = TableMemory.of(manifest.seed, specs)
    arena.reserve(np.arange(len(specs)), np.array([manifest.tables[name].rows for name in specs], np.int64) // share.of)
    return arena


def apply(arena: TableMemory, link: Manifest, folder: Location, share: Share, *, with_state: bool = True) -> None:
    """One checkpoint of a chain, to those of its tables that the arena has."""
    for name in link.tables.keys() & arena.specs:
        for ageing in link.tables[name].ageing:
            arena.age(name, ageing)
    for entry, chunks in _read_ahead(folder, list(filter(share.overlaps, link.parts))):
        try:
            for name, content in chunks:
                if name in link.tables and name not in arena.specs:
                    continue
                if isinstance(content, Rows):
                    rows = content if with_state else replace(content, state=content.state[:, :0])
                    arena.write(name, share.filter(rows), changed=False)
                else:
                    arena.remove(name, content)
        except InputError as error:
            raise damaged(folder / entry.name, f"doesn't fit its manifest ({error})") from None


def _read_ahead(folder: Location, entries: list[PartEntry]) -> Iterator[tuple[PartEntry, list[Chunk]]]:
    with ThreadPoolExecutor(1) as reader:
        coming = [reader.submit(read_part, folder, entry) for entry in entries[:1]]
        for at, entry in enumerate(entries):
            chunks = coming.pop().result()
            coming += [reader.submit(read_part, folder, following) for following in entries[at + 1 : at + 2]]
            yield entry, chunks
            chunks.clear()
