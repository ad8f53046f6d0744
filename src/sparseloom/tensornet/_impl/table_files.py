"""One table at a time, to and from TensorNet's own files. Every rank calls these, and rank 0 holds the whole table."""

import math
from collections.abc import Iterable

import numpy as np

from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import CheckpointError, InputError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Uri
from sparseloom.store import guards
from sparseloom.store.store import backend_of
from sparseloom.tensornet._impl import dense_weights, model_store, ranks
from sparseloom.tensornet._impl.dense_weights import Weight
from sparseloom.tensornet._impl.optimizer_settings import Settings
from sparseloom.tensornet._impl.running_stats import Norm
from sparseloom.tensornet._impl.tables import Table
from sparseloom.tools.tensornet import dense, exporting, importing, layout, norms
from sparseloom.tools.tensornet.sparse import SavedTable


class Trained:
    """An optimizer's settings, and the weights that it has been given."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._weights = settings, dict[Weight, None]()

    def add(self, more: Iterable[Weight]) -> None:
        self._weights |= dict.fromkeys(more)

    def attached(self) -> tuple[model_store.ModelStore, list[Weight]]:
        """In the order of TensorNet's table."""
        own = sorted(self._weights, key=lambda weight: weight.name + ":0")
        place = model_store.gather(own)
        dense_weights.attach(place, own, [weight.variable.numpy().astype(np.float32) for weight in own], self.settings)
        dense_weights.refresh(place, own)
        return place, own


def check_mode(mode: str) -> None:
    if mode not in ("txt", "bin"):
        raise InputError(f'mode must be "txt" or "bin", not {mode!r}.')


def save_sparse_table(table_handle: Table, filepath: Uri, mode: str = "txt") -> None:
    """Always as text, since TensorNet can't load the binary files that it saves."""
    check_mode(mode)
    with ranks.current().pause() as first:
        table_handle.opened()
        if first:
            table_handle.evict()
            backend, name = backend_of(table_handle.settled().store), table_handle.name
            with writing(str(folder := layout.table_folder(files.locate(filepath), name))):
                files.remove_tree(folder)
                exporting.write_table(folder, backend.specs[name], [backend.export(name)], ranks.current().ranks)


def load_sparse_table(table_handle: Table, filepath: Uri, mode: str = "txt") -> None:
    """The files show their own mode."""
    check_mode(mode)
    table_handle.opened()
    folder, kind = layout.table_folder(files.locate(filepath), table_handle.name), table_handle.settings.kind
    saved = SavedTable(folder, kind)
    if (saved.kind, saved.dim) != (kind, table_handle.dim):
        raise CheckpointError(f"{folder} has {saved.kind} rows of dim {saved.dim}, not {kind} of {table_handle.dim}.")
    with ranks.current().pause() as first:
        if first:
            backend = backend_of(table_handle.settled().store)
            parts = importing.checked_rows(saved, None, (), proven=False)
            rows = Rows.concatenate([backend.specs[table_handle.name].no_rows(), *parts])
            guards.uninterrupted(backend.replace)(table_handle.name, importing.require_distinct(rows, folder))


def save_dense_table(table_handle: Trained, filepath: Uri) -> None:
    with ranks.current().pause() as first:
        place, own = _attached(table_handle)
        if first:
            rows = [backend_of(place.store).export(str(weight.parameter)) for weight in own]
            with writing(str(folder := files.locate(filepath) / layout.DENSE_TABLE / "0")):
                dense.DenseTable.join(table_handle.settings.kind, rows).write(folder, ranks.current().ranks)


def load_dense_table(table_handle: Trained, filepath: Uri) -> None:
    root, settings = files.locate(filepath), table_handle.settings
    table, _ = dense.DenseTable.read(folder := dense.latest_table_folder(root) or root / layout.DENSE_TABLE / "0")
    place, own = _attached(table_handle)
    shapes = {str(weight.parameter): weight.shape for weight in own}
    if (table.kind, len(table.values)) != (settings.kind, size := sum(map(math.prod, shapes.values()))):
        raise CheckpointError(f"{folder} has {len(table.values):,} {table.kind} values, not {size:,} {settings.kind}.")
    with ranks.current().pause() as first:
        for name, (_, rows) in table.split(shapes, settings._for_dense()).items() if first else ():
            backend_of(place.store).replace(name, rows)
    dense_weights.refresh(place, own)


def _attached(trained: Trained) -> tuple[model_store.ModelStore, list[Weight]]:
    place, own = trained.attached()
    if not own or trained.settings.kind == "ftrl":
        raise InputError(
            "A dense table needs Adam or AdaGrad, in the optimizer of a compiled model with dense weights."
        )
    return place, own


def save_bn_table(table_handle: Norm, filepath: Uri) -> None:
    table_handle.sync()
    with ranks.current().pause() as first:
        if first:
            with writing(str(path := files.locate(filepath) / layout.NORMS / str(table_handle.number))):
                norms.write(path, table_handle.opened().read(), table_handle.pctrdnn)


def load_bn_table(table_handle: Norm, filepath: Uri) -> None:
    table_handle.sync()
    moments, pctrdnn = norms.read(path := files.locate(filepath) / layout.NORMS / str(table_handle.number))
    if (pctrdnn, len(moments.mean)) != (table_handle.pctrdnn, table_handle.width):
        raise CheckpointError(f"{path} is for another kind of normalization layer, or another number of features.")
    with ranks.current().pause() as first:
        if first:
            table_handle.opened().assign(moments)
    table_handle.refresh()
