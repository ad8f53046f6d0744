"""Writing one folder's checkpoints anew, without some people.

No file is changed. Each checkpoint that has them, or that rests on one which does, gets a successor under a new id, and
one new head publishes all those at once. So a kill leaves the old checkpoints or the new, and a server sees a new id.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sparseloom.checkpoint.directory import CheckpointDirectory, PendingCheckpoint
from sparseloom.checkpoint.head import Successor
from sparseloom.checkpoint.manifest import FORMAT_VERSION, Base, ChainLink, Manifest, PartEntry
from sparseloom.checkpoint.replacing import copy_file
from sparseloom.checkpoint.row_files import write_part
from sparseloom.errors import CheckpointError, writing
from sparseloom.forgetting import rows
from sparseloom.forgetting.people import People, Targets
from sparseloom.forgetting.places import Places, names_of, places_of
from sparseloom.forgetting.run_values import RunEraser
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.training.state import RunState


class CheckpointEraser:
    """Erases people from all of a folder's checkpoints. Making one only reads. The folder must be locked throughout."""

    def __init__(self, folder: CheckpointDirectory, column: str, people: People) -> None:
        self.folder = folder
        self.head = folder.head()
        self.places: dict[str, Places] = {}
        """By checkpoint, since a run's columns may have changed."""
        self._people = people
        self._kept: dict[str, ChainLink] = {}  # Without their runs, which may be large.
        self._pending: dict[str, PendingCheckpoint] = {}
        self._new_parts: defaultdict[str, dict[str, PartEntry]] = defaultdict(dict)
        self._successors: dict[str, Successor] = {}

        column_names = names_of(column, (folder.read(name, state_of) for name in self.head.checkpoints))
        for name in self.head.checkpoints:
            manifest, path = folder.read(name, ChainLink)
            self.places[name] = places_of(column_names, state_of(manifest, path), manifest.tables)
            self._kept[name] = ChainLink(manifest.model_copy(update={"run": None}), path)
        self._targets = self._find_targets()

    def _find_targets(self) -> dict[str, Targets]:
        """Return the ids to erase, by table."""
        parts = defaultdict(list)
        for table, rules in {reader for places in self.places.values() for reader in places.tables}:
            parts[table].append(self._people.targets(rules))

        crosses = {cross for places in self.places.values() for cross in places.crosses}
        if crosses:
            from sparseloom.forgetting.crosses import rows_of

            for table, targets in rows_of(self._people, crosses, list(self._kept.values())).items():
                parts[table].append(targets)
        return {table: Targets.union(targets) for table, targets in parts.items()}

    def erase(self) -> int:
        """Rewrite the checkpoints that need it, delete what they replace, and return how many they were."""
        self.folder.sweep()
        try:
            with writing(f"to {self.folder.path}"):
                summaries: dict[str, dict[str, Any]] = {}
                for family in self._families():
                    summaries |= self._erase_rows(family)
                run_eraser = RunEraser(self._people, self.folder.scratch)
                for name in self._kept:
                    self._finish(name, run_eraser, summaries.get(name, {}))
            if self._successors:
                self.folder.replace_head(self.head.with_successors(self._successors))
        except BaseException:
            with suppress(OSError, CheckpointError):  # The next writer clears up.
                self.folder.sweep()
            raise
        finally:
            files.remove_tree(self.folder.scratch)
        self.folder.sweep()
        return len(self._successors)

    def _families(self) -> list[list[str]]:
        """Return each full checkpoint with the increments that rest on it, oldest first."""
        family_of: dict[str, list[str]] = {}
        for name, entry in self.head.checkpoints.items():
            family_of[name] = family_of[entry.base] if entry.base else []
            family_of[name].append(name)
        return [family_of[name] for name, entry in self.head.checkpoints.items() if entry.base is None]

    def _erase_rows(self, family: list[str]) -> dict[str, dict[str, Any]]:
        """Rewrite the files that have targets, and return what changes in the manifest of each that loses rows."""
        tables = {table for name in family for table in self.places[name].table_names} & self._targets.keys()
        targets = {name: self._targets[table] for table in tables for name in rows.with_twins(table)}
        if not targets:
            return {}

        changed = {}
        for name in family:
            manifest, path = self._kept[name]
            for part in manifest.parts:
                chunks = rows.chunks_without(self._people, targets, path, part)
                if chunks is not None:
                    new_folder = self._successor_of(name).path
                    self._new_parts[name][part.name] = write_part(new_folder, part.range, part.ranges, chunks)
                del chunks  # Before the next file is read.
            if self._new_parts[name] or (manifest.base and manifest.base.id in changed):
                changed[name] = self._kept[name]
        return rows.summaries_without(list(changed.values()), targets)

    def _finish(self, name: str, run_eraser: RunEraser, summary: Mapping[str, Any]) -> None:
        """Write the rest of a checkpoint's successor, if it needs one. Its base's must have been finished."""
        manifest, path = self.folder.read(name, ChainLink)
        changes = dict(summary)
        state = state_of(manifest, path)
        if state is not None and manifest.run is not None:
            run = run_eraser.erased(manifest.run, state, self.places[name])
            if run != manifest.run:
                changes["run"] = run
        if manifest.base and manifest.base.id in self._successors:
            base = self._successors[manifest.base.id]
            changes["base"] = Base(id=base.id, checksum=base.checksum)
        if not changes:
            return

        pending = self._successor_of(name)
        new_parts = self._new_parts[name]
        for part in manifest.parts:
            if part.name not in new_parts:
                copy_file(path / part.name, pending.path / part.name)
        changes["parts"] = [new_parts.get(part.name, part) for part in manifest.parts]
        if manifest.parent in self._successors:
            changes["parent"] = self._successors[manifest.parent].id

        manifest = manifest.model_copy(update={**changes, "id": pending.id, "format_version": FORMAT_VERSION})
        shared_files = self.head.files.union(*(successor.files for successor in self._successors.values()))
        self._successors[name] = self.folder.finish_successor(pending, manifest, shared_files)

    def _successor_of(self, name: str) -> PendingCheckpoint:
        if name not in self._pending:
            self._pending[name] = self.folder.begin_successor(name)
        return self._pending[name]


def state_of(manifest: Manifest, path: Location) -> RunState | None:
    """Return a checkpoint's run, or None for a store that was saved alone."""
    return None if manifest.run is None else RunState.of(manifest, path)
