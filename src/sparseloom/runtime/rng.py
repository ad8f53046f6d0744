"""How slices share the process's random generators: PyTorch's, NumPy's and Python's.

A module that draws from them has them to itself for a slice, seeded for that slice. Other modules run side by side.
"""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_condition = threading.Condition()
_num_sharing = 0


def _forget_other_threads() -> None:
    global _condition, _num_sharing
    _condition = threading.Condition()
    _num_sharing = 0


os.register_at_fork(after_in_child=_forget_other_threads)


def state() -> tuple[Any, ...]:
    """Return a value that changes with any draw, and can be compared with `==`."""
    _, numpy_key, *numpy_position = np.random.get_state()  # noqa: NPY002
    return torch.get_rng_state().numpy().tobytes(), np.asarray(numpy_key).tobytes(), numpy_position, random.getstate()


def reseed(seed: int) -> None:
    """Seed all three generators from 64 bits."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 32)  # noqa: NPY002
    random.seed(seed)


@contextmanager
def exclusive_rng(seed: int) -> Iterator[None]:
    """Have the generators to oneself, freshly seeded. Afterwards, they are as the caller had them."""
    with _condition:
        _condition.wait_for(lambda: not _num_sharing)
        torch_state = torch.get_rng_state()
        numpy_state = np.random.get_state()  # noqa: NPY002
        python_state = random.getstate()
        try:
            reseed(seed)
            yield
        finally:
            torch.set_rng_state(torch_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)


@contextmanager
def shared_rng() -> Iterator[None]:
    """Run beside other threads that don't mean to draw, but never beside one that is in `exclusive_rng`."""
    global _num_sharing
    with _condition:
        _num_sharing += 1
    try:
        yield
    finally:
        with _condition:
            _num_sharing -= 1
            _condition.notify_all()
