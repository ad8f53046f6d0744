"""Reading a later day's data under a run's stored schema."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from sparseloom.checkpoint.files import Location
from sparseloom.data import order
from sparseloom.data.joins import SideFile
from sparseloom.data.schema import Schema
from sparseloom.data.shelf import Shelf
from sparseloom.data.source import Source
from sparseloom.data.spool import Spool
from sparseloom.training.job import Job
from sparseloom.training.progress import Progress
from sparseloom.training.roles import options_of


@contextmanager
def more_data(
    job: Job, schema: Schema, data: Any, folder: Location, progress: Progress
) -> Iterator[tuple[Source, Shelf]]:
    """Further data for a run, such as a later day's, under its settled job and stored schema. There is no new survey.

    Every row is checked first, and bad ones are reported or skipped. The shelf may be empty. Any temporary copy is in
    `folder` until the block ends, and may be there beside that of `Intake.survey`.
    """
    source = Source(data, options_of(job)._replace(known=schema.columns))
    schema.for_training(source)
    window_rows = None if job.no_shuffle else order.window_rows(len(schema.features))
    with closing(Spool(folder, progress.reading, shared=job.distributed, name=".spool-more")) as spool:
        shelf = Shelf.of(source, schema.columns, spool, window_rows)
        if job.on_bad_rows == "skip":
            shelf = shelf.sifted(source, schema.columns)
        else:
            deque((schema.encode(chunk, source.locate) for chunk in shelf.scan(lambda: schema.columns)), maxlen=0)
        source.report()
        yield source, shelf


def rejoined(schema: Schema, job: Job) -> Schema:
    """With the joined files as they are now, since new keys arrive with new days."""
    sides, joins = [SideFile(each, options_of(job)) for each in job.join], []
    for old in schema.joins:
        names = {name.casefold() for name in old.columns}
        alike = [side for side in sides if side.key.casefold() == old.key.casefold()]
        side = max(alike, key=lambda each: len(names & {name.casefold() for name in each.columns}))
        joins.append(side.read(old.columns, old.rules)[0].model_copy(update={"key": old.key}))
    return Schema(**{**dict(schema), "joins": joins})
