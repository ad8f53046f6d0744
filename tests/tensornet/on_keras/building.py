"""Small models and batches."""

import keras
import numpy as np
import tensorflow as tf

import sparseloom as sl
import sparseloom.tensornet as tn
from sparseloom.store.store import backend_of, table_spec


def columns(keys, dim, **options):
    return [tf.feature_column.embedding_column(tn.feature_column.category_column(it, 2), dim, **options) for it in keys]


def ragged(bags):
    return tf.ragged.constant(bags, tf.int64, ragged_rank=1)


def sparse(bags):
    return ragged(bags).to_sparse()


def table_of(layer):
    """As `sl.Table`."""
    handle = layer.sparse_table_handle
    handle.declare()
    return handle.model_store.store[handle.name]


def set_rows(layer, ids, weights):
    """Give the layer's table these rows and no counts, as TensorNet's new rows have."""
    table = table_of(layer)
    rows = table_spec(table.store, table.name).new_rows(np.array(ids).astype(np.uint64), np.array(weights))
    backend_of(table.store).replace(table.name, rows)


def step(optimizer, variables, loss):
    with tf.GradientTape() as tape:
        value = loss()
    optimizer.apply_gradients(zip(tape.gradient(value, variables), variables, strict=True))


def clicks(count=256, seed=0, batch=32):
    """Odd users click, most of the time."""
    rng = np.random.default_rng(seed)
    user, label = rng.integers(40, size=count), rng.random(count) < 0.1
    item = [rng.integers(-9, 0, size).tolist() for size in rng.integers(3, size=count)]
    label = (label ^ (user % 2)).astype(np.int64)
    features = {"user": sparse(user[:, None].tolist()), "item": sparse(item), "label": label, "uniq_id": ["x"] * count}
    return tf.data.Dataset.from_tensor_slices((features, label)).batch(batch)


def wide_deep(sparse_opt=None, dense_opt=None, cvm=True, named=True, eager=False, **compiling):
    """The model that the real checkpoints were saved from."""
    inputs = {key: keras.Input((None,), dtype="int64", sparse=True, name=key) for key in ("user", "item")}
    inputs["label"] = keras.Input((None,), dtype="int64", name="label")
    sparse_opt = sparse_opt or tn.core.AdaGrad(learning_rate=0.1, initial_scale=0.1)
    wide, deep = (
        tn.layers.EmbeddingFeatures(
            columns(["user", "item"], dim), sparse_opt, name=name, is_concat=True, target_columns=["label"] * cvm
        )(inputs)
        for name, dim in (("wide" if named else None, 1), ("deep" if named else None, 4))
    )
    hidden = keras.layers.Dense(4, "relu", name="hidden" if named else None)(deep)
    both = tn.layers.TNBatchNormalization()(keras.layers.concatenate([hidden, wide]))
    model = tn.model.Model(inputs, keras.layers.Dense(1, "sigmoid", name="pred" if named else None)(both))
    optimizer = tn.optimizer.Optimizer(dense_opt or tn.core.Adam(learning_rate=0.02))
    model.compile(optimizer, "binary_crossentropy", run_eagerly=eager, **compiling)
    return model


def fit(model, data, **options):
    return model.fit(data, shuffle=False, verbose=0, **options).history


def restored(folder):
    store = sl.Store()
    store.restore(folder)
    return store


def fingerprint(model, folder):
    model.save_weights(folder)
    return restored(folder).fingerprint()
