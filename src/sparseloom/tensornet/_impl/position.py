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
    """Gives the one-hot of each example's position in training, and otherwise always that of the first position.

    Args:
        position_array: The ids that a position may have, each once.

    Example:
        ```python
        layer = tn.layers.PositionMappingLayer([7, 5, 9])
        layer(tf.constant([9, 5]), training=True)  # [[0, 0, 1], [0, 1, 0]]
        layer(tf.constant([9, 5]))  # [[1, 0, 0], [1, 0, 0]]
        ```
    """

    def __init__(self, position_array: Iterable[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        positions = as_ids(list(position_array)).view("int64").reshape(-1).tolist()
        if not positions or len(set(positions)) < len(positions):
            raise InputError(f"position_array must hold at least one value, and none twice. It is {positions}.")
        self._positions = tuple(positions)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], len(self._positions)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        ids = as_sparse(inputs, self.name)
        num_examples = ids.dense_shape[0]
        if not training:
            return tf.one_hot(tf.zeros([num_examples], tf.int64), len(self._positions), dtype=self.compute_dtype)

        matches = ids.values[:, None] == tf.constant(self._positions, tf.int64)
        one_hot = tf.math.unsorted_segment_sum(tf.cast(matches, self.compute_dtype), ids.indices[:, 0], num_examples)
        has_one_match_each = tf.reduce_all(tf.reduce_sum(one_hot, 1) == 1)
        has_no_other_ids = tf.size(ids.values, tf.int64) == num_examples
        message = f'Layer "{self.name}" needs one value of its position_array for each example. The values are:'
        check = tf.debugging.Assert(has_one_match_each & has_no_other_ids, [message, ids.values], summarize=32)
        with tf.control_dependencies([check]):
            return tf.identity(one_hot)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "position_array": list(self._positions)}
