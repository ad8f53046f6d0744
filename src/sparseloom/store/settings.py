"""What optimizers and initializers share: checked numbers, and a form for JSON and TOML.

`train --help` loads this file, so it imports neither NumPy nor Numba.
"""

import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from sparseloom.errors import InputError, choices

LARGEST = 1e30
MOST_SHARDS = 4096


def check_float(what: str, value: Any, least: float = 0.0, below: float = LARGEST) -> float:
    """Return a number as a float, or refuse it under the name `what` unless `least <= value < below`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and least <= float(value) < below:
        return float(value)
    limits = []
    if least > -LARGEST:
        limits.append(f"at least {least:g}")
    if below < LARGEST:
        limits.append(f"below {below:g}")
    within = ", " + " and ".join(limits) if limits else ""
    raise InputError(f"{what} must be a finite number{within}, not {value!r}.")


def check_int(what: str, value: Any, least: int, most: int) -> int:
    """Return a whole number as an int, or refuse it under the name `what` unless `least <= value <= most`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise InputError(f"{what} must be a whole number from {least:,} to {most:,}, not {value!r}.")


def checked_seed(seed: Any) -> int:
    """Return a seed, which may be any signed or unsigned 64-bit number."""
    return check_int("seed", seed, -(2**63), 2**64 - 1)


@dataclasses.dataclass(frozen=True)
class Setting:
    """One of a family of frozen dataclasses, such as optimizers. Files know it by its class's name in lower case."""

    _OFFERED: ClassVar[bool] = True
    """Whether users may ask for it by name. If not, `from_dict` takes it only in full, as checkpoints and shards do."""

    def _check(self, field: str, least: float = 0.0, below: float = LARGEST) -> None:
        """Make a field a float, or refuse it. This is for subclasses' `__post_init__`."""
        value = check_float(f"{type(self).__name__}'s {field}", getattr(self, field), least, below)
        object.__setattr__(self, field, value)


Family = TypeVar("Family", bound=Setting)


def to_dict(setting: Setting) -> dict[str, Any]:
    """Return an optimizer or an initializer as its name and its fields, such as `{"name": "normal", "std": 0.01}`."""
    return {"name": _name_of(type(setting)), **dataclasses.asdict(setting)}


def from_dict(family: type[Family], content: Mapping[str, Any]) -> Family:
    """Undo `to_dict`, for one of a family such as `Optimizer`. Fields may be left out, or spelled with hyphens."""
    for kind in _descendants(family):
        is_in_full = content.keys() == {"name", *_field_names(kind)}
        if not kind._OFFERED and is_in_full and content["name"] == _name_of(kind):
            return kind(**{field: content[field] for field in _field_names(kind)})

    offered = {_name_of(kind): kind for kind in family.__subclasses__() if kind._OFFERED}
    arguments = {key.replace("-", "_"): value for key, value in content.items()}
    name = str(arguments.pop("name", "")).lower()
    if name not in offered:
        raise InputError(f'No {_name_of(family)} has the name "{name}". {choices(name, offered)}')
    known = _field_names(offered[name])
    unknown = [key for key in arguments if key not in known]
    if unknown:
        raise InputError(f'{name} has no setting "{unknown[0]}". {choices(unknown[0], known)}')
    return offered[name](**arguments)


def _name_of(kind: type[Setting]) -> str:
    return kind.__name__.lower()


def _field_names(kind: type[Setting]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _descendants(family: type[Family]) -> Iterator[type[Family]]:
    for kind in family.__subclasses__():
        yield kind
        yield from _descendants(kind)
