"""`sparseloom train`. Its other flags are the fields of `Job`, in `config/job.py`."""

import signal
import sys
from typing import Annotated, Any

import typer

from sparseloom.cli import exits
from sparseloom.cli.job_flags import job_flags
from sparseloom.cli.options import option, switch
from sparseloom.errors import InputError


def train(
    context: typer.Context,
    data: Annotated[
        list[str] | None,
        typer.Argument(metavar="DATA...", help="Files, folders or globs, in any format that peek shows, or -."),
    ] = None,
    out: Annotated[
        str | None, option("DIR", "The run's folder. The same command with the same folder resumes.")
    ] = None,
    config: Annotated[str | None, option("FILE", "A TOML file with these options as keys. Flags override it.")] = None,
    valid: Annotated[
        list[str] | None,
        option("DATA", "Validation data, in place of a held-out share. With --days, it may hold {day}."),
    ] = None,
    quiet: Annotated[bool, switch("--quiet", "Show no progress.")] = False,
) -> None:
    """Train a model, or resume its run. COLS are column names joined by commas, and repeats of such a flag add up."""
    check_valid_has_one_path(sys.argv, data or [])

    from sparseloom.config.command import merge_options

    options = merge_options(config, {**job_flags(context), "data": data or None, "valid": valid or None, "out": out})
    with exits.on_rank_zero(options, options.get("out"), may_be_new=True):
        from sparseloom.data.pipes import options_with_pipes

        _train(options_with_pipes(options), quiet)


def _train(options: dict[str, Any], quiet: bool) -> None:
    from sparseloom.api import run_command
    from sparseloom.config.command import TrainCommand
    from sparseloom.fs.files import locate
    from sparseloom.runtime.metrics import format_scores

    command = TrainCommand.of(options)
    try:
        state = run_command(command, quiet)
    except SystemExit as stop:
        if not (command.flags.follow and stop.code == 128 + signal.SIGTERM):  # That is how a follower is meant to end.
            raise
        print(f"Stopped following. The same command goes on with {command.out}.")
        return

    print(f"Trained on {state.position.examples:,} examples. The model is in {command.out}.")
    if not state.job.no_report:
        print(f"Its report is {locate(command.out) / 'report.html'}.")
    validation = state.position.chosen
    if validation is not None:
        title = "Validation" if state.job.days else "Best validation"
        if state.position.refit:
            title += " of the first fit, before the refit"
        print(f"{title}, at step {validation.step:,}: {format_scores(validation.scores)}")


def check_valid_has_one_path(arguments: list[str], data: list[str]) -> None:
    """Refuse `--valid days/*`, which the shell makes one path for the flag and the rest for training."""
    for argument, after_its_value in zip(arguments, arguments[2:], strict=False):
        if argument == "--valid" and after_its_value in data[1:]:
            raise InputError(
                f"--valid takes one path, so {after_its_value} would be trained on. Put a glob in quotes, give a "
                "folder, or repeat --valid."
            )
