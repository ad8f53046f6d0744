import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from support import click_table, write_csv
from support.services import Shards

import sparseloom as sl


def pytest_configure():
    # A shell ignores Ctrl-C for what it starts in the background, and the tests of interrupts need it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection spends half a second on what the tests have imported.


@pytest.fixture(autouse=True)
def seeded_torch():
    """PyTorch's own generator starts alike in every test, whichever have run before it."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which aren't part of the project."""
    folder = os.environ.get("SPARSELOOM_DATA")
    if not folder:
        pytest.skip("SPARSELOOM_DATA doesn't name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def clicks():
    return click_table(6000)


@pytest.fixture(scope="session")
def clicks_csv(clicks, tmp_path_factory):
    return write_csv(clicks, tmp_path_factory.mktemp("data") / "clicks.csv")


@pytest.fixture
def shards(tmp_path):
    with Shards(tmp_path) as started:
        yield started


@pytest.fixture(params=["in process", "3 shards"])
def either_store(request, shards, monkeypatch):
    """Runs a test twice: as it is, and with every `sl.Store()` on shards of its own. One contract holds for both."""
    if request.param == "3 shards":
        monkeypatch.setattr(sl, "Store", lambda seed=0: shards.enter_context(sl.connect(shards.threads(3), seed=seed)))
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("SPARSELOOM_NO_SKIPS") and "GPU" not in report.longrepr[-1]:
        report.outcome, report.longrepr = "failed", f"No test may skip here. {report.longrepr[-1]}"
    return report
