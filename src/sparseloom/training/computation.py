"""All that the step loop knows of a model: functions of one slice, over arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from sparseloom.data.examples import Examples
from sparseloom.kernels.jit import Floats
from sparseloom.store.lookup import Lookup


class Slice(NamedTuple):
    examples: Examples
    lookup: Lookup
    shares: Floats
    """What each example's loss is multiplied by in the batch's."""


class Gradients(NamedTuple):
    rows: Floats
    """For the slice's keys."""
    dense: Sequence[Floats | None]
    loss: float
    magnitude: float
    """The sum of the outputs' sizes, which shows divergence before the loss overflows."""


class Outputs(NamedTuple):
    """Both are [rows, labels]."""

    raw: Floats
    """Logits or values."""
    predictions: Floats
    """Probabilities or values."""


class Computation(Protocol):
    def parameters(self) -> Mapping[str, Floats]:
        """The dense parameters by name."""

    def load(self, values: Sequence[Floats], training: bool) -> None:
        """Set the dense parameters, between steps."""

    def gradients(self, rows: Floats, part: Slice) -> Gradients:
        """`rows` are those of the slice's keys. Called from several threads at once."""

    def outputs(self, rows: Floats, part: Slice) -> Outputs: ...
