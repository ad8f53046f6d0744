"""An `Objective` for autograd: from a module's outputs to the loss that training minimises, and to predictions.

Outputs and labels here are [examples, labels], with NaN for a blank label.
"""

from collections.abc import Callable

import torch

from sparseloom.config.resolved import ModelConfig
from sparseloom.errors import InputError
from sparseloom.runtime.objectives import Objective

LossFn = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""A module's `loss`: from logits or values, and labels, to a loss for each."""


class TorchObjective(Objective):
    """Each label's built-in loss, on one device."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        super().__init__(config.labels, config.label_weights)
        by_label = [(task.label.offset, task.label.scale, task.weight) for task in self.tasks]
        self._offsets, self._scales, self._weights = torch.tensor(by_label, dtype=torch.float32, device=device).T
        self._is_probability = torch.tensor([task.predicts_probability for task in self.tasks], device=device)

    def predict(self, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return logits or values, and probabilities or values."""
        raw = self._raw(outputs)
        return raw, torch.where(self._is_probability, raw.sigmoid(), raw)

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor, loss_weights: torch.Tensor) -> torch.Tensor:
        """Return the sum of the losses, each times its label's weight and its example's. A blank label adds nothing."""
        label_weights = ~labels.isnan() * self._weights
        return torch.sum(self._losses(outputs, labels.nan_to_num()) * label_weights * loss_weights[:, None])

    def _raw(self, outputs: torch.Tensor) -> torch.Tensor:
        raw: torch.Tensor = self._offsets + self._scales * outputs
        return raw

    def _losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        columns = zip(self.tasks, outputs.unbind(1), labels.unbind(1), strict=True)
        return torch.stack([task.torch_losses(output, label) for task, output, label in columns], dim=1)


class OwnLossObjective(TorchObjective):
    """The loss that a user's module defines. Predictions and metrics still go by each label's task."""

    def __init__(self, config: ModelConfig, device: torch.device, loss_fn: LossFn) -> None:
        super().__init__(config, device)
        self._loss_fn = loss_fn

    def losses_beside_constant(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return `Outputs.own_losses`: each loss of the outputs, and of always predicting the training mean."""
        of_outputs = self._losses(outputs, labels.nan_to_num())
        of_constant = self._losses(torch.zeros_like(outputs), labels.nan_to_num())
        return torch.stack([of_outputs, of_constant], dim=2).float()

    def _losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        losses = self._loss_fn(self._raw(outputs), labels)
        if not isinstance(losses, torch.Tensor) or losses.shape != labels.shape:
            raise InputError(f"The model's loss must return [rows, labels] values, not {shape_or_type(losses)}.")
        return losses


def objective_of(config: ModelConfig, module: torch.nn.Module, device: torch.device) -> TorchObjective:
    """Return the objective that a module is trained for: its own `loss`, if it has one."""
    loss_fn = getattr(module, "loss", None)
    if loss_fn is None:
        return TorchObjective(config, device)
    return OwnLossObjective(config, device, loss_fn)


def shape_or_type(value: object) -> str:
    """Describe, for an error, what a user's code has returned in place of the right tensor."""
    return str(list(value.shape)) if isinstance(value, torch.Tensor) else type(value).__name__
