"""The optimizer that applies the layers' gradients to their tables."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from sparseloom.arrays import Floats
from sparseloom.errors import InputError
from sparseloom.kernels import parallel
from sparseloom.nn.layer import TableLayer, pending_gradients, tables_of
from sparseloom.store import guards
from sparseloom.store.lookup import merged
from sparseloom.store.settings import check_float
from sparseloom.store.store import Store, backend_of
from sparseloom.store.unique_ids import SparseGradients

_MAX_CACHED_ARRAYS = 1024


class _RateCache(NamedTuple):
    """The groups' learning rates at the last step, and checked arrays of them. Threads replace the two as one."""

    group_rates: list[float]
    arrays: dict[tuple[Store, tuple[str, ...]], Floats]


class TableOptimizer(torch.optim.Optimizer):
    """Updates every table that a model's layers read, each by its own optimizer.

    Gradients accumulate over backward passes and layers until `step()`, which updates each id once and uses them up.
    There is one parameter group a table, with its name under "table" and an "lr" that schedulers may change. The
    optimizers' state is kept in the rows, so it is saved with the model or the store.

    Args:
        model: A module, or a list of them. Their dense parameters need a `torch.optim` optimizer too.

    Examples:
        >>> import sparseloom as sl
        >>> table = sl.Store().table("user", dim=2, optimizer=sl.optim.SGD(lr=0.5), init=sl.init.Constant(0))
        >>> model = sl.nn.Embedding(table)
        >>> optimizer = sl.nn.TableOptimizer(model)
        >>> model(torch.tensor([7, 7, 8])).sum().backward()
        >>> optimizer.step()
        >>> table.pull([7, 8]).tolist()
        [[-1.0, -1.0], [-0.5, -0.5]]
    """

    def __init__(self, model: torch.nn.Module | Iterable[torch.nn.Module]) -> None:
        self._layers = _table_layers(model)
        tables = {}
        for layer in self._layers:
            for table in tables_of(layer):
                tables[table.store, table.name] = table
        self._group_index = {key: index for index, key in enumerate(tables)}
        self._rate_cache = _RateCache([], {})
        groups = [{"params": [], "table": table.name, "lr": table.optimizer.lr} for table in tables.values()]
        super().__init__(groups, {})
        self._claim_layers()

    def _claim_layers(self) -> None:
        for layer in self._layers:
            pending_gradients(layer).has_optimizer = True

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "_layers": self._layers,
            "_group_index": self._group_index,
            "_rate_cache": _RateCache([], {}),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_layers()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that no step has used."""
        for layer in self._layers:
            pending_gradients(layer).take()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients. If one isn't finite, raise, drop them all and change no table."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        # Every store takes a step, even an empty one: under torchrun, the other ranks are waiting for it.
        pending: dict[Store, list[SparseGradients]] = {}
        for layer in self._layers:
            store = tables_of(layer)[0].store
            pending.setdefault(store, []).extend(pending_gradients(layer).take())

        with parallel.limit(torch.get_num_threads()):
            pushes = {store: self._prepare_push(store, gradients) for store, gradients in pending.items()}
            if len(pushes) > 1:
                _push_together(pushes)
            else:
                [(store, push)] = pushes.items()
                backend_of(store).push(push)
        return loss

    def _prepare_push(self, store: Store, pending: list[SparseGradients]) -> list[SparseGradients]:
        """Return the gradients with their learning rates, merged if any table is in two of them."""
        if len(pending) > 1:
            names = [name for gradients in pending for name in gradients.unique_ids.tables]
            if len(set(names)) < len(names):
                pending = [merged(pending)]
        for gradients in pending:
            gradients.learning_rates = self._learning_rates(store, gradients.unique_ids.tables)
        return pending

    def _learning_rates(self, store: Store, table_names: tuple[str, ...]) -> Floats:
        group_rates = [group["lr"] for group in self.param_groups]
        cache = self._rate_cache
        if group_rates != cache.group_rates or len(cache.arrays) > _MAX_CACHED_ARRAYS:
            # As numbers, since a scheduler changes a tensor in place.
            cache = _RateCache([float(rate) for rate in group_rates], {})
            self._rate_cache = cache

        if (store, table_names) not in cache.arrays:
            checked = []
            for name in table_names:
                rate = cache.group_rates[self._group_index[store, name]]
                checked.append(check_float(f'The learning rate of table "{name}"', rate))
            cache.arrays[store, table_names] = np.array(checked, np.float32)
        return cache.arrays[store, table_names]


def _table_layers(model: Any) -> list[TableLayer]:
    """Return the distinct embedding layers in a module or a list of modules."""
    is_list = isinstance(model, Iterable) and not isinstance(model, torch.nn.Module)
    modules = list(model) if is_list else [model]
    if not all(isinstance(module, torch.nn.Module) for module in modules):
        raise InputError("TableOptimizer takes the model itself, or a list of modules; not parameters or tables.")
    layers = [layer for module in modules for layer in module.modules() if isinstance(layer, TableLayer)]
    if not layers:
        raise InputError("The model has no sl.nn layer, so TableOptimizer has nothing to update.")
    return list(dict.fromkeys(layers))


@guards.uninterrupted
def _push_together(pushes: Mapping[Store, list[SparseGradients]]) -> None:
    """Have all the stores take their step, or none. Each would check only its own gradients."""
    for push in pushes.values():
        for gradients in push:
            gradients.check()
    for store, push in pushes.items():
        backend_of(store).push(push)
