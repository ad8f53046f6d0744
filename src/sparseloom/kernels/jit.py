"""How kernels are compiled, and the types that they are written in."""

import hashlib
import re
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Ids: TypeAlias = NDArray[np.uint64]
Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Indices: TypeAlias = NDArray[np.uint32]
Native: TypeAlias = Any
"""A value that exists only in compiled code: a machine word, a pointer, a record or a vector."""

# Numba turns a mix of int64 and uint64 into float64, so kernels cast wherever the two meet.
u64: Native = np.uint64
u32: Native = np.uint32
i64: Native = np.int64
f32: Native = np.float32

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: every float operation is the IEEE one that is written. Kernels never allocate, so they go without
# Numba's runtime, which would count references to arrays inside the loops.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_LOADS_BARE = [(0, 68)]
"""The releases of Numba whose private cache `_load` has been tried with."""
_KERNEL_IMPORT = re.compile(r"^from sparseloom\.kernels(?:\.(\w+) import| import (\([^)]*\)|.*))", re.MULTILINE)


@cache
def _source_digest(path: Path) -> str:
    """Return a digest of a source file and of the modules of this package that it imports, however indirectly."""
    source = path.read_text(encoding="utf-8")
    imported = re.findall(r"\w+", " ".join(chain.from_iterable(_KERNEL_IMPORT.findall(source))))
    digests = "".join(_source_digest(Path(__file__).with_name(f"{module}.py")) for module in imported)
    return hashlib.sha256((source + digests).encode()).hexdigest()[:8]


def kernel(function: Function, source: str | None = None) -> Function:
    """Compile a function that Python calls, and cache the machine code on disk until its `source` file changes."""
    # Numba's cache misses an edit to a callee in another file, but it does go by the function's name.
    function.__qualname__ += f"_{_source_digest(Path(source or function.__code__.co_filename))}"
    try:
        compiled = numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return cast(Function, numba.njit(function, **_OPTIONS))
    if numba.version_info.short in _LOADS_BARE:
        compiled._cache.load_overload = partial(_load, compiled._cache)
    return cast(Function, compiled)


def _load(cache: Any, signature: Any, context: Any) -> Any:
    """Numba would first import all that its compiler needs, SciPy included, which cached kernels don't."""
    with cache._guard_against_spurious_io_errors():
        return cache._load_overload(signature, context)


def inline(function: Function) -> Function:
    """Compile a function into each kernel that calls it."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, forceinline=True, **wrappers, **_OPTIONS))
