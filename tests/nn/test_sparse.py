"""SparseEmbedding and LazySGD, against plain NumPy and torch.optim.SGD."""

import copy

import numpy as np
import pytest
import torch
from support import assert_same_bits, unit_table

import sparseloom as sl

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU"))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("deterministic", [True, False])
def test_the_gradient_is_coalesced_and_summed_in_input_order(device, deterministic):
    rng = np.random.default_rng(0)
    ids = 3 * rng.integers(7, size=(50, 40))
    terms = (rng.normal(size=(50, 40, 5)) * 10.0 ** rng.integers(-3, 3, size=(50, 40, 1))).astype(np.float32)
    layer = copy.deepcopy(sl.nn.SparseEmbedding(30, 5, deterministic, device=device))
    rows = layer(torch.tensor(ids, device=device))
    assert torch.equal(rows, layer.weight[ids])
    rows.backward(torch.tensor(terms, device=device))

    expected, gradient = np.zeros((30, 5), np.float32), layer.weight.grad
    for key, term in zip(ids.flat, terms.reshape(-1, 5), strict=True):
        expected[key] += term
    assert gradient.is_coalesced()
    assert gradient.indices().tolist() == [list(range(0, 21, 3))]
    np.testing.assert_allclose(gradient.to_dense().cpu(), expected, atol=1e-2)
    if deterministic:
        assert_same_bits(gradient.to_dense().cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_gradients_accumulate_and_stay_coalesced(dtype):
    layer = sl.nn.SparseEmbedding(9, 1, dtype=dtype)
    for ids in ([8, 2], torch.tensor(2, dtype=torch.int32), [], [2] * 600):
        layer(ids).add_(1).sum().backward()
    assert layer.weight.grad.indices().tolist() == [[2, 8]]
    assert layer.weight.grad.values()[:, 0].tolist() == pytest.approx([602, 1], rel=0.01)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("ids", "message"), [([3, 10], "id 10 is out"), ([[-1]], "id -1 is out"), ([1.0], "integers")])
def test_bad_ids(stored, ids, message):
    with pytest.raises(sl.InputError, match=message):
        sl.nn.SparseEmbedding(10, 1, table=unit_table() if stored else None)(torch.tensor(ids))


def test_a_table_as_the_weight():
    table = unit_table()
    layer = sl.nn.SparseEmbedding(10**15, 1, table=table)
    layer(torch.tensor([10**14, 10**14])).sum().backward()
    sl.nn.TableOptimizer(layer).step()
    assert len(table) == 1
    assert layer.eval()(torch.tensor([10**14, 5]))[:, 0].tolist() == [pytest.approx(0.9), 0]


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize(("momentum", "decay"), [(0, 0), (0, 0.1), (0.9, 0.1)])
def test_lazy_sgd_is_its_formula(device, lazy, momentum, decay):
    rng, layer = np.random.default_rng(0), sl.nn.SparseEmbedding(8, 2, device=device, dtype=torch.float64)
    optimizer = sl.nn.LazySGD(layer.parameters(), 0.3, momentum, decay, lazy=lazy, rescale=0.5, clip=0.4)
    w, u = layer.weight.numpy(force=True).copy(), np.zeros((8, 2))
    for step in range(6):
        ids, terms = rng.integers(7, size=4), rng.normal(size=(4, 2)) * (step != 3)  # Listed zeros count as listed.
        optimizer.zero_grad()
        layer(torch.tensor(ids)).backward(torch.tensor(terms, device=device))
        optimizer.step()
        for row in set(ids) if lazy else range(8):
            g = np.clip(0.5 * terms[ids == row].sum(axis=0), -0.4, 0.4)
            u[row] = momentum * u[row] - 0.3 * decay * w[row] - 0.3 * g
            w[row] += u[row]
        np.testing.assert_allclose(layer.weight.numpy(force=True), w, atol=1e-12)


def test_not_lazy_it_is_pytorchs_sgd_on_a_whole_model_and_resumes():
    ours = torch.nn.Sequential(sl.nn.SparseEmbedding(6, 3), torch.nn.Linear(3, 1))
    theirs = torch.nn.Sequential(torch.nn.Embedding(6, 3), torch.nn.Linear(3, 1))
    theirs.load_state_dict(ours.state_dict())
    settings = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1}
    lazy, plain = (
        sl.nn.LazySGD(ours.parameters(), **settings, lazy=False),
        torch.optim.SGD(theirs.parameters(), **settings),
    )
    for ids in torch.tensor([[0, 1, 1], [2, 1, 0], [4, 4, 4]]):
        for model, optimizer in ((ours, lazy), (theirs, plain)):
            optimizer.zero_grad()
            model(ids).square().mean().backward()
            optimizer.step()
        saved, lazy = lazy.state_dict(), sl.nn.LazySGD(ours.parameters())
        lazy.load_state_dict(saved)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_gradient_that_is_not_finite_changes_nothing():
    layers = torch.nn.ModuleList([sl.nn.SparseEmbedding(3, 2), sl.nn.SparseEmbedding(3, 2)])
    before = copy.deepcopy(layers.state_dict())
    (layers[0]([1]) + layers[1]([1]) * torch.inf).sum().backward()
    with pytest.raises(sl.NonFiniteError):
        sl.nn.LazySGD(layers.parameters()).step()
    torch.testing.assert_close(layers.state_dict(), before, atol=0, rtol=0)
