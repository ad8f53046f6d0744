"""`tn.data`: finding a job's files, and sharing batches among its ranks."""

import os
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from sparseloom.data.discovery import natural_order
from sparseloom.errors import InputError
from sparseloom.tensornet._impl import balance, rank_group

__all__ = ["BalanceDataset", "list_files"]


def list_files(datapath: str | os.PathLike[str], days: Iterable[str], match_pattern: str) -> Any:
    """Return a dataset of the files that match `datapath/day/match_pattern`, day after day and then by name.

    Numbers in names sort as numbers, so part-2 comes before part-10.

    Args:
        datapath: The folder of days.
        days: The names of the days' folders, in the order to read them.
        match_pattern: A glob for the files in each.

    Example:
        ```python
        files = tn.data.list_files("data", ["2026-01-01", "2026-01-02"], "tf-*")
        records = files.interleave(tf.data.TFRecordDataset)
        ```
    """
    if isinstance(days, str):
        days = [days]
    root = os.fspath(datapath).rstrip("/")
    patterns = [f"{root}/{day}/{match_pattern}" for day in days]
    paths = []
    for pattern in patterns:
        matches = tf.io.matching_files(pattern).numpy()
        paths += sorted(matches, key=lambda path: natural_order(os.fsdecode(path)))
    if not paths:
        raise InputError(f"No files match {', '.join(patterns) or 'an empty list of days'}.")
    return tf.data.Dataset.from_tensor_slices(paths)


def BalanceDataset(input_dataset: Any) -> Any:
    """Return the same batches, but a rank of an `mpirun` job that runs out takes some that the others have yet to use.

    Every rank makes its balanced datasets in the same order.

    Args:
        input_dataset: A `tf.data.Dataset` of this rank's batches.

    Example:
        ```python
        model.fit(tn.data.BalanceDataset(records.batch(128).map(parse)))
        ```
    """
    if not isinstance(input_dataset, tf.data.Dataset):
        raise InputError(f"BalanceDataset takes a tf.data.Dataset, not {type(input_dataset).__name__}.")
    servers = rank_group.current().servers
    if servers is None:
        return input_dataset
    return balance.balanced(input_dataset, servers)
