"""How the driver and its processes talk: who is alive, what they should do, and what went wrong.

| Call | From | Says |
|---|---|---|
| register | Every process | It has started and, if it is a shard, where it listens |
| heartbeat | Every process | It is alive. The reply says whether to stop |
| watch | Anyone | Nothing. The reply says whether to stop |
| lost, failed | Anyone | A process has died, or has raised an error |
| task | A worker | It wants its next `Task` |
| begin_step | A sync worker | Its last step is done, and it waits to begin the next |
| claim, commit, pushed | An async worker | It wants a step, asks to push it, and has pushed it |
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sparseloom.engines.base import LaunchSpec
from sparseloom.engines.scheduler import AsyncSchedule, Schedule
from sparseloom.errors import JobError, ShardError
from sparseloom.remote import wire
from sparseloom.remote.address import Address
from sparseloom.remote.rpc_client import RpcClient
from sparseloom.remote.wire import POLL_SECONDS, Header, Message

SECONDS_TO_START = 300.0
_TIMEOUTS_PER_STEP = 20
"""A step may take this many times the job's timeout."""


class ProcessLostError(ShardError):
    """A process has died or gone silent. Starting them all again may mend it."""


class FinishedStep(NamedTuple):
    """A step that the workers have taken."""

    stats: Sequence[Any]
    """The fields of each slice's `SliceStats`, in the slices' order."""
    is_last_allowed: bool
    """Whether no later step may be begun yet, so that the store holds exactly this one's state."""


class CoordinatorClient:
    """A process's calls to the `Coordinator`. None is retried: if one fails, the job recovers as from a loss."""

    def __init__(self, spec: LaunchSpec) -> None:
        self._name = spec.name
        self._timeout = spec.timeout
        self._client = RpcClient(Address.parse(spec.coordinator), spec.secret.client)

    def call(self, call: str, **header: Any) -> Header:
        """Make a call, and return its reply however long that is pending."""
        request = Message({"call": call, "name": self._name, **header})
        while True:
            reply = self._client.call(request, self._timeout)
            if not reply.is_pending:
                return reply.header
            request = Message({**request.header, "again": True})


class Coordinator:
    """The driver's record of one attempt's processes and steps.

    Each call is a method `_on_CALL`, run under the lock. One that returns None is asked again when things change, with
    "again" in its header.

    Args:
        names: The processes that are expected, such as "worker 0".
        timeout: Seconds without a heartbeat after which a process counts as lost.
    """

    def __init__(self, names: Sequence[str], timeout: float) -> None:
        self._timeout = timeout
        self._changed = threading.Condition()
        self._deadlines = dict.fromkeys(names, time.monotonic() + max(timeout, SECONDS_TO_START))
        self._registered: dict[str, str | None] = {}  # By name, with a shard's address.
        self._task: Header | None = None
        self._schedule = Schedule(0, 0)

        self.num_tasks = 0
        """How many have been handed out: one a day in a daily run. A call about an earlier one is told it is over."""
        self.environments: dict[str, dict[str, str]] = {}
        """By worker, its versions and processor, until the driver has compared them with its own."""
        self.phase_seconds: dict[str, dict[str, float]] = {}
        """By worker, the time that it has spent on each phase of its steps."""
        self.failure: Exception | None = None

    # For the processes

    def answer(self, request: Message) -> Message:
        """Return the reply to a process's call, or "pending" if there is none yet."""
        header = request.header
        deadline = time.monotonic() + POLL_SECONDS
        with self._changed:
            reply = self._handle(header)
            if header["call"] not in ("heartbeat", "watch") and not header.get("again"):
                self._changed.notify_all()
            while reply is None and self._changed.wait(deadline - time.monotonic()):
                reply = self._handle({**header, "again": True})
        if reply is None:
            return Message.pending()
        return Message(reply)

    def _handle(self, header: Header) -> Header | None:
        handler: Callable[[Header], Header | None] = getattr(self, f"_on_{header['call']}")
        if header.get("task", self.num_tasks) != self.num_tasks:
            return {"over": True}
        return handler(header)

    def _on_register(self, header: Header) -> Header:
        name = header["name"]
        if name in self._registered:
            self.fail(ProcessLostError(f"{name} was started again by its engine"))
        self._registered[name] = header["address"]
        return self._on_heartbeat(header)

    def _on_heartbeat(self, header: Header) -> Header:
        self._deadlines[header["name"]] = time.monotonic() + self._timeout
        return self._on_watch(header)

    def _on_watch(self, header: Header) -> Header:
        return {"stop": self.failure is not None}

    def _on_lost(self, header: Header) -> Header:
        self.fail(ProcessLostError(header["how"]))
        return {}

    def _on_failed(self, header: Header) -> Header:
        """Fail with a process's error. Only one about reaching another process is worth a restart."""
        error = wire.error_from_reply(header)
        if isinstance(error, ShardError):
            error = ProcessLostError(f"{header['name']} failed: {str(error).rstrip('.')}")
        elif isinstance(error, JobError):
            error = JobError(f"{header['name']} failed:\n{error}")
        self.fail(error)
        return {}

    def _on_task(self, header: Header) -> Header | None:
        """Wait until there is a later task than the one that the worker has `done`."""
        if not header["done"]:
            self.environments[header["name"]] = header["environment"]
        if self.num_tasks <= header["done"]:
            return None
        return {"task": self._task, "number": self.num_tasks}

    def _on_begin_step(self, header: Header) -> Header | None:
        """Take a sync worker's stats of the step before, and wait until this one may be begun."""
        if header["stats"] is not None and not header.get("again"):
            self._record(header, step=header["step"] - 1, first_slice=header["first_slice"])
        if header["step"] >= self._schedule.limit:
            return None
        return {}

    def _on_claim(self, header: Header) -> Header | None:
        assert isinstance(self._schedule, AsyncSchedule)
        return self._schedule.claim(header["name"])

    def _on_commit(self, header: Header) -> Header:
        assert isinstance(self._schedule, AsyncSchedule)
        return {"granted": self._schedule.commit(header["name"], header["step"], header["seen"])}

    def _on_pushed(self, header: Header) -> Header:
        self._record(header, step=header["step"], first_slice=0)
        return {}

    def _record(self, header: Header, step: int, first_slice: int) -> None:
        self._schedule.report(step, header["name"], first_slice, header["stats"])
        self.phase_seconds[header["name"]] = header["seconds"]

    # For the driver

    def fail(self, error: Exception) -> None:
        """End this attempt. The first cause stands: the rest follow from it."""
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()

    def check_heartbeats(self) -> None:
        """End this attempt if a process has been silent for too long."""
        for name, deadline in list(self._deadlines.items()):
            if time.monotonic() > deadline:
                how = "stopped answering" if name in self._registered else "never started"
                self.fail(ProcessLostError(f"{name} {how}"))

    def shard_addresses(self) -> list[Address]:
        """Return the shards' addresses, once they have all registered. Raise once this attempt has failed."""
        names = [name for name in self._deadlines if name.startswith("shard")]
        with self._changed:
            self._wait_for(lambda: not self.failure and all(name in self._registered for name in names))
            return [Address.parse(str(self._registered[name])) for name in names]

    def hand_out(self, task: Header, schedule: Schedule) -> None:
        """Give the workers their next task, which ends the one before."""
        with self._changed:
            self._task = task
            self._schedule = schedule
            self.num_tasks += 1
            self._changed.notify_all()

    def wait_for_step(self, step: int, limit: int) -> FinishedStep:
        """Let the workers begin any step below `limit`, and wait until they have finished this one."""
        with self._changed:
            schedule = self._schedule
            if limit > schedule.limit:
                schedule.limit = limit
                self._changed.notify_all()

            # A process that is stuck in a model or a read still has a heartbeat, so a step has a deadline too.
            seconds = _TIMEOUTS_PER_STEP * self._timeout
            if not schedule.has_begun:
                seconds = max(seconds, SECONDS_TO_START)
            deadline = time.monotonic() + seconds
            self._wait_for(lambda: schedule.is_done(step) or time.monotonic() > deadline)
            if not schedule.is_done(step):
                raise ProcessLostError(f"step {step + 1:,} hasn't ended in {seconds:g} seconds")

            schedule.has_begun = True
            return FinishedStep(schedule.collect(step), is_last_allowed=step + 1 == schedule.limit)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.failure:
                raise self.failure
            self._changed.wait(POLL_SECONDS)
