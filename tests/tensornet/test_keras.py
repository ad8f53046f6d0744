"""Everything that imports TensorFlow, in other processes than this one, which has PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

from support.services import need

HERE = Path(__file__).parent / "on_keras"


def run(command):
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2"}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]
    return result.stdout


def test_in_one_process():
    """Without SPARSELOOM_DATA, those that need it skip."""
    run([sys.executable, "-m", "pytest", HERE, f"--confcutdir={HERE}", "-q", "-p", "no:cacheprovider"])


def test_two_ranks_under_mpirun(tmp_path):
    need("mpirun")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    loopback = ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self,vader"]
    assert run([*mpirun, *loopback, sys.executable, HERE / "two_ranks.py", tmp_path]).count("all is well") == 2
