"""A job's workers and shards, kept alive for as long as the driver needs them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Self, TypeVar

from sparseloom import notices
from sparseloom.engines.base import Engine, LaunchSpec, Processes, ProcessRole, process_name
from sparseloom.engines.coordinator import Coordinator, ProcessLostError
from sparseloom.engines.layout import LayoutConfig
from sparseloom.engines.link import LiveDiscovery
from sparseloom.engines.task_board import CALL_PREFIX, Taken, TaskBoard
from sparseloom.engines.task_server import BoardWorkers
from sparseloom.errors import JobError, ShardError
from sparseloom.remote.address import Address
from sparseloom.remote.auth import JobSecret
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.server import Server
from sparseloom.remote.wire import Message
from sparseloom.store.store import Store, store_over

Result = TypeVar("Result")


class _WatchedBoard(TaskBoard):
    """A board that says when the driver has been given results."""

    def __init__(self, num_workers: int, check: Callable[[], None], on_results: Callable[[], None]) -> None:
        super().__init__(num_workers, check)
        self._on_results = on_results

    def take(self, name: str, num_taken: int) -> Taken:
        taken = super().take(name, num_taken)
        self._on_results()
        return taken


class WorkerPool:
    """Starts a job's processes, gives its workers tasks, and recovers from the loss of any process.

    The engine replaces the one that is lost. The others roll back in place: a worker drops the work in hand, and a
    shard its rows. Only if the engine can't replace one process are they all started anew. One thread uses a pool.

    Args:
        layout: How many processes there are.
        engine: What starts them.
        roots: The folders under which shards may read and write.
        max_restarts: How many losses in a row to recover from, with no progress in between.
    """

    def __init__(self, layout: LayoutConfig, engine: Engine, *, roots: Sequence[str], max_restarts: int) -> None:
        self.layout = layout
        self._engine = engine
        self._roots = roots
        self._max_restarts = max_restarts
        self._num_restarts = 0
        self._furthest_step = 0
        self._items_done_at_loss = 0
        self._shards_are_in_use = False
        self._running = ExitStack()
        self._board = _WatchedBoard(layout.num_workers, self._check, self._note_results)
        self.workers = BoardWorkers(self._board, layout.num_workers)
        """Runs tasks. After a loss they are run again, but within `with_recovery` its whole work begins anew."""

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *error: object) -> None:
        self._board.close()
        self._running.close()

    def _start(self) -> None:
        layout = self.layout
        members: list[tuple[ProcessRole, int]] = []
        members += [("shard", number) for number in range(layout.num_shards)]
        members += [("worker", number) for number in range(layout.num_workers)]
        names = [process_name(role, number) for role, number in members]
        self._secret = JobSecret.make(self._engine.tls)
        self.coordinator = Coordinator(names, layout.timeout, lambda: self._processes)

        server = Server(
            partial(self._answer, self.coordinator), Address(self._engine.listen_host, 0), self._secret.server
        )
        with ExitStack() as stack:
            stack.callback(server.stop)
            launch_spec = partial(
                LaunchSpec,
                coordinator=str(Address(self._engine.host, server.address.port)),
                secret=self._secret,
                timeout=layout.timeout,
                threads=layout.threads,
                gpu=layout.gpu,
                roots=list(self._roots),
            )
            specs = [launch_spec(role=role, number=number) for role, number in members]
            self._specs = {spec.name: spec for spec in specs}
            self._processes: Processes = self._engine.start(specs)
            stack.callback(self._processes.stop)
            stack.callback(self.coordinator.stop)
            self._running = stack.pop_all()

    def _answer(self, coordinator: Coordinator, request: Message) -> Message:
        if not request.header["call"].startswith(CALL_PREFIX):
            return coordinator.answer(request)
        return self._board.answer(request, coordinator.heeds)

    # Work

    def _check(self) -> None:
        """Look for a loss while the driver waits for tasks. Unless shards' rows are at stake, it is mended here."""
        try:
            self.coordinator.check()
        except ProcessLostError as loss:
            if self._shards_are_in_use:
                raise
            if self._board.num_items_done > self._items_done_at_loss:
                self._items_done_at_loss = self._board.num_items_done
                self.note_progress()
            self._recover(loss, "")

    def with_recovery(self, work: Callable[[Store], Result], seed: int | None = None) -> Result:
        """Return what `work` does with a store over blank shards. After each loss it is called again, with another."""
        [result] = self.stream_with_recovery(lambda store: [work(store)], seed)
        return result

    def stream_with_recovery(
        self, work: Callable[[Store], Iterable[Result]], seed: int | None = None
    ) -> Iterator[Result]:
        """Yield what `work` gives, as `with_recovery` does. Called again, it must leave out what it has given."""
        while True:
            try:
                with self._blank_store(seed) as store:
                    yield from work(store)
                return
            except ProcessLostError as loss:
                cause = ProcessLostError(str(loss))  # Without its traceback, which holds on to the attempt's memory.
            self._recover(cause, ", from the last checkpoint")

    @contextmanager
    def _blank_store(self, seed: int | None) -> Iterator[Store]:
        coordinator = self.coordinator
        access = self._secret.of_generation(coordinator.generation).client
        self._shards_are_in_use = True
        try:
            cluster = Cluster(LiveDiscovery(coordinator.shard_addresses), access, seed, self.layout.timeout)
            with closing(store_over(ShardedBackend(cluster))) as store:
                yield store
        except ShardError as error:
            coordinator.fail(ProcessLostError(str(error).rstrip(".")))
            raise coordinator.failure() or error from None
        finally:
            self._shards_are_in_use = False

    def clear(self) -> None:
        """Get ready for another run: blank the shards, and replace any process that the last one has ended."""
        self._furthest_step = 0
        if not self._roll_back_in_place():
            self._start_anew()

    # Recovery

    def note_progress(self) -> None:
        """Hear that work has been done which no loss can undo, such as a checkpoint. Earlier losses count no more."""
        self._num_restarts = 0

    def note_step(self, step: int) -> None:
        """Hear that training has come to a step. Coming further than ever before is progress too."""
        if step > self._furthest_step:
            self._furthest_step = step
            self.note_progress()

    def _note_results(self) -> None:
        if not self._shards_are_in_use:  # Else a loss would have the same tasks run again.
            self.note_progress()

    def _recover(self, loss: ProcessLostError, from_where: str) -> None:
        if self._num_restarts == self._max_restarts:
            raise JobError(
                f"Gave up after {self._max_restarts} restart(s): {loss}. The last checkpoint is whole, and the same "
                "command resumes."
            ) from None
        self._num_restarts += 1
        notices.note(f"{loss}. Restart {self._num_restarts} of {self._max_restarts}{from_where}.")
        if not self._roll_back_in_place():
            notices.note(f"The {self.layout.engine} engine can't replace that process alone, so all start anew.")
            self._start_anew()

    def _start_anew(self) -> None:
        self._running.close()
        for name in self._specs:
            self._board.requeue(name)
        self._start()

    def _roll_back_in_place(self) -> bool:
        """Replace the processes that are lost or don't roll back in time. Return False if the engine can't."""
        coordinator = self.coordinator
        coordinator.roll_back()
        deadline = time.monotonic() + self.layout.timeout
        replaced: set[str] = set()  # A replacement that is lost in its turn is another loss.
        while True:
            for name in coordinator.lost().keys() - replaced:
                replaced.add(name)
                if not self._replace(name):
                    return False
            late = coordinator.wait_for_rollback()
            if not late or time.monotonic() > deadline:
                return all(self._replace(name) for name in late)

    def _replace(self, name: str) -> bool:
        incarnation = self.coordinator.expect_replacement(name)
        self._board.requeue(name)
        return self._processes.replace(replace(self._specs[name], incarnation=incarnation))
