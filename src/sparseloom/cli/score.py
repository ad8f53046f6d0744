"""`sparseloom eval` and `sparseloom predict`."""

import json
from typing import Annotated

import typer

from sparseloom.cli.job_flags import job_flags
from sparseloom.cli.options import AsJson, Data, OwnModel, Run, Threads, join_repeats, option


def evaluate(
    context: typer.Context,
    run: Run,
    data: Data,
    ignore: Annotated[list[str] | None, option("COLS", "Score without the model's weight or group column.")] = None,
    as_json: AsJson = False,
    model: OwnModel = None,
    threads: Threads = None,
) -> None:
    """Score a run's best model on labelled data."""
    from sparseloom.api import load
    from sparseloom.runtime.metrics import format_scores

    trained = load(run, model=model, threads=threads)
    scores = trained.evaluate(data, ignore=join_repeats(ignore) or (), **job_flags(context))
    print(json.dumps(scores) if as_json else format_scores(scores))


def predict(
    context: typer.Context,
    run: Run,
    data: Data,
    keep: Annotated[list[str] | None, option("COLS", "Columns to copy through, such as a key.")] = None,
    out: Annotated[str | None, option("FILE", "Write a .csv, .tsv, .jsonl, .parquet or .arrow file.")] = None,
    model: OwnModel = None,
    threads: Threads = None,
) -> None:
    """Print one prediction for each row, as CSV in the rows' order."""
    from sparseloom.api import load
    from sparseloom.config.values import split_commas
    from sparseloom.data.predictions import PredictionWriter
    from sparseloom.training.model import scorer_of

    writer = PredictionWriter(out, inputs=data)
    trained = load(run, model=model, threads=threads)
    scorer = scorer_of(trained)
    writer.spare_data_of(scorer.state.model_dump(include={"paths", "job"}))
    kept_columns = split_commas(join_repeats(keep) or "")
    writer.write(scorer.predict(data, kept_columns, job_flags(context)), trained.labels, kept_columns)
