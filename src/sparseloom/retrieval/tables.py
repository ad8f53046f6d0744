"""Lists of items as tables, with a row for each item of each list."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from sparseloom.data.formats.chunks import Chunk, in_parts
from sparseloom.retrieval.item_sets import NO_ITEM
from sparseloom.retrieval.recommender import Recommendations, Recommender
from sparseloom.retrieval.search import Top

_MOST_LISTS_AT_ONCE = 2048
_MOST_ROWS_AT_ONCE = 1 << 20


def lists_at_once(k: int) -> int:
    """Return how many lists of this length to make at a time, so that memory stays bounded."""
    return max(min(_MOST_LISTS_AT_ONCE, _MOST_ROWS_AT_ONCE // max(k, 1)), 1)


def in_batches(chunks: Iterable[Chunk], k: int) -> Iterator[Chunk]:
    """Yield the same rows, as many at a time as `lists_at_once` says."""
    return in_parts(chunks, lists_at_once(k))


def of_recommendations(recommender: Recommender, users: pa.Array, lists: Recommendations) -> pa.Table:
    """Return the columns USER, `rank`, ITEM, `score` and `popular`, with the log's names for the user and the item."""
    retrieval = recommender.encoder.retrieval
    rank, score, popular = names_beside([retrieval.user, retrieval.item], ["rank", "score", "popular"])
    is_popular = np.repeat(lists.is_popular, (lists.top.indices != NO_ITEM).sum(axis=1))
    columns = [*_columns(recommender, users, lists.top), pa.array(is_popular)]
    return pa.table(columns, names=[retrieval.user, rank, retrieval.item, score, popular])


def no_recommendations(recommender: Recommender) -> pa.Table:
    """Return the same columns without a row."""
    nothing = Top(np.zeros((0, 0), np.int64), np.zeros((0, 0), np.float32))
    return of_recommendations(recommender, pa.array([], pa.string()), Recommendations(nothing, np.zeros(0, bool)))


def of_similar_items(recommender: Recommender, items: pa.Array, top: Top) -> pa.Table:
    """Return the columns `similar_to`, `rank`, ITEM and `score`, with the log's name for the item."""
    item = recommender.encoder.retrieval.item
    similar_to, rank, score = names_beside([item], ["similar_to", "rank", "score"])
    return pa.table(_columns(recommender, items, top), names=[similar_to, rank, item, score])


def _columns(recommender: Recommender, queries: pa.Array, top: Top) -> list[pa.Array]:
    lists, places = np.nonzero(top.indices != NO_ITEM)
    items = recommender.catalogue.items.take(top.indices[lists, places])
    return [queries.take(lists), pa.array(places + 1), items, pa.array(top.scores[lists, places])]


def names_beside(users_names: list[str], names: list[str]) -> list[str]:
    """Return our names for some columns. One that a column of the user's has too gets an underscore."""
    free = []
    for name in names:
        while name in users_names:
            name += "_"
        free.append(name)
    return free
