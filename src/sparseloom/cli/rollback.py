"""`sparseloom rollback`."""

from typing import Annotated

import typer

from sparseloom.notices import printable


def rollback(
    checkpoint: Annotated[
        str,
        typer.Argument(
            metavar="DIR[@WHEN]", help="A folder, and a step, day or id. Default: the model published before."
        ),
    ],
) -> None:
    """Make a checkpoint the one that is resumed, scored and served. Nothing is deleted."""
    from sparseloom.report.reporter import rewrite_after_rollback
    from sparseloom.tools import rollback as tool

    manifest, undone, _ = tool.rollback(checkpoint, then=rewrite_after_rollback)
    day = f", the end of {manifest.day}" if manifest.day else ""
    outcome = f"Went back to {manifest.id}: step {manifest.step:,}{day}. Undone: {', '.join(undone) or 'nothing'}."
    print(printable(outcome))
