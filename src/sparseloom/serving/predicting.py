"""POST /v1/predict."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.data.examples import Examples, rebatch
from sparseloom.data.predictions import prediction_names
from sparseloom.data.schema import Schema
from sparseloom.kernels import parallel
from sparseloom.kernels.embedding.unknown_ids import Tally
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.predictor import Predictor
from sparseloom.runtime.unknown_ids import UnknownIdFinder
from sparseloom.serving.encoding import MIN_SHARING_INSTANCES, Encoded, Encoder
from sparseloom.serving.limits import BadRequest, Limits
from sparseloom.serving.pending import Pending
from sparseloom.serving.request_scanner import MIN_SCANNED_BYTES, RequestReader
from sparseloom.serving.traffic import Traffic
from sparseloom.store.backend import RowReader

_IDS_AT_ONCE = 1 << 18

_Score = Callable[[], tuple[Floats, Tally]]
"""Returns some examples' predictions, and the tally of their ids."""


class PredictRoute:
    """Answers requests with one checkpoint's predictions.

    Args:
        schema: The checkpoint's encoding.
        runtime: Its model, whose weights are loaded here.
        rows: Its rows.
    """

    def __init__(self, schema: Schema, runtime: ModelRuntime, rows: RowReader) -> None:
        self._slice_size = runtime.config.slice_size
        self._output_names = prediction_names([label.name for label in schema.labels])
        self._encoder = Encoder(schema)
        self.columns = self._encoder.columns
        """Those that a request needs."""
        self._reader = RequestReader(self.columns, self._encoder.optional_columns)
        self._rows = rows
        self._unknown_ids = UnknownIdFinder(schema, runtime.config.inputs)
        self._predictor = Predictor(runtime, rows)
        self._predictor.load_weights()

        self.traffic = Traffic(schema, self._unknown_ids.columns)
        self._warm_up()
        self.traffic = Traffic(schema, self._unknown_ids.columns)  # Without the warm-up's requests.

    def _warm_up(self) -> None:
        """Take every path once, as kernels and PyTorch are slow the first time. It also shows that the model works."""
        blanks = dict.fromkeys(self._encoder.columns)
        self._try({"context": blanks, "instances": [{}]})
        self._try({"context": blanks, "instances": [{}] * MIN_SHARING_INSTANCES})
        self._try({"instances": [blanks, *[{}] * self._slice_size]}, body_bytes=MIN_SCANNED_BYTES)

    def _try(self, request: dict[str, Any], body_bytes: int = 0) -> None:
        body = json.dumps(request).encode().ljust(body_bytes)
        self.begin(body, Limits(instances=len(request["instances"]), ids=2**31))()

    def describe(self) -> dict[str, Any]:
        """Return its part of the answer to GET /v1/model, which is blank, as it has no catalogue."""
        return dict.fromkeys(["items", "search", "agreement"])

    def begin(self, body: bytes, limits: Limits) -> Pending[dict[str, Any]]:
        """Do all that comes before the forward pass, and return what gives the answer, without its checkpoint."""
        instances = self._reader.read(body, limits)
        if not len(instances):
            keys = ["predictions", "unknown"] if instances.include_unknown else ["predictions"]
            return Pending(lambda: {key: [] for key in keys})
        encoded = self._encoder.encode(instances)
        score = self._begin_scoring(encoded, by_example=instances.include_unknown)
        return Pending(score, partial(self._conclude, encoded.examples, instances.include_unknown))

    def _conclude(self, examples: Examples, include_unknown: bool, scored: tuple[Floats, Tally]) -> dict[str, Any]:
        values, tally = scored  # [instances, labels]
        if not np.isfinite(values).all():
            instance = np.isfinite(values).all(axis=1).argmin()
            raise BadRequest(f"instances[{instance}]", "has no finite prediction. Check it for very large numbers")
        self.traffic.add(examples, tally, values)

        if len(self._output_names) == 1:
            predictions = values[:, 0].tolist()
        else:
            predictions = [dict(zip(self._output_names, outputs, strict=True)) for outputs in values.tolist()]
        if include_unknown:
            return {"predictions": predictions, "unknown": self._unknown_ids.names(tally.has_unknown)}
        return {"predictions": predictions}

    def _begin_scoring(self, encoded: Encoded, by_example: bool) -> _Score:
        examples, is_shared = encoded
        if examples.num_ids <= _IDS_AT_ONCE:
            return self._begin_part(examples, is_shared, by_example)
        return partial(self._score_in_parts, examples, is_shared, by_example)

    def _score_in_parts(self, examples: Examples, is_shared: Array | None, by_example: bool) -> tuple[Floats, Tally]:
        """Parts of whole slices give the same bits, and need only their own rows in memory."""
        parts = rebatch([examples], len(examples), self._slice_size, most_ids=_IDS_AT_ONCE)
        values, tallies = zip(*(self._begin_part(part, is_shared, by_example)() for part in parts), strict=True)
        num_ids, num_unknown, has_unknown = zip(*tallies, strict=True)
        tally = Tally(np.sum(num_ids, axis=0), np.sum(num_unknown, axis=0), np.hstack(has_unknown))
        return np.concatenate(values), tally

    def _begin_part(self, examples: Examples, is_shared: Array | None, by_example: bool) -> _Score:
        # One slice is computed on one thread, and waking others for its ids alone would only slow other requests.
        num_threads = 1 if len(examples) <= self._slice_size else None
        with parallel.limit(num_threads):
            slices = self._predictor.plan(examples, is_shared)
            rows, tally = self._unknown_ids.pull(self._rows, slices, by_example=by_example)
            forward = self._predictor.model.begin_outputs(rows, slices)

        def score() -> tuple[Floats, Tally]:
            with parallel.limit(num_threads):
                return forward().predictions, tally

        return score
