"""The cache of compiled kernels: damaged, full, or filled on another processor."""

import json
import os
import resource
import subprocess
import sys

import numba
import numpy as np
import pytest

from sparseloom.kernels import compile_events, jit
from sparseloom.repro import environment


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Each call gives the same kernel as a new process would have it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def make():
        def triple(x):
            return 3 * x

        return jit.kernel(triple)

    return make


def flip_machine_code(content):
    at = content.index(b"\x7fELF") + 64
    return content[:at] + bytes(byte ^ 0xFF for byte in content[at : at + 32]) + content[at + 32 :]


@pytest.mark.parametrize("damage", [lambda content: b"", lambda content: content[:-20], flip_machine_code])
def test_a_damaged_file_is_compiled_again_once(new_kernel, tmp_path, damage):
    new_kernel()(1)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    for misses in (1, 0):
        kernel = new_kernel()
        assert kernel(2) == 6
        assert len(kernel.stats.cache_misses) == misses


def test_a_file_with_another_signatures_code_is_not_run(new_kernel, tmp_path):
    kernel = new_kernel()
    assert kernel(1) == 3
    (for_integers,) = tmp_path.iterdir()
    assert kernel(0.5) == 1.5
    (for_floats,) = set(tmp_path.iterdir()) - {for_integers}
    for_floats.write_bytes(for_integers.read_bytes())
    assert new_kernel()(0.5) == 1.5


def test_a_kernel_runs_though_its_cache_cannot_be_written(new_kernel, caplog):
    kernel = new_kernel()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        result = kernel(2)
    except OSError as error:
        result = error
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert result == 6
    assert "File too large" in caplog.text


def test_sizes_and_the_recorded_environment_follow_numbas_target_and_not_the_machine():
    script = """
import importlib, json
from llvmlite import binding
from sparseloom.kernels.dense import product
from sparseloom.repro import environment
sizes = []
for wide in (True, False):
    binding.get_host_cpu_features = lambda: binding.targets.FeatureMap(avx512f=wide)
    sizes.append(importlib.reload(product)._MAX_DEPTH)
print(json.dumps([sizes, environment.describe()]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "NUMBA_CPU_NAME": "generic"})
    sizes, generic = json.loads(output)
    assert sizes[0] == sizes[1]
    (change,) = environment.changes(generic)
    assert change.startswith("numba target generic is now ")


def test_of_processes_that_need_a_kernel_at_once_only_one_compiles_it(tmp_path):
    script = """
import sys
from sparseloom.kernels import work_queue
print(flush=True)
sys.stdin.readline()
work_queue.serve(work_queue.new_queue(2), 1)
print(len(work_queue.serve.stats.cache_misses))
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment, **options) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert sorted(int(process.communicate()[0]) for process in processes) == [0, 1]


def test_a_read_only_cache_is_read_and_further_kernels_go_to_the_users(new_kernel, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "builder"))
    new_kernel()(1)
    image = (tmp_path / "builder").rename(tmp_path / "image")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(image))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    access = os.access  # Root may write to any folder, so the mode alone wouldn't do.
    monkeypatch.setattr(os, "access", lambda path, mode: access(path, mode) and (path, mode) != (image, os.W_OK))

    for misses in (1, 0):
        kernel = new_kernel()
        assert (kernel(1), kernel(0.5)) == (3, 1.5)
        assert len(kernel.stats.cache_misses) == misses
    assert len(list(image.iterdir())) == len(list((tmp_path / "home/sparseloom").iterdir())) == 1


def test_only_a_kernel_that_is_not_in_the_cache_is_announced(new_kernel):
    heard = []
    with compile_events.listening(lambda: heard.append(True)):
        new_kernel()(1)
        new_kernel()(2)
        assert len(heard) == 1
        new_kernel()(0.5)
    assert len(heard) == 2


def test_an_inlined_function_is_compiled_once_for_all_constants(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert jit.kernel(scale_twice)(1) == 6
    assert len(scale.dispatcher.overloads) == 1


@jit.inline
def scale(x, factor):
    return x * factor


def scale_twice(x):
    return scale(scale(x, 2), 3)


def test_a_kernel_can_call_one_that_was_loaded_from_the_cache(new_kernel, monkeypatch):
    new_kernel()(1)
    loaded = new_kernel()
    loaded(1)
    assert loaded.stats.cache_hits
    monkeypatch.setitem(globals(), "callee", loaded)
    assert jit.kernel(call_twice)(2) == 18


callee = None


def call_twice(x):
    return callee(callee(x))


LARGE = np.arange(1_000_000)  # Numba refers to so large an array by its address.


def read_large(index):
    return LARGE[index]


def test_a_kernel_that_holds_an_address_runs_and_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert jit.kernel(read_large)(7) == 7
    assert not list(tmp_path.iterdir())
