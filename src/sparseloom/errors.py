"""The errors that a user can mend. Each message says where, what and what to do."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class SparseloomError(Exception):
    """The base of them all. The command line prints the message and exits 2."""


class InputError(SparseloomError, ValueError):
    """An argument, a setting or the data is wrong."""


class NonFiniteError(InputError):
    """A gradient, a weight or the loss is NaN, infinite or too large for float32 arithmetic."""


class CheckpointError(SparseloomError):
    """A checkpoint is missing, damaged, in use or from a newer release."""


class StorageError(SparseloomError, OSError):
    """A disk is full, or a file server can't be reached."""


class ShardError(SparseloomError, ConnectionError):
    """A shard can't be reached, refuses this client, or has lost its rows."""


class JobError(SparseloomError):
    """A job's processes failed more often than it allows, or in a way that starting them again wouldn't mend."""


class RejectedModelError(SparseloomError):
    """A trained model failed a check, so it was not published. The command line exits 3."""


class _MissingExtraError(InputError, ImportError):
    """Also an ImportError, which is what a program that can do without `sparseloom.tensornet` will catch."""


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Report an operating system error in the block as a failure to write `what`."""
    try:
        yield
    except (SparseloomError, BrokenPipeError):
        raise
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        fix = "Make room or choose another place" if error.errno else "Try again when the server is back"
        raise StorageError(f"Can't write {what}: {cause.rstrip('.')}. {fix}.") from error


def choices(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "there is no such name": the nearest known one, or else a list of them."""
    names = list(known)
    folded = {each.casefold(): each for each in names}
    if nearest := difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.75):
        return f'Did you mean "{folded[nearest[0]]}"?'
    shown = ", ".join(each[:40] for each in names[:12]) + (", ..." if len(names) > 12 else "")
    return f"There are: {shown}." if names else "There are none."


def missing_extra(what: str, extra: str) -> InputError:
    return _MissingExtraError(f"{what} needs an extra. Run: pip install 'sparseloom[{extra}]'")
