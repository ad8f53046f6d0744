"""A client's view of the shards: who owns which share, and calls to them all that survive hiccups and replacements."""

import hashlib
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import count
from typing import Any, TypeVar

from sparseloom.errors import InputError, ShardError
from sparseloom.remote.access import ClientAccess
from sparseloom.remote.discovery import Directory
from sparseloom.remote.link import Link, NoAnswer
from sparseloom.remote.shard import Shard
from sparseloom.remote.wire import Message, Stranger
from sparseloom.store.share import MOST_SHARDS

Result = TypeVar("Result")
Hello = dict[str, Any]


class Cluster:
    """Shards remember their own places, so the order in which a client lists them doesn't matter."""

    def __init__(self, directory: Directory, access: ClientAccess, seed: int | None, timeout: float) -> None:
        self.directory, self._access, self._timeout = directory, access, timeout
        self._pool = ThreadPoolExecutor(MOST_SHARDS, "sparseloom-link")
        self._client, self._sequence = secrets.token_hex(16), count()
        self._writing, self._assembling = threading.Lock(), threading.Lock()
        self._id: str | None = None
        self._seed, self._links, self._closed = seed, list[Link](), False
        self._patiently(lambda: None)

    def __len__(self) -> int:
        return len(self._links)

    def everywhere(self, call: str, **header: Any) -> list[Message]:
        return self.call(call, dict.fromkeys(range(len(self)), Message(header)))

    def call(self, call: str, requests: Mapping[int, Message], *, may_replace: bool = True) -> list[Message]:
        """Send each shard its request, all at once, and return their replies in the same order."""
        if self._closed:
            raise ShardError("The store has been closed.")
        if call in Shard.READS:
            return self._until_answered({"call": call}, requests, may_replace)
        with self._writing:  # A shard keeps only a client's last call, so they go one at a time.
            once = {"call": call, "client": self._client, "sequence": next(self._sequence)}
            return self._until_answered(once, requests, may_replace)

    def _until_answered(
        self, header: dict[str, Any], requests: Mapping[int, Message], may_replace: bool
    ) -> list[Message]:
        replies: dict[int, Message] = {}

        def ask(number: int) -> None:
            own, member = requests[number], [self._id, number, len(self)]
            replies[number] = self._ask(
                self._links[number], Message({**own.header, **header, "member": member}, own.arrays)
            )

        self._patiently(lambda: self._at_once([partial(ask, n) for n in requests if n not in replies]), may_replace)
        return [replies[number] for number in requests]

    def _ask(self, link: Link, request: Message) -> Message:
        while (reply := link.call(request, self._timeout / 2)).header.get("pending"):
            request = Message(request.header)  # The shard has the arrays, and it waited a while before answering.
        return reply

    def _at_once(self, calls: Sequence[Callable[[], Result]]) -> list[Result]:
        """All the calls end before an error is raised, and one that trying again can't mend comes first."""
        if len(calls) == 1:
            return [calls[0]()]
        futures = [self._pool.submit(call) for call in calls]
        wait(futures)
        errors = [error for future in futures if (error := future.exception())]
        for error in sorted(errors, key=lambda each: isinstance(each, NoAnswer | Stranger)):
            raise error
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
            except (NoAnswer, Stranger) as error:
                # Time spent hearing "pending" isn't silence, so the clock starts with the attempt that failed.
                deadline = deadline or max(started, time.monotonic() - self._timeout / 2) + self._timeout
                pause = min(2 * pause + 0.02, 0.5)
                if time.monotonic() + pause >= deadline:
                    raise ShardError(f"{error} Gave up after {self._timeout:g} seconds.") from None
                time.sleep(pause)

    def _assemble(self, may_replace: bool) -> None:
        links = [Link(address, self._access) for address in self.directory.addresses()]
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
        elif self._id not in (None, cluster) and not self.directory.numbered:
            raise ShardError("The shards have all been restarted and now serve another job. Connect again.")
        if self._links and len(links) != len(self._links):
            raise ShardError(f"There are now {len(links)} shards, not {len(self._links)}. Connect again.")
        self._id, self._links = cluster, [links[numbers.index(number)] for number in range(len(links))]

    def _numbers(self, links: list[Link], hellos: list[Hello], cluster: str) -> list[int]:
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

    def _join(self, links: list[Link], hellos: list[Hello], places: list[Any], fresh: str, may_replace: bool) -> None:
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
            advice = "The others' may be newer: store.restore() rolls all back alike."
            warnings.warn(f"{lost}, with its rows as last saved in {folder}. {advice}", stacklevel=2)
        join = {"call": "join", "client": secrets.token_hex(16), "sequence": 0, "folder": folder, **common}
        requests = {n: Message({**join, "instance": hellos[n]["instance"], "member": places[n]}) for n in blank}
        self._at_once([partial(self._ask, links[n], request) for n, request in requests.items()])

    def close(self) -> None:
        self._closed = True
        self._pool.shutdown(wait=False)
