"""`enable_determinism`."""

import os
import re
import sys
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Any

from sparseloom.errors import InputError, SparseloomError
from sparseloom.repro import frameworks, switches

COVERED = {"tensorflow": ((2, 8), (3, 0)), "torch": ((2, 6), (3, 0))}
"""From the first version up to, and not including, the second. scripts/determinism_commits.py helps to move them."""

_DISTRIBUTIONS = {"tensorflow": ("tensorflow", "tensorflow-cpu", "tf-nightly"), "torch": ("torch",)}


class DeterminismError(SparseloomError, RuntimeError):
    """A framework's version isn't covered, or it has already started up in a way that can't be changed."""


def enable_determinism(*, threads: int | None = 1) -> dict[str, Any]:
    """Make PyTorch and TensorFlow give the same bits for the same inputs. It sets no seeds: see `Seeder`.

    A framework that hasn't been imported is set up when it is. Sums on a CPU depend on the number of threads, so
    each framework gets `threads` of them; None leaves them alone. Returns what was set, under "environment" and under
    each imported framework's name beside its "version". "on_import" has the versions of the others that are installed.
    """
    if threads is not None and (type(threads) is not int or not 1 <= threads < 2**31):
        raise InputError(f"threads must be a whole number of at least 1, or None, not {threads!r}.")
    loaded = {name: module for name in COVERED if (module := sys.modules.get(name)) is not None}
    for name, module in loaded.items():
        _check_version(name, module)
    workspace = os.environ.get(switches.CUBLAS)
    if workspace not in switches.CUBLAS_CHOICES:
        if "torch" in loaded and loaded["torch"].cuda.is_initialized():
            raise _too_late("PyTorch has already started CUDA", f"set {switches.CUBLAS}={switches.CUBLAS_CHOICES[0]}")
        workspace = switches.CUBLAS_CHOICES[0]

    report: dict[str, Any] = {name: _set_up(name, threads, module) for name, module in loaded.items()}
    os.environ[switches.CUBLAS] = workspace
    later = {}
    for name in (name for name in COVERED if name not in loaded):
        frameworks.when_loaded(name, "determinism", partial(_set_up, name, threads))
        for distribution in _DISTRIBUTIONS[name]:
            with suppress(metadata.PackageNotFoundError):
                later[name] = metadata.version(distribution)
    return {**report, "environment": {switches.CUBLAS: workspace}, "on_import": later}


def _check_version(name: str, module: Any) -> None:
    version, (first, beyond) = str(getattr(module, "__version__", "of unknown version")), COVERED[name]
    if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) < beyond:
        raise DeterminismError(
            f"enable_determinism() doesn't know the switches of {name} {version}. Install a version from "
            f"{first[0]}.{first[1]} up to, and not including, {beyond[0]}.{beyond[1]}."
        )


def _set_up(name: str, threads: int | None, module: Any) -> dict[str, Any]:
    _check_version(name, module)
    return {"version": str(module.__version__), **(_torch if name == "torch" else _tensorflow)(module, threads)}


def _torch(torch: Any, threads: int | None) -> dict[str, Any]:
    found = switches.of_torch(torch)
    if threads:
        found["num_threads"] = switches.Switch(threads, torch.get_num_threads, torch.set_num_threads)
    for switch in found.values():
        switch.set(switch.wanted)
    return {name: switch.get() for name, switch in found.items()}


def _tensorflow(tensorflow: Any, threads: int | None) -> dict[str, Any]:
    pools = {"intra_op_parallelism_threads": threads, "inter_op_parallelism_threads": 1} if threads else {}
    try:
        for pool, size in pools.items():
            getattr(tensorflow.config.threading, f"set_{pool}")(size)
    except RuntimeError:
        raise _too_late("TensorFlow has already made its thread pools", "pass threads=None") from None
    tensorflow.config.experimental.enable_op_determinism()
    return {"op_determinism": True, **pools}


def _too_late(what: str, otherwise: str) -> DeterminismError:
    return DeterminismError(
        f"enable_determinism() came too late: {what}. Call it at the start of the program, or {otherwise}."
    )
