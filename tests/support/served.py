"""What the tests of serving share. Servers run on a thread of this process, on loopback."""

import threading
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from sparseloom.remote.address import Address
from sparseloom.runtime.torch_modes import one_torch_thread
from sparseloom.serving.server import Server, Settings

NEVER = 1e6
"""Seconds between polls, for a test that calls `refresh` itself."""


@contextmanager
def serving(run, model_fn=None, **settings):
    """A client, whose `reloader` is the server's."""
    ready = threading.Event()
    with one_torch_thread():
        server = Server(str(run), model_fn, Settings(Address("127.0.0.1", 0), **settings), lambda _: ready.set())
        thread = threading.Thread(target=server.answer)
        thread.start()
        try:
            assert ready.wait(60)
            with client_of(server.address) as client:
                client.reloader = server.reloader
                yield client
        finally:
            server.should_exit = True
            thread.join()


def client_of(address, verify=False):
    return httpx.Client(base_url=f"http{'s' * bool(verify)}://{address}", timeout=60, trust_env=False, verify=verify)


def predict(client, instances, **more):
    response = client.post("/v1/predict", json={"instances": instances, **more})
    assert response.status_code == 200, response.text
    return response.json()


def scrape(client, **options):
    """By each sample's name and the values of its labels."""
    families = text_string_to_metric_families(client.get("/metrics", **options).raise_for_status().text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
