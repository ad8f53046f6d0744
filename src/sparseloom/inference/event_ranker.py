"""`eval` for a two-tower model: ranking the whole catalogue for each event of a log, here or on workers."""

import threading
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Ids
from sparseloom.data import spread
from sparseloom.data.cells.ids import Bags
from sparseloom.data.examples import Examples
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.histories.events import NOW
from sparseloom.data.packing import Portable
from sparseloom.data.retrieval import are_events
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.inference.recommending import recommender_of
from sparseloom.retrieval import tables
from sparseloom.retrieval.metrics import RankingMetrics
from sparseloom.retrieval.ranking import Ranked, Ranker
from sparseloom.retrieval.recommender import Recommender
from sparseloom.retrieval.users import UserEncoder, joined_bags
from sparseloom.runtime.diagnostics import RankingDiagnostics
from sparseloom.runtime.metrics import Scores
from sparseloom.store.store import backend_of
from sparseloom.training.scoring import Scorer
from sparseloom.training.state import RunState

_building = threading.Lock()


def schema_of_events(schema: Schema, source: Source, ignore: Collection[str]) -> Schema:
    """Return the schema by which a log is read. It needs the user and the item, and has any other column that helps."""
    retrieval = schema.retrieval
    assert retrieval is not None
    source.discover()
    source.require([retrieval.user], "which has the users")
    source.require([retrieval.item], "which has the items")
    columns = set(filter(source.has, UserEncoder(schema).user_columns)) - {retrieval.history}
    features = [each for each in schema.column_features if each.name == retrieval.item or each.column in columns]

    if schema.weight is not None and not schema.can_read(schema.weight, source):
        notices.note(f'{source.name} has no column "{schema.weight}", so every row counts as an event.')
        ignore = {*ignore, schema.weight}
    if retrieval.user in ignore:
        raise InputError(f'--ignore names "{retrieval.user}", but the lists that are scored are the users\'.')
    return schema.model_copy(update={"features": tuple(features)}).for_evaluation(source, ignore)


class EventRanker(Portable):
    """Ranks the events of a log in the lists that `recommend` would have given just before each.

    A list leaves out the user's earlier items, in the log or in training. It also leaves out any later ones that
    training had, so that a log may be split at random.

    Args:
        scorer: The model.
        events: The log, whose schema is from `schema_of_events` and has its events in its histories.
        state: The model's run.
        top: The length of a list.
        include_seen: Whether a list may have the items that its user has seen.
        recommender: The model's, if this process has made it already.
    """

    local = ("_recommender", "_ranker")
    _recommender: Recommender | None = None
    _ranker: Ranker | None = None

    def __init__(
        self,
        scorer: Scorer,
        events: AllExamples,
        *,
        state: RunState,
        top: int,
        include_seen: bool,
        recommender: Recommender | None = None,
    ) -> None:
        self._scorer = scorer
        self._state = state
        self.events = events
        self.top = top
        self._include_seen = include_seen
        self._recommender = recommender

    def new_metrics(self) -> RankingMetrics:
        recommender, _ = self._built()
        return RankingMetrics(recommender.catalogue, self.top)

    def scores(self) -> tuple[Scores, RankingDiagnostics]:
        """Return the metrics of the whole log."""
        metrics = self.new_metrics()
        for ranked in spread.stream(_rank_span, self, self.events.dataset.spans()):
            metrics.add(ranked)
        return metrics.scores(), metrics.diagnostics()

    def rank(self, span: range, more_columns: Sequence[str] = ()) -> Iterator[tuple[Chunk, Examples, Ranked]]:
        """Yield the events among some rows, as they were read and encoded, with their ranks."""
        recommender, ranker = self._built()
        schema = self.events.schema
        locate = self.events.dataset.source.locate
        with_log = UserEncoder(self._state.encoding.with_histories(schema.histories), self._state.user_profiles)
        item_field = [feature.name for feature in schema.features].index(with_log.retrieval.item)

        chunks = self.events.dataset.scan(span, list(dict.fromkeys([*schema.columns, *more_columns])))
        batches = tables.in_batches(chunks, min(self.top, recommender.catalogue.size))
        for rows in with_log.in_parts(batches, locate, recommender.catalogue.size):
            examples = schema.encode(rows, locate)
            indices = np.flatnonzero(are_events(examples, item_field))
            if not len(indices):
                continue
            chunk = Chunk(rows.batch.take(indices), rows.rows[indices])
            events = examples.take(indices)
            items = events.field(item_field).ids
            queries = with_log.history.queries(chunk, locate)
            users = with_log.users_at(chunk, queries, locate)
            in_training = recommender.encoder.seen(queries._replace(times=np.full(len(indices), NOW)))
            seen = joined_bags(users.seen, _without(in_training, items))
            yield chunk, events, ranker.rank(recommender.user_tower.vectors(users.examples), items, seen, users.recent)

    def _built(self) -> tuple[Recommender, Ranker]:
        with _building:
            if self._recommender is None:
                self._recommender = recommender_of(self._state, self._scorer.runtime, backend_of(self._scorer.store))
            if self._ranker is None:
                catalogue = self._recommender.catalogue
                vectors = self._recommender.item_vectors
                self._ranker = Ranker(catalogue, vectors, top=self.top, include_seen=self._include_seen)
            return self._recommender, self._ranker


@spread.task
def rank_events(ranker: EventRanker) -> tuple[Scores, RankingDiagnostics]:
    """Return `ranker.scores()`."""
    return ranker.scores()


@spread.task
def _rank_span(ranker: EventRanker, span: range) -> Iterator[Ranked]:
    return (ranked for _, _, ranked in ranker.rank(span))


def _without(bags: Bags, ids: Ids) -> Bags:
    """Return each bag without its own one of the ids."""
    owners = np.repeat(np.arange(len(ids)), bags.lengths)
    is_kept = bags.ids != ids[owners]
    return Bags(np.bincount(owners[is_kept], minlength=len(ids)).astype(np.uint32), bags.ids[is_kept])


def report(diagnostics: RankingDiagnostics, source: Source, num_rows: int) -> None:
    """Say which rows were no events, and which events no list could have had. Refuse a log without events."""
    source.report()
    num_events = sum(group.examples for group in diagnostics.by_history)
    if not num_rows:
        raise source.no_rows_error()
    if not num_events:
        raise InputError(f"There are no events in {source.name}: every row has a blank item, or the weight 0.")
    if num_events < num_rows:
        notices.note(f"{num_rows - num_events:,} row(s) have a blank item or the weight 0, and so are no events.")

    of_all = f"of the {num_events:,} events"
    num_strangers = sum(group.examples for group in diagnostics.by_history if group.longest == 0)
    if num_strangers:
        notices.note(
            f"{num_strangers:,} {of_all} are of users without a history. Unless the model knows their features, they "
            "are given popular items."
        )
    if diagnostics.unknown_items:
        notices.note(f"{diagnostics.unknown_items:,} {of_all} have an item that the catalogue lacks, and are misses.")
    if diagnostics.seen_items:
        notices.note(
            f"{diagnostics.seen_items:,} {of_all} repeat an item that the user had seen, and are misses. To rank seen "
            "items too, pass --include-seen."
        )
