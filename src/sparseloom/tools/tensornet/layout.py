"""Where things are in a TensorNet checkpoint, and the names that they get in a store."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sparseloom.checkpoint.damage import damaged, reading
from sparseloom.errors import CheckpointError, InputError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

BLOCKS = 8
POINTER = "_checkpoint"
SPARSE, DENSE_TABLE, NORMS = "sparse_table", "dense_table", "bn_table"


class Block(NamedTuple):
    path: Location
    rank: int
    number: int


def last_day(root: Location) -> str | None:
    """The folder that a root's `_checkpoint` names, which is "" for the root itself. None if there is no such file."""
    with reading(path := root / POINTER):
        if not path.is_file():
            return None
        data = path.read_bytes()
    try:
        return checked_day(json.loads(data)["dt"])
    except (ValueError, KeyError, TypeError):
        raise damaged(path, 'should be like {"dt": "2026-01-01"}') from None


def set_last_day(root: Location, day: str) -> None:
    with writing(str(root / POINTER)), files.replace(root / POINTER) as file:
        file.write(json.dumps({"dt": day}).encode())


def checked_day(day: str | None) -> str:
    if not isinstance(day, str | None) or (day and {"", ".."} & set(day.split("/"))):
        raise InputError(f'dt must name a folder within the checkpoint\'s, such as "2026-01-01", not {day!r}.')
    return day or ""


def day_folder(root: Location) -> Location:
    """The one that `_checkpoint` names, or without that file the root itself."""
    folder = root / day if (day := last_day(root)) else root
    if day and not folder.is_dir():
        raise damaged(folder, f"is missing, and {POINTER} names it")
    return folder


def is_checkpoint(folder: Location) -> bool:
    return any((folder / name).is_dir() for name in (SPARSE, DENSE_TABLE, NORMS))


def tables(folder: Location) -> dict[str, Location]:
    found = (path for path in files.children(folder / SPARSE) if path.is_dir() and not path.name.startswith("."))
    return {path.name: path for path in sorted(found, key=str)}


def table_folder(folder: Location, name: str) -> Location:
    if name.startswith(".") or re.search(r"[/\\\0]", name):
        raise InputError(f"TensorNet names a folder after each table, and \"{name}\" can't be one's name.")
    return folder / SPARSE / name


def numbered(folder: Location, pattern: str = r"([0-9]+)") -> dict[int, Location]:
    """A folder's entries by the number in their names, ascending."""
    found: dict[int, Location] = {}
    for path in files.children(folder):
        if (match := re.fullmatch(pattern, path.name)) and found.setdefault(int(match[1]), path) != path:
            raise CheckpointError(f"{folder} has both {found[int(match[1])].name} and {path.name}. Take one away.")
    return dict(sorted(found.items()))


def blocks(table: Location) -> list[Block]:
    """Every block of every rank up to the highest that is there."""
    ranks, found = numbered(table, r"rank_([0-9]+)"), []
    for rank in range(max(ranks, default=0) + 1):
        if rank not in ranks:
            raise damaged(table / f"rank_{rank}", "is missing")
        paths = numbered(ranks[rank], r"(?:sparse_)?block_([0-9]+)(?:_bin|_txt)?\.gz")
        for number in range(BLOCKS):
            if number not in paths:
                raise damaged(ranks[rank] / f"block_{number}.gz", "is missing")
        found += [Block(path, rank, number) for number, path in paths.items()]
    return found


@contextmanager
def unzipped(path: Location) -> Iterator[gzip.GzipFile]:
    with reading(path), files.open_input(path) as raw:
        try:
            yield gzip.GzipFile(fileobj=raw, mode="rb")
        except EOFError:
            raise damaged(path, "is cut off") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise damaged(path, f"isn't sound gzip ({error})") from None


@contextmanager
def zipped(path: Location) -> Iterator[gzip.GzipFile]:
    """With no name or time in the file, so equal rows give equal bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.create(path) as raw, gzip.GzipFile("", "wb", 1, raw, mtime=0) as file:
        yield file
