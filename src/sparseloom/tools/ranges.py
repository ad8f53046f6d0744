"""Reading a checkpoint, and writing a new one, a hash range at a time.

A range is the ids that one shard of some would own. An id is in the same range in every table and every checkpoint,
so a tool can compare, merge or change one range, write it, and forget it.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sparseloom.checkpoint import history
from sparseloom.checkpoint.damage import reading
from sparseloom.checkpoint.directory import CheckpointDirectory, Retention
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import CheckpointError, InputError, choices
from sparseloom.fs.files import Location, Uri
from sparseloom.kernels.table import bulk_io
from sparseloom.store import checkpointing, row_io
from sparseloom.store.backend import Saved
from sparseloom.store.share import Share
from sparseloom.store.spec import RESERVED, WAITING, WIDE, TableSpec
from sparseloom.store.table_memory import TableMemory

RANGE_BYTES = 128 << 20


def ranges_for(size: int) -> int:
    """Return how many ranges to cut `size` bytes of rows into, so that each has less than `RANGE_BYTES`.

    It is a power of two, as the number of files saved by one process is, so that each file is read once.
    """
    return 1 << (size // RANGE_BYTES).bit_length()


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint, or some of its tables, opened for a tool to read.

    Example:
        ```python
        source = Checkpoint.open("runs/first@latest").only(["user"])
        for memory in source.read_ranges(ranges_for(source.size)):
            print(memory.ids("user"))
        ```
    """

    folder: CheckpointDirectory
    manifest: Manifest
    path: Location
    """The checkpoint's own folder, within `folder`."""
    specs: Mapping[str, TableSpec]
    """Of all that is to be read: tables, the ids that wait for them, and dense parameters."""

    @classmethod
    def open(cls, uri: Uri) -> "Checkpoint":
        """Open the best checkpoint in a folder, or the one that DIR@SELECTOR names."""
        folder = CheckpointDirectory(uri)

        def from_manifest(manifest: Manifest, path: Location) -> Checkpoint:
            return cls(folder, manifest, path, checkpointing.specs_of(manifest, path))

        return folder.read("best", from_manifest)

    @property
    def tables(self) -> list[str]:
        """The names of the tables that a user can name."""
        return [name for name in self.specs if not name.startswith(RESERVED)]

    @property
    def size(self) -> int:
        """The bytes that the rows take in memory."""
        return sum(self.manifest.tables[name].rows * spec.stride for name, spec in self.specs.items())

    def require(self, table: str) -> TableSpec:
        """Return the settings of a table that the user has named, or say which tables there are."""
        if table not in self.tables:
            raise InputError(f'{self.folder.path} has no table "{table}". {choices(table, self.tables)}')
        return self.specs[table]

    def with_wide_tables(self, tables: Collection[str]) -> list[str]:
        """Return these tables and their wide ones. In a model with a wide part, an id has a row in both."""
        return [name for name in self.tables if name in tables or name.removesuffix(WIDE) in tables]

    def only(self, names: Collection[str]) -> Self:
        """Return this checkpoint with only these tables, and the ids that wait for them."""
        specs = {name: spec for name, spec in self.specs.items() if name.removeprefix(WAITING) in names}
        return replace(self, specs=specs)

    def read_ranges(self, count: int) -> Iterator[TableMemory]:
        """Yield the rows of each of `count` ranges in turn. Each is emptied when the next is asked for."""
        rows_read: Counter[str] = Counter()
        for number in range(count):
            memory = self._read_range(Share(number, count))
            rows_read.update({name: memory.size(name) for name in self.specs})
            if number == count - 1:
                checkpointing.check_sizes(self.manifest, self.path, rows_read)
            yield memory
            memory.clear()

    def read_table(self, name: str) -> Iterator[Rows]:
        """Yield all of one table's rows, some at a time, in order of their ids' hashes."""
        source = self.only([name])
        for memory in source.read_ranges(ranges_for(source.size)):
            yield from rows_in_hash_order(memory, name)

    def _read_range(self, share: Share) -> TableMemory:
        try:
            with self.folder.suggesting_earlier(self.manifest.id):
                return row_io.read(self.manifest, self.path, self.specs, share)
        except CheckpointError:
            if self.manifest.id in self.folder.head().checkpoints:
                raise
            raise CheckpointError(
                f"A running job has retired {self.path} meanwhile. Try again, or give the job a larger --keep."
            ) from None


def rows_in_hash_order(memory: TableMemory, name: str) -> Iterator[Rows]:
    """Yield a table's rows in an order in which their arrival, the layout and the number of ranges don't show."""
    hashes = memory.ids(name)
    bulk_io.mix_ids(hashes, hashes)
    return memory.chunks(name, np.argsort(hashes))


def require_unused(folder: CheckpointDirectory) -> None:
    """Refuse a tool's --out if it holds checkpoints."""
    if folder.head().latest:
        raise CheckpointError(f"{folder.path} already holds checkpoints. Give a new folder as --out.")


def write_new(
    out: Uri,
    ranges: Iterator[TableMemory],
    count: int,
    step: int,
    run: dict[str, Any] | None,
    day: str | None = None,
    origin: Location | None = None,
) -> Manifest:
    """Make a folder with one checkpoint, as `write_first` does. If that fails, nothing is left of it.

    `origin` is the folder that `run` comes from, whose older days are taken along.
    """
    folder = CheckpointDirectory(out)
    with reading(folder.path):
        existed = folder.path.exists()
    with ExitStack() as after_unlocking, folder.locked():
        require_unused(folder)
        after_unlocking.callback(folder.remove_if_unused, keep_folder=existed)
        manifest = write_first(folder, ranges, count, step=step, run=run, day=day)
        after_unlocking.pop_all()
        if origin is not None:
            history.copy_pages(origin, history.last_page_of(run), folder.path)
        return manifest


def write_first(
    folder: CheckpointDirectory,
    ranges: Iterator[TableMemory],
    count: int,
    step: int,
    run: dict[str, Any] | None,
    day: str | None = None,
) -> Manifest:
    """Write and publish a folder's first checkpoint.

    Args:
        folder: Where to write it.
        ranges: The rows of each range in turn. All have the same tables and seed.
        count: How many ranges there are.
        step: For the manifest, as are `run` and `day`.
    """
    with folder.begin_checkpoint() as pending:
        saved_ranges = []
        for number, memory in enumerate(ranges):
            parts = row_io.write(memory, Share(number, count), pending.path, None)
            digests = {name: memory.digest(name) for name in memory.specs}
            saved_ranges.append(Saved(parts=parts, digests=digests, ageing={}, step=step))
            # Taken here, as the memory may be emptied when the loop asks for more.
            specs = dict(memory.specs)
            seed = memory.seed
        manifest = checkpointing.manifest_of(pending, Saved.total(saved_ranges), specs, seed, run)
        manifest = manifest.model_copy(update={"day": day})
        folder.publish(pending, manifest, Retention())
    return manifest
