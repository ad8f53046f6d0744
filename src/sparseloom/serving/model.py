"""One checkpoint's model, ready for any number of threads. It never changes, so an answer can't mix two."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Floats
from sparseloom.data.examples import Examples, rebatch
from sparseloom.data.predictions import prediction_names
from sparseloom.errors import choices
from sparseloom.remote.snapshots import RemoteSnapshot
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.predictor import Predictor
from sparseloom.serving import requests
from sparseloom.serving.encoding import Encoder, ids_of
from sparseloom.serving.limits import BadRequest, Limits
from sparseloom.serving.request_scanner import SMALLEST, Reader
from sparseloom.serving.values import as_text
from sparseloom.store.read_only import ReadOnlyBackend
from sparseloom.store.reading import read_rows, table_names
from sparseloom.store.spec import WIDE
from sparseloom.training.state import RunState

_IDS_AT_ONCE = 1 << 18


def output_names(record: RunState) -> list[str]:
    return prediction_names([label.name for label in record.encoding.labels])


class LoadedModel:
    def __init__(self, record: RunState, model: ModelRuntime, rows: ReadOnlyBackend | RemoteSnapshot) -> None:
        self.record, self.rows, self.manifest = record, rows, rows.manifest
        self._tables = table_names(rows)
        self._encoder = Encoder(record.encoding)
        self._reader = Reader(self._encoder.columns, self._encoder.optional_columns)
        self._outputs = output_names(record)
        self._predictor = Predictor(model, rows)
        self._predictor.load_weights()
        self._warm_up()

    def _warm_up(self) -> None:
        """Kernels and PyTorch are slow the first time. This also shows that the model answers at all."""
        blank = dict.fromkeys(self._encoder.columns)
        for count in (1, self.record.job.slice_size + 1):
            body = json.dumps({"context": blank, "instances": [{}] * count}).encode().ljust(SMALLEST * (count > 1))
            self._score(self._encoder.encode(self._reader.read(body, Limits(instances=count, ids=2**31))))
        for table in {spec.dim: name for name, spec in self.rows.specs.items() if name in self._tables}.values():
            self.embeddings(json.dumps({"table": table, "ids": [0]}).encode(), Limits())

    def predict(self, body: bytes, limits: Limits) -> dict[str, Any]:
        instances = self._reader.read(body, limits)
        if not len(instances):
            return {"predictions": [], "checkpoint": self.manifest.id}
        values = self._score(self._encoder.encode(instances))
        if not np.isfinite(values).all():
            row = np.isfinite(values).all(axis=1).argmin()
            raise BadRequest(f"instances[{row}]", "has no finite prediction. Check it for very large numbers")
        if len(self._outputs) == 1:
            return {"predictions": values[:, 0].tolist(), "checkpoint": self.manifest.id}
        named = [dict(zip(self._outputs, row, strict=True)) for row in values.tolist()]
        return {"predictions": named, "checkpoint": self.manifest.id}

    def _score(self, examples: Examples) -> Floats:
        """Return the predictions. Parts of whole slices give the same bits, and need only their own rows in memory."""
        if len(examples.ids) <= _IDS_AT_ONCE:
            return self._predictor.outputs(examples).predictions
        parts = rebatch([examples], len(examples), self.record.job.slice_size, most_ids=_IDS_AT_ONCE)
        return np.concatenate([self._predictor.outputs(part).predictions for part in parts])

    def embeddings(self, body: bytes, limits: Limits) -> dict[str, Any]:
        content = requests.parse(body, ("table", "ids"), limits)
        table = content.get("table")
        if not isinstance(table, str) or table not in self._tables:
            known = choices(table[:60] if isinstance(table, str) else "", self._tables)
            raise BadRequest("table", f"must name one of the model's tables. {known.removesuffix('.')}")
        texts = [as_text(id, f"ids[{n}]") for n, id in enumerate(requests.listed(content, "ids", "ids", limits))]
        if (size := len(texts) * self.rows.specs[table].dim) > limits.ids:
            raise BadRequest("ids", f"have rows of {size:,} values, and the limit is {limits.ids:,}. Split them", 413)
        columns = {column.table or name: name for name, column in self.record.job.columns.items()}
        rules = self.record.encoding.rules_of(columns.get(table.removesuffix(WIDE), table))
        bags = ids_of(pa.array(texts, pa.string()), "ids", rules)
        given = bags.lengths > 0
        rows, found = np.zeros((len(given), self.rows.specs[table].dim), np.float32), np.zeros(len(given), bool)
        rows[given], found[given] = read_rows(self.rows, table, bags.ids), self.rows.has(table, bags.ids)
        return {"embeddings": rows.tolist(), "found": found.tolist(), "checkpoint": self.manifest.id}

    def describe(self) -> dict[str, Any]:
        manifest, schema = self.manifest, self.record.encoding
        roles = {feature.name: feature.role for feature in schema.features}
        return {
            "checkpoint": manifest.id,
            "step": manifest.step,
            "day": manifest.day,
            "fingerprint": manifest.fingerprint,
            "model": self.record.job.model,
            "labels": {label.name: label.task for label in schema.labels},
            "columns": {name: roles.get(name, "key") for name in self._encoder.columns},
            "tables": {
                name: {"rows": manifest.tables[name].rows, "dim": self.rows.specs[name].dim} for name in self._tables
            },
        }
