"""Which shard has which number, and how a blank shard joins the rest: at first, or in the place of one that is gone."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from sparseloom import notices
from sparseloom.errors import InputError, ShardError
from sparseloom.remote.discovery import Discovery
from sparseloom.remote.rpc_client import RpcClient
from sparseloom.remote.wire import Header, Message


class Member(NamedTuple):
    """A shard's place in its cluster. Every request names one, so that no other shard at that address takes it."""

    cluster_id: str
    number: int
    num_shards: int


class ListedShard(NamedTuple):
    """A shard that discovery has listed, with its answer to "hello"."""

    client: RpcClient
    hello: Header

    @property
    def instance(self) -> str:
        """An id that is new each time that a shard starts."""
        return str(self.hello["instance"])

    @property
    def member(self) -> Member | None:
        """Its place, or None while it is blank."""
        place = self.hello["member"]
        return Member(*place) if place else None


def check_distinct(shards: Sequence[ListedShard]) -> None:
    """Refuse a list that has one shard under two addresses, or twice under one."""
    if len({shard.instance for shard in shards}) < len(shards):
        raise InputError("The list of shards has one of them twice.")


def founding_id(shards: Sequence[ListedShard]) -> str:
    """Return the id of a cluster that began with these very shards.

    Clients that find the same blank shards come to the same id and the same numbers, so any of them may go first.
    """
    instances = sorted(shard.instance for shard in shards)
    return hashlib.sha256("".join(instances).encode()).hexdigest()[:32]


def cluster_id_of(shards: Sequence[ListedShard]) -> str:
    """Return the id of the cluster that the shards are in or, if all are blank, that they will found."""
    for shard in shards:
        if shard.member:
            return shard.member.cluster_id
    return founding_id(shards)


def assign_numbers(shards: Sequence[ListedShard], cluster_id: str, *, in_listed_order: bool) -> list[int]:
    """Return each shard's number: the one that it has, or a free one.

    Free numbers go to the blank shards in the order of the list if all clients have the same list, and otherwise in
    the order of their instances.
    """
    number_by_position: dict[int, int] = {}
    blank_positions = []
    for position, shard in enumerate(shards):
        member = shard.member
        if member is None:
            blank_positions.append(position)
            continue
        address = shard.client.address
        if member.cluster_id != cluster_id or member.number in number_by_position.values():
            raise ShardError(f"Shard {address} belongs to another set of shards than the rest.")
        if member.num_shards != len(shards):
            raise ShardError(
                f"Shard {address} is one of {member.num_shards}, but {len(shards)} are listed. List them all."
            )
        number_by_position[position] = member.number

    if not in_listed_order:
        blank_positions.sort(key=lambda position: shards[position].instance)
    free_numbers = sorted(set(range(len(shards))) - set(number_by_position.values()))
    number_by_position.update(zip(blank_positions, free_numbers, strict=True))
    return [number_by_position[position] for position in range(len(shards))]


class Join:
    """What the blank shards of a list are told, so as to become members.

    They take the settings of those that are members already, and the rows that were last saved from their places, if
    there are any.
    """

    def __init__(self, shards: Sequence[ListedShard], discovery: Discovery, seed: int) -> None:
        self._shards = shards
        self._discovery = discovery
        self._members = [shard.hello for shard in shards if shard.member]
        self._folder = self._last_folder()
        self._has_older_rows = False

        self._settings: Header = {
            "addresses": [str(shard.client.address) for shard in shards],
            "seed": seed,
            "tables": {},
            "parent": None,
        }
        if self._members:
            self._settings = {key: self._members[0][key] for key in self._settings}

    def _last_folder(self) -> str | None:
        """Return the folder in which the cluster last saved or restored."""
        for hello in self._members:
            folders = list(hello["checkpoints"])
            if folders:
                return str(folders[-1])
        return self._discovery.last_folder()

    def as_replacement(self, *, may_replace: bool, accept_older_rows: bool) -> None:
        """Have the blank shards take the places of some that are gone, or raise if they can't."""
        newcomers = [str(shard.client.address) for shard in self._shards if not shard.member]
        first_addresses = self._settings["addresses"]
        # Only a lapsed lease, or a new shard at the same address, shows that the old one is gone.
        if not self._discovery.numbered and not set(newcomers) <= set(first_addresses):
            raise ShardError(f"These shards were started as {','.join(first_addresses)}. List them all.")

        replaced = f"Shard {', '.join(newcomers)} has taken the place of one that is gone"
        if not may_replace:
            raise ShardError(f"{replaced}, in the middle of a save or restore.")
        if self._folder is None:
            raise ShardError(f"{replaced}, and there is no checkpoint with its rows. Restart all the shards.")

        # Every change goes to every shard, so one that has lived on can tell whether there has been any.
        if self._members and all(hello["all_saved"] for hello in self._members):
            notices.note(f"{replaced}, and reads its rows from {self._folder}. No update is lost.")
            return
        self._has_older_rows = True
        if accept_older_rows:
            notices.note(f"{replaced}, and goes on with its rows as last saved in {self._folder}.")

    def requests(self, cluster_id: str, numbers: Sequence[int]) -> list[tuple[RpcClient, Message]]:
        """Return each blank shard's client and its request. `numbers` has the number of every listed shard."""
        header = {
            "call": "join",
            "client": secrets.token_hex(16),
            "sequence": 0,
            "folder": self._folder,
            "older": self._has_older_rows,
            **self._settings,
        }
        requests = []
        for shard, number in zip(self._shards, numbers, strict=True):
            if not shard.member:
                member = Member(cluster_id, number, len(self._shards))
                requests.append((shard.client, Message({**header, "instance": shard.instance, "member": member})))
        return requests
