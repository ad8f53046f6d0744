"""PyTorch's settings for a process or a thread, set so that a model's bits don't depend on the caller's."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _CallerThreads:
    """The caller's number of threads. It is read when the first use of a model begins, as later ones would read 1."""

    lock = threading.Lock()
    users = 0
    count = 1

    @classmethod
    def renew_lock(cls) -> None:
        cls.lock = threading.Lock()


os.register_at_fork(after_in_child=_CallerThreads.renew_lock)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Put the caller's number of threads back afterwards. `plain_torch` changes the one that new threads start with."""
    with _CallerThreads.lock:
        if not _CallerThreads.users:
            _CallerThreads.count = torch.get_num_threads()
        _CallerThreads.users += 1
    try:
        yield
    finally:
        with _CallerThreads.lock:
            _CallerThreads.users -= 1
            torch.set_num_threads(_CallerThreads.count)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Compute on one thread, with gradients and without autocast, whatever this thread's modes are."""
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


def is_plain() -> bool:
    """Return whether a forward pass would give the same bits here without `plain_torch`."""
    return torch.get_num_threads() == 1 and not torch.is_autocast_enabled("cpu")


@contextmanager
def float32_by_default() -> Iterator[None]:
    """Make new tensors float32, whatever the caller's default is."""
    callers_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(callers_dtype)
