"""One checkpoint's model, as the routes use it."""

import json
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.ids import Bags, to_id
from sparseloom.errors import choices
from sparseloom.remote.snapshots import RemoteSnapshot
from sparseloom.runtime.base import ModelRuntime
from sparseloom.serving.limits import TOO_LARGE, BadRequest, Limits, bad_cell
from sparseloom.serving.pending import Pending
from sparseloom.serving.predicting import PredictRoute
from sparseloom.serving.requests import MAX_QUOTED_LENGTH, list_field, parse_body
from sparseloom.serving.traffic import Traffic
from sparseloom.serving.values import as_text
from sparseloom.store.reading import read_rows, table_names
from sparseloom.store.served_rows import ServedRows
from sparseloom.store.spec import WIDE
from sparseloom.training.state import RunState

if TYPE_CHECKING:
    from sparseloom.serving.recommending import RecommendRoute

_NOT_FOUND = 404

PendingAnswer = Pending[dict[str, Any]]
"""It may raise `BadRequest`. It keeps its model alive, so a reload leaves that one's rows alone."""


class LoadedModel:
    """A checkpoint that is ready to answer on any number of threads. It never changes, so an answer can't mix two.

    Args:
        state: The run's settings and schema, as the checkpoint has them.
        runtime: The model, whose weights are loaded here.
        rows: The checkpoint's rows, in this process or on read-only shards.
        exact: Whether a two-tower model scores every item for a request, however many there are.
    """

    def __init__(
        self, state: RunState, runtime: ModelRuntime, rows: ServedRows | RemoteSnapshot, *, exact: bool = False
    ) -> None:
        self.rows = rows
        self.manifest = rows.manifest
        self._job = state.job
        self._schema = state.encoding
        self._tables = table_names(rows)

        self._route: PredictRoute | RecommendRoute
        if self._schema.retrieval is None:
            self._route = PredictRoute(self._schema, runtime, rows)
        else:
            from sparseloom.serving import recommending

            self._route = recommending.RecommendRoute(state, runtime, rows, exact)
        self._warm_up_embeddings()

    def _warm_up_embeddings(self) -> None:
        table_by_dim = {self.rows.specs[name].dim: name for name in self._tables}
        for table in table_by_dim.values():
            self._embeddings(json.dumps({"table": table, "ids": [0]}).encode(), Limits())

    @property
    def traffic(self) -> Traffic | None:
        """What it has been asked to predict, and has answered. A two-tower model has none."""
        return self._route.traffic if isinstance(self._route, PredictRoute) else None

    def begin_predict(self, body: bytes, limits: Limits) -> PendingAnswer:
        """Begin the answer to POST /v1/predict, or raise `BadRequest`."""
        if not isinstance(self._route, PredictRoute):
            raise BadRequest("path", "is for a model with a label. This one lists items, at /v1/recommend", _NOT_FOUND)
        return self._route.begin(body, limits).then(self._with_checkpoint)

    def begin_recommend(self, body: bytes, limits: Limits) -> PendingAnswer:
        """Begin the answer to POST /v1/recommend, or raise `BadRequest`."""
        if isinstance(self._route, PredictRoute):
            fault = "is for a model that was trained with --user and --item. This one scores instances, at /v1/predict"
            raise BadRequest("path", fault, _NOT_FOUND)
        return Pending(partial(self._route.answer, body, limits), self._with_checkpoint)

    def begin_embeddings(self, body: bytes, limits: Limits) -> PendingAnswer:
        """Begin the answer to POST /v1/embeddings."""
        return Pending(partial(self._embeddings, body, limits), self._with_checkpoint)

    def _with_checkpoint(self, answer: dict[str, Any]) -> dict[str, Any]:
        return answer | {"checkpoint": self.manifest.id}

    def _embeddings(self, body: bytes, limits: Limits) -> dict[str, Any]:
        content = parse_body(body, ("table", "ids"), limits)
        table = self._checked_table(content.get("table"))
        values = list_field(content, "ids", "ids", limits)
        cells = [as_text(value, f"ids[{position}]") for position, value in enumerate(values)]
        dim = self.rows.specs[table].dim
        if len(cells) * dim > limits.ids:
            fault = f"have rows of {len(cells) * dim:,} values, and the limit is {limits.ids:,}. Split them"
            raise BadRequest("ids", fault, TOO_LARGE)

        bags = self._to_ids(table, pa.array(cells, pa.string()))
        has_id = bags.lengths > 0
        embeddings = np.zeros((len(cells), dim), np.float32)
        embeddings[has_id] = read_rows(self.rows, table, bags.ids)
        has_row = np.zeros(len(cells), bool)
        has_row[has_id] = self.rows.has(table, bags.ids)
        return {"embeddings": embeddings.tolist(), "found": has_row.tolist()}

    def _checked_table(self, table: object) -> str:
        if isinstance(table, str) and table in self._tables:
            return table
        given = table[:MAX_QUOTED_LENGTH] if isinstance(table, str) else ""
        suggestion = choices(given, self._tables).removesuffix(".")
        raise BadRequest("table", f"must name one of the model's tables. {suggestion}")

    def _to_ids(self, table: str, cells: pa.Array) -> Bags:
        """Return the cells' ids, by the rules of a column that reads the table."""
        column_by_table = {column.table or name: name for name, column in self._job.columns.items()}
        column = column_by_table.get(table.removesuffix(WIDE), table)
        try:
            return to_id(cells, self._schema.rules_of(column))
        except BadCell as error:
            raise bad_cell(error, cells, f"ids[{error.position}]") from None

    def describe(self) -> dict[str, Any]:
        """Return the model's part of the answer to GET /v1/model."""
        manifest = self.manifest
        roles: dict[str, str] = {self._schema.time.name: "time"} if self._schema.time else {}
        roles |= {feature.name: feature.role for feature in self._schema.features}
        return {
            "checkpoint": manifest.id,
            "step": manifest.step,
            "day": manifest.day,
            "fingerprint": manifest.fingerprint,
            "model": self._job.model,
            "labels": {label.name: label.task for label in self._schema.labels},
            "columns": {name: roles.get(name, "key") for name in self._route.columns},
            **self._route.describe(),
            "tables": {
                name: {"rows": manifest.tables[name].rows, "dim": self.rows.specs[name].dim} for name in self._tables
            },
        }
