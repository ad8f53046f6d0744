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

_MAX_CACHED_GROUPS = 64  # A mixture of experts may touch other parameters in every batch.


class RemoteUpdater:
    """Takes the place of a `torch.optim` optimizer. The store applies each worker's gradients as they arrive.

    Args:
        model: The module whose dense parameters are trained. They are split across the shards by row.
        store: The store that all the workers share, as from `sl.connect`.
        optimizer: One from `sl.optim`. By default it is Adam, or what the stored parameters have.
        prefix: What comes before each parameter's name in the model, to make its name in the store.

    Examples:
        >>> import sparseloom as sl
        >>> model = torch.nn.Linear(4, 1)
        >>> updater = sl.nn.RemoteUpdater(model, sl.Store(), sl.optim.SGD(lr=0.1))
        >>> updater.init()
        True
        >>> updater.start_pass()
        >>> for batch in torch.randn(10, 32, 4):
        ...     updater.start_batch(len(batch))
        ...     loss = model(batch).square().mean()
        ...     loss.backward()
        ...     updater.finish_batch(loss)
        >>> mean_loss = updater.finish_pass()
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
        self.lock = guards.Lock()
        self._store = store
        self._optimizer = optimizer
        self._stored: dict[str, DenseParameter] = {}
        self._groups: dict[tuple[str, ...], DenseGroup] = {}
        self._batch_sizes: dict[int, int] = {}
        """By thread, the size of the batch that it has started."""
        self._pass_examples = 0
        self._pass_cost = 0.0

    def init(self) -> bool:
        """Give the store this model's parameters unless it has some already, then load the store's.

        Every worker calls this, and it returns True for the one whose values were taken. So a late or restarted worker
        joins at the present state and never resets it.
        """
        values = {name: parameter.detach().float().cpu().numpy() for name, parameter in self._parameters.items()}
        stored, is_first = declare_dense(self._store, values, self._optimizer)
        self._stored = dict(zip(values, stored, strict=True))
        self._pull_parameters()
        return is_first

    @guards.locked
    def start_pass(self) -> None:
        """Begin a pass over the data, from the store's present parameters."""
        self._pull_parameters()
        self._pass_examples = 0
        self._pass_cost = 0.0

    @guards.locked
    def start_batch(self, size: int) -> None:
        """Begin a batch of `size` examples, with no gradients."""
        self._check_initialized()
        self._batch_sizes[threading.get_ident()] = check_int("The batch's size", size, 0, 2**63)
        for parameter in self._parameters.values():
            parameter.grad = None

    @guards.locked
    def finish_batch(self, cost: float | torch.Tensor) -> None:
        """Send the gradients and receive the parameters. `cost` is the batch's mean loss."""
        size = self._batch_sizes.pop(threading.get_ident(), None)
        if size is None:
            raise InputError("Call start_batch before finish_batch.")
        gradients = []
        if size:
            if isinstance(cost, torch.Tensor):
                cost = cost.detach()
            mean_cost = float(cost)
            if not math.isfinite(mean_cost):
                raise NonFiniteError(f"The cost is {mean_cost}. Nothing was changed.")
            gradients = self._gradients()
            self._pass_examples += size
            self._pass_cost += size * mean_cost
        backend_of(self._store).push(gradients)
        self._pull_parameters()

    @guards.locked
    def finish_pass(self) -> float:
        """End the pass with the store's present parameters, and return this worker's mean cost an example."""
        self._pull_parameters()
        if not self._pass_examples:
            return math.nan
        return self._pass_cost / self._pass_examples

    def _gradients(self) -> list[SparseGradients]:
        """Return the gradients of those parameters that have one, as a push takes them."""
        arrays = {}
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                arrays[name] = parameter.grad.to_dense().float().numpy(force=True)
        if not arrays:
            return []
        group = self._group(tuple(arrays))
        return [SparseGradients(group.unique_ids, group.join(list(arrays.values())))]

    @guards.locked
    def _pull_parameters(self) -> None:
        group = self._group(tuple(self._parameters))
        [values] = backend_of(self._store).pull([group.unique_ids], True)
        with torch.no_grad():
            for parameter, value in zip(self._parameters.values(), group.split(values), strict=True):
                parameter.copy_(torch.from_numpy(value))

    def _group(self, names: tuple[str, ...]) -> DenseGroup:
        self._check_initialized()
        if names not in self._groups:
            if len(self._groups) > _MAX_CACHED_GROUPS:
                self._groups.clear()
            self._groups[names] = DenseGroup([self._stored[name] for name in names])
        return self._groups[names]

    def _check_initialized(self) -> None:
        if not self._stored:
            raise InputError("Call init first.")
