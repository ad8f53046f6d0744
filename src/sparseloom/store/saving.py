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


def save(
    backend: Backend,
    folder: Folder,
    run: dict[str, Any] | None = None,
    best_step: int | None = None,
    keep_steps: Collection[int] = (),
) -> Manifest:
    """Rows that are stale, because others have been saved to the folder since they were, are refused."""
    place = str(folder.path.resolve())
    with folder.locked(), folder.draft((known := backend.checkpoints).get(place)) as draft:
        if run is None and folder.head().latest and folder.manifest("latest").run is not None:
            raise CheckpointError(f"{folder.path} holds a training run, which this would replace. Save elsewhere.")
        parts, digests, step = backend.save(draft.path)
        specs = backend.specs
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            id=draft.id,
            parent=next(reversed(list(known.values())), None),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            environment=environment.describe(),
            step=step,
            seed=backend.seed,
            fingerprint=fingerprint(specs, digests),
            tables={name: TableEntry(rows=digests[name].rows, settings=specs[name].to_plain()) for name in digests},
            parts=parts,
            run=run,
        )
        try:
            folder.publish(draft, manifest, best_step, keep_steps)
        finally:
            if folder.head().latest == draft.id:  # Even if interrupted just after: it isn't another writer's.
                backend.remember(place, draft.id)
    return manifest


def restore(backend: Backend, folder: Folder, which: Literal["latest", "best"]) -> Manifest:
    def load(manifest: Manifest, path: Path) -> Manifest:
        specs = specs_of(manifest, path)
        for name, declared in backend.specs.items():
            if name in specs and specs[name] != declared:
                message = f"In {path}, {describe(name)} has {specs[name].differences(declared)}."
                if not specs[name].same_rows(declared):
                    raise CheckpointError(f"{message} Declare it as it was saved, or restore into a new store.")
                warnings.warn(f"{message} The checkpoint's settings hold.", stacklevel=5)
        backend.restore(manifest, path, specs)
        return manifest

    manifest = folder.read(which, load)
    backend.remember(str(folder.path.resolve()), manifest.id)
    return manifest


def specs_of(manifest: Manifest, path: Path) -> dict[str, TableSpec]:
    try:
        return {name: TableSpec.from_plain(table.settings) for name, table in manifest.tables.items()}
    except (InputError, KeyError, TypeError) as error:
        raise damaged(path / "manifest.json", f"has a table with bad settings ({error})") from None


def check_sizes(manifest: Manifest, path: Path, sizes: Mapping[str, int]) -> None:
    for name, table in manifest.tables.items():
        if sizes[name] != table.rows:
            raise damaged(path, f"has {sizes[name]:,} of the {table.rows:,} rows of {describe(name)}")
