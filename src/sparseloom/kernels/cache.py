"""Numba's cache of machine code on disk, made safe against damaged files and full disks.

The cache only saves time, so nothing that happens to it may end a run or change a result. Numba's public settings only
choose the cache's folder, so this extends its private classes. That is why pyproject.toml gives Numba an upper bound:
raise it when tests/kernels/test_cache.py passes on the new release.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import numba
import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile

from sparseloom import notices

_LOADS_WITHOUT_COMPILER = [(0, 68)]
"""The releases of Numba that are known to load a cached kernel without setting up the compiler."""


class KernelCache(FunctionCache):  # type: ignore[misc]
    """The cache of one kernel. Making it raises RuntimeError if no folder can be written."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _VerifiedFiles(self.cache_path, self._impl.filename_base, source_stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        if numba.version_info.short in _LOADS_WITHOUT_COMPILER:
            # Numba would first import all that its compiler needs, SciPy included.
            return self._load_overload(signature, context)
        return super().load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _note_once(
                f"Compiled kernels can't be kept in {self.cache_path} ({error.strerror}), so the next run will "
                "compile them again. NUMBA_CACHE_DIR names another folder."
            )


class _VerifiedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Numba's files, in which each entry also has its key and a checksum. An entry that fails either is a miss.

    The key is checked because processes that save at once can give one file to two signatures or processors.
    """

    def save(self, key: Any, entry: Any) -> None:
        content = self._dump(entry)
        super().save(key, (key, xxhash.xxh3_64_intdigest(content), content))

    def load(self, key: Any) -> Any:
        try:
            saved_key, checksum, content = super().load(key)
            if saved_key != key or checksum != xxhash.xxh3_64_intdigest(content):
                return None
            return pickle.loads(content)
        except Exception:  # Numba's files are pickles, and a damaged one can raise anything.
            return None

    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except Exception:  # The index is a pickle too.
            return {}


@functools.cache
def _note_once(text: str) -> None:
    notices.note(text)
