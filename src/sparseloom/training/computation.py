"""All that the step loop knows of a model: functions of one slice, over arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from sparseloom.data.examples import Examples
from sparseloom.kernels.jit import Floats, Ints
from sparseloom.store.lookup import Lookup
from sparseloom.store.statistics import Moments


class Slice(NamedTuple):
    examples: Examples
    lookup: Lookup
    lengths: Ints
    """[rows, padded sequences]."""
    shares: Floats
    """What each example's loss is multiplied by in the batch's."""
    seed: int
    """For whatever the model draws."""


class Gradients(NamedTuple):
    rows: Floats
    """For the slice's keys."""
    dense: Sequence[Floats | None]
    loss: float
    magnitude: float
    """The sum of the outputs' sizes, which shows divergence before the loss overflows."""
    moments: Sequence[Moments | None] = ()
    """What the slice adds to each of the running statistics."""


class Watched(NamedTuple):
    """The settings of some running statistics."""

    features: int
    max_count: int | None


class Outputs(NamedTuple):
    """Both are [rows, labels]."""

    raw: Floats
    """Logits or values."""
    predictions: Floats
    """Probabilities or values."""


class Computation(Protocol):
    def weights(self) -> Mapping[str, Floats]:
        """The dense parameters' first values, by name."""

    def statistics(self) -> Mapping[str, Watched]: ...

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        """Set the dense parameters and the statistics, between steps."""

    def gradients(self, rows: Floats, part: Slice) -> Gradients:
        """`rows` are those of the slice's keys. Called from several threads at once, and never for no examples."""

    def outputs(self, rows: Floats, part: Slice) -> Outputs: ...
