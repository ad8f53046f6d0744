"""The programs in examples/, run as their first lines say."""

import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import train
from support.file_servers import Hdfs
from support.services import free_port, ray_environment, run_script, spark_environment

import sparseloom as sl

EXAMPLES = Path(__file__).parent.parent / "examples"
REPORT = r"logloss (\S+)  rows 60  fingerprint \w{32}"
LEARNT = 0.5
"""A log loss. The price alone can reach about 0.63."""


def test_own_loop_learns_and_repeats():
    first, second = (run_script(EXAMPLES / "own_loop.py", PYTHONHASHSEED=n).stdout for n in (1, 2))
    assert first == second
    assert float(re.match(REPORT, first)[1]) < LEARNT


def test_own_loop_under_torchrun():
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = Path(sys.executable).with_name("torchrun")
    output = run_script(torchrun, *place, EXAMPLES / "own_loop_torchrun.py", GLOO_SOCKET_IFNAME="lo").stdout
    one, other = re.finditer(REPORT, output)
    assert one[0] == other[0]
    assert float(one[1]) < LEARNT


def test_own_model_on_ray(clicks_csv, tmp_path):
    private = {**ray_environment(tmp_path), "RAY_ADDRESS": "local"}
    output = run_script(EXAMPLES / "ray_model.py", clicks_csv, tmp_path / "run", **private).stdout
    example = runpy.run_path(str(EXAMPLES / "ray_model.py"))
    here = train(clicks_csv, model=example["Ranker"], **example["SETTINGS"])
    assert f"fingerprint {here.fingerprint}" in output
    assert here.evaluate(clicks_csv)["auc"] > 0.75


@pytest.fixture
def spark_out(tmp_path):
    server = Hdfs(tmp_path, None)
    try:
        server.start()
        yield f"{server.root}/models/fm"
    finally:
        server.kill()


def test_movielens_on_spark_and_hdfs_stops_and_resumes(real_data, spark_out):
    folder, environment = real_data / "movielens", {"isolated": False, **spark_environment()}
    command = [EXAMPLES / "spark_movielens.py", folder / "ratings-train.csv", folder / "movies.csv", "--out", spark_out]
    assert "Resuming from step 30." in run_script("spark_example.py", *command, STOPS="30 150", **environment).stderr

    movies = pd.read_csv(folder / "movies.csv")
    test = pd.read_csv(folder / "ratings-test.csv").merge(movies.assign(genres=movies.genres.str.split("|")))
    assert sl.load(spark_out).evaluate(test)["rmse"] < 0.92  # After two epochs. The mean rating gives 1.04.
