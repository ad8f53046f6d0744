"""The folders under which a shard may read and write checkpoints. Clients name the paths, so each one is checked."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.errors import InputError
from sparseloom.fs.files import Location, Uri, locate
from sparseloom.fs.remote import RemotePath


class Roots:
    """Folders on a disk, S3 or HDFS. A path counts as the place that it leads to, after links and `..`."""

    def __init__(self, folders: Iterable[Uri]) -> None:
        self._folders = [_resolved(locate(folder)) for folder in folders]

    @classmethod
    def working_folder(cls) -> Self:
        """Return the default roots. Services and containers start in `/`, which would confine nothing."""
        here = Path.cwd()
        if here == here.parent:
            return cls([])
        return cls([here])

    def check(self, path: Location) -> None:
        """Refuse a path that leads outside every root."""
        place = _resolved(path)
        if any(_is_under(place, root) for root in self._folders):
            return
        roots = ", ".join(map(str, self._folders)) or "it has none"
        raise InputError(
            f"{path} leads outside the folders that a shard may read and write ({roots}). Choose a folder under one "
            "of those, or start every shard with a --root that holds it."
        )

    def check_tree(self, path: Location) -> None:
        """Refuse a folder that leads outside every root, or that holds a link which does."""
        self.check(path)
        if isinstance(path, RemotePath):
            return
        visited = set()
        for parent, folders, files in os.walk(path, followlinks=True):
            place = os.path.realpath(parent)
            if place in visited:  # Links may form a loop.
                folders.clear()
                continue
            visited.add(place)
            for name in (*folders, *files):
                entry = Path(parent, name)
                if entry.is_symlink():
                    self.check(entry)

    def open_folder(self, uri: str) -> CheckpointDirectory:
        """Return a folder of checkpoints, once its heads and its checkpoints are known to be under a root."""
        self.check(locate(uri))
        folder = CheckpointDirectory(uri)
        self.check_tree(folder.path / "checkpoints")
        if isinstance(folder.path, Path):
            for head in folder.path.glob("head*.json"):
                self.check(head)
        return folder


def _resolved(path: Location) -> Location:
    if isinstance(path, RemotePath):
        return path
    return Path(os.path.realpath(path))


def _is_under(path: Location, root: Location) -> bool:
    if isinstance(path, RemotePath) and isinstance(root, RemotePath):
        # The query can name another server, so it is a part of the place.
        same_server = (path.scheme, path.host, path.query) == (root.scheme, root.host, root.query)
        is_inside = not root.key or f"{path.key}/".startswith(f"{root.key}/")
        return same_server and is_inside
    return isinstance(path, Path) and isinstance(root, Path) and path.is_relative_to(root)
