"""What optimizers and initializers share: checked numbers, and a plain form for JSON and TOML."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar, cast

from sparseloom.errors import InputError, choices

LARGEST = 1e30
MOST_SHARDS = 4096


def check_float(what: str, value: Any, least: float = 0.0, below: float = LARGEST) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) < below:
        bounds = [f"at least {least:g}"] * (least > -LARGEST) + [f"below {below:g}"] * (below < LARGEST)
        raise InputError(f"{what} must be a finite number{', ' * bool(bounds)}{' and '.join(bounds)}, not {value!r}.")
    return float(value)


def check_int(what: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{what} must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return int(value)


def checked_seed(seed: Any) -> int:
    return check_int("seed", seed, -(2**63), 2**64 - 1)


@dataclasses.dataclass(frozen=True)
class Setting:
    """One of a family of frozen dataclasses, known in files by its class's name in lower case."""

    _UNLISTED: ClassVar[tuple[Any, ...]] = ()

    def _check(self, field: str, least: float = 0.0, below: float = LARGEST) -> None:
        object.__setattr__(
            self, field, check_float(f"{type(self).__name__}'s {field}", getattr(self, field), least, below)
        )


Kind = TypeVar("Kind", bound=Setting)


def to_dict(setting: Setting) -> dict[str, Any]:
    return {"name": type(setting).__name__.lower(), **dataclasses.asdict(setting)}


def from_dict(family: type[Kind], content: Mapping[str, Any]) -> Kind:
    for kind in family._UNLISTED:
        names = [field.name for field in dataclasses.fields(kind)]
        if content.get("name") == kind.__name__.lower() and content.keys() == {"name", *names}:
            return cast(Kind, kind(*(content[name] for name in names)))
    kinds = {kind.__name__.lower(): kind for kind in family.__subclasses__()}
    arguments = {key.replace("-", "_"): value for key, value in content.items()}
    name = str(arguments.pop("name", "")).lower()
    if name not in kinds:
        raise InputError(f'No {family.__name__.lower()} has the name "{name}". {choices(name, kinds)}')
    known = [field.name for field in dataclasses.fields(kinds[name])]
    for key in arguments.keys() - known:
        raise InputError(f'{name} has no setting "{key}". {choices(key, known)}')
    return kinds[name](**arguments)
