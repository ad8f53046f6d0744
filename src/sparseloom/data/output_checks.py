"""Files that an --out must not replace: the input, a run's checkpoints, and the data that the run was trained with."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparseloom.data import discovery
from sparseloom.data.pipes import STANDARD_INPUT, is_pipe
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.fs.files import Location

_DAY_OR_HOUR = re.compile(r"\{(day|hour)(:[^{}]*)?\}")


def require_outside_checkpoints(path: Location, flag: str = "--out") -> None:
    """Refuse a place among a run's checkpoints, where a write would damage the model that is being read."""
    folder = path.resolve()
    while folder.parent != folder:
        if folder.name in ("checkpoints", "attachments") and discovery.is_run(files.children(folder.parent)):
            raise InputError(f"{path} is among the checkpoints of {folder.parent}. Choose another {flag}.")
        folder = folder.parent


def require_outside_run_data(path: Location, run: Mapping[str, Any] | None) -> None:
    """Refuse a file that a run was trained or validated on, or joined with. `run` is as a manifest holds it."""
    if run is None or not path.exists():
        return
    stored_paths = [text for texts in run.get("paths", {}).values() for text in texts]
    patterns = [_DAY_OR_HOUR.sub(_as_glob, text) for text in stored_paths]
    joins = run.get("job", {}).get("join", ())
    patterns += [text[: colon.start()] for text in joins for colon in re.finditer(":(?!/)", text)]
    # Listing remote data may need credentials that writing a local file doesn't.
    of_the_same_kind = [pattern for pattern in patterns if ("://" in pattern) != isinstance(path, Path)]
    if any(_still_holds(pattern, path) for pattern in of_the_same_kind):
        raise InputError(f"{path} is data that the run was trained with. Choose another --out.")


def _as_glob(placeholder: re.Match[str]) -> str:
    """Return a * for each level of folders that a day or an hour stands for."""
    return "/".join("*" for _ in placeholder[0].split("/"))


def _still_holds(pattern: str, path: Location) -> bool:
    try:
        return is_among_files(path, [pattern])
    except InputError:  # The data is gone, or this isn't the colon that ends a join's path.
        return False


def is_among_files(path: Location, data: Sequence[str]) -> bool:
    """Return whether an existing file is one of those that some paths, folders or globs mean."""
    paths = [item for item in data if not is_pipe(item)]
    if any(item in STANDARD_INPUT for item in data) and _is_standard_input(path):
        return True
    return bool(paths) and any(_is_same_file(path, file.path) for file in discovery.find(paths))


def _is_standard_input(path: Location) -> bool:
    return isinstance(path, Path) and path.is_file() and os.path.samestat(path.stat(), os.fstat(0))


def _is_same_file(one: Location, other: Location) -> bool:
    if isinstance(one, Path) or isinstance(other, Path):
        return isinstance(one, Path) and isinstance(other, Path) and one.samefile(other)
    return replace(one, query="") == replace(other, query="")
