"""One shard: its share of every table, and its answer to each call. It knows nothing of the network."""

import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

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
from sparseloom.remote.aggregator import GradientAggregator, Leaves
from sparseloom.remote.idempotency import IdempotencyCache, settle
from sparseloom.remote.roots import Roots
from sparseloom.remote.validation import Arrays, Header
from sparseloom.remote.wire import SECONDS_A_POLL, Message, WrongShardError
from sparseloom.store import checkpointing, row_io
from sparseloom.store.backend import Saved
from sparseloom.store.dense import as_rows
from sparseloom.store.eviction import EvictionThreshold
from sparseloom.store.local import LocalBackend
from sparseloom.store.settings import MOST_SHARDS, check_int, checked_seed
from sparseloom.store.share import Share
from sparseloom.store.spec import describe
from sparseloom.store.table_memory import TableMemory
from sparseloom.store.unique_ids import SparseGradients

SAVED, _AGEING = TypeAdapter(Saved), TypeAdapter(Ageing)


class Shard:
    """It starts blank, and the first client to come makes it a member of a cluster. Each call is a method `_on_CALL`.

    Calls that change anything carry the client's id and a number that counts up, so a repeat is answered and not
    applied. Those that may take long run on a thread, and are answered "pending" until they are done: a client can then
    tell a busy shard from a dead one.
    """

    READS = ("hello", "state", "pull", "size", "export", "check_folder")
    SLOW = ("join", "save", "read_checkpoint", "age", "evict", "digest", "census")
    WITH_OLDER_ROWS = (
        *("hello", "state", "join", "leave", "barrier"),
        *("check_folder", "read_checkpoint", "finish_restore", "remember"),
    )
    """The calls that a replacement answers while its rows are older than the other shards': enough to restore."""

    def __init__(self, workers: int | None = None, roots: Roots | None = None) -> None:
        """With a number of `workers`, `finished` is set when they have all left.

        Checkpoints must be under the `roots`. Only a shard inside a rank of a job goes without: its clients are copies
        of its own program, which alone have its token.
        """
        self._roots = roots
        self.instance = secrets.token_hex(16)
        self.finished = threading.Event()
        self._absent, self._workers = set[int](), workers
        self._cluster: str | None = None
        self._addresses: list[str] = []
        self._backend = LocalBackend(0)
        self._meeting = GradientAggregator(self._apply)
        self._barrier = GradientAggregator(lambda _: Message({}))
        self._first_values: dict[str, Floats] = {}
        self._staged: dict[str, tuple[TableMemory, Manifest]] = {}
        self._once, self._structure = IdempotencyCache(), threading.Lock()
        self._version = object()  # Replaced at each change to the rows.
        self._last_checkpoint: tuple[str, object] | None = None  # Its id, and the version that it holds.
        self._older_rows_from: str | None = None  # A folder, while the rows from it are behind the other shards'.

    def answer(self, request: Message) -> Message:
        header = request.header
        validation.check_protocol(header)
        call = header["call"]
        method: Callable[[Header, Arrays], Any] = getattr(self, f"_on_{call}")
        if call not in ("hello", "join") and header["member"] != [self._cluster, *self._backend.share]:
            raise WrongShardError("it isn't the shard that was there before.")
        if self._older_rows_from and call not in self.WITH_OLDER_ROWS and not header.get("accept_older_rows"):
            raise ShardError(
                f"it has taken the place of one that is gone, and has lost the updates since the last checkpoint in "
                f"{self._older_rows_from}. Call store.restore with that folder to take all shards back alike. To go on "
                "with rows of two ages, connect with accept_older_rows=True."
            )
        if call in self.READS:
            reply: Message = method(header, iter(request.arrays))
            return reply
        client, sequence = str(header["client"]), check_int("sequence", header["sequence"], 0, 2**63)
        result, is_new = self._once.result(client, sequence)
        if is_new:
            work = partial(settle, result, partial(method, header, iter(request.arrays)))
            if call in self.SLOW:
                threading.Thread(target=work, daemon=True).start()
            else:
                work()
        else:
            self._meeting.expire()
            self._barrier.expire()
        return result.result() if wait([result], SECONDS_A_POLL).done else Message({"pending": True})

    def contents(self) -> tuple[int, list[TableMemory]]:
        """Its step and its rows, for metrics. No lock is taken, so a save doesn't hold up a scrape."""
        return self._backend.step, [self._backend.memory]

    # Membership

    def _on_hello(self, header: Header, arrays: Arrays) -> Message:
        backend = self._backend
        return Message(
            {
                "instance": self.instance,
                "member": self._cluster and [self._cluster, *backend.share],
                "addresses": self._addresses,
                "seed": backend.seed,
                "step": backend.step,
                "checkpoints": backend.lineage.seen,
                "parent": backend.lineage.parent,
                "all_saved": self._is_all_saved(),
                "changes": [backend.changes.baseline, dict(backend.changes.ageing)],
                "tables": {name: spec.to_dict() for name, spec in dict(backend.specs).items()},
            }
        )

    def _is_all_saved(self) -> bool:
        """Return whether the rows are still those of the checkpoint that a replacement would read."""
        return not self._older_rows_from and self._last_checkpoint == (self._backend.lineage.parent, self._version)

    _on_state = _on_hello  # The same, but only a member answers it.

    def _on_join(self, header: Header, arrays: Arrays) -> Message:
        """Take a place in a cluster: empty, or with that place's rows from the checkpoint that the others last had."""
        cluster, number, of = header["member"]
        share = Share(check_int("number", number, 0, check_int("shards", of, 1, MOST_SHARDS) - 1), of)
        with self._structure:
            if header["instance"] != self.instance:
                raise WrongShardError("it isn't the shard that was there before.")
            if self._cluster is None:
                backend = LocalBackend(checked_seed(header["seed"]), share)
                if header["folder"] is not None:
                    folder = (
                        self._roots.open_folder(header["folder"])
                        if self._roots
                        else CheckpointDirectory(header["folder"])
                    )
                    checkpoint = folder.read(header["parent"] or "latest", partial(_resume, backend, header))
                    self._last_checkpoint = checkpoint, self._version
                    self._older_rows_from = header["folder"] if header["older"] else None
                self._addresses = list(header["addresses"])
                self._backend, self._cluster = backend, str(cluster)
            elif [self._cluster, *self._backend.share] != header["member"]:
                raise ShardError("another client has just made it part of a different set of shards.")
        return Message({})

    def _on_leave(self, header: Header, arrays: Arrays) -> Message:
        if self._workers:
            self._absent.add(check_int("worker", header["worker"], 0, self._workers - 1))
            if len(self._absent) == self._workers:
                self.finished.set()
        return Message({})

    # Rows

    def _on_create(self, header: Header, arrays: Arrays) -> Message:
        """Shard 0 is asked first. It keeps the first values that it was given, and tells later callers what they were,
        so a parameter starts as one caller's on every shard even if that caller dies half-way."""
        specs = validation.specs(header)
        shapes = {name: as_rows(specs[name].shape or ()) for name in header["valued"]}
        values = {name: wire.take(arrays, np.float32).reshape(shape) for name, shape in shapes.items()}
        with self._structure:
            made = self._backend.create(specs, values)
            if self._backend.share.number == 0:
                self._first_values |= {name: values[name] for name in made if name in values}
            first = {name: self._first_values[name] for name in specs if name in self._first_values}
        return Message({"made": made, "valued": list(first)}, list(first.values()))

    def _on_configure(self, header: Header, arrays: Arrays) -> Message:
        self._backend.configure(validation.specs(header))
        return self._changed()

    def _changed(self) -> Message:
        self._version = object()
        return Message({"bounded": self._backend.bounded()})

    def _on_pull(self, header: Header, arrays: Arrays) -> Message:
        return validation.pull(self._backend, header, arrays)

    def _on_push(self, header: Header, arrays: Arrays) -> Message:
        validation.check_distinct(header["tables"])
        return self._apply(list(validation.updates(self._backend.share, header, arrays)))

    def _apply(self, updates: Sequence[SparseGradients]) -> Message:
        self._backend.push(updates)
        return self._changed()

    def _on_push_part(self, header: Header, arrays: Arrays) -> Future[Message]:
        leaves = [check_int("leaf", leaf, 0, 2**32) for leaf in header["leaves"]]
        updates = validation.updates(self._backend.share, header, arrays)
        return _arrive(self._meeting, header, list(zip(leaves, updates, strict=True)))

    def _on_barrier(self, header: Header, arrays: Arrays) -> Future[Message]:
        return _arrive(self._barrier, header, [])

    def _on_assign(self, header: Header, arrays: Arrays) -> Message:
        [keys] = validation.keys(self._backend.share, header["tables"], arrays, counted=True)
        self._backend.assign(keys, wire.take(arrays, np.float32, keys.size))
        return self._changed()

    def _on_set_clock(self, header: Header, arrays: Arrays) -> Message:
        self._backend.set_clock(checked_seed(header["seed"]), check_int("step", header["step"], 0, 2**63 - 1))
        return self._changed()

    def _on_age(self, header: Header, arrays: Arrays) -> Message:
        validation.check_distinct([header["tables"]])
        self._backend.age(header["tables"], _AGEING.validate_python(header["ageing"]))
        return self._changed()

    def _on_evict(self, header: Header, arrays: Arrays) -> Message:
        rank, idle, both, faded = header["cutoff"]
        cutoff = EvictionThreshold(
            check_int("rank", rank, 0, 2**128 - 1), check_int("idle", idle, 0, IDLE), bool(both), bool(faded)
        )
        counts = self._backend.evict(header["tables"], cutoff)
        return Message({"counts": counts, **self._changed().header})

    def _on_census(self, header: Header, arrays: Arrays) -> Message:
        prefix, digits = (
            check_int("prefix", header["prefix"], 0, 2**128 - 1),
            check_int("digits", header["digits"], 0, DIGITS),
        )
        return Message({}, [self._backend.rank_histogram(header["table"], prefix, digits, bool(header["listing"]))])

    def _on_size(self, header: Header, arrays: Arrays) -> Message:
        return Message({"rows": self._backend.size(header["table"])})

    def _on_digest(self, header: Header, arrays: Arrays) -> Message:
        return Message({"digest": self._backend.digest(header["table"])})

    def _on_export(self, header: Header, arrays: Arrays) -> Message:
        count, spec = self._backend.size(header["table"]), self._backend.specs[header["table"]]
        wire.check_size(count * (44 + 4 * (spec.dim + spec.rule.state_size)))
        return Message({}, self._backend.export(header["table"]).arrays)

    def _on_replace(self, header: Header, arrays: Arrays) -> Message:
        spec = self._backend.specs[header["table"]]
        rows = wire.unpack_rows(arrays, spec)
        validation.check_owner(self._backend.share, rows.ids)
        self._backend.replace(header["table"], rows)
        return self._changed()

    # Checkpoints

    def _on_check_folder(self, header: Header, arrays: Arrays) -> Message:
        if self._roots:
            self._roots.check(locate(header["folder"]) / "checkpoints")
        return Message({})

    def _on_save(self, header: Header, arrays: Arrays) -> Message:
        folder, version = locate(header["folder"]), self._version
        if self._roots:
            self._roots.check_tree(folder)
        if not is_pending(folder):
            raise InputError(f"A shard can't see the new checkpoint {folder}. All shards must share that folder.")
        with writing(f"a checkpoint to {folder}"):
            saved = self._backend.save(folder, header["base"])
        self._last_checkpoint = folder.name, version
        self._older_rows_from = None
        return Message({"saved": SAVED.dump_python(saved, mode="json")})

    def _on_remember(self, header: Header, arrays: Arrays) -> Message:
        latest, parent = (None if header[key] is None else str(header[key]) for key in ("latest", "parent"))
        self._backend.remember(str(header["folder"]), latest, parent)
        return Message({})

    def _on_read_checkpoint(self, header: Header, arrays: Arrays) -> Message:
        self._staged.clear()
        folder = locate(header["folder"])
        if self._roots:
            self._roots.check_tree(folder)
            self._roots.check_tree(folder.parent)  # An increment's bases lie beside it.
        manifest = Manifest.read(folder / "manifest.json")
        arena = row_io.read(manifest, folder, checkpointing.specs_of(manifest, folder), self._backend.share)
        self._staged = {header["client"]: (arena, manifest)}
        return Message({"sizes": {name: arena.size(name) for name in manifest.tables}})

    def _on_finish_restore(self, header: Header, arrays: Arrays) -> Message:
        with self._structure:
            staged = self._staged.pop(header["client"], None)
            if header["commit"]:
                if staged is None:
                    raise ShardError("another client began to restore at the same time. Restore from one client only.")
                arena, manifest = staged
                self._backend.swap_in(arena, manifest)
                self._last_checkpoint = manifest.id, self._version
                self._older_rows_from = None
                self._first_values = {}
        return Message({})


def _arrive(meeting: GradientAggregator, header: Header, leaves: Leaves) -> Future[Message]:
    workers = check_int("workers", header["workers"], 1, 2**20)
    return meeting.arrive(
        check_int("worker", header["worker"], 0, workers - 1), workers, leaves, float(header["patience"])
    )


def _resume(backend: LocalBackend, header: Header, manifest: Manifest, path: Location) -> str:
    """Fill a blank backend from a checkpoint, add the tables that the cluster has made since, and return its id."""
    backend.swap_in(row_io.read(manifest, path, checkpointing.specs_of(manifest, path), backend.share), manifest)
    backend.remember(header["folder"], manifest.id, manifest.id)
    specs = validation.specs(header)
    later = {name: spec for name, spec in specs.items() if name not in backend.specs}
    for name in (name for name, spec in later.items() if spec.shape is not None):
        raise ShardError(f"its part of {describe(name)} is lost, as the last checkpoint is older. Restart all shards.")
    backend.create(later, {})
    backend.configure({name: spec for name, spec in specs.items() if spec != backend.specs[name]})
    return manifest.id
