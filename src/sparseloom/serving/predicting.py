"""POST /v1/predict."""

import json
from typing import Any

import numpy as np

from sparseloom.arrays import Floats
from sparseloom.data.examples import Examples, rebatch
from sparseloom.data.predictions import prediction_names
from sparseloom.data.schema import Schema
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.predictor import Predictor
from sparseloom.serving.encoding import Encoder
from sparseloom.serving.limits import BadRequest, Limits
from sparseloom.serving.request_scanner import MIN_SCANNED_BYTES, RequestReader
from sparseloom.store.backend import RowReader

_IDS_AT_ONCE = 1 << 18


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
        self._predictor = Predictor(runtime, rows)
        self._predictor.load_weights()
        self._warm_up()

    def _warm_up(self) -> None:
        """Take every path once, as kernels and PyTorch are slow the first time. It also shows that the model works."""
        self._score_blanks(1, body_bytes=0)
        self._score_blanks(self._slice_size + 1, body_bytes=MIN_SCANNED_BYTES)

    def _score_blanks(self, num_instances: int, body_bytes: int) -> None:
        request = {"context": dict.fromkeys(self._encoder.columns), "instances": [{}] * num_instances}
        body = json.dumps(request).encode().ljust(body_bytes)
        instances = self._reader.read(body, Limits(instances=num_instances, ids=2**31))
        self._score(self._encoder.encode(instances))

    def describe(self) -> dict[str, Any]:
        """Return its part of the answer to GET /v1/model, which is blank, as it has no catalogue."""
        return dict.fromkeys(["items", "search", "agreement"])

    def answer(self, body: bytes, limits: Limits) -> dict[str, Any]:
        """Return the answer without its checkpoint, or raise `BadRequest`."""
        instances = self._reader.read(body, limits)
        if not len(instances):
            return {"predictions": []}

        values = self._score(self._encoder.encode(instances))  # [instances, labels]
        if not np.isfinite(values).all():
            instance = np.isfinite(values).all(axis=1).argmin()
            raise BadRequest(f"instances[{instance}]", "has no finite prediction. Check it for very large numbers")

        if len(self._output_names) == 1:
            predictions = values[:, 0].tolist()
        else:
            predictions = [dict(zip(self._output_names, outputs, strict=True)) for outputs in values.tolist()]
        return {"predictions": predictions}

    def _score(self, examples: Examples) -> Floats:
        """Return the predictions. Parts of whole slices give the same bits, and need only their own rows in memory."""
        if examples.num_ids <= _IDS_AT_ONCE:
            return self._predictor.outputs(examples).predictions
        parts = rebatch([examples], len(examples), self._slice_size, most_ids=_IDS_AT_ONCE)
        return np.concatenate([self._predictor.outputs(part).predictions for part in parts])
