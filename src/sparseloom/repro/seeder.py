"""Seeding every generator of a loop of your own."""

import numbers
import random
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from sparseloom.errors import InputError
from sparseloom.repro import frameworks, seeds

Reseed = TypeVar("Reseed", bound=Callable[[int], object])

_TWISTER = slice(3, 3 + 624)  # In 64-bit words, where PyTorch's CPU generator keeps its Mersenne Twister's state.
_registering = threading.Lock()  # Not a Seeder's own, so that one can be copied and sent to a worker.


class Seeder:
    """Seeds that follow from (seed, worker, task, epoch) alone, so a resumed epoch draws what an unbroken one would.

    Each is 63 bits of a SHA-256 of those four, so neighbours such as (seed 1, worker 0) and (seed 0, worker 1) are as
    unrelated as any others. A task is a name or a number of your choosing, such as "init" or "train".
    """

    def __init__(self, seed: int, worker: int = 0) -> None:
        self.seed, self.worker = _whole("seed", seed, -(2**63)), _whole("worker", worker, 0)
        self._registered: list[tuple[Callable[[int], object], bool]] = []

    def seed_for(self, task: str | int, epoch: int = 0, *, shared: bool = False) -> int:
        """This worker's own seed, or the one that all workers share."""
        name = task if isinstance(task, str) else _whole("A task that isn't a name", task, 0)
        owner = "all" if shared else self.worker
        return int(seeds.stream(self.seed, "seeder", owner, name, _whole("epoch", epoch, 0))) >> 1

    def register(self, fn: Reseed, *, shared: bool = False) -> Reseed:
        """Have `reseed` call `fn` with a seed. If it refuses one that large, it is given the low 32 bits."""
        if not callable(fn):
            raise InputError(f"register takes a function of a seed, such as generator.manual_seed, not {fn!r}.")
        with _registering:
            self._registered = [*(pair for pair in self._registered if pair[0] != fn), (fn, bool(shared))]
        return fn

    def unregister(self, fn: Callable[[int], object]) -> None:
        if all(each != fn for each, _ in self._registered):
            raise InputError(f"{fn!r} isn't registered.")
        with _registering:
            self._registered = [pair for pair in self._registered if pair[0] != fn]

    def reseed(self, task: str | int, epoch: int = 0, *, shared: bool = False) -> int:
        """Seed Python, NumPy, PyTorch, TensorFlow, Keras and what is registered, and return the seed.

        With `shared`, they all get the seed that workers share, as for a model's first weights. A framework that hasn't
        been imported is seeded when it is.
        """
        seed = self.seed_for(task, epoch, shared=shared)
        if (keras := sys.modules.get("keras")) is not None:  # First, as it also seeds the others, with fewer bits.
            keras.utils.set_random_seed(seed % 2**32)
        random.seed(seed)
        np.random.seed(_words(seed, "numpy"))  # noqa: NPY002
        frameworks.when_loaded("torch", "seed", partial(_seed_torch, seed))
        frameworks.when_loaded("tensorflow", "seed", lambda tensorflow: tensorflow.random.set_seed(seed))
        for fn, always_shared in self._registered:
            own = self.seed_for(task, epoch, shared=shared or always_shared)
            try:
                fn(own)
            except (ValueError, OverflowError):
                fn(own % 2**32)
        return seed


def _words(seed: int, purpose: str, count: int = 4) -> Any:
    """Python, NumPy and PyTorch all use a Mersenne Twister, and from one key would draw the same numbers."""
    return np.random.SeedSequence(int(seeds.stream(seed, purpose))).generate_state(count)


def _seed_torch(seed: int, torch: Any) -> None:
    torch.manual_seed(seed)
    # That used only 32 bits on the CPU, where two of 80,000 seeds would be likely to give one stream.
    state = torch.get_rng_state()
    words = state.numpy().view(np.uint64)
    if len(words) >= _TWISTER.stop and words[_TWISTER.start] == seed % 2**32:
        words[_TWISTER] = _words(seed, "torch", len(words[_TWISTER]))
        torch.set_rng_state(state)


def _whole(what: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number{'' if least else ' of at least 0'}, not {value!r}.")
    return int(value)
