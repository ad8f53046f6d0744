"""`sparseloom tune`. Its other flags are those of `train`."""

import sys
from typing import Annotated, Any

import typer

from sparseloom.cli import exits
from sparseloom.cli.job_flags import job_flags
from sparseloom.cli.options import option, switch
from sparseloom.cli.train import check_valid_has_one_path


def tune(
    context: typer.Context,
    data: Annotated[
        list[str] | None,
        typer.Argument(metavar="DATA...", help="Files, folders or globs, in any format that peek shows, or -."),
    ] = None,
    out: Annotated[
        str | None, option("DIR", "The folder for the best run. The same command with the same folder resumes.")
    ] = None,
    trials: Annotated[int | None, option("N", "How many settings to try in all. Default: 20.")] = None,
    max_crosses: Annotated[int | None, option("N", "The most crosses to propose, or 0 for none. Default: 8.")] = None,
    config: Annotated[str | None, option("FILE", "A TOML file with these options as keys. Flags override it.")] = None,
    valid: Annotated[list[str] | None, option("DATA", "Validation data, in place of a held-out share.")] = None,
    quiet: Annotated[bool, switch("--quiet", "Show no progress.")] = False,
) -> None:
    """Search for the best model, dim, rates, penalty and crosses. Any flag of train that is given is held fixed."""
    check_valid_has_one_path(sys.argv, data or [])

    from sparseloom.config.command import merge_options

    own = {"data": data or None, "valid": valid or None, "out": out, "trials": trials, "max_crosses": max_crosses}
    options = merge_options(config, {**job_flags(context), **own})
    with exits.on_rank_zero(options, options.get("out"), may_be_new=True):
        from sparseloom.data.pipes import options_with_pipes

        _tune(options_with_pipes(options), quiet)


def _tune(options: dict[str, Any], quiet: bool) -> None:
    from sparseloom.fs.files import locate
    from sparseloom.notices import printable
    from sparseloom.report.trials import as_flags
    from sparseloom.runtime.metrics import format_scores
    from sparseloom.tuning.search import run_search

    log = run_search(options, quiet)
    best = log.best
    assert best is not None
    folder = locate(options["out"])

    print(f"The best of {len(log.finished)} trial(s) is number {best.number}: {printable(as_flags(best.settings))}")
    print(f"The model is in {options['out']}. To train it again, give train --config {folder / 'settings.toml'}.")
    if not log.flags.get("no_report"):
        print(f"Its report, with the trials, is {folder / 'report.html'}.")
    first = log.trials[0]
    if first.state == "complete" and first != best:
        print(f"Validation of train's defaults: {format_scores(first.scores)}")
    print(f"Best validation: {format_scores(best.scores)}")
