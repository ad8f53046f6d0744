"""All that the step loop knows of a model: functions of some slices, over arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from sparseloom.arrays import Floats, Ints
from sparseloom.data.examples import Examples
from sparseloom.store.lookup import Lookup
from sparseloom.store.statistics import Moments


class Slices(NamedTuple):
    """Consecutive slices of a batch. A model computes each on one thread, and as if there were no others."""

    examples: Examples
    ranges: Sequence[tuple[int, int]]
    """Each slice's rows. A slice may have none."""
    lookup: Lookup
    lengths: Ints
    """[rows, padded sequences]."""
    shares: Floats
    """What each example's loss is multiplied by in the batch's."""
    seed: Callable[[int], int]
    """Of a slice, for whatever the model draws."""


class Gradients(NamedTuple):
    """Slice by slice."""

    pooled: Sequence[Floats]
    """By the rows that `lookup.pool` gives."""
    losses: Sequence[float]
    magnitudes: Sequence[float]
    """The sums of the outputs' sizes, which show divergence before the loss overflows."""
    moments: Sequence[Sequence[Moments | None]]
    """For each of the running statistics, what the slices add to it."""


class StatisticsSpec(NamedTuple):
    """The settings of some running statistics."""

    features: int
    max_count: int | None


class Outputs(NamedTuple):
    raw: Floats
    """[examples, labels]: logits or values."""
    predictions: Floats
    """[examples, labels]: probabilities or values."""
    own_losses: Floats | None = None
    """[examples, labels, 2]: a module's own loss, of its outputs and of a constant's, if it has one and was asked."""


class ModelRuntime(Protocol):
    def weights(self) -> Mapping[str, Floats]:
        """The dense parameters' first values, by name."""

    def statistics(self) -> Mapping[str, StatisticsSpec]: ...

    def constants(self) -> str:
        """A digest of the tensors that aren't trained. Empty if there are none."""

    def check_trainable(self) -> None:
        """Refuse a model that could predict, but that a run couldn't train and validate."""

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        """Set the dense parameters and the statistics, between steps."""

    def gradients(self, rows: Floats, slices: Slices, dense: Sequence[Floats]) -> Gradients:
        """`rows` are those of the lookup's keys. `dense` gets each parameter's gradients, as [slices, *shape].

        Those are views of one matrix, with a row for each slice.
        """

    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        """Compute the slices' outputs. Several threads may do so at once, but none may `load` meanwhile."""
