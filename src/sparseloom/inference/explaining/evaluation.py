"""`eval` with --by or --importance: the scores, and whatever else was asked, from one opening of the data."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sparseloom.data import spread
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples
from sparseloom.errors import InputError
from sparseloom.inference import unseen_ids
from sparseloom.inference.explaining.importance import Importance, importance
from sparseloom.inference.explaining.segment_scores import Segmented, rank_segments, score_segments
from sparseloom.inference.explaining.segments import ByColumn, Folds, Segment, Segmentation, require_columns
from sparseloom.inference.source_scorer import SourceScorer
from sparseloom.runtime.metrics import Scores
from sparseloom.store.settings import check_int
from sparseloom.training.scoring import Scorer
from sparseloom.training.state import RunState

if TYPE_CHECKING:
    from sparseloom.inference.event_ranker import EventRanker

_DEFAULT_SEGMENTS = 50
_MOST_SEGMENTS = 10_000


class Questions(NamedTuple):
    """What is asked of a model on some data."""

    ignore: Sequence[str] = ()
    by: Sequence[str] = ()
    segments: int = _DEFAULT_SEGMENTS
    importance: bool = False
    folds: Folds | None = None
    top: int | None = None
    include_seen: bool = False


class Evaluation(NamedTuple):
    """The answers."""

    data_name: str
    scores: Scores
    by: dict[str, list[tuple[Segment, Scores]]]
    """The segments that have examples."""
    importance: Importance | None
    folds: list[Scores]

    def as_json(self) -> dict[str, Any]:
        """Return what `Model.evaluate` does."""
        result: dict[str, Any] = dict(self.scores)
        if self.importance is not None:
            result["importance"] = self.importance.rises
            result["importance_error"] = self.importance.standard_errors
            result["importance_examples"] = self.importance.examples
        if self.by:
            result["by"] = {
                column: [{"segment": segment.name, "kind": segment.kind, **scores} for segment, scores in segments]
                for column, segments in self.by.items()
            }
        return result


def checked_segments(segments: int | None) -> int:
    """Return how many of a column's values get a segment."""
    return check_int("segments", _DEFAULT_SEGMENTS if segments is None else segments, 2, _MOST_SEGMENTS + 1)


def evaluate(model: SourceScorer, data: Any, questions: Questions, options: dict[str, Any]) -> Evaluation:
    """Answer the questions, in this process or on the workers that `options` or the model's layout ask for."""
    if model.schema.retrieval and questions.importance:
        raise InputError(
            "--importance needs a label's loss, and this is a two-tower model. To see where it does well, use --by."
        )
    top = model.checked_top(questions.top, questions.include_seen)
    more_columns = partial(require_columns, questions.by, model.schema)
    with model.opened(data, questions.ignore, options, more_columns) as opened:
        source = opened.examples.dataset.source
        ranker = None
        if model.schema.retrieval:
            ranker = model.ranker(opened, top=top, include_seen=questions.include_seen)
        asked = _Asked(opened.scorer, model.state, opened.examples, ranker, questions)
        evaluation, segmented, unseen_columns = opened.run(_answer, asked)

    if segmented.ranking is None:
        unseen_ids.report(source, unseen_columns)
    else:
        from sparseloom.inference import event_ranker

        event_ranker.report(segmented.ranking, source, len(opened.examples.dataset))
    return evaluation


class _Asked(NamedTuple):
    scorer: Scorer
    state: RunState
    selection: AllExamples
    ranker: "EventRanker | None"
    questions: Questions


@spread.task
def _answer(asked: _Asked) -> tuple[Evaluation, Segmented, list[str]]:
    scorer, state, selection, ranker, questions = asked
    by_column = _segmentations(questions, state.encoding, selection)
    segmentations = [*by_column.values(), *([questions.folds] if questions.folds else [])]
    if ranker is None:
        segmented = score_segments(scorer, selection, segmentations)
        unseen_columns = unseen_ids.find_columns(scorer.store, state, selection)
    else:
        segmented = rank_segments(ranker, segmentations)
        unseen_columns = []

    by = {}
    for (name, segmentation), all_scores in zip(by_column.items(), segmented.by_segment, strict=False):
        pairs = zip(segmentation.segments, all_scores, strict=True)
        by[name] = [(segment, scores) for segment, scores in pairs if scores["examples"]]
    evaluation = Evaluation(
        data_name=selection.dataset.source.name,
        scores=segmented.overall,
        by=by,
        importance=importance(scorer, selection) if questions.importance else None,
        folds=segmented.by_segment[-1] if questions.folds else [],
    )
    return evaluation, segmented, unseen_columns


def _segmentations(questions: Questions, model_schema: Schema, selection: AllExamples) -> dict[str, Segmentation]:
    return {name: ByColumn(name, model_schema, selection, questions.segments) for name in dict.fromkeys(questions.by)}
