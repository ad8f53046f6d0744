"""GlobalNorm in loops of users' own, against NumPy in float64."""

import copy
import json

import numpy as np
import pytest
import torch

import sparseloom as sl


def batches(count, size=50, mean=(1e6, 3.0), seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(mean, 1, (count, size, len(mean))), dtype=torch.float32)


def normalized(values, seen):
    seen = seen.reshape(-1, seen.shape[-1]).double().numpy()
    return (values.double().numpy() - seen.mean(axis=0)) / np.sqrt(seen.var(axis=0) + 1e-5)


@pytest.fixture(params=[False, True], ids=["alone", "in a store"])
def place(request):
    return {"store": sl.Store(), "name": "norm"} if request.param else {}


@pytest.mark.parametrize("sync_every", [1, 4])
def test_a_mean_of_a_million_with_a_spread_of_one(place, sync_every):
    layer, data = sl.nn.GlobalNorm(2, sync_every=sync_every, **place), batches(30)
    for n, batch in enumerate(data):
        np.testing.assert_allclose(layer(batch).detach(), normalized(batch, data[: n + 1]), atol=1e-6)
    unseen = batches(3, seed=1) + 5
    for _ in range(2):
        np.testing.assert_allclose(layer.eval()(unseen).detach(), normalized(unseen, data), atol=1e-5)
    assert layer.statistics.examples.tolist() == [1500, 1500]


def test_forgetting_follows_a_shift_and_does_not_drift(place):
    layer = sl.nn.GlobalNorm(1, max_count=1000, **place)
    for mean in (3.0, -20.0):
        for batch in batches(400, mean=[mean]):
            layer(batch)
        examples, found, variance = np.ravel(layer.statistics)
        assert (examples, found, variance) == (1000, pytest.approx(mean, abs=0.1), pytest.approx(1, abs=0.1))


def test_gradients_reach_the_inputs_and_weights_but_not_through_the_statistics():
    layer, values = sl.nn.GlobalNorm(2), batches(1)[0].requires_grad_()
    layer(values).sum().backward()
    np.testing.assert_allclose(values.grad, [(values.detach().double().var(0, correction=0) + 1e-5) ** -0.5] * 50, 1e-6)
    assert layer.bias.grad.tolist() == [50, 50]


def test_workers_exchange_through_shards_every_n_batches(shards, tmp_path):
    addresses, data = shards.threads(3), batches(6)
    stores = [shards.enter_context(sl.connect(addresses, seed=0)) for _ in range(2)]
    one, other = (sl.nn.GlobalNorm(2, sync_every=3, store=store, name="norm") for store in stores)
    counts = []
    for batch, layer in zip(data, [one, other] * 3, strict=True):
        layer(batch)
        counts.append(stores[0].statistics("norm").examples[0])
    assert counts == [0, 0, 0, 0, 150, 300]

    stores[0].save(tmp_path)
    restored = sl.Store()
    late = sl.nn.GlobalNorm(2, store=restored, name="norm").eval()
    restored.restore(tmp_path)
    for layer in (one.eval(), other.eval(), late):
        np.testing.assert_allclose(layer(data[0]).detach(), normalized(data[0], data), atol=1e-6)


def test_state_dict_copy_trace_and_export(place, tmp_path):
    layer, data = sl.nn.GlobalNorm(2, sync_every=2, **place), batches(3)
    for batch in data:
        layer(batch)
    torch.save(layer.state_dict(), tmp_path / "norm.pt")
    loaded = sl.nn.GlobalNorm(2)
    loaded.load_state_dict(torch.load(tmp_path / "norm.pt", weights_only=True))
    exported = torch.export.export(loaded.eval(), (data[1],)).module()
    for each in (loaded, copy.deepcopy(layer).eval(), exported):
        assert torch.equal(each(data[0]), layer.eval()(data[0]))

    layer.export(tmp_path / "a b/stats.json")
    saved, values = json.loads((tmp_path / "a b/stats.json").read_text()), data.reshape(-1, 2).double()
    assert saved["count"] == 150
    np.testing.assert_allclose([saved["sum"], saved["sum_of_squares"]], [values.sum(0), values.square().sum(0)], 1e-13)


def test_bad_input_counts_for_nothing(place):
    layer = sl.nn.GlobalNorm(2, **place)
    assert layer.eval()(torch.ones(1, 2)).tolist() == [[1, 1]]
    assert layer.train()(torch.ones(0, 2)).shape == (0, 2)
    with pytest.raises(sl.NonFiniteError, match="Feature 1"):
        layer(torch.tensor([[1, torch.nan]]))
    with pytest.raises(sl.InputError, match=r"\[..., 2\] values, not \[4, 3\]"):
        layer(torch.ones(4, 3))
    assert not layer.statistics.examples.any()


def test_a_store_gives_its_statistics_by_name(tmp_path):
    store = sl.Store()
    sl.nn.GlobalNorm(2, store=store, name="norm")(torch.tensor([[1e30, 1], [3e30, 2]], dtype=torch.float64))
    np.testing.assert_allclose(store.statistics("norm"), [[2, 2], [2e30, 1.5], [1e60, 0.25]])
    with pytest.raises(sl.InputError, match="is a folder"):
        store.statistics("norm").export(tmp_path)
    with pytest.raises(sl.InputError, match='Did you mean "norm"'):
        store.statistics("nrm")


def test_a_save_has_every_batch_and_a_restore_forgets_later_ones(either_store, tmp_path):
    store, data = sl.Store(), batches(6)
    layer = sl.nn.GlobalNorm(2, sync_every=4, store=store, name="norm")
    for batch in data[:3]:
        layer(batch)
    store.save(tmp_path)
    expected = layer(data[3])
    layer(data[4])
    store.restore(tmp_path)
    assert store.statistics("norm").examples.tolist() == [150, 150]
    assert torch.equal(layer(data[3]), expected)


@pytest.mark.parametrize("how", ["state_dict", "deepcopy"])
def test_a_copy_made_between_syncs_goes_on_with_the_same_bits(place, how):
    layer, data = sl.nn.GlobalNorm(2, sync_every=3, max_count=120, **place), batches(9)
    for batch in data[:4]:
        layer(batch)
    if how == "deepcopy":
        twin = copy.deepcopy(layer)
    else:
        twin = sl.nn.GlobalNorm(2, sync_every=3, max_count=120)
        twin.load_state_dict(layer.state_dict())
    for batch in data[4:]:
        assert torch.equal(twin(batch), layer(batch))
    np.testing.assert_array_equal(twin.statistics, layer.statistics)
