"""`sparseloom peek`."""

from typing import TYPE_CHECKING, Annotated

import typer

from sparseloom.cli.job_flags import job_flags
from sparseloom.cli.options import Data, option

if TYPE_CHECKING:
    from sparseloom.training.inputs.preview import Column


def peek(
    context: typer.Context,
    data: Data,
    rows: Annotated[int, typer.Option(metavar="N", min=0, max=1000, help="How many rows to show.")] = 3,
    config: Annotated[str | None, option("FILE", "A job's TOML file, as for train.")] = None,
) -> None:
    """Show the format, each column's role with its reason, and the first rows, as train would read them."""
    from sparseloom.config.command import merge_options, settings_among
    from sparseloom.config.job import Job
    from sparseloom.data.pipes import with_pipes
    from sparseloom.training.inputs.preview import preview

    options = merge_options(config, job_flags(context))
    shown = preview(Job.of(settings_among(options)), with_pipes(data), rows)

    for title, text in shown.facts.items():
        print(f"{title:8}{text}")
    print()
    _print_columns(shown.columns)
    for notice in shown.notices:
        print(notice)


def _print_columns(columns: "list[Column]") -> None:
    """Print a line for each of the data's columns, and for each feature that is made from them."""
    rows = [f"row {number + 1}" for number in range(len(columns[0].cells))]
    lines = [["column", "role", *rows, "why", "override"]]
    lines += [[name, choice.role, *cells, choice.reason, choice.override] for name, choice, cells in columns]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for cells in lines:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
