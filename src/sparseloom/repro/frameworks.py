"""Acting on a large package without importing it: that is slow, and PyTorch and TensorFlow together can crash.

This is not `wrapt`'s post-import hook, which loads asyncio and ssl at every start, and has no place before an import
in which to pause the garbage collector.
"""

import gc
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], object]

_pending: dict[str, dict[str, Action]] = {}
"""The actions that wait for an import, by package and then by purpose."""


def when_loaded(name: str, purpose: str, action: Action) -> None:
    """Call `action` with the package now, or once it is imported. One action waits for each purpose: the last."""
    module = sys.modules.get(name)
    if module is not None:
        action(module)
        return
    _pending.setdefault(name, {})[purpose] = action
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """An import hook that leaves the finding to the hooks after it, and adds the pending actions to the loading."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _pending:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            spec = finder.find_spec(name, path, target)
            if spec is None:
                continue
            loader: Any = spec.loader
            if loader is not None:
                loader.exec_module = partial(_execute_and_act, loader.exec_module)
            return spec
        return None


def _execute_and_act(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    was_collecting = gc.isenabled()
    gc.disable()  # Collections take a sixth of such an import's time, and find next to nothing.
    try:
        execute(module)
        for action in _pending.pop(module.__name__, {}).values():
            action(sys.modules[module.__name__])  # A package may have put another object in its own place.
    finally:
        if was_collecting:
            gc.enable()


_FINDER = _Finder()
