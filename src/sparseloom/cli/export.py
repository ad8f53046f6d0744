"""`sparseloom export`."""

from typing import Annotated

import typer

from sparseloom.cli.options import OwnModel, Run, option


def export(
    run: Run,
    out: Annotated[str, option("DIR", "A new or empty folder.")],
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="Of the tables: float32, float16 or int8.")] = "float32",
    model: OwnModel = None,
) -> None:
    """Write a run's best model as ONNX, Parquet and JSON, or a two-tower model's items' vectors as Parquet."""
    from sparseloom.export import exporter
    from sparseloom.models import catalog

    model_fn = None if model is None else catalog.find(model)
    description = exporter.export(run, out, dtype, model_fn)
    if "items" in description:
        content = f"the vectors of {description['items']['rows']:,} items"
    else:
        tables = description["tables"].values()
        content = f"{sum(table['rows'] for table in tables):,} rows in {len(tables)} table(s)"
    print(f"Wrote checkpoint {description['checkpoint']} to {out}: {content}.")
