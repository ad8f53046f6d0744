"""A backend to and from a folder of checkpoints."""

import hashlib
import json
import warnings
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from sparseloom.checkpoint.folder import Folder
from sparseloom.checkpoint.manifest import FORMAT_VERSION, Manifest, TableEntry, damaged
from sparseloom.errors import CheckpointError, InputError
from sparseloom.repro import environment
from sparseloom.store.backend import Backend, Digest
from sparseloom.store.spec import TableSpec, describe


def fingerprint(specs: Mapping[str, TableSpec], digests: Mapping[str, Digest]) -> str:
    tables = [[name, specs[name].dim, *digests[name]] for name in sorted(digests)]
    return hashlib.sha256(json.dumps(tables).encode()).hexdigest()[:32]


class History:
    """Saves and restores a backend, and remembers what it saw in each folder so that a stale copy can't publish."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._current: str | None = None
        self._seen: dict[Path, str] = {}

    def save(
        self,
        folder: Folder,
        run: dict[str, Any] | None = None,
        best_step: int | None = None,
        keep_steps: Collection[int] = (),
    ) -> Manifest:
        place = folder.path.resolve()
        with folder.draft(self._seen.get(place)) as draft:
            if run is None and folder.head().latest and folder.manifest("latest").run is not None:
                raise CheckpointError(f"{folder.path} holds a training run, which this would replace. Save elsewhere.")
            parts, digests, step = self._backend.save(draft.path)
            specs = self._backend.specs
            manifest = Manifest(
                format_version=FORMAT_VERSION,
                id=draft.id,
                parent=self._current,
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                environment=environment.describe(),
                step=step,
                seed=self._backend.seed,
                fingerprint=fingerprint(specs, digests),
                tables={name: TableEntry(rows=digests[name].rows, settings=specs[name].to_plain()) for name in digests},
                parts=parts,
                run=run,
            )
            try:
                folder.publish(draft, manifest, best_step, keep_steps)
            finally:
                if folder.head().latest == draft.id:  # Even if interrupted just after: it isn't another writer's.
                    self._current = self._seen[place] = draft.id
        return manifest

    def restore(self, folder: Folder, which: Literal["latest", "best"]) -> Manifest:
        manifest = folder.read(which, self._load)
        self._current = self._seen[folder.path.resolve()] = manifest.id
        return manifest

    def _load(self, manifest: Manifest, path: Path) -> Manifest:
        try:
            specs = {name: TableSpec.from_plain(table.settings) for name, table in manifest.tables.items()}
        except (InputError, KeyError, TypeError) as error:
            raise damaged(path / "manifest.json", f"has a table with bad settings ({error})") from None
        for name, declared in self._backend.specs.items():
            if name in specs and specs[name] != declared:
                message = f"In {path}, {describe(name)} has {specs[name].differences(declared)}."
                if not specs[name].same_rows(declared):
                    raise CheckpointError(f"{message} Declare it as it was saved, or restore into a new store.")
                warnings.warn(f"{message} The checkpoint's settings hold.", stacklevel=5)
        self._backend.restore(manifest, path, specs)
        return manifest
