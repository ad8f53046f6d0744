"""Memory, threads and the cache of compiled kernels."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from sparseloom.kernels import memory, threads


@pytest.mark.parametrize("size", [1, 227, 40_000, 5_000_000, 20_000_000])
def test_arrays_are_aligned(size):
    assert memory.empty((size, 1), np.float32).ctypes.data % 64 == 0


def test_a_buffer_is_reused_only_after_its_last_view_has_gone():
    array = memory.empty((700, 1000), np.float32)
    address, view = array.ctypes.data, array[5:].T
    del array
    other = memory.empty((700, 1000), np.float32)
    assert other.ctypes.data != address
    del view
    assert memory.empty((700, 1000), np.float32).ctypes.data == address


def test_each_uses_every_thread_and_keeps_the_order():
    together = threading.Barrier(3, timeout=60)

    def work(item):
        together.wait()
        return item, threads.count()

    with threads.limit(3):
        assert threads.each(work, range(6)) == [(item, 1) for item in range(6)]


def test_each_raises_the_first_items_error():
    def work(item):
        if item >= 2:
            raise ValueError(f"item {item}")

    with threads.limit(3), pytest.raises(ValueError, match="item 2"):
        threads.each(work, range(9))


def test_the_default_number_of_threads_follows_openmp(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert threads.count() == 7


def test_a_second_process_compiles_nothing_and_the_store_needs_no_framework(tmp_path):
    script = """
import sys
import sparseloom as sl
from sparseloom.kernels import dedupe, rows
store = sl.Store()
store.table("t", 16).pull([1])
assert not {"torch", "tensorflow"} & set(sys.modules)
print(sum(len(kernel.stats.cache_misses) for kernel in (dedupe.dedupe, rows.gather)))
"""
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    misses = [subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in range(2)]
    assert misses == ["2\n", "0\n"]
