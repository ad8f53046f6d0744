"""Calls from a TensorFlow graph to the store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar, cast

import tensorflow as tf

from sparseloom.errors import SparseloomError

Tensor: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_raised: list[SparseloomError] = []


def as_written(function: Function) -> Function:
    """Keep AutoGraph off what users may call in a `tf.function` of their own. None of it branches on a tensor."""
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def call(function: Callable[..., Sequence[Any]], inputs: Sequence[Tensor], types: Sequence[Any]) -> list[Tensor]:
    """`function` takes and returns NumPy arrays. Such calls run in the order in which they were traced."""

    def recording(*arrays: Any) -> Sequence[Any]:
        try:
            return function(*arrays)
        except SparseloomError as error:
            _raised[:] = [error]
            raise

    return list(tf.nest.flatten(tf.numpy_function(recording, list(inputs), list(types))))


@contextmanager
def plain_errors() -> Iterator[None]:
    """TensorFlow turns an error into one of its own, with the message below pages of traceback. This turns it back."""
    _raised.clear()
    try:
        yield
    except tf.errors.OpError:
        if _raised:
            raise _raised.pop() from None
        raise
