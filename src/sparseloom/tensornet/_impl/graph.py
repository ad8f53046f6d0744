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

_recent_errors: deque[SparseloomError] = deque(maxlen=64)
"""Copies of the latest errors of any graph, without the tracebacks that would keep their models alive."""


def no_autograph(function: Function) -> Function:
    """Keep AutoGraph off what users may call in a `tf.function` of their own. None of it branches on a tensor."""
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def call(function: Callable[..., Sequence[Any]], inputs: Sequence[Tensor], output_types: Sequence[Any]) -> list[Tensor]:
    """Call a function that takes and returns NumPy arrays. Such calls run in the order in which they were traced."""

    def recording_errors(*arrays: Any) -> Sequence[Any]:
        try:
            return function(*arrays)
        except SparseloomError as error:
            _recent_errors.appendleft(copy.copy(error))
            raise

    outputs = tf.numpy_function(recording_errors, list(inputs), list(output_types))
    return list(tf.nest.flatten(outputs))


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the error of a `call` as it was. TensorFlow wraps it, with the message below pages of traceback."""
    try:
        yield
    except tf.errors.OpError as wrapped:
        for error in _recent_errors.copy():  # Other threads' errors are among them.
            if str(error) in wrapped.message:
                raise copy.copy(error) from None
        raise
