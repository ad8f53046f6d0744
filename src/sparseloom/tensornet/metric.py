"""`tn.metric`: click rates and calibration. Each is of one rank's examples."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from sparseloom.tensornet._impl.graph import Tensor

__all__ = ["COPC", "CTR", "PCTR"]

# The weighted sums that each metric keeps.
_LABELS = 0
_PREDICTIONS = 1
_ONES = 2


class _Ratio(keras.metrics.Metric):  # type: ignore[misc]
    """The ratio of two of the sums. They are float64, as float32 would stop counting at 2**24."""

    _NUMERATOR: ClassVar[int]
    _DENOMINATOR: ClassVar[int]

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name or type(self).__name__, dtype=dtype)
        self._sums = self.add_variable(shape=(3,), initializer="zeros", dtype="float64", name="sums")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        labels = _as_matrix(y_true)
        predictions = _as_matrix(y_pred)
        ones = tf.ones_like(labels if self._NUMERATOR == _LABELS else predictions)
        weights = 1 if sample_weight is None else _as_matrix(sample_weight)
        self._sums.assign_add(tf.stack([tf.reduce_sum(terms * weights) for terms in (labels, predictions, ones)]))

    def result(self) -> Tensor:
        sums = tf.convert_to_tensor(self._sums)
        return tf.cast(tf.math.divide_no_nan(sums[self._NUMERATOR], sums[self._DENOMINATOR]), self.dtype)


def _as_matrix(values: Tensor) -> Tensor:
    """Return values of any shape as float64 [examples, values an example]."""
    values = tf.cast(tf.experimental.numpy.atleast_1d(values), tf.float64)
    shape = tf.shape(values)
    return tf.reshape(values, [shape[0], tf.reduce_prod(shape[1:])])


@keras.saving.register_keras_serializable("sparseloom")
class CTR(_Ratio):
    """The mean label.

    Args:
        name: Its name in the logs, by default "CTR".
        dtype: The result's type.

    Example:
        ```python
        model.compile(optimizer, "binary_crossentropy", metrics=[tn.metric.CTR()])
        ```
    """

    _NUMERATOR = _LABELS
    _DENOMINATOR = _ONES


@keras.saving.register_keras_serializable("sparseloom")
class PCTR(_Ratio):
    """The mean prediction.

    Args:
        name: Its name in the logs, by default "PCTR".
        dtype: The result's type.

    Example:
        ```python
        model.compile(optimizer, "binary_crossentropy", metrics=[tn.metric.PCTR()])
        ```
    """

    _NUMERATOR = _PREDICTIONS
    _DENOMINATOR = _ONES


@keras.saving.register_keras_serializable("sparseloom")
class COPC(_Ratio):
    """Clicks over predicted clicks: the sum of labels over the sum of predictions, or 0 if that is 0.

    Args:
        name: Its name in the logs, by default "COPC".
        dtype: The result's type.

    Example:
        ```python
        model.compile(optimizer, "binary_crossentropy", metrics=[tn.metric.COPC()])
        ```
    """

    _NUMERATOR = _LABELS
    _DENOMINATOR = _PREDICTIONS
