"""A daily run's older days. Every manifest has the recent ones, and these pages hold the rest.

    run/history/2026-01-09-5f393ce3.json     {"days": [...], "validations": [...], "stamps": {...}, "before": NAME}

A manifest names its newest page, and each page the one before it. A name is the page's first day and a digest, so a
backfill's pages leave those of the published model as they are. No model needs them, so a copy of a checkpoint works
without them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from sparseloom import notices
from sparseloom.errors import reading, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

Page = dict[str, Any]

FOLDER = "history"

_KEYS = {"days", "validations", "stamps"}
_NAME = re.compile(r"\w[\w-]*")
_DIGEST_LENGTH = 8


def add_page(folder: Location, page: Page, before: str | None) -> str:
    """Write the page that follows the one named `before`, and return its name. The run's folder must be locked."""
    page = page | {"before": before}
    digest = files.checksum(json.dumps(page).encode())
    name = f"{page['days'][0]['day']}-{digest[:_DIGEST_LENGTH]}"
    write_page(folder, name, page)
    return name


def write_page(folder: Location, name: str, page: Page) -> None:
    """Write one of the pages of a run's folder, which must be locked."""
    path = _path_of(folder, name)
    with writing(str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replace(path) as file:
            file.write(json.dumps(page).encode())


def pages_back_from(folder: Location, name: str | None) -> Iterator[tuple[str, Page]]:
    """Yield a page and those before it, each with its name, or as far as the folder has them."""
    seen = set()
    while name is not None:
        name = str(name)
        page = _read(folder, name) if name not in seen else None
        if page is None:
            notices.warn(
                f"The page {name} of {folder / FOLDER} is missing or damaged, so the run's days up to there can't be "
                "listed or checked."
            )
            return
        yield name, page
        seen.add(name)
        name = page.get("before")


def all_pages(folder: Location) -> Iterator[tuple[str, Page]]:
    """Yield every readable page of a run's folder with its name, also those that a rollback has left."""
    with reading(str(folder / FOLDER)):
        names = [path.name.removesuffix(".json") for path in files.children(folder / FOLDER)]
    for name in names:
        page = _read(folder, name)
        if page is not None:
            yield name, page


def copy_pages(origin: Location, last_page: str | None, folder: Location) -> None:
    """Give a copy of a run's checkpoint the pages behind it. Its folder must be locked."""
    for name, page in pages_back_from(origin, last_page):
        write_page(folder, name, page)


def last_page_of(run: dict[str, Any] | None) -> str | None:
    """Return the newest page behind a manifest's `run`."""
    return run["archive"]["last_page"] if run and run.get("archive") else None


def _read(folder: Location, name: str) -> Page | None:
    if not _NAME.fullmatch(name):
        return None
    path = _path_of(folder, name)
    with reading(str(path)):
        if not path.exists():
            return None
        text = path.read_bytes()
    try:
        page = json.loads(text)
    except ValueError:
        return None
    return page if isinstance(page, dict) and page.keys() >= _KEYS else None


def _path_of(folder: Location, name: str) -> Location:
    return folder / FOLDER / f"{name}.json"
