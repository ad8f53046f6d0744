"""`tn.optimizer`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from sparseloom import notices
from sparseloom.arrays import Array
from sparseloom.errors import InputError
from sparseloom.store.lookup import merged
from sparseloom.store.unique_ids import SparseGradients
from sparseloom.tensornet import core
from sparseloom.tensornet._impl import dense_weights, graph, model_store, optimizer_settings
from sparseloom.tensornet._impl.dense_weights import Exchange, Weight
from sparseloom.tensornet._impl.graph import Tensor
from sparseloom.tensornet._impl.optimizer_settings import Settings
from sparseloom.tensornet._impl.table_files import Trained
from sparseloom.tensornet._impl.tables import Table

__all__ = ["Optimizer", "PCGrad"]


@keras.saving.register_keras_serializable("sparseloom")
class Optimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Sends the gradients to the store, which applies `dense_opt` and each layer's `sparse_opt`, and takes the result.

    The clipping arguments are Keras's, and act on the dense gradients.
    """

    def __init__(
        self,
        dense_opt: Settings,
        name: str = "TensornetOptimizer",
        *,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
    ) -> None:
        given = optimizer_settings.checked("dense_opt", dense_opt)
        clipping = {"clipnorm": clipnorm, "clipvalue": clipvalue, "global_clipnorm": global_clipnorm}
        super().__init__(learning_rate=given.learning_rate, name=name, **clipping)
        self.dense_table_handle = Trained(given)
        if given.kind == "adagrad" and given.mom_decay_rate == 1:
            notices.warn("With mom_decay_rate=1, AdaGrad never changes a dense weight, here as in TensorNet. Try 0.9.")

    @graph.as_written
    def apply(self, grads: Sequence[Tensor], trainable_variables: Sequence[Any] | None = None) -> None:
        variables = self._trainable_variables if trainable_variables is None else list(trainable_variables)
        if not self.built:
            self.build(variables)
        rows, dense = split(grads, variables)
        if not rows and not dense:
            raise InputError("No gradients were given. Does the loss depend on the model's trainable layers?")
        own = [weight for _, weight in dense]
        self.dense_table_handle.add(own)
        clipped = self._clip_gradients([tf.convert_to_tensor(gradient) for gradient, _ in dense]) if dense else []
        done = step(rows, self.iterations, own, clipped, self.dense_table_handle.settings, self.learning_rate)
        with tf.control_dependencies([done]):
            self._iterations.assign_add(1)

    def get_config(self) -> dict[str, Any]:
        config, given = super().get_config(), self.dense_table_handle.settings
        own = {"kind": type(given).__name__, **given.values, "learning_rate": config["learning_rate"]}
        return {"dense_opt": own, **{key: config[key] for key in ("name", "clipnorm", "clipvalue", "global_clipnorm")}}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        own = keras.saving.deserialize_keras_object(config["dense_opt"], custom_objects)
        kind = {each.__name__: each for each in Settings.__subclasses__()}[own.pop("kind")]
        return cls(**{**config, "dense_opt": kind(**own)})

    def save_dense_table(self, filepath: str) -> None:
        core.save_dense_table(self.dense_table_handle, filepath)

    def load_dense_table(self, filepath: str) -> None:
        core.load_dense_table(self.dense_table_handle, filepath)


@keras.saving.register_keras_serializable("sparseloom")
class PCGrad(Optimizer):
    """For `tn.model.PCGradModel`: gradient surgery (Yu and others, 2020) on the dense weights."""

    def __init__(self, dense_opt: Settings, name: str = "TensornetPCGrad", **clipping: float | None) -> None:
        super().__init__(dense_opt, name, **clipping)

    @graph.as_written
    def compute_gradients(self, loss: Sequence[Tensor], var_list: Sequence[Any], tape: Any) -> list[tuple[Tensor, Any]]:
        """The sum of the tasks' gradients, each less what it has against each other task's. `tape` is persistent."""
        variables = list(var_list)
        by_task = [tape.gradient(each, variables) for each in loss]
        results = []
        dense = [at for at, it in enumerate(variables) if isinstance(Weight.of(it), Weight)]
        dense = [at for at in dense if any(task[at] is not None for task in by_task)]
        originals = [
            [tf.zeros_like(variables[at]) if task[at] is None else tf.convert_to_tensor(task[at]) for at in dense]
            for task in by_task
        ]
        for own in originals if dense else ():
            for other in [each for each in originals if each is not own]:
                along = tf.minimum(tf.math.divide_no_nan(_dot(own, other), _dot(other, other)), 0)
                own = [mine - along * theirs for mine, theirs in zip(own, other, strict=True)]
            results.append(own)
        sums = dict(zip(dense, map(tf.add_n, zip(*results, strict=True)), strict=True))
        return [
            (sums[at] if at in sums else add([it[at] for it in by_task]), variables[at]) for at in range(len(variables))
        ]


def _dot(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    return tf.add_n([tf.reduce_sum(a * b) for a, b in zip(first, second, strict=True)])


def add(gradients: Sequence[Tensor]) -> Tensor:
    """Of one variable. Any may be None."""
    given = [each for each in gradients if each is not None]
    if len(given) < 2:
        return given[0] if given else None
    if all(isinstance(each, tf.IndexedSlices) for each in given):
        values, indices = tf.concat([it.values for it in given], 0), tf.concat([it.indices for it in given], 0)
        return tf.IndexedSlices(values, indices, given[0].dense_shape)
    return tf.add_n([tf.convert_to_tensor(each) for each in given])


def split(grads: Sequence[Tensor], variables: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """(gradient, table) for embedding layers, and (gradient, weight) for the rest."""
    pairs = [(gradient, Weight.of(it)) for gradient, it in zip(grads, variables, strict=True) if gradient is not None]
    rows = [(gradient, member) for gradient, member in pairs if isinstance(member, Table)]
    if not all(isinstance(gradient, tf.IndexedSlices) for gradient, _ in rows):
        raise InputError("An embedding layer's gradient is a tf.IndexedSlices, and must reach the optimizer as one.")
    return rows, [(gradient, member) for gradient, member in pairs if isinstance(member, Weight) and all(member.shape)]


def step(
    rows: Sequence[tuple[Tensor, Table]],
    iterations: Tensor,
    dense: Sequence[Weight] = (),
    gradients: Sequence[Tensor] = (),
    given: Settings | None = None,
    rate: Tensor = 0.0,
) -> Tensor:
    """Update tables and weights in the store, and take the weights' new values. Returns a tensor that follows that."""
    own, exchanges = [table for _, table in rows], dict[Any, Exchange]()
    model_store.gather([*own, *dense])

    def push(rate: Array, *arrays: Array) -> list[Array]:
        place = [*own, *dense][0].settled()
        with place.lock:
            return push_to(place, rate, arrays)

    def push_to(place: model_store.ModelStore, rate: Array, arrays: Sequence[Array]) -> list[Array]:
        by_name, rates = defaultdict[str, list[SparseGradients]](list), {}
        for n, table in enumerate(own):
            tickets, pooled, scheduled = arrays[3 * n : 3 * n + 3]
            by_name[table.name] += table.updates(tickets, pooled)
            rates[table.name] = table.settings._rate(float(scheduled)) if table.settings.schedule else None
        known = {name: np.array([rate], np.float32) for name, rate in rates.items() if rate is not None}
        updates = [merged(each, known.get(name)) for name, each in by_name.items() if each]
        if not dense or given is None:
            return place.step(updates, [], lambda: [rate])
        values = arrays[-len(dense) :]
        dense_weights.attach(place, dense, values, given)
        if (key := (place, *(weight.parameter for weight in dense))) not in exchanges:
            exchanges[key] = Exchange(place, dense)
        exchanges[key].send_assigned(values)
        update = exchanges[key].update(arrays[3 * len(own) : -len(dense)], given._rate(float(rate)))
        return [rate, *place.step(updates, [update], exchanges[key].receive)]

    inputs = [tf.cast(rate, tf.float32)]
    for gradient, table in rows:
        schedule = table.settings.schedule
        inputs += [gradient.indices, gradient.values, schedule(iterations) if schedule else 0.0]
    inputs += [tf.cast(each, tf.float32) for each in (*gradients, *(weight.variable for weight in dense))]
    done, *values = graph.call(push, inputs, [tf.float32] * (1 + len(dense)))
    for weight, value in zip(dense, values, strict=True):
        variable = weight.variable
        value = tf.cast(tf.ensure_shape(value, weight.shape), variable.dtype)
        variable.assign(variable.constraint(value) if variable.constraint else value)
    return done
