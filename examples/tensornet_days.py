"""The day-by-day driver that tensornet_wide_deep.py and tensornet_deepfm.py share."""

import argparse
from pathlib import Path

import keras
import tensorflow as tf

import sparseloom.tensornet as tn

SLOTS = [str(number) for number in range(1, 40)]


def read_days(data, days, batch_size):
    """This rank's share of the files, as (features, label)."""
    features = {"label": tf.io.FixedLenFeature([], tf.int64)} | dict.fromkeys(SLOTS, tf.io.VarLenFeature(tf.int64))

    def parse(records):
        batch = tf.io.parse_example(records, features)
        return batch, batch["label"]

    files = tn.data.list_files(data, days, "tf-*").shard(tn.core.shard_num(), tn.core.self_shard_id())
    records = files.interleave(tf.data.TFRecordDataset, cycle_length=4, block_length=8)
    return tn.data.BalanceDataset(records.batch(batch_size).map(parse)).prefetch(2)


def build(top, counted):
    """The whole model, and its dense part. `top` takes each slot's wide and deep values, and gives the prediction."""
    inputs = {slot: keras.Input((None,), dtype="int64", sparse=True, name=slot) for slot in SLOTS}
    inputs["label"] = keras.Input((1,), dtype="int64", name="label")
    sparse_opt = tn.core.AdaGrad(learning_rate=0.02, initial_g2sum=1e-5, initial_scale=0.01)
    embedded = []
    for name, dim in (("wide", 1), ("deep", 8)):
        columns = [tf.feature_column.embedding_column(tn.feature_column.category_column(it), dim) for it in SLOTS]
        targets = ["label"] if counted else None
        embedded.append(tn.layers.EmbeddingFeatures(columns, sparse_opt, name=name, target_columns=targets)(inputs))

    wide, deep = (
        [keras.Input(values.shape[1:], name=f"{name}_{slot}") for slot, values in zip(SLOTS, outputs, strict=True)]
        for name, outputs in zip(("wide", "deep"), embedded, strict=True)
    )
    sub_model = tn.model.Model(inputs=[wide, deep], outputs=top(wide, deep), name="sub_model")
    return tn.model.Model(inputs=inputs, outputs=sub_model(embedded)), sub_model


def mlp(deep):
    values = keras.layers.concatenate(deep)
    for number, units in enumerate((256, 128)):
        values = keras.layers.Dense(units, activation="relu", name=f"hidden_{number}")(values)
    return values


def main(top, arguments=None):
    parser = argparse.ArgumentParser(description="Train on every day's folder but the last, and test on that.")
    parser.add_argument("data", help="the folder that tensornet_data.py wrote")
    parser.add_argument("out", help="where to save, and to resume from")
    parser.add_argument("--until", metavar="DAY", default="9999", help="stop after this day")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--cvm", action="store_true", help="give the model each id's shows and click rate")
    given = parser.parse_args(arguments)
    *days, test_day = sorted(path.name for path in Path(given.data).iterdir())

    keras.utils.set_random_seed(0)
    with tn.distribute.PsStrategy().scope():
        model, sub_model = build(top, given.cvm)
        model.compile(
            optimizer=tn.optimizer.Optimizer(tn.core.Adam(learning_rate=0.001)),
            loss="binary_crossentropy",
            metrics=[keras.metrics.AUC(name="auc"), tn.metric.COPC()],
        )
        done = tn.model.read_last_train_dt(given.out) or ""
        for day in (day for day in days if done < day <= given.until):
            checkpoint = tn.callbacks.PsWeightCheckpoint(given.out, need_save_model=True, dt=day, delta_days=1)
            model.fit(read_days(given.data, [day], given.batch_size), callbacks=[checkpoint], shuffle=False, verbose=2)

        test, checkpoint = read_days(given.data, [test_day], 1024), tn.callbacks.PsWeightCheckpoint(given.out)
        scores = model.evaluate(test, callbacks=[checkpoint], verbose=0, return_dict=True)
        print(f"rank {tn.core.self_shard_id()}, {test_day}:", *(f"{name} {it:.4f}" for name, it in scores.items()))
        if tn.core.self_shard_id() == 0:
            sub_model.save(f"{given.out}/saved_model")
    return scores
