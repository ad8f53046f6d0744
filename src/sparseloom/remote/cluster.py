"""A client's calls to a set of shards, which survive lost replies, silence for a while, and a shard's replacement."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TypeVar

import tenacity

from sparseloom.errors import ShardError, SparseloomError
from sparseloom.remote import membership, wire
from sparseloom.remote.auth import ClientAccess
from sparseloom.remote.connection import Connection
from sparseloom.remote.discovery import Discovery
from sparseloom.remote.membership import ListedShard, Member
from sparseloom.remote.rpc_client import RetryableError, RpcClient
from sparseloom.remote.turns import Turns, interrupt_check
from sparseloom.remote.wire import Header, Message, WrongShardError
from sparseloom.store.settings import MOST_SHARDS

Result = TypeVar("Result")

_FINISHED_LATER = ("push", "assign", "age", "evict", "delete", "replace", "configure", "finish_restore")
"""Changes that some shards may have applied when another goes silent. They are sent again before the next call."""
_ONLY_WAITING = ("push_part", "barrier", "digest", "hold")
"""Calls that need nothing more from the client once a shard has answered "pending", so Ctrl-C needn't wait."""

_WORTH_RETRYING = (RetryableError, WrongShardError)
_RETRY_IF = tenacity.retry_if_exception_type(_WORTH_RETRYING)
_BACKOFF = tenacity.wait_exponential(multiplier=0.02, max=0.5)


class SilentShardError(ShardError):
    """A shard hasn't answered within the timeout."""


class Cluster:
    """A client's connection to all the shards of one store. Any thread may use it.

    Shards remember their own numbers, so the order in which a client lists them doesn't matter.

    Args:
        discovery: Where the shards are. It is asked again after each failure.
        access: The token and the certificate to trust.
        seed: The seed that blank shards take, or None for 0.
        timeout: For how many seconds a shard may be silent before a call fails.
        accept_older_rows: Whether to go on with a replacement that has lost updates.
    """

    def __init__(
        self,
        discovery: Discovery,
        access: ClientAccess,
        seed: int | None,
        timeout: float,
        *,
        accept_older_rows: bool = False,
    ) -> None:
        self.discovery = discovery
        self._access = access
        self._seed = seed or 0
        self._timeout = timeout
        self._accept_older_rows = accept_older_rows

        self._pool = ThreadPoolExecutor(MOST_SHARDS, "sparseloom-link")
        self._turns = Turns()
        self._closed = False

        self._client_id = secrets.token_hex(16)
        self._sequence_numbers = count()
        self._unfinished_change: Callable[[], object] | None = None

        self._connect_lock = threading.Lock()
        self._cluster_id: str | None = None
        self._clients: list[RpcClient] = []  # By the shards' numbers.
        self._with_retries(lambda: None)  # It connects before its first attempt.

    def __len__(self) -> int:
        return len(self._clients)

    # Calls

    def call(self, call: str, requests: Mapping[int, Message], *, may_replace: bool = True) -> list[Message]:
        """Send some shards a request each, all at once, and return their replies in the same order.

        A change is applied once, however often it has to be sent.

        Args:
            call: The name of the call, such as "pull".
            requests: The requests, by the numbers of their shards.
            may_replace: Whether a blank shard may take a lost one's place during this call.
        """
        if call in wire.READ_CALLS and self._unfinished_change is None:
            return self._turns.read(partial(self._read, call, requests, may_replace))
        return self.as_one_change(partial(self._change, call, requests, may_replace))

    def broadcast(self, call: str, **header: Any) -> list[Message]:
        """Send every shard the same request, and return their replies by the shards' numbers."""
        return self.call(call, dict.fromkeys(range(len(self)), Message(header)))

    def begin(self, call: str, requests: Sequence[Message]) -> Callable[[], list[Message]]:
        """Send every shard its part of a change, and return a function that waits for the replies.

        While all goes well no other thread is woken, which a worker's every step gains by. So this takes no turn: the
        caller must be the cluster's only user, and make no other call before it has the replies.
        """
        self._check_open()
        wire.check_size(max(request.size for request in requests))
        header = self._header_of_change(call)
        sent = []
        with suppress(RetryableError):
            for number, (client, request) in enumerate(zip(self._clients, requests, strict=True)):
                sent.append((client, client.send(self._addressed(header, request, number), self._timeout / 2)))
        return partial(self._finish, header, requests, sent)

    def _finish(
        self, header: Header, requests: Sequence[Message], sent: Sequence[tuple[RpcClient, Connection]]
    ) -> list[Message]:
        replies: list[Message] = []
        try:
            with suppress(*_WORTH_RETRYING):
                for client, connection in sent:
                    replies.append(client.receive(connection))
        finally:
            for _, connection in sent[len(replies) + 1 :]:
                connection.close()

        unfinished = {number: Message(requests[number].header) for number, r in enumerate(replies) if r.is_pending}
        unfinished |= {number: requests[number] for number in range(len(replies), len(requests))}
        if not unfinished:
            return replies
        late = dict(zip(unfinished, self.send(header, unfinished, may_replace=False), strict=True))
        return [late.get(number) or replies[number] for number in range(len(requests))]

    def barrier(self, worker: int, num_workers: int, timeout_secs: float) -> None:
        """Wait until all of a job's workers have called this."""
        request = Message({"worker": worker, "workers": num_workers, "patience": timeout_secs})
        self.call("barrier", {0: request})

    def as_one_change(self, calls: Callable[[], Result]) -> Result:
        """Run a function that makes calls, with no other thread's in between, and to its end even after Ctrl-C."""
        return self._turns.change(calls)

    def ask_once(self, header: Header, timeout_secs: float) -> None:
        """Send every shard a request with no retry, and raise unless they all answer in time."""
        calls = []
        for number, client in enumerate(self._clients):
            request = Message({**header, "member": self._member(number)})
            calls.append(partial(client.call, request, timeout_secs))
        self._fan_out(calls)

    def close(self) -> None:
        """Refuse further calls. Those that other threads have in hand are finished."""
        self._closed = True
        self._turns.change_later(partial(self._pool.shutdown, wait=False))

    def _check_open(self) -> None:
        if self._closed:
            raise ShardError("The store has been closed.")

    def _read(self, call: str, requests: Mapping[int, Message], may_replace: bool) -> list[Message]:
        self._check_open()
        return self.send({"call": call}, requests, may_replace=may_replace)

    def _change(self, call: str, requests: Mapping[int, Message], may_replace: bool) -> list[Message]:
        self._check_open()
        self._finish_last_change()
        send = partial(self.send, self._header_of_change(call), requests, may_replace=may_replace)
        try:
            return send()
        except SilentShardError as error:
            if call not in _FINISHED_LATER:
                raise
            self._unfinished_change = send
            raise SilentShardError(f"{error} The store's next call will first finish this change.") from None

    def _header_of_change(self, call: str) -> Header:
        # A shard remembers only a client's last number, which is enough as changes go one at a time.
        return {"call": call, "client": self._client_id, "sequence": next(self._sequence_numbers)}

    def _finish_last_change(self) -> None:
        if self._unfinished_change is None:
            return
        try:
            self._unfinished_change()
        except SilentShardError:
            raise
        except SparseloomError:
            pass  # Refused for good, as by a replacement with older rows. That mustn't stand in a restore's way.
        self._unfinished_change = None

    # Sending and retrying

    def send(self, header: Header, requests: Mapping[int, Message], *, may_replace: bool) -> list[Message]:
        """Send the requests, each with `header` added, until all are answered.

        Unlike `call`, this takes no turn with other threads. By itself it is only for rows that never change.
        """
        is_interrupted = None
        if header["call"] in _ONLY_WAITING:
            is_interrupted = interrupt_check()
        if self._accept_older_rows:
            header = {**header, "accept_older_rows": True}
        replies: dict[int, Message] = {}

        def ask(number: int) -> None:
            addressed = self._addressed(header, requests[number], number)
            replies[number] = self._poll(self._clients[number], addressed, is_interrupted)

        def ask_the_rest() -> None:
            self._fan_out([partial(ask, number) for number in requests if number not in replies])

        self._with_retries(ask_the_rest, may_replace)
        return [replies[number] for number in requests]

    def _addressed(self, header: Header, request: Message, number: int) -> Message:
        return Message({**request.header, **header, "member": self._member(number)}, request.arrays)

    def _member(self, number: int) -> Member:
        assert self._cluster_id is not None
        return Member(self._cluster_id, number, len(self))

    def _poll(self, client: RpcClient, request: Message, is_interrupted: Callable[[], bool] | None = None) -> Message:
        """Send one shard a request, and again for as long as it answers "pending"."""
        while True:
            reply = client.call(request, self._timeout / 2)
            if not reply.is_pending:
                return reply
            if is_interrupted and is_interrupted():
                raise ShardError("The call was interrupted.")
            request = Message(request.header)  # The shard has the arrays, and it waited a while before answering.

    def _fan_out(self, calls: Sequence[Callable[[], Result]]) -> list[Result]:
        """Make the calls at once. All end before an error is raised, and one that no retry can mend comes first."""
        if len(calls) == 1:
            return [calls[0]()]
        futures = [self._pool.submit(call) for call in calls]
        wait(futures)
        outcomes = [future.exception() for future in futures]
        errors = [error for error in outcomes if error is not None]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, _WORTH_RETRYING))
        return [future.result() for future in futures]

    def _with_retries(self, work: Callable[[], object], may_replace: bool = True) -> None:
        """Try until it works or the timeout has passed, finding the shards afresh after each failure."""
        retrying = tenacity.Retrying(
            retry=_RETRY_IF, wait=_BACKOFF, stop=_StopAfterSilence(self._timeout), reraise=True
        )
        clients_tried = self._clients
        try:
            for attempt in retrying:
                with attempt:
                    if attempt.retry_state.attempt_number > 1 or not clients_tried:
                        self._reconnect(clients_tried, may_replace)
                    clients_tried = self._clients
                    work()
        except _WORTH_RETRYING as error:
            raise SilentShardError(f"{error} Gave up after {self._timeout:g} seconds.") from None

    # Finding the shards

    def _reconnect(self, stale_clients: list[RpcClient], may_replace: bool) -> None:
        with self._connect_lock:
            if self._clients is stale_clients:  # Else another thread has just done it.
                self._connect(may_replace)

    def _connect(self, may_replace: bool) -> None:
        """Greet the listed shards, make the blank ones members, and keep a client for each."""
        shards = self._greet()
        membership.check_distinct(shards)
        cluster_id = membership.cluster_id_of(shards)
        numbers = self.number_shards(shards, cluster_id)

        is_another_cluster = self._cluster_id not in (None, cluster_id)
        if not all(shard.member for shard in shards):
            join = membership.Join(shards, self.discovery, self._seed)
            if is_another_cluster or cluster_id != membership.founding_id(shards):
                join.as_replacement(may_replace=may_replace, accept_older_rows=self._accept_older_rows)
            requests = join.requests(cluster_id, numbers)
            self._fan_out([partial(self._poll, client, request) for client, request in requests])
        elif is_another_cluster and not (self.discovery.numbered and self._accept_older_rows):
            raise ShardError(
                "The shards have all been restarted, and no longer have the rows that this client knew. Connect again."
            )

        if self._clients and len(shards) != len(self._clients):
            raise ShardError(f"There are now {len(shards)} shards, not {len(self._clients)}. Connect again.")
        client_by_number = {number: shard.client for number, shard in zip(numbers, shards, strict=True)}
        self._cluster_id = cluster_id
        self._clients = [client_by_number[number] for number in range(len(shards))]

    def _greet(self) -> list[ListedShard]:
        clients = [RpcClient(address, self._access) for address in self.discovery.addresses()]
        hello = Message({"call": "hello"})
        replies = self._fan_out([partial(self._poll, client, hello) for client in clients])
        return [ListedShard(client, reply.header) for client, reply in zip(clients, replies, strict=True)]

    def number_shards(self, shards: Sequence[ListedShard], cluster_id: str) -> list[int]:
        """Return each listed shard's number. A subclass may refuse shards of the wrong kind here."""
        return membership.assign_numbers(shards, cluster_id, in_listed_order=self.discovery.numbered)


class _StopAfterSilence:
    """Stops one call's retries before its shard has been silent for the timeout."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline: float | None = None

    def __call__(self, state: tenacity.RetryCallState) -> bool:
        now = time.monotonic()
        if self._deadline is None:
            # Time spent hearing "pending" isn't silence. The request that failed waited half the timeout at most.
            silent_since = max(state.start_time, now - self._timeout / 2)
            self._deadline = silent_since + self._timeout
        return now + state.upcoming_sleep >= self._deadline
