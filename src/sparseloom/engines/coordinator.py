"""The driver's end of the line to its processes: who is alive, what they should do, and what went wrong."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sparseloom.engines.scheduler import AsyncSchedule, Schedule
from sparseloom.errors import JobError, ShardError
from sparseloom.remote import wire
from sparseloom.remote.address import Address
from sparseloom.remote.wire import POLL_SECONDS, Message

Result = TypeVar("Result")
Header = dict[str, Any]

SECONDS_TO_START = 300.0
_TIMEOUTS_A_STEP = 20


class ProcessLostError(ShardError):
    """A process has died or gone silent. Starting them all again may mend it."""


class Coordinator:
    """Each call is a method `_on_CALL`, run under the lock. One that returns None is asked again when things change."""

    def __init__(self, names: Sequence[str], timeout: float) -> None:
        self._timeout, self._changed = timeout, threading.Condition()
        self._deadlines = dict.fromkeys(names, time.monotonic() + max(timeout, SECONDS_TO_START))
        self._entered: dict[str, str | None] = {}
        self._task: Header | None = None
        self.tasks = 0
        """How many have been handed out: one a day in a daily run. A call about an earlier one is told it is over."""
        self._schedule = Schedule(0, 0)
        self.environments: dict[str, dict[str, str]] = {}
        self.clocks: dict[str, dict[str, float]] = {}
        self.failure: Exception | None = None

    def answer(self, request: Message) -> Message:
        header = request.header
        handler: Callable[[Header], Header | None] = getattr(self, f"_on_{header['call']}")

        def method(header: Header) -> Header | None:
            return handler(header) if header.get("task", self.tasks) == self.tasks else {"over": True}

        deadline = time.monotonic() + POLL_SECONDS
        with self._changed:
            reply = method(header)
            if header["call"] not in ("beat", "watch") and not header.get("again"):
                self._changed.notify_all()
            while reply is None and self._changed.wait(deadline - time.monotonic()):
                reply = method({**header, "again": True})
        return Message({"pending": True} if reply is None else reply)

    def _on_enter(self, header: Header) -> Header:
        if header["name"] in self._entered:
            self.fail(ProcessLostError(f"{header['name']} was started again by its engine"))
        self._entered[header["name"]] = header["address"]
        return self._on_beat(header)

    def _on_beat(self, header: Header) -> Header:
        self._deadlines[header["name"]] = time.monotonic() + self._timeout
        return self._on_watch(header)

    def _on_watch(self, header: Header) -> Header:
        return {"stop": self.failure is not None}

    def _on_lost(self, header: Header) -> Header:
        self.fail(ProcessLostError(header["how"]))
        return {}

    def _on_failed(self, header: Header) -> Header:
        error = wire.error_from_reply(header)
        if isinstance(error, ShardError):
            error = ProcessLostError(f"{header['name']} failed: {str(error).rstrip('.')}")
        self.fail(JobError(f"{header['name']} failed:\n{error}") if isinstance(error, JobError) else error)
        return {}

    def _on_task(self, header: Header) -> Header | None:
        if not header["done"]:
            self.environments[header["name"]] = header["environment"]
        return {"task": self._task, "number": self.tasks} if self.tasks > header["done"] else None

    def _on_turn(self, header: Header) -> Header | None:
        """In sync mode: report the step before, and wait until this one may be begun."""
        if header["reports"] is not None and not header.get("again"):
            self._schedule.report(header["step"] - 1, header["name"], header["first"], header["reports"])
            self.clocks[header["name"]] = header["seconds"]
        return {} if header["step"] < self._schedule.limit else None

    def _on_claim(self, header: Header) -> Header | None:
        assert isinstance(self._schedule, AsyncSchedule)
        return self._schedule.claim(header["name"])

    def _on_commit(self, header: Header) -> Header:
        assert isinstance(self._schedule, AsyncSchedule)
        return {"granted": self._schedule.commit(header["name"], header["step"], header["seen"])}

    def _on_pushed(self, header: Header) -> Header:
        self._schedule.report(header["step"], header["name"], 0, header["reports"])
        self.clocks[header["name"]] = header["seconds"]
        return {}

    # For the driver.

    def fail(self, error: Exception) -> None:
        """End this attempt. The first cause stands: the rest follow from it."""
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()

    def check_pulses(self) -> None:
        for name, deadline in list(self._deadlines.items()):
            if time.monotonic() > deadline:
                self.fail(
                    ProcessLostError(f"{name} " + ("stopped answering" if name in self._entered else "never started"))
                )

    def _wait(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.failure:
                raise self.failure
            self._changed.wait(POLL_SECONDS)

    def shards(self) -> list[Address]:
        """Their addresses, once they all have one."""
        names = [name for name in self._deadlines if name.startswith("shard")]
        with self._changed:
            self._wait(lambda: not self.failure and all(name in self._entered for name in names))
            return [Address.parse(str(self._entered[name])) for name in names]

    def hand_out(self, task: Header, schedule: Schedule) -> None:
        with self._changed:
            self._task, self._schedule, self.tasks = task, schedule, self.tasks + 1
            self._changed.notify_all()

    def finish(self, step: int, limit: int) -> tuple[Sequence[Any], bool]:
        """Let workers go up to `limit` and wait for a step. Returns its reports, and whether no later one may begin."""
        with self._changed:
            schedule = self._schedule
            if limit > schedule.limit:
                schedule.limit = limit
                self._changed.notify_all()
            seconds = max(_TIMEOUTS_A_STEP * self._timeout, 0 if schedule.has_begun else SECONDS_TO_START)
            deadline = time.monotonic() + seconds
            self._wait(lambda: schedule.is_done(step) or time.monotonic() > deadline)
            if not schedule.is_done(step):  # A process that is stuck in a model or a read still beats.
                raise ProcessLostError(f"step {step + 1:,} hasn't ended in {seconds:g} seconds")
            schedule.has_begun = True
            return schedule.collect(step), step + 1 == schedule.limit
