"""PyTorch layers over a store's tables, for training loops of your own."""

from sparseloom.nn.embedding import Embedding, EmbeddingBag, EmbeddingFields
from sparseloom.nn.norm import GlobalNorm
from sparseloom.nn.optimizer import TableOptimizer
from sparseloom.nn.ranks import connect_ranks
from sparseloom.nn.updater import RemoteUpdater

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingFields",
    "GlobalNorm",
    "RemoteUpdater",
    "TableOptimizer",
    "connect_ranks",
]
