"""Folders whose log, and not their listing, says which rows they hold: Delta Lake, Iceberg and Hudi tables.

Such a folder keeps the files of earlier versions, so reading all of them would bring back deleted rows.
"""

from collections.abc import Iterable
from contextlib import suppress

from sparseloom.data.formats.delta import DeltaLog, lineage
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.fs.files import Location

_DELTA, _HUDI, _ICEBERG = "_delta_log", ".hoodie", "metadata"
_ICEBERG_FILES = (".metadata.json", ".metadata.json.gz", "version-hint.text")


class TableFinder:
    """Finds the table that a path belongs to, and refuses the formats that can't be read."""

    def __init__(self) -> None:
        self._logs: dict[Location, DeltaLog | None] = {}

    def at(self, folder: Location, children: Iterable[Location]) -> DeltaLog | None:
        """Return the log of the table whose own folder this is."""
        marks = {child.name for child in children} & {_DELTA, _HUDI, _ICEBERG}
        if not marks:
            return None
        folder = folder.resolve()
        if folder not in self._logs:
            self._logs[folder] = _open(folder, marks)
        return self._logs[folder]

    def above(self, path: Location) -> DeltaLog | None:
        """Return the log of the nearest table that holds this path, which has no links among its folders."""
        for folder in lineage(path if path.is_dir() else path.parent):
            if folder not in self._logs:
                self._logs[folder] = _open(folder, _marks_in(folder))
            if log := self._logs[folder]:
                return log
        return None


def _marks_in(folder: Location) -> set[str]:
    # A user's rights may end below this folder, as with a prefix on S3.
    with suppress(PermissionError):
        return {name for name in (_DELTA, _HUDI, _ICEBERG) if (folder / name).is_dir()}
    return set()


def _open(folder: Location, marks: set[str]) -> DeltaLog | None:
    if _DELTA in marks:  # First, as a Delta Lake table may also keep the others' metadata.
        return DeltaLog(folder)
    if _HUDI in marks:
        raise _unsupported(folder, "Hudi")
    if _ICEBERG in marks and any(each.name.endswith(_ICEBERG_FILES) for each in files.children(folder / _ICEBERG)):
        raise _unsupported(folder, "Iceberg")
    return None


def _unsupported(folder: Location, table_format: str) -> InputError:
    return InputError(
        f"{folder} is an Apache {table_format} table, whose files also hold rows that were deleted or replaced. Export "
        "it as Parquet into another folder, or in Python pass its rows as a frame."
    )
