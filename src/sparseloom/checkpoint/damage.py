"""Telling a damaged checkpoint from one that can't be reached."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from sparseloom.errors import CheckpointError, SparseloomError, storage_error
from sparseloom.fs.files import Location

DAMAGED = "The checkpoint is damaged"


def damaged(path: Location, cause: str) -> CheckpointError:
    """Return the error for a damaged file. `cause` goes on from its path, as "is missing" does."""
    return CheckpointError(f"{DAMAGED}: {path} {cause}. Restore it from a copy if there is one.")


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """Report a missing file as damage, and any other failure as a StorageError, since the file may then be whole."""
    try:
        yield
    except SparseloomError:
        raise
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    except OSError as error:
        raise storage_error(f"read {path}", error) from None


@contextmanager
def interpreting(path: Location) -> Iterator[None]:
    """Report it as damage if the block finds that a document's content has the wrong shape."""
    try:
        yield
    except SparseloomError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))[:100]
        cause = f"{field}: {first['msg']}" if field else first["msg"]
        raise damaged(path, f"doesn't hold what it should ({cause})") from None
    except RecursionError:
        raise damaged(path, "is nested too deeply") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise damaged(path, "doesn't hold what it should") from None
