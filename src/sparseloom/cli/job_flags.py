"""The flags that are generated from the fields of `Job`.

A command gets them by being registered with one of the classes at the end, and reads them with `job_flags(context)`.
The fields are loaded only when that command is run or asked for its help, which keeps `sparseloom --help` quick.
"""

import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, get_args, get_origin

import typer
import typer.main
from typer.core import TyperCommand

from sparseloom.cli.options import join_repeats, option

_CONTEXT_KEY = "sparseloom.job_flags"


class _Flag(NamedTuple):
    keyword: str
    heading: str
    annotation: Any
    """The parameter's type and option, as Typer takes them."""
    joins_repeats: bool


def job_flags(context: typer.Context) -> dict[str, Any]:
    """Return the job's flags that were given, as Python's keywords: `--lr 0.05` is `{"lr": 0.05}`."""
    flags: dict[str, Any] = context.meta[_CONTEXT_KEY]
    return flags


class _CommandWithJobFlags(TyperCommand):
    """A command that has flags of `Job` after its function's own parameters, and lists them by topic."""

    groups: ClassVar[tuple[str, ...] | None]
    """The names of the `Group`s whose flags it has, or None for all."""
    _params: list[Any]
    _has_job_flags: bool

    @property
    def params(self) -> list[Any]:
        """The command's parameters. It is always the same list, since Click appends to it."""
        if not self._has_job_flags:
            self._params += self._flag_params()
            self._has_job_flags = True
        return self._params

    @params.setter
    def params(self, params: list[Any]) -> None:
        self._params = params
        self._has_job_flags = False

    @cached_property
    def _flags(self) -> dict[str, _Flag]:
        return {flag.keyword: flag for flag in _declared_flags(self.groups)}

    def _flag_params(self) -> list[Any]:
        """Return Typer's parameter for each flag. It makes them only from a function's signature."""

        def takes_the_flags() -> None: ...

        parameters = [
            inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag.annotation)
            for keyword, flag in self._flags.items()
        ]
        takes_the_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        takes_the_flags.__annotations__ = {keyword: flag.annotation for keyword, flag in self._flags.items()}
        app = typer.Typer(add_completion=False)
        app.command()(takes_the_flags)
        return list(typer.main.get_command(app).params)

    def invoke(self, ctx: Any) -> Any:
        """Set the job's flags aside for `job_flags`, and call the function with its own parameters."""
        given = {}
        for keyword, flag in self._flags.items():
            value = ctx.params.pop(keyword)
            if value is None or value in ((), []):
                continue
            given[keyword] = join_repeats(value) if flag.joins_repeats else value
        ctx.meta[_CONTEXT_KEY] = given
        return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for param in self.get_params(ctx):
            if param.name in self._flags:
                heading = self._flags[param.name].heading
            elif param.param_type_name == "argument":
                heading = "Arguments"
            else:
                heading = "Options"
            line = param.get_help_record(ctx)
            if line is not None:
                sections.setdefault(heading, []).append(line)

        for heading, lines in sections.items():
            with formatter.section(heading):
                formatter.write_dl(lines)


def _declared_flags(group_names: tuple[str, ...] | None) -> Iterator[_Flag]:
    """Yield a flag for each field of these groups, in the order of the help."""
    from sparseloom.config.about import Group
    from sparseloom.config.job import SETTINGS, Job, flag_of, keyword_of

    groups = list(Group) if group_names is None else [Group[name] for name in group_names]
    for group in groups:
        for name, about in SETTINGS.items():
            if about.group is not group or not about.has_flag:
                continue
            value_type = _value_type(Job.model_fields[name].annotation)
            yield _Flag(
                keyword=keyword_of(name),
                heading=group.value,
                annotation=Annotated[value_type | None, option(about.metavar, about.help, flag=flag_of(name))],
                joins_repeats=value_type == list[str] and about.splits_commas,
            )


def _value_type(annotation: Any) -> Any:
    """Return the type that Typer is to parse a field's flag as. All further checks are `Job`'s."""
    if annotation in (bool, int, float):
        return annotation
    origin = get_origin(annotation)
    if origin is tuple:
        return list[str]
    is_optional = type(None) in get_args(annotation)
    if origin is Annotated or is_optional:
        return _value_type(get_args(annotation)[0])
    return str


class WithAllFlags(_CommandWithJobFlags):
    """For `train`."""

    groups = None


class WithDataFlags(_CommandWithJobFlags):
    """For `peek`, which reads files and gives their columns roles."""

    groups = ("LABELS", "FEATURES", "FILES")


class WithFileFlags(_CommandWithJobFlags):
    """For `eval` and `predict`, whose files may be saved otherwise than training's were."""

    groups = ("FILES",)
