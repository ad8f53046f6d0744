"""`tn.model.PCGradModel`."""

from typing import Any

import keras
import tensorflow as tf

from sparseloom.errors import InputError
from sparseloom.tensornet import optimizer
from sparseloom.tensornet._impl.graph import Tensor
from sparseloom.tensornet._impl.keras_model import Model


@keras.saving.register_keras_serializable("sparseloom")
class PCGradModel(Model):
    """Each output is a task. Compile it with `tn.optimizer.PCGrad`."""

    _SEVERAL_BACKWARD_PASSES = True

    def _objective(self, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Any]:
        if not isinstance(self.optimizer, optimizer.PCGrad):
            raise InputError("A PCGradModel must be compiled with tn.optimizer.PCGrad.")
        # One output may feed another. Only the loss reads these copies, so each one's gradient is its own task's.
        copies = keras.tree.map_structure(_copy, y_pred)
        loss, _ = super()._objective(x, y, copies, sample_weight)
        penalty = sum(self.losses) if self.losses else None

        def gradients_of(tape: Any, variables: Any) -> Any:
            tasks = []
            for copy in keras.tree.flatten(copies):
                read = [copy, copy._keras_logits] if hasattr(copy, "_keras_logits") else [copy]
                pairs = [pair for pair in zip(read, tape.gradient(loss, read), strict=True) if pair[1] is not None]
                with tape:
                    if pairs:
                        tasks.append(tf.add_n([tf.reduce_sum(each * tf.stop_gradient(slope)) for each, slope in pairs]))
            projected = self.optimizer.compute_gradients(tasks, variables, tape)
            extras = [None] * len(variables) if penalty is None else tape.gradient(penalty, variables)
            return [(optimizer.add([own, extra]), it) for (own, it), extra in zip(projected, extras, strict=True)]

        return loss, gradients_of


def _copy(output: Tensor) -> Tensor:
    """Keras's cross-entropies prefer the logits that an activation has left on its result."""
    copy = tf.identity(output)
    if hasattr(output, "_keras_logits") and tf.is_tensor(output._keras_logits):
        copy._keras_logits = tf.identity(output._keras_logits)
    return copy
