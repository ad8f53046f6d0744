"""A model to and from ROOT/DT, a folder of our checkpoints, with TensorNet's ROOT/_checkpoint naming the latest."""

import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import CheckpointError
from sparseloom.fs import files
from sparseloom.fs.files import Location, Uri
from sparseloom.store import checkpointing, guards
from sparseloom.store.backend import Backend
from sparseloom.store.spec import DENSE
from sparseloom.store.store import backend_of
from sparseloom.tensornet._impl import ranks
from sparseloom.tensornet._impl.dense_weights import fitting
from sparseloom.tensornet._impl.model_state import ModelState
from sparseloom.tools.tensornet import dense, layout
from sparseloom.tools.tensornet.importing import import_checkpoint


def is_ours(folder: Location) -> bool:
    return folder.is_dir() and CheckpointDirectory(folder).head().latest is not None


def holds_one(folder: Location) -> bool:
    return is_ours(folder) or layout.is_checkpoint(folder)


def find(root: Location, include_dt: bool) -> Location | None:
    """The folder to load. None only if nothing has been saved there."""
    folder = root if include_dt else layout.day_folder(root)
    if holds_one(folder):
        return folder
    if not include_dt and layout.last_day(root) is not None:
        raise CheckpointError(f"{root / layout.POINTER} names {folder}, which holds no checkpoint.")
    if days := sorted((each for each in files.children(root) if holds_one(each)), key=str):
        raise CheckpointError(
            f"{root} {'is not one day' if include_dt else f'has no {layout.POINTER} file'}. "
            f"To load {days[-1]}, give that folder, with include_dt=True."
        )
    return None


def read_last_train_dt(filepath: Uri) -> str | None:
    """The `dt` of the last save to this folder, or None if there has been none."""
    root = files.locate(filepath)
    day = layout.last_day(root)
    return CheckpointDirectory(root).manifest("latest").day if day is None and is_ours(root) else day


def check_place(contents: ModelState, root: Location, day: str, overwrite: bool | None) -> bool:
    """Refuse a save that would delete checkpoints unasked. Returns whether it may replace another store's.

    A model that came from this root may train one of its days again.
    """
    folder = root / day if day else root
    home = contents.home
    if overwrite is None:
        overwrite = bool(day) and str(root.resolve()) in home.roots
        if not overwrite and is_ours(folder):
            checkpointing.check_ownership(
                backend_of(home.store).lineage, CheckpointDirectory(folder), CheckpointDirectory(folder).head().latest
            )
    elif not overwrite and holds_one(folder):
        raise CheckpointError(f"{folder} holds a checkpoint, and overwrite is False.")
    return overwrite


def save(contents: ModelState, iterations: Any, root: Location, day: str, overwrite: bool | None) -> None:
    overwrite = check_place(contents, root, day, overwrite)
    began_by_another = layout.last_day(root) is not None
    contents.settle()
    with ranks.current().pause() as first:
        if first:
            rows = _prepare(contents, int(iterations))
            _write(backend_of(contents.home.store), rows, root, day, overwrite)
    if day and not began_by_another:
        contents.home.roots.add(str(root.resolve()))


def _prepare(contents: ModelState, iterations: int) -> dict[str, Rows]:
    """Evict rows, and return the variables' values as those of dense parameters, which now exist."""
    backend = backend_of(contents.home.store)
    for table in contents.tables:
        table.evict()
    values = {name: np.asarray(weight.variable.numpy()) for name, weight in contents.weights.items()}
    known, specs, rows = backend.specs, {}, {}
    for name, value in {**values, dense.ITERATIONS: np.array(iterations, np.int64)}.items():
        key = fitting(DENSE + name, (floats := dense.as_floats(value)).shape, known)
        specs[key], rows[key] = dense.make_parameter(key, floats)
    contents.home.declare(specs, {key: each.weights for key, each in rows.items()})
    return rows


@guards.uninterrupted
def _write(backend: Backend, variables: Mapping[str, Rows], root: Location, day: str, overwrite: bool) -> None:
    with backend.lock:
        for name, rows in variables.items():
            backend.replace(name, rows)
        checkpointing.save(
            backend, CheckpointDirectory(root / day if day else root), day=day or None, overwrite=overwrite
        )
        layout.set_last_day(root, day)


@contextmanager
def converted(folder: Location, contents: ModelState) -> Iterator[Location]:
    """One of our folders as it is, and one of TensorNet's imported for a while, to where every shard can read it."""
    if is_ours(folder):
        yield folder
        return
    if ranks.current().shares_a_disk:
        scratch = files.locate(tempfile.mkdtemp(prefix="sparseloom-"))
    else:
        scratch = folder.parent / f".sparseloom-{secrets.token_hex(8)}"
    try:
        saved = layout.tables(folder)
        kinds = {table.name: table.settings.kind for table in contents.tables if table.name in saved}
        import_checkpoint(folder, scratch, kinds, seed=contents.home.store.seed, only=kinds)
        yield scratch
    finally:
        files.remove_tree(scratch)
