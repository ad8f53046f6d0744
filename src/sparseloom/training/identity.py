"""What a run remembers of its input, so as to refuse a resume on other data."""

import pyarrow as pa
import xxhash

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data.formats.chunks import CHUNK_ROWS
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.source import Source
from sparseloom.training.state import Identity


def identify(source: Source | None, folder: CheckpointDirectory) -> Identity:
    """Files by their bytes, but an engine's copy of a frame by its rows: Spark never writes the same bytes twice."""
    if source is None:
        return []
    if not source.readers[0].name.startswith(str(folder.scratch)):
        return source.identity()
    digest, waiting = xxhash.xxh3_128(), None
    for chunk in source.chunks(source.columns):
        table = pa.table(chunk.batch)
        if waiting is not None and waiting.schema != table.schema:  # Ray's blocks needn't agree on types.
            digest.update(FrameReader(waiting).digest().encode())
        elif waiting is not None:
            table = pa.concat_tables([waiting, table])
        while len(table) >= CHUNK_ROWS:
            digest.update(FrameReader(table[:CHUNK_ROWS]).digest().encode())
            table = table[CHUNK_ROWS:]
        waiting = table
    if waiting is not None:
        digest.update(FrameReader(waiting).digest().encode())
    joined = (each for side in source.joined for each in side.identity())
    return [{"name": "the table", "digest": digest.hexdigest()}, *joined]
