"""`tn.core`: optimizers' settings, the ranks, and one table at a time in TensorNet's own files."""

from sparseloom.tensornet._impl import rank_group, tables
from sparseloom.tensornet._impl.optimizer_settings import AdaGrad, Adam, Ftrl
from sparseloom.tensornet._impl.table_files import (
    load_bn_table,
    load_dense_table,
    load_sparse_table,
    save_bn_table,
    save_dense_table,
    save_sparse_table,
)

__all__ = [
    "AdaGrad",
    "Adam",
    "Ftrl",
    "barrier",
    "load_bn_table",
    "load_dense_table",
    "load_sparse_table",
    "reset_balance_dataset",
    "save_bn_table",
    "save_dense_table",
    "save_sparse_table",
    "self_shard_id",
    "shard_num",
    "show_decay",
]


def shard_num() -> int:
    """Return how many ranks there are."""
    return rank_group.current().num_ranks


def self_shard_id() -> int:
    """Return this rank's number, from 0.

    Example:
        ```python
        files_of_this_rank = files.shard(tn.core.shard_num(), tn.core.self_shard_id())
        ```
    """
    return rank_group.current().rank


def barrier() -> None:
    """Wait until every rank has called this."""
    rank_group.current().barrier()


def show_decay(table_handle: tables.Table, delta_days: float = 0) -> None:
    """Decay one table's shows and clicks once, as `Model.show_decay` does for all. Every rank calls this.

    Args:
        table_handle: A layer's `sparse_table_handle`.
        delta_days: What is added to each row's idle days.
    """
    tables.decay_all([table_handle], delta_days)


def reset_balance_dataset() -> None:
    """Do nothing. TensorNet needs this between passes, and here each pass over a `BalanceDataset` is on its own."""
