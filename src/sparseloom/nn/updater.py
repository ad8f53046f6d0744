"""A model's dense parameters in a store, shared by workers that each run a loop of their own."""

import math
import threading

import torch

from sparseloom.errors import InputError, NonFiniteError
from sparseloom.store import guards
from sparseloom.store.dense import DenseGroup
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.settings import check_int
from sparseloom.store.store import DenseParameter, Store, backend_of, declare_dense
from sparseloom.store.unique_ids import SparseGradients


class RemoteUpdater:
    """Takes the place of a `torch.optim` optimizer. The store applies each worker's gradients as they arrive.

    The parameters are stored under their names in the model, after `prefix`, and are split across the shards by row.
    `optimizer` is from `sl.optim`; by default it is Adam, or what the stored parameters have.
    """

    def __init__(
        self, model: torch.nn.Module, store: Store, optimizer: Optimizer | None = None, *, prefix: str = ""
    ) -> None:
        if not isinstance(model, torch.nn.Module) or not isinstance(store, Store):
            raise InputError("RemoteUpdater takes a torch.nn.Module and then a store.")
        self._parameters = {
            prefix + name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and parameter.numel()  # One of no size stands for a table's rows.
        }
        if not self._parameters:
            raise InputError("The model has no dense parameters to update.")
        self._store, self._optimizer = store, optimizer
        self._stored: dict[str, DenseParameter] = {}
        self._groups: dict[tuple[str, ...], DenseGroup] = {}
        self._batch_sizes: dict[int, int] = {}
        """By thread, the size of the batch that it has started."""
        self.lock = guards.Lock()
        self._examples, self._cost = 0, 0.0

    def init(self) -> bool:
        """Give the store this model's parameters unless it has some already, then load the store's.

        Every worker calls this, and it returns True for the one whose values were taken. So a late or restarted worker
        joins at the present state and never resets it.
        """
        values = {name: each.detach().float().cpu().numpy() for name, each in self._parameters.items()}
        stored, first = declare_dense(self._store, values, self._optimizer)
        self._stored = dict(zip(values, stored, strict=True))
        self._receive()
        return first

    @guards.locked
    def start_pass(self) -> None:
        """Begin a pass over the data, from the store's present parameters."""
        self._receive()
        self._examples, self._cost = 0, 0.0

    @guards.locked
    def start_batch(self, size: int) -> None:
        """Begin a batch of `size` examples, with no gradients."""
        self._group(tuple(self._parameters))
        self._batch_sizes[threading.get_ident()] = check_int("The batch's size", size, 0, 2**63)
        for parameter in self._parameters.values():
            parameter.grad = None

    @guards.locked
    def finish_batch(self, cost: float | torch.Tensor) -> None:
        """Send the gradients and receive the parameters. `cost` is the batch's mean loss."""
        size = self._batch_sizes.pop(threading.get_ident(), None)
        if size is None:
            raise InputError("Call start_batch before finish_batch.")
        updates = []
        if size:
            value = float(cost.detach() if isinstance(cost, torch.Tensor) else cost)
            if not math.isfinite(value):
                raise NonFiniteError(f"The cost is {value}. Nothing was changed.")
            if gradients := {name: each.grad for name, each in self._parameters.items() if each.grad is not None}:
                group = self._group(tuple(gradients))
                flat = group.join([each.to_dense().float().numpy(force=True) for each in gradients.values()])
                updates.append(SparseGradients(group.unique_ids, flat))
            self._examples, self._cost = self._examples + size, self._cost + size * value
        backend_of(self._store).push(updates)
        self._receive()

    @guards.locked
    def finish_pass(self) -> float:
        """End the pass with the store's present parameters, and return this worker's mean cost an example."""
        self._receive()
        return self._cost / self._examples if self._examples else math.nan

    def _group(self, names: tuple[str, ...]) -> DenseGroup:
        if not self._stored:
            raise InputError("Call init first.")
        if names not in self._groups:
            if len(self._groups) > 64:  # A mixture of experts may touch other parameters in every batch.
                self._groups.clear()
            self._groups[names] = DenseGroup([self._stored[name] for name in names])
        return self._groups[names]

    @guards.locked
    def _receive(self) -> None:
        group = self._group(tuple(self._parameters))
        [values] = backend_of(self._store).pull([group.unique_ids], True)
        with torch.no_grad():
            for parameter, value in zip(self._parameters.values(), group.split(values), strict=True):
                parameter.copy_(torch.from_numpy(value))
