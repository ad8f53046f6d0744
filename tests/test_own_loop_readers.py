"""`sl.batches`, `sl.ids` and `Table.ids`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import assert_same_bits, click_table, train, write_csv

import sparseloom as sl
from sparseloom.inference.model import scorer_of


@pytest.fixture(scope="module")
def tagged():
    rng = np.random.default_rng(0)
    tags = ["|".join(f"tag-{tag}" for tag in rng.integers(30, size=rng.integers(4))) for _ in range(1500)]
    return click_table(1500).append_column("tags", pa.array(tags))


@pytest.fixture(scope="module")
def model(tagged):
    return train(tagged, model="lr", epochs=1)


def ids_in(batches, name):
    return np.concatenate([batch[name].ids for batch in batches])


def test_batches_of_any_format_have_the_ids_that_train_makes(tagged, model, tmp_path):
    pq.write_table(tagged, tmp_path / "a.parquet")
    for data in (tagged, pl.from_arrow(tagged), tmp_path / "a.parquet", write_csv(tagged, tmp_path / "a.csv")):
        batches = sl.batches(data, batch_size=400, framework="numpy")
        assert [len(batch) for batch in batches] == [400, 400, 400, 300]
        assert np.concatenate([batch.labels for batch in batches]).tolist() == tagged["click"].to_pylist()
        assert ids_in(batches, "user").tolist() == tagged["user"].to_pylist()
        assert list(batches.features) == list(model.store)
        for name in batches.features:
            ids, counts = np.unique(ids_in(batches, name), return_counts=True)
            assert_same_bits(ids, model.store[name].ids())
            assert counts.tolist() == model.store[name].counts(ids).show.tolist()


def test_layers_over_a_models_tables_give_its_predictions(tagged, model):
    new = tagged[700:900].drop_columns("click")
    [batch] = sl.batches(new, like=model)
    tables = {name: model.store[name] for name in batch.keys()}  # noqa: SIM118
    pooled = sl.nn.EmbeddingBags(tables).eval()(batch)
    logits = torch.logit(torch.from_numpy(model.predict(new)))
    assert (logits - pooled.values().sum(dim=1)).std() < 1e-5 < logits.std()  # They differ by the bias.
    for name, table in tables.items():
        torch.testing.assert_close(sl.nn.EmbeddingBag(table, mode="sum").eval()(*batch[name]), pooled[name])

    fields = sl.nn.EmbeddingFields([tables["user"], tables["item"]]).eval()
    torch.testing.assert_close(fields(batch.ids("user", "item", blank=-1))[:, 1], pooled["item"])
    for call, message in [(batch.ids, "tags"), (lambda: batch.ids("item"), "blank="), (lambda: batch.labels, "label=")]:
        with pytest.raises(sl.InputError, match=message):
            call()


@pytest.mark.parametrize("ignore", ["tags", None])
def test_a_compiled_model_takes_a_batch(tagged, model, ignore):
    batch = next(iter(sl.batches(tagged, ignore=ignore))).to("cpu")
    bags = sl.nn.EmbeddingBags({name: model.store[name] for name in model.store if name in batch}).eval()

    def loss(batch):
        return (bags(batch).values().sum(dim=1) * batch.labels).sum()

    def count(batch):
        return batch["item"].offsets.sum() + batch.ids("price").sum()

    assert torch.compile(loss, fullgraph=True, backend="eager")(batch) == loss(batch) != 0
    assert torch.compile(count, backend="eager")(batch) == count(batch)


def test_like_keeps_the_bucket_edges_which_need_no_label(tagged):
    training = sl.batches(tagged.drop_columns("click"), framework="numpy")
    prices = ids_in(training, "price")
    assert len(set(prices)) > 5
    assert_same_bits(ids_in(sl.batches(tagged[:20], like=training, framework="numpy"), "price"), prices[:20])
    assert_same_bits(sl.ids(tagged["price"], like=training, column="price"), prices)


def test_each_loop_is_an_epoch_in_an_order_of_its_own():
    rows = {"row": np.arange(3000), "weight": np.arange(3000) + 1.0}
    options = {"categorical": "row", "weight": "weight", "shuffle": True, "framework": "numpy"}
    batches = sl.batches(rows, **options)
    first, second = ids_in(batches, "row"), ids_in(batches, "row")
    assert sorted(first) == sorted(second) == list(range(3000))
    assert (first != second).mean() > 0.99
    assert (first != ids_in(sl.batches(rows, seed=1, **options), "row")).mean() > 0.99

    resumed = sl.batches(rows, **options)
    resumed.epoch = 1
    iter(resumed)  # Lightning does this to see whether it can.
    assert np.concatenate([batch.example_weights for batch in resumed]).tolist() == (second + 1).tolist()


def test_ids_are_those_of_a_models_rows_however_the_values_are_held(model):
    words = [f"item-{number}" for number in range(40)]
    holders = [list, np.array, pd.Series, pd.Categorical, pl.Series, pa.array, lambda words: pa.chunked_array([words])]
    for holder in holders:
        assert_same_bits(np.sort(sl.ids(holder(words))), model.store["item"].ids())
    assert sl.ids(["item-1", 42, -1, 2**64 - 2, 7.0]).tolist() == [sl.ids("item-1"), 42, 2**64 - 1, 2**64 - 2, 7]
    assert sl.ids([2**60 + 1, 0.5])[0] == 2**60 + 1
    assert sl.ids(torch.tensor([[1, 2], [3, -1]])).tolist() == [[1, 2], [3, 2**64 - 1]]
    assert_same_bits(sl.ids([]), np.zeros(0, np.uint64))


def test_ids_follow_a_columns_own_rules(tagged):
    folded = train(tagged, fold="item", epochs=1)
    assert scorer_of(folded).schema.rules_of("item").fold
    assert sl.ids("ITEM-1", like=folded, column="item") == sl.ids("item-1") != sl.ids("ITEM-1")


def test_wrong_arguments_are_named(tagged, model):
    calls = {
        "Position 1.*blank": lambda: sl.ids(["a", None]),
        "Position 0.*blank": lambda: sl.ids([float("nan")]),
        "one column": lambda: sl.ids(tagged),
        "ragged": lambda: sl.ids([[1, 2], [3]]),
        "of one type": lambda: sl.ids([1, b"1"]),
        "not set": lambda: sl.ids({1}),
        "like and column": lambda: sl.ids([1], like=model),
        'mean "item"': lambda: sl.ids([1], like=model, column="items"),
        'no option "lr"': lambda: sl.batches(tagged, lr=0.1),
        'no option "numeric"': lambda: sl.batches(tagged, like=model, numeric="site"),
        "batch_size": lambda: sl.batches(tagged, batch_size=0),
        "framework": lambda: sl.batches(tagged, framework="jax"),
        "like must": lambda: sl.batches(tagged, like="runs/first"),
        "no rows": lambda: sl.batches(tagged[:0], like=model),
    }
    for message, call in calls.items():
        with pytest.raises(sl.InputError, match=message):
            call()


def test_a_table_lists_the_ids_that_have_rows(either_store):
    table = sl.Store().table("item", dim=2, admit_after=2)
    assert_same_bits(table.ids(), np.zeros(0, np.uint64))
    admitted = np.random.default_rng(0).integers(2**64, size=500, dtype=np.uint64)
    table.push(np.concatenate([admitted, admitted, np.arange(9, dtype=np.uint64)]), np.ones((1009, 2)))
    assert_same_bits(table.ids(), np.sort(admitted))
