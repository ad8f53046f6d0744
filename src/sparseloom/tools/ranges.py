"""Reading a checkpoint, and writing a new one, a hash range at a time."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

from sparseloom.checkpoint.damage import reading
from sparseloom.checkpoint.directory import CheckpointDirectory, Retention
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import CheckpointError, InputError, choices
from sparseloom.fs.files import Location, Uri
from sparseloom.store import checkpointing, row_io
from sparseloom.store.backend import Saved
from sparseloom.store.share import Share
from sparseloom.store.spec import RESERVED, WAITING, WIDE, TableSpec
from sparseloom.store.table_memory import TableMemory

RANGE_BYTES = 128 << 20


def ranges_for(size: int) -> int:
    """A power of two, as the number of files saved by one process is, so that each file is read once."""
    return 1 << (size // RANGE_BYTES).bit_length()


@dataclass(frozen=True)
class Checkpoint:
    folder: CheckpointDirectory
    manifest: Manifest
    path: Location
    specs: Mapping[str, TableSpec]

    @classmethod
    def open(cls, uri: Uri) -> Self:
        """The best one in a folder, or the one that DIR@SELECTOR names."""
        folder = CheckpointDirectory(uri)
        return folder.read(
            "best", lambda manifest, path: cls(folder, manifest, path, checkpointing.specs_of(manifest, path))
        )

    @property
    def tables(self) -> list[str]:
        return [name for name in self.specs if not name.startswith(RESERVED)]

    def require(self, table: str) -> TableSpec:
        if table not in self.tables:
            raise InputError(f'{self.folder.path} has no table "{table}". {choices(table, self.tables)}')
        return self.specs[table]

    def with_twins(self, tables: Collection[str]) -> list[str]:
        """In a model with a wide part, an id has a row in two tables."""
        return [name for name in self.tables if name in tables or name.removesuffix(WIDE) in tables]

    def only(self, names: Collection[str]) -> Self:
        """With these tables, and the ids that wait for them."""
        return replace(self, specs={n: spec for n, spec in self.specs.items() if n.removeprefix(WAITING) in names})

    @property
    def size(self) -> int:
        """Bytes in memory."""
        return sum(self.manifest.tables[name].rows * spec.stride for name, spec in self.specs.items())

    def read_ranges(self, count: int) -> Iterator[TableMemory]:
        """Each of `count` ranges in turn. An arena is emptied when the next is asked for."""
        sizes: Counter[str] = Counter()
        for number in range(count):
            arena = self._read(Share(number, count))
            sizes.update({name: arena.size(name) for name in self.specs})
            if number == count - 1:
                checkpointing.check_sizes(self.manifest, self.path, sizes)
            yield arena
            arena.clear()

    def _read(self, share: Share) -> TableMemory:
        try:
            with self.folder.suggesting_earlier(self.manifest.id):
                return row_io.read(self.manifest, self.path, self.specs, share)
        except CheckpointError:
            if self.manifest.id in self.folder.head().checkpoints:
                raise
            raise CheckpointError(
                f"A running job has retired {self.path} meanwhile. Try again, or give the job a larger --keep."
            ) from None


def write_new(
    out: Uri, arenas: Iterator[TableMemory], count: int, step: int, run: dict[str, Any] | None, day: str | None = None
) -> Manifest:
    """Make a folder with one checkpoint, from the arenas of `count` ranges. If that fails, nothing is left of it."""
    folder = CheckpointDirectory(out)
    with reading(folder.path):
        existed = folder.path.exists()
    with ExitStack() as after_unlocking, folder.locked():
        if folder.head().latest:
            raise CheckpointError(f"{folder.path} already holds checkpoints. Give a new folder as --out.")
        after_unlocking.callback(folder.remove_if_unused, keep_folder=existed)
        manifest = write_first(folder, arenas, count, step, run, day)
        after_unlocking.pop_all()
        return manifest


def write_first(
    folder: CheckpointDirectory,
    arenas: Iterator[TableMemory],
    count: int,
    step: int,
    run: dict[str, Any] | None,
    day: str | None = None,
) -> Manifest:
    with folder.begin_checkpoint() as draft:
        shares = []
        for number, arena in enumerate(arenas):
            parts = row_io.write(arena, Share(number, count), draft.path, None)
            shares.append(Saved(parts, {name: arena.digest(name) for name in arena.specs}, {}, step))
            specs, seed = dict(arena.specs), arena.seed
        manifest = checkpointing.manifest_of(draft, Saved.total(shares), specs, seed, run).model_copy(
            update={"day": day}
        )
        folder.publish(draft, manifest, Retention())
    return manifest
