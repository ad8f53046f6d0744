"""`sparseloom diff`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

from sparseloom.cli.options import AsJson, Saved
from sparseloom.notices import printable

if TYPE_CHECKING:
    from sparseloom.tools.diff import Difference, TableDifference

_LONGEST_VALUE = 100


def diff(first: Saved, second: Saved, as_json: AsJson = False) -> None:
    """Say whether two runs are identical, bit for bit, and exit 0; or how they differ, and exit 1."""
    from sparseloom.tools import diff as tool

    difference = tool.diff(first, second)
    if as_json:
        print(json.dumps(asdict(difference)))
    else:
        for line in _lines(difference):
            print(printable(line))
    raise typer.Exit(0 if difference.identical else 1)


def _lines(difference: "Difference") -> Iterator[str]:
    from sparseloom.store.spec import describe

    if difference.identical:
        yield f"identical: {difference.fingerprints[0]}"
    else:
        yield "different: " + " and ".join(difference.fingerprints)

    for kind, pairs in (("setting", difference.settings), ("version", difference.versions)):
        for name, (first, second) in pairs.items():
            yield f"{kind} {name}: {_shown(first)} and {_shown(second)}"
    if difference.encoding:
        yield f"They read data differently, in their {', '.join(difference.encoding)}."

    if difference.parted_at is not None:
        agreed = f"; they agree up to step {difference.agreed_to:,}" if difference.agreed_to else ""
        yield f"The losses first differ at logged step {difference.parted_at:,}{agreed}."
    elif difference.agreed_to and not difference.identical:
        yield f"The losses agree at every step that both logged, up to step {difference.agreed_to:,}."

    for name, table in difference.tables.items():
        yield f"{describe(name)}: {'; '.join(_table_phrases(table))}"


def _table_phrases(table: "TableDifference") -> list[str]:
    counts = {"differ": table.changed, "only in the first": table.only_first, "only in the second": table.only_second}
    phrases = [f"{count:,} rows {what}" for what, count in counts.items() if count]
    if not phrases:
        phrases.append("only in one, and empty")
    if table.largest:
        phrases.append(f"weights by up to {table.largest:.3g}")
    if table.ids:
        phrases.append(f"ids such as {', '.join(map(str, table.ids))}")
    return phrases


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) < _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
