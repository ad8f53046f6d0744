import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.services import run_script

import sparseloom as sl
from sparseloom.remote.rpc_client import RpcClient


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 30), torch.nn.Tanh(), torch.nn.Linear(30, 1))


def values(model):
    return [each.tolist() for each in model.parameters()]


@pytest.mark.usefixtures("either_store")
def test_a_loop_trains_as_with_pytorchs_own_optimizer():
    model, batches = network(0), [torch.randn(size, 4) for size in (8, 8, 3)]
    twin, updater = copy.deepcopy(model), sl.nn.RemoteUpdater(model, sl.Store(), sl.optim.Adam(0.01))
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    assert updater.init()
    for _ in range(3):
        updater.start_pass()
        total = 0
        for batch in batches:
            updater.start_batch(len(batch))
            optimizer.zero_grad()
            costs = [(each(batch) - 1).square().mean() for each in (model, twin)]
            sum(costs).backward()
            updater.finish_batch(costs[0])
            optimizer.step()
            total += costs[1].item() * len(batch)
        assert updater.finish_pass() == pytest.approx(total / 19, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_exactly_one_worker_initialises_and_a_late_one_resets_nothing(shards):
    addresses, models, together = shards.threads(3), [network(seed) for seed in range(4)], threading.Barrier(4)
    starts = [values(model) for model in models]
    updaters = [sl.nn.RemoteUpdater(model, sl.connect(addresses)) for model in models]
    with ThreadPoolExecutor(4) as pool:
        chosen = list(pool.map(lambda updater: (together.wait(), updater.init())[1], updaters))
    assert sum(chosen) == 1
    assert [values(model) for model in models] == [starts[chosen.index(True)]] * 4

    updaters[0].start_batch(1)
    (cost := models[0](torch.ones(4)).sum()).backward()
    updaters[0].finish_batch(cost)
    late = network(9)
    assert not sl.nn.RemoteUpdater(late, sl.connect(addresses)).init()
    assert values(late) == values(models[0]) != values(models[1])


def test_a_worker_that_dies_half_way_through_init_still_gives_all_the_values(shards, monkeypatch):
    addresses, first, second, call = shards.threads(3), network(0), network(1), RpcClient.call

    def dying(link, request, seconds):
        if request.header["call"] == "create" and request.header["member"][1] > 0:
            raise SystemExit
        return call(link, request, seconds)

    with monkeypatch.context() as patch:
        patch.setattr(RpcClient, "call", dying)
        with pytest.raises(SystemExit):
            sl.nn.RemoteUpdater(first, sl.connect(addresses)).init()
    assert not sl.nn.RemoteUpdater(second, sl.connect(addresses)).init()
    assert values(second) == values(first)


def test_mistakes():
    store, model = sl.Store(), network(0)
    updater = sl.nn.RemoteUpdater(model, store)
    with pytest.raises(sl.InputError, match="init first"):
        updater.start_pass()
    updater.init()
    before = store.fingerprint()
    with pytest.raises(sl.InputError, match="start_batch before"):
        updater.finish_batch(1.0)
    updater.start_batch(1)
    model(torch.ones(4)).sum().backward()
    with pytest.raises(sl.NonFiniteError, match="cost is nan"):
        updater.finish_batch(float("nan"))
    with pytest.raises(sl.InputError, match=r'"0\.weight" exists with dim 4, not 5'):
        sl.nn.RemoteUpdater(torch.nn.Sequential(torch.nn.Linear(5, 30)), store).init()
    assert store.fingerprint() == before


def test_under_torchrun_beside_ddp(tmp_path):
    assert run_script("torchrun_job.py", tmp_path).stdout.count("rank agrees") == 2
