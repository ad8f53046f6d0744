"""`sparseloom forget`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from sparseloom.cli.options import AsJson, option
from sparseloom.notices import printable

if TYPE_CHECKING:
    from sparseloom.forgetting.erase import Erasure

_MOST_LISTED = 20


def forget(
    saved: Annotated[str, typer.Argument(metavar="DIR", help="A run or a saved store.")],
    ids: Annotated[str, typer.Argument(metavar="IDS", help="A file with an id a line, or - for standard input.")],
    column: Annotated[str, option("COL", "The column that has these ids, or a saved store's table.")],
    encoding: Annotated[str | None, option("NAME", "Of the file, such as utf-8 or gbk. Default: by content.")] = None,
    as_json: AsJson = False,
) -> None:
    """Erase people from a run, in place, and from every checkpoint that it keeps."""
    from sparseloom.forgetting import id_lists
    from sparseloom.forgetting.erase import erase

    erasure = erase(saved, column, id_lists.from_file(ids, column, encoding))
    if as_json:
        print(json.dumps(asdict(erasure), default=str))
    else:
        print("\n".join(map(printable, _summary(erasure, saved, column))))


def _summary(erasure: "Erasure", saved: str, column: str) -> list[str]:
    num_ids = erasure.erased + len(erasure.not_found)
    lines = [
        f'Erased {erasure.erased:,} of {num_ids:,} id(s) of "{column}" from {saved}, '
        f"and rewrote {erasure.checkpoints:,} checkpoint(s)."
    ]
    width = max(map(len, erasure.places), default=0)
    lines += [f"  {place:{width}}  {count:,} id(s)" for place, count in erasure.places.items()]

    if erasure.not_found:
        listed = ", ".join(f'"{name}"' for name in erasure.not_found[:_MOST_LISTED])
        num_unlisted = len(erasure.not_found) - _MOST_LISTED
        more = f" and {num_unlisted:,} more, which --json lists" if num_unlisted > 0 else ""
        lines.append(f"Not found: {listed}{more}.")
    return lines
