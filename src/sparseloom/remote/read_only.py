"""A shard that holds its share of a folder's checkpoints for `sparseloom serve`, and changes nothing."""

import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress

import numpy as np

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import CheckpointError, ShardError, SparseloomError
from sparseloom.fs.files import Location
from sparseloom.remote import wire
from sparseloom.remote.validation import Arrays, Header, check_protocol, pull
from sparseloom.remote.wire import SECONDS_A_POLL, Message, WrongShardError
from sparseloom.store.read_only import ReadOnlyBackend
from sparseloom.store.reading import read_counts, read_rows, table_names
from sparseloom.store.share import Share
from sparseloom.store.table_memory import TableMemory

CLUSTER = "read-only"
LEASE_SECONDS = 60.0
"""How long a server that has gone silent keeps its checkpoints in memory."""


class ReadOnlyShard:
    """Every read names its checkpoint, so an answer can't mix two. Servers say which ones they need with `hold`."""

    CALLS = ("hello", "hold", "pull", "has")

    def __init__(self, folder: CheckpointDirectory, share: Share) -> None:
        self.finished = threading.Event()
        self._folder, self._share, self._lock = folder, share, threading.Lock()
        self._leases: dict[str, tuple[float, list[str]]] = {}
        first = folder.read("best", lambda manifest, path: ReadOnlyBackend(manifest, path, share))
        _warm_up(first)
        self._pinned = first.manifest.id if folder.pin else None
        self._held: dict[str, Future[ReadOnlyBackend]] = {first.manifest.id: Future()}
        self._held[first.manifest.id].set_result(first)

    def answer(self, request: Message) -> Message:
        header = request.header
        check_protocol(header)
        if header["call"] not in self.CALLS:
            raise ShardError("it is read-only, and answers only `sparseloom serve`.")
        if header["call"] != "hello" and header["member"] != [CLUSTER, *self._share]:
            raise WrongShardError("it isn't the shard that was there before.")
        reply: Message = getattr(self, f"_on_{header['call']}")(header, iter(request.arrays))
        return reply

    def _ready(self) -> list[ReadOnlyBackend]:
        return [each.result() for each in list(self._held.values()) if each.done() and not each.exception()]

    def contents(self) -> tuple[int, list[TableMemory]]:
        """The step of the checkpoint that it loaded last, and the rows of each that it holds."""
        ready = self._ready()
        return ready[-1].step if ready else 0, [each.memory for each in ready]

    def _on_hello(self, header: Header, arrays: Arrays) -> Message:
        return Message({"instance": str(self._share), "member": [CLUSTER, *self._share]})

    def _on_hold(self, header: Header, arrays: Arrays) -> Message:
        """Renew a server's lease on some checkpoints, and answer once the one that it `needs` has been read."""
        needed, now = str(header["needs"]), time.monotonic()
        if self._pinned not in (None, needed):
            raise ShardError(f"it is pinned to checkpoint {self._pinned}, and can't hold {needed}. Pin both alike.")
        with self._lock:
            self._leases[str(header["client"])] = now, [needed, *map(str, header["keeps"])]
            self._leases = {client: lease for client, lease in self._leases.items() if now - lease[0] < LEASE_SECONDS}
            wanted = {name for _, names in self._leases.values() for name in names}
            self._held = {name: each for name, each in self._held.items() if name in wanted}
            if needed not in self._held:
                self._held[needed] = Future()
                threading.Thread(target=self._load, args=(needed, self._held[needed]), daemon=True).start()
            loading = self._held[needed]
        if not wait([loading], SECONDS_A_POLL).done:
            return Message({"pending": True})
        if loading.exception():
            with self._lock:  # The next call tries again.
                self._held = {name: each for name, each in self._held.items() if each is not loading}
        snapshot = loading.result()
        return Message({"fingerprint": snapshot.manifest.fingerprint, "sizes": snapshot.sizes})

    def _load(self, name: str, result: Future[ReadOnlyBackend]) -> None:
        def read(manifest: Manifest, path: Location) -> ReadOnlyBackend:
            return ReadOnlyBackend(manifest, path, self._share, next(reversed(self._ready()), None))

        try:
            result.set_result(self._folder.read(name, read))
        except Exception as error:  # A new one, as the traceback's frames would keep the rows that were read so far.
            cause = str(error) if isinstance(error, SparseloomError) else f"it can't read {name}: {error!r}."
            result.set_exception(CheckpointError(cause))

    def _snapshot(self, header: Header) -> ReadOnlyBackend:
        with suppress(KeyError, TimeoutError):
            return self._held[header["checkpoint"]].result(0)
        raise ShardError(f"it doesn't hold checkpoint {header['checkpoint']} yet.")

    def _on_pull(self, header: Header, arrays: Arrays) -> Message:
        return pull(self._snapshot(header), {**header, "train": False}, arrays)

    def _on_has(self, header: Header, arrays: Arrays) -> Message:
        return Message({}, [self._snapshot(header).has(header["table"], wire.take(arrays, np.uint64)).view(np.uint8)])


def _warm_up(snapshot: ReadOnlyBackend) -> None:
    """A kernel's first call may compile it, which takes longer than a server waits for an answer."""
    for name in table_names(snapshot):
        read_rows(snapshot, name, np.zeros(1, np.uint64))
        read_counts(snapshot, name, np.zeros(1, np.uint64))
        snapshot.has(name, np.zeros(1, np.uint64))
