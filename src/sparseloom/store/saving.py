"""A backend to and from a folder of checkpoints."""

import hashlib
import json
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from sparseloom.checkpoint.files import Location
from sparseloom.checkpoint.folder import KEEP, Draft, Folder, Retention
from sparseloom.checkpoint.manifest import FORMAT_VERSION, Base, Manifest, TableEntry, chain, damaged
from sparseloom.checkpoint.parts import check_size
from sparseloom.errors import CheckpointError, InputError
from sparseloom.repro import environment
from sparseloom.store.backend import Backend, Digest, Saved
from sparseloom.store.spec import TableSpec, describe

MOST_INCREMENTS = 15


def fingerprint(specs: Mapping[str, TableSpec], digests: Mapping[str, Digest]) -> str:
    tables = sorted([name.casefold(), specs[name].dim, *digests[name][:3]] for name in digests)
    return hashlib.sha256(json.dumps(tables).encode()).hexdigest()[:32]


def save(
    backend: Backend,
    folder: Folder,
    run: dict[str, Any] | None = None,
    best: str | int | None = None,
    others: Collection[str | int] = (),
    *,
    keep: int = KEEP,
    incremental: bool = False,
    day: str | None = None,
) -> Manifest:
    """Rows that are stale, because others have been saved to the folder since they were, are refused."""
    backend.check_folder(folder.path)
    place = str(folder.path.resolve())
    with folder.locked(), folder.draft((history := backend.history).seen.get(place)) as draft:
        if run is None and _holds_a_run(folder):
            raise CheckpointError(f"{folder.path} holds a training run, which this would replace. Save elsewhere.")
        base = _base(folder, history.baseline) if incremental else None
        saved = backend.save(draft.path, base.id if base else None)
        lineage = {"parent": history.parent, "base": base, "day": day}
        manifest = manifest_of(draft, saved, backend.specs, backend.seed, run).model_copy(update=lineage)
        try:
            folder.publish(draft, manifest, Retention(keep, best, others))
        except BaseException:
            backend.remember(place, None, history.parent)  # It may or may not have been published.
            with suppress(OSError, CheckpointError):
                latest = folder.head().latest
                backend.remember(place, draft.id if latest == draft.id else history.seen.get(place), history.parent)
            raise
        backend.remember(place, draft.id, draft.id)
    return manifest


def _holds_a_run(folder: Folder) -> bool:
    try:
        return folder.manifest("latest").run is not None
    except CheckpointError:
        return False


def _base(folder: Folder, baseline: str | None) -> Base | None:
    """What an increment can rest on. None when it is time to compact: the increments are many or large."""
    head = folder.head()
    if baseline is None or baseline not in head.checkpoints:
        return None
    try:
        links = folder.read(baseline, chain)
        for link, path in links:
            for part in link.parts:
                check_size(path, part)
    except CheckpointError:  # The rows are whole in memory, and a full save makes them safe again.
        return None
    full, *increments = (link.size for link, _ in links)
    if len(increments) >= MOST_INCREMENTS or sum(increments) >= full:
        return None
    return Base(id=baseline, checksum=head.checkpoints[baseline].checksum)


def manifest_of(
    draft: Draft, saved: Saved, specs: Mapping[str, TableSpec], seed: int, run: dict[str, Any] | None
) -> Manifest:
    tables = {
        name: TableEntry(
            rows=digest.rows, settings=specs[name].to_plain(), shows=digest.spread, ageing=saved.ageing.get(name, [])
        )
        for name, digest in saved.digests.items()
    }
    return Manifest(
        format_version=FORMAT_VERSION,
        id=draft.id,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        environment=environment.describe(),
        step=saved.step,
        seed=seed,
        fingerprint=fingerprint(specs, saved.digests),
        tables=tables,
        parts=saved.parts,
        run=run,
    )


def restore(backend: Backend, folder: Folder, which: str) -> Manifest:
    def load(manifest: Manifest, path: Location) -> Manifest:
        specs = specs_of(manifest, path)
        for name, declared in backend.specs.items():
            if name in specs and specs[name] != declared:
                message = f"In {path}, {describe(name)} has {specs[name].differences(declared)}."
                if not specs[name].same_rows(declared):
                    raise CheckpointError(f"{message} Declare it as it was saved, or restore into a new store.")
                warnings.warn(f"{message} The checkpoint's settings hold.", stacklevel=5)
        backend.restore(manifest, path, specs)
        return manifest

    latest = folder.head().latest
    manifest = folder.read(which, load)
    backend.remember(
        str(folder.path.resolve()), latest if folder.pin or which != "latest" else manifest.id, manifest.id
    )
    return manifest


def specs_of(manifest: Manifest, path: Location) -> dict[str, TableSpec]:
    try:
        return {name: TableSpec.from_plain(table.settings) for name, table in manifest.tables.items()}
    except (InputError, KeyError, TypeError) as error:
        raise damaged(path / "manifest.json", f"has a table with bad settings ({error})") from None


def check_sizes(manifest: Manifest, path: Location, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if size != manifest.tables[name].rows:
            raise damaged(path, f"has {size:,} of the {manifest.tables[name].rows:,} rows of {describe(name)}")
