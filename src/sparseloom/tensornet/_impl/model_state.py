"""What a model keeps in a store, and under which names."""

from typing import Any, NamedTuple, Self

from keras.src.utils.naming import to_snake_case

from sparseloom.tensornet._impl import dense_weights, model_store, ranks, tables
from sparseloom.tensornet._impl.dense_weights import Weight, steady_names
from sparseloom.tensornet._impl.model_store import ModelStore
from sparseloom.tensornet._impl.running_stats import Norm
from sparseloom.tensornet._impl.tables import Table
from sparseloom.tools.tensornet.dense import unique_name


class ModelState(NamedTuple):
    home: ModelStore
    tables: list[Table]
    norms: list[Norm]
    weights: dict[str, Weight]

    @classmethod
    def of(cls, model: Any) -> Self:
        layers = model._flatten_layers()
        norms = sorted((it.bn_table_handle for it in layers if hasattr(it, "bn_table_handle")), key=lambda it: it.order)
        given = [(layer.name, to_snake_case(type(layer).__name__)) for layer in layers]
        for at, layer in enumerate(layers):
            if hasattr(layer, "bn_table_handle"):  # TensorNet disregards the names of these.
                given[at] = f"{given[at][1]}_{norms.index(layer.bn_table_handle)}", given[at][1]
        named: dict[str, Weight] = {}
        members = dict.fromkeys(norms)
        for layer, prefix in zip(layers, steady_names(given), strict=True):
            states = [generator.state for generator in layer._seed_generators]
            variables = [*layer._trainable_variables, *layer._non_trainable_variables, *states]
            for variable, name in zip(
                variables, steady_names([(it.name, "variable") for it in variables]), strict=True
            ):
                if (member := Weight.of(variable)) not in members and isinstance(member, Weight) and all(member.shape):
                    member.name = unique_name(f"{prefix}/{name}", named)
                    named[member.name] = member
                members[member] = None
        return cls(model_store.gather(members), tables.distinct(list(members)), norms, named)

    def settle(self) -> None:
        """Every rank calls this, and all leave it with the same variables."""
        self.home.open()
        built = [norm for norm in self.norms if norm.features]
        for norm in built:
            norm.sync()
        with ranks.current().pause():
            for norm in built:
                norm.refresh()
            dense_weights.refresh(self.home, self.weights.values())
