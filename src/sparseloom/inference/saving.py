"""`Model.save`: a model in memory as a run's folder with one checkpoint."""

from sparseloom.checkpoint import history
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.errors import CheckpointError, writing
from sparseloom.fs.files import Location, remove_tree
from sparseloom.store import checkpointing
from sparseloom.store.backend import Backend
from sparseloom.training.state import RunState
from sparseloom.training.trials import SEARCH_FILE

_FILES_OF_A_RUN = ("settings.toml", "report.html", "metrics.jsonl", SEARCH_FILE)


def save(backend: Backend, state: RunState, origin: Location, folder: CheckpointDirectory, overwrite: bool) -> None:
    """Publish the rows as the folder's model. `origin` is the run's own folder, which may be gone."""
    existed = folder.path.exists()
    has_locked = False
    try:
        with folder.locked():
            has_locked = True
            is_taken = folder.head().latest is not None
            if is_taken and not overwrite:
                raise CheckpointError(
                    f"{folder.path} already holds a model. Save elsewhere, or pass overwrite=True to replace it."
                )
            run = state.model_copy(update={"relative_paths": {}}).model_dump()  # Those lead from `origin`.
            checkpointing.save(backend, folder, run, day=_finished_day(state), overwrite=True)
            if state.archive and origin.exists():
                history.copy_pages(origin, state.archive.last_page, folder.path)
            if is_taken:
                _remove_outdated_files(folder.path)
    except BaseException:
        if has_locked:  # Or else what is there may be the beginning of another's run.
            folder.remove_if_unused(keep_folder=existed)
        raise


def _finished_day(state: RunState) -> str | None:
    return state.days[-1].day if state.days and not state.today else None


def _remove_outdated_files(folder: Location) -> None:
    """Remove what describes the model that has been replaced."""
    with writing(f"to {folder}"):
        for name in _FILES_OF_A_RUN:
            (folder / name).unlink(missing_ok=True)
        if (folder / "drift" / "latest.json").exists():
            remove_tree(folder / "drift")
