"""`tn.layers`."""

from sparseloom.tensornet.embedding import EmbeddingFeatures, SequenceEmbeddingFeatures
from sparseloom.tensornet.normalization import PCTRDNNBatchNormalization, TNBatchNormalization, TNBatchNormalizationBase
from sparseloom.tensornet.position import PositionMappingLayer

__all__ = [
    "EmbeddingFeatures",
    "PCTRDNNBatchNormalization",
    "PositionMappingLayer",
    "SequenceEmbeddingFeatures",
    "TNBatchNormalization",
    "TNBatchNormalizationBase",
]
