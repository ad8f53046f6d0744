"""`tn.core`: optimizers' settings, the ranks, and one table at a time in TensorNet's own files."""

from sparseloom.tensornet._impl import ranks
from sparseloom.tensornet._impl.optimizer_settings import AdaGrad, Adam, Ftrl
from sparseloom.tensornet._impl.table_files import (
    load_bn_table,
    load_dense_table,
    load_sparse_table,
    save_bn_table,
    save_dense_table,
    save_sparse_table,
)
from sparseloom.tensornet._impl.tables import Table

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
    """How many ranks there are."""
    return ranks.current().ranks


def self_shard_id() -> int:
    """This rank's number, from 0."""
    return ranks.current().rank


def barrier() -> None:
    """Wait until every rank has called this."""
    ranks.current().barrier()


def show_decay(table_handle: Table, delta_days: float = 0) -> None:
    """As `Model.show_decay`, for a layer's `sparse_table_handle`."""
    with ranks.current().pause() as first:
        if first:
            table_handle.decay(delta_days)


def reset_balance_dataset() -> None:
    """TensorNet needs this between passes. Here each pass over a `BalanceDataset` is already on its own."""
