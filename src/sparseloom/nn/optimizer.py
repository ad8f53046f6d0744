"""The optimizer that applies the layers' gradients to their tables."""

from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from sparseloom.arrays import Floats
from sparseloom.errors import InputError
from sparseloom.kernels import parallel
from sparseloom.nn.layer import TableLayer
from sparseloom.store import guards
from sparseloom.store.lookup import merged
from sparseloom.store.settings import check_float
from sparseloom.store.store import Store, backend_of
from sparseloom.store.unique_ids import SparseGradients

_RATE, _MOST_CACHED = itemgetter("lr"), 1024
_RatesByTables = dict[tuple[Store, tuple[str, ...]], Floats]


class TableOptimizer(torch.optim.Optimizer):
    """Updates every table that a model's layers read, each by its own optimizer.

    Gradients accumulate over backward passes and layers until `step()`, which updates each id once and uses them up.
    There is one parameter group a table, with its name under "table" and an "lr" that schedulers may change. The
    optimizers' state is kept in the rows, so it is saved with the model or the store.
    """

    def __init__(self, model: torch.nn.Module | Iterable[torch.nn.Module]) -> None:
        modules = [model] if isinstance(model, torch.nn.Module) or not isinstance(model, Iterable) else list(model)
        if not all(isinstance(module, torch.nn.Module) for module in modules):
            raise InputError("TableOptimizer takes the model itself, or a list of modules; not parameters or tables.")
        found = (layer for module in modules for layer in module.modules() if isinstance(layer, TableLayer))
        self._layers = list(dict.fromkeys(found))
        if not self._layers:
            raise InputError("The model has no sl.nn layer, so TableOptimizer has nothing to update.")
        tables = {(table.store, table.name): table for layer in self._layers for table in layer._tables}
        self._group_of = {key: group for group, key in enumerate(tables)}
        self._checked_rates: tuple[list[float], _RatesByTables] = ([], {})
        """The groups' learning rates at the last step, and arrays made from them. Threads replace the two as one."""
        groups = [{"params": [], "table": table.name, "lr": table.optimizer.lr} for table in tables.values()]
        super().__init__(groups, {})
        self._claim_layers()

    def _claim_layers(self) -> None:
        for layer in self._layers:
            layer._pending.has_optimizer = True

    def __getstate__(self) -> dict[str, Any]:
        own = {"_layers": self._layers, "_group_of": self._group_of, "_checked_rates": ([], {})}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_layers()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that no step has used."""
        for layer in self._layers:
            layer._pending.take()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients. If one isn't finite, raise, drop them all and change no table."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Every store takes a step, even an empty one: under torchrun, the other ranks are waiting for it.
        pending: dict[Store, list[SparseGradients]] = {layer._store: [] for layer in self._layers}
        for layer in self._layers:
            pending[layer._store] += layer._pending.take()
        with parallel.limit(torch.get_num_threads()):
            steps = {store: self._combine(store, updates) for store, updates in pending.items()}
            if len(steps) > 1:
                _push_together(steps)
            else:
                [(store, updates)] = steps.items()
                backend_of(store).push(updates)
        return loss

    def _combine(self, store: Store, updates: list[SparseGradients]) -> list[SparseGradients]:
        """The updates with their learning rates, merged if any table is in two."""
        if len(updates) > 1:
            names = [name for update in updates for name in update.unique_ids.tables]
            updates = [merged(updates)] if len(set(names)) < len(names) else updates
        for update in updates:
            update.learning_rates = self._rates(store, update.unique_ids.tables)
        return updates

    def _rates(self, store: Store, tables: tuple[str, ...]) -> Floats:
        present = list(map(_RATE, self.param_groups))
        given, arrays = self._checked_rates
        if present != given or len(arrays) > _MOST_CACHED:
            # As numbers, since a scheduler changes a tensor in place.
            given, arrays = self._checked_rates = list(map(float, present)), {}
        if (rates := arrays.get((store, tables))) is None:
            by_name = {name: given[self._group_of[store, name]] for name in tables}
            checked = [check_float(f'The learning rate of table "{name}"', rate) for name, rate in by_name.items()]
            rates = arrays[store, tables] = np.array(checked, np.float32)
        return rates


@guards.uninterrupted
def _push_together(steps: Mapping[Store, list[SparseGradients]]) -> None:
    """Have all the stores take their step, or none. Each checks only its own gradients."""
    for updates in steps.values():
        for update in updates:
            update.check()
    for store, updates in steps.items():
        backend_of(store).push(updates)
