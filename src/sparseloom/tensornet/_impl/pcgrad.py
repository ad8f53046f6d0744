"""`tn.model.PCGradModel`."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from sparseloom.errors import InputError
from sparseloom.tensornet._impl.graph import Tensor
from sparseloom.tensornet._impl.keras_model import GradientFunction, Model
from sparseloom.tensornet._impl.step import add_gradients
from sparseloom.tensornet.optimizer import PCGrad


@keras.saving.register_keras_serializable("sparseloom")
class PCGradModel(Model):
    """A `Model` whose outputs are tasks, and whose tasks' dense gradients are kept from working against each other.

    Its arguments are those of `keras.Model`. Compile it with `tn.optimizer.PCGrad`.

    Example:
        ```python
        model = tn.model.PCGradModel(inputs, [click, spend])
        model.compile(tn.optimizer.PCGrad(tn.core.Adam()), ["binary_crossentropy", "mse"])
        ```
    """

    _SEVERAL_BACKWARD_PASSES = True

    def _objective(self, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, GradientFunction]:
        if not isinstance(self.optimizer, PCGrad):
            raise InputError("A PCGradModel must be compiled with tn.optimizer.PCGrad.")
        # One output may feed another. Only the loss reads these copies, so each one's gradient is its own task's.
        outputs = keras.tree.map_structure(_copy_output, y_pred)
        loss, _ = super()._objective(x, y, outputs, sample_weight)
        penalty = sum(self.losses) if self.losses else None

        def compute_gradients(tape: Any, variables: Sequence[Any]) -> list[tuple[Tensor, Any]]:
            task_losses = _task_losses(tape, loss, keras.tree.flatten(outputs))
            projected = self.optimizer.compute_gradients(task_losses, variables, tape)
            if penalty is None:
                return list(projected)
            penalty_gradients = tape.gradient(penalty, variables)
            return [
                (add_gradients([gradient, penalty_gradient]), variable)
                for (gradient, variable), penalty_gradient in zip(projected, penalty_gradients, strict=True)
            ]

        return loss, compute_gradients


def _task_losses(tape: Any, loss: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each output that the loss reads, a number with the gradient of that output's part of the loss."""
    task_losses = []
    for output in outputs:
        sources = [output]
        if hasattr(output, "_keras_logits"):
            sources.append(output._keras_logits)
        gradients = tape.gradient(loss, sources)
        with tape:
            terms = [
                tf.reduce_sum(source * tf.stop_gradient(gradient))
                for source, gradient in zip(sources, gradients, strict=True)
                if gradient is not None
            ]
            if terms:
                task_losses.append(tf.add_n(terms))
    return task_losses


def _copy_output(output: Tensor) -> Tensor:
    """Copy an output with the logits that an activation has left on it, which Keras's cross-entropies prefer."""
    copy = tf.identity(output)
    if hasattr(output, "_keras_logits") and tf.is_tensor(output._keras_logits):
        copy._keras_logits = tf.identity(output._keras_logits)
    return copy
