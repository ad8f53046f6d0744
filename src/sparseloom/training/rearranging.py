"""Carrying a dense parameter over to a model whose input columns are not the old ones."""

import math
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array
from sparseloom.config.job import ColumnSettings
from sparseloom.config.resolved import InputConfig, ModelConfig
from sparseloom.models.catalog import ModelFn
from sparseloom.models.shapes import Shapes
from sparseloom.runtime.factory import on_cpu
from sparseloom.store.spec import DENSE, WIDE
from sparseloom.training.state import RunState


class _Moves(NamedTuple):
    """Where the old and the new values go along one axis.

    From the inputs (user, item) to (site, user), each of dim 2, an axis that runs over the inputs has:

        old_size 4, old_positions [0, 1]
        new_size 4, new_positions [2, 3]
    """

    old_size: int
    new_size: int
    old_positions: Array
    new_positions: Array


class Rearranger:
    """Moves each common column's weights to its new place, along the axes that run over the columns side by side."""

    def __init__(self, old: RunState | None, new: RunState, model_fn: ModelFn | None) -> None:
        """`old` is None for tables that were saved without a run, whose columns aren't known."""
        self._moves = None
        self._grown_shapes: dict[str, tuple[int, ...]] = {}
        if old is None:
            return
        old_inputs = InputConfig.of(old.job).shapes
        new_inputs = InputConfig.of(new.job).shapes
        if list(old_inputs.items()) != list(new_inputs.items()):
            self._moves = _moves_between(old_inputs, new_inputs)
            self._grown_shapes = _shapes_with_another_column(new, model_fn)

    def fits_as_it_is(self, name: str, old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> bool:
        """Return whether a parameter has kept its shape, and has no axis whose columns have changed."""
        return old_shape == new_shape and self._grown_shapes.get(name, new_shape) == new_shape

    def rearrange(self, name: str, old: Array, fresh: Array) -> Array | None:
        """Return a parameter's fresh weights with the old ones in their new places, or None if they have none."""
        grown_shape = self._grown_shapes.get(name)
        if self._moves is None or grown_shape is None or not old.ndim == fresh.ndim == len(grown_shape):
            return None

        axes = []
        for old_size, new_size, grown_size in zip(old.shape, fresh.shape, grown_shape, strict=True):
            runs_over_columns = grown_size != new_size
            axis = self._moves if runs_over_columns else _unmoved(new_size)
            if (old_size, new_size) != (axis.old_size, axis.new_size):
                return None
            axes.append(axis)

        sources = np.ix_(*(axis.old_positions for axis in axes))
        destinations = np.ix_(*(axis.new_positions for axis in axes))
        weights = fresh.copy()
        weights[destinations] = old[sources]
        return weights


def _unmoved(size: int) -> _Moves:
    return _Moves(size, size, np.arange(size), np.arange(size))


def _moves_between(old_inputs: Shapes, new_inputs: Shapes) -> _Moves:
    old_ranges = _side_by_side(old_inputs)
    new_ranges = _side_by_side(new_inputs)
    common = [name for name in old_ranges if old_inputs[name] == new_inputs.get(name)]
    return _Moves(
        old_size=sum(map(len, old_ranges.values())),
        new_size=sum(map(len, new_ranges.values())),
        old_positions=np.array([position for name in common for position in old_ranges[name]], np.int64),
        new_positions=np.array([position for name in common for position in new_ranges[name]], np.int64),
    )


def _side_by_side(inputs: Shapes) -> dict[str, range]:
    """Return each input's positions when they are flattened and concatenated. The wide part's inputs have none."""
    ranges = {}
    start = 0
    for name, shape in inputs.items():
        if not name.endswith(WIDE):
            ranges[name] = range(start, start + math.prod(shape))
            start = ranges[name].stop
    return ranges


def _shapes_with_another_column(state: RunState, model_fn: ModelFn | None) -> dict[str, tuple[int, ...]]:
    """Return the dense parameters' shapes in a model with one more column.

    The axes that grow are those over the columns. Sizes alone can't tell, as a layer may be as wide as its input.
    """
    columns = {**state.job.columns, "\0": ColumnSettings(role="categorical")}
    job = state.job.model_copy(update={"columns": columns})
    try:
        weights = on_cpu(ModelConfig.of(job, state.encoding), model_fn).weights()
    except Exception:  # A user's module that takes only its own columns.
        return {}
    return {DENSE + name: values.shape for name, values in weights.items()}
