"""One checkpoint's rows for reading only: weights and counts, with no optimizer state and no waiting ids."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Ids
from sparseloom.checkpoint.manifest import Manifest, read_chain
from sparseloom.fs.files import Location
from sparseloom.kernels.table.hash_index import ABSENT
from sparseloom.store import checkpointing, row_io
from sparseloom.store.local import LocalReader
from sparseloom.store.optimizers import SGD
from sparseloom.store.share import Share
from sparseloom.store.spec import WAITING, TableSpec


def specs_of(manifest: Manifest, path: Location) -> dict[str, TableSpec]:
    """As if they had been trained by plain SGD, which keeps nothing beside a row's weights."""
    return {
        name: replace(spec, optimizer=SGD() if spec.rule.state_size else spec.optimizer, admit_after=1, max_rows=None)
        for name, spec in checkpointing.specs_of(manifest, path).items()
        if not name.startswith(WAITING)
    }


class ReadOnlyBackend(LocalReader):
    def __init__(
        self,
        manifest: Manifest,
        path: Location,
        share: Share | None = None,
        earlier: "ReadOnlyBackend | None" = None,
        specs: Mapping[str, TableSpec] | None = None,
    ) -> None:
        """Of all tables, or those in `specs`. If the checkpoint rests on an `earlier` snapshot of the same share, its
        rows are copied, and only the increments since then are read."""
        self.manifest: Manifest = manifest
        specs = specs_of(manifest, path) if specs is None else specs
        links = read_chain(manifest, path)
        share = share or Share()
        super().__init__(row_io.room_for(manifest, specs, share), share, manifest.step)
        if earlier and earlier.manifest in (manifests := [link for link, _ in links]):
            links = links[manifests.index(earlier.manifest) + 1 :]
            for name in specs.keys() & earlier.specs:
                for rows in earlier.memory.chunks(name, np.arange(earlier.memory.size(name), dtype=np.uint32)):
                    self.memory.write(name, rows)
        for link, folder in links:
            row_io.apply(self.memory, link, folder, self.share, with_state=False)
        if self.share.of == 1:
            checkpointing.check_sizes(manifest, path, self.sizes)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: self.memory.size(name) for name in self.memory.specs}

    def has(self, name: str, ids: Ids) -> NDArray[np.bool_]:
        """Which of the ids have rows."""
        return np.asarray(self.memory.find(name, ids) != ABSENT)
