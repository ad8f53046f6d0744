"""The layer that lets a model learn the effect of an item's position, and predict without it."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from sparseloom.errors import InputError
from sparseloom.store.arguments import as_ids
from sparseloom.tensornet._impl.bags import as_sparse
from sparseloom.tensornet._impl.graph import Tensor


@keras.saving.register_keras_serializable("sparseloom")
class PositionMappingLayer(keras.layers.Layer):  # type: ignore[misc]
    """In training, the one-hot of each example's value among `position_array`. Otherwise, always that of the first."""

    def __init__(self, position_array: Iterable[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        positions = as_ids(list(position_array)).view("int64").reshape(-1).tolist()
        if not positions or len(set(positions)) < len(positions):
            raise InputError(f"position_array must hold at least one value, and none twice. It is {positions}.")
        self._positions = tuple(positions)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], len(self._positions)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        given, count = as_sparse(inputs, self.name), len(self._positions)
        examples = given.dense_shape[0]
        if not training:
            return tf.one_hot(tf.zeros([examples], tf.int64), count, dtype=self.compute_dtype)
        matches = tf.cast(given.values[:, None] == tf.constant(self._positions, tf.int64), self.compute_dtype)
        one_hot = tf.math.unsorted_segment_sum(matches, given.indices[:, 0], examples)
        sound = tf.reduce_all(tf.reduce_sum(one_hot, 1) == 1) & (tf.size(given.values, tf.int64) == examples)
        message = f'Layer "{self.name}" needs one value of its position_array for each example. The values are:'
        with tf.control_dependencies([tf.debugging.Assert(sound, [message, given.values], summarize=32)]):
            return tf.identity(one_hot)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "position_array": list(self._positions)}
