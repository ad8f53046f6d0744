"""`sparseloom peek`."""

from typing import Annotated, Any

import typer

from sparseloom.cli.options import Data, Text, option, with_options
from sparseloom.cli.reading import column_options, file_options


@with_options(column_options, file_options)
def peek(
    data: Data,
    rows: Annotated[int, typer.Option(metavar="N", min=0, max=1000, help="How many rows to show.")] = 3,
    config: Annotated[Text, option("FILE", "A job's TOML file, as for train.")] = None,
    **shared: Any,
) -> None:
    """Show the format, the columns, their roles and the first rows, as train would read them."""
    from sparseloom.config.job import Job, merge_options
    from sparseloom.training.preview import preview

    settings = merge_options(config, {key: value for key, value in shared.items() if value != []})
    found = preview(Job.of({k: v for k, v in settings.items() if k not in ("data", "valid", "out")}), data, rows)
    header = ["column", "role", *(f"row {number}" for number in range(1, len(found.columns[0]) - 1))]
    widths = [max(map(len, cells)) for cells in zip(header, *found.columns, strict=True)]
    table = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in (header, *found.columns))
    print(*(f"{title:8}{text}" for title, text in found.facts.items()), "", *table, *found.notices, sep="\n")
