"""Keras variables, and the dense parameters that train them in the store."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.store.dense import DenseGroup, as_rows
from sparseloom.store.initializers import Constant
from sparseloom.store.spec import DENSE, TableSpec
from sparseloom.store.store import DenseParameter, backend_of
from sparseloom.store.unique_ids import SparseGradients
from sparseloom.tensornet._impl.model_store import ModelStore, StoredState
from sparseloom.tensornet._impl.optimizer_settings import Settings
from sparseloom.tools.tensornet.dense import Shape, trained_name, unique_name


class Weight(StoredState):
    def __init__(self, variable: Any) -> None:
        super().__init__()
        self.variable, self.shape = variable, tuple(variable.shape)
        self.name = getattr(variable, "path", variable.name)
        self.forget()

    @staticmethod
    def of(variable: Any) -> Any:
        """The variable's `Weight`, or for an embedding layer's anchor, its `Table`."""
        if not hasattr(variable, "_member"):
            vars(variable).setdefault("_member", Weight(variable))  # Of threads that race, one wins.
        return variable._member

    def forget(self) -> None:
        self.parameter: str | None = None
        self.seen: Array | None = None
        """What the store last gave. If the variable differs, someone has assigned to it, and the store must follow."""
        self.settings: Settings | None = None


def fitting(name: str, shape: Shape, specs: Mapping[str, TableSpec]) -> str:
    """A store never drops a parameter, so if a checkpoint has brought one of another shape, this takes another name."""
    other = f"{name}{list(shape)}"
    return other if other in specs or (name in specs and specs[name].shape != shape) else name


def attach(home: ModelStore, weights: Sequence[Weight], values: Sequence[Floats], settings: Settings) -> None:
    """Have these settings train the weights. Of ranks that race, the first gives the values that all start from."""
    if all(weight.settings is settings for weight in weights):
        return
    known, prefix, optimizer = backend_of(home.store).specs, trained_name(settings.kind, ""), settings._for_dense()
    taken = {other.parameter for other in home.members if isinstance(other, Weight) and other.parameter}
    specs, starts = {}, {}
    for weight, value in zip(weights, values, strict=True):
        if not (old := weight.parameter) or not old.startswith(prefix):
            weight.parameter = name = unique_name(fitting(prefix + weight.name, weight.shape, known), taken)
            taken.add(name)
            weight.seen = None if name in known and (old or known[name].frozen) else value.copy()
            if old:
                specs[old] = replace(known[old], frozen=True)  # Which tells an export to pass it over.
        name, weight.settings = str(weight.parameter), settings
        specs[name] = TableSpec(as_rows(weight.shape)[1], optimizer, Constant(), weight.shape)
        starts[name] = value.reshape(as_rows(weight.shape))
    home.declare(specs, starts)


class Exchange:
    """Some attached weights as one request."""

    def __init__(self, home: ModelStore, weights: Sequence[Weight]) -> None:
        self._home, self._weights = home, weights
        names = [str(weight.parameter).removeprefix(DENSE) for weight in weights]
        self._parameters = [DenseParameter(home.store, name, it.shape) for name, it in zip(names, weights, strict=True)]
        self._group = DenseGroup(self._parameters)

    def send_assigned(self, values: Sequence[Floats]) -> None:
        for weight, parameter, value in zip(self._weights, self._parameters, values, strict=True):
            if weight.seen is None or not np.array_equal(value, weight.seen):
                parameter.assign(value)
                weight.seen = value.copy()

    def update(self, gradients: Sequence[Floats], rate: float) -> SparseGradients:
        return SparseGradients(
            self._group.unique_ids, self._group.join(gradients), np.full(len(gradients), rate, np.float32)
        )

    def receive(self) -> list[Floats]:
        [flat] = backend_of(self._home.store).pull([self._group.unique_ids], True)
        for weight, value in zip(self._weights, self._group.split(flat.copy()), strict=True):
            weight.seen = value
        return self._group.split(flat)


def refresh(home: ModelStore, members: Iterable[StoredState]) -> None:
    """Bring the variables up to the steps that all ranks have taken."""
    if weights := [member for member in members if isinstance(member, Weight) and member.parameter]:
        exchange = Exchange(home, weights)
        exchange.send_assigned([weight.variable.numpy() for weight in weights])
        for weight, value in zip(weights, exchange.receive(), strict=True):
            weight.variable.assign(value)


def steady_names(given: Sequence[tuple[str, str | None]]) -> list[str]:
    """From (name, the stem that Keras would number) to names that don't depend on what else the process has built.

    Those that Keras made up are numbered afresh, in their order.
    """
    names, used = [name for name, _ in given], Counter[str]()
    made_up = [(at, stem) for at, (name, stem) in enumerate(given) if stem and re.fullmatch(rf"{stem}(_\d+)?", name)]
    for at, stem in sorted(made_up, key=lambda each: (len(names[each[0]]), names[each[0]])):
        names[at] = f"{stem}_{used[stem]}" if used[stem] else stem
        used[stem] += 1
    return names
