"""POST /v1/recommend."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.arrays import Ids
from sparseloom.data.bad_rows import BadCell, BadRows
from sparseloom.data.cells.arrow_text import as_large_text
from sparseloom.data.formats.chunks import Chunk
from sparseloom.inference.recommending import recommender_of
from sparseloom.retrieval import DEFAULT_TOP
from sparseloom.retrieval.item_sets import NO_ITEM
from sparseloom.retrieval.recommender import Candidates
from sparseloom.retrieval.users import Users
from sparseloom.runtime.base import ModelRuntime
from sparseloom.serving.limits import TOO_LARGE, BadRequest, IdBudget, Limits, bad_cell
from sparseloom.serving.requests import parse_body, respell, switch
from sparseloom.serving.values import TEXT, ListReader, as_cells, as_text
from sparseloom.store.backend import RowReader
from sparseloom.training.state import RunState

MOST_ITEMS_SEARCHED_EXACTLY = 100_000
"""Up to here, scoring every item takes some milliseconds."""

_FIELDS = ("context", "top", "allowed", "include_seen", "include_vector")
_SAMPLE_USERS = 128
_MOST_DIGITS = 18


class RecommendRoute:
    """Answers requests with one checkpoint's lists.

    Args:
        state: The checkpoint's run.
        runtime: Its model, whose weights are loaded here.
        rows: Its rows.
        exact: Whether to score every item, however many there are.
    """

    def __init__(self, state: RunState, runtime: ModelRuntime, rows: RowReader, exact: bool) -> None:
        self._recommender = recommender = recommender_of(state, runtime, rows)
        self._retrieval = recommender.encoder.retrieval
        self.columns = recommender.encoder.user_columns
        """Those that a context may have."""
        self._list_features = {each.column: each for each in state.encoding.column_features if each.is_list}

        self._all_items = recommender.all_items
        self._agreement: float | None = None
        """If the search is approximate, the share of the exact top 10 that it finds for a sample of the users."""
        if recommender.catalogue.size > MOST_ITEMS_SEARCHED_EXACTLY and not exact:
            self._index_items()
        self._warm_up()

    def _index_items(self) -> None:
        """Search approximately, if Faiss is installed and that finds nearly all that exact search does."""
        recommender = self._recommender
        try:
            from sparseloom.retrieval.approximate import LEAST_AGREEMENT, ApproximateSearch
        except ImportError as error:
            notices.warn(f"Each request scores all {recommender.catalogue.size:,} items. {error}")
            return

        users = self._encode({self._retrieval.user: pa.array(recommender.encoder.history.users(_SAMPLE_USERS))})
        if not len(users.examples):
            return
        search = ApproximateSearch(recommender.exact, recommender.user_tower.vectors(users.examples))
        if search.agreement < LEAST_AGREEMENT:
            notices.note(f"An index would find only {search.agreement:.0%} of the best items, so search is exact.")
            return
        self._all_items = self._all_items._replace(search=search)
        self._agreement = search.agreement

    def _warm_up(self) -> None:
        """Take every path once, as kernels are slow the first time. It also shows that the model works."""
        items = _as_json(self._recommender.catalogue.items[:1])
        blanks = dict.fromkeys(self.columns)
        for context in (blanks | {self._retrieval.user: "0"}, blanks | {self._retrieval.history: items}):
            self.answer(json.dumps({"context": context}).encode(), Limits())

    def describe(self) -> dict[str, Any]:
        """Return its part of the answer to GET /v1/model."""
        search = "exact" if self._agreement is None else "approximate"
        return {"items": self._recommender.catalogue.size, "search": search, "agreement": self._agreement}

    def answer(self, body: bytes, limits: Limits) -> dict[str, Any]:
        """Return the answer without its checkpoint, or raise `BadRequest`."""
        recommender = self._recommender
        content = parse_body(body, _FIELDS, limits)
        include_seen = switch(content, "include_seen")
        include_vector = switch(content, "include_vector")
        user = self._user(content.get("context"), limits)
        candidates = self._all_items
        if content.get("allowed") is not None:
            candidates = recommender.only(self._allowed_ids(content["allowed"]))

        lists = recommender.recommend(user, _top(content, candidates, limits), candidates, include_seen)
        is_item = lists.top.indices[0] != NO_ITEM
        answer = {
            "items": _as_json(recommender.catalogue.items.take(lists.top.indices[0, is_item])),
            "scores": lists.top.scores[0, is_item].tolist(),
            "popular": bool(lists.is_popular[0]),
        }
        if include_vector:
            answer["vector"] = None if answer["popular"] else recommender.user_tower.vectors(user.examples)[0].tolist()
        return answer

    def _user(self, context: Any, limits: Limits) -> Users:
        retrieval = self._retrieval
        ways = f'"{retrieval.user}", or with someone\'s recent items as "{retrieval.history}"'
        if not isinstance(context, dict):
            raise BadRequest("context", f"must be an object with {ways}")
        context = respell(context, frozenset([*self.columns, retrieval.item]))
        items = context.pop(retrieval.item, None)
        if isinstance(items, list):  # They can only be someone's recent items.
            context.setdefault(retrieval.history, items)
        if retrieval.user not in context and retrieval.history not in context:
            raise BadRequest(
                f"context.{retrieval.user}", f"is missing. Send a context with {ways}. For no one, send null"
            )

        budget = IdBudget(limits, "context")
        cells = {name: self._cell(name, value, budget) for name, value in context.items()}
        try:
            return self._encode(cells)
        except BadRows:
            raise self._refusal(cells) from None

    def _cell(self, name: str, value: Any, budget: IdBudget) -> pa.Array:
        field = f"context.{name}"
        if name in self._list_features:
            return ListReader(self._list_features[name], lambda _: field, budget.spend).from_values([value])
        return pa.array([as_text(value, field)], TEXT)

    def _encode(self, cells: dict[str, pa.Array]) -> Users:
        batch = pa.record_batch(cells)
        return self._recommender.encoder.users(Chunk(batch, np.arange(len(batch))), lambda _: "context")

    def _refusal(self, cells: dict[str, pa.Array]) -> BadRequest:
        """Return the refusal of the first value that is bad by itself."""
        for name, cell in cells.items():
            try:
                self._encode({name: cell})
            except BadRows as error:
                cause: BaseException | None = error
                while cause is not None:  # It was raised for a bad cell, and perhaps reworded since.
                    if isinstance(cause, BadCell):
                        return bad_cell(cause, cell, f"context.{name}")
                    cause = cause.__context__
        return BadRequest("context", "has a value that the model can't read")

    def _allowed_ids(self, values: Any) -> Ids:
        if not isinstance(values, list):
            raise BadRequest("allowed", "must be a list of items")
        cells = as_cells(values, (f"allowed[{place}]" for place in range(len(values))))
        try:
            return self._recommender.encoder.history.item_ids(cells).as_bags().ids
        except BadCell as error:
            raise bad_cell(error, cells, f"allowed[{error.position}]") from None


def _top(content: dict[str, Any], candidates: Candidates, limits: Limits) -> int:
    """Return the length of the list. Numbers are still text."""
    given = content.get("top")
    if given is None:
        return min(DEFAULT_TOP, candidates.size, limits.instances)
    is_count = isinstance(given, str) and given.isascii() and given.isdigit() and len(given) <= _MOST_DIGITS
    if not is_count or not int(given):
        raise BadRequest("top", "must be a whole number of at least 1")
    top = min(int(given), candidates.size)
    if top > limits.instances:
        raise BadRequest("top", f"is {int(given):,}, and the limit is {limits.instances:,}", TOO_LARGE)
    return top


def _as_json(items: pa.Array) -> list[Any]:
    """Return items as JSON's values: numbers if the log stored them so, and else text. Bytes are in hexadecimal."""
    if pa.types.is_integer(items.type) or pa.types.is_floating(items.type):
        return list(items.to_pylist())
    if items.type == pa.large_binary():
        return [item.hex() for item in items.to_pylist()]
    return list(as_large_text(items).to_pylist())
