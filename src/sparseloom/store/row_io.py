"""The rows of a `TableMemory` to and from a checkpoint's files. Each file holds one hash range of every table."""

from collections import defaultdict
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
from sparseloom.store.spec import WAITING, TableSpec
from sparseloom.store.table_memory import TableMemory

PART_BYTES = 128 << 20
"""About the most that one file of a checkpoint holds. Restoring needs room for two beside the rows."""

_REMOVED_PER_CHUNK = 1 << 20


def write(memory: TableMemory, share: Share, folder: Location, changes: ChangeLog | None) -> list[PartEntry]:
    """Write all the rows, or with `changes` an increment, and return the files' entries for the manifest."""
    num_files = 1 << (memory.total_bytes // PART_BYTES).bit_length()
    num_ranges = num_files * share.of
    names = list(memory.specs)
    rows_by_range = parallel.parallel_map(
        lambda name: memory.by_range(name, num_ranges, changed_only=changes is not None), names
    )
    removed = {name: np.concatenate(ids) for name, ids in changes.removed.items()} if changes else {}
    range_of_removed = {name: owners(ids, num_ranges) for name, ids in removed.items()}

    def chunks(hash_range: int) -> Iterator[Chunk]:
        # Removals come first, since an id may have left and come back.
        for name, ids in removed.items():
            ids_in_range = ids[range_of_removed[name] == hash_range]
            for start in range(0, len(ids_in_range), _REMOVED_PER_CHUNK):
                yield Chunk(name, ids_in_range[start : start + _REMOVED_PER_CHUNK])
        for name, row_indices in zip(names, rows_by_range, strict=True):
            for rows in memory.chunks(name, row_indices[hash_range]):
                yield Chunk(name, rows)

    def write_file(hash_range: int) -> PartEntry:
        return write_part(folder, hash_range, num_ranges, chunks(hash_range))

    with parallel.limit(2 * parallel.count()):  # While some threads wait for the disk, others fill files.
        return parallel.parallel_map(write_file, range(num_files * share.number, num_files * (share.number + 1)))


def read(manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec], share: Share) -> TableMemory:
    """Read a share of the tables in `specs`, from the checkpoint's full base on through its increments."""
    chain = read_chain(manifest, folder)
    memory = room_for(manifest, specs, share)
    for link, link_folder in chain:
        apply(memory, link, link_folder, share)
    return memory


def room_for(manifest: Manifest, specs: Mapping[str, TableSpec], share: Share) -> TableMemory:
    """Return empty tables with room for about a share of the checkpoint's rows."""
    memory = TableMemory.of(manifest.seed, specs)
    num_rows = np.array([manifest.tables[name].rows for name in specs], np.int64)
    memory.reserve(np.arange(len(specs)), num_rows // share.of)
    return memory


def apply(memory: TableMemory, link: Manifest, folder: Location, share: Share, *, with_state: bool = True) -> None:
    """Apply one checkpoint of a chain to those of its tables that `memory` has, with or without optimizer state."""
    for name in link.tables.keys() & memory.specs:
        for ageing in link.tables[name].ageing:
            memory.age(name, ageing)

    def apply_chunks(chunks: list[Chunk]) -> None:
        for name, content in chunks:
            if name in link.tables and name not in memory.specs:
                continue
            if isinstance(content, Rows):
                rows = content if with_state else replace(content, state=content.state[:, :0])
                memory.write(name, share.filter(rows), changed=False)
            else:
                memory.remove(name, content)

    for entry, chunks in _read_ahead(folder, [part for part in link.parts if share.overlaps(part)]):
        try:
            parallel.parallel_map(apply_chunks, _by_table(chunks))
        except InputError as error:
            raise damaged(folder / entry.name, f"doesn't fit its manifest ({error})") from None


def _by_table(chunks: list[Chunk]) -> list[list[Chunk]]:
    """Return each table's chunks in their order, among those of the ids that wait for it, which its rows replace."""
    groups = defaultdict(list)
    for chunk in chunks:
        groups[chunk.table.removeprefix(WAITING)].append(chunk)
    return list(groups.values())


def _read_ahead(folder: Location, entries: list[PartEntry]) -> Iterator[tuple[PartEntry, list[Chunk]]]:
    """Yield each file's chunks, while another thread reads the next file."""
    if not entries:
        return
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(read_part, folder, entries[0])
        for position, entry in enumerate(entries):
            chunks = reading.result()
            if position + 1 < len(entries):
                reading = reader.submit(read_part, folder, entries[position + 1])
            yield entry, chunks
            chunks.clear()  # The caller still holds the list, and a third file would then be in memory.
