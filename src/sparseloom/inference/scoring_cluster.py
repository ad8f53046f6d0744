"""What `eval` and `predict` need of workers and shards, and the scratch folders that they share with them."""

import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.job import Job
from sparseloom.errors import writing
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.models.catalog import ModelFn
from sparseloom.store.backend import Backend

Result = TypeVar("Result")


class Cluster(Protocol):
    """Workers, which run this thread's tasks for as long as they are open, and shards for one checkpoint's rows."""

    def shareable(self, data: Any) -> Any:
        """Return a user's data in a form that workers can read."""

    def with_rows(self, work: Callable[[], Iterable[Result]]) -> Iterator[Result]:
        """Load the rows, and yield what `work` gives. After a loss they are loaded again, and it is called again."""


class Rows(NamedTuple):
    """Where a cluster finds a model."""

    folder: CheckpointDirectory
    restore: Callable[[Backend, Location], None]
    """Loads the rows, from the folder or by way of a copy at the given path. Training may prune it at any time."""
    model_name: str
    model_fn: ModelFn | None


OpenCluster: TypeAlias = Callable[[Job, Rows], AbstractContextManager[Cluster]]
"""Starts the processes that a job's layout asks for."""


@contextmanager
def scratch_folder(layout: Job, run: CheckpointDirectory) -> Iterator[Location]:
    """Yield a path for a new folder that the job's processes can all reach, and remove that afterwards."""
    if layout.engine == "local":
        with private_folder() as private:
            yield private
        return
    folder = run.path.absolute() / f".sparseloom-scoring-{secrets.token_hex(4)}"
    try:
        yield folder
    finally:
        files.remove_tree(folder)


@contextmanager
def private_folder() -> Iterator[Path]:
    """Yield a temporary folder that the machine's other users can't read."""
    with writing("a temporary folder"):
        temporary = tempfile.TemporaryDirectory(prefix="sparseloom-", ignore_cleanup_errors=True)
    with temporary as folder:
        yield Path(folder)
