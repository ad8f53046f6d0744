"""Compiling ahead and on other cores. scripts/check_wheel.py tries it on an empty cache."""

import json
import subprocess
import sys

import psutil
import pytest
from support import command

from sparseloom.config.job import Job
from sparseloom.engines import precompile
from sparseloom.errors import SparseloomError
from sparseloom.kernels import cache, compile_events
from sparseloom.report.progress import Progress


def rehearsals():
    return [child for child in psutil.Process().children() if "sparseloom.cli.rehearsals" in child.cmdline()]


@pytest.mark.parametrize(("threads", "is_cold"), [(1, True), (2, True), (2, False)])
def test_a_job_that_compiles_says_so_and_is_helped_only_while_it_runs(threads, is_cold, tmp_path, monkeypatch, capsys):
    is_helped = is_cold and threads > 1
    monkeypatch.setattr(cache.CachedKernel, "any_found", not is_cold)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with precompile.with_help(Job.of({"threads": threads}), Progress(quiet=False)):
        assert not rehearsals()
        for _ in range(3):
            compile_events.announce()
        assert bool(list(tmp_path.iterdir())) == is_helped
    assert not rehearsals()
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr().err.startswith("compiling")


def test_a_rehearsal_gets_the_settings_of_the_kernels_and_never_a_users_model():
    job = Job.of({"model": "mine:model", "dim": 8, "optimizer": "adam", "epochs": 3})
    settings = precompile.kernel_settings(job)
    assert set(settings) == {"dim", "optimizer"}
    assert Job.of(settings).optimizer == job.optimizer


def test_an_unknown_model_is_refused():
    assert '"deepfm"' in command("compile", "--model", "depfm", code=2)


LISTING_KERNELS = """
import json, sys
from pathlib import Path
from sparseloom.cli.rehearsals import runs, tables
from sparseloom.kernels.cache import CachedKernel

used = set()
compile = CachedKernel.compile

def listing(kernel, signature):
    used.add(f"{kernel.__qualname__}{signature}")
    return compile(kernel, signature)

CachedKernel.compile = listing
{"tables": tables.of_job, "steps": runs.steps}[sys.argv[1]](Path(sys.argv[2]), model=sys.argv[3])
print(json.dumps(sorted(used)))
"""


@pytest.mark.parametrize("model", ["deepfm", "lr"])
def test_the_first_helper_compiles_the_very_kernels_of_a_jobs_tables(model, tmp_path):
    used = {}
    for part in ("tables", "steps"):
        arguments = [sys.executable, "-c", LISTING_KERNELS, part, tmp_path / part, model]
        used[part] = set(json.loads(subprocess.check_output(arguments)))

    dearest = ("optimizer_step", "gather_update", "dedupe_columns")
    of_helper, of_job = ({kernel for kernel in kernels if kernel.startswith(dearest)} for kernels in used.values())
    assert of_helper == of_job
    assert all(any(kernel.startswith(name) for kernel in of_job) for name in dearest)


def test_a_job_with_an_item_column_is_rehearsed_as_two_towers_at_the_dims_that_it_may_have():
    settings = precompile.kernel_settings(Job.of({"user": "u", "item": "i"}))
    assert settings == {"model": "two-tower"}
    assert [variant["dim"] for variant in precompile.variants("two-tower", settings)] == [128, 64]
    assert precompile.variants("two-tower", {"dim": 8}) == [{"model": "two-tower", "dim": 8}]


def test_a_rehearsal_that_fails_gives_its_cause_whichever_process_takes_it():
    rehearsals = [precompile.Rehearsal("tables.of_job", {"model": "lr"})] * 2 + [
        precompile.Rehearsal("tables.of_job", {"dim": 0})
    ]
    with pytest.raises(SparseloomError, match="dim"):
        precompile.rehearse(rehearsals, on_kernel=lambda: None)
