"""The optimizer that applies the layers' gradients to their tables."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from sparseloom.errors import InputError
from sparseloom.kernels import threads
from sparseloom.kernels.jit import Floats
from sparseloom.nn.layer import TableLayer
from sparseloom.store.keys import Update
from sparseloom.store.lookup import merged
from sparseloom.store.settings import number
from sparseloom.store.store import Store

_RATE, _MOST_CACHED = itemgetter("lr"), 1024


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
        tables = list(dict.fromkeys(table for layer in self._layers for table in layer._tables))
        self._group_of = {(table.store, table.name): group for group, table in enumerate(tables)}
        self._given: list[float] = []
        self._checked: dict[tuple[Store, tuple[str, ...]], Floats] = {}
        super().__init__([{"params": [], "table": table.name, "lr": table.optimizer.lr} for table in tables], {})

    def __getstate__(self) -> dict[str, Any]:
        own = {"_layers": self._layers, "_group_of": self._group_of, "_given": [], "_checked": {}}
        return {**super().__getstate__(), **own}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that no step has used."""
        for layer in self._layers:
            layer._pending.clear()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients. If one isn't finite, raise, drop them all and change no table."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Every store takes a step, even an empty one: under torchrun, the other ranks are waiting for it.
        pending: dict[Store, list[Update]] = {layer._store: [] for layer in self._layers}
        for layer in self._layers:
            pending[layer._store] += layer._pending
        self.zero_grad()
        with threads.limit(torch.get_num_threads()):
            steps = {store: self._combine(store, updates) for store, updates in pending.items()}
            if len(steps) > 1:  # Each store checks its own, but none may change if another's is bad.
                for update in (update for updates in steps.values() for update in updates):
                    update.check()
            for store, updates in steps.items():
                store._backend.push(updates)
        return loss

    def _combine(self, store: Store, updates: list[Update]) -> list[Update]:
        """The updates with their learning rates, merged if any table is in two."""
        if len(updates) > 1:
            names = [name for update in updates for name in update.keys.tables]
            updates = [merged(updates)] if len(set(names)) < len(names) else updates
        for update in updates:
            update.rates = self._rates(store, update.keys.tables)
        return updates

    def _rates(self, store: Store, tables: tuple[str, ...]) -> Floats:
        given = list(map(_RATE, self.param_groups))
        if given != self._given or len(self._checked) > _MOST_CACHED:
            # As numbers, since a scheduler changes a tensor in place.
            self._given, self._checked = list(map(float, given)), {}
        if (rates := self._checked.get((store, tables))) is None:
            own = {name: self._given[self._group_of[store, name]] for name in tables}
            checked = [number(f'The learning rate of table "{name}"', rate) for name, rate in own.items()]
            rates = self._checked[store, tables] = np.array(checked, np.float32)
        return rates
