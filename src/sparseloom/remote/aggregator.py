"""A step that several workers share: a shard holds their gradients until all have come, then applies the sum."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import islice

import numpy as np

from sparseloom.errors import ShardError
from sparseloom.remote.wire import Message
from sparseloom.store.lookup import GradientMerger
from sparseloom.store.unique_ids import SparseGradients

_MOST_NAMED = 64

Leaves = Sequence[tuple[int, SparseGradients]]
"""Updates by their place in the tree of sums: a slice's number, or that of the first slice of a whole subtree."""


class GradientAggregator:
    def __init__(self, apply: Callable[[Sequence[SparseGradients]], Message]) -> None:
        self._apply, self._lock = apply, threading.Lock()
        self._adjourn()

    def _adjourn(self) -> None:
        self._arrived: dict[int, Leaves] = {}
        self._done: Future[Message] = Future()
        self._workers, self._deadline = 0, float("inf")

    def arrive(self, worker: int, workers: int, leaves: Leaves, patience: float) -> Future[Message]:
        """The future ends when the step has been applied, or refused for all."""
        with self._lock:
            if worker in self._arrived or self._workers not in (0, workers):
                raise ShardError(f"worker {worker} of {workers} doesn't fit the step in hand. Is another job here?")
            self._arrived[worker], self._workers = leaves, workers
            self._deadline = min(self._deadline, time.monotonic() + patience)
            done, everything = self._done, [leaf for _, own in sorted(self._arrived.items()) for leaf in own]
            if len(self._arrived) == workers:
                self._adjourn()
                try:
                    done.set_result(self._apply(_add_up(everything)))
                except Exception as error:
                    done.set_exception(error.with_traceback(None))
            return done

    def expire(self) -> None:
        """Give up on a step whose first worker has waited as long as it said that it would."""
        with self._lock:
            if time.monotonic() > self._deadline:
                missing = (str(worker) for worker in range(self._workers) if worker not in self._arrived)
                absent = ", ".join(islice(missing, _MOST_NAMED))
                self._done.set_exception(ShardError(f"worker {absent} never came to this step. It was dropped."))
                self._adjourn()


def _add_up(leaves: Leaves) -> list[SparseGradients]:
    """One update for each table. Updates of the same tables are added together, which keeps to the fastest kernels."""
    ordered = sorted(leaves, key=lambda leaf: leaf[0])
    groups: defaultdict[tuple[str, ...], list[tuple[int, SparseGradients]]] = defaultdict(list)
    for leaf, update in ordered:
        groups[update.unique_ids.tables].append((leaf, update))
    names = [name for tables in groups for name in tables]
    return [_sum(group) for group in (groups.values() if len(set(names)) == len(names) else [ordered])]


def _sum(group: Leaves) -> SparseGradients:
    union = GradientMerger([update.unique_ids for _, update in group], [leaf for leaf, _ in group])
    rates = None
    if given := [
        (each.unique_ids.tables, each.learning_rates) for _, each in reversed(group) if each.learning_rates is not None
    ]:
        by_table = {name: rate for tables, own in given for name, rate in zip(tables, own, strict=True)}
        rates = np.array([by_table.get(name, np.nan) for name in union.unique_ids.tables], np.float32)
        if np.isnan(rates).any():
            raise ShardError("the workers' updates for one step must all come from a TableOptimizer, or none.")
    return SparseGradients(union.unique_ids, union.sum([update.gradients for _, update in group]), rates)
