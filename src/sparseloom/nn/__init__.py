"""PyTorch layers over a store's tables, for training loops of your own."""

from sparseloom.nn.embedding import Embedding, EmbeddingBag, EmbeddingFields
from sparseloom.nn.optimizer import TableOptimizer

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingFields", "TableOptimizer"]
