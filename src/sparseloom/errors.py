"""The errors that a user can mend. Each message says where, what and what to do."""

import difflib
import errno
import os
import re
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
    """A disk or a file server has failed or refused. What is stored there may well be whole."""


class ShardError(SparseloomError, ConnectionError):
    """A shard can't be reached, refuses this client, or has lost its rows."""


class JobError(SparseloomError):
    """A job's processes failed more often than it allows, or in a way that starting them again wouldn't mend."""


class RejectedModelError(SparseloomError):
    """A trained model failed a check, so it was not published. The command line exits 3."""


class _MissingExtraError(InputError, ImportError):
    """Also an ImportError, which is what a program that can do without `sparseloom.tensornet` will catch."""


# The clients of S3 and HDFS tell what went wrong in words alone. The first pattern that is found decides.
_SERVER_FAILURES = {
    errno.EMFILE: r"Too many open files",
    errno.EACCES: (
        r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH)|HTTP status 40[13]|ExpiredToken"
        r"|AccessControlException"
    ),
    errno.EDQUOT: r"QuotaExceeded",
    errno.EBUSY: r"AWS Error (SLOW_DOWN|SERVICE_UNAVAILABLE|THROTTLING)|HTTP status (429|503)|SafeModeException",
    errno.EHOSTUNREACH: r"AWS Error (NETWORK_CONNECTION|REQUEST_TIMEOUT)|Connection (refused|reset)",
    errno.EIO: r"AWS Error ",
}
_ADVICE = {
    "Make room or choose another place": (errno.ENOSPC, errno.EDQUOT),
    "Raise the limit on a file's size (ulimit -f), or choose another place": (errno.EFBIG,),
    "Raise the limit on open files (ulimit -n)": (errno.EMFILE, errno.ENFILE),
    "Access is denied: check this user's credentials and rights there": (errno.EACCES, errno.EPERM),
    "Choose a place that can be written to": (errno.EROFS,),
    "Check the path": (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG),
    "It is busy or unavailable for now: try again later": (errno.EBUSY,),
    "Try again when the server is back": (errno.EHOSTUNREACH, errno.ECONNREFUSED, errno.ECONNRESET, errno.ETIMEDOUT),
}


def error_number(error: BaseException) -> int | None:
    """Return the errno that stands for a failure of a disk or a file server, or None for any other error."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    return next((number for number, pattern in _SERVER_FAILURES.items() if re.search(pattern, str(error))), None)


def storage_error(action: str, error: OSError) -> StorageError:
    """Return the error for an action, such as "read x.csv", that has failed, with the advice that fits its cause."""
    cause = error.strerror or str(error)
    if error.errno and os.strerror(error.errno) in cause:  # Arrow wraps it in a sentence of its own.
        cause = os.strerror(error.errno)
    number = error_number(error)
    advice = "".join(f" {text}." for text, numbers in _ADVICE.items() if number in numbers)
    return StorageError(f"Can't {action}: {' '.join(cause.split()).rstrip('.')}.{advice}")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Report the failure of a disk or a file server in the block as a failure to read `what`.

    Arrow also raises OSError for content that it can't decode. That passes, for the caller to call damage.
    """
    try:
        yield
    except OSError as error:
        if isinstance(error, SparseloomError) or error_number(error) is None:
            raise
        raise storage_error(f"read {what}", error) from error


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Report an operating system error in the block as a failure to write `what`."""
    try:
        yield
    except (SparseloomError, BrokenPipeError):
        raise
    except OSError as error:
        raise storage_error(f"write {what}", error) from error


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
