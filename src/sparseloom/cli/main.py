"""The `sparseloom` command."""

from typing import Annotated

import typer

from sparseloom.cli import (
    compare,
    compile,
    demo,
    diff,
    exits,
    export,
    forget,
    inspect,
    peek,
    process,
    recommend,
    rollback,
    score,
    serve,
    shard,
    table,
    tensornet,
    train,
    tune,
)
from sparseloom.cli.job_flags import WithAllFlags, WithDataFlags, WithFileFlags
from sparseloom.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("demo")(demo.demo)
app.command("peek", cls=WithDataFlags)(peek.peek)
app.command("train", cls=WithAllFlags)(train.train)
app.command("tune", cls=WithAllFlags)(tune.tune)
app.command("eval", cls=WithFileFlags)(score.evaluate)
app.command("predict", cls=WithFileFlags)(score.predict)
app.command("recommend", cls=WithFileFlags)(recommend.recommend)
app.command("similar")(recommend.similar)
app.command("serve")(serve.serve)
app.command("export")(export.export)
app.command("inspect")(inspect.inspect)
app.command("compare", cls=WithFileFlags)(compare.compare)
app.command("diff")(diff.diff)
app.command("rollback")(rollback.rollback)
app.command("forget")(forget.forget)
app.add_typer(table.app, name="table")
app.add_typer(tensornet.app, name="tensornet")
app.command("shard")(shard.shard)
app.command("compile")(compile.compile_kernels)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sparseloom {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train click-through and recommendation models on the logs that you have."""


def main() -> None:
    """Run the command line. A mistake that the user can mend is one line on standard error, with no traceback."""
    process.take_over()
    with exits.reporting_errors():
        app(prog_name="sparseloom")
