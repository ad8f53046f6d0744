"""`sparseloom inspect`."""

import json
from typing import Annotated, Any, TypeAlias

from sparseloom.cli.grid import print_grid
from sparseloom.cli.options import AsJson, Saved, switch
from sparseloom.notices import printable

_Entry: TypeAlias = dict[str, Any]
"""A table, a dense parameter, a day or a checkpoint, as `inspect --json` has it."""

_DAYS_SHOWN = 14


def inspect(
    run: Saved,
    as_json: AsJson = False,
    verify: Annotated[bool, switch("--verify", "Check every file of every checkpoint.")] = False,
) -> None:
    """Describe the best checkpoint of a run or a saved store, or else its latest, without loading it."""
    from sparseloom.tools.summary import summarise

    summary = summarise(run, verify)
    if as_json:
        print(json.dumps(summary))
        return

    summary["published"] = "yes" if summary["published"] else "no"
    for key, value in summary.items():
        if key not in ("tables", "dense", "days", "checkpoints"):
            print(printable(f"{key.replace('_', ' '):16}{value}"))
    print_grid(
        ["table", "rows", "dim", "bytes", "waiting", "shows: half", "90%", "all", "optimizer"],
        [_table_line(name, table) for name, table in summary["tables"].items()],
    )
    print_grid(
        ["dense", "shape", "optimizer"],
        [_dense_line(name, parameter) for name, parameter in summary["dense"].items()],
    )
    print_grid(
        ["day", "files", "rows", "evicted", "scores before training"],
        [_day_line(day) for day in summary.get("days", [])[-_DAYS_SHOWN:]],
    )
    print_grid(
        ["checkpoint", "step", "day", "kind", ""],
        [_checkpoint_line(checkpoint) for checkpoint in summary.get("checkpoints", [])],
    )


def _table_line(name: str, table: _Entry) -> list[Any]:
    shows = [_bound_on_shows(table, share) for share in (0.5, 0.9, 1)]
    return [name, table["rows"], table["dim"], table["bytes"], table.get("waiting", ""), *shows, _optimizer(table)]


def _bound_on_shows(table: _Entry, share: float) -> str:
    """Return the lowest bound in the table's histogram of shows that this share of its rows is within."""
    rows_within = 0
    for bound, rows in table["shows"].items():
        rows_within += rows
        if rows_within >= share * table["rows"]:
            return str(bound)
    return ""


def _dense_line(name: str, parameter: _Entry) -> list[Any]:
    return [name, " x ".join(map(str, parameter["shape"])), _optimizer(parameter)]


def _optimizer(entry: _Entry) -> str:
    return "frozen" if entry.get("frozen") else str(entry["optimizer"]["name"])


def _day_line(day: _Entry) -> list[Any]:
    scores = "  ".join(f"{name} {value:.4g}" for name, value in day["scores"].items() if isinstance(value, float))
    return [day["day"], day["file_count"], day["rows"], day["evicted"], "skipped" if day["skipped"] else scores]


def _checkpoint_line(checkpoint: _Entry) -> list[Any]:
    kind = "increment" if checkpoint["base"] else "full"
    marks = ", ".join(mark for mark in ("latest", "best", "undone") if checkpoint[mark])
    return [checkpoint["id"], checkpoint["step"], checkpoint["day"] or "", kind, marks]
