"""Large values of a run, such as a joined file, which are files of a checkpoint and not parts of its manifest.

In memory they are `bytes`, anywhere in the run. In the manifest each is `{"attachment": CHECKSUM}`.
"""

import re
from collections.abc import Callable
from typing import Any

from sparseloom.checkpoint.damage import damaged, interpreting
from sparseloom.checkpoint.manifest import Manifest, read_whole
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

    return manifest.model_copy(update={"run": _replaced(manifest.run, detach)})


def read(manifest: Manifest, folder: Location) -> Manifest:
    """Return the manifest with the verified content of its files in place of the references to them."""

    def attach(value: Any) -> Any:
        if not _is_reference(value):
            return value
        path = _path(folder, value[_KEY])
        content = read_whole(path, value[_KEY])
        if files.checksum(content) != value[_KEY]:
            raise damaged(path, "doesn't match its checksum")
        return content

    with interpreting(folder / "manifest.json"):
        return manifest.model_copy(update={"run": _replaced(manifest.run, attach)})


def _path(folder: Location, checksum: str) -> Location:
    return folder / f"attachment-{checksum}"


def _is_reference(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys() != {_KEY}:
        return False
    return isinstance(value[_KEY], str) and re.fullmatch("[0-9a-f]{32}", value[_KEY]) is not None


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    value = replace(value)
    if isinstance(value, dict):
        return {key: _replaced(item, replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, replace) for item in value]
    return value
