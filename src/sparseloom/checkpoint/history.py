"""A daily run's older days. Every manifest has the recent ones, and these pages hold the rest, each written once.

    run/history/000000.json     {"days": [...], "validations": [...], "stamps": {...}}

A manifest says how many pages lie behind it. No model needs them, so a copy of a checkpoint works without them.
"""

import json
from collections.abc import Iterator
from typing import Any

from sparseloom import notices
from sparseloom.errors import reading, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

Page = dict[str, Any]

FOLDER = "history"

_KEYS = {"days", "validations", "stamps"}


def write_page(folder: Location, number: int, page: Page) -> None:
    """Write one of the pages of a run's folder, which must be locked."""
    path = _path_of(folder, number)
    with writing(str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replace(path) as file:
            file.write(json.dumps(page).encode())


def pages_back_from(folder: Location, num_pages: int) -> Iterator[Page]:
    """Yield a run's pages from the newest to the oldest, or as far as the folder has them."""
    for number in reversed(range(num_pages)):
        path = _path_of(folder, number)
        with reading(str(path)):
            page = _parse(path.read_bytes()) if path.exists() else None
        if page is None:
            notices.warn(f"{path} is missing or damaged, so the run's days up to there can't be listed or checked.")
            return
        yield page


def all_pages(folder: Location) -> Iterator[tuple[int, Page]]:
    """Yield every readable page of a run's folder with its number, also those that a rollback has left."""
    with reading(str(folder / FOLDER)):
        for path in files.children(folder / FOLDER):
            number = path.name.removesuffix(".json")
            page = _parse(path.read_bytes()) if number.isdecimal() else None
            if page is not None:
                yield int(number), page


def copy_pages(origin: Location, num_pages: int, folder: Location) -> None:
    """Give a copy of a run's checkpoint the pages behind it. Its folder must be locked."""
    for number, page in zip(reversed(range(num_pages)), pages_back_from(origin, num_pages), strict=False):
        write_page(folder, number, page)


def count_pages(run: dict[str, Any] | None) -> int:
    """Return how many pages lie behind a manifest's `run`."""
    return run["archive"]["pages"] if run and run.get("archive") else 0


def _parse(text: bytes) -> Page | None:
    try:
        page = json.loads(text)
    except ValueError:
        return None
    return page if isinstance(page, dict) and page.keys() >= _KEYS else None


def _path_of(folder: Location, number: int) -> Location:
    return folder / FOLDER / f"{number:06d}.json"
