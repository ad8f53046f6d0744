"""`tn.layers`: embeddings in a store, and normalization over all ranks."""

from sparseloom.tensornet._impl.embedding import EmbeddingFeatures, SequenceEmbeddingFeatures
from sparseloom.tensornet._impl.normalization import (
    PCTRDNNBatchNormalization,
    TNBatchNormalization,
    TNBatchNormalizationBase,
)
from sparseloom.tensornet._impl.position import PositionMappingLayer

__all__ = [
    "EmbeddingFeatures",
    "PCTRDNNBatchNormalization",
    "PositionMappingLayer",
    "SequenceEmbeddingFeatures",
    "TNBatchNormalization",
    "TNBatchNormalizationBase",
]
