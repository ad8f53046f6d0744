"""Kinds of fault that users have reported in other systems, each with a small input and the right result."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import SLICED, assert_same_bits, flags, stored, succeed, summary, train, unit_table, write_csv

import sparseloom as sl
from sparseloom.runtime.metrics import Auc


def test_no_id_is_reserved(tmp_path):
    ids = np.array([0, 1, 2**63 - 1, 2**63, 2**64 - 3, 2**64 - 2, 2**64 - 1], np.uint64)
    table, restored = unit_table(), sl.Store()
    table.assign(ids, np.arange(1, 8)[:, None])
    table.store.save(tmp_path)
    restored.restore(tmp_path)
    for each in (table, restored["t"]):
        assert len(each) == 7
        assert each.pull(ids)[:, 0].tolist() == each.pull(ids.view(np.int64))[:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_no_id_is_reserved_in_a_file(tmp_path):
    ids = [0, 1, 2**63 - 1, 2**63, 2**64 - 3, 2**64 - 2, 2**64 - 1]
    (tmp_path / "a.csv").write_text("label,id\n" + "".join(f"{n % 2},{key}\n" for n, key in enumerate([*ids, -1, ""])))
    assert sorted(stored(train(tmp_path / "a.csv", epochs=1).store["id"])) == ids


@pytest.mark.parametrize("offsets", [[0, 2, 1], [0, 4], [], [1, 2], [-1, 2]])
def test_bad_offsets(offsets):
    table = unit_table()
    with pytest.raises(sl.InputError, match="offsets must"):
        sl.nn.EmbeddingBag(table)(torch.tensor([1, 2, 3]), torch.tensor(offsets, dtype=torch.int64))
    assert len(table) == 0


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 5e19])
@pytest.mark.parametrize("way", ["push", "backward", "feature value"])
def test_poisoned_weights(poison, way):
    table, clean = unit_table(), unit_table()
    bag = sl.nn.EmbeddingBag(table, "sum")

    def step(value):
        if way == "push":
            return table.push([1, 2], [[1], [value]])
        scale = torch.tensor([[1], [value]], dtype=torch.float32)
        ids = torch.tensor([[1], [2]])
        (bag(ids) * scale if way == "backward" else bag(ids, per_sample_weights=scale)).sum().backward()
        return sl.nn.TableOptimizer(bag).step()

    step(1)
    with pytest.raises(sl.NonFiniteError, match=f"is {poison:g}".replace("+", r"\+")):
        step(poison)
    step(1)
    for _ in range(2):
        clean.push([1, 2], [[1], [1]])
    assert stored(table) == stored(clean)


def test_a_poisoned_feature_value_in_a_file(tmp_path):
    (tmp_path / "a.csv").write_text("label,x\n" + "0,1.5\n1,2.5\n" * 5000 + "1,5e19\n0,1.5\n")
    with pytest.raises(sl.InputError, match='line 10002: column "x" is "5e19"'):
        train(tmp_path / "a.csv", out=tmp_path / "run", checkpoint_steps=1)
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_empty_bags():
    table = unit_table(sl.optim.SGD(lr=1))
    table.assign([1, 2], [[2], [4]])
    bag = sl.nn.EmbeddingBag(table, "mean")
    some = bag(torch.tensor([1, 2, 2]), torch.tensor([0, 0, 2, 2, 3]))
    none = bag(torch.tensor([], dtype=torch.int64), torch.tensor([0, 0]))
    assert (some[:, 0].tolist(), none[:, 0].tolist()) == ([0, 3, 0, 4, 0], [0, 0])
    (some.sum() + none.sum()).backward()
    sl.nn.TableOptimizer(bag).step()
    assert table.pull([1, 2])[:, 0].tolist() == [1.5, 2.5]


def test_a_mean_is_over_the_whole_bag():
    table = unit_table()
    table.assign([1, 2, 3], [[2], [2], [8]])
    assert sl.nn.EmbeddingBag(table, "mean")(torch.tensor([[1, 2, 3]])).item() == 4


@pytest.mark.parametrize("bags", [[[7], [7]], [[7, 7]]], ids=["two backward calls", "a repeat in a bag"])
def test_one_step_however_many_backward_calls(bags):
    table = unit_table()
    layer = sl.nn.EmbeddingBag(table, "sum")
    for bag in bags:
        layer(torch.tensor([bag])).sum().backward()
    sl.nn.TableOptimizer(layer).step()
    assert table.pull([7]).item() == pytest.approx(0.9)


@pytest.mark.parametrize(("slice_size", "threads"), [(512, 1), (1, 1), (1, 2)])
def test_the_loss_is_a_mean_over_the_batch_however_it_is_sliced(slice_size, threads):
    class Scaled(torch.nn.Module):
        def forward(self, features):
            return features["id"]

        def loss(self, outputs, labels):
            return outputs * labels  # With labels 1 and 3, whose spread is 1, those are the gradients.

    options = {"dim": 1, "l2": 0, "optimizer": sl.optim.SGD(lr=0.5), "slice_size": slice_size, "threads": threads}
    model = train({"label": [1, 3], "id": [7, 7]}, model=lambda shapes: Scaled(), epochs=1, **options)
    assert model.store["id"].pull([7]).item() == -1


def test_new_rows_are_stable():
    table = sl.Store().table("t", 1)
    rows = table.pull([1, 2, 3, 3])
    assert_same_bits(table.pull([1, 2, 3, 3]), rows)
    assert_same_bits(sl.Store().table("t", 1).pull([3, 3, 2, 1]), rows[::-1].copy())
    assert len(np.unique(rows)) == 3


def test_evaluation_writes_nothing():
    def run(evaluate):
        layer = sl.nn.Embedding(sl.Store().table("t", 1))
        for _ in range(2):
            layer.train()(torch.tensor([1, 2])).sum().backward()
            sl.nn.TableOptimizer(layer).step()
            if evaluate:
                assert layer.eval()(torch.tensor([999])).item() == 0
        return layer.table.store.fingerprint()

    assert run(evaluate=True) == run(evaluate=False)


def test_validation_and_prediction_write_nothing(clicks, tmp_path):
    unseen = {"click": [0, 1], "user": [999, 998], "item": ["a", "b"], "site": [99, 98], "price": [1.5, 2.5]}
    model, validated = train(clicks, epochs=2), sl.Store()
    model.predict(unseen)
    train(clicks, epochs=2, valid=unseen, out=tmp_path)
    validated.restore(tmp_path)
    assert model.store.fingerprint() == validated.fingerprint() == model.fingerprint


@pytest.mark.parametrize(("scale", "expected"), [(1, 0.75), (1e-4, 0.75), (0, 0.5)])
def test_auc_is_not_approximate(scale, expected):
    auc, ones = Auc(), np.ones(2, np.float32)
    auc.add(np.float32([0.1, 0.4]) * scale, 0 * ones, ones)
    auc.add(np.float32([0.35, 0.8]) * scale, ones, ones)
    assert auc.result() == (expected, 0)


def test_optimizer_state_is_not_lost(tmp_path):
    table, restored = unit_table(), sl.Store()
    table.push([7], [[1]])
    table.store.save(tmp_path)
    restored.restore(tmp_path)
    restored["t"].push([7], [[1]])
    assert restored["t"].pull([7]).item() == pytest.approx(0.829289, abs=1e-6)


def test_a_save_among_threads_that_add_ids_is_not_torn(tmp_path):
    table = unit_table()
    table.push([0], [[0]])

    def add(worker):
        for start in range(worker * 10**6 + 1, worker * 10**6 + 60_000, 200):
            table.push(ids := np.arange(start, start + 200), (ids % 100)[:, None])

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(add, worker) for worker in range(3)]
        while True:
            table.store.save(tmp_path)
            (restored := sl.Store()).restore(tmp_path)
            assert all(row[0] == 1 and row[2] == [(key % 100) ** 2] for key, row in stored(restored["t"]).items())
            if all(worker.done() for worker in workers):
                break
    assert len(table) == 180_001


def test_a_model_without_its_row_files_does_not_load(clicks, tmp_path):
    train(clicks, out=tmp_path, epochs=1)
    for path in tmp_path.rglob("*.arrow"):
        path.unlink()
    with pytest.raises(sl.CheckpointError, match=r"\.arrow is missing"):
        sl.load(tmp_path)


def test_saving_changes_no_result(clicks_csv, tmp_path):
    options = {"model": "deepfm", "epochs": 5, **SLICED}
    plain = train(clicks_csv, max_steps=20, **options)
    assert train(clicks_csv, max_steps=20, checkpoint_steps=10, **options).fingerprint == plain.fingerprint
    train(clicks_csv, out=tmp_path, max_steps=10, **options)
    succeed("train", clicks_csv, "--out", tmp_path, "--max-steps", 20, *flags(options))
    assert summary(tmp_path)["fingerprint"] == plain.fingerprint


def test_no_data_is_replayed_or_skipped(tmp_path):
    data = {"label": np.arange(20_000) % 2, "row": np.arange(20_000)}

    def shows(**options):
        model = train(data, model="lr", out=tmp_path, batch_size=256, **options)
        return [show for show, _, _ in stored(model.store["row"]).values()]

    assert shows(epochs=2, max_steps=2) == [1] * 512
    assert shows(epochs=1) == [1] * 20_000
    assert shows(epochs=2) == [2] * 20_000


@pytest.mark.parametrize("no_shuffle", [False, True])
def test_uneven_input_ends(clicks, tmp_path, no_shuffle):
    files = [write_csv(clicks[a:b], tmp_path / f"{a}.csv") for a, b in [(0, 9), (9, 10), (10, 10)]]
    model = train(files, epochs=1, batch_size=4, slice_size=1, threads=3, no_shuffle=no_shuffle)
    assert (model.step, sum(show for show, _, _ in stored(model.store["user"]).values())) == (3, 10)


def test_idle_tables_and_slices():
    data = {"label": [0, 1] * 11, "some": [None] * 12 + list(range(10)), "never": [None] * 22}
    models = [train(data, epochs=2, no_shuffle=True, batch_size=11, slice_size=2, threads=n) for n in (1, 3)]
    assert models[0].fingerprint == models[1].fingerprint
    assert (len(models[0].store["some"]), len(models[0].store["never"])) == (10, 0)


def test_one_seed_gives_one_model(clicks_csv, tmp_path):
    options = {"model": "deepfm", "epochs": 1, **SLICED}
    fingerprints = {train(clicks_csv, threads=[1, 4][n % 2], **options).fingerprint for n in range(10)}
    succeed("train", clicks_csv, "--out", tmp_path, *flags(options))
    assert fingerprints == {summary(tmp_path)["fingerprint"]}
