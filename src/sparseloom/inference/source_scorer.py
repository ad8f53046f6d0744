"""`eval` and `predict`: reading a user's data by a run's rules, and scoring it here or on workers and shards."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import pyarrow as pa

from sparseloom.checkpoint import attachments
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.about import Group
from sparseloom.config.command import merge_options
from sparseloom.config.job import Job, keywords_of
from sparseloom.data import indexing, pipes, spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.chunks import Chunk, in_multiples
from sparseloom.data.formats.options import Options
from sparseloom.data.pipes import Pipe
from sparseloom.data.predictions import Predictions, as_tables
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices
from sparseloom.fs.files import Location
from sparseloom.inference import predicting, unseen_ids
from sparseloom.inference.held_checkpoint import HeldCheckpoint
from sparseloom.inference.predicting import Extras, Predicting
from sparseloom.inference.saved_runtime import saved_runtime
from sparseloom.inference.scoring_cluster import Cluster, OpenCluster, Rows, private_folder, scratch_folder
from sparseloom.inference.unseen_ids import UnseenColumns
from sparseloom.kernels import parallel
from sparseloom.models.catalog import BUILT_IN, ModelFn
from sparseloom.retrieval import DEFAULT_TOP
from sparseloom.runtime import factory
from sparseloom.runtime.metrics import Scores
from sparseloom.runtime.predictor import Predictor
from sparseloom.store import checkpointing
from sparseloom.store.backend import Backend
from sparseloom.store.settings import check_int
from sparseloom.store.spec import RESERVED
from sparseloom.store.store import Store, backend_of
from sparseloom.training.inputs import histories
from sparseloom.training.scoring import AddedColumns, Scorer, fields_of
from sparseloom.training.state import RunState

if TYPE_CHECKING:
    from sparseloom.inference.event_ranker import EventRanker
    from sparseloom.retrieval.recommender import Recommender

Argument = TypeVar("Argument")
Result = TypeVar("Result")

LAYOUT_OPTIONS = ("workers", "shards", "engine", "timeout", "max_restarts")
_CHUNKS_AHEAD = 2
_READING_OPTIONS = keywords_of(Group.FILES)
_SELF_DESCRIBING_FORMATS = ("parquet", "arrow", "tfrecord")

Narrow: TypeAlias = Callable[[Schema, Source], Schema]
"""Gives the schema by which one source is read."""


class Opened(NamedTuple):
    """Labelled data or events that can be read in any order, with the model, here or on a cluster."""

    scorer: Scorer
    examples: AllExamples
    cluster: Cluster | None

    def run(self, task: Callable[[Argument], Result], argument: Argument) -> Result:
        """Return what a `spread.task` does, which may score."""
        if self.cluster is None:
            return task(argument)
        [result] = self.cluster.with_rows(lambda: [spread.run(task, argument)])
        return result


class SourceScorer:
    """What a `Model` scores with. It holds no row until one is needed in this process.

    Args:
        held: The run's checkpoint.
        model_fn: Its model, if that is the user's own.
        threads: How many each process scores on.
        open_cluster: Starts workers and shards.
        layout: The `LAYOUT_OPTIONS` of the calls that give none.
    """

    def __init__(
        self,
        held: HeldCheckpoint,
        model_fn: ModelFn | None,
        threads: int | None,
        open_cluster: OpenCluster,
        layout: Mapping[str, Any],
    ) -> None:
        self.state = RunState.of(held.manifest, held.folder.path)
        self.job = self.state.job
        self.schema = self.state.encoding
        self.manifest = held.manifest
        self.folder = held.folder
        self._held = held
        self._model_fn = model_fn
        self._threads = threads
        self._open_cluster = open_cluster
        self._layout = layout
        with factory.in_use(self.job.model, self.job.device):
            self._runtime = saved_runtime(self.state, held.manifest, model_fn, held.folder.path)
        self._loaded: Scorer | None = None
        self._recommender: Recommender | None = None
        self.rows_may_change = False
        """Whether the user has the store. The items' vectors can then not be kept from one call to the next."""
        self._loading_locks: dict[int, threading.RLock] = {}  # By process, as a fork may copy a lock that is held.

    def load(self) -> Scorer:
        """Return the scorer over the rows in this process, which are read the first time."""
        with self._loading(), spread.on(None):
            if self._loaded is None:
                store = Store()
                with parallel.limit(self._threads), ExitStack() as stack:
                    if not self._held.restore_from_folder(backend_of(store)):
                        self._held.restore(backend_of(store), stack.enter_context(private_folder()) / "model")
                for shared in attachments.shared_files_of(self._held.manifest):
                    shared.open()
                self._loaded = Scorer(self.job, self.schema, self._runtime, store)
                self._held.release()
            return self._loaded

    def outlive_folder(self) -> None:
        """Make sure that the rows aren't lost if the run's folder is now removed."""
        if not self._held.is_held:
            self.load()

    def _loading(self) -> AbstractContextManager[object]:
        return self._loading_locks.setdefault(os.getpid(), threading.RLock())

    @property
    def predictor(self) -> Predictor:
        return self.load().predictor

    def predict(
        self, data: Any, keep: Sequence[str], options: dict[str, Any], added: Sequence[AddedColumns] = ()
    ) -> Generator[Predictions, None, None]:
        """Yield the predictions, some thousands of examples at a time, with their `keep` and `added` columns."""
        if self.schema.retrieval:
            raise InputError(
                "This is a two-tower model, which has no label to predict. For each user's best items, use recommend."
            )
        # Whatever training did with bad rows, none is left out of the predictions unasked.
        given = self._given(options, on_bad_rows=None)
        predict = self._predict_on_cluster if given.distributed else self._predict_here
        if pipes.is_one_pipe(data) and not given.distributed and not self.schema.histories:
            predict = self._predict_stream
        yield from predicting.with_kept_types_alike(predict(data, Extras(list(keep), added), given))

    def predict_table(
        self, data: Any, keep: Sequence[str], options: dict[str, Any], added: Sequence[AddedColumns]
    ) -> pa.Table:
        """Return all that the command `predict` would write."""
        with closing(self.predict(data, keep, options, added)) as parts:
            return pa.concat_tables(list(as_tables(parts, self.job.label, keep, fields_of(added))))

    def evaluate(self, data: Any, ignore: Sequence[str], options: dict[str, Any]) -> Scores:
        """Return the scores on labelled data, doing without the weight or group columns in `ignore`."""
        given = self._given(options, self.job.on_bad_rows)
        if not given.distributed:
            return self._evaluate_here(data, partial(Schema.for_evaluation, ignore=ignore), given)
        with self.opened(data, ignore, options) as opened:
            scores, unseen_names = opened.run(_evaluate, (opened.scorer, self.state, opened.examples))
        unseen_ids.report(opened.examples.dataset.source, unseen_names)
        return scores

    def rank(
        self, data: Any, ignore: Sequence[str], options: dict[str, Any], *, top: int, include_seen: bool
    ) -> Scores:
        """Return a two-tower model's scores on some events."""
        from sparseloom.inference import event_ranker

        with self.opened(data, ignore, options) as opened:
            ranker = self.ranker(opened, top=top, include_seen=include_seen)
            scores, diagnostics = opened.run(event_ranker.rank_events, ranker)
        event_ranker.report(diagnostics, opened.examples.dataset.source, len(opened.examples.dataset))
        return scores

    def checked_top(self, top: int | None, include_seen: bool) -> int:
        """Return the length of the lists that are scored. Only a two-tower model may be told anything of those."""
        if not self.schema.retrieval and (top is not None or include_seen):
            raise InputError("--top and --include-seen are for a two-tower model, and this one predicts a label.")
        return check_int("top", DEFAULT_TOP if top is None else top, 1, 2**63)

    def ranker(self, opened: Opened, *, top: int, include_seen: bool) -> "EventRanker":
        """Return what ranks some events by a two-tower model."""
        from sparseloom.inference.event_ranker import EventRanker

        return EventRanker(
            opened.scorer,
            opened.examples,
            state=self.state,
            top=top,
            include_seen=include_seen,
            recommender=None if opened.cluster else self.recommender("eval"),
        )

    @contextmanager
    def opened(
        self,
        data: Any,
        ignore: Sequence[str],
        options: dict[str, Any],
        more_columns: Callable[[Schema, Source], Sequence[str]] = lambda schema, source: (),
    ) -> Iterator[Opened]:
        """Yield data to evaluate on. `more_columns` says which will be read besides the model's own."""
        given = self._given(options, self.job.on_bad_rows)
        narrow: Narrow = partial(Schema.for_evaluation, ignore=ignore)
        if self.schema.retrieval:
            from sparseloom.inference.event_ranker import schema_of_events

            narrow = partial(schema_of_events, ignore=ignore)

        with ExitStack() as stack:
            cluster = None
            if given.distributed:
                cluster = stack.enter_context(self._cluster(given))
                scorer = Scorer(self.job, self.schema, self._runtime, store=None)
            else:
                scorer = self.load()
                stack.enter_context(spread.on(None))
                stack.enter_context(self._in_use())
            source, schema = self._open(cluster.shareable(data) if cluster else data, given, narrow)
            examples = stack.enter_context(self._indexed_examples(source, schema, given, more_columns(schema, source)))
            if not len(examples.dataset):
                raise source.no_rows_error()
            yield Opened(scorer, examples, cluster)

    @contextmanager
    def listing(self, use: str, options: dict[str, Any]) -> Iterator[tuple["Recommender", Options]]:
        """Yield a two-tower model for use in this process, with how to read data for it. `use` is for the error."""
        check_options(options, _READING_OPTIONS)
        with spread.on(None), self._in_use():
            yield self.recommender(use), self._reading_options(self._given(options, on_bad_rows=None))

    def recommender(self, use: str) -> "Recommender":
        """Return the model with its items' vectors, which are computed the first time."""
        if self.schema.retrieval is None:
            raise InputError(
                f"{use} needs a two-tower model, and this {self.job.model} model predicts a label. Score your own "
                "candidates with predict, or train on the log with --user and --item."
            )
        from sparseloom.inference.recommending import recommender_of

        with self._loading():
            if self._recommender is None or self.rows_may_change:
                self._recommender = recommender_of(self.state, self._runtime, backend_of(self.load().store))
            return self._recommender

    @contextmanager
    def open_for_update(self, data: Any, options: dict[str, Any]) -> Iterator[AllExamples]:
        """Yield further examples to train on in this process, read as training's were."""
        from sparseloom.inference import updating  # A process that only scores loads nothing of training.

        check_options(options, _READING_OPTIONS)
        given = self._given(options, self.job.on_bad_rows)
        with spread.on(None), self._in_use():
            source, schema = self._open(data, given, Schema.for_training)
            with updating.examples_of(source, schema, given.on_bad_rows == "skip") as examples:
                yield examples

    @contextmanager
    def remembering(self, examples: AllExamples) -> Iterator[AllExamples]:
        """Yield an update's examples with their own events in their histories. Unless the block fails, those stay."""
        from sparseloom.training import two_tower_run

        self._recommender = None
        recorder = histories.Recorder()
        earlier = recorder.compact(self.schema, self.job)
        schema, _ = recorder.record(histories.inherited(examples.schema, earlier.histories), examples.dataset)
        yield AllExamples(examples.dataset, schema)
        unbound = [history.model_copy(update={"is_recorded": False}) for history in schema.histories]
        self.schema = self.schema.with_histories(unbound)
        self.state = self.state.model_copy(update={"encoding": self.schema})
        with spread.on(None):
            two_tower_run.remember(self.state, examples.dataset, joined=[])

    def table_sizes(self) -> dict[str, int]:
        """Return the rows in each embedding table, without loading any."""
        if self._loaded:
            return {name: len(self._loaded.store[name]) for name in self._loaded.store}
        tables = self._held.manifest.tables
        return {name: table.rows for name, table in tables.items() if not name.startswith(RESERVED)}

    # In this process, straight from the files.

    def _predict_here(self, data: Any, extras: Extras, given: Job) -> Iterator[Predictions]:
        scorer = self.load()
        with spread.on(None):
            source, schema = self._open_for_prediction(data, extras.keep, given)
            schema = self._with_own_events(source, schema, given)
        unseen = UnseenColumns(self.state, scorer.store)
        with self._in_use(), _read_ahead(source, schema.projection.with_text(extras.keep)) as chunks:
            yield from predicting.predict(scorer, predicting.encoded(chunks, schema, source, unseen), extras)
        unseen_ids.report(source, unseen.names())

    def _predict_stream(self, data: list[Pipe], extras: Extras, given: Job) -> Iterator[Predictions]:
        """Score a pipe's rows as they come. No other thread reads, as one that waits for a pipe can't be stopped."""
        [pipe] = data
        pipe.is_stream = True
        scorer = self.load()
        with spread.on(None):
            source, schema = self._open_for_prediction(data, extras.keep, given)
        unseen = UnseenColumns(self.state, scorer.store)
        pipe.stop_keeping()

        # In PyTorch a row's last bit depends on its slice, so those are kept as they would be in a file.
        is_fused = self.job.model in BUILT_IN and BUILT_IN[self.job.model].fused
        chunks = source.chunks_as_they_come(schema.projection.with_text(extras.keep))
        with self._in_use():
            for ready in in_multiples(chunks, 1 if is_fused else self.job.slice_size):
                yield from predicting.predict(scorer, predicting.encoded(ready, schema, source, unseen), extras)
        unseen_ids.report(source, unseen.names())

    def _evaluate_here(self, data: Any, narrow: Narrow, given: Job) -> Scores:
        scorer = self.load()
        with spread.on(None):
            source, schema = self._open(data, given, narrow)
            schema = self._with_own_events(source, schema, given)
        unseen = UnseenColumns(self.state, scorer.store)
        with self._in_use(), _read_ahead(source, schema.projection) as chunks:
            encoded = predicting.encoded(chunks, schema, source, unseen)
            batches = scorer.score(examples for _, examples in encoded)
            first = next(batches, None)
            if first is None:
                raise source.no_rows_error()
            scores = scorer.scores_of(chain([first], batches))
        unseen_ids.report(source, unseen.names())
        return scores

    def _with_own_events(self, source: Source, schema: Schema, given: Job) -> Schema:
        """Return the schema under which a log's examples also see the earlier ones of that log."""
        if not schema.histories:
            return schema
        with parallel.limit(self._threads):
            schema, _ = histories.Recorder().record(schema, _index(source, schema, given), labels=self.schema.labels)
        return schema

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with parallel.limit(self._threads), factory.in_use(self.job.model, self.job.device):
            yield

    # On workers, each of which reads its own spans of the files.

    def _predict_on_cluster(self, data: Any, extras: Extras, given: Job) -> Iterator[Predictions]:
        with self._cluster(given) as cluster, ExitStack() as stack:
            source, schema = self._open_for_prediction(cluster.shareable(data), extras.keep, given)
            selection = stack.enter_context(self._indexed_examples(source, schema, given, extras.keep))
            scorer = Scorer(self.job, self.schema, self._runtime, store=None)
            num_done = 0
            unseen_names: list[str] = []

            def predict_the_rest() -> Iterator[Predictions]:
                nonlocal num_done
                position = num_done - num_done % scorer.batch_size  # So that the slices are the same again.
                spans = selection.dataset.spans(start=position, multiple=scorer.batch_size)
                for predictions in spread.stream(predicting.predict_span, Predicting(scorer, selection, extras), spans):
                    new = predictions.part(num_done - position)
                    position += len(predictions.values)
                    num_done += len(new.values)
                    if len(new.values):
                        yield new
                unseen_names[:] = spread.run(_find_unseen_columns, scorer, self.state, selection)

            yield from cluster.with_rows(predict_the_rest)
        unseen_ids.report(source, unseen_names)

    @contextmanager
    def _indexed_examples(
        self, source: Source, schema: Schema, given: Job, more_columns: Sequence[str] = ()
    ) -> Iterator[AllExamples]:
        """Yield the examples in a form that any workers can read, with what `_with_own_events` adds."""
        dataset = _index(source, schema, given, more_columns)
        with ExitStack() as stack:
            if schema.histories:
                recorder = histories.Recorder()
                if given.distributed:
                    recorder = histories.Recorder(stack.enter_context(scratch_folder(given, self.folder)) / "events")
                schema, _ = recorder.record(schema, dataset, labels=self.schema.labels)
            yield AllExamples(dataset, schema)

    @contextmanager
    def _cluster(self, given: Job) -> Iterator[Cluster]:
        layout = given.model_copy(update={"threads": self._threads})
        rows = Rows(self._held.folder, self._restore_on_shards, self.job.model, self._model_fn)
        with self._open_cluster(layout, rows) as cluster:
            yield cluster

    def _restore_on_shards(self, shards: Backend, scratch: Location) -> None:
        """Give shards the model's rows as they are now. Loaded ones may have been changed."""
        held = self._held
        with self._loading():
            if self._loaded is None:
                held.restore(shards, scratch)
                return
            store = self._loaded.store
            if store.fingerprint() == held.manifest.fingerprint and held.restore_from_folder(shards):
                return
            if not scratch.exists():
                store.save(str(scratch))
        checkpointing.restore(shards, CheckpointDirectory(scratch), "latest")

    # Opening the data.

    def _given(self, options: dict[str, Any], on_bad_rows: str | None) -> Job:
        """Return a call's options, checked."""
        check_options(options, [*_READING_OPTIONS, *LAYOUT_OPTIONS])
        defaults = merge_options(None, {"on_bad_rows": on_bad_rows, **self._layout})
        return Job.of(defaults | merge_options(None, options))

    def _open_for_prediction(self, data: Any, keep: Sequence[str], given: Job) -> tuple[Source, Schema]:
        source, schema = self._open(data, given, Schema.for_prediction)
        source.require(keep, "which --keep names")
        return source, schema

    def _open(self, data: Any, given: Job, narrow: Narrow) -> tuple[Source, Schema]:
        """Open the data, and return it with the schema that `narrow` makes for it."""
        schema = self.schema.model_copy(update={"decimal": given.decimal or self.schema.decimal})
        options = self._reading_options(given)
        try:
            source = Source(data, options)
            return source, narrow(schema, source)
        except InputError:
            if given.format or not self.job.format or self.job.format in _SELF_DESCRIBING_FORMATS:
                raise
        # Training had to be told its text format, so this file may need telling too.
        source = Source(data, options._replace(format=self.job.format))
        return source, narrow(schema, source)

    def _reading_options(self, given: Job) -> Options:
        job = self.job
        return Options(
            format=given.format,
            names=given.column_names or job.column_names,
            targets=self.schema.target_columns,
            known=self.schema.columns,
            skip_bad_rows=given.on_bad_rows == "skip",
            encoding=given.encoding,
            legacy_encoding=job.encoding or job.legacy_encoding,
            escape=given.escape or job.escape,
            int96_unit=job.int96_unit or "us",
        )


def check_options(options: Iterable[str], known: Sequence[str]) -> None:
    """Refuse a keyword that isn't among those that a call reads data by."""
    for key in options:
        if key not in known:
            raise InputError(f'There is no option "{key}" for reading data. {choices(key, known)}')


def _index(source: Source, schema: Schema, given: Job, more_columns: Sequence[str] = ()) -> IndexedDataset:
    dataset = indexing.index(source, list(dict.fromkeys([*schema.columns, *more_columns])))
    return dataset.without_bad_rows(schema.columns) if given.on_bad_rows == "skip" else dataset


def _read_ahead(source: Source, columns: Sequence[str]) -> AbstractContextManager[Iterator[Chunk]]:
    """Have a thread of its own read the chunks, as that takes about as long as looking their ids up."""
    return closing(parallel.prefetch(source.chunks(columns), _CHUNKS_AHEAD))


@spread.task
def _evaluate(evaluating: tuple[Scorer, RunState, AllExamples]) -> tuple[Scores, list[str]]:
    scorer, state, selection = evaluating
    return scorer.scores_of(scorer.score_all(selection)), unseen_ids.find_columns(scorer.store, state, selection)


@spread.task
def _find_unseen_columns(scorer: Scorer, state: RunState, selection: AllExamples) -> list[str]:
    return unseen_ids.find_columns(scorer.store, state, selection)
