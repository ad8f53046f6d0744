"""A client's view of the shards: who owns which share, and calls to them all that survive hiccups and replacements."""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import count
from typing import Any, TypeVar

from sparseloom import notices
from sparseloom.errors import InputError, ShardError, SparseloomError
from sparseloom.remote import forks
from sparseloom.remote.auth import ClientAccess
from sparseloom.remote.discovery import Discovery
from sparseloom.remote.rpc_client import RetryableError, RpcClient
from sparseloom.remote.shard import Shard
from sparseloom.remote.turns import Turns, interrupt_check
from sparseloom.remote.wire import Message, WrongShardError
from sparseloom.store.settings import MOST_SHARDS

Result = TypeVar("Result")
Hello = dict[str, Any]

_FINISHED_LATER = ("push", "assign", "age", "evict", "replace", "configure", "finish_restore")
"""Changes that some shards may have applied when another goes silent. They are sent again before the next call."""
_ONLY_WAITING = ("push_part", "barrier", "digest", "hold")
"""Calls that need nothing more from the client once a shard has answered "pending", so Ctrl-C needn't wait."""


class Silent(ShardError):
    """A shard hasn't answered within the timeout."""


class Cluster:
    """Shards remember their own places, so the order in which a client lists them doesn't matter."""

    def __init__(
        self,
        directory: Discovery,
        access: ClientAccess,
        seed: int | None,
        timeout: float,
        *,
        accept_older_rows: bool = False,
    ) -> None:
        forks.check()
        self.directory = directory
        self._access = access
        self._seed = seed
        self._timeout = timeout
        self._accept_older_rows = accept_older_rows
        self._pool = ThreadPoolExecutor(MOST_SHARDS, "sparseloom-link")
        self._turns = Turns()
        self._assembling = threading.Lock()
        self._client = secrets.token_hex(16)
        self._sequence = count()
        self._unfinished: Callable[[], object] | None = None
        self._id: str | None = None
        self._links: list[RpcClient] = []
        self._closed = False
        self._patiently(lambda: None)

    def __len__(self) -> int:
        return len(self._links)

    def broadcast(self, call: str, **header: Any) -> list[Message]:
        return self.call(call, dict.fromkeys(range(len(self)), Message(header)))

    def call(self, call: str, requests: Mapping[int, Message], *, may_replace: bool = True) -> list[Message]:
        """Send each shard its request, all at once, and return their replies in the same order."""
        if call in Shard.READS and self._unfinished is None:
            return self._turns.read(partial(self._read, call, requests, may_replace))
        return self.as_one_change(partial(self._change, call, requests, may_replace))

    def as_one_change(self, calls: Callable[[], Result]) -> Result:
        """Run a function that makes calls, with no other thread's in between, and to its end even after Ctrl-C."""
        return self._turns.change(calls)

    def _read(self, call: str, requests: Mapping[int, Message], may_replace: bool) -> list[Message]:
        self._check_open()
        return self._until_answered({"call": call}, requests, may_replace)

    def _change(self, call: str, requests: Mapping[int, Message], may_replace: bool) -> list[Message]:
        self._check_open()
        self._finish_last_change()
        # A shard remembers only a client's last number, which is enough as changes go one at a time.
        header = {"call": call, "client": self._client, "sequence": next(self._sequence)}
        send = partial(self._until_answered, header, requests, may_replace)
        try:
            return send()
        except Silent as error:
            if call not in _FINISHED_LATER:
                raise
            self._unfinished = send
            raise Silent(f"{error} The store's next call will first finish this change.") from None

    def _finish_last_change(self) -> None:
        if self._unfinished is None:
            return
        try:
            self._unfinished()
        except Silent:
            raise
        except SparseloomError:
            pass  # Refused for good, as by a replacement with older rows. That mustn't stand in a restore's way.
        self._unfinished = None

    def _check_open(self) -> None:
        if self._closed:
            raise ShardError("The store has been closed.")

    def _until_answered(
        self, header: dict[str, Any], requests: Mapping[int, Message], may_replace: bool
    ) -> list[Message]:
        replies: dict[int, Message] = {}
        interrupted = interrupt_check() if header["call"] in _ONLY_WAITING else None
        if self._accept_older_rows:
            header = {**header, "accept_older_rows": True}

        def ask(number: int) -> None:
            request, member = requests[number], [self._id, number, len(self)]
            addressed = Message({**request.header, **header, "member": member}, request.arrays)
            replies[number] = self._ask(self._links[number], addressed, interrupted)

        self._patiently(lambda: self._at_once([partial(ask, n) for n in requests if n not in replies]), may_replace)
        return [replies[number] for number in requests]

    def _ask(self, link: RpcClient, request: Message, interrupted: Callable[[], bool] | None = None) -> Message:
        while (reply := link.call(request, self._timeout / 2)).header.get("pending"):
            if interrupted and interrupted():
                raise ShardError("The call was interrupted.")
            request = Message(request.header)  # The shard has the arrays, and it waited a while before answering.
        return reply

    def _at_once(self, calls: Sequence[Callable[[], Result]]) -> list[Result]:
        """All the calls end before an error is raised, and one that trying again can't mend comes first."""
        if len(calls) == 1:
            return [calls[0]()]
        futures = [self._pool.submit(call) for call in calls]
        wait(futures)
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, RetryableError | WrongShardError))
        return [future.result() for future in futures]

    def _patiently(self, attempt: Callable[[], object], may_replace: bool = True) -> None:
        """Try until it works or the timeout has passed, finding the shards afresh after each failure."""
        pause, links = 0.0, self._links
        deadline = None
        while True:
            started = time.monotonic()
            try:
                if pause or not links:
                    with self._assembling:
                        if self._links is links:  # Else another thread has just done it.
                            self._assemble(may_replace)
                links = self._links
                attempt()
                return
            except (RetryableError, WrongShardError) as error:
                # Time spent hearing "pending" isn't silence, so the clock starts with the attempt that failed.
                deadline = deadline or max(started, time.monotonic() - self._timeout / 2) + self._timeout
                pause = min(2 * pause + 0.02, 0.5)
                if time.monotonic() + pause >= deadline:
                    raise Silent(f"{error} Gave up after {self._timeout:g} seconds.") from None
                time.sleep(pause)

    def _assemble(self, may_replace: bool) -> None:
        links = [RpcClient(address, self._access) for address in self.directory.addresses()]
        greeting = Message({"call": "hello"})
        hellos = [reply.header for reply in self._at_once([partial(self._ask, link, greeting) for link in links])]
        instances = sorted(hello["instance"] for hello in hellos)
        if len(set(instances)) < len(instances):
            raise InputError("The list of shards has one of them twice.")
        # Clients that find the same blank shards come to the same id and order, so any of them may go first.
        fresh = hashlib.sha256("".join(instances).encode()).hexdigest()[:32]
        members = [hello for hello in hellos if hello["member"]]
        cluster = members[0]["member"][0] if members else fresh
        numbers = self._numbers(links, hellos, cluster)
        if any(not hello["member"] for hello in hellos):
            self._join(links, hellos, [[cluster, number, len(links)] for number in numbers], fresh, may_replace)
        elif self._id not in (None, cluster) and not (self.directory.numbered and self._accept_older_rows):
            raise ShardError(
                "The shards have all been restarted, and no longer have the rows that this client knew. Connect again."
            )
        if self._links and len(links) != len(self._links):
            raise ShardError(f"There are now {len(links)} shards, not {len(self._links)}. Connect again.")
        self._id, self._links = cluster, [links[numbers.index(number)] for number in range(len(links))]

    def _numbers(self, links: list[RpcClient], hellos: list[Hello], cluster: str) -> list[int]:
        """Each listed shard's number: the one that it has, or a free one."""
        taken: dict[int, int] = {}
        for n, (link, hello) in enumerate(zip(links, hellos, strict=True)):
            if hello["member"]:
                own, number, of = hello["member"]
                if own != cluster or number in taken.values():
                    raise ShardError(f"Shard {link.address} belongs to another set of shards than the rest.")
                if of != len(links):
                    raise ShardError(
                        f"Shard {link.address} is one of {of}, but {len(links)} are listed. List them all."
                    )
                taken[n] = number
        blank = [n for n in range(len(links)) if n not in taken]
        if not self.directory.numbered:
            blank.sort(key=lambda n: hellos[n]["instance"])
        taken |= dict(zip(blank, sorted(set(range(len(links))) - set(taken.values())), strict=True))
        return [taken[n] for n in range(len(links))]

    def _join(
        self, links: list[RpcClient], hellos: list[Hello], places: list[Any], fresh: str, may_replace: bool
    ) -> None:
        """Make the blank shards members, with the rows that were last saved from their places if there are any."""
        members = [each for each in hellos if each["member"]]
        blank = [n for n, each in enumerate(hellos) if not each["member"]]
        folders = [folder for hello in members for folder in list(hello["checkpoints"])[-1:]]
        folder = folders[0] if folders else self.directory.last_folder()
        own: Hello = {
            "addresses": [str(link.address) for link in links],
            "seed": self._seed or 0,
            "tables": {},
            "parent": None,
        }
        common = {key: members[0][key] for key in own} if members else own
        older = False
        if places[0][0] != fresh or self._id not in (None, fresh):
            newcomers = [str(links[n].address) for n in blank]
            # Only a lapsed lease, or a new shard at the same address, shows that the old one is gone.
            if not self.directory.numbered and not set(newcomers) <= set(common["addresses"]):
                raise ShardError(f"These shards were started as {','.join(common['addresses'])}. List them all.")
            lost = f"Shard {', '.join(newcomers)} has taken the place of one that is gone"
            if not may_replace:
                raise ShardError(f"{lost}, in the middle of a save or restore.")
            if folder is None:
                raise ShardError(f"{lost}, and there is no checkpoint with its rows. Restart all the shards.")
            # Every change goes to every shard, so one that has lived on can tell whether there has been any.
            older = not (members and all(member["all_saved"] for member in members))
            if not older:
                notices.note(f"{lost}, and reads its rows from {folder}. No update is lost.")
            elif self._accept_older_rows:
                notices.note(f"{lost}, and goes on with its rows as last saved in {folder}.")
        join = {"call": "join", "client": secrets.token_hex(16), "sequence": 0, **common}
        join |= {"folder": folder, "older": older}
        requests = {n: Message({**join, "instance": hellos[n]["instance"], "member": places[n]}) for n in blank}
        self._at_once([partial(self._ask, links[n], request) for n, request in requests.items()])

    def close(self) -> None:
        """Refuse further calls. Those that other threads have in hand are finished."""
        self._closed = True
        self._turns.change_later(partial(self._pool.shutdown, wait=False))
