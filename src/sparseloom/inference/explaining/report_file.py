"""The page that --report names. Nothing is written to the run, so it may be read-only or being trained."""

import os

from sparseloom.data import output_checks
from sparseloom.errors import InputError, writing
from sparseloom.fs import files


class ReportFile:
    """A file that appears only when it is whole. A wrong place is refused before any work is done."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = files.locate(path)
        if not self._path.name.lower().endswith((".html", ".htm")):  # So that no data can be written over.
            raise InputError(f"--report names {self._path}, but it writes a web page. Give a name that ends in .html.")
        with writing(str(self._path)):
            if self._path.is_dir():
                raise InputError(f"{self._path} is a folder. Name a file in --report.")
            output_checks.require_outside_checkpoints(self._path, "--report")
            self._path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, page: str) -> None:
        with writing(str(self._path)), files.replace(self._path) as file:
            file.write(page.encode(errors="replace"))
