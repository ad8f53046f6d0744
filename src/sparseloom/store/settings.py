"""What optimizers and initializers share: checked numbers, and a plain form for JSON and TOML."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, Self

from sparseloom.errors import InputError, choices

LARGEST = 1e30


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

    def _check(self, field: str, least: float = 0.0, below: float = LARGEST) -> None:
        object.__setattr__(
            self, field, check_float(f"{type(self).__name__}'s {field}", getattr(self, field), least, below)
        )

    def _to_plain(self) -> dict[str, Any]:
        return {"name": type(self).__name__.lower(), **dataclasses.asdict(self)}

    @classmethod
    def _from_plain(cls, plain: Mapping[str, Any]) -> Self:
        family = {kind.__name__.lower(): kind for kind in cls.__subclasses__()}
        arguments = {key.replace("-", "_"): value for key, value in plain.items()}
        name = str(arguments.pop("name", "")).lower()
        if name not in family:
            raise InputError(f'No {cls.__name__.lower()} has the name "{name}". {choices(name, family)}')
        known = [field.name for field in dataclasses.fields(family[name])]
        for key in arguments.keys() - known:
            raise InputError(f'{name} has no setting "{key}". {choices(key, known)}')
        return family[name](**arguments)
