"""The day-by-day driver that tensornet_wide_deep.py and tensornet_deepfm.py share."""

import argparse
from pathlib import Path

import keras
import tensorflow as tf

import sparseloom.tensornet as tn

SLOTS = [str(number) for number in range(1, 40)]


def read_days(data, days, batch_size):
    """Return this rank's share of the days' files, as batches of (features, label)."""
    features = dict.fromkeys(SLOTS, tf.io.VarLenFeature(tf.int64))
    features["label"] = tf.io.FixedLenFeature([], tf.int64)

    def parse(records):
        batch = tf.io.parse_example(records, features)
        return batch, batch["label"]

    files = tn.data.list_files(data, days, "tf-*").shard(tn.core.shard_num(), tn.core.self_shard_id())
    records = files.interleave(tf.data.TFRecordDataset, cycle_length=4, block_length=8)
    return tn.data.BalanceDataset(records.batch(batch_size).map(parse)).prefetch(2)


def embed(inputs, name, dim, with_counts):
    """Return each slot's pooled rows, from one table."""
    columns = [tf.feature_column.embedding_column(tn.feature_column.category_column(slot), dim) for slot in SLOTS]
    sparse_opt = tn.core.AdaGrad(learning_rate=0.02, initial_g2sum=1e-5, initial_scale=0.01)
    target_columns = ["label"] if with_counts else None
    return tn.layers.EmbeddingFeatures(columns, sparse_opt, name=name, target_columns=target_columns)(inputs)


def inputs_like(embedded, name):
    return [keras.Input(values.shape[1:], name=f"{name}_{slot}") for slot, values in zip(SLOTS, embedded, strict=True)]


def build(top, with_counts):
    """Return the whole model, and its dense part. `top` takes each slot's wide and deep values, and predicts."""
    inputs = {slot: keras.Input((None,), dtype="int64", sparse=True, name=slot) for slot in SLOTS}
    inputs["label"] = keras.Input((1,), dtype="int64", name="label")
    wide = embed(inputs, "wide", dim=1, with_counts=with_counts)
    deep = embed(inputs, "deep", dim=8, with_counts=with_counts)

    # The dense part is a model of its own, so that it can be saved for serving.
    wide_inputs = inputs_like(wide, "wide")
    deep_inputs = inputs_like(deep, "deep")
    prediction = top(wide_inputs, deep_inputs)
    sub_model = tn.model.Model(inputs=[wide_inputs, deep_inputs], outputs=prediction, name="sub_model")
    return tn.model.Model(inputs=inputs, outputs=sub_model([wide, deep])), sub_model


def mlp(deep):
    values = keras.layers.concatenate(deep)
    for number, units in enumerate((256, 128)):
        values = keras.layers.Dense(units, activation="relu", name=f"hidden_{number}")(values)
    return values


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description="Train on every day's folder but the last, and test on that.")
    parser.add_argument("data", help="the folder that tensornet_data.py wrote")
    parser.add_argument("out", help="where to save, and to resume from")
    parser.add_argument("--until", metavar="DAY", default="9999", help="stop after this day")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--cvm", action="store_true", help="give the model each id's shows and click rate")
    return parser.parse_args(arguments)


def train(model, days, args):
    """Train on each day that hasn't been saved yet, and save it."""
    last_saved = tn.model.read_last_train_dt(args.out) or ""
    for day in days:
        if last_saved < day <= args.until:
            checkpoint = tn.callbacks.PsWeightCheckpoint(args.out, need_save_model=True, dt=day, delta_days=1)
            model.fit(read_days(args.data, [day], args.batch_size), callbacks=[checkpoint], shuffle=False, verbose=2)


def evaluate(model, day, args):
    checkpoint = tn.callbacks.PsWeightCheckpoint(args.out)  # Loads the model, if there was no day left to train.
    batches = read_days(args.data, [day], batch_size=1024)
    scores = model.evaluate(batches, callbacks=[checkpoint], verbose=0, return_dict=True)
    print(f"rank {tn.core.self_shard_id()}, {day}:", *(f"{name} {score:.4f}" for name, score in scores.items()))
    return scores


def main(top, arguments=None):
    args = parse_arguments(arguments)
    *train_days, test_day = sorted(path.name for path in Path(args.data).iterdir())

    keras.utils.set_random_seed(0)
    with tn.distribute.PsStrategy().scope():
        model, sub_model = build(top, with_counts=args.cvm)
        model.compile(
            optimizer=tn.optimizer.Optimizer(tn.core.Adam(learning_rate=0.001)),
            loss="binary_crossentropy",
            metrics=[keras.metrics.AUC(name="auc"), tn.metric.COPC()],
        )
        train(model, train_days, args)
        scores = evaluate(model, test_day, args)
        if tn.core.self_shard_id() == 0:
            sub_model.save(f"{args.out}/saved_model")
    return scores
