"""The thread pool under quotas, interrupts, forks and many callers."""

import math
import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

from sparseloom.errors import SparseloomError
from sparseloom.kernels import cores, parallel, work_queue

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000\n", "pod/job/cpu.max": "400000 100000\n"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/4f1c", {**V1, "cpu/cpu.cfs_quota_us": "50000\n"}, 0.5),
        ("2:cpu:/", {**V1, "cpu/cpu.cfs_quota_us": "-1\n"}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_of_the_control_groups(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path / "membership", tmp_path) == expected


@pytest.mark.parametrize(("quota", "expected"), [(0.5, 1), (2.5, 3), (math.inf, 64)])
def test_the_number_of_threads_follows_the_quota(monkeypatch, quota, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert parallel.count() == expected


@work_queue.parallel_kernel
def visit(task, thread_id, visits):
    visits[task] += 1


def use_the_pool():
    visits = np.zeros(50, np.int64)
    parallel.parallel_for(visit, 3, len(visits), visits)
    assert (visits == 1).all()
    assert parallel.parallel_map(abs, range(-5, 0)) == [5, 4, 3, 2, 1]
    assert list(parallel.prefetch(range(3), 1)) == [0, 1, 2]


def assert_workers_come():
    together = threading.Barrier(3, timeout=60)
    assert sorted(parallel.parallel_map(lambda _: together.wait(), range(3))) == [0, 1, 2]


def interrupt_at_call(number):
    calls = count()

    def trace(frame, event, argument):
        # Python ignores an error in a weak reference's callback, and pytest reports that.
        if "weakref" not in frame.f_code.co_filename and next(calls) == number:
            raise KeyboardInterrupt

    return trace


def test_an_interrupt_at_any_call_leaves_no_work_running_and_the_pool_whole():
    running = set()

    def work(item):
        running.add(item)
        time.sleep(0.001)
        running.remove(item)

    with parallel.limit(3):
        use_the_pool()
        for number in count():
            sys.settrace(interrupt_at_call(number))
            try:
                parallel.parallel_map(work, range(6))
                use_the_pool()
                break
            except KeyboardInterrupt:
                assert not running
            finally:
                sys.settrace(None)
            assert parallel.count() == 3
            assert_workers_come()
    assert number > 20


def test_an_exit_on_a_worker_is_raised_and_not_taken_for_a_result():
    together = threading.Barrier(2, timeout=60)

    def work(item):
        together.wait()
        if threading.current_thread() is not threading.main_thread():
            raise SystemExit(3)

    with parallel.limit(2), pytest.raises(SystemExit):
        parallel.parallel_map(work, range(2))


def test_many_threads_can_use_the_pool_at_once():
    def use(_):
        with parallel.limit(4):
            use_the_pool()

    with ThreadPoolExecutor(32) as callers:
        list(callers.map(use, range(100)))


def test_the_pool_works_after_the_main_thread_has_ended_and_lets_python_exit():
    script = """
import threading
from sparseloom.kernels import parallel
with parallel.limit(2):
    unfinished = parallel.prefetch(range(9), 1)
    next(unfinished)
def late():
    threading.main_thread().join()
    with parallel.limit(2):
        print(parallel.parallel_map(abs, [-1, -2]))
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "[1, 2]\n"


def test_a_child_that_is_forked_while_other_threads_work_has_a_pool_of_its_own():
    stop = threading.Event()

    def keep_busy():
        with parallel.limit(3):
            while not stop.is_set():
                use_the_pool()
                with global_compiler_lock:  # As while a kernel is compiled or loaded.
                    time.sleep(0.005)

    def in_child():
        with parallel.limit(3), global_compiler_lock:
            use_the_pool()
            assert_workers_come()
        with pytest.raises(SparseloomError, match="forked"):
            list(reader)

    with parallel.limit(3), ThreadPoolExecutor(1) as background:
        use_the_pool()
        reader = parallel.prefetch(range(10), 1)
        next(reader)
        busy = background.submit(keep_busy)
        try:
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            stop.set()
        busy.result()
        assert list(reader) == list(range(1, 10))


def test_a_pace_holds_the_next_item_back_until_it_is_released_or_asked_for():
    made = threading.Semaphore(0)

    def items():
        for item in range(10):
            made.release()
            yield item

    pace = parallel.Pace()
    with parallel.limit(2):
        ahead = parallel.prefetch(items(), 3, pace)
        assert next(ahead) == 0
        pace.release()
        assert all(made.acquire(timeout=60) for _ in range(4))  # So 1 and 2 are ready.

        assert next(ahead) == 1
        assert not made.acquire(timeout=0.1)
        pace.release()
        assert made.acquire(timeout=60)
        pace.release()
        assert not made.acquire(timeout=0.1)
        assert list(ahead) == list(range(2, 10))
