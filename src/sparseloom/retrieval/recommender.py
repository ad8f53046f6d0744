"""Lists of items for users and for items. `recommend`, `similar`, `eval`, `serve` and `export` all go through here."""

from typing import NamedTuple, Protocol

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.data.schema import Schema
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.retrieval.embedding import UserTower, are_known, item_vectors
from sparseloom.retrieval.item_sets import NO_ITEM, ItemSets
from sparseloom.retrieval.popularity import Popularity
from sparseloom.retrieval.search import ExactSearch, Top
from sparseloom.retrieval.users import UserEncoder, Users
from sparseloom.runtime.towers import Towers


class Search(Protocol):
    """An `ExactSearch`, or an `ApproximateSearch`."""

    def top(self, queries: Floats, k: int, excluded: ItemSets) -> Top: ...


class Candidates(NamedTuple):
    """The items that may be in a list."""

    search: Search
    popularity: Popularity
    size: int
    indices: Ints | None = None
    """Their ascending places in the catalogue, unless they are all of it."""

    def similar(self, queries: Floats, k: int, excluded: ItemSets) -> Top:
        """Return the best items for each vector."""
        return self._in_catalogue(self.search.top(queries, k, self._among(excluded)))

    def popular(self, k: int, excluded: ItemSets) -> Top:
        """Return the most popular items for each set of excluded ones."""
        return self._in_catalogue(self.popularity.top(k, self._among(excluded)))

    def _among(self, excluded: ItemSets) -> ItemSets:
        return excluded if self.indices is None else excluded.among(self.indices)

    def _in_catalogue(self, top: Top) -> Top:
        if self.indices is None or not self.size:
            return top
        return Top(np.where(top.indices == NO_ITEM, NO_ITEM, self.indices[top.indices]), top.scores)


class Recommendations(NamedTuple):
    """A list for each of some users."""

    top: Top
    is_popular: Array
    """[users]: whether the user is unknown, and so is given the most popular items."""


class Recommender:
    """A two-tower model with the vectors of its whole catalogue. It never changes, and any thread may use it.

    Args:
        catalogue: The items.
        schema: The model's.
        towers: With their weights loaded.
        user_profiles: As `UserEncoder` takes them.
    """

    def __init__(self, catalogue: Catalogue, schema: Schema, towers: Towers, user_profiles: Catalogue | None) -> None:
        self.catalogue = catalogue
        self.encoder = UserEncoder(schema, user_profiles)
        self.user_tower = UserTower(schema, towers)
        self.item_vectors = item_vectors(catalogue, schema, towers)
        self.exact = ExactSearch(self.item_vectors)
        self.all_items = Candidates(self.exact, Popularity(catalogue.counts), catalogue.size)
        self._num_events = float(catalogue.counts.sum())

    def only(self, allowed: Ids) -> Candidates:
        """Return those of some items that the catalogue has. Their scores are what they would be among all."""
        indices = np.unique(self.catalogue.indices_of(allowed))
        indices = indices[indices != NO_ITEM]
        popularity = Popularity(self.catalogue.counts[indices], total=self._num_events)
        return Candidates(ExactSearch(self.item_vectors[indices]), popularity, len(indices), indices)

    def has_learnt(self, items: Ints) -> Array:
        """Mark the items that have a vector. The others have no feature, and training has met none of them."""
        return are_known(self.item_vectors[items])

    def recommend(self, users: Users, k: int, candidates: Candidates, include_seen: bool) -> Recommendations:
        """Return each user's `k` best candidates, or all if there are fewer."""
        vectors = self.user_tower.vectors(users.examples)
        is_known = are_known(vectors)
        is_popular = ~is_known
        num_users = len(vectors)
        excluded = ItemSets.empty(num_users) if include_seen else self.catalogue.sets_of(users.seen)
        k = min(k, candidates.size)
        top = Top(np.full((num_users, k), NO_ITEM), np.full((num_users, k), -np.inf, np.float32))

        if k and is_popular.any():
            top.indices[is_popular], top.scores[is_popular] = candidates.popular(k, excluded.take(is_popular))
        if k and is_known.any():
            nearest = candidates.similar(vectors[is_known], k, excluded.take(is_known))
            top.indices[is_known], top.scores[is_known] = nearest
        return Recommendations(top, is_popular)

    def similar(self, items: Ints, k: int, candidates: Candidates) -> Top:
        """Return the `k` candidates that are nearest to each of some items, without the item itself."""
        themselves = ItemSets(np.arange(len(items) + 1), np.array(items, np.int64))
        return candidates.similar(self.item_vectors[items], k, themselves)
