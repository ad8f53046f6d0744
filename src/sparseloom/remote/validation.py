"""What a shard takes out of a request. Kernels check no bounds, so all that could misdirect one is refused here."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sparseloom.arrays import Array
from sparseloom.errors import InputError, ShardError
from sparseloom.remote import wire
from sparseloom.remote.wire import Message
from sparseloom.store.local import LocalReader
from sparseloom.store.settings import LARGEST
from sparseloom.store.share import Share, owners
from sparseloom.store.spec import TableSpec
from sparseloom.store.unique_ids import SparseGradients, UniqueIds

Header = dict[str, Any]
Arrays = Iterator[Array]


def check_protocol(header: Header) -> None:
    if header.get("protocol") != wire.PROTOCOL:
        raise ShardError(f"it speaks protocol {wire.PROTOCOL}, not {header.get('protocol')}. Use one release.")


def pull(backend: LocalReader, header: Header, arrays: Arrays) -> Message:
    requests = list(keys(backend.share, header["tables"], arrays, counted=False))
    wire.check_size(4 * sum(each.size for each in requests))
    if sum(map(_bytes_beyond_first_rows, requests)) > wire.MOST_PULLED_BYTES:
        raise InputError(f"One answer can hold {wire.MOST_PULLED_BYTES:,} bytes of rows. Ask for fewer at a time.")
    rows = backend.pull(requests, header["train"])
    return Message({}, [each.zero_padding(values) for each, values in zip(requests, rows, strict=True)])


def _bytes_beyond_first_rows(request: UniqueIds) -> int:
    """A row can't be split, and one of a dense parameter may be large, so each table's first is always sent."""
    further_rows = np.maximum(np.diff(request.id_offsets) - 1, 0)
    return 4 * int(further_rows @ request.dims)


def keys(share: Share, groups: Sequence[Sequence[str]], arrays: Arrays, counted: bool) -> Iterator[UniqueIds]:
    for tables in groups:
        check_distinct([tables])
        found = wire.unpack_keys(tables, arrays, counted)
        check_owner(share, found.ids)
        yield found


def check_owner(share: Share, ids: Array) -> None:
    if share.of > 1 and (owners(ids, share.of) != share.number).any():
        raise ValueError("an id belongs to another shard")


def check_distinct(groups: Sequence[Sequence[str]]) -> None:
    names = [name for tables in groups for name in tables]
    if len(set(names)) < len(names):  # Room would be made for only one of its two lots of new rows.
        raise ValueError("a table is named twice")


def updates(share: Share, header: Header, arrays: Arrays) -> Iterator[SparseGradients]:
    for own, rated in zip(keys(share, header["tables"], arrays, counted=True), header["rated"], strict=True):
        gradients = wire.take(arrays, np.float32, own.size)
        rates = wire.take(arrays, np.float32, len(own.tables)) if rated else None
        if rates is not None and not ((rates >= 0) & (rates <= LARGEST)).all():
            raise ValueError("a learning rate is out of range")
        yield SparseGradients(own, gradients, rates)


def specs(header: Header) -> dict[str, TableSpec]:
    return {name: TableSpec.from_dict(settings) for name, settings in header["tables"].items()}
