"""A model's scores on some data and on each of its segments, in one pass that has the same bits on any layout."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparseloom.arrays import Ints
from sparseloom.data import spread
from sparseloom.data.examples import Examples
from sparseloom.data.formats.chunks import in_parts
from sparseloom.data.selection import JOINED_CHUNK_ROWS, AllExamples
from sparseloom.inference.explaining.segments import Members, Segmentation
from sparseloom.runtime.diagnostics import RankingDiagnostics
from sparseloom.runtime.metrics import EXACT_AUC_EXAMPLES, Scores
from sparseloom.runtime.objectives import Metrics, Outputs
from sparseloom.training.scoring import Scored, Scorer

if TYPE_CHECKING:
    from sparseloom.inference.event_ranker import EventRanker
    from sparseloom.retrieval.ranking import Ranked

_UNIT = 1 << 32
"""Gains are added up as whole multiples of its inverse, so the way that the events are divided can't show."""


class Segmented(NamedTuple):
    overall: Scores
    by_segment: list[list[Scores]]
    """For each segmentation, those of each of its segments. An empty one has only its 0 `examples`."""
    ranking: RankingDiagnostics | None = None


def score_segments(scorer: Scorer, selection: AllExamples, segmentations: Sequence[Segmentation]) -> Segmented:
    """Score a model that predicts labels."""
    objective = scorer.runtime.objective
    overall = objective.new_metrics()
    is_large = len(selection.dataset) > EXACT_AUC_EXAMPLES
    by_segment = [[objective.new_segment_metrics(is_large) for _ in each.segments] for each in segmentations]

    spans = selection.dataset.spans(multiple=scorer.batch_size)
    for batch, all_members in spread.stream(_score_span, _Scoring(scorer, selection, segmentations), spans):
        overall.add(batch.targets, batch.outputs)
        for metrics, members in zip(by_segment, all_members, strict=True):
            _add_by_segment(metrics, members, batch)

    empty: Scores = {"examples": 0}
    scores = [[each.scores() if each.examples else empty for each in metrics] for metrics in by_segment]
    return Segmented(overall.scores(), scores)


def _add_by_segment(metrics: Sequence[Metrics], members: Members, batch: Scored) -> None:
    order = np.argsort(members.segments, kind="stable")
    bounds = np.searchsorted(members.segments[order], np.arange(len(metrics) + 1))
    for of_segment, (start, stop) in zip(metrics, pairwise(bounds.tolist()), strict=True):
        if start < stop:
            examples = members.examples[order[start:stop]]
            outputs = Outputs(batch.outputs.raw[examples], batch.outputs.predictions[examples])
            of_segment.add(batch.targets.take(examples), outputs)


class _Scoring(NamedTuple):
    scorer: Scorer
    selection: AllExamples
    segmentations: Sequence[Segmentation]


@spread.task
def _score_span(scoring: _Scoring, span: range) -> Iterator[tuple[Scored, list[Members]]]:
    scorer, selection, segmentations = scoring
    schema = selection.schema
    locate = selection.dataset.source.locate
    queues = [_MemberQueue() for _ in segmentations]

    def all_examples() -> Iterator[Examples]:
        chunks = selection.dataset.scan(span, schema.projection.with_text(_columns_of(segmentations)))
        for chunk in in_parts(chunks, JOINED_CHUNK_ROWS) if schema.joins else chunks:
            examples = schema.encode(chunk, locate)
            for queue, segmentation in zip(queues, segmentations, strict=True):
                queue.put(segmentation.assign(chunk, examples, locate), len(examples))
            yield examples

    for batch in scorer.score(all_examples(), span.start):
        yield batch, [queue.take(len(batch.targets)) for queue in queues]


class _MemberQueue:
    """Takes the segments of chunks on the thread that reads, and gives those of batches on the one that scores."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Members, int]] = deque()

    def put(self, members: Members, num_examples: int) -> None:
        self._waiting.append((members, num_examples))

    def take(self, num_examples: int) -> Members:
        parts = []
        done = 0
        while done < num_examples:
            (examples, segments), size = self._waiting.popleft()
            count = min(size, num_examples - done)
            cut = np.searchsorted(examples, count)
            if count < size:
                self._waiting.appendleft((Members(examples[cut:] - count, segments[cut:]), size - count))
            parts.append(Members(examples[:cut] + done, segments[:cut]))
            done += count
        return Members(*map(np.concatenate, zip(*parts, strict=True)))


def rank_segments(ranker: "EventRanker", segmentations: Sequence[Segmentation]) -> Segmented:
    """Score a two-tower model."""
    overall = ranker.new_metrics()
    metrics = [f"recall@{ranker.top}", f"ndcg@{ranker.top}", "mrr"]
    metrics += [f"popularity_{metric}" for metric in metrics]
    totals = [np.zeros((len(each.segments), 1 + len(metrics)), np.int64) for each in segmentations]

    spans = ranker.events.dataset.spans()
    for ranked, all_members in spread.stream(_rank_span, (ranker, segmentations), spans):
        overall.add(ranked)
        gains = [*_gains(ranked.ranks, ranker.top), *_gains(ranked.popularity_ranks, ranker.top)]
        terms = np.stack([np.ones(len(ranked.ranks), np.int64), *gains], axis=1)
        for sums, members in zip(totals, all_members, strict=True):
            np.add.at(sums, members.segments, terms[members.examples])

    def scores(count: int, *sums: int) -> Scores:
        means = {metric: total / _UNIT / count for metric, total in zip(metrics, sums, strict=True)} if count else {}
        return {"examples": count, **means}

    by_segment = [[scores(*of_segment) for of_segment in sums.tolist()] for sums in totals]
    return Segmented(overall.scores(), by_segment, overall.diagnostics())


def _gains(ranks: Ints, top: int) -> list[Ints]:
    """Return each event's term of recall, NDCG and MRR. An item that isn't ranked has the rank 0."""
    is_hit = (ranks > 0) & (ranks <= top)
    ranks_from_1 = np.maximum(ranks, 1)
    gains = (is_hit * 1.0, is_hit / np.log2(ranks_from_1 + 1), (ranks > 0) / ranks_from_1)
    return [np.rint(gain * _UNIT).astype(np.int64) for gain in gains]


@spread.task
def _rank_span(
    ranking: tuple["EventRanker", Sequence[Segmentation]], span: range
) -> Iterator[tuple["Ranked", list[Members]]]:
    ranker, segmentations = ranking
    locate = ranker.events.dataset.source.locate
    for chunk, examples, ranked in ranker.rank(span, _columns_of(segmentations)):
        yield ranked, [segmentation.assign(chunk, examples, locate) for segmentation in segmentations]


def _columns_of(segmentations: Sequence[Segmentation]) -> list[str]:
    return [column for segmentation in segmentations for column in segmentation.columns]
