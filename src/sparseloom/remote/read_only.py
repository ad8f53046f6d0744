"""A shard that holds its share of a folder's checkpoints for `sparseloom serve`, and changes nothing."""

import threading
import time
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import CheckpointError, ShardError, SparseloomError
from sparseloom.fs.files import Location
from sparseloom.remote import validation, wire
from sparseloom.remote.wire import POLL_SECONDS, Arrays, Header, Message, WrongShardError
from sparseloom.store.reading import read_counts, read_rows, table_names
from sparseloom.store.served_rows import ServedRows
from sparseloom.store.share import Share
from sparseloom.store.table_memory import TableMemory

CLUSTER_ID = "read-only"
"""All read-only shards are members of this cluster from the start, so no client makes them join one."""
LEASE_SECONDS = 60.0
"""How long a server that has gone silent keeps its checkpoints in memory."""


class _Lease(NamedTuple):
    """One server's claim on some checkpoints."""

    renewed_at: float
    checkpoints: list[str]


class ReadOnlyShard:
    """One share of the checkpoints that servers have asked it to `hold`. Each call is a method `_on_CALL`.

    Every read names its checkpoint, so an answer can't mix two.
    """

    def __init__(self, folder: CheckpointDirectory, share: Share) -> None:
        """Load the share of the folder's best checkpoint, or of the one that the folder is pinned to."""
        self.finished = threading.Event()
        """Never set, as a read-only shard has no workers to wait for."""
        self._folder = CheckpointDirectory(folder.path)  # Without the pin, as every call names its checkpoint.
        self._share = share
        self._member = [CLUSTER_ID, *share]
        self._lock = threading.Lock()
        self._changing = threading.Lock()  # Held while a checkpoint is loaded or settled.
        self._leases: dict[str, _Lease] = {}  # By client.

        first = folder.read("best", lambda manifest, path: ServedRows(manifest, path, share))
        _warm_up(first)
        self._pinned = first.manifest.id if folder.pin else None
        loaded: Future[ServedRows] = Future()
        loaded.set_result(first)
        self._held = {first.manifest.id: loaded}  # By checkpoint. Some may still be loading.

    def has_call(self, call: str) -> bool:
        """Return whether this is the name of a call that it answers."""
        return hasattr(self, f"_on_{call}")

    def answer(self, request: Message) -> Message:
        """Return the reply to a request. Any thread may call this."""
        header = request.header
        validation.check_protocol(header)
        call = header["call"]
        if not self.has_call(call):
            raise ShardError("it is read-only, and answers only `sparseloom serve`.")
        if call != "hello" and header["member"] != self._member:
            raise WrongShardError("it isn't the shard that was there before.")
        reply: Message = getattr(self, f"_on_{call}")(header, iter(request.arrays))
        return reply

    def contents(self) -> tuple[int, list[TableMemory]]:
        """Return the step of the checkpoint that it loaded last, and the rows of all that it holds, for metrics."""
        loaded = self._loaded()
        step = loaded[-1].step if loaded else 0
        return step, list(dict.fromkeys(memory for rows in loaded for memory in rows.memories))

    def _loaded(self) -> list[ServedRows]:
        loads = list(self._held.values())
        return [load.result() for load in loads if load.done() and not load.exception()]

    def _on_hello(self, header: Header, arrays: Arrays) -> Message:
        return Message({"instance": str(self._share), "member": self._member})

    def _on_hold(self, header: Header, arrays: Arrays) -> Message:
        """Renew a server's lease on some checkpoints, and answer once the one that it `needs` has been read."""
        needed = str(header["needs"])
        self._check_pin(needed)
        with self._lock:
            self._renew_lease(str(header["client"]), [needed, *map(str, header["keeps"])])
            load = self._held.get(needed) or self._start_loading(needed)

        if not wait([load], POLL_SECONDS).done:
            return Message.pending()
        if load.exception():
            with self._lock:  # The next call tries again.
                self._held = {checkpoint: other for checkpoint, other in self._held.items() if other is not load}
        rows = load.result()
        if len(self._held) == 1 and not rows.is_settled and not self._changing.locked():
            threading.Thread(target=self._settle, args=(rows,), daemon=True).start()
        return Message({"fingerprint": rows.manifest.fingerprint, "sizes": rows.sizes})

    def _check_pin(self, needed: str) -> None:
        """Refuse any checkpoint but the pinned one, which has another id once `forget` has rewritten it."""
        if self._pinned in (None, needed) or needed in self._held:
            return
        if self._folder.head().successor(self._pinned) != needed:
            raise ShardError(f"it is pinned to checkpoint {self._pinned}, and can't hold {needed}. Pin both alike.")
        self._pinned = needed

    def _settle(self, rows: ServedRows) -> None:
        with self._changing:
            rows.settle()

    def _renew_lease(self, client: str, checkpoints: list[str]) -> None:
        """Note what a server holds, and let go of the checkpoints that no live server does."""
        now = time.monotonic()
        self._leases[client] = _Lease(now, checkpoints)
        self._leases = {
            holder: lease for holder, lease in self._leases.items() if now - lease.renewed_at < LEASE_SECONDS
        }
        wanted = {checkpoint for lease in self._leases.values() for checkpoint in lease.checkpoints}
        self._held = {checkpoint: load for checkpoint, load in self._held.items() if checkpoint in wanted}

    def _start_loading(self, checkpoint: str) -> Future[ServedRows]:
        load: Future[ServedRows] = Future()
        self._held[checkpoint] = load
        threading.Thread(target=self._load, args=(checkpoint, load), daemon=True).start()
        return load

    def _load(self, checkpoint: str, load: Future[ServedRows]) -> None:
        def read(manifest: Manifest, path: Location) -> ServedRows:
            with self._changing:
                newest = next(reversed(self._loaded()), None)
                if newest:
                    newest.settle()
                return ServedRows(manifest, path, self._share, earlier=newest)

        # A failure is kept as a new error, since a traceback's frames would keep the rows that were read so far.
        try:
            load.set_result(self._folder.read(checkpoint, read))
        except SparseloomError as error:
            load.set_exception(CheckpointError(str(error)))
        except Exception as error:
            load.set_exception(CheckpointError(f"it can't read {checkpoint}: {error!r}."))

    def _on_pull(self, header: Header, arrays: Arrays) -> Message:
        return validation.answer_pull(self._rows_of(header["checkpoint"]), {**header, "train": False}, arrays)

    def _on_has(self, header: Header, arrays: Arrays) -> Message:
        rows = self._rows_of(header["checkpoint"])
        has_row = rows.has(header["table"], wire.take_array(arrays, np.uint64))
        return Message({}, [has_row.view(np.uint8)])

    def _rows_of(self, checkpoint: str) -> ServedRows:
        load = self._held.get(checkpoint)
        if load is None or not load.done():
            raise ShardError(f"it doesn't hold checkpoint {checkpoint} yet.")
        return load.result()


def _warm_up(rows: ServedRows) -> None:
    """Read once from each table. A kernel's first call may compile it, which takes longer than a server waits."""
    for name in table_names(rows):
        ids = np.zeros(1, np.uint64)
        read_rows(rows, name, ids)
        read_counts(rows, name, ids)
        rows.has(name, ids)
