"""`tn.distribute`: where a model's rows live."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import tensorflow as tf

from sparseloom.store.settings import check_float, checked_seed
from sparseloom.tensornet._impl import model_store, rank_group

__all__ = ["PsStrategy"]


class PsStrategy:
    """Makes this process a rank: one of those that `mpirun` started, each with a shard, or else the only one.

    Args:
        shards: Running shards to keep the rows on instead, as `sl.connect` takes them.
        seed: What new rows follow from. By default it is TensorFlow's global seed.
        timeout: The seconds that a rank waits for the others at a barrier. By default it is a day.

    Example:
        ```python
        with tn.distribute.PsStrategy(seed=0).scope():
            model = build_model()
            model.fit(data)
        ```
    """

    def __init__(
        self, *, shards: str | Sequence[str] | None = None, seed: int | None = None, timeout: float = 86400.0
    ) -> None:
        ranks = rank_group.current()
        ranks.seed = None if seed is None else checked_seed(seed)
        ranks.timeout_secs = check_float("timeout", timeout, least=0.1)
        ranks.use_shards(shards)
        model_store.forget_shares()

    @contextmanager
    def scope(self) -> Iterator[Self]:
        """Keep the model on the CPU, where its rows are, in a `with` block."""
        with tf.device("/CPU:0"):
            yield self
