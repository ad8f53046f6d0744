"""A KeyboardInterrupt at every call and return of a change leaves it whole or absent."""

import copy
import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest

import sparseloom as sl
from sparseloom.store import row_io
from sparseloom.store.store import backend_of

OLD, NEW = np.arange(40), np.arange(20, 800)


def interrupt(change, at):
    """Raise KeyboardInterrupt at our code's call or return number `at`. Returns whether there was one."""
    events = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("sparseloom"):
            return None
        if event in ("call", "return") and next(events) == at:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    try:
        sys.settrace(trace)
        change()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(earlier)
    return next(events) > at


def trained(**settings):
    table = sl.Store().table("t", 2, dtype="float16", **settings)
    table.push(OLD.repeat(2)[5:], np.ones((75, 2)))
    return table.store


def push_new_ids(store, folder):
    store["t"].push(NEW.repeat(2)[5:], np.ones((2 * len(NEW) - 5, 2)))


CHANGES = {
    "push and growth": ({}, push_new_ids),
    "push, admission and cutting back": ({"admit_after": 2, "max_rows": 50}, push_new_ids),
    "import": ({"max_rows": 50}, lambda store, _: store["t"].assign(NEW, np.ones((len(NEW), 2)))),
    "eviction": ({"admit_after": 2}, lambda store, _: store["t"].evict(min_show=3)),
    "ageing": ({"admit_after": 2}, lambda store, _: store["t"].age(1, 0.5)),
    "declaration": ({}, lambda store, _: store.dense("bias", np.ones(3))),
    "restore": ({}, lambda store, folder: store.restore(folder.parent / "other")),
    "save": ({}, lambda store, folder: store.save(folder, incremental=True)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_interrupted_change_is_whole_or_absent(name, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    settings, change = CHANGES[name]
    other = trained(**settings)
    other["t"].push([1], [[1, 1]])
    other.save(tmp_path / "other")

    def outcome(store):
        """The rows, and what a further step makes of them, which shows the step and the index."""
        twin = copy.deepcopy(store)
        twin["t"].push(OLD, np.full((40, 2), 0.3))
        return store.fingerprint(), twin.fingerprint()

    whole = trained(**settings)
    absent = outcome(whole)
    change(whole, tmp_path / "whole")
    allowed = {absent, outcome(whole)}

    store = None
    for at in itertools.count():
        if store is None:
            store, folder = trained(**settings), tmp_path / str(at)
            store.save(folder)
        interrupted = interrupt(lambda store=store, folder=folder: change(store, folder), at)
        actual = outcome(store)
        assert actual in allowed, at
        if not interrupted or actual != absent or name == "save":
            store.save(folder, incremental=True)
            again = sl.Store()
            again.restore(folder)
            assert again.fingerprint() == actual[0], at
            store = None
        if not interrupted:
            break
    assert at > 5


def test_ctrl_c_in_a_save_waits_for_it(tmp_path, monkeypatch):
    store, write = trained(), row_io.write

    def write_after_ctrl_c(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return write(*arguments)

    monkeypatch.setattr(row_io, "write", write_after_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        store.save(tmp_path)
    again = sl.Store()
    again.restore(tmp_path)
    assert again.fingerprint() == store.fingerprint()


def test_a_signal_handler_may_save_while_its_thread_is_in_the_store(tmp_path):
    store = trained()
    with backend_of(store).lock:
        store.save(tmp_path)
    again = sl.Store()
    again.restore(tmp_path)
    assert again.fingerprint() == store.fingerprint()
