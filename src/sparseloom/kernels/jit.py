"""How kernels are compiled, and the types that they are written in.

`@kernel` marks a function that Python calls, and `@inline` one that only other compiled functions call. For a kernel
that several threads share, see `work_queue.parallel_kernel`.
"""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sparseloom.kernels.cache import CachedKernel
from sparseloom.kernels.compiler import InlineFunction, KernelCompiler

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
_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

_KERNELS_FOLDER = Path(__file__).parent
_KERNEL_IMPORT = re.compile(r"^from sparseloom\.kernels([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_IMPORTED_NAME = re.compile(r"(\w+)(?: as \w+)?")

if hasattr(os, "register_at_fork"):
    # A child that was forked while another thread compiled or loaded a kernel would wait for that thread for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def kernel(function: Function, sources: Sequence[str] = ()) -> Function:
    """Compile a function that Python calls, and cache its machine code on disk until its source changes.

    Args:
        function: Python that Numba can compile, and that allocates nothing.
        sources: The files whose code is compiled into it, if not just its own. What a file imports from
            `sparseloom.kernels` is followed, and needn't be listed.
    """
    # The cache goes by the function's name.
    digests = "".join(source_digest(Path(source)) for source in sources or [function.__code__.co_filename])
    function.__qualname__ += f"_{hashlib.sha256(digests.encode()).hexdigest()[:8]}"
    return cast(Function, CachedKernel(function, _OPTIONS, KernelCompiler))


def inline(function: Function) -> Function:
    """Compile a function into each kernel that calls it. Python can't call the result."""
    options = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, InlineFunction(function, options))


@cache
def source_digest(path: Path) -> str:
    """Return a digest of a source file and of the modules of this package that it imports, however indirectly."""
    source = path.read_text(encoding="utf-8")
    imported_digests = "".join(source_digest(imported) for imported in _imported_kernel_files(source))
    return hashlib.sha256((source + imported_digests).encode()).hexdigest()[:8]


def _imported_kernel_files(source: str) -> list[Path]:
    """Return the files of this package that a source imports. Parsing it with `ast` would slow every start."""
    files = []
    for module, names in _KERNEL_IMPORT.findall(source):
        path = _KERNELS_FOLDER.joinpath(*module.split("."))
        if path.with_suffix(".py").is_file():
            files.append(path.with_suffix(".py"))
        else:  # A package, whose modules are the names.
            files += [path / f"{name}.py" for name in _IMPORTED_NAME.findall(names)]
    return [file for file in files if file.name != "cache.py"]  # It can't change any machine code.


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
    """Return the processor that this process's kernels are compiled for."""
    _, name, features = cpu_target.target_context.codegen().magic_tuple()
    return Target(name, features)
