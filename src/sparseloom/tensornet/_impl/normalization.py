"""The global normalization layers."""

from typing import Any

import keras
import tensorflow as tf

from sparseloom.errors import InputError
from sparseloom.store.settings import check_float, check_int
from sparseloom.tensornet import core
from sparseloom.tensornet._impl import graph
from sparseloom.tensornet._impl.graph import Tensor
from sparseloom.tensornet._impl.running_stats import Norm


class TNBatchNormalizationBase(keras.layers.Layer):  # type: ignore[misc]
    _PCTRDNN = False

    def __init__(
        self,
        center: bool = True,
        scale: bool = True,
        epsilon: float = 1e-5,
        momentum: float = 0.99,
        name: str | None = None,
        synchronized: bool = False,
        sync_freq: int = 1,
        max_count: float = 100000,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.supports_jit, self.supports_masking = False, True
        self.center, self.scale, self.epsilon = center, scale, check_float("epsilon", epsilon)
        self.momentum, self.max_count = check_float("momentum", momentum), int(check_float("max_count", max_count))
        if self.momentum > 1:
            raise InputError(f"momentum must be from 0 to 1, not {momentum!r}.")
        self.synchronized, self.sync_freq = synchronized, check_int("sync_freq", sync_freq, 1, 2**53)
        self.bn_table_handle = Norm(self._PCTRDNN, self.momentum, self.max_count, sync_freq if synchronized else None)

    def build(self, input_shape: Any) -> None:
        if (features := input_shape[-1]) is None:
            raise InputError(
                f'Layer "{self.name}" must know the size of the last axis, and the shape is {input_shape}.'
            )

        def weight(name: str, start: str, trainable: bool) -> Any:
            return self.add_weight(shape=(features,), initializer=start, trainable=trainable, name=name, autocast=False)

        self.gamma = weight("gamma", "ones", True) if self.scale else None
        self.beta = weight("beta", "zeros", True) if self.center else None
        self.moving_mean = weight("moving_mean", "zeros", False)
        self.moving_variance = weight("moving_variance", "ones", False)
        self.bn_table_handle.features, self.bn_table_handle.pair = features, [self.moving_mean, self.moving_variance]

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Inference reads only the layer's variables, so a SavedModel of it needs no store."""
        values, pair = tf.cast(inputs, tf.float32), self.bn_table_handle.pair
        if training and self.trainable:
            rows = tf.reshape(tf.stop_gradient(values), [-1, self.bn_table_handle.features])
            batch = [tf.shape(rows)[0], *tf.nn.moments(rows, [0])]
            results = graph.call(self.bn_table_handle.observe, batch, [tf.float32] * 4)
            *pair, next_mean, next_variance = (tf.ensure_shape(each, rows.shape[1:]) for each in results)
            self.moving_mean.assign(next_mean)
            self.moving_variance.assign(next_variance)
        mean, variance = map(tf.convert_to_tensor, pair)
        factor = tf.math.rsqrt(variance + self.epsilon)
        outputs = (values - mean) * (factor * self.gamma if self.scale else factor)
        return tf.cast(outputs + self.beta if self.center else outputs, self.compute_dtype)

    def save_bn_table(self, filepath: str) -> None:
        core.save_bn_table(self.bn_table_handle, filepath)

    def load_bn_table(self, filepath: str) -> None:
        core.load_bn_table(self.bn_table_handle, filepath)


@keras.saving.register_keras_serializable("sparseloom")
class TNBatchNormalization(TNBatchNormalizationBase):
    """gamma * (x - mean) / sqrt(variance + epsilon) + beta, by the statistics of all examples so far, this batch's too.

    Past `max_count` examples, a batch of c moves them by about (1 - momentum) * c / max_count of the way to its own.
    Ranks exchange them every `sync_freq` batches if `synchronized`, and always when `fit` ends.
    """


@keras.saving.register_keras_serializable("sparseloom")
class PCTRDNNBatchNormalization(TNBatchNormalizationBase):
    """The same, but by the examples before this batch, and with the undivided sum of (x - mean) ** 2 as variance."""

    _PCTRDNN = True
