"""Bringing a store's tables and dense parameters in line with other columns, so that the scores move least."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sparseloom.arrays import Array, Ints
from sparseloom.checkpoint.row_files import Rows
from sparseloom.config.resolved import InputConfig
from sparseloom.errors import InputError
from sparseloom.models.catalog import ModelFn
from sparseloom.store.backend import Backend
from sparseloom.store.dense import as_rows
from sparseloom.store.moved_weights import NEW, with_moved_weights
from sparseloom.store.spec import DENSE, RESERVED, TableSpec, describe
from sparseloom.training.daily.columns.mean_rows import MeanRows
from sparseloom.training.rearranging import Moves, Rearranger
from sparseloom.training.state import RunState


def fit_store(backend: Backend, old: RunState, new: RunState, fresh: Backend, model_fn: ModelFn | None) -> None:
    """Make the model of `old`, which `backend` holds, into that of `new`. A refusal comes before any change.

    `fresh` has the new model's empty tables, and its dense parameters' first values.
    """
    specs = dict(backend.specs)
    if not specs:  # It is the run's first day.
        return
    dense = _DenseParameters(backend, old, new, fresh, model_fn).changed()

    lost = [name for name in specs if name not in fresh.specs and not name.startswith(RESERVED)]
    lost += [name for name in specs if name.startswith(DENSE) and (name not in fresh.specs or name in dense)]
    backend.drop(lost)
    if new.job.model == "ffm":
        tables = [name for name in specs if name not in lost and not name.startswith(RESERVED)]
        backend.move_weights(tables, _field_aware_sources(old, new))

    missing = {name: spec for name, spec in fresh.specs.items() if name in dense or name not in specs}
    first_rows = {name: dense.get(name) or _in_order(fresh, name) for name in missing if name.startswith(DENSE)}
    backend.create(missing, {name: rows.weights for name, rows in first_rows.items()})
    for name, rows in dense.items():
        backend.replace(name, rows)
    present = backend.specs
    backend.configure({name: spec for name, spec in fresh.specs.items() if present[name] != spec})


def _field_aware_sources(old: RunState, new: RunState) -> Ints:
    """Return where each weight of an `ffm` row comes from. The factors for a new column start at 0."""
    dim = new.job.dim
    starts = {name: 1 + field * dim for field, name in enumerate(InputConfig.of(old.job).columns)}
    sources = [0]
    for name in InputConfig.of(new.job).columns:
        sources += range(starts[name], starts[name] + dim) if name in starts else [NEW] * dim
    return np.array(sources, np.int64)


def _in_order(backend: Backend, name: str) -> Rows:
    rows = backend.export(name)
    order = np.argsort(rows.ids)
    return Rows(*(array[order] for array in rows.arrays))


class _DenseParameters:
    """The new model's dense parameters, worked out from the old one's."""

    def __init__(
        self, backend: Backend, old: RunState, new: RunState, fresh: Backend, model_fn: ModelFn | None
    ) -> None:
        self._model = new.job.model
        self._fresh = fresh
        self._rearranger = Rearranger(old, new, model_fn)
        self._old_specs = {name: spec for name, spec in backend.specs.items() if name.startswith(DENSE)}
        self._old_rows = {name: _in_order(backend, name) for name in self._old_specs}
        self._old_weights = {
            name: rows.weights.reshape(self._old_specs[name].shape or ()).copy()
            for name, rows in self._old_rows.items()
        }

        self._old_names: dict[str, str] = {}
        self._moves: dict[str, list[Moves]] = {}
        for name, spec in fresh.specs.items():
            old_name = self._rearranger.old_name(name)
            if old_name is not None and old_name in self._old_specs:
                self._old_names[name] = old_name
                self._find_moves(name, self._old_specs[old_name], spec)

        dropped = InputConfig.of(old.job).shapes.keys() - InputConfig.of(new.job).shapes.keys()
        if dropped:
            of_inputs = {name: axes[1] for name, axes in self._moves.items() if len(axes) == 2}
            MeanRows(old, backend).add_to_biases(self._old_weights, of_inputs, dropped)

    def _find_moves(self, name: str, old_spec: TableSpec, spec: TableSpec) -> None:
        old_shape = old_spec.shape or ()
        shape = spec.shape or ()
        if self._rearranger.fits_as_it_is(name, old_shape, shape):
            return
        moves = self._rearranger.moves(name, old_shape, shape)
        if moves is None:
            raise InputError(
                f"With other columns, the {describe(name)} of {self._model} would be {list(shape)}, not "
                f"{list(old_shape)}, and where its weights belong isn't known. Start a new run with --init-from."
            )
        self._moves[name] = moves

    def changed(self) -> dict[str, Rows]:
        """Return the rows of each parameter that isn't to stay as it is, and that isn't simply new."""
        changed = {}
        for name in filter(lambda name: name.startswith(DENSE), self._fresh.specs):
            old_name = self._old_names.get(name)
            if name in self._moves:
                changed[name] = self._rearranged(name)
            elif old_name is not None:
                rows = self._old_rows[old_name]
                weights = self._old_weights[old_name].reshape(rows.weights.shape)
                if old_name != name or not np.array_equal(weights, rows.weights):
                    changed[name] = replace(rows, weights=weights)
            elif name in self._old_specs:  # Another parameter had this name.
                changed[name] = _in_order(self._fresh, name)
        if self._model == "dcnv2":
            changed |= self._crosses_of_lower_rank(changed)
        return changed

    def _rearranged(self, name: str) -> Rows:
        """Return a parameter's rows with the old weights, and their optimizer state, in their new places."""
        old_spec = self._old_specs[name]
        spec = self._fresh.specs[name]
        shape = spec.shape or ()
        rows = _in_order(self._fresh, name)
        weights = self._rearranger.rearrange(name, self._old_weights[name], rows.weights.reshape(shape))
        assert weights is not None

        axes = self._moves[name]
        old_positions = np.arange(self._old_weights[name].size).reshape(old_spec.shape or ())
        sources = np.full(shape, NEW)
        sources[np.ix_(*(axis.new_positions for axis in axes))] = old_positions[
            np.ix_(*(axis.old_positions for axis in axes))
        ]
        sources = sources.reshape(as_rows(shape))
        old_row_numbers = sources.max(axis=1) // old_spec.dim
        is_kept = old_row_numbers != NEW
        within_row = sources[is_kept].max(axis=0, initial=NEW)
        within_row = np.where(within_row == NEW, NEW, within_row % old_spec.dim)
        moved = with_moved_weights(self._old_rows[name], replace(old_spec, shape=None), within_row)
        rows.state[is_kept] = moved.state[old_row_numbers[is_kept]]
        return replace(rows, weights=weights.reshape(rows.weights.shape))

    def _crosses_of_lower_rank(self, changed: Mapping[str, Rows]) -> dict[str, Rows]:
        """Factor each cross's U V anew if its rank has fallen. It is then full, so V can be a multiple of I."""
        factored = {}
        for down in [name for name in changed if name.startswith(DENSE + "crosses.") and name.endswith(".0.weight")]:
            up = down.removesuffix("0.weight") + "1.weight"
            rank, columns = self._moves[down]
            if not rank.lost:
                continue
            kept_up: Array = self._old_weights[up][columns.old_positions].astype(np.float64)
            kept_down: Array = self._old_weights[down][:, columns.old_positions].astype(np.float64)
            product = np.zeros(changed[up].weights.shape)
            product[np.ix_(columns.new_positions, columns.new_positions)] = (kept_up[:, :, None] * kept_down).sum(
                axis=1
            )
            factored[up] = self._fresh.specs[up].new_rows(changed[up].ids, 2 * product)
            factored[down] = self._fresh.specs[down].new_rows(changed[down].ids, np.eye(len(product)) / 2)
        return factored
