"""`sparseloom eval` and `sparseloom predict`."""

import json
from typing import Annotated, Any

import typer

from sparseloom.cli.options import AsJson, Data, ListOption, OwnModel, Run, Text, Threads, with_options
from sparseloom.cli.reading import file_options


@with_options(file_options)
def evaluate(
    run: Run,
    data: Data,
    ignore: Annotated[Text, ListOption("COLS", "Score without the model's weight or group column.")] = None,
    as_json: AsJson = False,
    model: OwnModel = None,
    threads: Threads = None,
    **reading: Any,
) -> None:
    """Score a run's best model on labelled data."""
    from sparseloom.api import load
    from sparseloom.runtime.metrics import format_scores

    scores = load(run, model=model, threads=threads).evaluate(data, ignore=ignore or (), **reading)
    print(json.dumps(scores) if as_json else format_scores(scores))


@with_options(file_options)
def predict(
    run: Run,
    data: Data,
    keep: Annotated[Text, ListOption("COLS", "Columns to copy through, such as a key.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a .csv, .tsv, .jsonl, .parquet or .arrow file.")
    ] = None,
    model: OwnModel = None,
    threads: Threads = None,
    **reading: Any,
) -> None:
    """Print one prediction for each row, as CSV in the rows' order."""
    from sparseloom.api import load
    from sparseloom.config.values import split_commas
    from sparseloom.data.predictions import PredictionWriter

    writer = PredictionWriter(out, inputs=data)
    loaded, kept = load(run, model=model, threads=threads), split_commas(keep or "")
    writer.write(loaded._predictions(data, kept, reading), loaded.labels, kept)
