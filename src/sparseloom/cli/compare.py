"""`sparseloom compare`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparseloom.cli import exits
from sparseloom.cli.grid import print_grid
from sparseloom.cli.options import AsJson, IncludeSeen, OwnModel, Report, Threads, join_repeats, option
from sparseloom.cli.score import Engine, Shards, Top, Workers, reading_options
from sparseloom.notices import printable

if TYPE_CHECKING:
    from sparseloom.report.comparison import Curve

_MOST_SETTINGS = 40
_POINTS = 5

Runs = Annotated[list[str], typer.Argument(metavar="DIR...", help="Runs, or DIR@STEP or @DAY. The first is the base.")]


def compare(
    context: typer.Context,
    runs: Runs,
    data: Annotated[list[str] | None, option("DATA", "Labelled rows to score them all on. May be repeated.")] = None,
    ignore: Annotated[list[str] | None, option("COLS", "Score without these weight or group columns.")] = None,
    top: Top = None,
    include_seen: IncludeSeen = False,
    report: Report = None,
    as_json: AsJson = False,
    model: OwnModel = None,
    threads: Threads = None,
    workers: Workers = None,
    shards: Shards = None,
    engine: Engine = None,
) -> None:
    """Show how runs differ in settings and curves, and with --data, whether their scores differ by more than noise."""
    options = reading_options(context, workers=workers, shards=shards, engine=engine)
    with exits.on_rank_zero(options, runs[0]):
        from sparseloom import api
        from sparseloom.data.pipes import with_pipes

        comparison = api.compare(
            runs,
            with_pipes(data) if data else None,
            ignore=join_repeats(ignore) or (),
            top=top,
            include_seen=include_seen,
            report=report,
            model=model,
            threads=threads,
            **options,
        )
        if as_json:
            print(json.dumps(comparison))
        else:
            _print(comparison)


def _print(comparison: dict[str, Any]) -> None:
    from sparseloom.report.comparison import curves, setting_text, verdicts
    from sparseloom.report.explanations import shortened

    names = [shortened(run["run"]) for run in comparison["runs"]]
    settings = [[shortened(name), *map(setting_text, values), ""] for name, values in comparison["settings"].items()]
    print(f"{len(settings):,} setting(s) differ.")
    print_grid(["setting", *names, ""], settings[:_MOST_SETTINGS])
    if len(settings) > _MOST_SETTINGS:
        print(f"And {len(settings) - _MOST_SETTINGS:,} more, which --json and --report have.")

    for curve in curves(comparison):
        print_grid([curve.title, *names, ""], _curve_lines(curve))

    first, *others = comparison["runs"]
    for run, difference, verdict in zip(others, comparison["differences"], verdicts(comparison), strict=False):
        lines = []
        for metric, gap in difference["metrics"].items():
            scores = [f"{each['scores'][metric]:.5g}" for each in (first, run)]
            margin = "" if gap["margin"] is None else f"{gap['margin']:.2g}"
            lines.append([metric, *scores, f"{gap['difference']:+.3g}", margin, gap["verdict"]])
        on = f"on {first['scores']['examples']:,} rows"
        print_grid([on, names[0], shortened(run["run"]), "difference", "noise", ""], lines)
        print(printable(verdict))
    if not comparison["differences"]:
        print("\nTo learn whether one is really better, give rows that none was trained on, as --data.")


def _curve_lines(curve: "Curve") -> list[list[str]]:
    """Return a few places on a curve, with each run's last, and the runs' values there."""
    import numpy as np

    start = max(points[0][0] for points in curve.by_run if points)
    places = sorted({x for points in curve.by_run for x, _ in points if x >= start})
    chosen = {places[index] for index in np.linspace(0, len(places) - 1, _POINTS).round().astype(int)}
    lines = []
    for x in sorted(chosen | {points[-1][0] for points in curve.by_run if points}):
        cells = []
        for points in curve.by_run:
            is_known = x in dict(points) if curve.days else bool(points) and points[0][0] <= x <= points[-1][0]
            cells.append(f"{np.interp(x, *np.transpose(points)):.4f}" if is_known else "")
        lines.append([curve.days[int(x)] if curve.days else f"step {int(x):,}", *cells, ""])
    return lines
