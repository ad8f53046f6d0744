"""Taking people out of what a checkpoint's `run` holds: histories, joined files, catalogues and sample lists."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array
from sparseloom.checkpoint.shared_files import SharedFile
from sparseloom.data.cells.arrow_text import as_large_text, as_lists, is_text
from sparseloom.data.cells.ids import items_of, to_id
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.features.feature import Feature
from sparseloom.data.histories.events import EVENT
from sparseloom.data.histories.history import History
from sparseloom.data.join_files import compress
from sparseloom.data.joins import Join
from sparseloom.data.schema import Schema
from sparseloom.forgetting.people import People
from sparseloom.forgetting.places import Places
from sparseloom.fs.files import Location
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.training.state import RunState

JOINED_FILE = "file joined by"
"""How the name of such a place begins."""

_BLOCK_BYTES = EVENT.itemsize << 16


class RunEraser:
    """Erases people from the `run` of one checkpoint after another. A file that they share is rewritten once.

    Args:
        people: Whom to erase.
        scratch: A folder for rewritten files, until a checkpoint takes them in.
    """

    def __init__(self, people: People, scratch: Location) -> None:
        self._people = people
        self._scratch = scratch
        self._event_files: dict[object, SharedFile] = {}

    def erased(self, run: dict[str, Any], state: RunState, places: Places) -> dict[str, Any]:
        """Return a manifest's `run` without the people. It is equal to the old one if they weren't in it."""
        schema = state.encoding
        columns = places.columns
        joins = tuple(self._join(join, state, columns) for join in schema.joins)
        histories = tuple(self._history(history, columns) for history in schema.histories)
        new_schema = schema.model_copy(update={"joins": joins, "histories": histories})
        if new_schema.model_dump() != schema.model_dump():
            run = run | {"encoding": new_schema.model_dump()}

        for key, catalogue in (("catalogue", state.catalogue), ("user_profiles", state.user_profiles)):
            if catalogue is not None:
                run = run | {key: self._catalogue(catalogue, key.replace("_", " "), schema, columns).model_dump()}
        return dict(without_sample_lists(run)) if places.has_sample_lists else run

    # Histories

    def _history(self, history: History, columns: Collection[str]) -> History:
        """Drop the events that are a person's, or whose item is one."""
        fields = {"user": (history.user, history.user_rules), "item": (history.item, history.item_rules)}
        rules = {field: rules for field, (column, rules) in fields.items() if column in columns}
        if not rules:
            return history

        logs = []
        for log in history.logs:
            files = [self._event_file(file, history.name, rules) for file in log.files]
            if any(file.size for file in files):
                logs.append(log.model_copy(update={"files": tuple(file for file in files if file.size)}))
        return history.model_copy(update={"logs": tuple(logs)})

    def _event_file(self, file: SharedFile, name: str, rules: dict[str, CellRules]) -> SharedFile:
        def marked_blocks() -> Iterator[tuple[Array, Array]]:
            for block in file.blocks(_BLOCK_BYTES):
                events = np.frombuffer(block, EVENT)
                is_theirs = np.zeros(len(events), bool)
                for field, its_rules in rules.items():
                    is_theirs |= self._people.find(f"events of {name}", self._people.targets(its_rules), events[field])
                yield events, is_theirs

        key = (file.checksum, name, *rules.items())
        if key not in self._event_files:
            self._event_files[key] = file
            if any(is_theirs.any() for _, is_theirs in marked_blocks()):
                self._scratch.mkdir(parents=True, exist_ok=True)
                blocks = (events[~is_theirs].tobytes() for events, is_theirs in marked_blocks())
                self._event_files[key] = SharedFile.write(self._scratch, blocks)
        return self._event_files[key]

    # Joined files and catalogues

    def _join(self, join: Join, state: RunState, columns: Collection[str]) -> Join:
        if not any(name in columns for name in (join.key, *join.columns)):
            return join
        place = f"{JOINED_FILE} {join.key}"
        batch = join.batch
        forgotten = join.forgotten
        if join.key in columns:
            is_theirs = self._people.find(place, self._people.targets(join.rules), np.asarray(batch.column(0)))
            batch = batch.filter(~is_theirs) if is_theirs.any() else batch
            if state.job.days:  # The next day reads the user's file again.
                forgotten += tuple(join.key_hashes()[is_theirs].tolist())
        batch = self._with_blanks(batch, place, state.encoding, columns)
        if batch is join.batch:
            return join
        return Join(**{**dict(join), "table": compress(batch).to_pybytes(), "forgotten": forgotten})

    def _catalogue(self, catalogue: Catalogue, place: str, schema: Schema, columns: Collection[str]) -> Catalogue:
        key = catalogue.cells.schema.names[0]
        if key in columns:
            is_theirs = self._people.find(place, self._people.targets(schema.rules_of(key)), catalogue.ids)
            catalogue = catalogue.only(~is_theirs)
        cells = self._with_blanks(catalogue.cells, place, schema, columns)
        return catalogue if cells is catalogue.cells else Catalogue.of(catalogue.ids, catalogue.counts, cells)

    def _with_blanks(
        self, batch: pa.RecordBatch, place: str, schema: Schema, columns: Collection[str]
    ) -> pa.RecordBatch:
        """Take the people out of the cells that describe others, such as an item's seller. The first column is keys."""
        for index, name in enumerate(batch.schema.names):
            if index and name in columns:
                cells = batch.column(index)
                feature = _reader_of(name, schema)
                erased = self._lists(cells, feature, place) if feature.is_list else self._cells(cells, feature, place)
                batch = batch if erased is cells else batch.set_column(index, name, erased)
        return batch

    def _cells(self, cells: pa.Array, feature: Feature, place: str) -> pa.Array:
        is_theirs = self._mark(cells, feature, place)
        return cells.take(pa.array(np.arange(len(cells)), mask=is_theirs)) if is_theirs.any() else cells

    def _lists(self, cells: pa.Array, feature: Feature, place: str) -> pa.Array:
        lengths, items = items_of(cells, feature.separator, feature.rules)
        is_theirs = self._mark(as_lists(np.ones(len(items), np.int64), items), feature, place)
        if not is_theirs.any():
            return cells

        num_lost = np.bincount(np.repeat(np.arange(len(cells)), lengths)[is_theirs], minlength=len(cells))
        items = items.filter(~is_theirs)
        if not is_text(cells.type):
            return as_lists(lengths - num_lost, items)
        separator = pa.scalar(feature.separator, pa.large_string())
        rejoined = pc.binary_join(as_lists(lengths - num_lost, as_large_text(items)), separator)
        return pc.if_else(num_lost > 0, rejoined.cast(cells.type), cells)

    def _mark(self, cells: pa.Array, feature: Feature, place: str) -> Array:
        """Mark the cells, of at most one id each, that are the people's."""
        bags = feature.encode(cells)[0] if feature.is_list else to_id(cells, feature.rules)
        is_theirs = np.zeros(len(cells), bool)
        is_theirs[bags.lengths > 0] = self._people.find(place, self._people.targets(feature.rules), bags.ids)
        return is_theirs


def _reader_of(column: str, schema: Schema) -> Feature:
    """Return a column's feature, or for one that is only a key or a history's user, a feature that reads it alike."""
    for feature in schema.features:
        if feature.name == column:
            return feature
    rules = [join.rules for join in schema.joins if join.key == column]
    rules += [history.user_rules for history in schema.histories if history.user == column]
    return Feature(name=column, role="categorical", rules=rules[0] if rules else schema.rules_of(column))


def without_sample_lists(value: Any) -> Any:
    """Return a run's state, or a page of its history, without the `examples` of any `RankingDiagnostics`.

    Each shows one user's newest items and doesn't say whose they are, so all must go.
    """
    if isinstance(value, list):
        return [without_sample_lists(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "by_history" in value and isinstance(value.get("examples"), list):
        return value | {"examples": []}
    return {key: without_sample_lists(item) for key, item in value.items()}
