"""What a forked child may do with shards. gRPC's threads don't survive a fork, and its sockets are the parent's."""

import ctypes
import os
import weakref

from sparseloom.errors import ShardError

_grpc_users = weakref.WeakSet[object]()
_grpc_has_started = False
_forked_after_start = False


def register(grpc_user: object) -> None:
    """Note an object that is about to open a Flight client or server."""
    global _grpc_has_started
    check()
    _grpc_has_started = True
    _grpc_users.add(grpc_user)


def check() -> None:
    """Refuse to go on in a child that has inherited gRPC's state. Call this before taking any lock."""
    if _forked_after_start:
        raise ShardError(
            "This process was forked from one that had connected to shards, so it can't reach any. Start it with "
            'spawn, as in multiprocessing.get_context("spawn") or DataLoader(multiprocessing_context="spawn"), and '
            "connect there."
        )


def _after_fork_in_child() -> None:
    global _forked_after_start
    _forked_after_start = _grpc_has_started
    for grpc_user in _grpc_users:
        # Never freed, even at exit: its destructor would shut the parent's sockets and wait for threads that are gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(grpc_user))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
