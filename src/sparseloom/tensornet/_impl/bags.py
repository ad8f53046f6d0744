"""A batch's features as bags of ids: one for each column and example, column after column."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from sparseloom.arrays import Floats, Ids, Indices, Ints
from sparseloom.errors import InputError, choices
from sparseloom.tensornet._impl.graph import Tensor


class Entries(NamedTuple):
    """Some columns' ids as flat tensors."""

    ids: Tensor
    indices: Tensor  # [ids, 2]: each one's example, and its place there.
    sizes: Tensor  # [columns]: how many of the ids each has.
    shapes: Tensor  # [columns, 2]

    @classmethod
    def of(cls, features: Any, keys: Sequence[str], layer: str) -> Self:
        columns = [as_sparse(feature(features, key, layer), key) for key in keys]
        values = [column.values for column in columns]
        sizes = tf.concat(tf.shape_n(values, tf.int64), 0)
        indices = tf.concat([column.indices for column in columns], 0)
        return cls(tf.concat(values, 0), indices, sizes, tf.stack([column.dense_shape for column in columns]))


def feature(features: Any, key: str, layer: str) -> Tensor:
    if not isinstance(features, Mapping):
        raise InputError(f'Layer "{layer}" takes a dict of features, not {type(features).__name__}.')
    if key not in features:
        raise InputError(f'Layer "{layer}" needs the feature "{key}". {choices(key, map(str, features))}')
    return features[key]


def check_ids(value: Tensor, key: str) -> None:
    if not (kind := tf.as_dtype(value.dtype)).is_integer:
        raise InputError(f'The feature "{key}" must hold integer ids, not {kind.name}. Give its Input dtype="int64".')
    if value.shape is not None and len(value.shape) not in (1, 2):
        raise InputError(f'The feature "{key}" must have the shape [batch, ids], not {list(value.shape)}.')


def as_sparse(value: Tensor, key: str) -> Tensor:
    """[batch, ids] of int64. Every value of a dense tensor is an id: none stands for padding."""
    if not isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        value = tf.convert_to_tensor(value)
    if value.shape.rank is not None:
        check_ids(value, key)
    if isinstance(value, tf.Tensor):
        value = tf.RaggedTensor.from_tensor(value[:, None] if value.shape.rank == 1 else value)
    if isinstance(value, tf.RaggedTensor):
        value = value.to_sparse()
    if value.shape.rank == 1:
        value = tf.sparse.expand_dims(value, 1)
    return value if value.dtype == tf.int64 else value.with_values(tf.cast(value.values, tf.int64))


class Bags(NamedTuple):
    """As `Lookup` takes them. With no offsets, each holds one id."""

    ids: Ids
    offsets: Indices | None
    examples: int

    @classmethod
    def of(cls, keys: Sequence[str], ids: Ints, indices: Ints, sizes: Ints, shapes: Ints) -> Self:
        examples, rows = int(shapes[0, 0]), indices[:, 0]
        for column in np.flatnonzero(shapes[:, 0] != examples)[:1]:
            raise InputError(f'"{keys[0]}" has {examples} examples, and "{keys[column]}" has {shapes[column, 0]}.')
        unsigned = np.require(ids.view(np.uint64), requirements=("C", "A", "W"))
        if len(rows) != len(ids):
            raise InputError(f"The features {', '.join(keys)} have {len(rows)} indices for {len(ids)} values.")
        if (sizes == examples).all() and (rows.reshape(len(keys), examples) == np.arange(examples)).all():
            return cls(unsigned, None, examples)
        if len(rows) and not 0 <= rows.min() <= rows.max() < examples:
            raise InputError(f"One of the features {', '.join(keys)} has an index beyond its {examples} examples.")
        bags = rows + np.repeat(np.arange(len(keys)) * examples, sizes)
        if (bags[1:] < bags[:-1]).any():
            unsigned = unsigned[np.argsort(bags, kind="stable")]
        offsets = np.zeros(len(keys) * examples + 1, np.uint32)
        offsets[1:] = np.bincount(bags, minlength=len(offsets) - 1).cumsum()
        return cls(unsigned, offsets, examples)

    def weights(self, combiners: Sequence[str]) -> Floats | None:
        """Each id's part in its bag. None if all are 1."""
        if self.offsets is None or (sizes := np.diff(self.offsets)).max(initial=0) <= 1:
            return None
        powers = np.repeat([POWERS[combiner] for combiner in combiners], self.examples)
        return np.repeat((np.maximum(sizes, 1) ** -powers).astype(np.float32), sizes)


POWERS = {"sum": 0.0, "sqrtn": 0.5, "mean": 1.0}
"""Of a bag's size, by which each combiner divides its sum."""
