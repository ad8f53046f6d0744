"""Scoring a two-tower model during its run: where events' items stand among the whole catalogue."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.config.two_tower import most_ranked_events
from sparseloom.data import sampler, spread
from sparseloom.data.cells.ids import Bags
from sparseloom.data.contents import contents_of
from sparseloom.data.examples import Examples, concatenate
from sparseloom.data.retrieval import are_events
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples, HeldOut, Sample, Selection, Share
from sparseloom.errors import NonFiniteError
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.retrieval.embedding import UserTower, item_vectors
from sparseloom.retrieval.metrics import RankingMetrics
from sparseloom.retrieval.ranking import Ranked, Ranker
from sparseloom.retrieval.search import NOT_RANKED
from sparseloom.runtime.diagnostics import Diagnostics
from sparseloom.runtime.retrieval_objective import RetrievalObjective
from sparseloom.runtime.towers import Towers
from sparseloom.store.store import backend_of
from sparseloom.training.publishing.best_by import top_of
from sparseloom.training.scoring import Examination, Scorer
from sparseloom.training.state import RunState

_EVENTS_AT_ONCE = 1024


class RankingScorer:
    """Examines a two-tower model as a `Scorer` does any other, at a bounded cost.

    Of a day or of --valid it ranks a sample, as large as the catalogue allows. Its scores are those that `eval` would
    give, so an item that the user has seen before is a miss. Its loss gives such an item its rank all the same, or a
    log of repeats would have nothing to stop by.

    Args:
        scorer: The model over its rows.
        state: The run, whose catalogue and histories are read as they are at each examination.
    """

    def __init__(self, scorer: Scorer, state: RunState) -> None:
        self._scorer = scorer
        self._state = state

    def examine(self, selection: Selection, *, with_contents: bool = False) -> Examination:
        """Rank the catalogue for some events. Raise if a vector isn't finite."""
        state = self._state
        examination = spread.run(_examine, self._scorer, state.encoding, state.catalogue, selection)
        if with_contents:
            assert isinstance(selection, AllExamples)
            return examination._replace(contents=contents_of(selection))
        return examination


class _Fields(NamedTuple):
    item: int
    history: int

    @classmethod
    def of(cls, schema: Schema) -> "_Fields":
        assert schema.retrieval is not None
        names = [feature.name for feature in schema.features]
        return cls(names.index(schema.retrieval.item), names.index(schema.retrieval.history))


@spread.task
def _examine(scorer: Scorer, schema: Schema, catalogue: Catalogue | None, selection: Selection) -> Examination:
    no_ranks = np.zeros(0, np.int64)
    nothing = Examination(
        estimate=RetrievalObjective.estimate(no_ranks, no_ranks),
        scores={},
        diagnostics=Diagnostics(labels={}, unseen={}),
        mean_abs_output=0.0,
    )
    if catalogue is None or not catalogue.size:
        return nothing
    fields = _Fields.of(schema)
    events = _events_of(selection, fields, most_ranked_events(catalogue.size))
    if not len(events):
        return nothing

    towers = Towers(scorer.runtime, backend_of(scorer.store))
    towers.load_weights()
    user_tower = UserTower(schema, towers)
    counts = catalogue.counts
    if isinstance(selection, HeldOut):  # Or popularity would know the answers.
        counts = counts - np.bincount(catalogue.indices_of(events.field(fields.item).ids), minlength=catalogue.size)
    top = top_of(scorer.job)
    ranker = Ranker(catalogue, _finite(item_vectors(catalogue, schema, towers)), counts=counts, top=top)

    metrics = RankingMetrics(catalogue, top)
    ranks = []
    popularity_ranks = []
    for part in _in_parts(events, schema, None if isinstance(selection, HeldOut) else catalogue.size):
        items = part.field(fields.item).ids
        recent = part.field(fields.history)
        unrepeated, is_repeat = _without(items, _seen_before(part, recent, schema, selection))
        ranked = ranker.rank(_finite(user_tower.vectors(part)), items, unrepeated, recent)
        metrics.add(_with_misses(ranked, is_repeat))
        is_ranked = ranked.ranks != NOT_RANKED
        ranks.append(ranked.ranks[is_ranked])
        popularity_ranks.append(ranked.popularity_ranks[is_ranked])

    return Examination(
        estimate=RetrievalObjective.estimate(np.concatenate(ranks), np.concatenate(popularity_ranks)),
        scores=metrics.scores(),
        diagnostics=Diagnostics(labels={}, unseen={}, ranking=metrics.diagnostics()),
        mean_abs_output=0.0,
    )


def _events_of(selection: Selection, fields: _Fields, most: int) -> Examples:
    """Return a selection's events, or if it is a whole dataset with more than about `most`, a sample of them."""
    shares = selection.shares()
    if isinstance(selection, AllExamples):
        assert selection.schema.retrieval is not None
        dataset = selection.dataset
        num_rows = min(round(most / selection.schema.retrieval.event_share), len(dataset))
        sample = sampler.stratified_sample(len(dataset), num_rows, 0, "ranked")
        shares = [Share(0, numbers) for numbers in dataset.split(sample)]
    return concatenate(list(spread.stream(_read_events, _Reading(selection, fields), shares)))


class _Reading(NamedTuple):
    selection: Selection
    fields: _Fields


@spread.task
def _read_events(reading: _Reading, share: Share) -> Iterator[Examples]:
    for examples in reading.selection.read(share):
        yield examples.take(np.flatnonzero(are_events(examples, reading.fields.item)))


def _in_parts(events: Examples, schema: Schema, num_items: int | None) -> Iterator[Examples]:
    """Yield some events, in the parts that `History.in_parts` makes of their users."""
    [history] = schema.histories
    for batch in events.split(_EVENTS_AT_ONCE):
        if batch.groups is None:
            yield batch
            continue
        for part in history.in_parts(np.ascontiguousarray(batch.groups["id"]), num_items):
            yield batch.part(part.start, part.stop)


def _seen_before(events: Examples, recent: Bags, schema: Schema, selection: Selection) -> Bags:
    """Return the items that each event's user had seen, in any order and with repeats."""
    if isinstance(selection, Sample):  # Of training events, after which the stored ones go on.
        return recent
    assert events.groups is not None
    [history] = schema.histories
    users = np.ascontiguousarray(events.groups["id"])
    stored = history.items(users) if isinstance(selection, HeldOut) else history.seen(users)
    owners = np.repeat(np.arange(len(events)), stored.lengths)
    is_kept = events.groups["given"][owners]
    if isinstance(selection, HeldOut):  # Each event is itself the last of its user's.
        is_kept &= np.diff(owners, append=-1) == 0

    owners = np.append(owners[is_kept], np.repeat(np.arange(len(events)), recent.lengths))
    ids = np.append(stored.ids[is_kept], recent.ids)
    return Bags(_lengths(owners, len(events)), ids[np.argsort(owners, kind="stable")])


def _without(items: Ids, seen: Bags) -> tuple[Bags, Array]:
    """Return each bag without its event's own item, and whether it had that."""
    owners = np.repeat(np.arange(len(items)), seen.lengths)
    is_other = seen.ids != items[owners]
    lengths = _lengths(owners[is_other], len(items))
    return Bags(lengths, seen.ids[is_other]), lengths < seen.lengths


def _lengths(owners: Ints, num_bags: int) -> Array:
    return np.bincount(owners, minlength=num_bags).astype(np.uint32)


def _with_misses(ranked: Ranked, is_miss: Array) -> Ranked:
    return ranked._replace(
        ranks=np.where(is_miss, NOT_RANKED, ranked.ranks),
        popularity_ranks=np.where(is_miss, NOT_RANKED, ranked.popularity_ranks),
    )


def _finite(vectors: Array) -> Array:
    if not np.isfinite(vectors).all():
        raise NonFiniteError("The model gives a vector that is not finite.")
    return vectors
