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

from sparseloom.checkpoint.files import locate
from sparseloom.data.reading import ColumnReading, LabelReading, Names, Reading, split_commas
from sparseloom.errors import InputError, choices, missing_extra
from sparseloom.store.settings import Setting
from sparseloom.store.share import MOST_SHARDS

_LAYOUT = ("threads", "workers", "shards", "engine", "mode", "staleness", "max_restarts", "timeout")
_CALENDAR = ("days", "skip_days", "skip_missing", "require_success")
_SAVING = ("checkpoint_steps", "checkpoint_secs", "keep", "no_report", "tensorboard", "publish_anyway")
FREE_ON_RESUME = ("epochs", "max_steps", "init_from", "on_bad_rows", "allow_unmatched", *_SAVING, *_CALENDAR, *_LAYOUT)
_DAILY = (*_CALENDAR, "decay", "average", "min_show", "max_idle_days", "evict_both")


def _named(value: Any) -> Any:
    """From an object, a mapping, or text such as `cosine,warmup=100`."""
    if isinstance(value, Setting):
        return value._to_plain()
    if isinstance(value, str):
        pairs = (part.rpartition("=") for part in split_commas(value))
        value = {key.strip() or "name": _scalar(text.strip()) for key, _, text in pairs}
    return _underscored(value)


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
    require_success: bool = False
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

    def check(self) -> None:
        """Refuse what can't be trained, before any data is read."""
        if self.tensorboard is not None and find_spec("tensorboardX") is None:
            raise missing_extra("--tensorboard", "tensorboard")
        if self.days is None:
            for key in (key for key in _DAILY if key in self.plain()):
                raise InputError(f"{flag(key)} goes with --days.")
        elif self.epochs not in (None, 1) or self.holdout:
            raise InputError(
                "With --days, each day is scored and then trained on once. Leave out --epochs and --holdout."
            )

    def given(self) -> dict[str, Any]:
        """Only what was set, as it was set."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def plain(self) -> dict[str, Any]:
        """Without what is unset or empty."""
        given = self.model_dump(mode="json", exclude_none=True)
        return {
            key: value
            for key, value in given.items()
            if (value not in ([], {}) or key == "hidden") and (value is not False or key == "no_shuffle")
        }

    def to_toml(self, paths: Mapping[str, list[str]]) -> str:
        return tomli_w.dumps({key.replace("_", "-"): value for key, value in {**paths, **self.plain()}.items()})


def gather(config: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The config file's options, overridden by those given that aren't None."""
    options = _canonical(_read(config)) if config is not None else {}
    return options | _canonical({key: value for key, value in given.items() if value is not None})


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
    return f"{flag(*path)} is {error['input']!r}, but {error['msg'].replace('Input', 'it', 1)}."
