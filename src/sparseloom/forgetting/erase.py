"""`sl.forget`, and what `sparseloom forget` shares with it."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import ChainLink
from sparseloom.errors import InputError, reading
from sparseloom.forgetting import id_lists, other_files
from sparseloom.forgetting.checkpoints import CheckpointEraser, state_of
from sparseloom.forgetting.people import People
from sparseloom.forgetting.places import why_none
from sparseloom.forgetting.run_values import JOINED_FILE
from sparseloom.fs import files
from sparseloom.training.trials import TRIALS_FOLDER


@dataclass(frozen=True)
class Erasure:
    """What `sl.forget` has done."""

    erased: int
    """How many of the ids were found."""
    not_found: list[Any]
    """The others, as they were given."""
    places: dict[str, int]
    """For each table, history, joined file or catalogue that had any of the ids, how many."""
    checkpoints: int
    """How many were rewritten."""


def forget(path: str | os.PathLike[str], column: str, ids: Any) -> Erasure:
    """Erase some people from a run or a saved store, in place, and from every checkpoint that it keeps.

    Their rows, counts, crosses, histories and lines of joined files go, and all else keeps its bits. If it is killed,
    call it again. A model or a store that is in memory already keeps what it has, so load or restore it afterwards.

    Args:
        path: The folder.
        column: The column that has the ids, or a saved store's table.
        ids: The values as the data has them: a list, an array or a column, or the `pathlib.Path` of a file.

    Returns:
        An object with the number `erased`, the list `not_found`, the `places` that had any, and the number of
        `checkpoints` that were rewritten.

    Example:
        sl.forget("runs/daily", "user", ["ann", 42]).not_found
    """
    if not isinstance(column, str):
        raise InputError(f"column must be a name, not {type(column).__name__}. The order is: path, column, ids.")
    people = id_lists.from_file(ids, column) if isinstance(ids, os.PathLike) else id_lists.from_values(ids)
    return erase(path, column, people)


def erase(uri: files.Uri, column: str, people: People) -> Erasure:
    """Erase people from a folder, and from the trial that a search has in hand there."""
    folder = CheckpointDirectory(uri)
    if folder.pin:
        raise InputError(f"Ids are erased from every checkpoint. Give {folder.path} without @{folder.pin}.")
    if not folder.has_been_written_to():
        folder.manifest("latest")  # For its error, since locking would make the folder.

    with ExitStack() as locks:
        locks.enter_context(folder.locked())
        with reading(str(folder.path)):
            trials = [
                CheckpointDirectory(path) for path in files.children(folder.path / TRIALS_FOLDER) if path.is_dir()
            ]
        for trial in trials:
            locks.enter_context(trial.locked())
        erasers = [CheckpointEraser(run, column, people) for run in (folder, *trials)]
        _require_column(erasers, column)

        num_rewritten = 0
        for eraser in erasers:
            other_files.remove_leftovers(eraser.folder)
            num_rewritten += eraser.erase()
            if any(places.has_sample_lists for places in eraser.places.values()):
                other_files.erase_sample_lists(eraser.folder)
            other_files.erase_reasons(eraser.folder, people)
            other_files.renew_report(eraser.folder, people)

    if not any(eraser.places for eraser in erasers):
        folder.manifest("latest")  # For its error. The leftovers of a run that never saved have gone all the same.
    if people.doubt and not people.places:
        raise InputError(people.doubt)
    for place in people.places:
        if place.startswith(JOINED_FILE):
            notices.note(f"Take them out of your own {place} too, as whatever else reads it would store them again.")
    not_found = people.not_found.to_pylist()
    return Erasure(len(people.names) - len(not_found), not_found, people.places, num_rewritten)


def _require_column(erasers: list[CheckpointEraser], column: str) -> None:
    """Refuse a column by which no checkpoint keeps anything, unless there is no checkpoint to ask."""
    if any(not places.is_empty for eraser in erasers for places in eraser.places.values()):
        return
    for eraser in erasers:
        if eraser.places:
            manifest, path = eraser.folder.read(list(eraser.places)[-1], ChainLink)
            raise InputError(f"{erasers[0].folder.path} {why_none(column, state_of(manifest, path), manifest.tables)}")
