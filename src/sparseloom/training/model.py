"""A trained model, loaded from its run's folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.arrays import Floats
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.config.about import Group
from sparseloom.config.command import merge_options
from sparseloom.config.job import Job, keywords_of
from sparseloom.config.resolved import ModelConfig
from sparseloom.config.values import split_commas
from sparseloom.data.examples import Examples
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.formats.options import Options
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices
from sparseloom.fs.files import Location
from sparseloom.kernels import parallel
from sparseloom.models.catalog import BUILT_IN, ModelFn
from sparseloom.runtime import factory
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.metrics import Scores
from sparseloom.runtime.predictor import Predictor
from sparseloom.store import checkpointing
from sparseloom.store.spec import DENSE
from sparseloom.store.store import Store, backend_of
from sparseloom.training.state import RunState
from sparseloom.training.unseen_ids import UnseenColumns

_READING_OPTIONS = keywords_of(Group.FILES)
_SELF_DESCRIBING_FORMATS = ("parquet", "arrow", "tfrecord")


class Model:
    """A trained model, as `sl.train` and `sl.load` return it. It may be used from any number of threads at once.

    Data is given as to `sl.train`, and needs no options. For a file that is saved otherwise than training's were, both
    methods take `format`, `encoding`, `escape`, `columns`, `decimal` and `on_bad_rows`.

        model = sl.load("runs/clicks")
        model.evaluate("test.parquet")["auc"]
        model.predict("candidates.csv")
    """

    store: Store
    """Its tables and dense parameters."""
    step: int
    """How many steps it was trained for."""
    fingerprint: str
    """A digest of every weight, optimizer state and count."""
    labels: tuple[str, ...]
    """The labels' names, in the order of the predictions' columns."""

    def __init__(self, folder: CheckpointDirectory, model_fn: ModelFn | None, threads: int | None) -> None:
        self.store = Store()
        manifest = checkpointing.restore(backend_of(self.store), folder, "best")
        state = RunState.of(manifest, folder.path)
        self.step = manifest.step
        self.fingerprint = manifest.fingerprint
        self.labels = state.job.label
        self._scorer = SourceScorer(state, manifest, self.store, model_fn, folder.path, threads)

    def predict(self, data: Any, **reading: Any) -> Floats:
        """Return probabilities for a binary label, and values for regression, in the order of the data's rows.

        Args:
            data: Paths, or a pandas, Polars or Arrow table. It needs the features' columns, and no label.
            **reading: How the file is saved, if not as training's were.

        Returns:
            A float32 array of [rows], or for several labels, [rows, labels].
        """
        parts = [predictions for predictions, _ in self._scorer.predict(data, (), reading)]
        predictions = np.concatenate(parts) if parts else np.zeros((0, len(self.labels)), np.float32)
        return predictions[:, 0] if len(self.labels) == 1 else predictions

    def evaluate(self, data: Any, *, ignore: str | Sequence[str] = (), **reading: Any) -> Scores:
        """Score the model on labelled data.

        Args:
            data: Paths, or a pandas, Polars or Arrow table. It needs the model's weight and group columns too.
            ignore: The weight or group columns to do without.
            **reading: How the file is saved, if not as training's were.

        Returns:
            `examples` with `auc` and `logloss`, or with `rmse`. AUC is None unless both classes occur.
        """
        return self._scorer.evaluate(data, split_commas(ignore), reading)

    def __repr__(self) -> str:
        return f"Model({self._scorer.job.model!r}, labels={list(self.labels)}, step={self.step})"


class SourceScorer:
    """What a `Model` scores with: it reads data by the rules that the run was trained with, and feeds a `Predictor`."""

    def __init__(
        self,
        state: RunState,
        manifest: Manifest,
        store: Store,
        model_fn: ModelFn | None,
        folder: Location,
        threads: int | None,
    ) -> None:
        self.job = state.job
        self.schema = state.encoding
        self.state = state
        self._store = store
        self._threads = threads
        with factory.in_use(self.job.model, self.job.device):
            runtime = saved_runtime(state, manifest, model_fn, folder)
        self.predictor = Predictor(runtime, backend_of(store))

    def predict(
        self, data: Any, keep: Sequence[str], reading: dict[str, Any]
    ) -> Iterator[tuple[Floats, pa.Table | None]]:
        """Yield the predictions, some thousands of examples at a time, with those examples' `keep` columns."""
        # Whatever training did with bad rows, none is left out of the predictions unasked.
        source, schema = self._open(data, reading, Schema.for_prediction, on_bad_rows=None)
        source.require(keep, "which --keep names")
        kept = _KeptColumns(keep)

        def encoded() -> Iterator[Examples]:
            for chunk, examples in self._encoded(source, schema, keep):
                kept.add(chunk)
                yield examples

        with self._scoring():
            for batch, outputs in self.predictor.score(encoded()):
                yield outputs.predictions, kept.take(len(batch))

    def evaluate(self, data: Any, ignore: Sequence[str], reading: dict[str, Any]) -> Scores:
        """Return the scores on labelled data, doing without the weight or group columns in `ignore`."""
        source, schema = self._open(data, reading, partial(Schema.for_evaluation, ignore=ignore), self.job.on_bad_rows)
        with self._scoring():
            metrics = self.predictor.evaluate(examples for _, examples in self._encoded(source, schema, ()))
        if not metrics.examples:
            raise source.no_rows_error()
        return metrics.scores()

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        with parallel.limit(self._threads), factory.in_use(self.job.model, self.job.device):
            yield

    def _open(
        self, data: Any, reading: dict[str, Any], narrow: Callable[[Schema, Source], Schema], on_bad_rows: str | None
    ) -> tuple[Source, Schema]:
        """Open the data, and return it with the schema that `narrow` makes for it."""
        for key in reading:
            if key not in _READING_OPTIONS:
                raise InputError(f'There is no option "{key}" for reading data. {choices(key, _READING_OPTIONS)}')
        given = Job.of(merge_options(None, reading))
        schema = self.schema.model_copy(update={"decimal": given.decimal or self.schema.decimal})
        options = self._reading_options(given, skips_bad_rows=(given.on_bad_rows or on_bad_rows) == "skip")

        try:
            source = Source(data, options)
            return source, narrow(schema, source)
        except InputError:
            if given.format or not self.job.format or self.job.format in _SELF_DESCRIBING_FORMATS:
                raise
        # Training had to be told its text format, so this file may need telling too.
        source = Source(data, options._replace(format=self.job.format))
        return source, narrow(schema, source)

    def _reading_options(self, given: Job, skips_bad_rows: bool) -> Options:
        job = self.job
        return Options(
            format=given.format,
            names=given.column_names or job.column_names,
            targets=self.schema.columns[len(self.schema.feature_columns) :],
            known=self.schema.columns,
            skip_bad_rows=skips_bad_rows,
            encoding=given.encoding,
            legacy_encoding=job.encoding or job.legacy_encoding,
            escape=given.escape or job.escape,
            int96_unit=job.int96_unit or "us",
        )

    def _encoded(self, source: Source, schema: Schema, keep: Sequence[str]) -> Iterator[tuple[Chunk, Examples]]:
        """Yield each chunk with its examples. At the end, say what was skipped, and warn of ids that look foreign."""
        unseen = UnseenColumns(self.state, self._store)
        for chunk in source.chunks(list(dict.fromkeys([*schema.columns, *keep]))):
            examples = schema.encode(chunk, source.locate)
            unseen.add(examples)
            yield chunk, examples
        source.report()

        names = unseen.names()
        if names:
            columns = ", ".join(f'"{name}"' for name in names)
            notices.warn(
                f"The model knows almost none of the ids in {columns} of {source.name}, so they read as zeros. Unless "
                "they are all new, check that they are written as they were for training."
            )


def scorer_of(model: Model) -> SourceScorer:
    """Return a model's job, schema, predictor and streaming predictions, which are not part of the public interface."""
    return model._scorer


def saved_runtime(state: RunState, manifest: Manifest, model_fn: ModelFn | None, folder: Location) -> ModelRuntime:
    """Build a checkpoint's model, without its weights. A wrong one is thus refused before any row is read."""
    is_built_in = state.job.model in BUILT_IN
    if is_built_in != (model_fn is None):
        fix = "Leave model= or --model out" if is_built_in else "Give that function again, as model= or --model"
        raise InputError(f"{folder} was trained with the model {state.job.model}. {fix}.")

    runtime = factory.on_cpu(ModelConfig.of(state.job, state.encoding), model_fn)
    different = _different_parameters(runtime, manifest)
    if different:
        raise InputError(f"The model and {folder} don't have the same parameters: {', '.join(sorted(different))}.")
    state.check_constants(runtime.constants(), folder)
    return runtime


def _different_parameters(runtime: ModelRuntime, manifest: Manifest) -> set[str]:
    """Return the dense parameters that only one of the two has, or else those whose shapes differ."""
    saved = {name.removeprefix(DENSE): table for name, table in manifest.tables.items() if name.startswith(DENSE)}
    weights = runtime.weights()
    one_sided = saved.keys() ^ {*weights, *runtime.statistics()}
    if one_sided:
        return one_sided
    return {name for name, value in weights.items() if saved[name].settings.get("shape") != list(value.shape)}


class _KeptColumns:
    """A queue of the --keep columns, as the data is read in chunks of one size and scored in batches of another."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._tables: list[pa.Table] = []

    def add(self, chunk: Chunk) -> None:
        if self._names:
            self._tables.append(pa.table(chunk.batch.select(self._names)))

    def take(self, count: int) -> pa.Table | None:
        if not self._names:
            return None
        try:
            waiting = pa.concat_tables([table.cast(self._tables[0].schema) for table in self._tables])
        except pa.ArrowException as error:
            raise InputError(f"The --keep columns have different types in different files: {error}") from None
        self._tables = [waiting.slice(count)]
        return waiting.slice(0, count)
