"""`sparseloom inspect`."""

import json
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any

import typer

from sparseloom.cli.options import AsJson, Saved
from sparseloom.notices import printable


def inspect(
    run: Saved,
    as_json: AsJson = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check every file of every checkpoint.")] = False,
) -> None:
    """Describe the best checkpoint of a run or a saved store, or else its latest, without loading it."""
    from sparseloom.tools.summary import summarise

    summary = summarise(run, verify)
    if as_json:
        print(json.dumps(summary))
        return
    tables, dense, checkpoints, days = (summary.pop(key, []) for key in ("tables", "dense", "checkpoints", "days"))
    summary["published"] = "yes" if summary["published"] else "no"
    for key, value in summary.items():
        print(printable(f"{key.replace('_', ' '):16}{value}"))
    _print_table(
        ["table", "rows", "dim", "bytes", "waiting", "shows: half", "90%", "all", "optimizer"],
        [
            [name, each["rows"], each["dim"], each["bytes"], each.get("waiting", ""), *_spread(each), _optimizer(each)]
            for name, each in tables.items()
        ],
    )
    _print_table(
        ["dense", "shape", "optimizer"],
        [[name, " x ".join(map(str, each["shape"])), _optimizer(each)] for name, each in dense.items()],
    )
    _print_table(
        ["day", "files", "rows", "evicted", "scores before training"],
        [[each["day"], each["file_count"], each["rows"], each["evicted"], _scores(each)] for each in days[-14:]],
    )
    _print_table(
        ["checkpoint", "step", "day", "kind", ""],
        [
            [each["id"], each["step"], each["day"] or "", "increment" if each["base"] else "full", _marks(each)]
            for each in checkpoints
        ],
    )


def _optimizer(entry: dict[str, Any]) -> str:
    return "frozen" if entry.get("frozen") else str(entry["optimizer"]["name"])


def _marks(checkpoint: dict[str, Any]) -> str:
    return ", ".join(mark for mark in ("latest", "best", "undone") if checkpoint[mark])


def _scores(day: dict[str, Any]) -> str:
    shown = {key: value for key, value in day["scores"].items() if isinstance(value, float)}
    return "skipped" if day["skipped"] else "  ".join(f"{key} {value:.4g}" for key, value in shown.items())


def _spread(table: dict[str, Any]) -> list[str]:
    """Bounds on the shows of some shares of the rows."""
    running = list(zip(table["shows"], accumulate(table["shows"].values()), strict=True))
    return [next((bound for bound, rows in running if rows >= share * table["rows"]), "") for share in (0.5, 0.9, 1)]


def _cell(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _print_table(titles: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """The first and last columns are text, and the rest are aligned as numbers."""
    if rows:
        cells = [list(map(_cell, row)) for row in (titles, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        print()
        for first, *middle, last in cells:
            aligned = (cell.rjust(width) for cell, width in zip(middle, widths[1:], strict=False))
            print("  ".join([first.ljust(widths[0]), *aligned, last]).rstrip())
