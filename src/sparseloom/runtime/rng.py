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

_turn = threading.Condition()
_sharing = 0


def _forget_other_threads() -> None:
    global _turn, _sharing
    _turn = threading.Condition()
    _sharing = 0


os.register_at_fork(after_in_child=_forget_other_threads)


def state() -> tuple[Any, ...]:
    """Changes with any draw."""
    _, key, *rest = np.random.get_state()  # noqa: NPY002
    return torch.get_rng_state().numpy().tobytes(), np.asarray(key).tobytes(), rest, random.getstate()


def reseed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 32)  # noqa: NPY002
    random.seed(seed)


@contextmanager
def exclusive_rng(seed: int) -> Iterator[None]:
    """Afterwards, the generators are as the caller had them."""
    with _turn:
        _turn.wait_for(lambda: not _sharing)
        of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()  # noqa: NPY002
        try:
            reseed(seed)
            yield
        finally:
            torch.set_rng_state(of_torch)
            np.random.set_state(of_numpy)  # noqa: NPY002
            random.setstate(of_python)


@contextmanager
def shared_rng() -> Iterator[None]:
    """Never while another thread is `alone`."""
    global _sharing
    with _turn:
        _sharing += 1
    try:
        yield
    finally:
        with _turn:
            _sharing -= 1
            _turn.notify_all()
