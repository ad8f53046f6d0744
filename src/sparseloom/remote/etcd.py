"""Discovery through etcd. Under /sparseloom/JOB/:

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


class Etcd:
    numbered = True

    def __init__(self, uri: str) -> None:
        match = re.fullmatch(r"etcd://([^/]+)/([\w.-]+)/?", uri)
        if not match:
            raise InputError(f'"{uri}" is not of the form etcd://HOST:PORT/JOB.')
        try:
            from etcd3gw.client import Etcd3Client
        except ImportError:
            raise missing_extra("etcd", "etcd") from None
        self.uri, self._prefix = uri, f"/sparseloom/{match[2]}/"
        self.client: Any = Etcd3Client(*Address.parse(match[1]), timeout=2, api_path="/v3/")
        self.client.session.trust_env = False  # Not through a web proxy.

    @contextmanager
    def reaching(self) -> Iterator[None]:
        from etcd3gw.exceptions import ConnectionFailedError, ConnectionTimeoutError, Etcd3Exception

        try:
            yield
        except (KeyError, ValueError):
            raise RetryableError(f"The server at {self.uri} doesn't answer as etcd does.") from None
        except (Etcd3Exception, OSError) as error:
            cause = _cause_of(error)
            if _ACCESS_DENIED.search(cause) and not isinstance(error, ConnectionFailedError | ConnectionTimeoutError):
                raise ShardError(
                    f'etcd at {self.uri} requires authentication: it says "{cause}". Sparseloom can\'t log in to etcd, '
                    "so use one that is open to this job's machines, or list the shards' addresses."
                ) from None
            raise RetryableError(f"etcd can't be used at {self.uri}: {cause}.") from None

    def key(self, name: str) -> str:
        return self._prefix + name

    def read(self) -> dict[str, str]:
        with self.reaching():
            found = self.client.get_prefix(self._prefix)
        return {meta["key"].decode().removeprefix(self._prefix): value.decode() for value, meta in found}

    def addresses(self) -> list[Address]:
        values = self.read()
        if "shards" not in values:
            raise RetryableError(f"No shard has registered at {self.uri}.")
        slots = range(int(values["shards"]))
        if empty := [str(slot) for slot in slots if f"slots/{slot}" not in values]:
            raise RetryableError(f"No shard holds slot {', '.join(empty)} of {len(slots)} at {self.uri}.")
        return [Address.parse(values[f"slots/{slot}"]) for slot in slots]

    def last_folder(self) -> str | None:
        return self.read().get("folder")

    def remember(self, folder: str) -> None:
        with suppress(ShardError), self.reaching():  # The shards know it too, and the checkpoint is safe regardless.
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

    def __init__(self, etcd: Etcd, shards: int | None) -> None:
        self._etcd = etcd
        self._lease: Any = None
        self.number: int | None = None
        with etcd.reaching():
            if shards is not None:
                etcd.client.create(etcd.key("shards"), str(shards))
        agreed = etcd.read().get("shards")
        if agreed is None:
            raise InputError(f"{etcd.uri} is a new job. Say how many shards it has with --shards.")
        if shards not in (None, int(agreed)):
            raise InputError(f"{etcd.uri} has {agreed} shards, not {shards}. For another number, use a new job name.")
        self.num_shards = int(agreed)

    def hold(self, address: Address, stop: threading.Event) -> Iterator[int]:
        """Claim a slot and yield its number, then keep it until `stop` is set."""
        try:
            while True:
                before = self.number
                with suppress(ShardError), self._etcd.reaching():  # Clients that know the address carry on meanwhile.
                    self._renew(address)
                if self.number is not None and before is None:
                    yield self.number
                if stop.wait(LEASE_SECONDS / 10):
                    return
        finally:
            with suppress(ShardError), self._etcd.reaching():
                if self._lease is not None:
                    self._lease.revoke()

    def _renew(self, address: Address) -> None:
        etcd = self._etcd
        if self._lease is None or self._lease.refresh() <= 0:
            self._lease = etcd.client.lease(LEASE_SECONDS)
        wanted = range(self.num_shards) if self.number is None else [self.number]
        holders = dict(zip(range(self.num_shards), self._holders(), strict=True))
        for slot in sorted(wanted, key=lambda each: holders[each] != self._lease.id):  # A claim whose reply was lost.
            if holders[slot] == self._lease.id or (
                holders[slot] is None and etcd.client.create(etcd.key(f"slots/{slot}"), str(address), self._lease)
            ):
                self.number = slot
                return
        if self.number is not None:
            raise Replaced(f"This shard lost its lease, and another has taken slot {self.number}.")

    def _holders(self) -> list[int | None]:
        """The lease that holds each slot."""
        found = self._etcd.client.get_prefix(self._etcd.key("slots/"))
        leases = {meta["key"].decode().rpartition("/")[2]: int(meta.get("lease", 0)) for _, meta in found}
        return [leases.get(str(slot)) for slot in range(self.num_shards)]


class Replaced(SparseloomError):
    """A shard's rows are no longer the cluster's."""
