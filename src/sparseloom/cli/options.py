"""What commands share in declaring their options."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Text = str | None
Whole = int | None
Real = float | None
Flag = bool | None
Command = Callable[..., None]

Run = Annotated[str, typer.Argument(metavar="DIR", help="The run's folder. DIR@STEP, @DAY or @ID picks a model.")]
Saved = Annotated[str, typer.Argument(metavar="DIR", help="A run or a saved store. DIR@STEP, @DAY or @ID picks one.")]
Data = Annotated[list[str], typer.Argument(metavar="DATA...", help="Files, folders or globs.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
OwnModel = Annotated[
    str | None, typer.Option(metavar="pkg.module:function", help="If the run had a model of your own.")
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Default: all cores.")]


def option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text, show_default=False)


def with_options(*groups: Command) -> Callable[[Command], Command]:
    """Give a command the parameters of other functions as well, in place of its `**flags`."""

    def extend(command: Command) -> Command:
        everything = [each for source in (command, *groups) for each in inspect.signature(source).parameters.values()]
        named = [each.replace(kind=each.KEYWORD_ONLY) for each in everything if each.kind != each.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in named}
        return command

    return extend
