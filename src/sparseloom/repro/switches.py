"""PyTorch's determinism switches, to set for good or for a while. It is passed in, and never imported here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

CUBLAS, CUBLAS_CHOICES = "CUBLAS_WORKSPACE_CONFIG", (":4096:8", ":16:8")


class Switch(NamedTuple):
    wanted: Any
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def of_torch(torch: Any) -> dict[str, Switch]:
    def attribute(path: str, wanted: Any) -> Switch:
        owner, _, name = path.rpartition(".")
        return Switch(wanted, partial(attrgetter(path), torch), partial(setattr, attrgetter(owner)(torch), name))

    def algorithms() -> bool | str:
        on = torch.are_deterministic_algorithms_enabled()
        return "warn" if on and torch.is_deterministic_algorithms_warn_only_enabled() else bool(on)

    def use_algorithms(value: bool | str) -> None:
        torch.use_deterministic_algorithms(bool(value), warn_only=value == "warn")

    attributes = {
        "backends.cudnn.deterministic": True,
        "backends.cudnn.benchmark": False,
        "backends.mkldnn.deterministic": True,
        "utils.deterministic.fill_uninitialized_memory": True,
    }
    return {
        "use_deterministic_algorithms": Switch(True, algorithms, use_algorithms),
        **{path: attribute(path, wanted) for path, wanted in attributes.items()},
    }


@contextmanager
def applied(switches: Mapping[str, Switch]) -> Iterator[None]:
    """Only for the block."""
    changed = [(switch, before) for switch in switches.values() if (before := switch.get()) != switch.wanted]
    try:
        for switch, _ in changed:
            switch.set(switch.wanted)
        yield
    finally:
        for switch, before in changed:
            switch.set(before)
