"""Discovery through etcd, where a job has these keys under /sparseloom/JOB/.

| Key | Value | Lives |
|---|---|---|
| shards | How many there are | For good: the first writer wins |
| slots/N | Shard N's address | Under that shard's lease |
| folder | Where they last saved or restored | For good |
"""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sparseloom import notices
from sparseloom.errors import InputError, ShardError, SparseloomError, missing_extra
from sparseloom.remote.address import Address
from sparseloom.remote.rpc_client import RetryableError

SCHEME = "etcd://"
LEASE_SECONDS = 5

_ACCESS_DENIED = re.compile(r"user name is empty|permission denied|auth|common ?name", re.IGNORECASE)
"""etcd's words for a client that it doesn't know. The HTTP status that comes with them differs between releases."""


class ReplacedError(SparseloomError):
    """A shard's rows are no longer the cluster's, as another shard has taken its slot."""


class Etcd:
    """The `Discovery` of one job's shards, given as etcd://HOST:PORT/JOB."""

    numbered = True

    def __init__(self, uri: str) -> None:
        match = re.fullmatch(r"etcd://(?P<address>[^/]+)/(?P<job>[\w.-]+)/?", uri)
        if not match:
            raise InputError(f'"{uri}" is not of the form etcd://HOST:PORT/JOB.')
        try:
            from etcd3gw.client import Etcd3Client
        except ImportError:
            raise missing_extra("etcd", "etcd") from None
        self.uri = uri
        self._prefix = f"/sparseloom/{match['job']}/"
        address = Address.parse(match["address"])
        self.client: Any = Etcd3Client(address.host, address.port, timeout=2, api_path="/v3/")
        self.client.session.trust_env = False  # Not through a web proxy.

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Raise the client's errors as `RetryableError`, or as `ShardError` if no retry can mend them."""
        from etcd3gw.exceptions import ConnectionFailedError, ConnectionTimeoutError, Etcd3Exception

        try:
            yield
        except (KeyError, ValueError):
            raise RetryableError(f"The server at {self.uri} doesn't answer as etcd does.") from None
        except (Etcd3Exception, OSError) as error:
            cause = _cause_of(error)
            was_reached = not isinstance(error, ConnectionFailedError | ConnectionTimeoutError)
            if was_reached and _ACCESS_DENIED.search(cause):
                raise ShardError(
                    f'etcd at {self.uri} requires authentication: it says "{cause}". Sparseloom can\'t log in to etcd, '
                    "so use one that is open to this job's machines, or list the shards' addresses."
                ) from None
            raise RetryableError(f"etcd can't be used at {self.uri}: {cause}.") from None

    def key(self, name: str) -> str:
        """Return the whole key for one of the job's names, such as "slots/0"."""
        return self._prefix + name

    def read(self) -> dict[str, str]:
        """Return all of the job's values, by their names."""
        with self.translating_errors():
            entries = self.client.get_prefix(self._prefix)
        values = {}
        for value, metadata in entries:
            name = metadata["key"].decode().removeprefix(self._prefix)
            values[name] = value.decode()
        return values

    def addresses(self) -> list[Address]:
        values = self.read()
        if "shards" not in values:
            raise RetryableError(f"No shard has registered at {self.uri}.")
        slots = range(int(values["shards"]))
        empty_slots = [str(slot) for slot in slots if f"slots/{slot}" not in values]
        if empty_slots:
            raise RetryableError(f"No shard holds slot {', '.join(empty_slots)} of {len(slots)} at {self.uri}.")
        return [Address.parse(values[f"slots/{slot}"]) for slot in slots]

    def last_folder(self) -> str | None:
        return self.read().get("folder")

    def remember(self, folder: str) -> None:
        # A failure does no harm: the shards know the folder too, and the checkpoint is safe regardless.
        with suppress(ShardError), self.translating_errors():
            self.client.put(self.key("folder"), folder.encode())


def _cause_of(error: Exception) -> str:
    """Return what etcd said or, if it said nothing, what became of the connection."""
    text = getattr(error, "detail_text", None) or str(error)
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(text)["message"])
    if "timed out" in text:
        return "it doesn't answer"
    if "Connection refused" in text:
        return "it refuses connections"
    if "Connection aborted" in text or "HTTPS server" in text:
        return "it doesn't take plain HTTP, and Sparseloom can't reach etcd over TLS"
    return notices.printable(text.strip()[:300])


class Slot:
    """A shard's claim to a number. A shard that finds them all taken is a spare, and waits for one to fall free."""

    def __init__(self, etcd: Etcd, num_shards: int | None) -> None:
        """Agree with the job on its number of shards, which the first shard of a new job must give."""
        self._etcd = etcd
        self._lease: Any = None
        self.number: int | None = None

        if num_shards is not None:
            with etcd.translating_errors():
                etcd.client.create(etcd.key("shards"), str(num_shards))
        agreed = etcd.read().get("shards")
        if agreed is None:
            raise InputError(f"{etcd.uri} is a new job. Say how many shards it has with --shards.")
        if num_shards not in (None, int(agreed)):
            raise InputError(
                f"{etcd.uri} has {agreed} shards, not {num_shards}. For another number, use a new job name."
            )
        self.num_shards = int(agreed)

    def hold(self, address: Address, stop: threading.Event) -> Iterator[int]:
        """Claim a slot and yield its number, then keep it until `stop` is set."""
        try:
            while True:
                was_spare = self.number is None
                # While etcd is away, clients that know the address carry on.
                with suppress(ShardError), self._etcd.translating_errors():
                    self._renew(address)
                if was_spare and self.number is not None:
                    yield self.number
                if stop.wait(LEASE_SECONDS / 10):
                    return
        finally:
            if self._lease is not None:
                with suppress(ShardError), self._etcd.translating_errors():
                    self._lease.revoke()

    def _renew(self, address: Address) -> None:
        """Keep the lease alive, and under it this shard's slot or, for a spare, any that is free."""
        if self._lease is None or self._lease.refresh() <= 0:
            self._lease = self._etcd.client.lease(LEASE_SECONDS)
        wanted = range(self.num_shards) if self.number is None else [self.number]
        leases = self._leases_by_slot()

        # This also finds an earlier claim whose reply was lost.
        for slot in wanted:
            if leases[slot] == self._lease.id:
                self.number = slot
                return
        for slot in wanted:
            if leases[slot] is None and self._claim(slot, address):
                self.number = slot
                return
        if self.number is not None:
            raise ReplacedError(f"This shard lost its lease, and another has taken slot {self.number}.")

    def _claim(self, slot: int, address: Address) -> bool:
        """Write the address into a slot, and return whether this shard was the first to do so."""
        return bool(self._etcd.client.create(self._etcd.key(f"slots/{slot}"), str(address), self._lease))

    def _leases_by_slot(self) -> list[int | None]:
        """Return the id of the lease that holds each slot, or None for a free one."""
        leases = {}
        for _, metadata in self._etcd.client.get_prefix(self._etcd.key("slots/")):
            slot = metadata["key"].decode().rpartition("/")[2]
            leases[slot] = int(metadata.get("lease", 0))
        return [leases.get(str(slot)) for slot in range(self.num_shards)]
