"""What `eval --by` and `eval --importance` found, as the terminal and the report show it."""

from typing import Any, NamedTuple

from sparseloom.runtime.metrics import Scores

_PARTS = ("importance", "importance_error", "importance_examples", "by")
_NOT_LISTED = ("segment", "kind", "examples", "auc_error", "popularity_ndcg", "popularity_mrr")
_LONGEST_NAME = 60


class ImportanceLine(NamedTuple):
    column: str
    rise: float
    error: float
    share: float
    """Of the largest rise, and 0 for a fall."""


class SegmentLine(NamedTuple):
    name: str
    is_value: bool
    examples: int
    scores: list[float | None]


class SegmentTable(NamedTuple):
    column: str
    metrics: list[str]
    lines: list[SegmentLine]

    @property
    def largest(self) -> list[float]:
        """What a full bar stands for in each metric. The two means share a scale, as they are read side by side."""
        largest = [max(line.scores[place] or 0 for line in self.lines) for place in range(len(self.metrics))]
        for place, metric in enumerate(self.metrics):
            if metric.startswith("mean_label"):  # The mean prediction comes next.
                largest[place : place + 2] = [max(largest[place : place + 2])] * 2
        return [value if value > 0 else 1 for value in largest]


class Explanations(NamedTuple):
    """What `Model.evaluate` has returned, cut into tables."""

    scores: Scores
    importance: list[ImportanceLine]
    importance_examples: int
    segments: list[SegmentTable]


def explanations_of(result: dict[str, Any]) -> Explanations:
    """Return the tables for a result of `Model.evaluate`."""
    rises = result.get("importance", {})
    largest = max([0, *rises.values()]) or 1
    return Explanations(
        scores={name: value for name, value in result.items() if name not in _PARTS},
        importance=[
            ImportanceLine(column, rise, result["importance_error"][column], max(rise, 0) / largest)
            for column, rise in rises.items()
        ],
        importance_examples=result.get("importance_examples", 0),
        segments=[_segment_table(column, segments) for column, segments in result.get("by", {}).items()],
    )


def format_score(score: float | None) -> str:
    """Return a score for a table, with its last zeros, so that a column's points line up."""
    if score is None:
        return "undefined"
    return f"{score:.3g}" if 0 < abs(score) < 0.001 else f"{score:,.4f}"


def shortened(text: str) -> str:
    """Return a user's text, without its middle if it is too long for a table. Names often differ only at one end."""
    if len(text) <= _LONGEST_NAME:
        return text
    return f"{text[: _LONGEST_NAME // 2]}...{text[3 - _LONGEST_NAME // 2 :]}"


def _segment_table(column: str, segments: list[dict[str, Any]]) -> SegmentTable:
    names = dict.fromkeys(name for segment in segments for name in segment)
    metrics = [name for name in names if not name.startswith(_NOT_LISTED)]
    lines = [
        SegmentLine(
            name=shortened(segment["segment"]) if segment["kind"] == "value" else f"({segment['kind']})",
            is_value=segment["kind"] == "value",
            examples=segment["examples"],
            scores=[segment.get(metric) for metric in metrics],
        )
        for segment in segments
    ]
    return SegmentTable(column, metrics, lines)
