"""From chunks of a user's data to predictions, with the columns that are copied through and those that are added."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from sparseloom.data import spread
from sparseloom.data.examples import Examples, PartlyEncoded
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.predictions import Predictions
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.inference.unseen_ids import UnseenColumns
from sparseloom.training.scoring import AddedColumns, Scorer, Wanted


class Extras(NamedTuple):
    """What the output has besides the predictions."""

    keep: list[str]
    added: Sequence[AddedColumns]


class Predicting(NamedTuple):
    """What the workers' tasks of one `predict` share."""

    scorer: Scorer
    selection: AllExamples
    extras: Extras


def encoded(
    chunks: Iterable[Chunk], schema: Schema, source: Source, unseen: UnseenColumns | None = None
) -> Iterator[tuple[Chunk, Examples | PartlyEncoded]]:
    """Yield each chunk with its examples, which `unseen` is shown for as long as it has doubts."""
    for chunk in chunks:
        if unseen and unseen.has_suspects:
            examples = schema.encode(chunk, source.locate)
            unseen.add(examples)
            yield chunk, examples
        else:
            yield chunk, schema.partly_encode(chunk, source.locate)


def predict(
    scorer: Scorer, chunks: Iterable[tuple[Chunk, Examples | PartlyEncoded]], extras: Extras
) -> Iterator[Predictions]:
    """Score in batches, and yield each in the parts that came from one chunk if there are columns to keep."""
    waiting: deque[pa.RecordBatch] = deque()

    def all_examples() -> Iterator[Examples | PartlyEncoded]:
        for chunk, examples in chunks:
            if extras.keep:
                waiting.append(chunk.batch.select(extras.keep))
            yield examples

    for batch in scorer.score(all_examples(), wanted=Wanted(added=extras.added)):
        predictions = Predictions(batch.outputs.predictions, added=batch.added)
        if not extras.keep:
            yield predictions
        while extras.keep and len(predictions.values):
            kept = waiting.popleft()
            count = min(len(kept), len(predictions.values))
            if count < len(kept):
                waiting.appendleft(kept.slice(count))
            yield predictions.part(0, count)._replace(kept=kept.slice(0, count))
            predictions = predictions.part(count)


@spread.task
def predict_span(predicting: Predicting, span: range) -> Iterator[Predictions]:
    """Yield the predictions of some examples, which begin at a multiple of the scorer's batch."""
    scorer, selection, extras = predicting
    chunks = selection.dataset.scan(span, selection.schema.projection.with_text(extras.keep))
    return predict(scorer, encoded(chunks, selection.schema, selection.dataset.source), extras)


def with_kept_types_alike(parts: Iterable[Predictions]) -> Iterator[Predictions]:
    """Yield the parts with their kept columns in the types that the first one has."""
    schema = None
    for part in parts:
        if part.kept is None:
            yield part
        else:
            schema = schema or part.kept.schema
            yield part._replace(kept=_cast(part.kept, schema))


def _cast(kept: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    try:
        return kept if kept.schema == schema else kept.cast(schema)
    except pa.ArrowException as error:
        raise InputError(f"The --keep columns have different types in different files: {error}") from None
