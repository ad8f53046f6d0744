"""Large values of a run, such as a joined file, which are files of a checkpoint and not parts of its manifest.

They may be anywhere in the run. `bytes` are read with the manifest, where each is `{"attachment": CHECKSUM}`. What is
too large for that, or for being written with every checkpoint, is a `SharedFile`: `{"file": NAME, "size": BYTES}`.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from sparseloom.checkpoint import shared_files
from sparseloom.checkpoint.damage import damaged, interpreting
from sparseloom.checkpoint.document import read_whole
from sparseloom.checkpoint.manifest import MANIFEST_FILE, Manifest
from sparseloom.checkpoint.shared_files import SharedFile
from sparseloom.fs import files
from sparseloom.fs.files import Location

_KEY = "attachment"


def write(manifest: Manifest, folder: Location, kept: Collection[str]) -> tuple[Manifest, list[str]]:
    """Write the files of the checkpoint in `folder`, but for the shared ones that are `kept` already.

    Return the manifest that refers to them, and the names of the shared ones.
    """
    names: dict[SharedFile, str] = {}

    def detach(value: Any) -> Any:
        if isinstance(value, SharedFile):
            if value not in names:
                names[value] = shared_files.save(value, folder.parent.parent, kept)
            return {"file": names[value], "size": value.size}
        if not isinstance(value, bytes):
            return value
        checksum = files.checksum(value)
        with files.create(_path(folder, checksum)) as file:
            file.write(value)
        return {_KEY: checksum}

    detached = manifest.model_copy(update={"run": _map_values(manifest.run, detach)})
    return detached, list(names.values())


def read(manifest: Manifest, folder: Location) -> Manifest:
    """Return the manifest with the verified content of its files, and its shared files, in place of references."""

    def attach(value: Any) -> Any:
        if _is_shared_reference(value):
            name = value["file"]
            shared_folder = folder.parent.parent.absolute() / shared_files.FOLDER
            return SharedFile(shared_folder / name, int(value["size"]), checksum=name.partition("-")[0])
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


def shared_files_of(manifest: Manifest) -> list[SharedFile]:
    """Return the shared files of a manifest that has been through `read`."""
    shared = []

    def collect(value: Any) -> Any:
        if isinstance(value, SharedFile):
            shared.append(value)
        return value

    _map_values(manifest.run, collect)
    return shared


def _is_shared_reference(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys() != {"file", "size"}:
        return False
    return isinstance(value["file"], str) and re.fullmatch(shared_files.NAME, value["file"]) is not None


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
