"""How a job's files are opened."""

from typing import NamedTuple

from sparseloom.config.job import Job
from sparseloom.data.formats.options import Options
from sparseloom.data.join_files import parse_join


class SequenceFlag(NamedTuple):
    """One way to read a `--sequence COLUMN:TABLE`."""

    column: str
    table: str
    """Empty if it names none."""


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


def _named_columns(job: Job) -> list[str]:
    """Return every column that a setting names. A file's columns then take these spellings."""
    names = [*job.label, *job.labels, job.weight, job.group, *(job.features or ()), *job.ignore, *job.columns]
    names += job.column_names or ()
    names += [*job.categorical, *job.numeric, *job.multi, *job.weighted, *job.fold]
    names += [job.time, *job.text, *job.vector, *job.position, *(name for cross in job.cross for name in cross)]
    names += [reading.column for text in job.sequence for reading in sequence_readings(text)]
    names += [parse_join(join).key for join in job.join]
    return [name for name in names if name]
