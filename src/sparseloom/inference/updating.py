"""`Model.update`: further steps on a model in memory, of which all are taken or none."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from sparseloom.arrays import Ids
from sparseloom.config import schedules
from sparseloom.config.job import Job
from sparseloom.config.resolved import InputConfig, ModelConfig, SamplingConfig, StepConfig
from sparseloom.data import indexing, sampler
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples
from sparseloom.data.source import Source
from sparseloom.data.spill import Spill
from sparseloom.errors import InputError, NonFiniteError
from sparseloom.models.catalog import ModelFn
from sparseloom.runtime import factory
from sparseloom.store.backend import Backend
from sparseloom.store.local import LocalBackend
from sparseloom.store.spec import WIDE
from sparseloom.store.store import backend_of
from sparseloom.store.undo import undone_on_error
from sparseloom.training import refit
from sparseloom.training.history import Event
from sparseloom.training.runner import LocalRunner
from sparseloom.training.scoring import Scorer
from sparseloom.training.segment import TrainingSegment
from sparseloom.training.state import RunState
from sparseloom.training.step import TrainStep, check_not_diverged
from sparseloom.training.two_tower_run import examiner_of


@contextmanager
def examples_of(source: Source, schema: Schema, skips_bad_rows: bool) -> Iterator[AllExamples]:
    """Yield a source's examples by number. Any temporary copy of them lasts until the block ends."""
    with closing(Spill(Path(tempfile.gettempdir()))) as spill:
        dataset = indexing.index(source, schema.columns, spill, sampler.window_rows(len(schema.features)))
        if skips_bad_rows:
            dataset = dataset.without_bad_rows(schema.columns)
        if not len(dataset):
            raise source.no_rows_error()
        source.report()
        yield AllExamples(dataset, schema)


def update(
    scorer: Scorer,
    state: RunState,
    model_fn: ModelFn | None,
    examples: AllExamples,
    epochs: int,
    lr_factor: float | None,
) -> Event:
    """Train the scorer's rows on some examples, and return the event for the history. An error leaves no trace."""
    backend = backend_of(scorer.store)
    assert isinstance(backend, LocalBackend)
    job = _with_rates(refit.job_in_force(scorer.job, state.position), lr_factor, backend.step)
    if job.counts and epochs > 1:
        raise InputError("epochs must be 1 for a model with counts, which would otherwise hold the rows' own labels.")

    config = _model_config(job, scorer.schema, backend)
    touched = _ids_in_large_tables(examples, config.inputs, backend)
    segment = TrainingSegment.of_day(SamplingConfig.of(job), examples.schema, examples.dataset, f"step {backend.step}")
    train_step = TrainStep(StepConfig.of(job, scorer.schema), factory.on_cpu(config, model_fn), backend)
    try:
        with undone_on_error(backend, touched):
            loss = _take_steps(train_step, segment, backend.step, epochs)
            sample = examiner_of(scorer, state).examine(segment.sanity_sample)
            check_not_diverged(sample.estimate.loss, sample.mean_abs_output)
    except NonFiniteError as error:
        raise NonFiniteError(
            f"The update diverged, so the model is as it was. {error} Check the rows, or lower lr_factor."
        ) from None
    return {"kind": "update", "step": backend.step, "loss": loss, "examples": epochs * len(examples.dataset)}


def _take_steps(train_step: TrainStep, segment: TrainingSegment, first_step: int, epochs: int) -> float:
    """Return the mean loss."""
    assert segment.sampler is not None
    last_step = first_step + epochs * segment.sampler.steps_per_epoch
    total_loss = 0.0
    num_examples = 0
    with closing(LocalRunner(train_step, segment, first_step, first_step)) as runner:
        for _ in range(first_step, last_step):
            result = runner.take(last_step)
            total_loss += result.loss * result.examples
            num_examples += result.examples
    return float(total_loss) / max(num_examples, 1)


def _with_rates(job: Job, lr_factor: float | None, step: int) -> Job:
    """Return the job with a constant factor in place of its schedules, or refuse schedules that have run out."""
    if lr_factor is not None:
        return schedules.held_at(job, lr_factor)
    spent = schedules.spent(job, step)
    if spent:
        raise InputError(
            f"The model's {spent[0]} has fallen to 0, so an update would learn nothing. Give the share of the first "
            "learning rates to go on with, as in lr_factor=0.1."
        )
    return job


def _model_config(job: Job, schema: Schema, backend: Backend) -> ModelConfig:
    """Return the job's model, with the tables frozen that are so in the store now."""
    config = ModelConfig.of(job, schema)
    specs = backend.specs
    tables = {name: replace(table, frozen=specs[name].frozen) for name, table in config.inputs.tables.items()}
    return replace(config, device="cpu", inputs=replace(config.inputs, tables=tables))


def _ids_in_large_tables(examples: AllExamples, inputs: InputConfig, backend: Backend) -> Mapping[str, Ids]:
    """Return the examples' distinct ids in each table that has more rows than there are examples.

    Every example is encoded for that, so a bad one shows before the model changes.
    """
    names = [feature.name for feature in examples.schema.features]
    table_by_field = {field: inputs.table_of[name] for field, name in enumerate(names) if name in inputs.columns}
    of_counts = {inputs.table_of[name] for name in inputs.columns if name not in names}
    parts: dict[str, list[Ids]] = {
        table: [] for table in set(table_by_field.values()) - of_counts if backend.size(table) > len(examples.dataset)
    }
    for share in examples.shares():
        for chunk in examples.read(share):
            for field, table in table_by_field.items():
                if table in parts:
                    parts[table].append(np.unique(chunk.field(field).ids))

    ids = {table: np.unique(np.concatenate(of_table)) for table, of_table in parts.items()}
    if inputs.wide:
        ids |= {table + WIDE: of_table for table, of_table in ids.items()}
    return ids
