"""`sparseloom export`."""

from typing import Annotated

import typer

from sparseloom.cli.options import OwnModel, Run


def export(
    run: Run,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.", show_default=False)],
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="Of the tables: float32, float16 or int8.")] = "float32",
    model: OwnModel = None,
) -> None:
    """Write a run's best model as ONNX, Parquet and JSON, for serving without Sparseloom."""
    from sparseloom.export import exporter
    from sparseloom.models import catalog

    about = exporter.export(run, out, dtype, None if model is None else catalog.find(model))
    rows = sum(table["rows"] for table in about["tables"].values())
    print(f"Wrote checkpoint {about['checkpoint']} to {out}: {rows:,} rows in {len(about['tables'])} table(s).")
