"""The distributions of new rows."""

from dataclasses import dataclass

from sparseloom.kernels.table import hash_index
from sparseloom.store.settings import LARGEST, Setting


@dataclass(frozen=True)
class Initializer(Setting):
    def _draw(self) -> tuple[int, float, float]:
        """The standard distribution to draw from, then the shift and the scale to apply."""
        raise NotImplementedError


@dataclass(frozen=True)
class Normal(Initializer):
    """Normal around 0, reaching to four standard deviations."""

    std: float = 0.01

    def __post_init__(self) -> None:
        self._check("std")

    def _draw(self) -> tuple[int, float, float]:
        return hash_index.NORMAL, 0.0, self.std


@dataclass(frozen=True)
class Uniform(Initializer):
    """Uniform from `low` to `high`."""

    low: float = -0.05
    high: float = 0.05

    def __post_init__(self) -> None:
        self._check("low", least=-LARGEST)
        self._check("high", least=self.low)

    def _draw(self) -> tuple[int, float, float]:
        return hash_index.UNIFORM, self.low, self.high - self.low


@dataclass(frozen=True)
class Constant(Initializer):
    """The same value everywhere."""

    value: float = 0.0

    def __post_init__(self) -> None:
        self._check("value", least=-LARGEST)

    def _draw(self) -> tuple[int, float, float]:
        return hash_index.CONSTANT, self.value, 0.0
