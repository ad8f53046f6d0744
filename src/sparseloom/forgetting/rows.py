"""Taking some ids out of checkpoints' row files, a file at a time, and what the manifests must then say."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from sparseloom.arrays import Ids
from sparseloom.checkpoint.manifest import ChainLink, PartEntry
from sparseloom.checkpoint.row_files import Chunk, Rows, read_part
from sparseloom.forgetting.people import People, Targets
from sparseloom.fs.files import Location
from sparseloom.store import checkpointing, row_io
from sparseloom.store.backend import Digest
from sparseloom.store.share import Share
from sparseloom.store.spec import WAITING, WIDE
from sparseloom.store.table_memory import TableMemory
from sparseloom.tools.ranges import ranges_for


def with_twins(table: str) -> list[str]:
    """Return the names of all the tables that may hold one table's ids."""
    return [table, table + WIDE, WAITING + table, WAITING + table + WIDE]


def stored_ids(kept: Sequence[ChainLink], tables: Collection[str]) -> Iterator[tuple[str, Ids]]:
    """Yield every id that the checkpoints' files have for these tables or their twins. Some repeat."""
    owner_of = {name: table for table in tables for name in with_twins(table)}
    for manifest, folder in kept:
        for part in manifest.parts:
            for name, content in read_part(folder, part):
                if name in owner_of and len(content):
                    yield owner_of[name], _ids_of(content).copy()  # Or it would hold the whole file in memory.


def chunks_without(
    people: People, targets: Mapping[str, Targets], folder: Location, part: PartEntry
) -> list[Chunk] | None:
    """Return a file's chunks without the targets, which are by table, or None if it has none of them."""
    chunks = []
    has_changed = False
    for name, content in read_part(folder, part):
        if name in targets:
            is_target = people.find(f"table {name.removeprefix(WAITING)}", targets[name], _ids_of(content))
            if is_target.any():
                content = content[~is_target]
                has_changed = True
        if len(content):
            chunks.append(Chunk(name, content))
    return chunks if has_changed else None


def summaries_without(kept: Sequence[ChainLink], targets: Mapping[str, Targets]) -> dict[str, dict[str, Any]]:
    """Return the `tables` and the `fingerprint` that each checkpoint has without the targets.

    The rows are read a hash range at a time. An increment that follows its base in `kept` is applied to that one's.
    """
    specs = {manifest.id: checkpointing.specs_of(manifest, folder) for manifest, folder in kept}
    sizes = [sum(link.tables[name].rows * spec.stride for name, spec in specs[link.id].items()) for link, _ in kept]
    num_ranges = ranges_for(max(sizes, default=0))

    digests: defaultdict[tuple[str, str], list[Digest]] = defaultdict(list)
    for number in range(num_ranges):
        share = Share(number, num_ranges)
        memory = TableMemory(seed=0)
        in_memory = None
        for manifest, folder in kept:
            if manifest.base and manifest.base.id == in_memory and specs[manifest.id] == memory.specs:
                row_io.apply(memory, manifest, folder, share)
            else:
                memory.clear()
                memory = row_io.read(manifest, folder, specs[manifest.id], share)
            in_memory = manifest.id

            for name in targets.keys() & memory.specs:
                memory.remove(name, targets[name].ids)
            for name in memory.specs:
                digests[manifest.id, name].append(memory.digest(name))
        memory.clear()

    summaries = {}
    for manifest, _ in kept:
        totals = {name: Digest.total(digests[manifest.id, name]) for name in manifest.tables}
        tables = {
            name: entry.model_copy(update={"rows": totals[name].rows, "shows": totals[name].show_histogram})
            for name, entry in manifest.tables.items()
        }
        summaries[manifest.id] = {
            "tables": tables,
            "fingerprint": checkpointing.fingerprint(specs[manifest.id], totals),
        }
    return summaries


def _ids_of(content: Rows | Ids) -> Ids:
    return content.ids if isinstance(content, Rows) else content
