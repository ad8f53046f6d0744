"""Recall, NDCG and MRR. They are worked out from counts of ranks, so no order or division of the events shows."""

import math

import numpy as np

from sparseloom.arrays import Ints
from sparseloom.data.bad_rows import shown
from sparseloom.retrieval import DEFAULT_TOP
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.retrieval.item_sets import NO_ITEM
from sparseloom.retrieval.ranking import Ranked
from sparseloom.retrieval.search import NOT_RANKED
from sparseloom.runtime.diagnostics import ExampleList, HistoryGroup, RankingDiagnostics
from sparseloom.runtime.metrics import Scores

_SHORTEST_HISTORIES = np.array([0, 1, 2, 3, 5, 10, 20, 50, 100, 200, 500])
"""Of each group of users that is scored by itself."""


class RankingMetrics:
    """Adds up the metrics of events, each of which has one right item. One that isn't ranked counts as a miss."""

    def __init__(self, catalogue: Catalogue, top: int = DEFAULT_TOP) -> None:
        self.examples = 0
        self._catalogue = catalogue
        self._top = top
        self._model = _RankCounts(catalogue.size, top)
        self._popularity = _RankCounts(catalogue.size, top)
        self._group_sizes = np.zeros(len(_SHORTEST_HISTORIES), np.int64)
        self._is_recommended = np.zeros(catalogue.size, bool)
        self._unknown_items = 0
        self._first_of_group: dict[int, ExampleList] = {}

    def add(self, ranked: Ranked) -> None:
        groups = np.searchsorted(_SHORTEST_HISTORIES, ranked.history_lengths, side="right") - 1
        self.examples += len(groups)
        self._model.add(ranked.ranks, groups)
        self._popularity.add(ranked.popularity_ranks, groups)
        self._group_sizes += np.bincount(groups, minlength=len(_SHORTEST_HISTORIES))
        self._is_recommended[ranked.top[ranked.top != NO_ITEM]] = True
        self._unknown_items += int(np.count_nonzero(ranked.targets == NO_ITEM))

        for group, event in zip(*np.unique(groups, return_index=True), strict=True):
            if group not in self._first_of_group:
                self._first_of_group[int(group)] = self._example(ranked, int(event))

    def scores(self) -> Scores:
        """Return the model's metrics, popularity's, and the share of the catalogue that is in any list."""
        scores: Scores = {"examples": self.examples}
        for prefix, counts in (("", self._model), ("popularity_", self._popularity)):
            hits = counts.in_top.sum(axis=0)
            scores[f"{prefix}recall@{self._top}"] = self._mean(int(hits.sum()))
            scores[f"{prefix}ndcg@{self._top}"] = self._mean(_discounted_gain(hits))
            scores[f"{prefix}mrr"] = self._mean(counts.sum_reciprocal_ranks())
        scores[f"coverage@{self._top}"] = float(self._is_recommended.mean())
        return scores

    def diagnostics(self) -> RankingDiagnostics:
        return RankingDiagnostics(
            top=self._top,
            items=self._catalogue.size,
            recommended_items=int(self._is_recommended.sum()),
            unknown_items=self._unknown_items,
            seen_items=int(self._model.by_rank[NOT_RANKED]) - self._unknown_items,
            by_history=[self._history_group(group) for group in np.flatnonzero(self._group_sizes).tolist()],
            examples=[self._first_of_group[group] for group in sorted(self._first_of_group)],
        )

    def _mean(self, total: float) -> float | None:
        return total / self.examples if self.examples else None

    def _history_group(self, group: int) -> HistoryGroup:
        examples = int(self._group_sizes[group])
        is_last = group + 1 == len(_SHORTEST_HISTORIES)
        return HistoryGroup(
            shortest=int(_SHORTEST_HISTORIES[group]),
            longest=None if is_last else int(_SHORTEST_HISTORIES[group + 1]) - 1,
            examples=examples,
            recall=int(self._model.in_top[group].sum()) / examples,
            ndcg=_discounted_gain(self._model.in_top[group]) / examples,
            popularity_recall=int(self._popularity.in_top[group].sum()) / examples,
        )

    def _example(self, ranked: Ranked, event: int) -> ExampleList:
        return ExampleList(
            recent=self._written(ranked.recent[event]),
            recommended=self._written(ranked.top[event, :DEFAULT_TOP]),
            target="".join(self._written(ranked.targets[event : event + 1])),
            rank=int(ranked.ranks[event]),
        )

    def _written(self, indices: Ints) -> list[str]:
        return [shown(item) for item in self._catalogue.items.take(indices[indices != NO_ITEM])]


class _RankCounts:
    """How many events have had each rank."""

    def __init__(self, num_items: int, top: int) -> None:
        self.by_rank = np.zeros(num_items + 1, np.int64)
        self.in_top = np.zeros((len(_SHORTEST_HISTORIES), min(top, num_items)), np.int64)
        """By the group of the user's history, and then by the rank less one."""

    def add(self, ranks: Ints, groups: Ints) -> None:
        np.add.at(self.by_rank, ranks, 1)
        is_hit = (ranks != NOT_RANKED) & (ranks <= self.in_top.shape[1])
        np.add.at(self.in_top, (groups[is_hit], ranks[is_hit] - 1), 1)

    def sum_reciprocal_ranks(self) -> float:
        ranks = np.flatnonzero(self.by_rank[1:]) + 1
        return math.fsum(self.by_rank[ranks] / ranks)


def _discounted_gain(hits: Ints) -> float:
    """Return the sum of 1 / log2(rank + 1), from the numbers of events with the ranks 1, 2 and so on."""
    return math.fsum(int(hits[place]) / math.log2(place + 2) for place in np.flatnonzero(hits).tolist())
