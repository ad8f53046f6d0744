"""Batches that pass from a rank with too many to one with none."""

import threading
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf

from sparseloom.remote.wire import Message
from sparseloom.tensornet._impl.graph import Tensor
from sparseloom.tensornet._impl.rank_servers import Peers

_SECONDS_TO_BEGIN = 5.0
"""How long a rank waits for another to begin the same pass. It may never: one rank can look at a batch on its own."""

_numbers = count()


def balanced(dataset: Any, peers: Peers, ranks: int) -> Any:
    """Each batch travels as the bytes of one string."""
    spec = dataset.element_spec
    parts = tf.nest.flatten(spec, expand_composites=True)

    def pack(*batch: Tensor) -> Tensor:
        tensors = tf.nest.flatten(batch, expand_composites=True)
        return tf.io.serialize_tensor(tf.stack([tf.io.serialize_tensor(tensor) for tensor in tensors]))

    def unpack(packed: Tensor) -> Any:
        strings = tf.io.parse_tensor(packed, tf.string)
        tensors = [tf.ensure_shape(tf.io.parse_tensor(strings[n], it.dtype), it.shape) for n, it in enumerate(parts)]
        return tf.nest.pack_sequence_as(spec, tensors, expand_composites=True)

    source = _Source(dataset.map(pack).prefetch(2), peers, ranks)
    return tf.data.Dataset.from_generator(source.batches, output_signature=tf.TensorSpec((), tf.string)).map(unpack)


class _Source:
    """One dataset in one rank. Its own loop and other ranks draw from the same iterator, so no batch comes twice."""

    def __init__(self, packed: Any, peers: Peers, ranks: int) -> None:
        self._packed, self._peers, self._service = packed, peers, f"batches {next(_numbers)}"
        self._others = [(peers.rank + step) % ranks for step in range(1, ranks)]
        self._lock, self._passes = threading.Lock(), 0
        self._iterator: Iterator[Tensor] = iter(())
        peers.services[self._service] = self._lend

    def batches(self) -> Iterator[bytes]:
        with self._lock:
            self._passes, self._iterator = self._passes + 1, self._read()
            number, iterator = self._passes, self._iterator
        try:
            while (batch := self._draw(iterator)) is not None:
                yield batch
        finally:
            with self._lock:
                if self._passes == number:
                    self._iterator = iter(())
        deadline, lenders = time.monotonic() + _SECONDS_TO_BEGIN, list(self._others)
        while lenders:
            reply = self._peers.ask(rank := lenders.pop(0), self._service, number=number)
            if reply.arrays:
                lenders.append(rank)
                yield reply.arrays[0].tobytes()
            elif reply.header.get("pending") and time.monotonic() < deadline:
                lenders.append(rank)
                time.sleep(0.02)

    def _read(self) -> Iterator[Any]:
        """An error is an item, so that this rank meets it even if it comes up in a batch drawn for another."""
        try:
            yield from self._packed.as_numpy_iterator()
        except tf.errors.OpError as error:
            while True:
                yield error

    def _draw(self, iterator: Iterator[Any]) -> bytes | None:
        with self._lock:
            batch = next(iterator, None)
        if isinstance(batch, Exception):
            raise batch
        return batch

    def _lend(self, request: Message) -> Message:
        with self._lock:
            if self._passes != request.header["number"]:
                return Message({"pending": self._passes < request.header["number"]})
            batch = next(self._iterator, None)
        return Message({}, [np.frombuffer(batch, np.uint8)] if isinstance(batch, bytes) else [])
