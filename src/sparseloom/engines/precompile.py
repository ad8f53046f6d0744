"""Compiling kernels on all cores, by having other processes rehearse a job on generated rows.

Numba compiles one kernel at a time in a process, and only a call shows which types it is needed for. So each further
core gets a process of `cli/rehearsals/`, which takes up another part of the job. All share the kernels' cache.

A process that needs a kernel which another is compiling can only wait, so the parts must be far apart. On two cores:

    the job     reading | planning a step | the model
    its helper  the tables: deduping, pulling, inserting, the optimizers, saving
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from sparseloom.config import two_tower
from sparseloom.config.job import Job
from sparseloom.errors import SparseloomError
from sparseloom.kernels import cache, compile_events, parallel
from sparseloom.models import catalog
from sparseloom.training.callbacks import Callback

KERNEL_SETTINGS = ("model", "dim", "optimizer", "wide_optimizer", "dense_optimizer", "dtype", "l2")
"""The settings of a job that decide which kernels its steps need."""
_FORMATS = ("csv", "tsv", "parquet", "jsonl", "libsvm", "vw")


class Rehearsal(NamedTuple):
    """A part of a job, by its module and function in `cli/rehearsals/`, and its keywords."""

    part: str
    settings: Mapping[str, Any]


def kernel_settings(job: Job) -> dict[str, Any]:
    """Return those of `KERNEL_SETTINGS` that a job was given. A rehearsal never imports a user's own model."""
    settings = job.model_dump(mode="json", include=set(KERNEL_SETTINGS) & job.model_fields_set)
    if job.item is not None:
        settings["model"] = catalog.TWO_TOWER
    elif not catalog.is_built_in(job.model):
        del settings["model"]
    return settings


def variants(model: str, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return `kernel_settings` for a built-in model, with each dim that it may come to have."""
    of_model = {**settings, "model": model}
    if model == catalog.TWO_TOWER:
        dims = [settings["dim"]] if "dim" in settings else [two_tower.DIM, two_tower.DIM_OF_LARGE_CATALOGUES]
        return [of_model | {"dim": dim} for dim in dims]
    only_dim = catalog.BUILT_IN[model].dim
    return [of_model | {"dim": only_dim} if only_dim else of_model]


def can_keep_kernels() -> bool:
    """Return whether new kernels can be written to the cache. If not, other processes would compile in vain."""
    folder = cache.folders()[-1]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@contextmanager
def with_help(job: Job, progress: Callback) -> Iterator[None]:
    """If the block has to compile kernels, show its progress. On a cold cache, other cores compile the steps' kernels.

    Where the reading's kernels are cached, the job itself gets to the steps before any other process could.
    """
    num_kernels = 0
    with ExitStack() as helpers:

        def on_kernel() -> None:
            nonlocal num_kernels
            num_kernels += 1
            progress.on_compiling(num_kernels)
            is_cold = num_kernels == 1 and not cache.CachedKernel.any_found
            if is_cold and num_threads > 1 and can_keep_kernels():
                rehearsals = _parts_of_steps(kernel_settings(job))[: num_threads - 1]  # A later one would be too late.
                with suppress(OSError):  # The job can do without.
                    helpers.enter_context(_rehearsing(rehearsals, len(rehearsals), subprocess.DEVNULL))

        num_threads = job.threads or parallel.count()
        with compile_events.listening(on_kernel):
            yield


def _parts_of_steps(settings: Mapping[str, Any]) -> list[Rehearsal]:
    return [Rehearsal("tables.of_job", settings), Rehearsal("runs.steps", settings)]


def compile_all(models: Sequence[Mapping[str, Any]], on_kernel: Callable[[], None]) -> None:
    """Compile what jobs with these `kernel_settings` need, in one process and on shards, for any data and features."""
    rehearsals = [Rehearsal("tables.of_job", models[0])]
    rehearsals += [Rehearsal("runs.reading", {"format": name}) for name in _FORMATS]
    rehearsals += [Rehearsal("runs.job", settings) for settings in models]
    rehearsals.append(Rehearsal("runs.features", {}))
    rehearsals.append(Rehearsal("runs.cluster", {"models": models}))
    rehearsals += [Rehearsal("tables.of_program", settings) for settings in models]
    rehearsals.append(Rehearsal("tables.over_days", {}))
    rehearse(rehearsals, on_kernel)


def rehearse(rehearsals: Sequence[Rehearsal], on_kernel: Callable[[], None]) -> None:
    """Run some rehearsals in a process for each core, and call `on_kernel` for each kernel that one of them lacks."""

    def watch(process: subprocess.Popen[str]) -> None:
        assert process.stdout is not None
        error_lines = []
        for line in process.stdout:
            if line == "\n":
                on_kernel()
            else:
                error_lines.append(line)
        if process.wait():
            raise SparseloomError("".join(error_lines).strip() or f"A process exited with {process.returncode}.")

    with _rehearsing(rehearsals, parallel.count(), subprocess.PIPE) as processes:
        parallel.parallel_map(watch, processes)


@contextmanager
def _rehearsing(
    rehearsals: Sequence[Rehearsal], max_processes: int, output: int
) -> Iterator[list[subprocess.Popen[str]]]:
    """Run processes for as long as the block lasts, each of which takes the next rehearsal that no other has taken.

    They write an empty line for each kernel, and any error.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
    with ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="sparseloom-rehearsal-")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        command = [sys.executable, "-P", "-m", "sparseloom.cli.rehearsals", folder, json.dumps(rehearsals)]
        processes = []
        for _ in range(min(max_processes, len(rehearsals))):
            process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **streams))
            stack.callback(process.kill)
            processes.append(process)
        yield processes
