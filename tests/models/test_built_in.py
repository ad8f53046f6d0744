"""The models against their formulas, the step against plain PyTorch, and what they learn."""

from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import SLICED, assert_same_bits, click_table, train

import sparseloom as sl
from sparseloom.data import sampler
from sparseloom.inference.model import scorer_of
from sparseloom.models.deepfm import DeepFM
from sparseloom.models.fm import FactorizationMachine
from sparseloom.models.lr import Linear

MODELS = ["lr", "fm", "deepfm"]


def fm_formula(rows, bias):
    return bias + sum(row[:, 0] for row in rows) + sum((a[:, 1:] * b[:, 1:]).sum(1) for a, b in combinations(rows, 2))


def test_each_model_is_its_formula():
    torch.manual_seed(0)
    features, shapes = {name: torch.randn(7, 4) for name in "abc"}, dict.fromkeys("abc", (4,))
    rows = list(features.values())
    linear, fm, deep = Linear(dict.fromkeys("abc", (1,))), FactorizationMachine(shapes), DeepFM(shapes, [5, 3])
    for parameter in [*linear.parameters(), *fm.parameters(), *deep.parameters()]:
        torch.nn.init.normal_(parameter)
    scalars = {name: row[:, :1] for name, row in features.items()}
    torch.testing.assert_close(linear(scalars), linear.bias + sum(row[:, 0] for row in rows))
    torch.testing.assert_close(fm(features), fm_formula(rows, fm.bias))
    bias, w1, b1, w2, b2, w3 = deep.parameters()
    network = ((torch.cat(rows, 1) @ w1.T + b1).relu() @ w2.T + b2).relu() @ w3[0]
    torch.testing.assert_close(deep(features), fm_formula(rows, bias) + network)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_sliced_training_equals_plain_pytorch(task):
    rng, count, batch, l2 = np.random.default_rng(0), 230, 50, 0.03
    a, b, w = rng.integers(9, size=count), rng.integers(5, size=count), rng.random(count).astype(np.float32)
    y = rng.integers(2, size=count) if task == "binary" else rng.normal(50, 10, count).astype(np.float32)
    model = train(
        {"label": y, "a": a, "b": b, "w": w},
        weight="w",
        dim=4,
        l2=l2,
        epochs=2,
        no_shuffle=True,
        batch_size=batch,
        slice_size=8,
        optimizer=sl.optim.SGD(lr=0.7),
        dense_optimizer=sl.optim.SGD(lr=0.2),
    )

    tables = [torch.tensor(sl.Store().table(name, 4).pull(np.arange(9)), requires_grad=True) for name in "ab"]
    bias, [label] = torch.zeros(1, requires_grad=True), scorer_of(model).schema.labels
    optimizer = torch.optim.SGD([{"params": tables}, {"params": [bias], "lr": 0.2}], lr=0.7)
    for start in [*range(0, count, batch)] * 2:
        part = slice(start, start + batch)
        rows, target = [tables[0][a[part]], tables[1][b[part]]], torch.tensor(y[part]).float()
        output = label.offset + label.scale * fm_formula(rows, bias)
        if task == "binary":
            losses = torch.nn.functional.binary_cross_entropy_with_logits(output, target, reduction="none")
        else:
            losses = ((output - target) / label.scale) ** 2
        optimizer.zero_grad()
        loss = (losses * torch.tensor(w[part] / w.mean())).sum() + l2 * sum(row.square().sum() for row in rows)
        (loss / batch).backward()
        optimizer.step()
    for name, table in zip("ab", tables, strict=True):
        np.testing.assert_allclose(model.store[name].pull(np.arange(9)), table.detach(), atol=2e-6)
    np.testing.assert_allclose(model.store.dense("bias").pull(), bias.detach(), atol=2e-6)


@pytest.mark.parametrize("model", [*MODELS, "ffm", "wide-deep", "dcnv2", "dlrm", "mmoe"])
def test_defaults_learn_clicks_and_are_calibrated(model, clicks):
    test, trained = click_table(20_000, seed=1), train(clicks, model=model)
    assert trained.evaluate(test)["auc"] > 0.78
    assert trained.predict(test).mean() == pytest.approx(np.mean(test["click"]), abs=0.04)


@pytest.mark.parametrize("optimizer", ["adam", "ftrl", "sgd"])
def test_every_optimizer_has_defaults_that_learn(optimizer, clicks):
    assert train(clicks, optimizer=optimizer).evaluate(click_table(5000, seed=1))["auc"] > 0.77


@pytest.mark.parametrize("model", ["fm", "deepfm"])
def test_interactions_are_learnt_where_no_column_says_anything_alone(model):
    a, b = np.random.default_rng(0).integers(20, size=(2, 20_000))
    data = {"label": (a + b) % 2, "a": a, "b": b}
    assert train(data, model=model, epochs=12).evaluate(data)["auc"] > 0.99


@pytest.mark.parametrize("model", MODELS)
def test_regression_needs_no_scaling_of_labels_or_numbers(model):
    rng = np.random.default_rng(0)
    tail, narrow, missing = rng.lognormal(0, 7, 20_000), rng.normal(1e4, 1, 20_000), rng.random(20_000) < 0.2
    label = 5e6 + 1e4 * (np.where(missing, 4, np.log(tail) / 7) + narrow - 1e4)
    data = pa.table({"label": label, "tail": pa.array(tail, mask=missing), "narrow": narrow})
    assert train(data[:15_000], model=model).evaluate(data[15_000:])["rmse"] < 0.12 * label.std()


def test_data_of_many_windows_sorted_by_label_trains_as_well_as_shuffled(monkeypatch):
    monkeypatch.setattr(sampler, "window_rows", lambda columns: 1 << 15)
    data, test = click_table(200_000), click_table(20_000, seed=1)
    shuffled, ordered = (train(each, model="lr", epochs=1).evaluate(test) for each in (data, data.sort_by("click")))
    assert ordered["logloss"] < shuffled["logloss"] + 0.003


def test_weights_move_the_predictions():
    data = {"label": [0, 1] * 1000, "x": ["a", "a", "b", "b"] * 500, "w": [1, 3, 3, 1] * 500}
    model = train(data, model="lr", weight="w", epochs=20, l2=0)
    np.testing.assert_allclose(model.predict({"x": ["a", "b"]}), [0.75, 0.25], atol=0.02)


def test_multi_valued_columns_are_learnt():
    rng = np.random.default_rng(0)
    tags = [rng.choice(12, rng.integers(4), replace=False).tolist() for _ in range(3000)]
    label = [int(0 in each or 1 in each) for each in tags]
    listed = train({"label": label, "tags": tags}, model="lr", epochs=10)
    joined = train(
        {"label": label, "tags": ["|".join(map(str, each)) for each in tags]}, model="lr", epochs=10, multi="tags"
    )
    assert listed.fingerprint == joined.fingerprint
    assert roc_auc_score(label, listed.predict({"tags": tags})) > 0.98


def test_the_wide_part_has_tables_of_its_own_that_ftrl_trains(clicks):
    store = train(clicks, model="wide-deep", features="user", epochs=1, wide_optimizer="ftrl,l1=0.02").store
    assert [(name, store[name].dim, type(store[name].optimizer)) for name in store] == [
        ("user", 16, sl.optim.Adagrad),
        ("user:wide", 1, sl.optim.Ftrl),
    ]
    assert 0.05 < (store["user:wide"].pull(np.unique(clicks["user"])) == 0).mean() < 0.95


def test_din_finds_the_candidate_in_the_history():
    rng = np.random.default_rng(0)
    seen, item = [rng.integers(12, size=rng.integers(9)).tolist() for _ in range(8000)], rng.integers(12, size=8000)
    data = {"label": [each in own[-6:] for each, own in zip(item, seen, strict=True)], "seen": seen, "item": item}
    model = train(data, model="din", sequence="seen:item", columns={"seen": {"length": 6}}, epochs=6)
    assert model.evaluate(data)["auc"] > 0.99


class TwoHeads(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.linear = torch.nn.Linear(shapes["user"][0] + shapes["item"][0], 2)
        self.unused = torch.nn.Parameter(torch.ones(3))

    def forward(self, features):
        return self.linear(torch.cat([features["user"], features["item"]], dim=1))


def test_a_module_of_your_own_with_two_labels_one_of_them_often_blank(clicks, tmp_path):
    data = clicks.to_pandas()
    data["spend"] = (data.user % 7).astype(float).where(data.click == 1)
    options = {"model": TwoHeads, "label": "click,spend", "epochs": 30, "columns": {"item": {"dim": 3}}, **SLICED}
    model = train(data, out=tmp_path, threads=3, **options)
    assert model.fingerprint == train(data, threads=1, **options).fingerprint
    scores = model.evaluate(data)
    assert {"examples", "auc_click", "logloss_click", "calibration_click", "rmse_spend"} < set(scores)
    assert scores["auc_click"] > 0.75
    assert scores["rmse_spend"] < 0.5
    with pytest.raises(sl.InputError, match="Give that function again"):
        sl.load(tmp_path)
    assert_same_bits(sl.load(tmp_path, model=TwoHeads).predict(data), model.predict(data))


def test_a_module_may_bring_its_own_loss():
    class Quantile(Linear):
        def loss(self, outputs, labels):
            return torch.maximum(0.9 * (labels - outputs), 0.1 * (outputs - labels))

    data = {"label": np.random.default_rng(0).random(4000), "x": np.zeros(4000, int)}
    assert train(data, model=Quantile, dim=1, epochs=20, l2=0).predict({"x": [0]}) == pytest.approx(0.9, abs=0.03)


def test_a_module_whose_untrained_tensors_have_changed_does_not_load(clicks, tmp_path):
    def build(value):
        module = Linear({})
        module.register_buffer("table", torch.full([3], value))
        return lambda shapes: module

    train(clicks, model=build(1.0), max_steps=1, out=tmp_path)
    assert sl.load(tmp_path, model=build(1.0)).step == 1
    with pytest.raises(sl.InputError, match="buffers or frozen parameters"):
        sl.load(tmp_path, model=build(2.0))
