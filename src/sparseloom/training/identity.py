"""What a run remembers of its input, so as to refuse a resume on other data."""

from collections.abc import Iterator

import pyarrow as pa
import xxhash

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data.formats.chunks import CHUNK_ROWS
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.source import Source
from sparseloom.training.input_paths import is_temporary_copy
from sparseloom.training.state import Identity


def identify(source: Source | None, folder: CheckpointDirectory) -> Identity:
    """Return a name and a digest for each of a source's files, joined ones included.

    Files go by their bytes. An engine's copy of a frame goes by its content, since Spark never writes the same bytes
    twice.
    """
    if source is None:
        return []
    if not is_temporary_copy(source.readers[0].name, folder):
        return source.identity()

    digest = xxhash.xxh3_128()
    for table in _equal_parts(source):
        digest.update(FrameReader(table).digest().encode())
    joined = [file for side in source.joined for file in side.identity()]
    return [{"name": "the table", "digest": digest.hexdigest()}, *joined]


def _equal_parts(source: Source) -> Iterator[pa.Table]:
    """Yield the source in tables of `CHUNK_ROWS`, wherever its files end. The last may be shorter, or empty."""
    rest = None
    for chunk in source.chunks(source.columns):
        table = pa.table(chunk.batch)
        if rest is not None:
            if rest.schema == table.schema:
                table = pa.concat_tables([rest, table])
            else:  # Ray's blocks needn't agree on types.
                yield rest
        while len(table) >= CHUNK_ROWS:
            yield table[:CHUNK_ROWS]
            table = table[CHUNK_ROWS:]
        rest = table
    if rest is not None:
        yield rest
