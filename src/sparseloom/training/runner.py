"""Who takes the loop's steps: this process, or workers."""

from collections.abc import Mapping
from itertools import count
from typing import NamedTuple, Protocol

from sparseloom.training.segment import TrainingSegment
from sparseloom.training.step import TrainStep


class Step(NamedTuple):
    rows: int
    loss: float
    ends_epoch: bool
    settled: bool
    """Whether the store holds this step's state and will until the next is asked for. Workers run ahead."""


class StepRunner(Protocol):
    def take(self, horizon: int) -> Step:
        """The next step. No step beyond `horizon` may be begun, so that one is settled if none has been."""

    def seconds(self) -> Mapping[str, float]:
        """That each phase of the steps has taken so far, on average over the workers."""

    def close(self) -> None: ...


class LocalRunner:
    def __init__(self, learner: TrainStep, stint: TrainingSegment, first: int, origin: int) -> None:
        self._learner, self._full_size = learner, stint.full_size
        self._numbers, self._batches = count(first), stint.feed.batches(first - origin)

    def take(self, horizon: int) -> Step:
        with self._learner.clock("read"):
            step, (examples, ends_epoch) = next(self._numbers), next(self._batches)
        return Step(*self._learner.step(examples, self._full_size, step), ends_epoch, settled=True)

    def seconds(self) -> Mapping[str, float]:
        return self._learner.clock.seconds

    def close(self) -> None:
        self._batches.close()
