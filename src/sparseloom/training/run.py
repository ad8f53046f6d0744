"""Setting a run up, new or resumed: read the data, settle the settings, and start the loop."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from sparseloom.checkpoint import files
from sparseloom.checkpoint.folder import Folder
from sparseloom.data.examples import Examples
from sparseloom.data.feed import Feed, OrderedFeed, StreamFeed, encode_all
from sparseloom.data.frame import FrameInput
from sparseloom.data.order import Order
from sparseloom.data.schema import Schema
from sparseloom.data.shelf import Shelf
from sparseloom.data.source import Source
from sparseloom.errors import InputError, writing
from sparseloom.kernels import threads
from sparseloom.models.catalog import Builder
from sparseloom.repro import environment
from sparseloom.store import saving
from sparseloom.store.store import Store
from sparseloom.training import defaults, devices, schedules
from sparseloom.training.intake import Intake
from sparseloom.training.job import Job
from sparseloom.training.learner import Learner
from sparseloom.training.loop import Loop
from sparseloom.training.network import Network, one_torch_thread
from sparseloom.training.progress import Progress
from sparseloom.training.record import Record
from sparseloom.training.steps import OwnSteps, Steps

Rereadable = Callable[[], Iterable[Examples]]


@dataclass(frozen=True)
class Plan:
    """A run that is ready to train, in this process or on any layout, and again after a failure."""

    start: Record
    own: Builder | None
    folder: Folder
    progress: Progress
    feed: Feed
    full_size: int
    """The rows in a batch, unless it is an epoch's last."""
    validation: Rereadable | None
    probe: list[Examples]
    """A few training rows from all over."""
    shelf: Shelf | None
    order: Order | None

    def train(self, store: Store, workers: Callable[[int], Steps] | None = None) -> Record:
        """Train in an empty store from the latest checkpoint, if any. `workers` starts them at a step."""
        record, job, schema = self.start.model_copy(deep=True), self.start.job, self.start.encoding
        if self.folder.head().latest:
            manifest = saving.restore(store._backend, self.folder, "latest")
            record.position = Record.of(manifest, self.folder.path).position
            self.progress.note(f"Resuming from step {manifest.step:,}.")
        learner, step = Learner(job, schema, Network(job, schema, self.own), store), store._backend.step
        steps = workers(step) if workers else OwnSteps(self._trainer(learner, store), self.feed, self.full_size, step)
        length = self.feed.steps_per_epoch
        Loop(record, store, learner, steps, step, length, self.validation, self.probe, self.folder, self.progress).run()
        return record

    def _trainer(self, scorer: Learner, store: Store) -> Learner:
        """Validation is always on the CPU, so it has the same bits here, on a driver without a GPU, and in eval."""
        job, schema = self.start.job, self.start.encoding
        if job.device == "cpu":
            return scorer
        return Learner(job, schema, Network(job, schema, self.own, devices.gpu()), store)


@contextmanager
def plan(job: Job, own: Builder | None, data: Any, valid: Any, folder: Folder, progress: Progress) -> Iterator[Plan]:
    """Holds the folder's lock, and any temporary copy of the data, until the block ends."""
    if job.device == "cuda" and job.engine == "local":
        devices.require_gpu()
    intake = Intake(job, data, valid)
    source, valid_source = intake.source, intake.valid
    with folder.locked(), closing(progress), threads.limit(job.threads), one_torch_thread(), ExitStack() as stack:
        identities = source.identity(), valid_source.identity() if valid_source else []
        previous = _previous(folder, progress)
        if previous:
            previous.check_input(*identities, folder.path)

        streams = (
            job.no_shuffle and job.epochs == 1 and not (job.holdout or job.distributed or schedules.need_span(job))
        )
        found = stack.enter_context(intake.survey(folder.path, progress, streams))
        schema, shelf, window_rows, surveyed_rows = found.schema, found.shelf, found.window_rows, found.surveyed_rows
        rows, unused = None if shelf is None else len(shelf), list(defaults.unused(job))
        job = defaults.resolve(
            found.job, schema, surveyed_rows, rows, valid_source is not None, previous.job if previous else None
        )

        if previous:
            previous.check_settings(job, folder.path)
            schema = previous.encoding
        feed, rows_order, full_size, held_out = _feed(job, schema, source, shelf, window_rows, surveyed_rows)
        validation = _validation(valid_source, schema) if valid_source else held_out
        network = Network(job, schema, own)
        Learner(job, schema, network, Store())  # Tables that can't be made should show before anything starts.
        if previous:
            previous.check_constants(network.constants(), folder.path)

        _write_settings(job, folder, source, valid_source)
        progress.note("\n".join([*found.notes, _summary(job, rows), *unused]))
        data_digests, valid_digests = identities
        start = Record(job=job, encoding=schema, data=data_digests, valid=valid_digests, constants=network.constants())
        examples = [schema.encode(chunk, source.locate) for chunk in found.probe]
        yield Plan(start, own, folder, progress, feed, full_size, validation, examples, shelf, rows_order)


def _previous(folder: Folder, progress: Progress) -> Record | None:
    if folder.head().latest is None:
        return None
    manifest = folder.manifest("latest")
    if changes := environment.changes(manifest.environment):
        progress.note(f"Since this run was saved, {', '.join(changes)}. Its bits may differ from an unbroken run's.")
    return Record.of(manifest, folder.path)


def _feed(
    job: Job, schema: Schema, source: Source, shelf: Shelf | None, window_rows: int, surveyed_rows: int
) -> tuple[Feed, Order | None, int, Rereadable | None]:
    """The feed and its order, the rows in a full batch, and the held-out rows if there are any."""
    assert job.batch_size is not None
    if shelf is None:
        return StreamFeed(source, schema, job.batch_size), None, min(job.batch_size, surveyed_rows), None
    count = min(max(round(job.holdout * len(shelf)), 1), len(shelf) - 1) if job.holdout else 0
    if job.holdout and not count:
        raise InputError(f"{source.name} has too few rows to hold any out. Give --epochs instead.")
    planned = Order(len(shelf), count, job.batch_size, job.slice_size, window_rows, not job.no_shuffle, job.seed)
    feed, rows = OrderedFeed(source.locate, shelf, schema, planned), planned.held_out_rows
    full_size = min(job.batch_size, (surveyed_rows if job.no_shuffle and not count else len(shelf)) - count)

    def held_out() -> Iterator[Examples]:
        return (feed.load(rows[at : at + window_rows]) for at in range(0, count, window_rows))

    in_memory = cache(lambda: list(held_out()))
    return feed, planned, full_size, None if not count else in_memory if count <= window_rows else held_out


def _validation(source: Source, schema: Schema) -> Rereadable:
    schema = schema.for_evaluation(source)
    if not sum(map(len, encode_all(source, schema))):  # A bad row should show now, not at the first validation.
        raise source.empty()
    return lambda: encode_all(source, schema)


def _write_settings(job: Job, folder: Folder, source: Source, valid: Source | None) -> None:
    paths = {
        key: [os.path.abspath(each.name) for each in given.inputs]  # noqa: PTH100 (resolve() would follow links)
        for key, given in (("data", source), ("valid", valid))
        if given and not isinstance(given.inputs[0], FrameInput) and not given.name.startswith(str(folder.scratch))
    }
    path = folder.path / "settings.toml"
    with writing(str(path)), files.replace(path) as file:
        file.write(job.to_toml(paths).encode(errors="replace"))


def _summary(job: Job, rows: int | None) -> str:
    lines = {}
    held_out = f", {100 * job.holdout:.2g}% held out" if job.holdout else ""
    lines["rows"] = "streamed" if rows is None else f"{rows:,}{held_out}"
    lines["model"] = f"{job.model}, dim {job.dim}, batches of {job.batch_size}"
    lines["negatives"] = f"{100 * job.negative_rate:g}% kept; predictions stay calibrated" if job.negative_rate else ""
    return "\n".join(f"{title:12}{text}" for title, text in lines.items() if text)
