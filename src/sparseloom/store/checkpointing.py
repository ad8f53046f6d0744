"""Saving a backend to a folder of checkpoints, and restoring it from one."""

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
    """Return a store's fingerprint from its tables' digests. This is part of the stored format."""
    tables = [
        [name.casefold(), specs[name].dim, digest.rows, digest.first_sum, digest.second_sum]
        for name, digest in digests.items()
    ]
    return hashlib.sha256(json.dumps(sorted(tables)).encode()).hexdigest()[:32]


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
    """Write and publish a checkpoint, and return its manifest.

    Args:
        backend: The rows.
        folder: Where it goes.
        run: The state of the training run that saves it, if one does.
        best: The checkpoint to mark as the best. This, `others` and `keep` make up the folder's `Retention`.
        others: Further checkpoints that must not be deleted.
        keep: How many of the latest to keep.
        incremental: Whether to write only the changes, if there is a checkpoint here that they can rest on.
        day: The day of a daily run that it ends.
        overwrite: Whether it may follow a checkpoint that these rows know nothing of.
    """
    backend.check_folder(folder.path)
    with backend.lock, folder.locked():
        lineage = backend.lineage
        head = folder.head()
        folder.require_current(head, lineage.seen.get(_lineage_key(folder)))
        if run is None and _holds_a_run(folder):
            raise CheckpointError(f"{folder.path} holds a training run, which this would replace. Save elsewhere.")
        if not overwrite:
            check_ownership(lineage, folder, head.latest)

        with folder.begin_checkpoint() as pending:
            base = _increment_base(folder, lineage.baseline) if incremental else None
            saved = backend.save(pending.path, base.id if base else None)
            manifest = manifest_of(pending, saved, backend.specs, backend.seed, run)
            manifest = manifest.model_copy(update={"parent": lineage.parent, "base": base, "day": day})
            try:
                folder.publish(pending, manifest, Retention(keep, best, others))
            except BaseException:
                _remember_failed_save(backend, lineage, folder, pending.id)
                raise
            backend.remember(_lineage_key(folder), latest=pending.id, parent=pending.id)
    return manifest


def _lineage_key(folder: CheckpointDirectory) -> str:
    return str(folder.path.resolve())


def _remember_failed_save(backend: Backend, before: Lineage, folder: CheckpointDirectory, checkpoint_id: str) -> None:
    """The checkpoint may have been published all the same, so count it as seen unless the folder shows otherwise."""
    key = _lineage_key(folder)
    backend.remember(key, latest=checkpoint_id, parent=before.parent)
    with suppress(OSError, CheckpointError):
        if folder.head().latest != checkpoint_id:
            backend.remember(key, latest=before.seen.get(key), parent=before.parent)


def check_ownership(lineage: Lineage, folder: CheckpointDirectory, latest: str | None) -> None:
    """Refuse to save after a checkpoint that these rows know nothing of, as it and those before it would be deleted."""
    seen = lineage.seen.get(_lineage_key(folder))
    if latest in (None, seen, lineage.parent):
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


def _increment_base(folder: CheckpointDirectory, baseline: str | None) -> Base | None:
    """Return what an increment can rest on. It is None if nothing can, or if the increments are many or large."""
    head = folder.head()
    if baseline is None or baseline not in head.checkpoints:
        return None
    try:
        chain = folder.read(baseline, read_chain)
        for link, path in chain:
            for part in link.parts:
                check_size(path, part)
    except CheckpointError:  # The rows are whole in memory, and a full save makes them safe again.
        return None
    full_size, *increment_sizes = (link.size for link, _ in chain)
    if len(increment_sizes) >= MOST_INCREMENTS or sum(increment_sizes) >= full_size:
        return None
    return Base(id=baseline, checksum=head.checkpoints[baseline].checksum)


def manifest_of(
    pending: PendingCheckpoint, saved: Saved, specs: Mapping[str, TableSpec], seed: int, run: dict[str, Any] | None
) -> Manifest:
    """Return the manifest of a checkpoint whose files have been written, as if it had no parent."""
    tables = {
        name: TableEntry(
            rows=digest.rows,
            settings=specs[name].to_dict(),
            shows=digest.show_histogram,
            ageing=saved.ageing.get(name, []),
        )
        for name, digest in saved.digests.items()
    }
    return Manifest(
        format_version=FORMAT_VERSION,
        id=pending.id,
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
    """Replace a backend's tables with a checkpoint's, and return its manifest.

    Args:
        backend: The rows to replace.
        folder: Where the checkpoint is.
        which: "latest", "best" or a checkpoint's id.
        declared: By table, the settings that hold in place of those that were saved.
    """

    def load(manifest: Manifest, path: Location) -> Manifest:
        saved_specs = specs_of(manifest, path)
        revised = _revised_specs(saved_specs, backend.specs, declared or {}, path)
        backend.restore(manifest, path, saved_specs)
        revise(backend, revised)
        return manifest

    with backend.lock:
        latest = folder.head().latest
        manifest = folder.read(which, load)
        if which == "latest" and not folder.pin:
            latest = manifest.id  # A writer may have published it since the head was read.
        backend.remember(_lineage_key(folder), latest=latest, parent=manifest.id)
    return manifest


def _revised_specs(
    saved_specs: Mapping[str, TableSpec],
    present_specs: Mapping[str, TableSpec],
    declared: Mapping[str, Mapping[str, Any]],
    path: Location,
) -> dict[str, TableSpec]:
    """Return the saved settings that the declared ones change. Refuse saved rows that don't suit a present table."""
    revised = {}
    for name, present in present_specs.items():
        saved = saved_specs.get(name)
        if saved is None:
            continue
        if not saved.same_rows(present):
            raise CheckpointError(
                f"In {path}, {describe(name)} has {saved.differences(present)}. "
                "Declare it as it was saved, or restore into a new store."
            )
        spec = replace(saved, **declared.get(name, {}))
        if spec != saved:
            revised[name] = spec
    return revised


def revise(backend: Backend, declared: Mapping[str, TableSpec]) -> None:
    """Give restored tables the settings that they have been declared with, and say so."""
    if not declared:
        return
    saved = backend.specs
    backend.configure(declared)
    for name, spec in declared.items():
        notices.note(f"As declared, {describe(name)} has {spec.differences(saved[name])} as it was saved with.")


def specs_of(manifest: Manifest, path: Location) -> dict[str, TableSpec]:
    """Return the settings of a checkpoint's tables."""
    try:
        return {name: TableSpec.from_dict(table.settings) for name, table in manifest.tables.items()}
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise damaged(path / "manifest.json", f"has a table with bad settings ({error})") from None


def check_sizes(manifest: Manifest, path: Location, sizes: Mapping[str, int]) -> None:
    """Refuse a checkpoint from which other numbers of rows were read than its manifest states."""
    for name, size in sizes.items():
        if size != manifest.tables[name].rows:
            raise damaged(path, f"has {size:,} of the {manifest.tables[name].rows:,} rows of {describe(name)}")
