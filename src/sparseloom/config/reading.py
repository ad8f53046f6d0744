"""How a job's files are opened."""

from typing import NamedTuple

from sparseloom.config.job import Job
from sparseloom.data.formats.options import Options
from sparseloom.data.join_files import parse_join
from sparseloom.errors import InputError


class SequenceFlag(NamedTuple):
    """One way to read a `--sequence COLUMN:TABLE`."""

    column: str
    table: str
    """Empty if it names none."""


class HistoryFlag(NamedTuple):
    """The columns of a `--history ITEM:USER`."""

    item: str
    user: str


def reader_options(job: Job) -> Options:
    """Return the options with which a job's files are opened."""
    return Options(
        format=job.format,
        names=job.column_names,
        known=_named_columns(job),
        skip_bad_rows=job.on_bad_rows == "skip",
        encoding=job.encoding,
        legacy_encoding=job.legacy_encoding,
        escape=job.escape,
        file_order=job.file_order or "natural",
        int96_unit=job.int96_unit or "us",
    )


def sequence_readings(text: str) -> list[SequenceFlag]:
    """Return each way to read COLUMN or COLUMN:TABLE, with the longest column first. Either name may have colons.

    `a:b:c` may be the column `a:b:c`, the column `a:b` in the table `c`, or the column `a` in the table `b:c`.
    """
    readings = [SequenceFlag(text, "")]
    for position in reversed(range(len(text))):
        if text[position] == ":":
            readings.append(SequenceFlag(text[:position], text[position + 1 :]))
    return readings


def history_flags(job: Job) -> list[HistoryFlag]:
    """Return the job's --history flags. Names may have colons if both have as many, or are its --item and --user."""
    flags: list[HistoryFlag] = []
    for text in job.history:
        parts = text.split(":")
        middle = len(parts) // 2
        flag = HistoryFlag(":".join(parts[:middle]), ":".join(parts[middle:]))
        if job.item and job.user and text == f"{job.item}:{job.user}":
            flag = HistoryFlag(job.item, job.user)
        elif len(parts) % 2 or not all(flag) or flag.item.casefold() == flag.user.casefold():
            raise InputError(f'--history is "{text}". Give two columns, as in --history movie:user.')
        if any(earlier.item.casefold() == flag.item.casefold() for earlier in flags):
            raise InputError(f'--history names "{flag.item}" twice, and there is only one "{flag.item}:history".')
        flags.append(flag)
    return flags


def _named_columns(job: Job) -> list[str]:
    """Return every column that a setting names. A file's columns then take these spellings."""
    names = [*job.label, *job.labels, job.weight, job.group, *(job.features or ()), *job.ignore, *job.columns]
    names += job.column_names or ()
    names += [*job.categorical, *job.numeric, *job.multi, *job.weighted, *job.fold]
    names += [job.time, *job.text, *job.vector, *job.position, *(name for cross in job.cross for name in cross)]
    names += [reading.column for text in job.sequence for reading in sequence_readings(text)]
    names += [job.user, job.item, *job.user_features, *job.item_features]
    names += [name for flag in history_flags(job) for name in flag]
    names += [parse_join(join).key for join in job.join]
    return [name for name in names if name]
