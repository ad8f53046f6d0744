"""`sparseloom eval` and `sparseloom predict`."""

import json
from contextlib import closing
from typing import Annotated, Any

import typer

from sparseloom.cli import exits
from sparseloom.cli.grid import print_grid
from sparseloom.cli.job_flags import job_flags
from sparseloom.cli.options import (
    AsJson,
    Data,
    IncludeSeen,
    OutFile,
    OwnModel,
    Report,
    Run,
    Threads,
    join_repeats,
    option,
    switch,
)
from sparseloom.errors import InputError
from sparseloom.notices import printable

_MOST_COLUMNS_LISTED = 50
_BAR_WIDTH = 30

Top = Annotated[int | None, option("K", "For a two-tower model, the length of a list. Default: 10.")]
Workers = Annotated[int | None, option("N", "Read and score in this many processes. The result is the same.")]
Shards = Annotated[int | None, option("N", "Hold the tables in this many processes.")]
Engine = Annotated[str | None, option("NAME", "Who starts the processes, as for train.")]
MaxRestarts = Annotated[int | None, option("N", "How often to recover from a lost process, as for train.")]
Timeout = Annotated[float | None, option("S", "A process silent for this long is lost, as for train.")]


def evaluate(
    context: typer.Context,
    run: Run,
    data: Data,
    ignore: Annotated[list[str] | None, option("COLS", "Score without the model's weight or group column.")] = None,
    top: Top = None,
    include_seen: IncludeSeen = False,
    by: Annotated[
        list[str] | None, option("COLS", "Also score each segment of these columns, features or not.")
    ] = None,
    segments: Annotated[int | None, option("N", "How many of a column's values --by lists. Default: 50.")] = None,
    importance: Annotated[bool, switch("--importance", "Show the rise in loss when each column is shuffled.")] = False,
    report: Report = None,
    as_json: AsJson = False,
    model: OwnModel = None,
    threads: Threads = None,
    workers: Workers = None,
    shards: Shards = None,
    engine: Engine = None,
    max_restarts: MaxRestarts = None,
    timeout: Timeout = None,
) -> None:
    """Score a run's best model on labelled data, or a two-tower model on events."""
    options = reading_options(context, engine=engine, max_restarts=max_restarts, timeout=timeout)
    with exits.on_rank_zero(options, run):
        from sparseloom.api import load
        from sparseloom.data.pipes import with_pipes

        trained = load(run, model=model, threads=threads, workers=workers, shards=shards, engine=engine)
        result = trained.evaluate(
            with_pipes(data),
            ignore=join_repeats(ignore) or (),
            top=top,
            include_seen=include_seen,
            by=join_repeats(by) or (),
            segments=segments,
            importance=importance,
            report=report,
            **options,
        )
        if as_json:
            print(json.dumps(result))
        else:
            _print_evaluation(result)


def _print_evaluation(result: dict[str, Any]) -> None:
    from sparseloom.report.explanations import explanations_of, format_score, shortened
    from sparseloom.runtime.metrics import format_scores

    scores, importance, _, tables = explanations_of(result)
    print(printable(format_scores(scores)))

    lines = [
        [shortened(line.column), f"{line.rise:.5f}", f"{line.error:.5f}", "#" * round(_BAR_WIDTH * line.share)]
        for line in importance[:_MOST_COLUMNS_LISTED]
    ]
    print_grid(["shuffled", "rise in loss", "standard error", ""], lines)
    if len(importance) > len(lines):
        print(f"And {len(importance) - len(lines):,} more columns, which --json and --report have.")

    for table in tables:
        rows = [[line.name, line.examples, *map(format_score, line.scores), ""] for line in table.lines]
        print_grid([table.column, "examples", *table.metrics, ""], rows)


def predict(
    context: typer.Context,
    run: Run,
    data: Data,
    keep: Annotated[list[str] | None, option("COLS", "Columns to copy through, such as a key.")] = None,
    explain: Annotated[bool, switch("--explain", "Add each column's contribution to the score.")] = False,
    unknown: Annotated[bool, switch("--unknown", "Name each row's columns whose ids the model lacks.")] = False,
    out: OutFile = None,
    report: Report = None,
    model: OwnModel = None,
    threads: Threads = None,
    workers: Workers = None,
    shards: Shards = None,
    engine: Engine = None,
    max_restarts: MaxRestarts = None,
    timeout: Timeout = None,
) -> None:
    """Print one prediction for each row, as CSV in the rows' order."""
    if report is not None and not explain:
        raise InputError("--report draws each column's contribution, so give --explain too.")
    options = reading_options(context, engine=engine, max_restarts=max_restarts, timeout=timeout)
    with exits.on_rank_zero(options, run):
        from sparseloom.api import load
        from sparseloom.config.values import split_commas
        from sparseloom.data.pipes import with_pipes
        from sparseloom.data.predictions import PredictionWriter, as_tables
        from sparseloom.inference.explaining.contributions import Contributions
        from sparseloom.inference.explaining.report_file import ReportFile
        from sparseloom.inference.model import scorer_of
        from sparseloom.training.scoring import AddedColumns, fields_of

        writer = PredictionWriter(out, inputs=data)
        report_file = None if report is None else ReportFile(report)
        trained = load(run, model=model, threads=threads, workers=workers, shards=shards, engine=engine)
        scorer = scorer_of(trained)
        writer.spare_data_of(scorer.state.model_dump(include={"paths", "job"}))
        kept_columns = split_commas(join_repeats(keep) or "")
        contributions = Contributions(scorer.schema)
        added: list[AddedColumns] = [contributions] if explain else []
        if unknown:
            from sparseloom.inference.unknown_column import UnknownColumn

            added.append(UnknownColumn())
        with closing(scorer.predict(with_pipes(data), kept_columns, options, added)) as predictions:
            tables = as_tables(predictions, trained.labels, kept_columns, fields_of(added))
            if report_file is None:
                writer.write_tables(tables)
                return

            from sparseloom.report.contributions import ContributionsPage

            page = ContributionsPage(contributions, kept_columns)
            writer.write_tables(page.passing(tables))
            report_file.write(page.render())


def reading_options(context: typer.Context, **layout: Any) -> dict[str, Any]:
    """Return the flags that were given for reading the data, and these, as Python's keywords."""
    return job_flags(context) | {name: value for name, value in layout.items() if value is not None}
