"""`tn.distribute`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import tensorflow as tf

from sparseloom.store.settings import check_float, checked_seed
from sparseloom.tensornet._impl import model_store, ranks

__all__ = ["PsStrategy"]


class PsStrategy:
    """Makes this process a rank: one of those that `mpirun` started, each with a shard, or else the only one.

    With `shards`, as `sl.connect` takes them, the rows live on those running shards instead. New rows follow from
    `seed`, by default TensorFlow's global one. A rank waits up to `timeout` seconds for the others at a barrier.
    """

    def __init__(
        self, *, shards: str | Sequence[str] | None = None, seed: int | None = None, timeout: float = ranks.PATIENCE
    ) -> None:
        own = ranks.current()
        own.seed = None if seed is None else checked_seed(seed)
        own.patience = check_float("timeout", timeout, least=0.1)
        own.join(shards)
        model_store.forget_shares()

    @contextmanager
    def scope(self) -> Iterator[Self]:
        """Keeps the model on the CPU, where its rows are."""
        with tf.device("/CPU:0"):
            yield self
