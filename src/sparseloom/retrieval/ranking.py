"""Where the items of some events stand among the whole catalogue, in the lists that their users would be given."""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.data.cells.ids import Bags
from sparseloom.retrieval import DEFAULT_TOP
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.retrieval.embedding import are_known
from sparseloom.retrieval.item_sets import NO_ITEM, ItemSets
from sparseloom.retrieval.popularity import Popularity
from sparseloom.retrieval.search import ExactSearch

_RECENT_SHOWN = 5


class Ranked(NamedTuple):
    """Some events. Each array begins with [events]; ranks count from 1, or are `NOT_RANKED`."""

    targets: Ints
    """The index of each one's item, or `NO_ITEM`."""
    ranks: Ints
    popularity_ranks: Ints
    history_lengths: Ints
    """How many of the catalogue's items the user had seen."""
    recent: Ints
    """[events, a few]: the last of those, oldest first, after any `NO_ITEM`."""
    top: Ints
    """[events, top]: what the user would be given."""


class Ranker:
    """Ranks as `recommend` does: without the seen items, and by popularity for an unknown user.

    Args:
        catalogue: The items.
        vectors: [items, dim]: theirs.
        top: The length of a list.
        counts: The items' popularity, if not the catalogue's. It mustn't count the events that are to be ranked.
        include_seen: Whether an item that the user has seen may be recommended. If not, such an event is a miss.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        vectors: Floats,
        *,
        top: int = DEFAULT_TOP,
        counts: Array | None = None,
        include_seen: bool = False,
    ) -> None:
        self._catalogue = catalogue
        self._search = ExactSearch(vectors)
        self._popularity = Popularity(catalogue.counts if counts is None else counts)
        self._top = top
        self._include_seen = include_seen

    def rank(self, user_vectors: Floats, items: Ids, seen: Bags, recent: Bags) -> Ranked:
        """Rank some events' items. Each one's user had `seen` some before, and a `UserTower` has read the `recent`."""
        targets = self._catalogue.indices_of(items)
        seen_sets = self._catalogue.sets_of(seen)
        excluded = ItemSets.empty(len(items)) if self._include_seen else seen_sets
        top, ranks = self._search.top_and_ranks(user_vectors, self._top, excluded, targets)
        popularity_ranks = self._popularity.ranks(excluded, targets)

        is_popular = ~are_known(user_vectors)
        ranks[is_popular] = popularity_ranks[is_popular]
        top.indices[is_popular] = self._popularity.top(self._top, excluded.take(is_popular)).indices
        return Ranked(
            targets=targets,
            ranks=ranks,
            popularity_ranks=popularity_ranks,
            history_lengths=seen_sets.lengths,
            recent=self._as_grid(recent.newest(_RECENT_SHOWN)),
            top=top.indices,
        )

    def _as_grid(self, recent: Bags) -> Ints:
        grid = np.full((len(recent.lengths), _RECENT_SHOWN), NO_ITEM)
        is_filled = np.arange(_RECENT_SHOWN, 0, -1) <= recent.lengths[:, None]
        grid[is_filled] = self._catalogue.indices_of(recent.ids)
        return grid
