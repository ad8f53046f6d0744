"""The options of `train` for a model that goes on for years."""

from typing import Annotated

from sparseloom.cli.options import Flag, ListOption, Real, Text, Whole, option, switch


def daily_options(
    days: Annotated[Text, option("FIRST..LAST", "Train day by day, on paths that hold {day}, and {hour} too.")] = None,
    skip_days: Annotated[Text, ListOption("DAYS", "Pass over these days or ranges, joined by commas.")] = None,
    skip_missing: Annotated[Flag, switch("--skip-missing", "Pass over days that have no files.")] = None,
    require_success: Annotated[
        Flag,
        switch(
            "--require-success/--no-require-success",
            "Whether a day waits for its _SUCCESS file. Default: if the day before had one.",
        ),
    ] = None,
    ignore_changed_days: Annotated[
        Flag, switch("--ignore-changed-days", "Go on although earlier days have files that weren't trained on.")
    ] = None,
    decay: Annotated[Real, option("X", "What a day multiplies show and click counts by. Default: 0.98.")] = None,
    average: Annotated[Flag, switch("--average", "Keep those counts as moving averages of daily rates.")] = None,
    min_show: Annotated[Real, option("X", "After each day, evict rows with a lower show.")] = None,
    max_idle_days: Annotated[Real, option("N", "After each day, evict rows that have been idle for longer.")] = None,
    evict_both: Annotated[Flag, switch("--evict-both/--evict-either", "Evict only rows that fail both tests.")] = None,
    admit_after: Annotated[Whole, option("N", "Give an id a row only at its Nth occurrence.")] = None,
    max_rows: Annotated[Whole, option("N", "The most rows in each table. The least shown go first.")] = None,
    dtype: Annotated[Text, option("TYPE", "Of the tables' weights: float32 (the default) or float16.")] = None,
    counts: Annotated[Text, ListOption("COLS", "Also learn from these columns' show and click counts.")] = None,
    frozen: Annotated[Text, ListOption("COLS", "Leave these columns' tables as they are.")] = None,
    init_from: Annotated[Text, option("DIR", "Start from another run's model, matching tables by name.")] = None,
) -> None:
    """See `with_options`."""
