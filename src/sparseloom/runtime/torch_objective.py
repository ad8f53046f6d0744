"""Between a module's outputs and the labels: the loss that training minimises, and predictions."""

from collections.abc import Callable

import torch

from sparseloom.config.job import Job
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError

OwnLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class TorchObjective:
    """Outputs and labels are [rows, labels], with NaN for a blank label."""

    def __init__(self, job: Job, schema: Schema, own_loss: OwnLoss | None, place: torch.device) -> None:
        self._labels = schema.labels
        self._own_loss = own_loss
        self.has_own_loss = own_loss is not None
        by_label = [(each.offset, each.scale, job.labels[each.name].weight) for each in schema.labels]
        self._offsets, self._scales, self._weights = torch.tensor(by_label, dtype=torch.float32, device=place).T
        self._binary = torch.tensor([label.task == "binary" for label in schema.labels], device=place)

    def predict(self, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits or values, and probabilities or values."""
        raw = self._offsets + self._scales * outputs
        return raw, torch.where(self._binary, raw.sigmoid(), raw)

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        weights = ~labels.isnan() * self._weights
        return torch.sum(self._each(outputs, labels.nan_to_num()) * weights * shares[:, None])

    def beside_constant(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return [rows, labels, 2]: each loss of the outputs, and of always predicting the training rows' mean."""
        of_outputs = self._each(outputs, labels.nan_to_num())
        of_constant = self._each(torch.zeros_like(outputs), labels.nan_to_num())
        return torch.stack([of_outputs, of_constant], dim=2).float()

    def _each(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self._own_loss is not None:
            losses = self._own_loss(self._offsets + self._scales * outputs, labels)
            if not isinstance(losses, torch.Tensor) or losses.shape != labels.shape:
                found = list(losses.shape) if isinstance(losses, torch.Tensor) else type(losses).__name__
                raise InputError(f"The model's loss must return [rows, labels] values, not {found}.")
            return losses
        columns = [
            torch.nn.functional.binary_cross_entropy_with_logits(output + each.offset, label, reduction="none")
            if each.task == "binary"
            else (output - (label - each.offset) / each.scale) ** 2
            for each, output, label in zip(self._labels, outputs.unbind(1), labels.unbind(1), strict=True)
        ]
        return torch.stack(columns, dim=1)
