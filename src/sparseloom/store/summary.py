"""What a checkpoint holds."""

import os
from pathlib import Path
from typing import Any

from sparseloom.checkpoint.folder import Folder
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.checkpoint.parts import check_size, read_verified
from sparseloom.store.spec import DENSE

_VERIFIED_UP_TO = 1 << 30


def summarise(uri: str | os.PathLike[str]) -> dict[str, Any]:
    """The best checkpoint in a folder. Its files' checksums are verified if that is quick, and else their sizes."""
    return Folder(uri).read("best", _summarise)


def _summarise(manifest: Manifest, path: Path) -> dict[str, Any]:
    size = sum(part.size for part in manifest.parts)
    for part in manifest.parts:
        check_size(path, part)
        if size <= _VERIFIED_UP_TO:
            read_verified(path, part)
    tables, dense = {}, {}
    for name, table in manifest.tables.items():
        optimizer = table.settings["optimizer"]
        if name.startswith(DENSE):
            dense[name.removeprefix(DENSE)] = {"shape": table.settings["shape"], "optimizer": optimizer}
        else:
            tables[name] = {"rows": table.rows, "dim": table.settings["dim"], "optimizer": optimizer}
    return {
        "format_version": manifest.format_version,
        "checkpoint": manifest.id,
        "created": manifest.created,
        "step": manifest.step,
        "fingerprint": manifest.fingerprint,
        "bytes": size,
        **({"model": manifest.run["job"]["model"]} if manifest.run else {}),
        "tables": tables,
        "dense": dense,
    }
