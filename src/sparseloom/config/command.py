"""From flags or keywords, and a config file, to a checked `TrainCommand`."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.column_changes import ColumnChange
from sparseloom.config.job import Job
from sparseloom.config.values import with_underscores
from sparseloom.errors import InputError
from sparseloom.fs.files import Uri, locate
from sparseloom.models import catalog
from sparseloom.models.catalog import ModelFn

PATH_OPTIONS = ("data", "valid", "out")
"""The options that say where things are. All the others are settings of a `Job`."""


@dataclass(frozen=True)
class TrainCommand:
    """What one `sparseloom train` or `sl.train` says, and nothing that it leaves out."""

    flags: Job
    """The settings that were given, in whichever way. `flags.given()` tells them from the defaults."""
    data: Any
    """Paths or a table in memory. None on a resume that keeps the stored paths."""
    valid: Any
    out: Uri
    """The run's folder, as it was written."""
    folder: CheckpointDirectory
    model_fn: ModelFn | None
    """The user's own model, if any. `flags.model` has only its name."""
    column_changes: tuple[ColumnChange, ...] = ()
    """Those that an earlier pass over the same days made. Each is made again on its day."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "TrainCommand":
        """Return the command with the options that `merge_options` has returned, or refuse them."""
        if "out" not in options:
            raise InputError("Give the folder to save the model in, with --out.")
        settings = settings_among(options)
        model = settings.get("model")
        if model is not None:
            settings["model"] = catalog.name_of(model)
        return cls(
            flags=Job.of(settings),
            data=options.get("data"),
            valid=options.get("valid"),
            out=options["out"],
            model_fn=None if model is None else catalog.find(model),
            folder=CheckpointDirectory(options["out"]),
        )


def merge_options(config: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config file's options with the flags or keywords laid over them, by the names of `Job`'s fields.

    A flag that is None wasn't given. With a config of `batch-size = 256` and `lr = 0.1`, the flags
    `{"lr": 0.05, "dim": None}` give `{"batch_size": 256, "lr": 0.05}`.
    """
    options = {} if config is None else _by_field_names(_read_config(config))
    given = _by_field_names({name: value for name, value in flags.items() if value is not None})
    for name in Job.of({"unset": given.get("unset", ())}).unset:
        options.pop(name, None)
    return options | given


def settings_among(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are a job's settings."""
    return {name: value for name, value in options.items() if name not in PATH_OPTIONS}


def _by_field_names(options: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = with_underscores(options)
    if not isinstance(result.get("columns", {}), Mapping):  # --columns a,b,c and [columns.NAME] share a word.
        result["column_names"] = result.pop("columns")
    for kind in ("columns", "labels"):
        if isinstance(result.get(kind), Mapping):
            result[kind] = {name: with_underscores(section) for name, section in result[kind].items()}
    if isinstance(result.get("shuffle"), bool):
        result["no_shuffle"] = not result.pop("shuffle")
    return result


def _read_config(config: str | os.PathLike[str]) -> dict[str, Any]:
    path = locate(config)
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Can't read the config {path}: {error.strerror or error}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
