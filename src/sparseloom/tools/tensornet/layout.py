"""Where things are in a TensorNet checkpoint, and the gzip that its files are in."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Ids
from sparseloom.checkpoint.damage import damaged, reading
from sparseloom.errors import CheckpointError, InputError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

BLOCKS = 8
"""How many parts each rank cuts its share of a table into."""

POINTER = "_checkpoint"
SPARSE = "sparse_table"
DENSE_TABLE = "dense_table"
NORMS = "bn_table"

_RANK_FOLDER = r"rank_([0-9]+)"
_BLOCK_FILE = r"(?:sparse_)?block_([0-9]+)(?:_bin|_txt)?\.gz"


class Block(NamedTuple):
    """One file of a table's rows."""

    path: Location
    rank: int
    number: int
    """Among its rank's."""


def block_numbers(ids: Ids) -> Ids:
    """Return the block that TensorNet keeps each id in, within its rank. The rank is the id modulo their number."""
    return (ids >> np.uint64(32)) % np.uint64(BLOCKS)


def last_day(root: Location) -> str | None:
    """Return the folder that a root's `_checkpoint` names: "" for the root itself, or None if there is no such file."""
    path = root / POINTER
    with reading(path):
        if not path.is_file():
            return None
        data = path.read_bytes()
    try:
        return checked_day(json.loads(data)["dt"])
    except (ValueError, KeyError, TypeError):
        raise damaged(path, 'should be like {"dt": "2026-01-01"}') from None


def set_last_day(root: Location, day: str) -> None:
    """Replace a root's `_checkpoint`, which publishes that day's folder."""
    with writing(str(root / POINTER)), files.replace(root / POINTER) as file:
        file.write(json.dumps({"dt": day}).encode())


def checked_day(day: str | None) -> str:
    """Return a day's folder name, or "" for none, unless it would lead out of the root."""
    if day is None or day == "":
        return ""
    if not isinstance(day, str) or any(part in ("", "..") for part in day.split("/")):
        raise InputError(f'dt must name a folder within the checkpoint\'s, such as "2026-01-01", not {day!r}.')
    return day


def day_folder(root: Location) -> Location:
    """Return the folder that `_checkpoint` names, or without that file the root itself."""
    day = last_day(root)
    if not day:
        return root
    folder = root / day
    if not folder.is_dir():
        raise damaged(folder, f"is missing, and {POINTER} names it")
    return folder


def is_checkpoint(folder: Location) -> bool:
    """Return whether this is one day's folder, in TensorNet's layout."""
    return any((folder / name).is_dir() for name in (SPARSE, DENSE_TABLE, NORMS))


def tables(folder: Location) -> dict[str, Location]:
    """Return the folders of a day's tables, in order of name."""
    paths = [path for path in files.children(folder / SPARSE) if path.is_dir() and not path.name.startswith(".")]
    return {path.name: path for path in sorted(paths, key=str)}


def table_folder(folder: Location, name: str) -> Location:
    """Return where a table belongs in a day's folder, unless its name can't be a folder's."""
    if name.startswith(".") or re.search(r"[/\\\0]", name):
        raise InputError(f"TensorNet names a folder after each table, and \"{name}\" can't be one's name.")
    return folder / SPARSE / name


def numbered(folder: Location, pattern: str = r"([0-9]+)") -> dict[int, Location]:
    """Return a folder's entries whose names match `pattern`, by the number that it captures, ascending."""
    by_number: dict[int, Location] = {}
    for path in files.children(folder):
        match = re.fullmatch(pattern, path.name)
        if match is None:
            continue
        first = by_number.setdefault(int(match[1]), path)
        if first != path:
            raise CheckpointError(f"{folder} has both {first.name} and {path.name}. Take one away.")
    return dict(sorted(by_number.items()))


def blocks(table: Location) -> list[Block]:
    """Return every block of every rank up to the highest that is there. One that is missing is damage."""
    rank_folders = numbered(table, _RANK_FOLDER)
    all_blocks = []
    for rank in range(max(rank_folders, default=0) + 1):
        if rank not in rank_folders:
            raise damaged(table / f"rank_{rank}", "is missing")
        paths = numbered(rank_folders[rank], _BLOCK_FILE)
        for number in range(BLOCKS):
            if number not in paths:
                raise damaged(rank_folders[rank] / f"block_{number}.gz", "is missing")
        all_blocks += [Block(path, rank, number) for number, path in paths.items()]
    return all_blocks


@contextmanager
def unzipped(path: Location) -> Iterator[gzip.GzipFile]:
    """Open a gzip file for reading, and report a failure to decompress it as damage."""
    with reading(path), files.open_input(path) as raw:
        try:
            yield gzip.GzipFile(fileobj=raw, mode="rb")
        except EOFError:
            raise damaged(path, "is cut off") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise damaged(path, f"isn't sound gzip ({error})") from None


@contextmanager
def zipped(path: Location) -> Iterator[gzip.GzipFile]:
    """Write a gzip file, with no name or time in it, so that equal rows give equal bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.create(path) as raw, gzip.GzipFile("", mode="wb", compresslevel=1, fileobj=raw, mtime=0) as file:
        yield file
