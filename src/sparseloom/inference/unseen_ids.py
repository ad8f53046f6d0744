"""Columns whose ids a model doesn't know, as when the file to score writes them otherwise than training's did."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Ids
from sparseloom.data.examples import Examples
from sparseloom.data.selection import AllExamples
from sparseloom.data.source import Source
from sparseloom.store.store import Store, Table
from sparseloom.training.state import RunState

_EXAMPLES_SAMPLED = 1024  # Of each chunk.
_SHARES_SEARCHED = 64
_FEWEST_IDS = 20
_LEAST_SEEN_SHARE = 0.05


@dataclass
class _Suspect:
    """A column that no chunk has cleared yet."""

    field: int
    table: Table
    sampled_ids: int = 0


class UnseenColumns:
    """Watches the chunks of one file. A column is cleared by the first chunk that gives no cause for doubt."""

    def __init__(self, state: RunState, store: Store) -> None:
        examples_per_epoch = state.position.examples / max(state.position.epochs, 1)
        self._suspects: dict[str, _Suspect] = {}
        for field, feature in enumerate(state.encoding.features):
            # A later hour, or a new combination of known ids, is no sign of another spelling.
            if feature.role in ("numeric", "vector", "position") or feature.time_part or feature.crossed:
                continue
            table = store[state.job.columns[feature.name].table or feature.name]
            # Ids that seldom came twice in training, such as a request's, are expected to be new.
            has_many_ids = examples_per_epoch > 0 and len(table) > examples_per_epoch / 2
            seldom_repeats = feature.role == "categorical" and has_many_ids
            if not seldom_repeats:
                self._suspects[feature.name] = _Suspect(field, table)

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def add(self, examples: Examples) -> None:
        if not self._suspects or not len(examples):
            return
        stride = max(len(examples) // _EXAMPLES_SAMPLED, 1)
        sample = examples.take(np.arange(0, len(examples), stride))
        for name, suspect in list(self._suspects.items()):
            ids = sample.field(suspect.field).ids
            suspect.sampled_ids += len(ids)
            if not len(ids):
                continue
            if _knows_some(suspect.table, ids) or _comes_in_runs(examples, suspect.field):
                del self._suspects[name]

    def names(self) -> list[str]:
        """Return the columns that had enough ids to tell by, and almost none that the model knows."""
        return [name for name, suspect in self._suspects.items() if suspect.sampled_ids >= _FEWEST_IDS]


def find_columns(store: Store, state: RunState, selection: AllExamples) -> list[str]:
    """Look at chunks from all over, until every column has shown ids that the model knows. Most do in the first."""
    unseen = UnseenColumns(state, store)
    shares = selection.shares()
    for share in shares[:: len(shares) // _SHARES_SEARCHED + 1]:
        if not unseen.has_suspects:
            break
        unseen.add(next(selection.read(share)))
    return unseen.names()


def report(source: Source, unseen_columns: Sequence[str]) -> None:
    """Say what was skipped, and warn of ids that look foreign."""
    source.report()
    if unseen_columns:
        columns = ", ".join(f'"{name}"' for name in unseen_columns)
        notices.warn(
            f"The model knows almost none of the ids in {columns} of {source.name}, so they read as zeros. Unless "
            "they are all new, check that they are written as they were for training."
        )


def _knows_some(table: Table, ids: Ids) -> bool:
    """Return whether more than a small share of the ids have a row."""
    has_row = table.counts(ids).show > 0
    if has_row.mean() <= _LEAST_SEEN_SHARE:  # An imported row has no shows. Pulling needs kernels of its own.
        has_row |= table.pull(ids, train=False).any(axis=1)
    return bool(has_row.mean() > _LEAST_SEEN_SHARE)


def _comes_in_runs(examples: Examples, field: int) -> bool:
    """Return whether each id fills one stretch of examples, as an hour does in a log. Later ones are then new."""
    ids = examples.field(field).ids
    runs = 1 + np.count_nonzero(ids[1:] != ids[:-1])
    return bool(runs < len(ids) and runs == len(np.unique(ids)))
