"""`tn.metric`. Each is of one rank's examples."""

from typing import Any

import keras
import tensorflow as tf

from sparseloom.tensornet._impl.graph import Tensor

__all__ = ["COPC", "CTR", "PCTR"]


class _Ratio(keras.metrics.Metric):  # type: ignore[misc]
    """Of two among the weighted sums of labels, of predictions and of ones. float32 would stop counting at 2**24."""

    _TERMS: tuple[int, int]

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name or type(self).__name__, dtype=dtype)
        self._sums = self.add_variable(shape=(3,), initializer="zeros", dtype="float64", name="sums")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        labels, predictions = _rows(y_true), _rows(y_pred)
        weights = 1 if sample_weight is None else _rows(sample_weight)
        terms = (labels, predictions, tf.ones_like((labels, predictions)[self._TERMS[0]]))
        self._sums.assign_add(tf.stack([tf.reduce_sum(term * weights) for term in terms]))

    def result(self) -> Tensor:
        sums = tf.convert_to_tensor(self._sums)
        return tf.cast(tf.math.divide_no_nan(sums[self._TERMS[0]], sums[self._TERMS[1]]), self.dtype)


def _rows(values: Tensor) -> Tensor:
    values = tf.cast(tf.experimental.numpy.atleast_1d(values), tf.float64)
    return tf.reshape(values, [tf.shape(values)[0], tf.reduce_prod(tf.shape(values)[1:])])


@keras.saving.register_keras_serializable("sparseloom")
class CTR(_Ratio):
    """The mean label."""

    _TERMS = (0, 2)


@keras.saving.register_keras_serializable("sparseloom")
class PCTR(_Ratio):
    """The mean prediction."""

    _TERMS = (1, 2)


@keras.saving.register_keras_serializable("sparseloom")
class COPC(_Ratio):
    """The sum of labels over the sum of predictions, or 0 if that is 0."""

    _TERMS = (0, 1)
