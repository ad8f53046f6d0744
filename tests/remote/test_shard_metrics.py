"""A shard's metrics are served over TLS, to those who have their token."""

import socket
import ssl

import pytest
from support.served import client_of, scrape

import sparseloom as sl
from sparseloom.remote.address import Address
from sparseloom.remote.auth import JobSecret, ServerAccess
from sparseloom.remote.metrics import InstrumentedShard, MetricsServer, new_registry
from sparseloom.remote.shard import Shard


@pytest.fixture
def secret():
    return JobSecret.make(tls=True)


@pytest.fixture
def trusting(secret):
    context = ssl.create_default_context(cadata=secret.certificate)
    context.check_hostname = False  # The certificate is for the job, not for an address.
    return context


@pytest.fixture
def address(secret):
    server = MetricsServer(InstrumentedShard(Shard()).registry, Address("127.0.0.1", 0), secret.server)
    yield server.address
    server.stop()


def test_a_scrape_needs_the_token_and_the_path(address, secret, trusting):
    headers = {"Authorization": f"Bearer {secret.token}"}
    with client_of(address, trusting) as client:
        assert client.get("/metrics").status_code == 401
        assert client.get("/other").status_code == 401
        assert client.get("/other", headers=headers).status_code == 404
        assert scrape(client, headers=headers)["sparseloom_shard_step",] == 0


def test_a_connection_that_never_shakes_hands_holds_up_no_other(address, trusting):
    with socket.create_connection(address), client_of(address, trusting) as client:
        assert client.get("/metrics", timeout=5).status_code == 401


def test_a_port_in_use_is_named(address):
    with pytest.raises(sl.ShardError, match=f"Can't listen on {address}"):
        MetricsServer(new_registry(), address, ServerAccess())
