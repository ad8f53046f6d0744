"""One shard: its share of every table, and its answer to each call. It knows nothing of the network."""

import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from sparseloom.arrays import Floats
from sparseloom.checkpoint.directory import CheckpointDirectory, is_pending
from sparseloom.checkpoint.manifest import Ageing, Manifest
from sparseloom.errors import InputError, ShardError, writing
from sparseloom.fs.files import Location, locate
from sparseloom.kernels.table.eviction import DIGITS
from sparseloom.kernels.table.hash_index import IDLE
from sparseloom.remote import validation, wire
from sparseloom.remote.aggregator import Aggregator, Leaves, WorkersPart
from sparseloom.remote.idempotency import IdempotencyCache, resolve
from sparseloom.remote.roots import Roots
from sparseloom.remote.shared_steps import SharedSteps
from sparseloom.remote.spec_log import SpecLog
from sparseloom.remote.wire import POLL_SECONDS, Arrays, Header, Message, WrongShardError
from sparseloom.store import checkpointing, row_io
from sparseloom.store.dense import as_rows
from sparseloom.store.eviction import EvictionThreshold
from sparseloom.store.local import LocalBackend
from sparseloom.store.moved_weights import NEW
from sparseloom.store.settings import MOST_SHARDS, check_int, checked_seed
from sparseloom.store.share import Share
from sparseloom.store.spec import WAITING, describe, with_waiting
from sparseloom.store.table_memory import TableMemory
from sparseloom.store.unique_ids import SparseGradients, UniqueIds

_SLOW_CALLS = ("join", "save", "read_checkpoint", "age", "evict", "digest", "census", "move_weights")
"""The calls that may take long, and so run on a thread of their own."""
_CALLS_WITH_OLDER_ROWS = (
    "hello",
    "state",
    "clock",
    "specs",
    "join",
    "job",
    "leave",
    "barrier",
    "check_folder",
    "read_checkpoint",
    "finish_restore",
    "remember",
)
"""The calls that a replacement answers while its rows are older than the other shards': enough to restore."""

_AGEING = TypeAdapter(Ageing)
_MAX_RANK = 2**128 - 1
_EXPORTED_BYTES_PER_ROW = 44
"""What an exported row takes beside its weights and its optimizer's state."""


class _SavedVersion(NamedTuple):
    """A checkpoint, and the version of the shard's rows that it holds."""

    checkpoint: str | None
    version: object


class _StagedRestore(NamedTuple):
    """A checkpoint's rows that have been read, and wait for every other shard to have read its own."""

    memory: TableMemory
    manifest: Manifest


class Shard:
    """A parameter server for one share of every table. Each call is a method `_on_CALL`.

    It starts blank, and the first client to come makes it a member of a cluster.

    Calls that change anything carry the client's id and a number that counts up, so a repeat is answered and not
    applied. Those that may take long run on a thread, and are answered "pending" until they are done: a client can then
    tell a busy shard from a dead one.

    Args:
        num_workers: If given, `finished` is set when this many workers have left.
        roots: The folders that checkpoints must be under. Only a shard inside a rank of a job goes without: its
            clients are copies of its own program, which alone have its token.
    """

    def __init__(self, num_workers: int | None = None, roots: Roots | None = None) -> None:
        self.instance = secrets.token_hex(16)
        self.finished = threading.Event()
        self._roots = roots
        self._num_workers = num_workers
        self._departed_workers: set[int] = set()
        self._job_has_started = False

        self._cluster_id: str | None = None
        self._founding_addresses: list[str] = []
        self._backend = LocalBackend(0)
        self._structure_lock = threading.Lock()  # For joining, making tables and finishing a restore.
        self._spec_log = SpecLog()

        self._replies = IdempotencyCache()
        self._slow_calls = weakref.WeakSet[threading.Thread]()
        self._aggregator = Aggregator(self._finish_shared_step)
        self._shared_steps = SharedSteps()
        self._barrier = Aggregator(lambda parts: [Message({})] * len(parts))
        self._first_values: dict[str, Floats] = {}  # Of dense parameters, on shard 0.
        self._staged: dict[str, _StagedRestore] = {}  # By client.

        self._version = object()  # Replaced at each change to the rows.
        self._last_saved: _SavedVersion | None = None
        self._older_rows_from: str | None = None  # A folder, while the rows from it are behind the other shards'.

    def has_call(self, call: str) -> bool:
        """Return whether this is the name of a call that it answers."""
        return hasattr(self, f"_on_{call}")

    def answer(self, request: Message) -> Message:
        """Return the reply to a request. Any thread may call this."""
        header = request.header
        validation.check_protocol(header)
        handler = getattr(self, f"_on_{header['call']}")
        self._check_may_answer(header)

        handle = partial(handler, header, iter(request.arrays))
        if header["call"] in wire.READ_CALLS:
            reply: Message = handle()
            return reply
        return self._answer_once(header, handle)

    def _check_may_answer(self, header: Header) -> None:
        call = header["call"]
        if call not in ("hello", "join") and header["member"] != self._member():
            raise WrongShardError("it isn't the shard that was there before.")
        if self._older_rows_from and call not in _CALLS_WITH_OLDER_ROWS and not header.get("accept_older_rows"):
            raise ShardError(
                f"it has taken the place of one that is gone, and has lost the updates since the last checkpoint in "
                f"{self._older_rows_from}. Call store.restore with that folder to take all shards back alike. To go on "
                "with rows of two ages, connect with accept_older_rows=True."
            )

    def _answer_once(self, header: Header, handle: Callable[[], Message | Future[Message]]) -> Message:
        """Handle a call unless it has come before, and return its reply, or "pending" if that takes a while."""
        sequence = check_int("sequence", header["sequence"], 0, 2**63)
        reply, is_new = self._replies.reply_to(str(header["client"]), sequence)
        if not is_new:
            # Workers that wait for each other keep asking, so no timer is needed.
            self._aggregator.expire()
            self._barrier.expire()
        elif header["call"] in _SLOW_CALLS:
            thread = threading.Thread(target=resolve, args=(reply, handle), daemon=True)
            self._slow_calls.add(thread)
            thread.start()
        else:
            resolve(reply, handle)

        try:
            reply.exception(POLL_SECONDS)
        except TimeoutError:
            return Message.pending()
        return reply.result()

    def close(self) -> None:
        """Once its server has stopped, wait for any save or restore that is in hand, and let go of the rows."""
        for thread in list(self._slow_calls):
            thread.join()
        self._backend = LocalBackend(0)
        self._staged.clear()

    def contents(self) -> tuple[int, list[TableMemory]]:
        """Return its step and its rows, for metrics. No lock is taken, so a save doesn't hold up a scrape."""
        return self._backend.step, [self._backend.table_memory]

    # Membership

    def _member(self) -> list[str | int | None]:
        """Return its place as a request names it: the cluster's id, its own number, and the number of shards."""
        return [self._cluster_id, *self._backend.share]

    def _on_hello(self, header: Header, arrays: Arrays) -> Message:
        backend = self._backend
        return Message(
            {
                "instance": self.instance,
                "member": self._cluster_id and [self._cluster_id, *backend.share],
                "addresses": self._founding_addresses,
                "seed": backend.seed,
                "checkpoints": backend.lineage.seen,
                "parent": backend.lineage.parent,
                "all_saved": self._is_all_saved(),
                "tables": wire.pack_specs(dict(backend.specs)),
            }
        )

    def _on_state(self, header: Header, arrays: Arrays) -> Message:
        backend = self._backend
        return Message(
            {
                "checkpoints": backend.lineage.seen,
                "parent": backend.lineage.parent,
                "changes": [backend.changes.baseline, dict(backend.changes.ageing)],
            }
        )

    def _on_clock(self, header: Header, arrays: Arrays) -> Message:
        return Message({"seed": self._backend.seed, "step": self._backend.step})

    def _is_all_saved(self) -> bool:
        """Return whether the rows are still those of the checkpoint that a replacement would read."""
        if self._older_rows_from:
            return False
        return self._last_saved == _SavedVersion(self._backend.lineage.parent, self._version)

    def _on_join(self, header: Header, arrays: Arrays) -> Message:
        """Take a place in a cluster: empty, or with that place's rows from the checkpoint that the others last had."""
        cluster_id, number, num_shards = header["member"]
        num_shards = check_int("shards", num_shards, 1, MOST_SHARDS)
        number = check_int("number", number, 0, num_shards - 1)
        with self._structure_lock:
            if header["instance"] != self.instance:
                raise WrongShardError("it isn't the shard that was there before.")
            if self._cluster_id is None:
                backend = LocalBackend(checked_seed(header["seed"]), Share(number, num_shards))
                if header["folder"] is not None:
                    self._load_last_checkpoint(backend, header)
                self._founding_addresses = list(header["addresses"])
                self._backend = backend
                self._spec_log = SpecLog(backend.specs)
                self._cluster_id = str(cluster_id)
            elif header["member"] != self._member():
                raise ShardError("another client has just made it part of a different set of shards.")
        return Message({})

    def _load_last_checkpoint(self, backend: LocalBackend, header: Header) -> None:
        uri = header["folder"]
        folder = self._roots.open_folder(uri) if self._roots else CheckpointDirectory(uri)
        checkpoint = folder.read(header["parent"] or "latest", partial(_fill_replacement, backend, header))
        self._last_saved = _SavedVersion(checkpoint, self._version)
        self._older_rows_from = uri if header["older"] else None

    def _on_job(self, header: Header, arrays: Arrays) -> Message:
        """Say whether the chief has let the workers start, and which have left if this shard counts them."""
        if header["start"]:
            self._job_has_started = True
        departed = sorted(self._departed_workers) if self._num_workers else None
        return Message({"started": self._job_has_started, "departed": departed})

    def _on_leave(self, header: Header, arrays: Arrays) -> Message:
        if self._num_workers:
            self._departed_workers.add(check_int("worker", header["worker"], 0, self._num_workers - 1))
            if len(self._departed_workers) == self._num_workers:
                self.finished.set()
        return Message({})

    # Tables

    def _on_specs(self, header: Header, arrays: Arrays) -> Message:
        return Message(self._spec_log.since(*header["known"]))

    def _on_create(self, header: Header, arrays: Arrays) -> Message:
        """Make the tables that are missing.

        Shard 0 is asked first. It keeps the first values that it was given, and tells later callers what they were, so
        a parameter starts as one caller's on every shard even if that caller dies half-way.
        """
        specs = wire.unpack_specs(header["tables"])
        shapes = {name: as_rows(specs[name].shape or ()) for name in header["valued"]}
        values = {name: wire.take_array(arrays, np.float32).reshape(shape) for name, shape in shapes.items()}
        with self._structure_lock:
            created = self._backend.create(specs, values)
            self._spec_log.note({name: self._backend.specs[name] for name in created})
            if self._backend.share.number == 0:
                self._first_values |= {name: values[name] for name in created if name in values}
            first_values = {name: self._first_values[name] for name in specs if name in self._first_values}
        return Message({"made": created, "valued": list(first_values)}, list(first_values.values()))

    def _on_configure(self, header: Header, arrays: Arrays) -> Message:
        specs = wire.unpack_specs(header["tables"])
        with self._structure_lock:
            self._backend.configure(specs)
            self._spec_log.note({name: self._backend.specs[name] for name in with_waiting(specs)})
        return self._after_change(specs)

    def _on_drop(self, header: Header, arrays: Arrays) -> Message:
        with self._structure_lock:
            self._backend.drop(header["tables"])
            self._spec_log = SpecLog(self._backend.specs)
            self._first_values = {
                name: first for name, first in self._first_values.items() if name in self._backend.specs
            }
        return self._after_change()

    def _on_move_weights(self, header: Header, arrays: Arrays) -> Message:
        sources = np.array([check_int("source", source, NEW, 2**31) for source in header["sources"]], np.int64)
        with self._structure_lock:
            self._backend.move_weights(header["tables"], sources)
            self._spec_log = SpecLog(self._backend.specs)
        return self._after_change()

    def _on_set_clock(self, header: Header, arrays: Arrays) -> Message:
        seed = checked_seed(header["seed"])
        step = check_int("step", header["step"], 0, 2**63 - 1)
        self._backend.set_clock(seed, step)
        return self._after_change()

    def _on_size(self, header: Header, arrays: Arrays) -> Message:
        return Message({"rows": self._backend.size(header["table"])})

    def _on_digest(self, header: Header, arrays: Arrays) -> Message:
        return Message({"digest": self._backend.digest(header["table"])})

    def _on_ids(self, header: Header, arrays: Arrays) -> Message:
        ids = self._backend.ids(header["table"])
        wire.check_size(ids.nbytes)
        return Message({}, [ids])

    def _on_export(self, header: Header, arrays: Arrays) -> Message:
        name = header["table"]
        num_rows = self._backend.size(name)
        spec = self._backend.specs[name]
        row_bytes = _EXPORTED_BYTES_PER_ROW + wire.FLOAT_BYTES * (spec.dim + spec.rule.state_size)
        wire.check_size(num_rows * row_bytes)  # Before the copy is made.
        return Message({}, self._backend.export(name).arrays)

    def _on_replace(self, header: Header, arrays: Arrays) -> Message:
        name = header["table"]
        rows = wire.unpack_rows(arrays, self._backend.specs[name])
        validation.check_owner(self._backend.share, rows.ids)
        self._backend.replace(name, rows)
        return self._after_change()

    def _on_delete(self, header: Header, arrays: Arrays) -> Message:
        ids = wire.take_array(arrays, np.uint64)
        validation.check_owner(self._backend.share, ids)
        count = self._backend.delete(header["table"], ids)
        return Message({"count": count, **self._after_change().header})

    def _after_change(self, grown: Iterable[str] = ()) -> Message:
        """Note that the rows have changed. The reply has what the client needs to hold some tables to `max_rows`."""
        self._version = object()
        limits = self._backend.table_memory.row_limits
        bounded = [name for table in grown for name in (table, WAITING + table) if name in limits] if limits else []
        return Message({"bounded": {name: (self._backend.size(name), limits[name]) for name in bounded}})

    # Rows

    def _on_pull(self, header: Header, arrays: Arrays) -> Message:
        return validation.answer_pull(self._backend, header, arrays)

    def _on_push(self, header: Header, arrays: Arrays) -> Message:
        validation.check_distinct(name for tables in header["tables"] for name in tables)
        return self._apply(validation.take_updates(self._backend.share, header, arrays))

    def _on_push_part(self, header: Header, arrays: Arrays) -> Future[Message]:
        leaf_numbers = [check_int("leaf", number, 0, 2**32) for number in header["leaves"]]
        updates = validation.take_updates(self._backend.share, header, arrays)
        return _arrive(self._aggregator, header, list(zip(leaf_numbers, updates, strict=True)))

    def _on_exchange(self, header: Header, arrays: Arrays) -> Message | Future[Message]:
        """Take a worker's part of a step, if it has "leaves". Once that is applied, read the rows that it asks for."""
        client = header["client"]
        leaves = self._shared_steps.take_leaves(client, header["leaves"] or [], arrays)
        requests = self._shared_steps.take_requests(client, self._backend.share, header["tables"], arrays)
        if header["leaves"] is None:
            return Message({}, self._shared_steps.read(self._backend, requests))
        return _arrive(self._aggregator, header, leaves, requests)

    def _finish_shared_step(self, parts: Sequence[WorkersPart]) -> list[Message]:
        all_arrived_at = time.monotonic()
        applied = self._apply(self._shared_steps.sum(leaf for part in parts for leaf in part.leaves))
        rows_by_worker = self._shared_steps.read_together(self._backend, [part.wanted for part in parts])
        return [
            Message({**applied.header, "waited": all_arrived_at - part.arrived_at}, rows)
            for part, rows in zip(parts, rows_by_worker, strict=True)
        ]

    def _on_barrier(self, header: Header, arrays: Arrays) -> Future[Message]:
        return _arrive(self._barrier, header, [])

    def _apply(self, updates: Sequence[SparseGradients]) -> Message:
        self._backend.push(updates)
        return self._after_change(name for update in updates for name in update.unique_ids.tables)

    def _on_assign(self, header: Header, arrays: Arrays) -> Message:
        [tables] = header["tables"]
        unique_ids = validation.take_ids(self._backend.share, tables, arrays, with_counts=True)
        self._backend.assign(unique_ids, wire.take_array(arrays, np.float32, unique_ids.size))
        return self._after_change(tables)

    # Ageing and eviction

    def _on_age(self, header: Header, arrays: Arrays) -> Message:
        validation.check_distinct(header["tables"])
        self._backend.age(header["tables"], _AGEING.validate_python(header["ageing"]))
        return self._after_change()

    def _on_evict(self, header: Header, arrays: Arrays) -> Message:
        rank, idle, both, faded = header["cutoff"]
        threshold = EvictionThreshold(
            rank=check_int("rank", rank, 0, _MAX_RANK),
            idle=check_int("idle", idle, 0, IDLE),
            both=bool(both),
            faded=bool(faded),
        )
        counts = self._backend.evict(header["tables"], threshold)
        return Message({"counts": counts, **self._after_change().header})

    def _on_census(self, header: Header, arrays: Arrays) -> Message:
        prefix = check_int("prefix", header["prefix"], 0, _MAX_RANK)
        digits = check_int("digits", header["digits"], 0, DIGITS)
        histogram = self._backend.rank_histogram(header["table"], prefix, digits, bool(header["listing"]))
        return Message({}, [histogram])

    # Checkpoints

    def _on_check_folder(self, header: Header, arrays: Arrays) -> Message:
        if self._roots:
            self._roots.check(locate(header["folder"]) / "checkpoints")
        return Message({})

    def _on_save(self, header: Header, arrays: Arrays) -> Message:
        folder = locate(header["folder"])
        version = self._version  # From before the save, as another client may push during it.
        if self._roots:
            self._roots.check_tree(folder)
        if not is_pending(folder):
            raise InputError(f"A shard can't see the new checkpoint {folder}. All shards must share that folder.")
        with writing(f"a checkpoint to {folder}"):
            saved = self._backend.save(folder, header["base"])
        self._last_saved = _SavedVersion(folder.name, version)
        self._older_rows_from = None
        return Message({"saved": wire.SAVED.dump_python(saved, mode="json")})

    def _on_remember(self, header: Header, arrays: Arrays) -> Message:
        latest = _optional_text(header["latest"])
        parent = _optional_text(header["parent"])
        self._backend.remember(str(header["folder"]), latest, parent)
        return Message({})

    def _on_read_checkpoint(self, header: Header, arrays: Arrays) -> Message:
        """Begin a restore: read this shard's rows, and keep them beside those that it has."""
        self._staged.clear()
        folder = locate(header["folder"])
        if self._roots:
            self._roots.check_tree(folder)
            self._roots.check_tree(folder.parent)  # An increment's bases lie beside it.
        manifest = Manifest.read(folder / "manifest.json")
        memory = _read_share(manifest, folder, self._backend.share)
        self._staged = {header["client"]: _StagedRestore(memory, manifest)}
        return Message({"sizes": {name: memory.size(name) for name in manifest.tables}})

    def _on_finish_restore(self, header: Header, arrays: Arrays) -> Message:
        """End a restore: put the rows that were read in place or, without "commit", drop them."""
        with self._structure_lock:
            staged = self._staged.pop(header["client"], None)
            if header["commit"]:
                if staged is None:
                    raise ShardError("another client began to restore at the same time. Restore from one client only.")
                self._backend.swap_in(staged.memory, staged.manifest)
                self._spec_log = SpecLog(self._backend.specs)
                self._last_saved = _SavedVersion(staged.manifest.id, self._version)
                self._older_rows_from = None
                self._first_values = {}
        return Message({})


def _optional_text(value: object) -> str | None:
    return None if value is None else str(value)


def _arrive(
    aggregator: Aggregator, header: Header, leaves: Leaves, wanted: Sequence[UniqueIds] = ()
) -> Future[Message]:
    num_workers = check_int("workers", header["workers"], 1, 2**20)
    worker = check_int("worker", header["worker"], 0, num_workers - 1)
    return aggregator.arrive(
        worker, num_workers, WorkersPart(leaves, wanted, time.monotonic()), timeout_secs=float(header["patience"])
    )


def _read_share(manifest: Manifest, path: Location, share: Share) -> TableMemory:
    return row_io.read(manifest, path, checkpointing.specs_of(manifest, path), share)


def _fill_replacement(backend: LocalBackend, header: Header, manifest: Manifest, path: Location) -> str:
    """Fill a blank backend from a checkpoint, add the tables that the cluster has made since, and return its id."""
    backend.swap_in(_read_share(manifest, path, backend.share), manifest)
    backend.remember(header["folder"], manifest.id, manifest.id)

    specs = wire.unpack_specs(header["tables"])
    newer_tables = {name: spec for name, spec in specs.items() if name not in backend.specs}
    for name, spec in newer_tables.items():
        if spec.shape is not None:  # A dense parameter, whose first values came from a client.
            raise ShardError(
                f"its part of {describe(name)} is lost, as the last checkpoint is older. Restart all shards."
            )
    backend.create(newer_tables, {})
    backend.configure({name: spec for name, spec in specs.items() if spec != backend.specs[name]})
    return manifest.id
