"""Acting on a large package without importing it: that is slow, and PyTorch and TensorFlow together can crash."""

import gc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], object]

_waiting: dict[str, dict[str, Action]] = {}


def when_loaded(name: str, purpose: str, action: Action) -> None:
    """Call `action` with the package now, or once it is imported. One action waits for each purpose: the last."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
        return
    _waiting.setdefault(name, {})[purpose] = action
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            collecting = gc.isenabled()
            gc.disable()  # Collections take a sixth of such an import's time, and find next to nothing.
            try:
                execute(module)
                for action in _waiting.pop(module.__name__, {}).values():
                    action(sys.modules[module.__name__])
            finally:
                if collecting:
                    gc.enable()

        loader.exec_module = execute_and_act
        return spec


_FINDER = _Finder()
