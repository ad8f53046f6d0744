"""Several ranks under Open MPI's `mpirun`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.services import need

import sparseloom as sl
from sparseloom.tensornet._impl import mpi


def test_two_ranks_train_save_and_fail_together(tmp_path):
    need("mpirun")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    loopback = ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self,vader"]
    program = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path]
    result = subprocess.run([*mpirun, *loopback, *program], capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-5000:]
    assert result.stdout.count("all is well") == 2


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [("mpi4py", sl.InputError, r"sparseloom\[tensornet\]"), ("mpi4py.MPI", sl.JobError, "Open MPI's libmpi")],
)
def test_what_is_missing_for_mpi_is_named(module, error, message, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(error, match=message), mpi.session(2):
        pass
