"""What a search may change, and the settings that each point of it stands for. A flag that was given is held fixed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sparseloom.config import defaults, derived
from sparseloom.config.job import Job
from sparseloom.errors import InputError
from sparseloom.models.catalog import BUILT_IN, is_built_in
from sparseloom.training.inputs.prepare import PreparedData
from sparseloom.training.trials import Cross, Point

_FIRST_MODELS = ("deepfm", "fm", "ffm", "lr")
_LATER_MODELS = ("dcnv2",)
"""Only a long search comes to these."""
_MOST_FFM_FEATURES = 40  # Its rows and its time grow with their square.
_LARGEST_DIM = 256


class _Axis(NamedTuple):
    """One number of a `Point`. A factor is multiplied by its step, and a whole number has it added."""

    low: float
    high: float
    step: float


_AXES = {
    "lr_factor": _Axis(0.16, 15.625, step=2.5),
    "l2_factor": _Axis(1 / 64, 64.0, step=4.0),
    "dense_lr_factor": _Axis(1 / 9, 9.0, step=3.0),
    "dim_doublings": _Axis(-1, 2, step=1),
}
_CROSSES_PER_STEP = 2


class Region(NamedTuple):
    """A box of points."""

    models: Sequence[str]
    bounds: dict[str, tuple[float, float]]
    """Of each number of a `Point` that may change."""

    def has(self, point: Point) -> bool:
        is_within = all(low <= getattr(point, name) <= high for name, (low, high) in self.bounds.items())
        return is_within and point.model in self.models


class Space:
    """The points of one search.

    With default settings of `--dim 16 --lr 0.04 --l2 0.004`, and two proposed crosses:

        Point(model="fm", dim_doublings=1, lr_factor=2.5, crosses=1)
        {"model": "fm", "dim": 32, "lr": 0.1, "l2": 0.004, "cross": [["month", "day"]]}

    Args:
        flags: The settings that were given.
        prepared: The data, with a job in which every open choice is still open.
        usual: The job that `train` would make of them.
        crosses: Those that have been proposed.
    """

    def __init__(self, flags: Job, prepared: PreparedData, usual: Job, crosses: Sequence[Cross]) -> None:
        self._flags = flags
        self._prepared = prepared
        self._usual = usual
        self._settings: dict[Point, dict[str, Any]] = {}
        self.crosses = crosses
        self.start = Point(model=usual.model)
        """What `train` would do."""
        self._axes = {name: axis for name, axis in _AXES.items() if self._is_open(name)}
        if crosses:
            self._axes["crosses"] = _Axis(0, len(crosses), step=_CROSSES_PER_STEP)

        bounds = {name: (axis.low, axis.high) for name, axis in self._axes.items()}
        self.whole = Region(self._models(), bounds)
        self.first_models = [name for name in self.whole.models if name == usual.model or name not in _LATER_MODELS]
        """Those that every search tries, in order."""

    def moved(self, point: Point, name: str, steps: int) -> float:
        """Return one of a point's numbers after some steps up or down, as far as the space goes."""
        low, high, step = self._axes[name]
        value: float = getattr(point, name)
        moved = value + steps * step if isinstance(step, int) else value * step**steps
        return min(max(moved, low), high)

    def around(self, point: Point, reach: int, models: Sequence[str]) -> Region:
        """Return the region within some steps of a point."""
        bounds = {name: (self.moved(point, name, -reach), self.moved(point, name, reach)) for name in self._axes}
        return Region(models, bounds)

    def settings_of(self, point: Point) -> dict[str, Any]:
        """Return the keywords that `train` would be given for a point, beside the search's own flags."""
        if point not in self._settings:
            self._settings[point] = self._work_out(point)
        return self._settings[point]

    def _work_out(self, point: Point) -> dict[str, Any]:
        built_in = BUILT_IN.get(point.model)
        settings = self._with_crosses(point.model, point.crosses)
        usual = self._resolved(settings)
        if "dim_doublings" in self._axes and not (built_in and built_in.dim):
            settings["dim"] = min(max(round(usual.dim * 2.0**point.dim_doublings), 2), _LARGEST_DIM)

        assert usual.optimizer is not None
        assert usual.dense_optimizer is not None
        if "lr_factor" in self._axes:
            settings["lr"] = _scaled(usual.optimizer["lr"], point.lr_factor)
        has_layers = bool(usual.hidden) or not is_built_in(point.model)
        if "dense_lr_factor" in self._axes and has_layers:
            settings["dense_lr"] = _scaled(usual.dense_optimizer["lr"], point.dense_lr_factor)
        if "l2_factor" in self._axes and usual.l2:
            settings["l2"] = _scaled(usual.l2, point.l2_factor)
        return settings

    def _with_crosses(self, model: str, count: int) -> dict[str, Any]:
        crosses = [list(cross.columns) for cross in self.crosses[:count]]
        return {"model": model, "cross": crosses} if crosses else {"model": model}

    def _resolved(self, settings: dict[str, Any]) -> Job:
        """Return the job with the defaults for a model and some crosses."""
        if settings["model"] == self._usual.model and "cross" not in settings:
            return self._usual
        prepared = with_settings(self._prepared, settings)
        assert prepared.dataset is not None
        examples = len(prepared.dataset)
        has_valid = not self._usual.holdout
        return defaults.resolve(prepared.job, prepared.schema, prepared.surveyed_rows, examples, has_valid)

    def _is_open(self, name: str) -> bool:
        flags = self._flags
        if name == "lr_factor":
            return flags.lr is None and "lr" not in (flags.optimizer or {})
        if name == "dense_lr_factor":
            return flags.dense_lr is None and "lr" not in (flags.dense_optimizer or {})
        if name == "l2_factor":
            return flags.l2 is None
        has_dim = "dim" in flags.model_fields_set or any(column.dim for column in flags.columns.values())
        return not has_dim and is_built_in(self.start.model)  # A module of the user's may count on its dim.

    def _models(self) -> list[str]:
        """Return the default model, and each other that suits the data and the flags."""
        usual = self.start.model
        if "model" in self._flags.model_fields_set or len(self._prepared.schema.labels) != 1:
            return [usual]
        candidates = [*_FIRST_MODELS, *_LATER_MODELS]
        if len(self._prepared.schema.features) + len(self.crosses) > _MOST_FFM_FEATURES:
            candidates.remove("ffm")
        if self._has_history_of_a_candidate():
            candidates.append("din")
        return list(dict.fromkeys([usual, *filter(self._can_use, candidates)]))

    def _has_history_of_a_candidate(self) -> bool:
        columns = self._prepared.job.columns
        id_tables = {column.table or name for name, column in columns.items() if column.role == "categorical"}
        return any(column.role == "sequence" and column.table in id_tables for column in columns.values())

    def _can_use(self, model: str) -> bool:
        try:
            defaults.refuse_unused(model, self._flags)
            self._resolved(self._with_crosses(model, len(self.crosses)))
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
