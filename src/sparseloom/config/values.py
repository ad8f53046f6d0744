"""The types of the settings' values. Each takes what a flag, a Python keyword or a TOML key may hold."""

import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sparseloom.store.settings import Setting, to_dict


def split_commas(value: Any) -> Any:
    """Return text such as `"user, item"` as `["user", "item"]`, a whole number as a list of one, and all else as is."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if isinstance(value, numbers.Integral):
        return [value]
    return value


def with_underscores(value: Any) -> Any:
    """Return a mapping with `_` for `-` in its keys, since a key may be spelled as its flag is. All else is as is."""
    if not isinstance(value, Mapping):
        return value
    return {str(key).replace("-", "_"): item for key, item in value.items()}


def _to_paths(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return [os.fspath(value)]
    return value


def _to_word(value: Any) -> Any:
    return str(value) if isinstance(value, numbers.Number) else value


def _to_words(value: Any) -> Any:
    return [value] if isinstance(value, float) else split_commas(value)


def _to_text(value: Any) -> Any:
    """Return a path or a date as text, and a pair of dates as FIRST..LAST. TOML has dates of its own."""
    if isinstance(value, datetime):
        return value.isoformat()[: len("2026-01-01T00")]
    if isinstance(value, list | tuple) and len(value) == 2:
        return "..".join(map(_to_text, value))
    if isinstance(value, date | os.PathLike):
        return str(value)
    return value


def _to_field_names(value: Any) -> Any:
    """Return the job's field for each name, which may be spelled as a flag, a keyword or a key."""
    names = [str(name).lstrip("-").replace("-", "_") for name in split_commas(value)]
    return ["column_names" if name == "columns" else name for name in names]


def _to_crosses(value: Any) -> Any:
    """Return each cross as a list of names. `"a,b"`, `["a", "b"]`, `["a,b"]` and `[["a", "b"]]` are all one cross."""
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    are_names = len(value) > 1 and all(isinstance(item, str) and "," not in item for item in value)
    crosses = [value] if are_names else [split_commas(item) for item in value]
    for names in crosses:
        if isinstance(names, list | tuple) and not 2 <= len(set(map(str, names))) == len(names):
            raise ValueError("a cross names two or more different features, as in user,item")
    return crosses


def _to_named(value: Any) -> Any:
    """Return an optimizer or a schedule as a dict. It may be an object, a mapping, or text as in a flag."""
    if isinstance(value, Setting):
        return to_dict(value)
    if isinstance(value, str):
        value = _parse_named(value)
    return with_underscores(value)


def _parse_named(text: str) -> dict[str, Any]:
    """Read `adam,betas=0.8,0.99,eps=1e-6` as `{"name": "adam", "betas": [0.8, 0.99], "eps": 1e-6}`.

    Numbers that follow a setting belong to it, with or without brackets.
    """
    values: dict[str, list[Any]] = {}
    key = "name"
    for part in split_commas(text):
        name, equals_sign, written = part.rpartition("=")
        value = _parse_scalar(written.strip(" ()[]"))
        if equals_sign:
            key = name.strip()
            values[key] = []
        elif isinstance(value, str):
            key = "name"
        values.setdefault(key, []).append(value)

    if len(values.get("name", ())) > 1:
        raise ValueError("each setting after the name must be written as KEY=VALUE")
    return {key: parts[0] if len(parts) == 1 else parts for key, parts in values.items()}


def _parse_scalar(text: str) -> Any:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False}.get(text.lower(), text)


Text = Annotated[str, BeforeValidator(_to_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(split_commas)]
NonEmpty = Annotated[str, Field(min_length=1)]
Word = Annotated[str, Field(min_length=1), BeforeValidator(_to_word)]
"""What a cell may say. A number stands for its text."""
Words = Annotated[tuple[Word, ...], BeforeValidator(_to_words)]
Names = Annotated[tuple[str, ...], BeforeValidator(split_commas)]
Crosses = Annotated[tuple[tuple[str, ...], ...], BeforeValidator(_to_crosses)]
FieldNames = Annotated[tuple[str, ...], BeforeValidator(_to_field_names)]
Paths = Annotated[tuple[str, ...], BeforeValidator(_to_paths)]
"""These are never split, as a path may hold a comma."""
Named = Annotated[dict[str, Any], BeforeValidator(_to_named)]
"""An optimizer or a schedule: its name and its own settings, as in `{"name": "ftrl", "l1": 0.01}`."""

Count = Annotated[int, Field(ge=1, lt=2**63)]
Amount = Annotated[float, Field(ge=0, lt=1e30, allow_inf_nan=False)]
Dim = Annotated[int, Field(ge=1, le=4096)]
ExampleCount = Annotated[int, Field(ge=1, le=2**24)]
Occurrences = Annotated[int, Field(ge=1, le=2**24)]
LayerSizes = Annotated[tuple[Annotated[int, Field(ge=1, le=65536)], ...], BeforeValidator(split_commas)]
Dtype = Literal["float32", "float16"]
