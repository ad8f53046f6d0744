"""What a model keeps in a store, and under which names."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from keras.src.utils.naming import to_snake_case

from sparseloom.tensornet._impl import dense_weights, rank_group, tables
from sparseloom.tensornet._impl.dense_weights import Weight, state_of
from sparseloom.tensornet._impl.model_store import ModelStore, StoredState, place_together
from sparseloom.tensornet._impl.running_stats import NormStats
from sparseloom.tensornet._impl.tables import Table
from sparseloom.tools.tensornet.dense import unique_name


class ModelState(NamedTuple):
    """All of one model that a checkpoint holds. Its store may also hold the other parts of a larger model."""

    model_store: ModelStore
    tables: list[Table]
    norms: list[NormStats]
    weights: dict[str, Weight]
    """Every variable with any values, by a name such as "hidden/kernel"."""

    @classmethod
    def of(cls, model: Any) -> Self:
        """Name a model's variables, and place all its state in one store. Calling it again takes in what is new."""
        layers = model._flatten_layers()
        norms = [layer.bn_table_handle for layer in layers if hasattr(layer, "bn_table_handle")]
        norms.sort(key=lambda norm: norm.order)

        states: dict[StoredState, None] = dict.fromkeys(norms)
        weights: dict[str, Weight] = {}
        for layer, layer_name in zip(layers, _layer_names(layers, norms), strict=True):
            for variable_name, variable in _named_variables(layer):
                state = state_of(variable)
                if state not in states and isinstance(state, Weight) and state.has_values:
                    state.name = unique_name(f"{layer_name}/{variable_name}", weights)
                    weights[state.name] = state
                states[state] = None

        model_store = place_together(states)
        return cls(model_store, tables.distinct(states), norms, weights)

    def synchronize(self) -> None:
        """Bring the variables up to all ranks' steps. Every rank calls this, and all leave it with the same values."""
        self.model_store.open()
        built_norms = [norm for norm in self.norms if norm.is_built]
        for norm in built_norms:
            norm.sync()
        with rank_group.current().rank_zero_section():
            for norm in built_norms:
                norm.refresh()
            dense_weights.refresh(self.model_store, self.weights.values())


def _layer_names(layers: Sequence[Any], norms: list[NormStats]) -> list[str]:
    names = []
    stems = []
    for layer in layers:
        stem = to_snake_case(type(layer).__name__)
        stems.append(stem)
        if hasattr(layer, "bn_table_handle"):  # TensorNet disregards the names of these.
            names.append(f"{stem}_{norms.index(layer.bn_table_handle)}")
        else:
            names.append(layer.name)
    return _renumbered(names, stems)


def _named_variables(layer: Any) -> list[tuple[str, Any]]:
    """Return a layer's own variables, without those of the layers in it."""
    seed_states = [generator.state for generator in layer._seed_generators]
    variables = [*layer._trainable_variables, *layer._non_trainable_variables, *seed_states]
    names = _renumbered([variable.name for variable in variables], ["variable"] * len(variables))
    return list(zip(names, variables, strict=True))


def _renumbered(names: Sequence[str], stems: Sequence[str]) -> list[str]:
    """Return names that don't depend on what else the process has built.

    Keras makes up a name from a stem and a counter. Such names are numbered afresh, in their order, so "dense_7",
    "top" and "dense_12" become "dense", "top" and "dense_1".
    """
    made_up = [index for index, stem in enumerate(stems) if stem and re.fullmatch(rf"{stem}(_\d+)?", names[index])]
    made_up.sort(key=lambda index: (len(names[index]), names[index]))

    result = list(names)
    uses = Counter[str]()
    for index in made_up:
        stem = stems[index]
        result[index] = f"{stem}_{uses[stem]}" if uses[stem] else stem
        uses[stem] += 1
    return result
