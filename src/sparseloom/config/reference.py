"""The settings as the manual's reference lists them."""

from typing import Any, NamedTuple

from pydantic import BaseModel

from sparseloom.config.about import Group
from sparseloom.config.job import SETTINGS, ColumnSettings, Job, LabelSettings, dashed, flag_of


class Entry(NamedTuple):
    """One setting in the reference."""

    group: str
    key: str
    """Its name in a config. Python's keyword has underscores for the dashes."""
    flag: str | None
    """With its metavar, as in `--dim N`. None if it has no flag."""
    help: str
    default: Any
    """None if it is off or chosen from the data. The help then says which."""
    resume: str | None
    """When a resume may change it. None for a key of a section."""


def list_settings() -> list[Entry]:
    """Return every setting in the order of `train --help`, followed by the keys of a config's sections."""
    entries = [_job_entry(name) for group in Group for name in SETTINGS if SETTINGS[name].group is group]
    entries += _section_entries("[columns.NAME]", ColumnSettings)
    entries += _section_entries("[labels.NAME]", LabelSettings)
    return entries


def _job_entry(name: str) -> Entry:
    about = SETTINGS[name]
    default = Job.model_fields[name].default
    usage = f"{flag_of(name)} {about.metavar or ''}".strip()
    return Entry(
        group=about.group.value,
        key=dashed(name),
        flag=usage if about.has_flag else None,
        help=about.help,
        default=None if default is False or default in ((), {}) else default,
        resume=about.resume.value,
    )


def _section_entries(title: str, section: type[BaseModel]) -> list[Entry]:
    return [
        Entry(
            group=title, key=dashed(name), flag=None, help=field.description or "", default=field.default, resume=None
        )
        for name, field in section.model_fields.items()
    ]
