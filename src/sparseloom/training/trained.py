"""A trained model, loaded from its run's folder."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom.checkpoint.folder import Folder
from sparseloom.data.examples import Examples
from sparseloom.data.feed import encode_all
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.kernels import threads as thread_pool
from sparseloom.kernels.jit import Floats
from sparseloom.models.catalog import BUILT_IN, Builder
from sparseloom.store import saving
from sparseloom.store.spec import DENSE
from sparseloom.store.store import Store
from sparseloom.training.learner import Learner
from sparseloom.training.metrics import Scores
from sparseloom.training.network import Network, one_torch_thread
from sparseloom.training.record import Record


class Model:
    """What `sl.train` and `sl.load` return. Data is given as to `sl.train`, and needs no options."""

    store: Store
    """Its tables and dense parameters."""
    step: int
    fingerprint: str
    labels: tuple[str, ...]

    def __init__(self, folder: Folder, own: Builder | None, threads: int | None) -> None:
        self.store = Store()
        manifest = saving.restore(self.store._backend, folder, "best")
        record = Record.of(manifest, folder.path)
        self._job, self._schema, self._threads = record.job, record.encoding, threads
        self.step, self.fingerprint, self.labels = manifest.step, manifest.fingerprint, record.job.label
        if (own is None) != (record.job.model in BUILT_IN):
            fix = "Leave model out" if own else "Give that function again, as model= or --model"
            raise InputError(f"{folder.path} was trained with the model {record.job.model}. {fix}.")
        with one_torch_thread():
            network = Network(record.job, record.encoding, own)
        saved = {name.removeprefix(DENSE) for name in manifest.tables if name.startswith(DENSE)}
        if different := saved ^ set(network.parameters()):
            raise InputError(
                f"The model and {folder.path} don't have the same parameters: {', '.join(sorted(different))}."
            )
        record.check_constants(network.constants(), folder.path)
        self._learner = Learner(record.job, record.encoding, network, self.store)

    def predict(self, data: Any) -> Floats:
        """Probabilities for a binary label and values for regression, in the rows' order: [rows], or [rows, labels]."""
        parts = [predictions for predictions, _ in self._predictions(data)]
        predictions = np.concatenate(parts) if parts else np.zeros((0, len(self.labels)), np.float32)
        return predictions[:, 0] if len(self.labels) == 1 else predictions

    def evaluate(self, data: Any) -> Scores:
        """`examples` with `auc` and `logloss`, or with `rmse`. AUC is None unless both classes occur."""
        source = self._open(data)
        with thread_pool.limit(self._threads), one_torch_thread():
            metrics = self._learner.evaluate(encode_all(source, self._schema.for_evaluation(source)))
        if not metrics.examples:
            raise source.empty()
        return metrics.scores()

    def _open(self, data: Any) -> Source:
        return Source(data, self._job.column_names, self._schema.columns[len(self._schema.features) :])

    def _predictions(self, data: Any, keep: Sequence[str] = ()) -> Iterator[tuple[Floats, pa.Table | None]]:
        """The predictions, some thousands of rows at a time, with those rows' `keep` columns."""
        source = self._open(data)
        schema = self._schema.for_prediction(source)
        source.require(keep, "which --keep names")
        waiting: list[pa.Table] = []

        def encoded() -> Iterator[Examples]:
            for chunk in source.chunks(list(dict.fromkeys([*schema.columns, *keep]))):
                if keep:
                    waiting.append(pa.table(chunk.batch.select(keep)))
                yield schema.encode(chunk, source.locate)

        with thread_pool.limit(self._threads), one_torch_thread():
            for scored in self._learner.score(encoded()):
                predictions, kept = np.concatenate([outputs.predictions for _, outputs in scored]), None
                if keep:
                    kept = _stack(waiting)
                    waiting[:], kept = [kept.slice(len(predictions))], kept.slice(0, len(predictions))
                yield predictions, kept

    def __repr__(self) -> str:
        return f"Model({self._job.model!r}, labels={list(self.labels)}, step={self.step})"


def _stack(tables: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables([table.cast(tables[0].schema) for table in tables])
    except pa.ArrowException as error:
        raise InputError(f"The --keep columns have different types in different files: {error}") from None
