"""`tn.model.Model`."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.models import Functional

from sparseloom.errors import CheckpointError, InputError
from sparseloom.fs import files
from sparseloom.fs.files import Uri
from sparseloom.tensornet import optimizer
from sparseloom.tensornet._impl import graph, loading, ranks, saving
from sparseloom.tensornet._impl.dense_weights import Weight
from sparseloom.tensornet._impl.graph import Tensor
from sparseloom.tensornet._impl.model_state import ModelState
from sparseloom.tensornet._impl.optimizer_settings import Settings
from sparseloom.tensornet._impl.table_files import check_mode
from sparseloom.tools.tensornet import layout


@keras.saving.register_keras_serializable("sparseloom")
class Model(keras.Model):  # type: ignore[misc]
    """A Keras model, functional or subclassed, whose tables train, save and load with it.

    With several ranks, all call `fit`, `save_weights`, `load_weights` and `show_decay` together.
    """

    _SEVERAL_BACKWARD_PASSES = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if len(args) + len({"inputs", "outputs"} & kwargs.keys()) >= 2:
            # Keras would make `Functional` a base of this class for good, and so of every subclassed model.
            self.__class__ = _functional(cast(type, type(self)))
        super().__init__(*args, **kwargs)
        self.is_loaded_from_checkpoint = self._has_trained = self.supports_jit = False
        self._unfinished_load: loading.Load | None = None
        self._loaded_iterations = 0

    @graph.as_written
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(self, Functional):
            args = (self._conformed(args[0]), *args[1:])
        if in_stateless_scope() or any(isinstance(it, keras.KerasTensor) for it in keras.tree.flatten((args, kwargs))):
            return super().__call__(*args, **kwargs)
        ModelState.of(self)
        if self._unfinished_load and tf.executing_eagerly():
            super().__call__(*args, **{**kwargs, "training": False})
            self._finish_load()
        outputs = super().__call__(*args, **kwargs)
        ModelState.of(self)  # The call may have made variables.
        self._finish_load()
        return outputs

    def _conformed(self, inputs: Any) -> Any:
        """As Keras 2 took a parsed example: with features to spare, and a label of one axis for an input of two."""
        if not isinstance(inputs, Mapping):
            return inputs
        wanted = self.input if isinstance(self.input, Mapping) else {it.name: it for it in self.inputs}
        kept = {key: value for key, value in inputs.items() if key in wanted} or inputs
        ranks = {key: len(getattr(it, "shape", ())) for key, it in wanted.items()}
        return {key: _widened(value) if ranks.get(key) == 2 else value for key, value in kept.items()}

    # Training

    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        if isinstance(optimizer, Settings):
            raise InputError(f"Give compile tn.optimizer.Optimizer(tn.core.{type(optimizer).__name__}(...)).")
        super().compile(optimizer, *args, **kwargs)
        ModelState.of(self)
        self._resume_optimizer()

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        own, contents = getattr(self, "optimizer", None), ModelState.of(self)
        if ranks.current().ranks > 1 and not isinstance(own, optimizer.Optimizer):
            raise InputError("Ranks share dense weights through tn.optimizer.Optimizer. Compile the model with that.")
        contents.home.open()
        with ranks.current().pause():
            if trained := self._give_weights():
                trained.attached()
        with graph.plain_errors(), contents.home.overlapping():
            history = super().fit(*args, **kwargs)
        self._has_trained = True
        ModelState.of(self).settle()
        return history

    def _give_weights(self) -> Any:
        """To the optimizer before its first step, so that ranks start alike, even one that never takes a step."""
        if trained := getattr(getattr(self, "optimizer", None), "dense_table_handle", None):
            trained.add(
                it for it in map(Weight.of, self.trainable_variables) if isinstance(it, Weight) and all(it.shape)
            )
        return trained

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras takes a first epoch's number of batches for that of all. With `BalanceDataset` it isn't."""
        if iterator is not None and ranks.current().peers and iterator.data_adapter.num_batches is None:
            iterator.data_adapter.on_epoch_end = lambda: setattr(iterator, "_num_batches", None)
        super()._maybe_symbolic_build(iterator, data_batch)

    def _make_function(self, step_function: Any) -> Any:
        """Keras takes each batch apart in Python, which for dozens of sparse features takes milliseconds."""
        usual = super()._make_function(step_function)
        if self.run_eagerly or self.steps_per_execution != 1:
            return usual
        in_graph = tf.function(lambda batch: step_function(batch.get_value()), autograph=False, reduce_retracing=True)

        def function(iterator: Any) -> Any:
            if not isinstance(iterator, tf.data.Iterator):
                return usual(iterator)
            if not (batch := iterator.get_next_as_optional()).has_value():
                raise StopIteration
            return in_graph(batch)

        return function

    @graph.as_written
    def train_step(self, data: Any) -> Any:
        x, y, sample_weight = self._unpack(data)
        with tf.GradientTape(persistent=self._SEVERAL_BACKWARD_PASSES) as tape:
            y_pred = self(x, training=True)
            loss, gradients_of = self._objective(x, y, y_pred, sample_weight)
        self._loss_tracker.update_state(loss, sample_weight=tf.shape(keras.tree.flatten(y_pred)[0])[0])
        pairs = gradients_of(tape, self.trainable_variables)
        if isinstance(self.optimizer, optimizer.Optimizer):
            self.optimizer.apply_gradients(pairs)
        else:
            self.backwards(pairs)
            if dense := [pair for pair in pairs if isinstance(Weight.of(pair[1]), Weight)]:
                self.optimizer.apply_gradients(dense)
        self._has_trained = True
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def _objective(self, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Any]:
        """The loss, and a function from the tape and the variables to (gradient, variable) pairs."""
        loss = self._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=True)
        return loss, lambda tape, variables: list(zip(tape.gradient(loss, variables), variables, strict=True))

    @graph.as_written
    def backwards(self, grads_and_vars: Any) -> None:
        """Update the tables in a step of your own. This does nothing with `tn.optimizer.Optimizer`, which has."""
        own = getattr(self, "optimizer", None)
        if not isinstance(own, optimizer.Optimizer):
            rows, _ = optimizer.split(*zip(*grads_and_vars, strict=True))
            if rows:
                optimizer.step(rows, 0 if own is None else own.iterations)

    @graph.as_written
    def test_step(self, data: Any) -> Any:
        return super().test_step(self._unpack(data))

    @graph.as_written
    def predict_step(self, data: Any) -> Any:
        """(labels, predictions), or the predictions alone if the data has no labels."""
        x, y, _ = self._unpack(data)
        y_pred = self(x, training=False)
        return y_pred if y is None else (y, y_pred)

    def _unpack(self, data: Any) -> tuple[Any, Any, Any]:
        """As in Keras 2, a tensor of one axis becomes a column."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        x = x if isinstance(self, Functional) else tf.nest.map_structure(_widened, x)
        return x, tf.nest.map_structure(_widened, y), sample_weight

    def get_metrics_result(self) -> dict[str, Any]:
        """A rank that has had no batch has no metrics yet."""
        return dict(super().get_metrics_result()) if getattr(self._compile_metrics, "built", True) else {}

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        ModelState.of(self).home.open()
        with graph.plain_errors():
            return super().evaluate(*args, **kwargs)

    def predict(
        self, x: Any, batch_size: int | None = None, verbose: Any = "auto", steps: Any = None, callbacks: Any = None
    ) -> Any:
        ModelState.of(self).home.open()
        try:
            with graph.plain_errors():
                return super().predict(x, batch_size, verbose, steps, callbacks)
        except UnboundLocalError as error:  # How Keras ends when there has been no batch, after all the callbacks.
            if "batch_outputs" not in str(error) or not isinstance(x, tf.data.Dataset):
                raise
        specs = tf.function(self.predict_step).get_concrete_function(x.element_spec).structured_outputs
        return tf.nest.map_structure(
            lambda it: np.zeros([0, *(size or 0 for size in it.shape[1:])], it.dtype.as_numpy_dtype), specs
        )

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with graph.plain_errors():
            return super().train_on_batch(*args, **kwargs)

    # Tables and checkpoints

    def show_decay(self, delta_days: float = 0) -> None:
        """Multiply shows and clicks by `show_decay_rate`, once, and add `delta_days` to each row's idle days."""
        contents = ModelState.of(self)
        contents.home.open()
        with ranks.current().pause() as first:
            for table in contents.tables if first else ():
                table.decay(delta_days)

    def save_weights(
        self,
        filepath: Uri,
        overwrite: bool | None = None,
        save_format: str | None = None,
        dt: str | None = "",
        root: bool = True,
        mode: str = "txt",
    ) -> None:
        """Drop the rows that the optimizers' thresholds rule out, and save all else in `filepath/dt`, exactly.

        That is a Sparseloom checkpoint whatever the `mode`. `sparseloom tensornet export` gives TensorNet's layout.

        A folder that holds another model's checkpoints is refused unless `overwrite` is True. If it is False, so is a
        folder that holds any.
        """
        check_mode(mode)
        own = getattr(self, "optimizer", None)
        iterations = self._loaded_iterations if own is None else int(own.iterations.numpy())
        saving.save(ModelState.of(self), iterations, files.locate(filepath), layout.checked_day(dt), overwrite)
        self.is_loaded_from_checkpoint = True

    def load_weights(
        self,
        filepath: Uri,
        by_name: bool = False,
        skip_mismatch: bool = False,
        include_dt: bool = False,
        root: bool = True,
        mode: str = "txt",
    ) -> None:
        """The last day saved in `filepath`, by this class or by TensorNet, or with `include_dt` that very folder.

        With `by_name`, tables and variables that it lacks are left to start afresh; with `skip_mismatch`, also
        variables that it has in another shape.
        """
        check_mode(mode)
        load = loading.Load(_found(filepath, include_dt), by_name or skip_mismatch, skip_mismatch)
        ready = all(layer.built for layer in self._flatten_layers()) or (self.built and self._called)
        load.restore(ModelState.of(self), with_variables=ready)
        self._unfinished_load, self.is_loaded_from_checkpoint = load, True
        with ranks.current().pause():
            if ready:
                self._finish_load()

    def load_sparse_weights(
        self, filepath: Uri, by_name: bool = False, skip_mismatch: bool = False, include_dt: bool = False
    ) -> None:
        """As `load_weights`, but the variables stay as they are."""
        contents = ModelState.of(self)
        loading.Load(_found(filepath, include_dt), by_name or skip_mismatch, skip_mismatch).restore(contents, False)
        with ranks.current().pause() as first:
            if first:
                loading.retire(contents)
        self.is_loaded_from_checkpoint = True

    def _finish_load(self) -> None:
        if (load := self._unfinished_load) is not None:
            with tf.init_scope():
                self._loaded_iterations, self._unfinished_load = load.assign(ModelState.of(self)), None
                self._resume_optimizer()

    def _resume_optimizer(self) -> None:
        if self._give_weights() and self._loaded_iterations:
            self.optimizer.iterations.assign(self._loaded_iterations)
            self._loaded_iterations = 0

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Keras 2, a path that isn't a .keras or .h5 file gets a SavedModel."""
        self._refuse_tables()
        if os.fspath(filepath).endswith((".keras", ".h5", ".hdf5")):
            return super().save(filepath, *args, **kwargs)
        return self.export(os.fspath(filepath), verbose=False)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_tables()
        return super().export(*args, **kwargs)

    def _refuse_tables(self) -> None:
        for layer in (layer for layer in self._flatten_layers() if hasattr(layer, "sparse_table_handle")):
            raise InputError(
                f'The rows of layer "{layer.name}" are in a store, which a model file can\'t hold. Export the dense '
                "sub-model alone, and save the tables with save_weights."
            )


@cache
def _functional(kind: type) -> type:
    if issubclass(kind, Functional):
        return kind
    made = type(kind.__name__, (kind, Functional), {"__module__": kind.__module__})
    package, registered, name = keras.saving.get_registered_name(kind).partition(">")
    if registered:
        keras.saving.register_keras_serializable(package, name)(made)
    return made


def _widened(value: Any) -> Any:
    return value[:, None] if isinstance(value, tf.Tensor | np.ndarray) and value.ndim == 1 else value


def _found(filepath: Uri, include_dt: bool) -> files.Location:
    if (folder := saving.find(root := files.locate(filepath), include_dt)) is None:
        raise CheckpointError(f"{root} holds no checkpoint. Give the folder that was saved to.")
    return folder
