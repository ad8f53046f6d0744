"""A binary label with faults is refused, and counts, ratings and amounts make a regression."""

import numpy as np
import pytest
from support import train

import sparseloom as sl
from sparseloom.inference.model import scorer_of

EXAMPLES = 2000
QUICK = {"model": "lr", "max_steps": 2, "publish_anyway": True}
rng = np.random.default_rng(0)


def labels_with(shares):
    return rng.choice(list(shares), EXAMPLES, p=list(shares.values()))


def train_on(labels, name="label", **columns):
    table = {name: labels, "site": np.arange(EXAMPLES) % 3, **columns}
    return train(table, weight="w" if columns else None, **QUICK)


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("label", {0: 0.84, 1: 0.01, -999: 0.15}),
        ("label", {0: 0.84, 1: 0.01, 2: 0.15}),
        ("label", {0: 0.35, 1: 0.1, -999: 0.55}),
        ("label", {0: 0.3, 1: 0.1, 99: 0.6}),
        ("label", {0: 0.4, 1: 0.4, 2: 0.05, 3: 0.05, 4: 0.05, 5: 0.05}),
        ("label", {0: 0.6, 1: 0.25, 2: 0.03, 3: 0.01, 4: 0.01, 999: 0.1}),
        ("click", {0: 0.795, 1: 0.005} | dict.fromkeys(range(100, 120), 0.01)),
    ],
)
def test_a_binary_label_with_strays_is_refused_however_rare_its_ones(name, shares):
    with pytest.raises(sl.InputError, match="have other numbers"):
        train_on(labels_with(shares), name)


@pytest.mark.parametrize("labels", [rng.poisson(0.5, EXAMPLES), rng.poisson(1.2, EXAMPLES), rng.zipf(2, EXAMPLES) - 1])
def test_counts_are_a_regression_with_a_note(labels, caplog):
    assert scorer_of(train_on(labels)).schema.labels[0].task == "regression"
    assert "is read as counts" in caplog.text


@pytest.mark.parametrize(
    "shares",
    [
        {0: 0.05, 1: 0.05, 2: 0.1, 3: 0.3, 4: 0.5},
        {0: 0.6, 1: 0.01, 2: 0.04, 3: 0.1, 4: 0.25},
        dict.fromkeys(range(-2, 3), 0.2),
    ],
)
def test_ratings_are_a_regression(shares):
    assert scorer_of(train_on(labels_with(shares))).schema.labels[0].task == "regression"


@pytest.mark.parametrize(("value", "missing"), [(0, "positives"), (-1, "positives"), (1, "negatives")])
def test_a_label_with_one_value_is_told_which_class_it_lacks(value, missing):
    with pytest.raises(sl.InputError, match=f"Training needs {missing}"):
        train_on([value] * EXAMPLES)


def test_weights_that_leave_one_class_are_refused():
    labels = np.arange(EXAMPLES) % 2
    with pytest.raises(sl.InputError, match='"w" is 0 wherever the label "label" isn\'t 1'):
        train_on(labels, w=2.5 * labels)
    assert train_on(labels, w=np.arange(EXAMPLES) % 3).step == 2


@pytest.mark.parametrize("words", [("N", "Y"), ("f", "t"), ("No", "Yes")])
def test_words_for_yes_and_no_give_the_model_of_zeros_and_ones(words):
    labels = np.arange(EXAMPLES) % 5 // 3
    assert train_on(np.take(words, labels)).fingerprint == train_on(labels).fingerprint


@pytest.mark.parametrize("spelling", ["${:,.2f}", "{:.2f}%", "{:.2f} kg"])
def test_a_label_may_have_a_unit(spelling, caplog):
    amounts = np.arange(EXAMPLES) * 1.25
    cells = [spelling.format(amount) for amount in amounts]
    model = train_on(cells)
    assert model.fingerprint == train_on(amounts).fingerprint
    assert 'The label "label" is read as numbers in' in caplog.text
    sites = np.zeros(EXAMPLES, int)
    assert model.evaluate({"label": cells, "site": sites}) == model.evaluate({"label": amounts, "site": sites})


def test_a_label_in_several_units_is_refused():
    with pytest.raises(sl.InputError, match='label "label" holds numbers in different units'):
        train_on([f"{number}.5 {'kg' if number % 2 else 'lb'}" for number in range(EXAMPLES)])
