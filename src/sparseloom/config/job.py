"""A job's settings, the same whether they come as flags, keywords or TOML."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from sparseloom.config.values import ColumnReading, LabelReading, Names, Reading, split_commas
from sparseloom.errors import InputError, choices, missing_extra
from sparseloom.fs.files import locate
from sparseloom.store.settings import MOST_SHARDS, Setting, to_dict

_LAYOUT = ("threads", "workers", "shards", "engine", "mode", "staleness", "max_restarts", "timeout")
_CALENDAR = ("days", "skip_days", "skip_missing", "require_success")
_SAVING = ("checkpoint_steps", "checkpoint_secs", "keep", "no_report", "tensorboard")
_OVERRULING = ("unset", "publish_anyway", "ignore_changed_days")
NOT_REMEMBERED = (*_LAYOUT, *_OVERRULING, "max_steps")
"""These say where and how far one command runs. Any other setting that a resume leaves out keeps its stored value."""
_INPUT = ("init_from", "on_bad_rows", "join", "allow_unmatched")
FREE_ON_RESUME = (*NOT_REMEMBERED, *_SAVING, *_CALENDAR, *_INPUT, "epochs")
"""These may change at any step of a run."""
DAILY = (*_CALENDAR, "ignore_changed_days", "decay", "average", "min_show", "max_idle_days", "evict_both")
_FALSE_IS_A_CHOICE = ("no_shuffle", "require_success")


def _named(value: Any) -> Any:
    """From an object, a mapping, or text such as `cosine,warmup=100`."""
    if isinstance(value, Setting):
        return to_dict(value)
    if isinstance(value, str):
        value = _parsed_settings(value)
    return _underscored(value)


def _parsed_settings(text: str) -> dict[str, Any]:
    """Read `adam,betas=0.8,0.99,eps=1e-6`. Numbers that follow a setting belong to it, with or without brackets."""
    values: dict[str, list[Any]] = {}
    key = "name"
    for part in split_commas(text):
        name, sign, written = part.rpartition("=")
        value = _scalar(written.strip(" ()[]"))
        if sign:
            key = name.strip()
            values[key] = [value]
        elif isinstance(value, str):
            key = "name"
            values.setdefault(key, []).append(value)
        else:
            values.setdefault(key, []).append(value)
    if len(values.get("name", ())) > 1:
        raise ValueError("each setting after the name must be written as KEY=VALUE")
    return {key: parts[0] if len(parts) == 1 else parts for key, parts in values.items()}


def _underscored(value: Any) -> Any:
    """A setting's name may have dashes, as its flag does."""
    return {str(key).replace("-", "_"): each for key, each in value.items()} if isinstance(value, Mapping) else value


def _scalar(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _text(value: Any) -> Any:
    """From a path, a date, or a pair of dates for FIRST..LAST. TOML has dates of its own."""
    if isinstance(value, datetime):
        return value.isoformat()[:13]
    if isinstance(value, list | tuple) and len(value) == 2:
        return "..".join(map(_text, value))
    return str(value) if isinstance(value, date | os.PathLike) else value


Text = Annotated[str, BeforeValidator(_text)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Dim = Annotated[int, Field(ge=1, le=4096)]
Amount = Annotated[float, Field(ge=0, lt=1e30, allow_inf_nan=False)]
Named = Annotated[dict[str, Any], BeforeValidator(_named)]
"""An optimizer or a schedule: its name and its own settings."""


def _setting_names(value: Any) -> Any:
    """From names as flags, keywords or keys have them."""
    names = [str(name).lstrip("-").replace("-", "_") for name in split_commas(value)]
    return ["column_names" if name == "columns" else name for name in names]


Dtype = Literal["float32", "float16"]
Occurrences = Annotated[int, Field(ge=1, le=2**24)]


class ColumnSettings(ColumnReading):
    dim: Dim | None = None
    optimizer: Named | None = None
    schedule: Named | None = None
    l2: Amount | None = None
    dtype: Dtype | None = None
    admit_after: Occurrences | None = None
    max_rows: Count | None = None
    frozen: bool | None = None


class LabelSettings(LabelReading):
    weight: Amount = 1.0


class Job(Reading):
    """None means "as suits the data". `defaults.resolve` gives the job with every such choice made."""

    model: str = "deepfm"
    dim: Dim = 16
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=65536)], ...], BeforeValidator(split_commas)] | None = None
    l2: Amount | None = None
    lr: Amount | None = None
    optimizer: Named | None = None
    schedule: Named | None = None
    wide_optimizer: Named | None = None
    dense_lr: Amount | None = None
    dense_optimizer: Named | None = None
    dense_schedule: Named | None = None
    init_std: Annotated[float, Field(ge=0, le=1000)] | None = None
    negative_rate: Annotated[float, Field(ge=1e-6, le=1)] | None = None
    device: Literal["cpu", "cuda"] = "cpu"

    init_from: Text | None = None
    dtype: Dtype | None = None
    admit_after: Occurrences | None = None
    max_rows: Count | None = None
    frozen: Names = ()
    counts: Names = ()

    days: Text | None = None
    skip_days: Annotated[tuple[Text, ...], BeforeValidator(split_commas)] = ()
    skip_missing: bool = False
    require_success: bool | None = None
    ignore_changed_days: bool = False
    decay: Annotated[float, Field(ge=0, le=1)] | None = None
    average: bool = False
    min_show: Amount | None = None
    max_idle_days: Amount | None = None
    evict_both: bool = False

    epochs: Count | None = None
    max_steps: Count | None = None
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = None
    holdout_rows: Literal["scattered", "last"] | None = None
    window_rows: Count | None = None
    patience: Count | None = None
    batch_size: Annotated[int, Field(ge=1, le=1 << 24)] | None = None
    slice_size: Annotated[int, Field(ge=1, le=1 << 24)] = 512
    no_shuffle: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0

    checkpoint_steps: Count | None = None
    checkpoint_secs: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 600.0
    keep: Count | None = None
    no_report: bool = False
    tensorboard: Text | None = None
    publish_anyway: bool = False
    unset: Annotated[tuple[str, ...], BeforeValidator(_setting_names)] = ()

    threads: Count | None = None
    workers: Annotated[int, Field(ge=1, le=4096)] | None = None
    shards: Annotated[int, Field(ge=1, le=MOST_SHARDS)] | None = None
    engine: Literal["local", "ray", "spark"] = "local"
    mode: Literal["sync", "async"] = "sync"
    staleness: Annotated[int, Field(ge=0)] | None = None
    max_restarts: Annotated[int, Field(ge=0)] = 5
    timeout: Annotated[float, Field(ge=1, lt=1e6)] = 30.0

    columns: dict[str, ColumnSettings] = {}
    labels: dict[str, LabelSettings] = {}

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise InputError(_explain(error.errors()[0])) from None

    @property
    def distributed(self) -> bool:
        return bool(self.workers or self.shards) or self.engine != "local" or self.mode == "async"

    def check_unset(self) -> None:
        """Refuse an `--unset` that names no setting, or one that the same command gives."""
        known = [*type(self).model_fields, "valid"]
        for key in self.unset:
            if key not in known:
                name, names = key.replace("_", "-"), [each.replace("_", "-") for each in known]
                raise InputError(f'--unset names "{name}", which is no setting. {choices(name, names)}')
            if key in self.given():
                raise InputError(f"{flag(key)} is both given and named in --unset. Leave one out.")

    def check(self) -> None:
        """Refuse what can't be trained, before any data is read."""
        if self.tensorboard is not None and find_spec("tensorboardX") is None:
            raise missing_extra("--tensorboard", "tensorboard")
        if self.staleness is not None and self.mode != "async":
            raise InputError("--staleness goes with --mode async.")
        if self.days is None:
            misplaced = [key for key in DAILY if key in self.to_dict()]
            if misplaced:
                raise InputError(f"{flag(misplaced[0])} goes with --days.")
        elif self.epochs not in (None, 1) or self.holdout:
            raise InputError(
                "With --days, each day is scored and then trained on once. Leave out --epochs and --holdout."
            )

    def given(self) -> dict[str, Any]:
        """Only what was set, as it was set."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def to_dict(self) -> dict[str, Any]:
        """Without what is unset or empty."""
        given = self.model_dump(mode="json", exclude_none=True)
        return {
            key: value
            for key, value in given.items()
            if (value not in ([], {}) or key == "hidden") and (value is not False or key in _FALSE_IS_A_CHOICE)
        }

    def to_toml(self, paths: Mapping[str, list[str]]) -> str:
        """Return a config that repeats the run. It overrules no check, as that is for each command to say."""
        settings = {**paths, **self.to_dict()}
        return tomli_w.dumps({key.replace("_", "-"): settings[key] for key in settings if key not in _OVERRULING})


def merge_options(config: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The config file's options, overridden by those given that aren't None."""
    options = _canonical(_read(config)) if config is not None else {}
    flags = _canonical({key: value for key, value in given.items() if value is not None})
    for key in Job.of({"unset": flags.get("unset", ())}).unset:
        options.pop(key, None)
    return options | flags


def _canonical(options: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = _underscored(options)
    if not isinstance(result.get("columns", {}), Mapping):  # --columns a,b,c and [columns.NAME] share a word.
        result["column_names"] = result.pop("columns")
    for section in ("columns", "labels"):
        if isinstance(result.get(section), Mapping):
            result[section] = {name: _underscored(own) for name, own in result[section].items()}
    if isinstance(result.get("shuffle"), bool):
        result["no_shuffle"] = not result.pop("shuffle")
    return result


def _read(config: str | os.PathLike[str]) -> dict[str, Any]:
    path = locate(config)
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Can't read the config {path}: {error.strerror or error}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def flag(*path: str) -> str:
    """A setting's name as users write it."""
    special = {
        ("column_names",): "--columns",
        ("features",): "the list of features (--features, --ignore)",
        ("optimizer", "lr"): "--lr",
        ("dense_optimizer", "lr"): "--dense-lr",
    }
    if path[0] in ("columns", "labels") and len(path) > 2:
        flags = {"role": " (--categorical, --numeric, --multi)", "task": " (--task)"}.get(path[2], "")
        return f"[{path[0]}.{path[1]}] {'.'.join(path[2:])}{flags}"
    return special.get(path) or "--" + ".".join(path).replace("_", "-")


def _explain(error: Any) -> str:
    path = [part for part in error["loc"] if isinstance(part, str)][
        : 3 if error["loc"][0] in ("columns", "labels") else 1
    ]
    if error["type"] == "extra_forbidden":
        owners: dict[str, type[BaseModel]] = {"columns": ColumnSettings, "labels": LabelSettings}
        known = [name.replace("_", "-") for name in owners.get(path[0], Job).model_fields]
        return f'There is no setting "{".".join(path)}". {choices(path[-1].replace("_", "-"), known)}'
    reason = error["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
    return f"{flag(*path)} is {error['input']!r}, but {reason}."
