"""What a checkpoint holds, and whether its files are whole."""

from typing import Any

from sparseloom.checkpoint.damage import interpreting
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest, read_chain
from sparseloom.checkpoint.row_files import check_size, read_verified
from sparseloom.fs.files import Location, Uri
from sparseloom.store.checkpointing import specs_of
from sparseloom.store.spec import DENSE, RESERVED, WAITING

_VERIFIED_UP_TO = 1 << 30


def summarise(uri: Uri, verify: bool = False) -> dict[str, Any]:
    """Describe a folder's best checkpoint, or its latest if none is published.

    Its files' checksums are verified if that is quick, and else their sizes. With `verify`, every file of every
    checkpoint in the folder is read.
    """
    folder = CheckpointDirectory(uri)
    summary = folder.read("best" if folder.head().best else "latest", _summarise)
    head = folder.head()
    summary["published"] = summary["checkpoint"] == head.best
    undone = head.undone
    summary["checkpoints"] = [
        {"id": name, "step": kept.step, "day": kept.day, "base": kept.base, "undone": name in undone}
        | {pointer: name == getattr(head, pointer) for pointer in ("latest", "best")}
        for name, kept in head.checkpoints.items()
    ]
    if verify:
        wanted = head.with_bases([summary["checkpoint"]]) if folder.pin else head.checkpoints
        folder.pin = None
        summary["verified_files"] = sum(folder.read(name, _verify) for name in sorted(wanted, reverse=True))
    return summary


def _verify(manifest: Manifest, path: Location) -> int:
    for part in manifest.parts:
        read_verified(path, part)
    return 1 + len(manifest.parts)


def _summarise(manifest: Manifest, path: Location) -> dict[str, Any]:
    links = read_chain(manifest, path)
    size = sum(link.size for link, _ in links)
    for link, folder in links:
        for part in link.parts:
            (read_verified if size <= _VERIFIED_UP_TO else check_size)(folder, part)
    tables, dense = {}, {}
    with interpreting(path / "manifest.json"):
        model = {"model": manifest.run["job"]["model"]} if manifest.run else {}
        days = [{key: day[key] for key in day if key != "insight"} for day in (manifest.run or {}).get("days", ())]
    for name, spec in specs_of(manifest, path).items():
        table, optimizer = manifest.tables[name], manifest.tables[name].settings["optimizer"]
        if name.startswith(DENSE):
            dense[name.removeprefix(DENSE)] = {"shape": table.settings["shape"], "optimizer": optimizer}
        elif not name.startswith(RESERVED):
            shows = {f"<{2**n}": rows for n, rows in enumerate(table.shows) if rows}
            tables[name] = {"rows": table.rows, "bytes": table.rows * spec.stride, **table.settings, "shows": shows}
            if waiting := manifest.tables.get(WAITING + name):
                tables[name]["waiting"] = waiting.rows
    return {
        "format_version": manifest.format_version,
        "checkpoint": manifest.id,
        "created": manifest.created,
        "step": manifest.step,
        **({"day": manifest.day} if manifest.day else {}),
        "fingerprint": manifest.fingerprint,
        "bytes": size,
        **model,
        **({"days": days} if days else {}),
        "tables": tables,
        "dense": dense,
    }
