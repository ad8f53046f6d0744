"""TFRecord files of `tf.train.Example`, without TensorFlow."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sparseloom.data.formats.blocks import Block
from sparseloom.data.formats.file_reader import LONGEST_RECORD
from sparseloom.data.formats.records import KeyedReader, ParsedRecords
from sparseloom.kernels.parse import tfrecord

_AGAIN = "Fetch or write the file again"
_FATAL = {
    tfrecord.BAD_LENGTH: f" is damaged: the checksum of its length is wrong. {_AGAIN}",
    tfrecord.TOO_LONG: f" is longer than the limit of {LONGEST_RECORD:,} bytes. Shorten or remove it",
}


def starts(data: bytes) -> bool:
    """Whether these are a TFRecord file's first bytes. The last two of a length are 0, as they never are in text."""
    return (
        len(data) >= tfrecord.HEADER and data[6:8] == b"\0\0" and tfrecord.is_sound(np.frombuffer(data, np.uint8), 0, 8)
    )


class TfRecordReader(KeyedReader):
    format = "TFRecord"
    _unit = "record"
    _text = pa.binary()

    def _data(self, size: int) -> Iterator[bytes]:
        return self._content.blocks(size)

    def _parse(self, data: bytes, final: bool) -> Block[ParsedRecords]:
        grid = ParsedRecords(np.frombuffer(data, np.uint8))
        used = tfrecord.parse(grid.data, LONGEST_RECORD, grid.out)
        count, fatal = len(grid.records), None
        if count and (reason := _FATAL.get(int(grid.records[-1]["fault"]))):
            fatal = (count - 1, reason)
        elif final and used < len(data):
            fatal = (count, f" is cut off. {_AGAIN}")
        return Block(grid, grid.records, used, count, fatal)

    def _explain(self, found: ParsedRecords, fault: int, detail: int) -> str:
        reasons = {
            tfrecord.BAD_CHECKSUM: f" is damaged: its checksum is wrong. {_AGAIN}",
            tfrecord.NOT_AN_EXAMPLE: " is not a tf.train.Example. Write it as one",
        }
        return reasons.get(fault) or super()._explain(found, fault, detail)
