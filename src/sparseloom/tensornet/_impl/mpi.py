"""How the ranks that Open MPI's `mpirun` starts first hear of each other. All else goes over the shards' protocol."""

import ctypes
import ctypes.util
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sparseloom.errors import JobError

_SLOT = 4096


def place() -> tuple[int, int]:
    """This process's rank and the number of ranks, which are 0 and 1 without `mpirun`."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ and int(os.environ.get("PMI_SIZE") or 1) > 1:
        raise JobError(
            "These ranks were started by another MPI. Use Open MPI's mpirun, or join them to running shards."
        )
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", 0)), int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))


@contextmanager
def gathering(ranks: int) -> Iterator[Callable[[Any], list[Any]]]:
    """A function that every rank calls with a value, and that returns them all. A process can have it only once."""
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(ranks):
        os.environ.setdefault("OMPI_MCA_btl", "^tcp")  # Or it would listen on every interface.
    library = _library()
    world, byte = (
        ctypes.byref(ctypes.c_char.in_dll(library, name)) for name in ("ompi_mpi_comm_world", "ompi_mpi_byte")
    )
    started = ctypes.c_int()
    library.MPI_Initialized(ctypes.byref(started))

    def gather(value: Any) -> list[Any]:
        everyones = ctypes.create_string_buffer(_SLOT * ranks)
        # By default MPI ends the job on any error, so there is no result to check.
        library.MPI_Allgather(json.dumps(value).encode().ljust(_SLOT), _SLOT, byte, everyones, _SLOT, byte, world)
        return [json.loads(everyones.raw[rank * _SLOT : (rank + 1) * _SLOT]) for rank in range(ranks)]

    if not started:
        library.MPI_Init(None, None)
    yield gather
    if not started:  # Not after an error, as this waits for ranks that are waiting for this one.
        library.MPI_Finalize()


def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    except OSError:
        if name := ctypes.util.find_library("mpi"):
            return ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    raise JobError("Can't find Open MPI's libmpi. Add its folder to LD_LIBRARY_PATH, with mpirun -x LD_LIBRARY_PATH.")
