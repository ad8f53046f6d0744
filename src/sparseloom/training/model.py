"""A trained model, loaded from its run's folder."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.arrays import Floats
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.about import Group
from sparseloom.config.command import merge_options
from sparseloom.config.job import Job, keywords_of
from sparseloom.config.values import split_commas
from sparseloom.data.examples import Examples
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.formats.options import Options
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices
from sparseloom.kernels import parallel as thread_pool
from sparseloom.models.catalog import ModelFn
from sparseloom.runtime import factory
from sparseloom.runtime.metrics import Scores
from sparseloom.runtime.predictor import Predictor
from sparseloom.store import checkpointing
from sparseloom.store.store import Store, backend_of
from sparseloom.training.state import RunState
from sparseloom.training.unseen_ids import UnseenColumns

_READING = keywords_of(Group.FILES)


class Model:
    """What `sl.train` and `sl.load` return. Data is given as to `sl.train`, and needs no options.

    It may be used from any number of threads at once.

    For a file that is saved otherwise than training's were, there are `format`, `columns`, `decimal` and `on_bad_rows`.
    """

    store: Store
    """Its tables and dense parameters."""
    step: int
    fingerprint: str
    labels: tuple[str, ...]

    def __init__(self, folder: CheckpointDirectory, own: ModelFn | None, threads: int | None) -> None:
        self.store = Store()
        manifest = checkpointing.restore(backend_of(self.store), folder, "best")
        record = RunState.of(manifest, folder.path)
        self._job, self._schema, self._threads = record.job, record.encoding, threads
        self.step, self.fingerprint, self.labels = manifest.step, manifest.fingerprint, record.job.label
        with factory.in_use(record.job):
            model = factory.of_checkpoint(record, manifest, own, folder.path)
        self._record = record
        self._predictor = Predictor(record.job, record.encoding, model, backend_of(self.store))

    def predict(self, data: Any, **reading: Any) -> Floats:
        """Probabilities for a binary label and values for regression, in the rows' order: [rows], or [rows, labels]."""
        parts = [predictions for predictions, _ in self._predictions(data, (), reading)]
        predictions = np.concatenate(parts) if parts else np.zeros((0, len(self.labels)), np.float32)
        return predictions[:, 0] if len(self.labels) == 1 else predictions

    def evaluate(self, data: Any, *, ignore: str | Sequence[str] = (), **reading: Any) -> Scores:
        """`examples` with `auc` and `logloss`, or with `rmse`. AUC is None unless both classes occur.

        The data needs the model's weight and group columns, except for those that `ignore` names.
        """
        purpose = partial(Schema.for_evaluation, ignore=split_commas(ignore))
        source, schema = self._open(data, reading, purpose, self._job.on_bad_rows)
        with thread_pool.limit(self._threads), factory.in_use(self._job):
            metrics = self._predictor.evaluate(examples for _, examples in self._encoded(source, schema, ()))
        if not metrics.examples:
            raise source.no_rows_error()
        return metrics.scores()

    def _open(
        self, data: Any, reading: dict[str, Any], purpose: Callable[[Schema, Source], Schema], on_bad_rows: str | None
    ) -> tuple[Source, Schema]:
        for key in reading.keys() - _READING:
            raise InputError(f'There is no option "{key}" for reading data. {choices(key, _READING)}')
        given, schema = Job.of(merge_options(None, reading)), self._schema
        schema = schema.model_copy(update={"decimal": given.decimal or schema.decimal})
        targets, skips = schema.columns[len(schema.feature_columns) :], (given.on_bad_rows or on_bad_rows) == "skip"
        options = Options(given.format, given.column_names or self._job.column_names, targets, schema.columns, skips)
        options = options._replace(
            encoding=given.encoding,
            legacy_encoding=self._job.encoding or self._job.legacy_encoding,
            escape=given.escape or self._job.escape,
            int96_unit=self._job.int96_unit or "us",
        )
        try:
            source = Source(data, options)
            return source, purpose(schema, source)
        except InputError:
            if given.format or not self._job.format or self._job.format in ("parquet", "arrow", "tfrecord"):
                raise
        source = Source(data, options._replace(format=self._job.format))  # As training had to be told.
        return source, purpose(schema, source)

    def _encoded(self, source: Source, schema: Schema, keep: Sequence[str]) -> Iterator[tuple[Chunk, Examples]]:
        unseen = UnseenColumns(self._record, self.store)
        for chunk in source.chunks(list(dict.fromkeys([*schema.columns, *keep]))):
            examples = schema.encode(chunk, source.locate)
            unseen.add(examples)
            yield chunk, examples
        source.report()
        if names := unseen.names():
            columns = ", ".join(f'"{name}"' for name in names)
            notices.warn(
                f"The model knows almost none of the ids in {columns} of {source.name}, so they read as zeros. Unless "
                "they are all new, check that they are written as they were for training."
            )

    def _predictions(
        self, data: Any, keep: Sequence[str], reading: dict[str, Any]
    ) -> Iterator[tuple[Floats, pa.Table | None]]:
        """The predictions, some thousands of rows at a time, with those rows' `keep` columns."""
        source, schema = self._open(data, reading, Schema.for_prediction, None)  # Rows are never left out unasked.
        source.require(keep, "which --keep names")
        waiting: list[pa.Table] = []

        def encoded() -> Iterator[Examples]:
            for chunk, examples in self._encoded(source, schema, keep):
                if keep:
                    waiting.append(pa.table(chunk.batch.select(keep)))
                yield examples

        with thread_pool.limit(self._threads), factory.in_use(self._job):
            for _, outputs in self._predictor.score(encoded()):
                predictions, kept = outputs.predictions, None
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
