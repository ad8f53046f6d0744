"""TFRecord files of `tf.train.Example`, without TensorFlow."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sparseloom.data.formats.blocks import Block, FatalFault
from sparseloom.data.formats.file_reader import LONGEST_RECORD
from sparseloom.data.formats.format_reader import FileHead
from sparseloom.data.formats.keyed import KeyedReader
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.records import ParsedRecords
from sparseloom.kernels.parse import tfrecord

_ADVICE = "Fetch or write the file again"
_FATAL_REASONS = {
    tfrecord.BAD_LENGTH: f" is damaged: the checksum of its length is wrong. {_ADVICE}",
    tfrecord.TOO_LONG: f" is longer than the limit of {LONGEST_RECORD:,} bytes. Shorten or remove it",
}


class TfRecordReader(KeyedReader):
    format = "TFRecord"
    is_binary = True
    _line_word = "record"
    _text_type = pa.binary()

    @classmethod
    def recognizes(cls, head: FileHead, options: Options) -> bool:
        # The last two bytes of a length are 0, as they never are in text.
        if len(head.start) < tfrecord.HEADER_BYTES or head.start[6:8] != b"\0\0":
            return False
        return tfrecord.is_sound(np.frombuffer(head.start, np.uint8), 0, tfrecord.LENGTH_BYTES)

    def _data(self, size: int) -> Iterator[bytes]:
        return self._file.blocks(size)

    def _parse(self, data: bytes, is_last: bool) -> Block[ParsedRecords]:
        parsed = ParsedRecords(np.frombuffer(data, np.uint8))
        num_bytes = tfrecord.parse(parsed.data, LONGEST_RECORD, parsed.out)
        num_records = len(parsed.records)

        last_fault = int(parsed.records[-1]["fault"]) if num_records else None
        fatal = None
        if last_fault in _FATAL_REASONS:
            fatal = FatalFault(line=num_records - 1, reason=_FATAL_REASONS[last_fault])
        elif is_last and num_bytes < len(data):
            fatal = FatalFault(line=num_records, reason=f" is cut off. {_ADVICE}")
        return Block(parsed, parsed.records, num_bytes=num_bytes, num_lines=num_records, fatal=fatal)

    def _explain(self, parsed: ParsedRecords, fault: int, detail: int) -> str:
        if fault == tfrecord.BAD_CHECKSUM:
            return f" is damaged: its checksum is wrong. {_ADVICE}"
        if fault == tfrecord.NOT_AN_EXAMPLE:
            return " is not a tf.train.Example. Write it as one"
        return super()._explain(parsed, fault, detail)
