"""One checkpoint's rows for reading only: weights and counts, with no optimizer state and no waiting ids."""

from collections.abc import Mapping
from dataclasses import replace

from sparseloom.checkpoint.manifest import Manifest, read_chain
from sparseloom.fs.files import Location
from sparseloom.store import checkpointing, row_io
from sparseloom.store.local import LocalReader
from sparseloom.store.optimizers import SGD
from sparseloom.store.share import Share
from sparseloom.store.spec import WAITING, TableSpec


def specs_of(manifest: Manifest, path: Location) -> dict[str, TableSpec]:
    """Return a checkpoint's settings as if plain SGD had trained it, which keeps nothing beside a row's weights."""
    specs = {}
    for name, spec in checkpointing.specs_of(manifest, path).items():
        if not name.startswith(WAITING):
            optimizer = SGD() if spec.rule.state_size else spec.optimizer
            specs[name] = replace(spec, optimizer=optimizer, admit_after=1, max_rows=None)
    return specs


class ReadOnlyBackend(LocalReader):
    """A `RowReader` of one checkpoint, which it reads into this process.

    Args:
        manifest: The checkpoint's manifest.
        path: Its folder.
        share: The ids to read. By default, all.
        specs: The tables to read, from `specs_of`. By default, all.
    """

    def __init__(
        self,
        manifest: Manifest,
        path: Location,
        share: Share | None = None,
        specs: Mapping[str, TableSpec] | None = None,
    ) -> None:
        share = share or Share()
        if specs is None:
            specs = specs_of(manifest, path)
        chain = read_chain(manifest, path)
        super().__init__(row_io.room_for(manifest, specs, share), share, manifest.step)
        self.manifest: Manifest = manifest

        for link, folder in chain:
            row_io.apply(self.table_memory, link, folder, share, with_state=False)
        if share.of == 1:
            checkpointing.check_sizes(manifest, path, self.sizes)

    @property
    def sizes(self) -> dict[str, int]:
        """How many rows each table has here."""
        return {name: self.table_memory.size(name) for name in self.specs}
