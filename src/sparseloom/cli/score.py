"""`sparseloom eval` and `sparseloom predict`."""

import json
from typing import Annotated

import typer

from sparseloom.cli.options import AsJson, Data, Run
from sparseloom.cli.reading import Columns, Decimal, Format, OnBadRows

OwnModel = Annotated[
    str | None, typer.Option(metavar="pkg.module:function", help="If the run had a model of your own.")
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Default: all cores.")]


def evaluate(
    run: Run,
    data: Data,
    as_json: AsJson = False,
    model: OwnModel = None,
    threads: Threads = None,
    format: Format = None,
    columns: Columns = None,
    on_bad_rows: OnBadRows = None,
    decimal: Decimal = None,
) -> None:
    """Score a run's best model on labelled data."""
    from sparseloom.api import load
    from sparseloom.training.metrics import format_scores

    reading = {"format": format, "columns": columns, "on_bad_rows": on_bad_rows, "decimal": decimal}
    scores = load(run, model=model, threads=threads).evaluate(data, **reading)
    print(json.dumps(scores) if as_json else format_scores(scores))


def predict(
    run: Run,
    data: Data,
    keep: Annotated[str, typer.Option(metavar="COLS", help="Columns to copy through, such as a key.")] = "",
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write a .parquet or CSV file instead.")] = None,
    model: OwnModel = None,
    threads: Threads = None,
    format: Format = None,
    columns: Columns = None,
    on_bad_rows: OnBadRows = None,
    decimal: Decimal = None,
) -> None:
    """Print one prediction for each row, as CSV in the rows' order."""
    from sparseloom.api import load
    from sparseloom.data.output import write_predictions

    loaded, kept = load(run, model=model, threads=threads), [name.strip() for name in keep.split(",") if name.strip()]
    reading = {"format": format, "columns": columns, "on_bad_rows": on_bad_rows, "decimal": decimal}
    write_predictions(loaded._predictions(data, kept, **reading), loaded.labels, kept, out, inputs=data)
