"""`sparseloom diff`."""

import json
from dataclasses import asdict
from typing import Any

import typer

from sparseloom.cli.options import AsJson, Saved
from sparseloom.notices import printable


def diff(first: Saved, second: Saved, as_json: AsJson = False) -> None:
    """Say whether two runs are identical, bit for bit, and exit 0; or how they differ, and exit 1."""
    from sparseloom.store.spec import describe
    from sparseloom.tools import diff as tool

    found = tool.diff(first, second)
    lines = [
        f"identical: {found.fingerprints[0]}" if found.identical else "different: " + " and ".join(found.fingerprints)
    ]
    for kind, pairs in (("setting", found.settings), ("version", found.versions)):
        lines += [f"{kind} {name}: {_shown(a)} and {_shown(b)}" for name, (a, b) in pairs.items()]
    if found.encoding:
        lines.append(f"They read data differently, in their {', '.join(found.encoding)}.")
    if found.parted_at is not None:
        agreed = f"; they agree up to step {found.agreed_to:,}" if found.agreed_to else ""
        lines.append(f"The losses first differ at logged step {found.parted_at:,}{agreed}.")
    elif found.agreed_to and not found.identical:
        lines.append(f"The losses agree at every step that both logged, up to step {found.agreed_to:,}.")
    for name, table in found.tables.items():
        counts = {
            "differ": table.changed,
            "only in the first": table.only_first,
            "only in the second": table.only_second,
        }
        parts = [f"{count:,} rows {what}" for what, count in counts.items() if count] or ["only in one, and empty"]
        parts += [f"weights by up to {table.largest:.3g}"] * bool(table.largest)
        parts += [f"ids such as {', '.join(map(str, table.ids))}"] * bool(table.ids)
        lines.append(f"{describe(name)}: {'; '.join(parts)}")
    print(json.dumps(asdict(found)) if as_json else "\n".join(map(printable, lines)))
    raise typer.Exit(0 if found.identical else 1)


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) < 100 else text[:97] + "..."
