"""Carrying a dense parameter over to a model whose input columns are not the old ones."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from sparseloom.arrays import Array, Ints
from sparseloom.config.job import ColumnSettings, Job
from sparseloom.config.resolved import InputConfig, ModelConfig, dense_columns
from sparseloom.models.catalog import ModelFn
from sparseloom.models.shapes import CROSS_RANK, DLRM_BOTTOM_SIZE, Shapes, width
from sparseloom.runtime.factory import on_cpu
from sparseloom.store.spec import DENSE, WIDE
from sparseloom.training.state import RunState

ROW = "row"
DOT = "dot"
_CROSSED = "crossed row"
_INTEREST = "interest"
_UNITS = "units"


class Block(NamedTuple):
    """Some consecutive positions along a parameter's axis, and what they stand for.

    Block(ROW, ("user",), 16)          the row of user
    Block(DOT, ("item", "user"), 1)    the dot product of two rows
    Block("units", (), 128)            what a hidden layer gives
    """

    kind: str
    columns: tuple[str, ...]
    size: int


_Axis: TypeAlias = list[Block]


class Moves(NamedTuple):
    """Where the old and the new values go along one axis.

    From the inputs (user, item) to (site, user), each of dim 2, an axis that runs over the inputs has:

        old_positions [0, 1]
        new_positions [2, 3]
        lost          {Block(ROW, ("item",), 2): range(2, 4)}
    """

    old_positions: Ints
    new_positions: Ints
    muted: Ints
    """The new positions whose weights must start at 0, as what they multiply isn't 0."""
    lost: dict[Block, range]


class Rearranger:
    """Moves each common column's weights to its new place, along the axes that run over the columns.

    A new column's table is empty, so its rows read as zeros, and its weights can start as a new model's do. Whatever
    else is new gets weights of 0. Either way the model's outputs stay as they were.
    """

    def __init__(self, old: RunState | None, new: RunState, model_fn: ModelFn | None) -> None:
        """`old` is None for tables that were saved without a run, whose columns aren't known."""
        self._old = new.job if old is None else old.job
        self._new = new.job
        self._old_inputs = InputConfig.of(self._old).shapes
        self._new_inputs = InputConfig.of(self._new).shapes
        self._grown_shapes: dict[str, tuple[int, ...]] = {}
        if list(self._old_inputs.items()) != list(self._new_inputs.items()):
            self._grown_shapes = _shapes_with_another_column(new, model_fn)

    def old_name(self, name: str) -> str | None:
        """Return what a parameter was called, if the old model may have it. `din` numbers those of its sequences."""
        prefix = DENSE + "attention."
        if self._new.model != "din" or not name.startswith(prefix):
            return name
        number, _, rest = name.removeprefix(prefix).partition(".")
        sequence = _sequences(self._new_inputs)[int(number)]
        old_sequences = _sequences(self._old_inputs)
        return f"{prefix}{old_sequences.index(sequence)}.{rest}" if sequence in old_sequences else None

    def fits_as_it_is(self, name: str, old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> bool:
        """Return whether a parameter has kept its shape, and has no axis whose columns have changed."""
        return old_shape == new_shape and all(old == new for old, new in self._axes(name, new_shape))

    def moves(self, name: str, old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> list[Moves] | None:
        """Return where a parameter's values go along each axis, or None if that isn't known."""
        axes = self._axes(name, new_shape)
        old_sizes = tuple(_size(old) for old, _ in axes)
        new_sizes = tuple(_size(new) for _, new in axes)
        if (old_sizes, new_sizes) != (old_shape, new_shape):
            return None
        new_columns = self._new_inputs.keys() - self._old_inputs.keys()
        new_columns |= {name for name, shape in self._old_inputs.items() if self._new_inputs.get(name) != shape}
        return [_moves_between(old, new, new_columns) for old, new in axes]

    def rearrange(self, name: str, old: Array, fresh: Array) -> Array | None:
        """Return a parameter's fresh weights with the old ones in their new places, or None if they have none."""
        axes = self.moves(name, old.shape, fresh.shape)
        if axes is None:
            return None
        weights = fresh.copy()
        if weights.ndim == 2:  # [outputs, inputs]
            weights[:, axes[1].muted] = 0
        sources = np.ix_(*(axis.old_positions for axis in axes))
        destinations = np.ix_(*(axis.new_positions for axis in axes))
        weights[destinations] = old[sources]
        return weights

    def _axes(self, name: str, shape: tuple[int, ...]) -> list[tuple[_Axis, _Axis]]:
        """Return each axis of a parameter of the new model, as it was and as it is."""
        old = _own_axes(self._old, self._old_inputs, name)
        new = _own_axes(self._new, self._new_inputs, name)
        if old is not None and new is not None:
            return list(zip(old, new, strict=True))

        grown_shape = self._grown_shapes.get(name, shape)
        if len(grown_shape) != len(shape):
            grown_shape = shape
        side_by_side = (_rows(self._old_inputs), _rows(self._new_inputs))
        return [
            (_units(size), _units(size)) if size == grown_size else side_by_side
            for size, grown_size in zip(shape, grown_shape, strict=True)
        ]


def _moves_between(old: _Axis, new: _Axis, new_columns: Collection[str]) -> Moves:
    old_ranges = _ranges(old)
    new_ranges = _ranges(new)
    common = [block for block in old_ranges if block in new_ranges]
    muted = [
        block
        for block in new_ranges
        if block not in old_ranges and (block.kind == _INTEREST or not any(c in new_columns for c in block.columns))
    ]

    def positions(ranges: dict[Block, range], blocks: list[Block]) -> Ints:
        return np.array([position for block in blocks for position in ranges[block]], np.int64)

    return Moves(
        old_positions=positions(old_ranges, common),
        new_positions=positions(new_ranges, common),
        muted=positions(new_ranges, muted),
        lost={block: places for block, places in old_ranges.items() if block not in new_ranges},
    )


def _ranges(axis: _Axis) -> dict[Block, range]:
    ranges = {}
    start = 0
    for block in axis:
        ranges[block] = range(start, start + block.size)
        start += block.size
    return ranges


def _size(axis: _Axis) -> int:
    return sum(block.size for block in axis)


def _units(size: int) -> _Axis:
    return [Block(_UNITS, (), size)]


def _rows(inputs: Shapes, kind: str = ROW) -> _Axis:
    """Return the inputs flattened and side by side. The wide part's have no place."""
    return [Block(kind, (name,), math.prod(shape)) for name, shape in inputs.items() if not name.endswith(WIDE)]


def _sequences(inputs: Shapes) -> list[str]:
    return [name for name, shape in inputs.items() if len(shape) > 1]


def _own_axes(job: Job, inputs: Shapes, name: str) -> list[_Axis] | None:
    """Return the axes of a built-in model's parameter, if one of them is more than the rows side by side."""
    name = name.removeprefix(DENSE)
    first_layer = _units(job.hidden[0] if job.hidden else 1)
    if job.model == "dcnv2":
        return _cross_network_axes(job, inputs, name)
    if job.model == "dlrm" and name == "bottom.0.weight":
        bottom_inputs = {column: inputs[column] for column in dense_columns(job) or inputs}
        return [_units(DLRM_BOTTOM_SIZE), _rows(bottom_inputs)]
    if job.model == "dlrm" and name == "top.0.weight":
        return [first_layer, list(_dlrm_top_inputs(job, inputs))]
    if job.model == "din" and name == "top.0.weight":
        pooled = {column: shape for column, shape in inputs.items() if len(shape) == 1}
        interests = [Block(_INTEREST, (column,), 2 * inputs[column][-1]) for column in _sequences(inputs)]
        return [first_layer, [*_rows(pooled), *interests]]
    return None


def _cross_network_axes(job: Job, inputs: Shapes, name: str) -> list[_Axis] | None:
    rows = _rows(inputs)
    if name == "top.weight":
        return [_units(1), [*_rows(inputs, _CROSSED), *(_units(job.hidden[-1]) if job.hidden else rows)]]
    if not name.startswith("crosses."):
        return None
    rank = [Block(f"rank {index}", (), 1) for index in range(min(width(inputs), CROSS_RANK))]
    _, _, part = name.removeprefix("crosses.").partition(".")
    return {"0.weight": [rank, rows], "1.weight": [rows, rank], "1.bias": [rows]}[part]


def _dlrm_top_inputs(job: Job, inputs: Shapes) -> Iterator[Block]:
    """Yield the bottom network's output, and then each pair among that and the other columns' rows."""
    numeric = dense_columns(job)
    others = [name for name in inputs if name not in numeric]
    yield from _units(next(iter(inputs.values()))[0])
    for index, name in enumerate(others):
        yield Block(DOT, (name,), 1)
        for earlier in others[:index]:
            yield Block(DOT, (min(name, earlier), max(name, earlier)), 1)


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
