"""Large values of a run, such as a joined file, which are files of a checkpoint and not parts of its manifest.

In memory they are `bytes`, anywhere in the run. In the manifest each is `{"attachment": CHECKSUM}`.
"""

import re
from collections.abc import Callable
from typing import Any

from sparseloom.checkpoint.damage import damaged, interpreting
from sparseloom.checkpoint.document import read_whole
from sparseloom.checkpoint.manifest import MANIFEST_FILE, Manifest
from sparseloom.fs import files
from sparseloom.fs.files import Location

_KEY = "attachment"


def write(manifest: Manifest, folder: Location) -> Manifest:
    """Write each value of bytes to a file in `folder`, and return the manifest that refers to those files."""

    def detach(value: Any) -> Any:
        if not isinstance(value, bytes):
            return value
        checksum = files.checksum(value)
        with files.create(_path(folder, checksum)) as file:
            file.write(value)
        return {_KEY: checksum}

    return manifest.model_copy(update={"run": _map_values(manifest.run, detach)})


def read(manifest: Manifest, folder: Location) -> Manifest:
    """Return the manifest with the verified content of its files in place of the references to them."""

    def attach(value: Any) -> Any:
        if not _is_reference(value):
            return value
        checksum = value[_KEY]
        path = _path(folder, checksum)
        content = read_whole(path, checksum)
        if files.checksum(content) != checksum:
            raise damaged(path, "doesn't match its checksum")
        return content

    with interpreting(folder / MANIFEST_FILE):
        return manifest.model_copy(update={"run": _map_values(manifest.run, attach)})


def _path(folder: Location, checksum: str) -> Location:
    return folder / f"attachment-{checksum}"


def _is_reference(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys() != {_KEY}:
        return False
    return isinstance(value[_KEY], str) and re.fullmatch("[0-9a-f]{32}", value[_KEY]) is not None


def _map_values(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Return a copy of nested dicts and lists with `replace` applied at every level, outermost first."""
    value = replace(value)
    if isinstance(value, dict):
        return {key: _map_values(item, replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_values(item, replace) for item in value]
    return value
