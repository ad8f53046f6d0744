"""What commands share in declaring their options."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, NamedTuple, get_args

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


class ListOption(NamedTuple):
    """An option that takes values joined by commas, and may be repeated. The command gets them all as one text."""

    metavar: str
    help: str


def with_options(*groups: Command) -> Callable[[Command], Command]:
    """Give a command the parameters of other functions in place of its `**flags`, and make each `ListOption` work."""

    def extend(command: Command) -> Command:
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for source in (command, *groups)
            for parameter in inspect.signature(source).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        lists = [parameter.name for parameter in parameters if _list_option(parameter)]

        @wraps(command)
        def extended(**arguments: Any) -> None:
            for name in lists:
                arguments[name] = ",".join(arguments[name]) if arguments[name] else None
            command(**arguments)

        declared = [_as_typer_takes_it(parameter) for parameter in parameters]
        extended.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
        extended.__annotations__ = {parameter.name: parameter.annotation for parameter in declared}
        return extended

    return extend


def _list_option(parameter: inspect.Parameter) -> ListOption | None:
    return next((each for each in get_args(parameter.annotation) if isinstance(each, ListOption)), None)


def _as_typer_takes_it(parameter: inspect.Parameter) -> inspect.Parameter:
    listed = _list_option(parameter)
    if listed is None:
        return parameter
    return parameter.replace(annotation=Annotated[list[str] | None, option(listed.metavar, listed.help)])
