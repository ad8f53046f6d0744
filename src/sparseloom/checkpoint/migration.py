"""Format 1 to format 2, as a manifest is opened. No other code asks for a format's version.

A model goes on reading its input as it was trained to. Format 2 stores those rules as data, and this fills in the ones
that format 1 took for granted.
"""

import base64
from typing import Any

Plain = dict[str, Any]


def migrate(manifest: Plain) -> None:
    """Bring the content of a manifest of format 1 up to format 2, in place."""
    if manifest["run"] is None:
        return
    _migrate_encoding(manifest["run"]["encoding"])
    _migrate_remembered_flags(manifest["run"])
    _migrate_order_of_rows(manifest["run"])
    _migrate_text_files(manifest["run"])


_CELL_RULES = {
    "missing_numbers": ["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"],
    "normalize": False,
    "brackets": "",
}


def _migrate_encoding(encoding: Plain) -> None:
    for column in (*encoding["features"], *encoding["labels"], *encoding["joins"]):
        column["rules"] = dict(_CELL_RULES)
    for join in encoding["joins"]:
        join["table"] = base64.b64decode(join["table"])


def _migrate_remembered_flags(run: Plain) -> None:
    """Format 1 had no --no-require-success, trained on rows that a join missed, and kept no paths but files' names."""
    run["job"]["require_success"] = run["job"].get("require_success") or None
    run["job"]["allow_unmatched"] = bool(run["encoding"]["joins"])
    names = [file["name"] for file in run["valid"]]
    run["paths"] = {"valid": names} if names and names != ["the table"] else {}


def _migrate_order_of_rows(run: Plain) -> None:
    """Format 1 sorted names as text, always scattered its held-out rows, and sized a window by cells alone."""
    cells_per_row = len(run["encoding"]["features"])
    run["job"]["file_order"] = "alphabetical"
    run["job"]["holdout_rows"] = "scattered"
    run["job"]["window_rows"] = min(max((1 << 24) // cells_per_row, 1 << 16), 1 << 20)
    run["job"]["int96_unit"] = "ns"


def _migrate_text_files(run: Plain) -> None:
    """Format 1 took a backslash before a quote for text, and any file that wasn't Unicode for Windows-1252."""
    run["job"]["escape"] = "quote"
    run["job"]["legacy_encoding"] = "cp1252"
