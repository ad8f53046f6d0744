"""One suite for every optimizer."""

import numpy as np
import pytest
import torch
from support import oracles, stored

import sparseloom as sl

pytestmark = pytest.mark.usefixtures("either_store")

OPTIMIZERS = [
    sl.optim.SGD(0.1),
    sl.optim.SGD(0.1, weight_decay=0.2),
    sl.optim.SGD(0.1, momentum=0.9, weight_decay=0.01),
    sl.optim.Adagrad(0.1, initial_accumulator=0.3, eps=1e-3),
    sl.optim.Adagrad(0.1, initial_accumulator=0.3, eps=1e-3, rowwise=True),
    sl.optim.Adam(0.05, betas=(0.8, 0.99), eps=1e-4),
    sl.optim.Adam(),
    sl.optim.Ftrl(0.3, beta=0.5, l1=0.8, l2=0.2),
]
every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)


@every_optimizer
@pytest.mark.parametrize("dim", [1, 3, 16, 17, 70])
def test_rows_follow_the_formula_and_others_stand_still(optimizer, dim):
    rng = np.random.default_rng(dim)
    table = sl.Store().table("t", dim, optimizer, sl.init.Normal(1))
    rows = [oracles.Row(optimizer, weights) for weights in table.pull(np.arange(12))]
    for _ in range(25):
        ids, grads = rng.integers(12, size=6), rng.normal(size=(6, dim)).astype(np.float32)
        before = stored(table)
        table.push(ids, grads)
        for key in set(ids):
            rows[key].update(grads[ids == key].sum(axis=0, dtype=np.float64))
            before.pop(key, None)
        assert before.items() <= stored(table).items()
    np.testing.assert_allclose(table.pull(np.arange(12)), [row.w for row in rows], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (sl.optim.SGD(0.1, 0.9, 0.01), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01)),
        (sl.optim.Adagrad(0.1, 0.2), lambda p: torch.optim.Adagrad(p, 0.1, initial_accumulator_value=0.2)),
        (sl.optim.Adam(0.01), lambda p: torch.optim.Adam(p, 0.01)),
    ],
    ids=["sgd", "adagrad", "adam"],
)
def test_dense_parameters_move_as_in_pytorch(ours, theirs):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(5, 11)).astype(np.float32)
    parameter, reference = sl.Store().dense("w", start, ours), torch.tensor(start, requires_grad=True)
    optimizer = theirs([reference])
    for gradient in rng.normal(size=(200, 5, 11)).astype(np.float32):
        parameter.push(gradient)
        reference.grad = torch.tensor(gradient)
        optimizer.step()
    np.testing.assert_allclose(parameter.pull(), reference.detach(), rtol=1e-4, atol=1e-5)


@every_optimizer
def test_a_restored_row_goes_on_as_if_it_had_never_been_saved(optimizer, tmp_path):
    first, second = np.random.default_rng(0).normal(size=(2, 4, 3))
    store, restored = sl.Store(seed=3), sl.Store()
    store.table("t", 3, optimizer).push([1, 2, 3, 4], first)
    store.save(tmp_path)
    restored.restore(tmp_path)
    for twin in (store, restored):
        twin["t"].push([3, 4, 5, 6], second)
    assert stored(restored["t"]) == stored(store["t"])
    assert restored["t"].optimizer == optimizer


@pytest.mark.parametrize(
    "optimizer",
    [
        *OPTIMIZERS,
        sl.optim.SGD(1e29, momentum=0.99, weight_decay=1e20),
        sl.optim.Adagrad(1e29, eps=0),
        sl.optim.Adagrad(1e29, eps=0, rowwise=True),
        sl.optim.Adam(1e29, eps=0),
        sl.optim.Ftrl(1e-30, beta=0),
        sl.optim.Ftrl(0),
    ],
    ids=repr,
)
def test_state_stays_finite_under_any_gradient_that_is_accepted(optimizer):
    table = sl.Store().table("t", 3, optimizer)
    for _ in range(350):
        table.push([1, 2, 3], [[1e18, -1e18, 1e18], [0, 0, 0], [1e-30, 0, -1e-44]])
    assert all(np.isfinite([*weights, *state]).all() for _, weights, state in stored(table).values())


@pytest.mark.parametrize(
    "optimizer", [sl.optim.Adagrad(eps=0), sl.optim.Adagrad(eps=0, rowwise=True), sl.optim.Adam(eps=0)]
)
def test_a_zero_gradient_with_no_eps_moves_nothing(optimizer):
    table = sl.Store().table("t", 2, optimizer, sl.init.Constant(1))
    table.push([1], [[0, 0]])
    assert table.pull([1]).tolist() == [[1, 1]]
