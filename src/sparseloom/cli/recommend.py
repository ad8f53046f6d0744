"""`sparseloom recommend` and `sparseloom similar`."""

from typing import TYPE_CHECKING, Annotated

import typer

from sparseloom.cli.job_flags import job_flags
from sparseloom.cli.options import Data, IncludeSeen, OutFile, Run, Threads, option
from sparseloom.retrieval import DEFAULT_TOP

if TYPE_CHECKING:
    from sparseloom.data.predictions import PredictionWriter
    from sparseloom.inference.source_scorer import SourceScorer

Top = Annotated[int, typer.Option(metavar="K", help="The length of each list.")]
Allowed = Annotated[
    list[str] | None, option("FILE", "List only these items: the file's item column, or an item a line.")
]
Items = Annotated[list[str], typer.Argument(metavar="ITEM...", help="As they are written in the training data.")]


def recommend(
    context: typer.Context,
    run: Run,
    data: Data,
    top: Top = DEFAULT_TOP,
    include_seen: IncludeSeen = False,
    allowed: Allowed = None,
    out: OutFile = None,
    threads: Threads = None,
) -> None:
    """Print the best items for the user of each row, as CSV. An unknown user gets popular items, marked as such."""
    from sparseloom.data.pipes import with_pipes
    from sparseloom.inference import recommending

    writer, scorer = _prepare(run, top, threads, out, inputs=[*data, *(allowed or ())])
    users = recommending.Paths(with_pipes(data))
    only = recommending.Paths(allowed) if allowed else None
    with scorer.listing("recommend", job_flags(context)) as (recommender, reading):
        lists = recommending.recommend(recommender, users, reading, top=top, allowed=only, include_seen=include_seen)
        writer.write_tables(lists)


def similar(
    run: Run,
    items: Items,
    top: Top = DEFAULT_TOP,
    allowed: Allowed = None,
    out: OutFile = None,
    threads: Threads = None,
) -> None:
    """Print the items that are most like each of these, as CSV."""
    from sparseloom.inference import recommending

    writer, scorer = _prepare(run, top, threads, out, inputs=allowed or [])
    only = recommending.Paths(allowed) if allowed else None
    with scorer.listing("similar", {}) as (recommender, reading):
        writer.write_tables(recommending.similar(recommender, items, reading, top=top, allowed=only))


def _prepare(
    run: str, top: int, threads: int | None, out: str | None, inputs: list[str]
) -> tuple["PredictionWriter", "SourceScorer"]:
    """Check the flags, and open the model."""
    from sparseloom.api import load
    from sparseloom.data.predictions import PredictionWriter
    from sparseloom.inference.model import scorer_of
    from sparseloom.store.settings import check_int

    check_int("--top", top, 1, 2**63)
    writer = PredictionWriter(out, inputs)
    scorer = scorer_of(load(run, threads=threads))
    writer.spare_data_of(scorer.state.model_dump(include={"paths", "job"}))
    return writer, scorer
