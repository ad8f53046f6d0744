"""The crosses that a search proposes, against effects that were planted in generated rows."""

import numpy as np
import pandas as pd
import pytest

from sparseloom.data.label import Label
from sparseloom.kernels import parallel
from sparseloom.kernels.cross_gains import Residuals, cross_gains
from sparseloom.tuning import crosses
from sparseloom.tuning.additive_model import AdditiveModel, CodedExamples

ROWS = 20_000


def chosen(columns, labels, task="binary", weights=None, most=8):
    """The crosses that are chosen, with the last quarter of the rows held out."""
    labels = np.asarray(labels, np.float32).reshape(len(labels), -1)
    weights = np.ones(len(labels), np.float32) if weights is None else weights
    codes = np.vstack([columns, np.zeros(len(labels))]).astype(np.uint32)
    cut = 3 * len(labels) // 4
    fitted = CodedExamples(codes[:, :cut].copy(), labels[:cut], weights[:cut])
    held_out = CodedExamples(codes[:, cut:].copy(), labels[cut:], weights[cut:])
    tasks = {index: Label(name=str(index), task=task) for index in range(labels.shape[1])}
    return [cross for cross, _ in crosses.choose(AdditiveModel(fitted, held_out, tasks), most)]


def effect(rng, *columns):
    """A random weight for each combination of the columns' values."""
    return rng.normal(size=[column.max() + 1 for column in columns])[columns]


def clicks(rng, logits):
    return rng.random(len(logits)) < 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize("cells", [7 * 5 * 3, 1 << 18], ids=["fitting exactly", "with room to spare"])
def test_the_kernel_agrees_with_a_group_by(cells):
    rng = np.random.default_rng(0)
    sizes = np.array([7, 5, 3, 1])
    codes = np.array([rng.integers(size, size=900) for size in sizes], np.uint32)
    frame = pd.DataFrame(codes.T).assign(gradient=rng.normal(size=900), hessian=rng.random(900))
    fitted, held_out = frame[:600], frame[600:]
    candidates = np.array([[0, 1, 3], [0, 1, 2], [2, 3, 3]])
    priors = np.array([1.0, 10.0])

    def residuals(rows):
        return Residuals(np.array(rows[[0, 1, 2, 3]].T, order="C"), np.array(rows.gradient), np.array(rows.hessian))

    gains = np.zeros((3, 2))
    cross_gains(residuals(fitted), residuals(held_out), sizes, candidates, priors, np.empty((cells, 2)), gains)

    for candidate, by_prior in zip(candidates, gains, strict=True):
        keys = sorted(set(candidate))
        sums = held_out[keys].join(fitted.groupby(keys)[["gradient", "hessian"]].sum(), on=keys).fillna(0)
        for prior, gain in zip(priors, by_prior, strict=True):
            weights = sums.gradient / (sums.hessian + prior)
            assert gain == pytest.approx((held_out.gradient * weights - held_out.hessian * weights**2 / 2).sum())


def test_a_pair_and_then_the_triple_that_extends_it_are_found_on_any_threads():
    rng = np.random.default_rng(1)
    columns = rng.integers(6, size=(9, ROWS))
    logits = effect(rng, columns[0]) + effect(rng, columns[2], columns[7]) + 0.7 * effect(rng, *columns[[2, 4, 7]])
    labels = clicks(rng, logits)
    with parallel.limit(1):
        on_one = chosen(columns, labels)
    assert on_one[:2] == [[2, 7], [2, 4, 7]]
    assert all(set(cross) <= {2, 4, 7} for cross in on_one)
    with parallel.limit(3):
        assert chosen(columns, labels) == on_one
    assert chosen(columns, labels, most=1) == [[2, 7]]


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_strong_columns_that_only_add_up_give_no_cross(task):
    rng = np.random.default_rng(2)
    columns = np.array([rng.integers(size, size=ROWS) for size in (2, 5, 20, 100, 1000, ROWS, 1)])
    columns = np.vstack([columns, columns[3] // 10])  # A coarser reading of a column is no interaction either.
    outputs = sum(effect(rng, column) for column in columns[:5])
    labels = clicks(rng, outputs) if task == "binary" else 1e6 * (outputs + rng.normal(size=ROWS))
    assert chosen(columns, labels, task) == []


def test_what_holds_only_in_the_fitted_rows_is_not_proposed():
    rng = np.random.default_rng(3)
    columns = rng.integers(8, size=(4, ROWS))
    is_fitted = np.arange(ROWS) < 3 * ROWS // 4
    logits = 2 * effect(rng, columns[0], columns[1]) * is_fitted + effect(rng, columns[2], columns[3])
    assert chosen(columns, clicks(rng, logits)) == [[2, 3]]


def test_every_label_counts_and_no_row_without_weight_does():
    rng = np.random.default_rng(4)
    columns = rng.integers(5, size=(6, ROWS))
    weights = rng.choice([0, 1e-3], ROWS).astype(np.float32)
    first = np.where(weights > 0, effect(rng, columns[0], columns[1]), 9 * effect(rng, columns[4], columns[5]))
    second = np.where(rng.random(ROWS) < 0.5, np.nan, 1e-4 * effect(rng, columns[2], columns[3]))
    labels = np.column_stack([first + rng.normal(size=ROWS), second + 1e-4 * rng.normal(size=ROWS)])
    assert sorted(chosen(columns, labels, "regression", weights)) == [[0, 1], [2, 3]]


def test_a_cross_with_more_cells_than_rows_is_found():
    rng = np.random.default_rng(5)
    columns = rng.zipf(1.7, size=(3, ROWS)) % 1000
    assert chosen(columns, clicks(rng, 2 * effect(rng, columns[0], columns[2])))[0] == [0, 2]


def test_among_many_columns_a_pair_that_says_nothing_apart_is_found_within_the_budget(monkeypatch):
    rng = np.random.default_rng(6)
    columns = rng.integers(4, size=(150, 8000))
    labels = clicks(rng, np.where((columns[17] + columns[103]) % 2, 1.0, -1.0))
    visits = []
    gains = AdditiveModel.gains

    def counting(model, terms, most_examples=None):
        visits.append(len(terms) * min(most_examples or model.num_examples, model.num_examples))
        return gains(model, terms, most_examples)

    monkeypatch.setattr(AdditiveModel, "gains", counting)
    monkeypatch.setattr(crosses, "_VISITS_PER_ROUND", 1 << 22)
    assert chosen(columns, labels) == [[17, 103]]
    assert sum(visits) < 150 * 149 / 2 * 6000 / 4
