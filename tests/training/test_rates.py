"""Predictions against the true rates of generated clicks and conversions."""

import numpy as np
import pytest
from support import train

import sparseloom as sl
from sparseloom.store.store import backend_of

CLICK, CONVERSION = np.array([0.02, 0.05, 0.1, 0.3]), np.array([0.1, 0.6, 0.3])
GRID = {"ad": np.arange(12) % 4, "shop": np.arange(12) // 4}
CLICKS, CONVERSIONS = CLICK[GRID["ad"]], CONVERSION[GRID["shop"]]


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    ad, shop = rng.integers(4, size=100_000), rng.integers(3, size=100_000)
    click = rng.random(len(ad)) < CLICK[ad]
    return {"click": click, "buy": click & (rng.random(len(ad)) < CONVERSION[shop]), "ad": ad, "shop": shop}


def test_conversion_only_if_clicked(log):
    model = train(log, model="mmoe", label="click,buy", labels={"buy": {"only_if": "click"}}, hidden="16", epochs=2)
    clicks, conversions = model.predict(GRID).T
    np.testing.assert_allclose(clicks, CLICKS, rtol=0.2)
    np.testing.assert_allclose(np.average(conversions.reshape(3, 4), 1, CLICK), CONVERSION, atol=0.04)
    scores = model.evaluate(log)
    assert scores["mean_label_buy"] == pytest.approx(log["buy"].sum() / log["click"].sum())
    assert (scores["calibration_click"], scores["calibration_buy"]) == pytest.approx((1, 1), abs=0.07)


def test_two_labels_need_no_settings_and_both_survive_a_negative_rate(log):
    model = sl.train(log, label="click,buy", negative_rate=0.1, hidden="16", epochs=4, quiet=True)
    clicks, purchases = model.predict(GRID).T
    assert "mmoe" in repr(model)
    np.testing.assert_allclose(clicks, CLICKS, rtol=0.25)
    np.testing.assert_allclose(purchases, CLICKS * CONVERSIONS, rtol=0.25, atol=0.004)


@pytest.mark.parametrize("name", ["lr", "fm", "wide-deep"])
def test_a_tenth_of_the_negatives_gives_the_true_rates(name, log):
    hidden = "16" if name == "wide-deep" else None
    model = train(log, model=name, label="click", ignore="buy", negative_rate=0.1, epochs=3, hidden=hidden)
    assert model.predict(GRID).mean() == pytest.approx(CLICKS.mean(), rel=0.06)
    np.testing.assert_allclose(model.predict(GRID), CLICKS, rtol=0.15, atol=0.015)


def test_all_positives_and_a_seeded_share_of_negatives_are_trained_on():
    data = {"label": np.arange(10_000) % 10 == 0, "row": np.arange(10_000)}
    kept = [backend_of(train(data, negative_rate=0.1, epochs=1, seed=seed).store).export("row").ids for seed in (0, 1)]
    assert set(kept[0]) != set(kept[1])
    for rows in kept:
        assert (rows % 10 == 0).sum() == 1000
        assert len(rows) - 1000 == pytest.approx(900, abs=100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negative_rate": 0}, "--negative-rate is 0"),
        ({"negative_rate": 10}, "--negative-rate is 10"),
        ({"negative_rate": 0.5, "task": "regression"}, "binary first label"),
        ({"label": "click,site"}, "Use --model mmoe"),
    ],
)
def test_mistakes(options, message, clicks):
    with pytest.raises(sl.InputError, match=message):
        train(clicks, **options)
