"""Compiled kernels on disk: a file for each kernel, signature and processor, named by a digest of all three.

Numba's own cache passes over a folder that it can't write to, so the kernels in an image would be lost on any user but
its builder. It also runs a damaged file, and lets processes that save at once mix their entries up.

The cache only saves time, so nothing that happens to it may end a run or change a result. It extends Numba's private
classes. That is why pyproject.toml gives Numba an upper bound: raise it when tests/kernels passes on the new release.
"""

import functools
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
import xxhash
from llvmlite import binding, ir
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.misc.appdirs import user_cache_dir

from sparseloom import notices
from sparseloom.kernels import compile_events

_LOADS_WITHOUT_COMPILER = [(0, 68)]
"""The releases of Numba that are known to load a cached kernel without setting up the compiler."""
_LOCK_TIMEOUT_SECS = 60  # No kernel takes so long, so whoever has its lock is stopped.
_CHECKSUM_BYTES = 8
_FILE_VERSION = 1


class CachedKernel(CPUDispatcher):  # type: ignore[misc]
    """A kernel that only one of the processes with the same cache compiles. The others wait, and load it."""

    any_found = False
    """Whether this process has found any kernel in the cache."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], compiler: type) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=compiler)
        self._cache = _KernelFiles(function)

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock:
            if self._cache.has(signature):
                CachedKernel.any_found = True
                return super().compile(signature)
            compile_events.announce()
            with self._cache.locked(signature):
                return super().compile(signature)

    def _compilation_chain_init_hook(self) -> None:
        """Don't search every installed package for extensions of Numba, as no kernel needs one."""


class _KernelFiles(NullCache):  # type: ignore[misc]
    """One kernel's files. Each is a checksum, and then the machine code as Numba serialises it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__qualname__.rpartition(".")[2]
        self._origin = (function.__module__, function.__qualname__)  # `jit.kernel` has put its source's digest there.

    def has(self, signature: Any) -> bool:
        file_name = self._file_name(signature)
        return any(os.access(folder / file_name, os.R_OK) for folder in folders())

    @contextmanager
    def locked(self, signature: Any) -> Iterator[None]:
        """Keep other processes from compiling this signature during the block, if a lock is to be had."""
        import filelock

        path = folders()[-1] / f"{self._file_name(signature)}.lock"
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # A timeout, a full disk, or one without locks.
                stack.enter_context(filelock.FileLock(path, timeout=_LOCK_TIMEOUT_SECS))
                stack.callback(_remove, path)  # Whoever still waits for it will find the kernel.
            yield

    def load_overload(self, signature: Any, context: Any) -> Any:
        if numba.version_info.short not in _LOADS_WITHOUT_COMPILER:
            context.refresh()  # This imports all that the compiler needs, SciPy included.
        file_name = self._file_name(signature)
        for folder in folders():
            with suppress(OSError):
                stored = (folder / file_name).read_bytes()
                content = stored[_CHECKSUM_BYTES:]
                if stored[:_CHECKSUM_BYTES] == _checksum(file_name, content):
                    return _deserialize(content, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:
            _note_once(f"The kernel {self._name} holds an address of this process, so it isn't kept.")
            return
        content = _serialize(compiled)
        path = folders()[-1] / self._file_name(signature)
        temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(_checksum(path.name, content) + content)
            temporary.replace(path)
        except OSError as error:
            _remove(temporary)
            _note_once(
                f"Compiled kernels can't be kept in {path.parent} ({error.strerror}), so the next run will "
                "compile them again. NUMBA_CACHE_DIR names another folder."
            )

    def _file_name(self, signature: Any) -> str:
        processor = cpu_target.target_context.codegen().magic_tuple()
        compiler = (sys.implementation.cache_tag, numba.__version__, numba.config.OPT, numba.config.BOUNDSCHECK)
        key = repr((_FILE_VERSION, self._origin, [str(argument) for argument in signature], processor, compiler))
        return f"{self._name}-{xxhash.xxh3_128_hexdigest(key.encode())}.nbc"


def folders() -> list[Path]:
    """Return the folders in which kernels are looked for. New ones go into the last.

    The first is NUMBA_CACHE_DIR, or else the package's own. If that can't be written, the user's cache comes after it.
    """
    return _folders_from(Path(numba.config.CACHE_DIR or Path(__file__).with_name("__pycache__")))


@functools.cache
def _folders_from(first: Path) -> list[Path]:
    with suppress(OSError):
        first.mkdir(parents=True, exist_ok=True)
    if os.access(first, os.W_OK):
        return [first]
    return [first, Path(user_cache_dir("sparseloom", appauthor=False))]


def _serialize(compiled: Any) -> bytes:
    """Return a compiled kernel as Numba would store it, but with an outline in place of its LLVM code.

    Numba parses that code at each load only to list its symbols, which takes longer than all else. The code itself is
    kept beside the outline, for a kernel that calls this one.
    """
    (name, kind, (machine_code, llvm_code)), *rest = compiled._reduce()
    module = binding.parse_bitcode(llvm_code)
    outline = ir.Module()
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.linkage not in (binding.Linkage.internal, binding.Linkage.private):
            ir.GlobalVariable(outline, ir.IntType(8), symbol.name).initializer = ir.IntType(8)(0)
    library = (name, kind, (machine_code, binding.parse_assembly(str(outline)).as_bitcode()))
    return bytes(serialize.dumps((llvm_code, library, *rest)))


def _deserialize(content: bytes, context: Any) -> Any:
    llvm_code, *parts = pickle.loads(content)
    compiled = CompileResult._rebuild(context, *parts)
    compiled.library._get_module_for_linking = functools.cache(lambda: binding.parse_bitcode(llvm_code))
    return compiled


def _checksum(file_name: str, content: bytes) -> bytes:
    """Return the checksum of a file, which also holds it to its name."""
    return xxhash.xxh3_64_digest(file_name.encode() + content)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@functools.cache
def _note_once(text: str) -> None:
    notices.note(text)
