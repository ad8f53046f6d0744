"""The export of a two-tower model: its items' vectors, for a vector database."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from sparseloom.checkpoint.manifest import Manifest
from sparseloom.export import parquet
from sparseloom.export.model_json import identify
from sparseloom.fs.files import Location
from sparseloom.inference.recommending import recommender_of
from sparseloom.inference.saved_runtime import saved_runtime
from sparseloom.models.catalog import ModelFn
from sparseloom.retrieval.tables import names_beside
from sparseloom.store.read_only import ReadOnlyBackend
from sparseloom.training.state import RunState

_FILE = "items.parquet"
_ITEMS_PER_ROW_GROUP = 1 << 16


class ItemsExport:
    """A file of each item as it was written, its `embedding`, in int8 its `scale`, and its number of `events`."""

    def __init__(
        self, state: RunState, manifest: Manifest, path: Location, run_path: Location, model_fn: ModelFn | None
    ) -> None:
        self._identity = identify(state, manifest)
        runtime = saved_runtime(state, manifest, model_fn, run_path)
        self._recommender = recommender_of(state, runtime, ReadOnlyBackend(manifest, path))
        self._item = self._recommender.encoder.retrieval.item

    def write(self, target: Location, dtype: str) -> dict[str, Any]:
        """Write the file, and return what model.json is to hold."""
        parquet.write_row_groups(target / _FILE, self._row_groups(dtype))
        num_items, dim = self._recommender.item_vectors.shape
        items = {"file": _FILE, "column": self._item, "rows": num_items, "dim": dim, "dtype": dtype}
        return self._identity | {"items": items, "score": "dot product"}

    def _row_groups(self, dtype: str) -> Iterator[pa.Table]:
        catalogue = self._recommender.catalogue
        for start in range(0, max(catalogue.size, 1), _ITEMS_PER_ROW_GROUP):
            part = slice(start, start + _ITEMS_PER_ROW_GROUP)
            columns = parquet.embedding_columns(self._item, self._recommender.item_vectors[part], dtype)
            columns["events"] = pa.array(catalogue.counts[part])
            names = names_beside([self._item], list(columns))
            yield pa.table([catalogue.items[part], *columns.values()], [self._item, *names])
