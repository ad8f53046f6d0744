"""The examples that a stretch of steps is taken over: a run's, or one day's."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from sparseloom.arrays import Ints
from sparseloom.config.resolved import SamplingConfig
from sparseloom.data import indexing, spread
from sparseloom.data.contents import contents_of
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.event_buffer import defers_history, window_events
from sparseloom.data.formats.chunks import Chunk, in_parts
from sparseloom.data.loader import DataLoader, SampledLoader, StreamLoader
from sparseloom.data.newest import newest_examples
from sparseloom.data.retrieval import ItemCounts
from sparseloom.data.sampler import BLOCK_ROWS, Sampler, stratified_sample, window_rows, window_rows_with_lists
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples, HeldOut, Sample
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.repro import seeds
from sparseloom.training.inputs.item_counts import item_counts_of
from sparseloom.training.inputs.prepare import PreparedData, sanity_sample

_EXAMPLES_FOR_LIST_LENGTHS = 1 << 14


@dataclass(frozen=True, kw_only=True)
class TrainingSegment:
    """A loader of training batches, with what the trainer and the workers need to know of its examples."""

    loader: DataLoader
    schema: Schema
    """It encodes the examples, and has them in its histories."""
    nominal_batch_size: int
    """The examples in a batch, unless it is an epoch's last."""
    sanity_sample: Sample
    """A few examples from all over, which are scored before each checkpoint."""
    dataset: IndexedDataset | None = None
    """None for a stream."""
    sampler: Sampler | None = None
    """None for a stream."""
    held_out: HeldOut | None = None
    item_counts: ItemCounts | None = None
    """For a two-tower model, of the events that are trained on."""

    @classmethod
    def of_run(cls, config: SamplingConfig, schema: Schema, source: Source, prepared: PreparedData) -> Self:
        """Return the examples of a run without --days, less any that are held out."""
        schema = _as_trained_on(schema)
        dataset = prepared.dataset
        sample = spread.run(_encode_sample, prepared.sanity_sample, schema, source)
        if dataset is None:
            return cls(
                loader=StreamLoader(source, schema, config.batch_size),
                schema=schema,
                nominal_batch_size=min(config.batch_size, prepared.surveyed_rows),
                sanity_sample=sample,
            )

        num_held_out = _num_held_out(config.holdout, dataset, source)
        newest = None
        if schema.retrieval and num_held_out:
            newest = _newest_of_some_users(prepared.newest_examples, num_held_out, config.seed)
        elif config.holds_out_newest and num_held_out:
            newest = newest_examples(dataset, schema, num_held_out)
        window = _window_size(config, schema, dataset, prepared.window_rows)
        sampler = Sampler(
            rows=len(dataset),
            held_out=num_held_out,
            batch_size=config.batch_size,
            slice_size=config.slice_size,
            window_rows=window,
            shuffle=config.shuffle,
            seed=config.seed,
            holds_out_last=config.holds_out_last,
            chosen=newest,
        )
        loader = SampledLoader(source.locate, dataset, schema, sampler)

        num_examples = len(dataset) - num_held_out
        if not config.shuffle and not num_held_out:  # The same run as a stream would know only of these.
            num_examples = prepared.surveyed_rows
        return cls(
            loader=loader,
            schema=schema,
            nominal_batch_size=min(config.batch_size, num_examples),
            sanity_sample=sample,
            dataset=dataset,
            sampler=sampler,
            held_out=HeldOut(dataset, schema, sampler) if num_held_out else None,
            item_counts=item_counts_of(dataset, schema, newest),
        )

    @classmethod
    def of_day(cls, config: SamplingConfig, schema: Schema, dataset: IndexedDataset, day: str) -> Self:
        """Return a day's examples. One counts the same on a day that is shorter than a batch."""
        schema = _as_trained_on(schema)
        seed = int(seeds.stream(config.seed, "day", day))
        sampler = Sampler(
            rows=len(dataset),
            held_out=0,
            batch_size=config.batch_size,
            slice_size=config.slice_size,
            window_rows=_window_size(config, schema, dataset, window_rows(len(schema.features))),
            shuffle=config.shuffle,
            seed=seed,
        )
        return cls(
            loader=SampledLoader(dataset.source.locate, dataset, schema, sampler),
            schema=schema,
            nominal_batch_size=config.batch_size,
            sanity_sample=spread.run(_sample_of_day, dataset, schema, seed),
            dataset=dataset,
            sampler=sampler,
            item_counts=item_counts_of(dataset, schema),
        )

    @property
    def steps_per_epoch(self) -> int:
        """The batches in an epoch. A stream doesn't know."""
        assert self.sampler is not None
        return self.sampler.steps_per_epoch

    def with_held_out(self) -> Self:
        """Return the segment that trains on the held-out examples too."""
        assert self.dataset is not None
        assert self.sampler is not None
        sampler = replace(self.sampler, held_out=0)
        return replace(
            self,
            loader=SampledLoader(self.dataset.source.locate, self.dataset, self.schema, sampler),
            nominal_batch_size=min(sampler.batch_size, len(self.dataset)),
            sampler=sampler,
            held_out=None,
            item_counts=item_counts_of(self.dataset, self.schema),
        )


def _as_trained_on(schema: Schema) -> Schema:
    return schema.with_histories([history.as_trained_on() for history in schema.histories])


@spread.task
def _encode_sample(chunks: list[Chunk], schema: Schema, source: Source) -> Sample:
    return Sample([schema.encode(chunk, source.locate) for chunk in chunks], schema)


@spread.task
def _sample_of_day(dataset: IndexedDataset, schema: Schema, seed: int) -> Sample:
    return _encode_sample(sanity_sample(dataset, len(dataset), schema, seed), schema, dataset.source)


class ValidationData(NamedTuple):
    """The examples of --valid, and their digest."""

    examples: AllExamples
    digest: str


def validation_on(
    source: Source, schema: Schema, skips_bad_rows: bool, copy: IndexedDataset | None = None
) -> ValidationData:
    """Index the --valid data, unless it has a `copy`. It is all read now, so that a bad row shows before training."""
    schema = schema.for_validation(source)
    dataset = indexing.index(source, schema.columns) if copy is None else copy
    if skips_bad_rows:
        dataset = dataset.without_bad_rows(schema.columns)
    if not len(dataset):
        raise source.no_rows_error()
    examples = AllExamples(dataset, schema)
    return ValidationData(examples, contents_of(examples).digest)


def _num_held_out(share: float, dataset: IndexedDataset, source: Source) -> int:
    """Return how many examples --holdout takes. It takes at least one, and leaves at least one."""
    if not share:
        return 0
    count = min(max(round(share * len(dataset)), 1), len(dataset) - 1)
    if not count:
        raise InputError(f"{source.name} has too few rows to hold any out. Give --epochs instead.")
    return count


def _newest_of_some_users(newest: Ints, count: int, seed: int) -> Ints:
    """Return so many of the examples that are a user's newest event, from all over the log."""
    return newest[seeds.one_from_each_stratum(len(newest), count, seeds.stream(seed, "held out"))]


def _window_size(config: SamplingConfig, schema: Schema, dataset: IndexedDataset, usual: int) -> int:
    """Return the examples in a shuffle window. Ids are counted as they are encoded, so it is the same in any format."""
    if config.window_rows is not None:
        return config.window_rows
    if defers_history(schema):
        schema = schema.without_events()
        usual = min(usual, window_events(config.batch_size))
    if all(feature.role in ("categorical", "numeric", "position") for feature in schema.features):
        return usual
    ids_per_example = spread.run(_ids_per_example, dataset, schema, config.seed)
    return window_rows_with_lists(usual, len(dataset), len(schema.features), ids_per_example)


@spread.task
def _ids_per_example(dataset: IndexedDataset, schema: Schema, seed: int) -> float:
    sample = stratified_sample(len(dataset), min(len(dataset), _EXAMPLES_FOR_LIST_LENGTHS), seed, "list lengths")
    return sum(spread.map(_count_ids, AllExamples(dataset, schema), dataset.split(sample))) / len(sample)


@spread.task
def _count_ids(selection: AllExamples, numbers: Ints) -> int:
    dataset = selection.dataset
    chunks = in_parts(dataset.take(numbers, selection.schema.projection), BLOCK_ROWS)
    return sum(selection.schema.encode(chunk, dataset.source.locate).num_ids for chunk in chunks)
