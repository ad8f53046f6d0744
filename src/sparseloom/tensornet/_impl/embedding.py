"""The embedding layers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.errors import InputError, choices
from sparseloom.store.settings import check_int
from sparseloom.tensornet import core
from sparseloom.tensornet._impl import optimizer_settings
from sparseloom.tensornet._impl.bags import POWERS, Bags, Entries, check_ids, feature
from sparseloom.tensornet._impl.graph import Tensor
from sparseloom.tensornet._impl.tables import Prepare, Table
from sparseloom.tensornet.feature_column import CategoryColumn


class Column(NamedTuple):
    key: str
    dim: int
    combiner: str
    max_norm: float | None
    trainable: bool


class TableLayer(keras.layers.Layer):  # type: ignore[misc]
    def __init__(
        self, feature_columns: Iterable[Any], sparse_opt: Any, name: str | None, share: str | None, **kwargs: Any
    ) -> None:
        super().__init__(name=name, autocast=False, **kwargs)
        self.supports_jit, self._convert_input_args, self._allow_non_tensor_positional_args = False, False, True
        columns = tuple(map(_column, feature_columns))
        if len(dims := {column.dim for column in columns}) != 1:
            raise InputError(f'Layer "{self.name}" needs columns that all have one dimension, not {sorted(dims)}.')
        keys = tuple(column.key for column in columns)
        table = Table(
            optimizer_settings.checked("sparse_opt", sparse_opt), dims.pop(), name, share, (type(self).__name__, keys)
        )
        self.sparse_table_handle, self._columns, self._keys = table, columns, keys
        self._anchor = self.add_weight(shape=(0, table.dim), initializer="zeros", dtype="float32", name="rows")
        self._anchor._member = table
        self.built = True

    def save_sparse_table(self, filepath: str, mode: str = "txt") -> None:
        core.save_sparse_table(self.sparse_table_handle, filepath, mode)

    def load_sparse_table(self, filepath: str, mode: str = "txt") -> None:
        core.load_sparse_table(self.sparse_table_handle, filepath, mode)

    def show_decay(self, delta_days: float = 0) -> None:
        core.show_decay(self.sparse_table_handle, delta_days)

    def _pool(
        self, prepare: Prepare, inputs: list[Tensor], training: bool | None, counted: bool = False, learns: bool = True
    ) -> list[Tensor]:
        anchor = self._anchor if learns and self.trainable and training is not False else None
        return self.sparse_table_handle.pool(prepare, inputs, anchor, bool(training) and self.trainable, counted)

    def _batch_size(self, features: Any) -> int | None:
        for key in self._keys:
            check_ids(feature(features, key, self.name), key)
        return features[self._keys[0]].shape[0]  # type: ignore[no-any-return]


class EmbeddingFeatures(TableLayer):
    """From a dict of sparse, ragged or dense ids to each column's pooled rows: a list of [batch, dim], or one concat.

    The columns share one table, as do layers with the same `embedding_share`. With `target_columns=[label]` the table
    counts clicks, and each column gets two more outputs: show, and ln(click + 1) - ln(show + 1).
    """

    def __init__(
        self,
        feature_columns: Iterable[Any],
        sparse_opt: Any,
        trainable: bool = True,
        name: str | None = None,
        is_concat: bool = False,
        target_columns: Iterable[str] | None = None,
        embedding_share: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_columns, sparse_opt, name, embedding_share, trainable=trainable, **kwargs)
        targets = [target_columns] if isinstance(target_columns, str) else list(target_columns or ())
        if len(targets) > 1:
            raise InputError(f"target_columns takes one label, not {targets}.")
        self.is_concat, self._target = is_concat, targets[0] if targets else None

    def compute_output_spec(self, features: Any, training: bool | None = None) -> Any:
        batch, width = self._batch_size(features), self.sparse_table_handle.dim + 2 * bool(self._target)
        if self._target:
            feature(features, self._target, self.name)
        if self.is_concat:
            return keras.KerasTensor((batch, width * len(self._keys)))
        return [keras.KerasTensor((batch, width)) for _ in self._keys]

    def call(self, features: Any, training: bool | None = None) -> Any:
        entries, counted = Entries.of(features, self._keys, self.name), bool(self._target)
        inputs = list(entries)
        if self._target and training is not False:
            labels = feature(features, self._target, self.name)
            inputs.append(tf.sparse.to_dense(labels) if isinstance(labels, tf.SparseTensor) else labels)
        if any(column.max_norm for column in self._columns):
            outputs = self._pool_clipped(entries, inputs, training, counted)
        else:
            pooled = tf.concat(self._pool(self._bags, inputs, training, counted), 1)
            outputs = tf.unstack(tf.reshape(pooled, [len(self._keys), entries.shapes[0, 0], pooled.shape[1]]))
        outputs = [
            each if it.trainable else tf.stop_gradient(each) for each, it in zip(outputs, self._columns, strict=True)
        ]
        return tf.concat(outputs, 1) if self.is_concat else outputs

    def _bags(self, *arrays: Array) -> tuple[Bags, Floats | None, Array | None]:
        bags = Bags.of(self._keys, *arrays[:4])
        clicked = np.tile(self._clicked(arrays[4], bags.examples), len(self._keys)) if arrays[4:] else None
        return bags, bags.weights([column.combiner for column in self._columns]), clicked

    def _clicked(self, labels: Array, examples: int) -> Array:
        if labels.size != examples:
            raise InputError(
                f'"{self._target}" must have one label for each of {examples} examples, not {labels.size}.'
            )
        return labels.reshape(-1) > 0

    def _pool_clipped(self, entries: Entries, inputs: list[Tensor], training: bool | None, counted: bool) -> Any:
        """`max_norm` acts on each row, so here the graph does the pooling."""

        def prepare(*arrays: Array) -> tuple[Bags, None, Array | None]:
            examples = Bags.of(self._keys, *arrays[:4]).examples
            return _singly(arrays[0]), None, self._clicked(arrays[4], examples)[arrays[1][:, 0]] if arrays[4:] else None

        pulled = (*self._pool(prepare, inputs, training, counted), entries.indices[:, 0])
        outputs, batch = [], entries.shapes[0, 0]
        for column, rows, *counts, owners in zip(self._columns, *self._split(pulled, entries), strict=True):
            sums = tf.math.unsorted_segment_sum(tf.concat([_clip(rows, column), *counts], 1), owners, batch)
            sizes = tf.math.unsorted_segment_sum(tf.ones_like(rows[:, :1]), owners, batch)
            outputs.append(sums / tf.maximum(sizes, 1) ** POWERS[column.combiner])
        return outputs

    def _split(self, tensors: Iterable[Tensor], entries: Entries) -> list[list[Tensor]]:
        return [tf.split(tensor, entries.sizes, num=len(self._keys)) for tensor in tensors]


class SequenceEmbeddingFeatures(TableLayer):
    """From a dict of ids to ([batch, steps, the columns' dims together], padded with zeros; lengths [batch])."""

    def __init__(
        self,
        feature_columns: Iterable[Any],
        sparse_opt: Any,
        trainable: bool = True,
        name: str | None = None,
        embedding_share: str | None = None,
        need_stop_gradient: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature_columns, sparse_opt, name, embedding_share, trainable=trainable, **kwargs)
        self.need_stop_gradient = need_stop_gradient
        if embedding_share is not None:  # TensorNet saves a shared table under the other kind of layer's name.
            self.sparse_table_handle.order = (1, self.sparse_table_handle.order[1])

    def compute_output_spec(self, features: Any, training: bool | None = None) -> Any:
        batch, width = self._batch_size(features), self.sparse_table_handle.dim * len(self._keys)
        return keras.KerasTensor((batch, None, width)), keras.KerasTensor((batch,), "int64")

    def call(self, features: Any, training: bool | None = None) -> tuple[Tensor, Tensor]:
        entries, count = Entries.of(features, self._keys, self.name), len(self._keys)
        [rows] = self._pool(self._steps, list(entries), training, learns=not self.need_stop_gradient)
        with tf.control_dependencies([rows]):  # By then the indices have been checked.
            places = tf.split(entries.indices, entries.sizes, num=count)
        shape = tf.concat([tf.reduce_max(entries.shapes, 0), [self.sparse_table_handle.dim]], 0)
        outputs = []
        for column, own, at in zip(self._columns, tf.split(rows, entries.sizes, num=count), places, strict=True):
            outputs.append(tf.scatter_nd(at, _clip(own if column.trainable else tf.stop_gradient(own), column), shape))
        lengths = tf.maximum(tf.math.unsorted_segment_max(places[0][:, 1] + 1, places[0][:, 0], shape[0]), 0)
        padded = tf.ensure_shape(tf.concat(outputs, 2), [None, None, count * self.sparse_table_handle.dim])
        return padded, tf.ensure_shape(lengths, [None])

    def _steps(self, ids: Ints, indices: Ints, sizes: Ints, shapes: Ints) -> tuple[Bags, None, None]:
        lengths = np.zeros((len(self._keys), Bags.of(self._keys, ids, indices, sizes, shapes).examples), np.int64)
        np.maximum.at(lengths, (np.repeat(np.arange(len(sizes)), sizes), indices[:, 0]), indices[:, 1] + 1)
        for column, example in np.argwhere(lengths != lengths[0])[:1]:
            raise InputError(
                f'The sequences of layer "{self.name}" must have one length, and in example {example}, '
                f'"{self._keys[0]}" has {lengths[0, example]} and "{self._keys[column]}" {lengths[column, example]}.'
            )
        return _singly(ids), None, None


def _singly(ids: Ints) -> Bags:
    return Bags(np.require(ids.view(np.uint64), requirements=("C", "A", "W")), None, len(ids))


def _clip(rows: Tensor, column: Column) -> Tensor:
    return tf.clip_by_norm(rows, column.max_norm, axes=[1]) if column.max_norm else rows


def _column(given: Any) -> Column:
    if not isinstance(getattr(given, "categorical_column", None), CategoryColumn) or not hasattr(given, "dimension"):
        raise InputError(
            "A column must be tf.feature_column.embedding_column(tn.feature_column.category_column(key), dimension), "
            f"not {given!r}."
        )
    if (combiner := given.combiner or "mean") not in POWERS:
        raise InputError(f'There is no combiner "{combiner}". {choices(combiner, POWERS)}')
    dim = check_int("dimension", given.dimension, 1, 1 << 16)
    return Column(given.categorical_column.key, dim, combiner, given.max_norm, given.trainable)
