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
from sparseloom.tensornet._impl.rank_servers import RankServers

_SECONDS_TO_BEGIN = 5.0
"""How long a rank waits for another to begin the same pass. It may never: one rank can look at a batch on its own."""
_POLL_SECS = 0.02

_dataset_numbers = count()


def balanced(dataset: Any, servers: RankServers) -> Any:
    """Return a dataset of this rank's batches and then of other ranks'. Each travels as the bytes of one string."""
    element_spec = dataset.element_spec
    tensor_specs = tf.nest.flatten(element_spec, expand_composites=True)

    def pack(*batch: Tensor) -> Tensor:
        tensors = tf.nest.flatten(batch, expand_composites=True)
        return tf.io.serialize_tensor(tf.stack([tf.io.serialize_tensor(tensor) for tensor in tensors]))

    def unpack(packed: Tensor) -> Any:
        strings = tf.io.parse_tensor(packed, tf.string)
        tensors = [
            tf.ensure_shape(tf.io.parse_tensor(strings[index], spec.dtype), spec.shape)
            for index, spec in enumerate(tensor_specs)
        ]
        return tf.nest.pack_sequence_as(element_spec, tensors, expand_composites=True)

    source = _SharedBatches(dataset.map(pack).prefetch(2), servers)
    return tf.data.Dataset.from_generator(source.one_pass, output_signature=tf.TensorSpec((), tf.string)).map(unpack)


class _SharedBatches:
    """One dataset in one rank. Its own loop and other ranks draw from the same iterator, so no batch comes twice."""

    def __init__(self, packed_dataset: Any, servers: RankServers) -> None:
        self._packed_dataset = packed_dataset
        self._servers = servers
        self._service = f"batches {next(_dataset_numbers)}"
        self._lock = threading.Lock()
        self._pass_number = 0
        self._iterator: Iterator[Any] = iter(())
        servers.services[self._service] = self._lend

    def one_pass(self) -> Iterator[bytes]:
        """Yield this rank's batches, and then what the other ranks have left of the same pass."""
        with self._lock:
            self._pass_number += 1
            self._iterator = self._batches_or_error()
            pass_number = self._pass_number
            iterator = self._iterator
        try:
            yield from self._draw(iterator)
        finally:
            with self._lock:
                if self._pass_number == pass_number:
                    self._iterator = iter(())
        yield from self._borrow(pass_number)

    def _batches_or_error(self) -> Iterator[Any]:
        """Yield an error as an item, so that this rank meets it even if it comes up in a batch drawn for another."""
        try:
            yield from self._packed_dataset.as_numpy_iterator()
        except tf.errors.OpError as error:
            while True:
                yield error

    def _draw(self, iterator: Iterator[Any]) -> Iterator[bytes]:
        while True:
            with self._lock:
                batch = next(iterator, None)
            if batch is None:
                return
            if isinstance(batch, Exception):
                raise batch
            yield batch

    def _borrow(self, pass_number: int) -> Iterator[bytes]:
        """Yield batches from the other ranks in turn, until none has any."""
        deadline = time.monotonic() + _SECONDS_TO_BEGIN
        num_ranks = self._servers.num_ranks
        lenders = [(self._servers.rank + distance) % num_ranks for distance in range(1, num_ranks)]
        while lenders:
            rank = lenders.pop(0)
            reply = self._servers.call(rank, self._service, number=pass_number)
            if reply.arrays:
                lenders.append(rank)
                yield reply.arrays[0].tobytes()
            elif reply.header.get("pending") and time.monotonic() < deadline:
                lenders.append(rank)
                time.sleep(_POLL_SECS)

    def _lend(self, request: Message) -> Message:
        wanted_pass = request.header["number"]
        with self._lock:
            if self._pass_number != wanted_pass:
                return Message({"pending": self._pass_number < wanted_pass})
            batch = next(self._iterator, None)
        if not isinstance(batch, bytes):
            return Message({})
        return Message({}, [np.frombuffer(batch, np.uint8)])
