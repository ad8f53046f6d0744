import os
from pathlib import Path

import pytest
from support import click_table, write_csv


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
