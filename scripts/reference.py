"""A hook for MkDocs that fills in the manual's reference pages, from the command line and the docstrings."""

import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import groupby
from textwrap import dedent
from typing import Any

import typer

import sparseloom as sl
from sparseloom.cli.main import app
from sparseloom.config.reference import list_settings

_MADE_BY_THE_LIBRARY = (sl.Model, sl.Table, sl.DenseParameter)
_SECTION = re.compile(r"^([A-Z]\w+):\n((?:(?: {4}.*)?(?:\n|\Z))+)", re.MULTILINE)
"""A docstring's heading, such as `Args:`, and the indented lines under it."""
_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    writers = {"flags.md": commands_page, "python.md": python_page}
    if page.file.src_uri not in writers:
        return markdown
    return "\n\n".join([markdown, *writers[page.file.src_uri]()])


def commands_page() -> Iterator[str]:
    """Yield the paragraphs for every command. The flags that are a job's settings come last, by topic."""
    settings = list_settings()
    setting_flags = {re.split("[ /]", entry.flag)[0] for entry in settings if entry.flag}
    for name, command in _commands("sparseloom", typer.main.get_command(app)):
        context = command.context_class(command, info_name=name)
        yield f"## {name}"
        yield escape(inspect.cleandoc(command.help or ""), quote=False)
        records = [parameter.get_help_record(context) for parameter in command.get_params(context)]
        rows = [record for record in records if record and record[0] != "--help"]
        if name in ("sparseloom train", "sparseloom tune"):
            yield "Its other flags are the [settings](#settings) below."
            rows = [row for row in rows if row[0].split()[0] not in setting_flags]
        yield _table(["Argument", "Meaning"], [(f"`{usage}`", text) for usage, text in rows])

    yield "## Settings"
    for group, entries in groupby(settings, key=lambda entry: entry.group):
        yield f"### {group}"
        rows = [(f"`{entry.flag or entry.key}`", entry.help, entry.default, entry.resume) for entry in entries]
        yield _table(["Flag or key", "Meaning", "Default", "On a resume"], rows)


def _commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
        return
    for word, subcommand in command.commands.items():
        yield from _commands(f"{name} {word}", subcommand)


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [titles, ["---"] * len(titles), *([_cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    text = "" if value is None else " ".join(str(value).split())
    return text if text.startswith("`") else escape(text, quote=False).replace("|", r"\|")


def python_page() -> Iterator[str]:
    """Yield the paragraphs for every public name."""
    for prefix, module in {"sl": sl, "sl.optim": sl.optim, "sl.init": sl.init, "sl.nn": sl.nn}.items():
        yield f"## {prefix}"
        for name in dir(sl) if module is sl else module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value) or inspect.isclass(value):
                yield f"### {prefix}.{name}"
                yield from _described(name, value)
            if inspect.isclass(value):
                for member_name, member in _members(value).items():
                    yield f"#### {name}.{member_name}"
                    yield from _described(member_name, member)


def _members(kind: type) -> dict[str, Any]:
    """Return the public methods and properties that Sparseloom's own classes give a class."""
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("sparseloom"):
            members |= {name: member for name, member in vars(base).items() if not name.startswith("_")}
    return {
        name: member
        for name, member in members.items()
        if (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__
    }


def _described(name: str, value: Any) -> Iterator[str]:
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if is_error:
        yield f"Derives from {', '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    elif callable(value) and value not in _MADE_BY_THE_LIBRARY:
        parameters = inspect.signature(value).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
        yield _fenced(f"{name}{inspect.Signature(bare)}")
    docstring = inspect.cleandoc(value.__doc__ or "")
    yield _SECTION.sub(_section, _DOCTEST.sub(lambda example: _fenced(example[0]), docstring))


def _section(match: re.Match[str]) -> str:
    title = match[1]
    body = dedent(match[2]).strip()
    if title.startswith("Example") and "```" not in body:
        body = _fenced(body)
    elif title in ("Args", "Attributes", "Raises"):
        body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
    return f"**{title}**\n\n{body}\n\n"


def _fenced(code: str) -> str:
    return f"```text\n{code}\n```"
