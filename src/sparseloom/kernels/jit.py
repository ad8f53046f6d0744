"""How kernels are compiled, and the types that they are written in."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sparseloom.kernels.cache import KernelCache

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
_KERNEL_IMPORT = re.compile(r"^from sparseloom\.kernels([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

if hasattr(os, "register_at_fork"):
    # A child that was forked while another thread compiled or loaded a kernel would wait for that thread for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class Target(NamedTuple):
    """The processor that Numba compiles for: this one, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES names another.

    Cached code is shared by all machines with one target. So a size that is compiled into a kernel may depend on the
    target, and never on the machine.
    """

    name: str
    features: str
    """LLVM's list, such as "+avx2,-avx512f,+fma"."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def target() -> Target:
    _, name, features = cpu_target.target_context.codegen().magic_tuple()
    return Target(name, features)


def _imported_kernel_files(source: str) -> list[Path]:
    files = []
    for module, names in _KERNEL_IMPORT.findall(source):
        path = Path(__file__).parent.joinpath(*module.split("."))
        if path.with_suffix(".py").is_file():
            files.append(path.with_suffix(".py"))
        else:  # A package, whose modules are the names.
            files += [path / f"{name}.py" for name in re.findall(r"(\w+)(?: as \w+)?", names)]
    return files


@cache
def _source_digest(path: Path) -> str:
    """Return a digest of a source file and of the modules of this package that it imports, however indirectly."""
    source = path.read_text(encoding="utf-8")
    digests = "".join(map(_source_digest, _imported_kernel_files(source)))
    return hashlib.sha256((source + digests).encode()).hexdigest()[:8]


def kernel(function: Function, source: str | None = None) -> Function:
    """Compile a function that Python calls, and cache the machine code on disk until its `source` file changes."""
    # Numba's cache misses an edit to a callee in another file, but it does go by the function's name.
    function.__qualname__ += f"_{_source_digest(Path(source or function.__code__.co_filename))}"
    compiled = numba.njit(function, **_OPTIONS)
    with suppress(RuntimeError):  # Neither the package's folder nor the user's cache folder can be written.
        compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """Compile a function into each kernel that calls it."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, forceinline=True, **wrappers, **_OPTIONS))
