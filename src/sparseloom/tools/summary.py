"""What a checkpoint holds, and whether its files are whole."""

from functools import partial
from typing import Any

from sparseloom.checkpoint import attachments, history
from sparseloom.checkpoint.damage import interpreting
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.head import Head
from sparseloom.checkpoint.manifest import MANIFEST_FILE, Manifest, read_chain
from sparseloom.checkpoint.row_files import check_size, read_verified
from sparseloom.checkpoint.shared_files import SharedFile
from sparseloom.data.histories.events import EVENT
from sparseloom.fs.files import Location, Uri
from sparseloom.store.checkpointing import specs_of
from sparseloom.store.spec import DENSE, RESERVED, WAITING, TableSpec

_MAX_BYTES_VERIFIED_UNASKED = 1 << 30


def summarise(uri: Uri, verify: bool = False) -> dict[str, Any]:
    """Describe a folder's best checkpoint, or its latest if none is published, as `inspect --json` prints it.

    Its files' checksums are verified if that is quick, and else their sizes. With `verify`, every file of every
    checkpoint in the folder is read.
    """
    folder = CheckpointDirectory(uri)
    summary = folder.read("best" if folder.head().best else "latest", _describe_checkpoint)
    head = folder.head()
    summary["published"] = summary["checkpoint"] == head.best
    summary["checkpoints"] = _list_checkpoints(head)
    if verify:
        names = head.with_bases([summary["checkpoint"]]) if folder.pin else head.checkpoints
        folder.pin = None  # Or every read would be of the pinned one.
        verify_one = partial(_verify, verified=set())
        summary["verified_files"] = sum(folder.read(name, verify_one) for name in sorted(names, reverse=True))
    return summary


def _list_checkpoints(head: Head) -> list[dict[str, Any]]:
    undone = head.undone
    return [
        {
            "id": name,
            "step": entry.step,
            "day": entry.day,
            "base": entry.base,
            "undone": name in undone,
            "latest": name == head.latest,
            "best": name == head.best,
        }
        for name, entry in head.checkpoints.items()
    ]


def _verify(manifest: Manifest, path: Location, verified: set[SharedFile]) -> int:
    """Verify a checkpoint's own files and those not yet `verified`. Return their number, with one for its manifest."""
    for part in manifest.parts:
        read_verified(path, part)
    shared = set(attachments.shared_files_of(manifest)) - verified
    for file in shared:
        file.verify()
    verified |= shared
    return 1 + len(manifest.parts) + len(shared)


def _describe_checkpoint(manifest: Manifest, path: Location) -> dict[str, Any]:
    chain = read_chain(manifest, path)
    size = sum(link.manifest.size for link in chain)
    check = read_verified if size <= _MAX_BYTES_VERIFIED_UNASKED else check_size
    for link in chain:
        for part in link.manifest.parts:
            check(link.folder, part)
    shared = attachments.shared_files_of(manifest)
    is_quick = size + sum(file.size for file in shared) <= _MAX_BYTES_VERIFIED_UNASKED
    for file in shared:
        if is_quick:
            file.verify()
        else:
            file.check_size()

    summary: dict[str, Any] = {
        "format_version": manifest.format_version,
        "checkpoint": manifest.id,
        "created": manifest.created,
        "step": manifest.step,
    }
    if manifest.day:
        summary["day"] = manifest.day
    summary["fingerprint"] = manifest.fingerprint
    summary["bytes"] = size
    if manifest.run:
        with interpreting(path / MANIFEST_FILE):
            summary.update(_describe_run(manifest.run, path.parent.parent))

    summary["tables"] = {}
    summary["dense"] = {}
    for name, spec in specs_of(manifest, path).items():
        settings = manifest.tables[name].settings
        if name.startswith(DENSE):
            summary["dense"][name.removeprefix(DENSE)] = {key: settings[key] for key in ("shape", "optimizer")}
        elif not name.startswith(RESERVED):
            summary["tables"][name] = _describe_table(manifest, name, spec)
    return summary


def _describe_run(run: dict[str, Any], folder: Location) -> dict[str, Any]:
    description = {"model": run["job"]["model"]}
    if run.get("catalogue"):
        retrieval = run["encoding"]["retrieval"]
        description |= {"user": retrieval["user"], "item": retrieval["item"], "items": run["catalogue"]["size"]}
    histories = run["encoding"].get("histories")
    if histories:
        description["history_events"] = sum(map(_count_events, histories))
    archived = [page for _, page in history.pages_back_from(folder, history.last_page_of(run))]
    pages = [*reversed(archived), run]
    days = [{key: day[key] for key in day if key != "insight"} for page in pages for day in page.get("days", ())]
    if days:
        description["days"] = days
    return description


def _count_events(stored: dict[str, Any]) -> int:
    return int(sum(file.size for log in stored["logs"] for file in log["files"]) // EVENT.itemsize)


def _describe_table(manifest: Manifest, name: str, spec: TableSpec) -> dict[str, Any]:
    table = manifest.tables[name]
    shows = {f"<{2**power}": rows for power, rows in enumerate(table.shows) if rows}
    description = {"rows": table.rows, "bytes": table.rows * spec.stride, **table.settings, "shows": shows}
    if WAITING + name in manifest.tables:
        description["waiting"] = manifest.tables[WAITING + name].rows
    return description
