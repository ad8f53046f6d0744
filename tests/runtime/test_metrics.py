import numpy as np
import pytest
from sklearn import metrics as sk
from support import click_table, train

from sparseloom.runtime.metrics import Auc, GroupAuc


def scored(rows, decimals):
    rng = np.random.default_rng(rows)
    scores = rng.beta(1, 20, rows).round(decimals).astype(np.float32)
    return scores, (rng.random(rows) < scores * 3).astype(np.float32), rng.exponential(size=rows).astype(np.float32)


def accumulate(auc, scores, labels, weights):
    for part in np.array_split(np.arange(len(scores)), 17):
        auc.add(scores[part], labels[part], weights[part])
    return auc.result()


@pytest.mark.parametrize("decimals", [2, 9], ids=["ties", "no ties"])
def test_auc_is_exact(decimals):
    scores, labels, weights = scored(5000, decimals)
    expected = sk.roc_auc_score(labels, scores, sample_weight=weights.astype(float))
    assert accumulate(Auc(), scores, labels, weights) == (pytest.approx(expected, abs=1e-12), 0)


@pytest.mark.parametrize(
    "squeeze", [lambda s: s, lambda s: s * 1e-6, lambda s: 0.5 + s * 1e-3], ids=["plain", "tiny", "narrow"]
)
def test_beyond_its_exact_size_auc_is_within_the_error_that_it_states(squeeze):
    scores, labels, weights = scored(200_000, 9)
    scores = squeeze(scores)
    auc, error = accumulate(Auc(exact_to=50_000), scores, labels, weights)
    assert 0 < abs(auc - sk.roc_auc_score(labels, scores, sample_weight=weights.astype(float))) <= error
    assert error < 1e-5 or scores.min() >= 0.5


def test_auc_of_one_class_is_undefined():
    assert accumulate(Auc(), *np.ones((3, 20), np.float32))[0] is None


@pytest.mark.parametrize("weighted", [False, True])
def test_evaluate_agrees_with_scikit_learn(clicks, weighted):
    data, test = clicks.to_pandas(), click_table(3000, seed=1).to_pandas()
    data["w"], test["w"] = 1 + data.index % 3, 0.5 * (test.index % 4)
    options = {"weight": "w"} if weighted else {"ignore": "w"}
    weights = {"sample_weight": test.w if weighted else None}

    model = train(data, epochs=1, **options)
    predictions = model.predict(test).astype(float)
    assert model.evaluate(test) == {
        "examples": 3000,
        "auc": pytest.approx(sk.roc_auc_score(test.click, predictions, **weights), abs=1e-12),
        "logloss": pytest.approx(sk.log_loss(test.click, predictions, **weights), rel=1e-6),
        "mean_label": pytest.approx(truth := np.average(test.click, weights=weights["sample_weight"]), rel=1e-12),
        "mean_prediction": pytest.approx(mean := np.average(predictions, weights=weights["sample_weight"]), rel=1e-12),
        "calibration": pytest.approx(mean / truth, rel=1e-12),
    }
    model = train(data, epochs=1, task="regression", **options)
    rmse = sk.root_mean_squared_error(test.click, model.predict(test).astype(float), **weights)
    assert model.evaluate(test) == {"examples": 3000, "rmse": pytest.approx(rmse, rel=1e-9)}


def mean_of_group_aucs(groups, scores, labels, weights):
    members = [groups == group for group in np.unique(groups)]
    mixed = [own for own in members if len(set(labels[own & (weights > 0)])) == 2]
    aucs = [sk.roc_auc_score(labels[own], scores[own], sample_weight=weights[own].astype(float)) for own in mixed]
    return np.average(aucs, weights=[weights[own].sum(dtype=float) for own in mixed])


def test_gauc_with_ties_weights_and_groups_of_one_class():
    rng, gauc = np.random.default_rng(0), GroupAuc()
    groups = 2**64 - 1 - rng.integers(80, size=400, dtype=np.uint64)
    columns = groups, *np.float32([rng.integers(6, size=400) / 5, rng.random(400) < 0.3, rng.integers(3, size=400)])
    for start in range(0, 400, 7):
        gauc.add(*(column[start : start + 7] for column in columns))
    assert gauc.result() == pytest.approx(mean_of_group_aucs(*columns), abs=1e-12)
    for rows in (0, 1):
        lone = GroupAuc()
        lone.add(*(column[:rows] for column in columns))
        assert lone.result() is None


def test_evaluate_has_gauc_for_a_run_with_a_group(clicks):
    model, test = train(clicks, epochs=1, group="user"), click_table(1500, seed=1)
    columns = test["user"].to_numpy(), model.predict(test), test["click"].to_numpy(), np.ones(1500)
    assert model.evaluate(test)["gauc"] == pytest.approx(mean_of_group_aucs(*columns), abs=1e-12)


def test_a_blank_group_is_no_group(clicks):
    model, test = train(clicks, max_steps=3, group="site"), click_table(1500, seed=1)
    given = np.asarray(test["site"].is_valid())
    assert 0 in test["site"].to_pylist()
    columns = test["site"].to_numpy(), model.predict(test), test["click"].to_numpy(), np.ones(1500)
    expected = mean_of_group_aucs(*(each[given] for each in columns))
    assert model.evaluate(test)["gauc"] == pytest.approx(expected, abs=1e-12)
    assert model.evaluate(test.filter(~given))["gauc"] is None
