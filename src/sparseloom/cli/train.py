"""`sparseloom train`."""

import sys
from typing import Annotated, Any

import typer

from sparseloom.cli.daily import daily_options
from sparseloom.cli.options import Flag, ListOption, Real, Text, Whole, option, switch, with_options
from sparseloom.cli.reading import column_options, file_options
from sparseloom.errors import InputError


@with_options(column_options, file_options, daily_options)
def train(
    data: Annotated[
        list[str] | None,
        typer.Argument(metavar="DATA...", help="Files, folders or globs, in any format that peek can show."),
    ] = None,
    out: Annotated[Text, option("DIR", "The run's folder. The same command with the same folder resumes.")] = None,
    config: Annotated[Text, option("FILE", "A TOML file with these options as keys. Flags override it.")] = None,
    unset: Annotated[
        Text, ListOption("NAMES", "Put these options back to their defaults. A resume keeps all that it leaves out.")
    ] = None,
    valid: Annotated[list[str] | None, option("DATA", "Validation data, in place of a held-out share.")] = None,
    model: Annotated[
        Text,
        option(
            "NAME",
            "lr, fm, wide-deep, deepfm (the default), dcnv2, dlrm, din, mmoe (the default for several labels), "
            "or pkg.module:function.",
        ),
    ] = None,
    dim: Annotated[Whole, option("N", "Weights a row. Default: 16, and always 1 for lr.")] = None,
    hidden: Annotated[Text, ListOption("N,N", "The sizes of the model's layers, such as 256,128.")] = None,
    l2: Annotated[Real, option("X", "Each example's penalty on the squares of the rows that it uses.")] = None,
    optimizer: Annotated[
        Text, option("NAME", "For tables: adagrad (the default), adam, ftrl or sgd. Settings may follow: ftrl,l1=0.01.")
    ] = None,
    lr: Annotated[Real, option("X", "The tables' learning rate.")] = None,
    schedule: Annotated[
        Text,
        option("NAME", "For --lr: constant, linear, cosine, exponential or inverse-sqrt, as in cosine,warmup=100."),
    ] = None,
    wide_optimizer: Annotated[Text, option("NAME", "For the wide part of wide-deep. Default: ftrl.")] = None,
    dense_optimizer: Annotated[Text, option("NAME", "For dense parameters. Default: adam.")] = None,
    dense_lr: Annotated[Real, option("X", "The dense parameters' learning rate.")] = None,
    dense_schedule: Annotated[Text, option("NAME", "As --schedule, for --dense-lr.")] = None,
    init_std: Annotated[Real, option("X", "The spread of a new row's weights.")] = None,
    negative_rate: Annotated[
        Real, option("R", "Train on this share of the negatives. Predictions stay calibrated.")
    ] = None,
    epochs: Annotated[Whole, option("N", "Train on every row this many times. Default: stop by validation.")] = None,
    max_steps: Annotated[Whole, option("N", "Stop at this step at the latest.")] = None,
    holdout: Annotated[Real, option("SHARE", "The share of rows to validate on. Default: at most 0.1.")] = None,
    patience: Annotated[Whole, option("N", "Stop after this many validations without a gain.")] = None,
    batch_size: Annotated[Whole, option("N", "Rows a step. Default: 32 to 4096, by the size of the data.")] = None,
    slice_size: Annotated[
        Whole, option("N", "Rows that one thread computes at a time. Default: 512, or 4096 on a GPU.")
    ] = None,
    no_shuffle: Annotated[Flag, switch("--no-shuffle/--shuffle", "Train in the data's own order.")] = None,
    seed: Annotated[Whole, option("N", "Default: 0.")] = None,
    checkpoint_steps: Annotated[Whole, option("N", "Also save every N steps.")] = None,
    checkpoint_secs: Annotated[Real, option("S", "Save every S seconds. Default: 600.")] = None,
    keep: Annotated[Whole, option("N", "Keep the last N checkpoints. Default: 2, or 8 days.")] = None,
    publish_anyway: Annotated[
        Flag,
        switch("--publish-anyway", "Publish a model even though it is clearly worse than a constant, or has no rows."),
    ] = None,
    no_report: Annotated[Flag, switch("--no-report", "Write no report.html or metrics.jsonl.")] = None,
    tensorboard: Annotated[Text, option("DIR", "Also write TensorBoard's events to this local folder.")] = None,
    device: Annotated[Text, option("NAME", "Where the dense model trains: cpu (the default) or cuda.")] = None,
    threads: Annotated[Whole, option("N", "Default: all cores. The model is the same for any number.")] = None,
    workers: Annotated[
        Whole, option("N", "Train in this many processes. The model is the same for any number.")
    ] = None,
    shards: Annotated[Whole, option("N", "Hold the tables in this many processes. Likewise.")] = None,
    engine: Annotated[Text, option("NAME", "Who starts them: local (the default), ray or spark.")] = None,
    mode: Annotated[Text, option("MODE", "sync (the default), or async, which never waits and doesn't repeat.")] = None,
    staleness: Annotated[Whole, option("N", "In async mode, the most updates that a gradient may miss.")] = None,
    max_restarts: Annotated[Whole, option("N", "How often to recover from a lost process. Default: 5.")] = None,
    timeout: Annotated[Real, option("S", "A process silent for this long is lost. Default: 30.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
    **shared: Any,
) -> None:
    """Train a model, or resume its run. COLS are column names joined by commas, and repeats of such a flag add up."""
    given = {**locals(), **shared}
    flags = {key: value for key, value in given.items() if key not in ("config", "quiet", "shared") and value != []}

    _check_valid_has_one_path(sys.argv, data or [])

    from sparseloom.api import _fit
    from sparseloom.config.job import merge_options
    from sparseloom.fs.files import locate
    from sparseloom.runtime.metrics import format_scores

    settings = merge_options(config, flags)
    record = _fit(settings, quiet)[0]
    position = record.position
    print(f"Trained on {position.examples:,} examples. The model is in {settings['out']}.")
    if not record.job.no_report:
        print(f"Its report is {locate(settings['out']) / 'report.html'}.")
    if position.chosen:
        title = "Validation" if record.job.days else "Best validation"
        print(f"{title}, at step {position.chosen.step:,}: {format_scores(position.chosen.scores)}")


def _check_valid_has_one_path(arguments: list[str], data: list[str]) -> None:
    """The shell makes `--valid days/*` one path for the flag and the rest for training."""
    for at, argument in enumerate(arguments[:-2]):
        if argument == "--valid" and arguments[at + 2] in data[1:]:
            raise InputError(
                f"--valid takes one path, so {arguments[at + 2]} would be trained on. Put a glob in quotes, give a "
                "folder, or repeat --valid."
            )
