"""All that training and scoring know of a model: functions of some slices, over arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparseloom.arrays import Floats, Ints
from sparseloom.config.resolved import ModelConfig
from sparseloom.data.examples import Examples
from sparseloom.errors import InputError
from sparseloom.kernels.dense.loss import Target
from sparseloom.kernels.embedding.gradient_sums import BagGradients
from sparseloom.runtime.objectives import Objective, Outputs
from sparseloom.store.lookup import Lookup
from sparseloom.store.statistics import Moments


class Slices(NamedTuple):
    """Consecutive slices of a batch. A model computes each on one thread, and as if there were no others.

    1,200 examples with --slice-size 512 have the `ranges` [(0, 512), (512, 1024), (1024, 1200)].
    """

    examples: Examples
    ranges: Sequence[tuple[int, int]]
    """Each slice's examples. Under --negative-rate, a slice may have none."""
    lookup: Lookup
    lengths: Ints
    """[examples, padded sequences]: how many ids each has."""
    loss_weights: Floats
    """[examples]: what each one's loss is multiplied by in the batch's."""
    seed: Callable[[int], int]
    """Gives a slice's seed, for whatever the model draws, from its index in `ranges`."""
    model_plan: Any = None
    """What `ModelRuntime.plan` gave for these slices."""
    shifts: Floats = np.zeros((0, 0), np.float32)
    """[examples, labels], or empty: what is added to the outputs. `gradients` overwrites each with its own gradient."""
    shared_fields: Ints = np.zeros(0, np.int64)
    """The lookup's fields whose ids all examples share, and which it has for the first alone. Only a fused network
    takes any, and only in scoring."""


class Gradients(NamedTuple):
    """What a backward pass gives, slice by slice, besides the dense parameters' gradients."""

    bags: BagGradients
    losses: Sequence[float]
    sum_abs_outputs: Sequence[float]
    """These show divergence before the loss overflows."""
    moments: Sequence[Sequence[Moments | None]]
    """For each of the running statistics, what the slices add to it."""


def check_gradients_fit(num_floats: int) -> None:
    """Refuse a batch whose bags' gradients are too many for the 32-bit offsets of `BagGradients`."""
    if num_floats >= 2**32:
        raise InputError(f"A batch's gradients can be at most 2**32 values, not {num_floats:,}. Lower --batch-size.")


def target_of(objective: Objective) -> Target:
    """Return what a kernel needs to know of an objective, which must have one label."""
    [task] = objective.tasks
    return Target(
        binary=task.predicts_probability,
        offset=float(task.label.offset),
        scale=float(task.label.scale),
        weight=float(task.weight),
    )


class StatisticsSpec(NamedTuple):
    """The settings of one `GlobalNorm`'s running statistics."""

    features: int
    max_count: int | None


class ModelRuntime(ABC):
    """A dense model, computed by kernels or by PyTorch. It holds no embeddings."""

    config: ModelConfig
    """What it was built from."""
    objective: Objective
    """What it is trained for, and judged by."""

    @abstractmethod
    def weights(self) -> Mapping[str, Floats]:
        """Return the dense parameters' first values, by name."""

    def statistics(self) -> Mapping[str, StatisticsSpec]:
        """Return the running statistics that the store is to keep for it, by name."""
        return {}

    def constants(self) -> str:
        """Return a digest of the tensors that aren't trained. It is empty if there are none."""
        return ""

    def check_trainable(self) -> None:
        """Refuse a model that could predict, but that a run couldn't train and validate."""
        return

    def plan(self, slices: Slices) -> object:
        """Return what can be worked out for some slices without any weights. Another thread may do this ahead."""
        return None

    @abstractmethod
    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        """Set the dense parameters and the statistics, between steps."""

    @abstractmethod
    def gradients(self, rows: Floats, slices: Slices, grad_dense: Sequence[Floats]) -> Gradients:
        """Run each slice forwards and backwards. `rows` are the embeddings of the lookup's distinct ids.

        `grad_dense` gets each parameter's gradient, with the slices' added in the order of a `TreeSum`.
        """

    @abstractmethod
    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        """Compute the slices' outputs. Several threads may do so at once, but none may `load` meanwhile."""

    def begin_outputs(self, rows: Floats, slices: Slices) -> Callable[[], Outputs]:
        """Do what little of `outputs` comes before the forward pass, and return the rest, for any thread to call."""
        return lambda: self.outputs(rows, slices)
