"""A trained model, loaded from its run's folder."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NoReturn, Self, TypeAlias, overload

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Floats
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.values import split_commas
from sparseloom.errors import CheckpointError, InputError
from sparseloom.fs import files
from sparseloom.inference import saving
from sparseloom.inference.held_checkpoint import HeldCheckpoint
from sparseloom.inference.scoring_cluster import OpenCluster
from sparseloom.inference.shared_lock import SharedLock
from sparseloom.inference.source_scorer import SourceScorer
from sparseloom.models.catalog import ModelFn
from sparseloom.retrieval import DEFAULT_TOP
from sparseloom.store.settings import check_float, check_int
from sparseloom.store.store import Store, backend_of
from sparseloom.training.daily import archive
from sparseloom.training.history import Event, events_of, events_since
from sparseloom.training.state import RunState

SMALL_MODEL_BYTES = 16 << 20
"""Up to this size, a model costs less to load than its files do to hold open."""

AsHtml: TypeAlias = Callable[[RunState, int, list[Event], dict[str, int]], str]
"""Draws a model from its state, its step, its history and its tables' sizes."""
AsReport: TypeAlias = Callable[[SourceScorer, str, dict[str, Any]], str]
"""Draws a model's report, led by what `evaluate` has returned for the data of some name."""


class Model:
    """A trained model, as `sl.train` and `sl.load` return it. It may be used from any number of threads at once.

    Data is given as to `sl.train`, and needs no options. For a file that is saved otherwise than training's were, its
    methods take `format`, `encoding`, `escape`, `columns`, `decimal` and `on_bad_rows`.

    Its rows are loaded when this process first needs them, unless they are few. With `workers`, `shards` or `engine`,
    `predict` and `evaluate` score in other processes, with the same result, and this one loads nothing.

        model = sl.load("runs/clicks")
        model.evaluate("test.parquet")["auc"]
        model.predict("candidates.csv")
        model.predict("everyone/", workers=8, shards=4)
    """

    step: int
    """How many steps it was trained for."""
    labels: tuple[str, ...]
    """The labels' names, in the order of the predictions' columns."""

    def __init__(
        self,
        folder: CheckpointDirectory,
        model_fn: ModelFn | None,
        threads: int | None,
        layout: Mapping[str, Any],
        *,
        open_cluster: OpenCluster,
        as_html: AsHtml,
        as_report: AsReport,
    ) -> None:
        held = HeldCheckpoint(folder)
        self._scorer = SourceScorer(held, model_fn, threads, open_cluster, layout)
        self._model_fn = model_fn
        self._as_html = as_html
        self._as_report = as_report
        self._open_alike = partial(
            Model,
            model_fn=model_fn,
            threads=threads,
            layout=layout,
            open_cluster=open_cluster,
            as_html=as_html,
            as_report=as_report,
        )
        self._origin = held.folder.path
        self._state = _with_later_events(self._scorer.state, folder, held.manifest.id)
        self._lock = SharedLock()
        self._stored_fingerprint: str | None = held.manifest.fingerprint
        """None once the rows may have changed."""
        self.step = held.manifest.step
        self.labels = self._scorer.job.label
        if held.size <= SMALL_MODEL_BYTES and not layout:
            self._scorer.load()

    @property
    def store(self) -> Store:
        """Its tables and dense parameters, in this process. What you change in them is predicted with, and saved."""
        self._stored_fingerprint = None
        self._scorer.rows_may_change = True
        return self._scorer.load().store

    @property
    def fingerprint(self) -> str:
        """A digest of every weight, optimizer state and count."""
        with self._lock.reading():
            return self._stored_fingerprint or self._scorer.load().store.fingerprint()

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of its run's metrics.jsonl as dicts, and then one for each update.

        Each has a `kind` ("train", "validation", "day" or "update") and a `step`, and most have a `loss`. It covers the
        whole run, which may have gone on beyond the model's own step.
        """
        state = self._state
        if state.archive and self._origin.exists():
            state = archive.with_days_since(state, "", self._origin)
        return [*events_of(state), *map(dict, state.later_events)]

    @overload
    def predict(self, data: Any, *, unknown: Literal[False] = False, **options: Any) -> Floats: ...

    @overload
    def predict(self, data: Any, *, unknown: Literal[True], **options: Any) -> pa.Table: ...

    def predict(self, data: Any, *, unknown: bool = False, **options: Any) -> Floats | pa.Table:
        """Return probabilities for a binary label, and values for regression, in the order of the data's rows.

        Args:
            data: Paths, or a pandas, Polars or Arrow table. It needs the features' columns, and no label.
            unknown: Whether to say which ids the model doesn't know, and so reads as zeros.
            **options: How the file is saved, if not as training's were, and the processes to score it in.

        Returns:
            A float32 array of [rows], or for several labels, [rows, labels]. With `unknown`, an Arrow table of the
            predictions and of `unknown`, which names each row's columns that have such an id, as "item|tags".
        """
        with self._lock.reading():
            if unknown:
                from sparseloom.inference.unknown_column import UnknownColumn

                return self._scorer.predict_table(data, (), options, [UnknownColumn()])
            parts = [part.values for part in self._scorer.predict(data, (), options)]
        predictions = np.concatenate(parts) if parts else np.zeros((0, len(self.labels)), np.float32)
        return predictions[:, 0] if len(self.labels) == 1 else predictions

    def evaluate(
        self,
        data: Any,
        *,
        ignore: str | Sequence[str] = (),
        top: int | None = None,
        include_seen: bool = False,
        by: str | Sequence[str] = (),
        segments: int | None = None,
        importance: bool = False,
        report: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Score the model on labelled data, or a two-tower model on events.

        Args:
            data: Paths, or a pandas, Polars or Arrow table. It needs the model's weight and group columns too.
            ignore: The weight or group columns to do without.
            top: For a two-tower model, the length of a list. Default: 10.
            include_seen: Whether its lists may have items that the user has had before.
            by: Columns whose segments are each to be scored too. They needn't be features.
            segments: How many of a column's commonest values get a segment. Default: 50.
            importance: Whether to measure how far the loss rises when each column is shuffled.
            report: An HTML file to draw the results in, above the run's own report.
            **options: How the file is saved, if not as training's were, and the processes to score it in.

        Returns:
            `examples` with `auc` and `logloss`, or with `rmse`. AUC is None unless both classes occur. A
            two-tower model has `recall@10`, `ndcg@10` and `mrr`, and the same for popularity. If they were asked for,
            `importance` has each column's rise in loss, and `by` a list of segments for each column.

        Example:
            sl.load("runs/clicks").evaluate("test.csv", by="country", importance=True)["by"]["country"]
        """
        scorer = self._scorer
        if segments is not None and not by:
            raise InputError("--segments is the number of segments for --by. Name a column in that.")
        with self._lock.reading():
            if not (by or importance or report):
                top = scorer.checked_top(top, include_seen)
                if scorer.schema.retrieval:
                    return scorer.rank(data, split_commas(ignore), options, top=top, include_seen=include_seen)
                return scorer.evaluate(data, split_commas(ignore), options)

            from sparseloom.inference.explaining import evaluation
            from sparseloom.inference.explaining.report_file import ReportFile

            report_file = None if report is None else ReportFile(report)
            questions = evaluation.Questions(
                ignore=split_commas(ignore),
                by=split_commas(by),
                segments=evaluation.checked_segments(segments),
                importance=importance,
                top=top,
                include_seen=include_seen,
            )
            answers = evaluation.evaluate(scorer, data, questions, options)
        result = answers.as_json()
        if report_file:
            report_file.write(self._as_report(scorer, answers.data_name, result))
        return result

    def explain(self, data: Any, *, keep: str | Sequence[str] = (), **options: Any) -> pa.Table:
        """Return each row's prediction, and what each column adds to its score: the logit, or for regression the value.

        Args:
            data: As for `predict`.
            keep: Columns to copy through, such as a key.
            **options: As for `predict`.

        Returns:
            An Arrow table of `prediction`, `base` and a `contribution_COLUMN` for each column. All but the first add
            up to the score.

        Example:
            sl.load("runs/clicks").explain("today.csv", keep="user").to_pandas()
        """
        from sparseloom.inference.explaining.contributions import Contributions

        with self._lock.reading():
            return self._scorer.predict_table(data, split_commas(keep), options, [Contributions(self._scorer.schema)])

    def recommend(
        self, users: Any, top: int = DEFAULT_TOP, *, allowed: Any = None, include_seen: bool = False, **options: Any
    ) -> pa.Table:
        """Return each user's best items, by a two-tower model in this process. An unknown user gets popular ones.

        Args:
            users: A list or a column of users, or a path or a table with the user's column. In place of that, a table
                may have someone's recent items, in the column `ITEM:history`.
            top: The length of each list. One is shorter if there are no more items.
            allowed: The only items to choose from, given as the users are.
            include_seen: Whether a list may have items that its user has had before.
            **options: How the file is saved, if not as training's were.

        Returns:
            An Arrow table of the user's column, `rank` from 1, the item's column, `score` and `popular`.

        Example:
            sl.load("runs/items").recommend(["ann", "bob"], top=5).to_pandas()
        """
        top = _checked_top(top)
        with self._lock.reading(), self._scorer.listing("recommend", options) as (recommender, reading):
            from sparseloom.inference.recommending import recommend

            lists = recommend(recommender, users, reading, top=top, allowed=allowed, include_seen=include_seen)
            return pa.concat_tables(list(lists))

    def similar(self, items: Any, top: int = DEFAULT_TOP, *, allowed: Any = None) -> pa.Table:
        """Return the items that are most like each of some, by a two-tower model in this process.

        Args:
            items: One item, a list or a column of them, or a table with the item's column.
            top: The length of each list.
            allowed: The only items to choose from.

        Returns:
            An Arrow table of `similar_to`, `rank` from 1, the item's column and `score`.

        Example:
            sl.load("runs/items").similar(["sku-0042"], top=5)
        """
        top = _checked_top(top)
        with self._lock.reading(), self._scorer.listing("similar", {}) as (recommender, reading):
            from sparseloom.inference.recommending import similar

            return pa.concat_tables(list(similar(recommender, items, reading, top=top, allowed=allowed)))

    def user_vectors(self, users: Any, **options: Any) -> Floats:
        """Return the vectors with which to search a two-tower model's export. An unknown user's is zeros.

        Args:
            users: As for `recommend`.
            **options: How the file is saved, if not as training's were.

        Returns:
            A float32 array of [users, dim].
        """
        with self._lock.reading(), self._scorer.listing("user_vectors", options) as (recommender, reading):
            from sparseloom.inference.recommending import user_vectors

            return user_vectors(recommender, users, reading)

    def update(self, rows: Any, *, epochs: int = 1, lr_factor: float | None = None, **options: Any) -> Self:
        """Train on further rows, in this process and on its CPU, and return this model.

        The rows are read by the model's rules, and its optimizers go on from their state. The same updates give the
        same bits. Other threads' predictions wait for an update, and one that fails leaves the model as it was. No
        folder changes until you `save`.

        Args:
            rows: Paths, or a pandas, Polars or Arrow table, with the columns that training had.
            epochs: How many times to train on each row.
            lr_factor: What to multiply the run's first learning rates by. By default, its schedules go on.
            **options: How the file is saved, if not as training's were.

        Example:
            sl.load("runs/clicks").update("today.csv").save("runs/today")
        """
        from sparseloom.inference import updating  # A process that only scores loads nothing of training.

        epochs = check_int("epochs", epochs, 1, 2**31)
        if lr_factor is not None:
            lr_factor = check_float("lr_factor", lr_factor, below=1000)
        with self._scorer.open_for_update(rows, options) as examples, self._lock.writing():
            self._stored_fingerprint = None
            with self._scorer.remembering(examples) as recorded:
                event = updating.update(self._scorer.load(), self._state, self._model_fn, recorded, epochs, lr_factor)
            changes = {name: getattr(self._scorer.state, name) for name in ("encoding", "catalogue", "user_profiles")}
            changes["later_events"] = [*self._state.later_events, event]
            self._state = self._state.model_copy(update=changes)
            self.step = event["step"]
        return self

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model as it is now to a folder that `sl.load` and every command open.

        Args:
            folder: On a disk, S3 or HDFS.
            overwrite: Whether to replace a model that the folder holds. Whoever reads it sees the old or the new one.

        Example:
            sl.train("clicks.csv").save("runs/clicks")
        """
        if not isinstance(folder, str | os.PathLike):
            raise InputError(f"folder must be a path, not {type(folder).__name__}.")
        with self._lock.reading():
            backend = backend_of(self._scorer.load().store)
            saving.save(backend, self._state, self._origin, CheckpointDirectory(folder), overwrite)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        with tempfile.TemporaryDirectory(prefix="sparseloom-") as folder, files.not_durable(folder):
            self.save(folder)
            copy = self._open_alike(CheckpointDirectory(folder))
            copy._scorer.load()
        copy._origin = self._origin
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("A model can't be pickled. Use model.save(folder) and sl.load(folder), or copy.deepcopy.")

    def _repr_html_(self) -> str:
        return self._as_html(self._state, self.step, self.history, self._scorer.table_sizes())

    def __repr__(self) -> str:
        return f"Model({self._scorer.job.model!r}, labels={list(self.labels)}, step={self.step})"


def _checked_top(top: int) -> int:
    return check_int("top", top, 1, 2**63)


def _with_later_events(state: RunState, folder: CheckpointDirectory, checkpoint: str) -> RunState:
    """Return a published checkpoint's state with what the run did after it, as when it went on to stop early."""
    with suppress(CheckpointError):  # The model doesn't need the latest checkpoint.
        if not folder.pin and folder.head().latest != checkpoint:
            later = events_since(state, RunState.of(folder.manifest("latest"), folder.path))
            return state.model_copy(update={"later_events": later})
    return state


def scorer_of(model: Model) -> SourceScorer:
    """Return a model's job, schema, predictor and streaming predictions, which are not part of the public interface."""
    return model._scorer
