"""Calls from a TensorFlow graph to the store."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar, cast

import tensorflow as tf

from sparseloom.errors import SparseloomError

Tensor: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_raised: deque[SparseloomError] = deque(maxlen=64)
"""Copies of the latest errors of any graph, without the tracebacks that would keep their models alive."""


def as_written(function: Function) -> Function:
    """Keep AutoGraph off what users may call in a `tf.function` of their own. None of it branches on a tensor."""
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def call(function: Callable[..., Sequence[Any]], inputs: Sequence[Tensor], types: Sequence[Any]) -> list[Tensor]:
    """`function` takes and returns NumPy arrays. Such calls run in the order in which they were traced."""

    def recording(*arrays: Any) -> Sequence[Any]:
        try:
            return function(*arrays)
        except SparseloomError as error:
            _raised.appendleft(copy.copy(error))
            raise

    return list(tf.nest.flatten(tf.numpy_function(recording, list(inputs), list(types))))


@contextmanager
def plain_errors() -> Iterator[None]:
    """TensorFlow turns an error into one of its own, with the message below pages of traceback. This turns it back."""
    try:
        yield
    except tf.errors.OpError as wrapped:
        for error in _raised.copy():  # Other threads' errors are among them.
            if str(error) in wrapped.message:
                raise copy.copy(error) from None
        raise
