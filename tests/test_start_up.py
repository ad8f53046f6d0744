"""The command leaves out what it may never need."""

import subprocess
import sys

import pytest

WITH_PANDAS = {
    "imported": "import pandas",
    "through Arrow": "pa.table({'a': [1]}).to_pandas(); pandas = sys.modules['pandas']",
}


@pytest.mark.parametrize("later", WITH_PANDAS)
def test_arrow_loads_no_pandas_until_someone_asks_for_it(later):
    script = f"""
import gc, sys
from sparseloom.engines import startup
startup.speed_up_imports()
import pyarrow as pa
assert pa.array([1, 2]).filter([True, False]).to_numpy() == [1] and "pandas" not in sys.modules
{WITH_PANDAS[later]}
assert pa.array(pandas.Series([1.0, float("nan")])).null_count == 1 and gc.isenabled()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_package_and_its_readers_load_no_optional_library():
    script = """
import sys
import sparseloom as sl
assert not {"numpy", "pyarrow"} & set(sys.modules)
from sparseloom import Callback, batches, ids, train
assert len(list(batches({"user": [7]}, framework="numpy"))) == 1 and "Classifier" in dir(sl)
assert not {"IPython", "polars", "sklearn", "tensorflow", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


OF_OTHER_JOBS = (
    "sparseloom.kernels.cross_gains",
    "sparseloom.kernels.dense.field_aware",
    "sparseloom.kernels.dense.top_items",
    "sparseloom.kernels.dense.two_tower",
    "sparseloom.kernels.event_files",
    "sparseloom.kernels.features",
    "sparseloom.remote",
    "sparseloom.serving",
    "sparseloom.tuning",
)


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sparseloom", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.split()[-1] for line in log.splitlines() if line.startswith("import time:")}


def test_a_plain_run_and_its_predictions_load_nothing_for_what_they_do_not_use(clicks_csv, tmp_path):
    for_training = imported_by("train", clicks_csv, "--model=lr", "--max-steps=2", "--no-report", "--out", tmp_path)
    for_scoring = imported_by("predict", tmp_path, clicks_csv)
    for imported in (for_training, for_scoring):
        packages = {"pyarrow", "pandas.core", "rich", "jinja2", "pygal", "cryptography", "optuna", "torch"}
        assert imported & packages == {"pyarrow"}
        assert [name for name in imported if name.startswith(OF_OTHER_JOBS)] == []
    assert for_training - for_scoring >= {"sparseloom.training.trainer", "sparseloom.data.loader"}
