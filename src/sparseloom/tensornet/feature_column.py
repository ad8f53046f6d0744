"""`tn.feature_column`. Wrap these in `tf.feature_column.embedding_column`, which gives the dim and the combiner."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from sparseloom.errors import InputError

__all__ = ["category_column", "sequence_category_column"]


@dataclass(frozen=True)
class CategoryColumn:
    key: str
    bucket_size: int

    @property
    def name(self) -> str:
        return self.key

    @property
    def num_buckets(self) -> int:
        return self.bucket_size

    @property
    def parse_example_spec(self) -> dict[str, Any]:
        return {self.key: tf.io.VarLenFeature(tf.int64)}


def category_column(key: str, bucket_size: int = 1024) -> CategoryColumn:
    """The feature `key`, whose 64-bit values are ids as they are. `bucket_size` limits nothing."""
    if not isinstance(key, str) or not key:
        raise InputError(f"A column's key must be text and not empty, not {key!r}.")
    return CategoryColumn(key, bucket_size)


def sequence_category_column(categorical_column: CategoryColumn) -> CategoryColumn:
    """The same feature for `SequenceEmbeddingFeatures`, which doesn't pool it."""
    if not isinstance(categorical_column, CategoryColumn):
        raise InputError(f"sequence_category_column takes a category_column, not {categorical_column!r}.")
    return categorical_column
