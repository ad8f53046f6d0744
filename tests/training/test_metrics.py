import numpy as np
import pytest
from sklearn import metrics as sk
from support import click_table, train

from sparseloom.training.metrics import Auc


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
    }
    model = train(data, epochs=1, task="regression", **options)
    rmse = sk.root_mean_squared_error(test.click, model.predict(test).astype(float), **weights)
    assert model.evaluate(test) == {"examples": 3000, "rmse": pytest.approx(rmse, rel=1e-9)}
