"""A backend to and from a folder of checkpoints."""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.directory import CheckpointDirectory, PendingCheckpoint, Retention
from sparseloom.checkpoint.manifest import FORMAT_VERSION, Base, Manifest, TableEntry, read_chain
from sparseloom.checkpoint.row_files import check_size
from sparseloom.errors import CheckpointError
from sparseloom.fs.files import Location
from sparseloom.repro import environment
from sparseloom.store import guards
from sparseloom.store.backend import Backend, Digest, Lineage, Saved
from sparseloom.store.spec import TableSpec, describe

MOST_INCREMENTS = 15


def fingerprint(specs: Mapping[str, TableSpec], digests: Mapping[str, Digest]) -> str:
    tables = sorted([name.casefold(), specs[name].dim, *digests[name][:3]] for name in digests)
    return hashlib.sha256(json.dumps(tables).encode()).hexdigest()[:32]


@guards.uninterrupted
def save(
    backend: Backend,
    folder: CheckpointDirectory,
    run: dict[str, Any] | None = None,
    best: str | int | None = None,
    others: Collection[str | int] = (),
    *,
    keep: int | None = None,
    incremental: bool = False,
    day: str | None = None,
    overwrite: bool = False,
) -> Manifest:
    """Write and publish a checkpoint. Without `overwrite`, it may only follow one that these rows know of."""
    backend.check_folder(folder.path)
    place = str(folder.path.resolve())
    with backend.lock, folder.locked():
        history = backend.lineage
        head = folder.head()
        folder.require_current(head, history.seen.get(place))
        if run is None and _holds_a_run(folder):
            raise CheckpointError(f"{folder.path} holds a training run, which this would replace. Save elsewhere.")
        if not overwrite:
            check_ownership(history, folder, head.latest)

        with folder.begin_checkpoint() as draft:
            base = _base(folder, history.baseline) if incremental else None
            saved = backend.save(draft.path, base.id if base else None)
            lineage = {"parent": history.parent, "base": base, "day": day}
            manifest = manifest_of(draft, saved, backend.specs, backend.seed, run).model_copy(update=lineage)
            try:
                folder.publish(draft, manifest, Retention(keep, best, others))
            except BaseException:
                backend.remember(place, draft.id, history.parent)  # It may have been published all the same.
                with suppress(OSError, CheckpointError):
                    if folder.head().latest != draft.id:
                        backend.remember(place, history.seen.get(place), history.parent)
                raise
            backend.remember(place, draft.id, draft.id)
    return manifest


def check_ownership(history: Lineage, folder: CheckpointDirectory, latest: str | None) -> None:
    """Refuse to save after a checkpoint that these rows know nothing of, as it and those before it would be deleted."""
    seen = history.seen.get(str(folder.path.resolve()))
    if latest in (None, seen, history.parent):
        return
    if seen is None:
        cause = f"{folder.path} holds the checkpoints of another store, which saving here would delete."
    else:
        cause = f"Another writer has saved checkpoint {latest} to {folder.path} since this one saw {seen}."
    raise CheckpointError(f"{cause} Restore from there first, save elsewhere, or pass overwrite=True to replace them.")


def _holds_a_run(folder: CheckpointDirectory) -> bool:
    try:
        return folder.manifest("latest").run is not None
    except CheckpointError:
        return False


def _base(folder: CheckpointDirectory, baseline: str | None) -> Base | None:
    """What an increment can rest on. None when it is time to compact: the increments are many or large."""
    head = folder.head()
    if baseline is None or baseline not in head.checkpoints:
        return None
    try:
        links = folder.read(baseline, read_chain)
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
    draft: PendingCheckpoint, saved: Saved, specs: Mapping[str, TableSpec], seed: int, run: dict[str, Any] | None
) -> Manifest:
    tables = {
        name: TableEntry(
            rows=digest.rows, settings=specs[name].to_dict(), shows=digest.spread, ageing=saved.ageing.get(name, [])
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


@guards.uninterrupted
def restore(
    backend: Backend, folder: CheckpointDirectory, which: str, declared: Mapping[str, Mapping[str, Any]] | None = None
) -> Manifest:
    """Become a checkpoint. `declared` has, by table, the settings that hold in place of those that were saved."""

    def load(manifest: Manifest, path: Location) -> Manifest:
        saved = specs_of(manifest, path)
        revised = {}
        for name, present in backend.specs.items():
            if name not in saved:
                continue
            if not saved[name].same_rows(present):
                raise CheckpointError(
                    f"In {path}, {describe(name)} has {saved[name].differences(present)}. "
                    "Declare it as it was saved, or restore into a new store."
                )
            spec = replace(saved[name], **(declared or {}).get(name, {}))
            if spec != saved[name]:
                revised[name] = spec
        backend.restore(manifest, path, saved)
        revise(backend, revised)
        return manifest

    with backend.lock:
        latest = folder.head().latest
        manifest = folder.read(which, load)
        seen = latest if folder.pin or which != "latest" else manifest.id
        backend.remember(str(folder.path.resolve()), seen, manifest.id)
    return manifest


def revise(backend: Backend, declared: Mapping[str, TableSpec]) -> None:
    """Give restored tables the settings that they have been declared with, and say so."""
    if not declared:
        return
    saved = backend.specs
    backend.configure(declared)
    for name, spec in declared.items():
        notices.note(f"As declared, {describe(name)} has {spec.differences(saved[name])} as it was saved with.")


def specs_of(manifest: Manifest, path: Location) -> dict[str, TableSpec]:
    try:
        return {name: TableSpec.from_dict(table.settings) for name, table in manifest.tables.items()}
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise damaged(path / "manifest.json", f"has a table with bad settings ({error})") from None


def check_sizes(manifest: Manifest, path: Location, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if size != manifest.tables[name].rows:
            raise damaged(path, f"has {size:,} of the {manifest.tables[name].rows:,} rows of {describe(name)}")
