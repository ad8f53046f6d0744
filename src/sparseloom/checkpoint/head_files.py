"""Which file is a folder's head, and how its writer replaces it.

On a disk the head is one file, replaced by a rename. A write to a file server may land long after its writer has given
up, so there no head is ever written twice. A writer claims a term and numbers its heads within it, and readers go by
the highest term and number. Whatever lands late is then a file that nobody reads:

    .term.7.9c41d2e0    the claim to term 7
    head.6.3.json       late, from the writer before
    head.7.1.json       late, from this writer
    head.7.2.json       the head
"""

import re
import secrets
from contextlib import suppress
from typing import NamedTuple

from sparseloom.checkpoint.head import Head
from sparseloom.errors import CheckpointError, InputError
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.ranks import find_rank

_HEAD = re.compile(r"head(?:\.([1-9][0-9]*)(?:\.([1-9][0-9]*))?)?\.json")
_CLAIM = re.compile(r"\.term\.([0-9]+)\.[0-9a-f]+")


class HeadFile(NamedTuple):
    """The name of a head, which orders it among the others. On a disk it is (0, 0), or head.json."""

    term: int = 0
    number: int = 0

    @property
    def name(self) -> str:
        numbers = [str(part) for part in (self.term, self.number) if part]
        return ".".join(["head", *numbers, "json"])


class Listing(NamedTuple):
    """A folder's heads and claims at one moment."""

    heads: list[HeadFile]
    claims: dict[str, int]
    """The term of each claim, by its file's name."""
    unfinished: list[str]
    """Heads whose writers were killed before they could rename them."""

    @classmethod
    def of(cls, folder: Location) -> "Listing":
        """List a folder. One that isn't there is empty."""
        listing = cls(heads=[], claims={}, unfinished=[])
        for path in files.children(folder):
            if head := _HEAD.fullmatch(path.name):
                listing.heads.append(HeadFile(term=int(head[1] or 0), number=int(head[2] or 0)))
            elif claim := _CLAIM.fullmatch(path.name):
                listing.claims[path.name] = int(claim[1])
            elif path.name.startswith(".head.") and path.name.endswith(".part"):
                listing.unfinished.append(path.name)
        return listing

    @property
    def current(self) -> HeadFile | None:
        """The head that readers go by."""
        return max(self.heads, default=None)

    @property
    def last_term(self) -> int:
        """The highest term that any writer has claimed or written in."""
        return max(self.terms, default=0)

    @property
    def terms(self) -> list[int]:
        """The term of each claim and of each head."""
        return [*self.claims.values(), *(head.term for head in self.heads)]


class InUseError(CheckpointError):
    """A folder has another writer, so nothing was changed."""


def in_use(folder: Location) -> InUseError:
    """Return the error for a folder that has another writer."""
    message = f"{folder} is in use by another run. Wait for it, or choose another folder."
    with suppress(InputError):
        rank = find_rank()
        if rank is not None and rank.size > 1:
            message += f" If the {rank.size} ranks of this launch are to train one model, give --engine launcher."
    return InUseError(message)


class HeadWriter:
    """Replaces the head of a folder on a disk, for the holder of the folder's lock."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._file = Listing.of(folder).current or HeadFile()

    def write(self, head: Head) -> None:
        """Write a head that appears whole or not at all."""
        with files.replace(self._folder / self._file.name) as file:
            file.write(head.encode())

    def is_settled(self) -> bool:
        """Return whether the head is there, with no write by anyone still able to replace it."""
        return self.check().current == self._file

    def check(self) -> Listing:
        """Return the folder's listing, unless another writer has taken over."""
        return Listing.of(self._folder)

    def remove_superseded(self) -> None:
        """Delete the heads and claims before this writer's. Its own head must be settled."""
        listing = self.check()
        names = [head.name for head in listing.heads if head < self._file]
        names += [name for name, term in listing.claims.items() if term < self._file.term]
        for name in names + listing.unfinished:
            (self._folder / name).unlink(missing_ok=True)


class RemoteHeadWriter(HeadWriter):
    """Replaces the head of a folder on a file server, within a term that it claims when it is made.

    A lease can be taken from a holder that is only slow, so it is the term that keeps others out.

    Each claimant writes its claim and then looks for others. So of two with one term, at least one sees the other and
    gives up, and no server needs to have a conditional write.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        term = Listing.of(folder).last_term + 1
        self._file = HeadFile(term, 0)
        self._claim = f".term.{term}.{secrets.token_hex(8)}"
        with files.create(folder / self._claim) as file:
            file.write(b"\n")
        if self.check().terms.count(term) > 1:  # One is this writer's own claim, which `check` has found.
            raise in_use(folder)

    def write(self, head: Head) -> None:
        self._file = HeadFile(self._file.term, self._file.number + 1)  # First, as a write that fails may yet land.
        super().write(head)

    def check(self) -> Listing:
        listing = Listing.of(self._folder)
        if listing.last_term > self._file.term:
            raise CheckpointError(f"Another writer has taken over {self._folder}, so this one has stopped.")
        if self._claim not in listing.claims:
            raise OSError("The folder's listing lacks a file that this run wrote")
        return listing
