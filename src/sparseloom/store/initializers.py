"""The distributions that a table's new rows are drawn from."""

from dataclasses import dataclass
from typing import NamedTuple

from sparseloom.kernels.table import hash_index
from sparseloom.store.settings import LARGEST, Setting


class Distribution(NamedTuple):
    """An initializer as the kernels see it: a weight is `shift + scale * x`, with x from a standard distribution."""

    code: int
    shift: float
    scale: float


class Initializer(Setting):
    """How new rows start. A subclass is a frozen dataclass that checks its fields and defines `_distribution`."""

    def _distribution(self) -> Distribution:
        raise NotImplementedError


def distribution_of(initializer: Initializer) -> Distribution:
    return initializer._distribution()


@dataclass(frozen=True)
class Normal(Initializer):
    """Weights start from a normal distribution around 0, which reaches to four standard deviations.

    Args:
        std: The standard deviation.

    >>> import sparseloom as sl
    >>> table = sl.Store().table("t", dim=1000, init=sl.init.Normal(std=2))
    >>> round(float(table.pull([7]).std()))
    2
    """

    std: float = 0.01

    def __post_init__(self) -> None:
        self._check("std")

    def _distribution(self) -> Distribution:
        return Distribution(hash_index.NORMAL, shift=0.0, scale=self.std)


@dataclass(frozen=True)
class Uniform(Initializer):
    """Weights start from a uniform distribution.

    Args:
        low: Its lower end.
        high: Its upper end.

    >>> import sparseloom as sl
    >>> table = sl.Store().table("t", dim=1000, init=sl.init.Uniform(low=2, high=4))
    >>> round(float(table.pull([7]).mean()))
    3
    """

    low: float = -0.05
    high: float = 0.05

    def __post_init__(self) -> None:
        self._check("low", least=-LARGEST)
        self._check("high", least=self.low)

    def _distribution(self) -> Distribution:
        return Distribution(hash_index.UNIFORM, shift=self.low, scale=self.high - self.low)


@dataclass(frozen=True)
class Constant(Initializer):
    """All weights start at one value.

    Args:
        value: That value.

    >>> import sparseloom as sl
    >>> sl.Store().table("t", dim=2, init=sl.init.Constant(0.5)).pull([7])
    array([[0.5, 0.5]], dtype=float32)
    """

    value: float = 0.0

    def __post_init__(self) -> None:
        self._check("value", least=-LARGEST)

    def _distribution(self) -> Distribution:
        return Distribution(hash_index.CONSTANT, shift=self.value, scale=0.0)
