"""Only silence times out, a cut link loses nothing, and many tables cost no more than their number."""

from functools import partial

import numpy as np
import pytest
from support.links import Link

import sparseloom as sl
from sparseloom.remote.address import Address
from sparseloom.remote.auth import JobSecret
from sparseloom.remote.connection import encode
from sparseloom.remote.rpc_client import RetryableError, RpcClient
from sparseloom.remote.shard import Shard
from sparseloom.remote.wire import Message


@pytest.mark.parametrize("tls", [False, True])
def test_a_call_may_take_longer_than_its_timeout_while_bytes_flow(tls, shards):
    secret = JobSecret.make(tls)
    arrays = [np.arange(1_000_000), np.float16([[1, 2, 3]]), np.zeros(0, np.uint8), np.arange(9.0)[::2]]
    with Link(shards.thread(lambda request: request, secret.server), bytes_per_second=4e6) as link:
        client = RpcClient(Address.parse(link.address), secret.client)
        echo = client.call(Message({"text": "é"}, arrays), timeout_secs=1)  # Two seconds each way.
        assert echo.header["text"] == "é"
        for sent, received in zip(arrays, echo.arrays, strict=True):
            np.testing.assert_array_equal(received, sent.reshape(-1), strict=True)

        link.flowing.clear()
        for request in (Message({}, arrays * 4), Message({})):
            with pytest.raises(RetryableError, match="doesn't answer"):
                client.call(request, timeout_secs=0.2)


def test_a_push_whose_reply_is_cut_off_is_applied_once(shards):
    shard, pushes = Shard(), []

    def answer(request):
        reply = shard.answer(request)
        if request.header["call"] == "push":
            pushes.append(request)
            if len(pushes) < 3:
                link.cut()
        return reply

    with Link(shards.thread(answer)) as link:
        table = sl.connect(link.address).table("t", 1, sl.optim.SGD(lr=1), sl.init.Constant(0))
        table.push([7], [[1]])
        assert (len(pushes), table.pull([7]).tolist()) == (3, [[-1]])


def test_the_traffic_for_many_tables_grows_as_their_number(shards):
    def traffic(num_tables):
        sizes = []

        def answer(shard, request):
            reply = shard.answer(request)
            if not reply.is_pending:
                sizes.extend(encode(message).size for message in (request, reply))
            return reply

        # Both are counted, since they get different calls, and either may become shard 0.
        store = sl.connect([shards.thread(partial(answer, Shard())) for _ in range(2)], timeout=600)
        for number in range(num_tables):
            store.table(f"t{number:03}", 1, max_rows=10)
        for name in store:
            assert name in store
            store[name].push([1], [[1]])
            store[name].age()
            store[name].frozen = True
            assert (len(store[name]), store[name].frozen, store.seed) == (1, True, 0)
        return sum(sizes)

    assert traffic(40) < 4.2 * traffic(10)


def test_a_client_sees_what_another_does_to_the_tables(shards, tmp_path):
    addresses = shards.threads(2)
    store, other = sl.connect(addresses), sl.connect(addresses)
    store.table("kept", 1)
    store.save(tmp_path)
    assert list(other) == ["kept"]
    store.table("dropped", 2).frozen = True
    assert (list(other), other["dropped"].frozen) == (["kept", "dropped"], True)
    store.restore(tmp_path)
    assert list(other) == ["kept"]
