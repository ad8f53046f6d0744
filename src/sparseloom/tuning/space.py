"""What a search may change, and the settings that each point of it stands for. A flag that was given is held fixed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sparseloom.config import defaults, derived
from sparseloom.config.job import Job
from sparseloom.errors import InputError
from sparseloom.models.catalog import BUILT_IN
from sparseloom.training.prepare import PreparedData
from sparseloom.training.trials import Cross, Point

_MODELS = ("fm", "deepfm", "ffm", "lr")
"""In the order in which they are first tried."""
_MOST_FFM_FEATURES = 24  # Its rows and its time grow with their square.
_RANGES: dict[str, tuple[float, float]] = {
    "dim_doublings": (-1, 2),
    "lr_factor": (0.16, 15.625),
    "dense_lr_factor": (1 / 9, 9.0),
    "l2_factor": (1 / 64, 64.0),
}


class Space:
    """The points of one search.

    With default settings of `--dim 16 --lr 0.04 --l2 0.004`, and two proposed crosses:

        Point(model="fm", dim_doublings=1, lr_factor=2.5, crosses=1)
        {"model": "fm", "dim": 32, "lr": 0.1, "l2": 0.004, "cross": [["month", "day"]]}

    Args:
        flags: The settings that were given.
        prepared: The data, with a job in which every open choice is still open.
        has_valid: Whether the search has --valid.
        crosses: Those that have been proposed.
    """

    def __init__(self, flags: Job, prepared: PreparedData, has_valid: bool, crosses: Sequence[Cross]) -> None:
        self._flags = flags
        self._prepared = prepared
        self._has_valid = has_valid
        self._settings: dict[Point, dict[str, Any]] = {}
        self.crosses = crosses
        self.start = Point(model=self._resolved({}).model)
        """What `train` would do."""
        self.models = self._models()
        self.ranges = {name: bounds for name, bounds in _RANGES.items() if self._is_open(name)}
        """The bounds of each number of a `Point` that may change."""
        if crosses:
            self.ranges["crosses"] = (0, len(crosses))

    def settings_of(self, point: Point) -> dict[str, Any]:
        """Return the keywords that `train` would be given for a point, beside the search's own flags."""
        if point not in self._settings:
            self._settings[point] = self._work_out(point)
        return self._settings[point]

    def _work_out(self, point: Point) -> dict[str, Any]:
        built_in = BUILT_IN.get(point.model)
        settings: dict[str, Any] = {"model": point.model}
        if point.crosses:
            settings["cross"] = [list(cross.columns) for cross in self.crosses[: point.crosses]]
        if "dim_doublings" in self.ranges and built_in and not built_in.dim:
            settings["dim"] = max(round(self._resolved(settings).dim * 2.0**point.dim_doublings), 2)

        usual = self._resolved(settings)
        assert usual.optimizer is not None
        assert usual.dense_optimizer is not None
        if "lr_factor" in self.ranges:
            settings["lr"] = _scaled(usual.optimizer["lr"], point.lr_factor)
        has_layers = built_in is None or built_in.hidden is not None
        if "dense_lr_factor" in self.ranges and has_layers:
            settings["dense_lr"] = _scaled(usual.dense_optimizer["lr"], point.dense_lr_factor)
        if "l2_factor" in self.ranges and usual.l2:
            settings["l2"] = _scaled(usual.l2, point.l2_factor)
        return settings

    def _resolved(self, settings: dict[str, Any]) -> Job:
        prepared = with_settings(self._prepared, settings)
        assert prepared.dataset is not None
        examples = len(prepared.dataset)
        return defaults.resolve(prepared.job, prepared.schema, prepared.surveyed_rows, examples, self._has_valid)

    def _is_open(self, name: str) -> bool:
        flags = self._flags
        if name == "lr_factor":
            return flags.lr is None and "lr" not in (flags.optimizer or {})
        if name == "dense_lr_factor":
            return flags.dense_lr is None and "lr" not in (flags.dense_optimizer or {})
        if name == "l2_factor":
            return flags.l2 is None
        has_dim = "dim" in flags.model_fields_set or any(column.dim for column in flags.columns.values())
        return not has_dim and self.start.model in BUILT_IN  # A module of the user's may count on its dim.

    def _models(self) -> list[str]:
        """Return the default model, and each other that suits the data and the flags."""
        usual = self.start.model
        if "model" in self._flags.model_fields_set or len(self._prepared.schema.labels) != 1:
            return [usual]
        candidates = [name for name in _MODELS if name in BUILT_IN]
        if "ffm" in candidates and len(self._prepared.schema.features) + len(self.crosses) > _MOST_FFM_FEATURES:
            candidates.remove("ffm")
        if self._has_history_of_a_candidate():
            candidates.append("din")
        return list(dict.fromkeys([*filter(self._can_use, candidates), usual]))

    def _has_history_of_a_candidate(self) -> bool:
        columns = self._prepared.job.columns
        id_tables = {column.table or name for name, column in columns.items() if column.role == "categorical"}
        return any(column.role == "sequence" and column.table in id_tables for column in columns.values())

    def _can_use(self, model: str) -> bool:
        try:
            defaults.refuse_unused(model, self._flags)
            self._resolved({"model": model})
        except InputError:
            return False
        return True


def with_settings(prepared: PreparedData, settings: dict[str, Any]) -> PreparedData:
    """Return the data as it would have been prepared with these further flags."""
    job = prepared.job.model_copy(update={name: value for name, value in settings.items() if name != "cross"})
    schema = prepared.schema
    if "cross" in settings:
        job, schema = derived.with_crosses(job, schema, settings["cross"])
    return replace(prepared, job=job, schema=schema)


def _scaled(default: float, factor: float) -> float:
    """Return a default times a factor, rounded, since users read it and may type it again."""
    return default if factor == 1 else float(f"{default * factor:.2g}")
