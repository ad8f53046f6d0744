"""`tn.data`."""

import os
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from sparseloom.data.discovery import natural_order
from sparseloom.errors import InputError
from sparseloom.tensornet._impl import balance, ranks

__all__ = ["BalanceDataset", "list_files"]


def list_files(datapath: str | os.PathLike[str], days: Iterable[str], match_pattern: str) -> Any:
    """A dataset of the files that match `datapath/day/match_pattern`, day after day and then by name.

    Numbers in names sort as numbers, so part-2 comes before part-10.
    """
    root = os.fspath(datapath).rstrip("/")
    patterns = [f"{root}/{day}/{match_pattern}" for day in ([days] if isinstance(days, str) else days)]
    found = [
        sorted(tf.io.matching_files(pattern).numpy(), key=lambda path: natural_order(os.fsdecode(path)))
        for pattern in patterns
    ]
    if not any(found):
        raise InputError(f"No files match {', '.join(patterns) or 'an empty list of days'}.")
    return tf.data.Dataset.from_tensor_slices([path for paths in found for path in paths])


def BalanceDataset(input_dataset: Any) -> Any:
    """The same batches, but a rank of an `mpirun` job that runs out takes some that the others have yet to use.

    Every rank makes its balanced datasets in the same order.
    """
    if not isinstance(input_dataset, tf.data.Dataset):
        raise InputError(f"BalanceDataset takes a tf.data.Dataset, not {type(input_dataset).__name__}.")
    peers = ranks.current().peers
    return input_dataset if peers is None else balance.balanced(input_dataset, peers, ranks.current().ranks)
