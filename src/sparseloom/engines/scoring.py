"""`eval` and `predict` on workers and shards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from sparseloom.config.job import Job
from sparseloom.data import spread
from sparseloom.engines.base import Engine
from sparseloom.engines.catalog import open_engine
from sparseloom.engines.driver import check_importable, readable_by_workers
from sparseloom.engines.layout import LayoutConfig
from sparseloom.engines.pool import WorkerPool
from sparseloom.fs.files import Location
from sparseloom.inference.scoring_cluster import Rows, scratch_folder
from sparseloom.store.store import Store, backend_of

Result = TypeVar("Result")


@contextmanager
def open_cluster(layout: Job, rows: Rows) -> Iterator["ScoringCluster"]:
    """Start the processes that a layout asks for. They run this thread's tasks during the block."""
    if rows.model_fn is not None:
        check_importable(rows.model_name, rows.model_fn)
    engine = open_engine(layout.engine)
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder(layout, rows.folder))
        roots = [str(folder.resolve()) for folder in (rows.folder.path / "checkpoints", scratch)]
        pool = WorkerPool(LayoutConfig.of(layout), engine, roots=roots, max_restarts=layout.max_restarts)
        stack.enter_context(pool)
        stack.enter_context(spread.on(pool.workers))
        yield ScoringCluster(pool, engine, rows, scratch)


class ScoringCluster:
    """The `scoring_cluster.Cluster` of a pool."""

    def __init__(self, pool: WorkerPool, engine: Engine, rows: Rows, scratch: Location) -> None:
        self._pool = pool
        self._engine = engine
        self._rows = rows
        self._scratch = scratch

    def shareable(self, data: Any) -> Any:
        return readable_by_workers(data, self._engine, self._scratch / "data")

    def with_rows(self, work: Callable[[], Iterable[Result]]) -> Iterator[Result]:
        def load_and_work(store: Store) -> Iterator[Result]:
            self._rows.restore(backend_of(store), self._scratch / "model")
            for result in work():
                self._pool.note_progress()
                yield result

        return self._pool.stream_with_recovery(load_and_work)
