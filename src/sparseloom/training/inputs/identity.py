"""What a run remembers of its input, so as to refuse a resume on other data."""

from collections.abc import Iterator

import pyarrow as pa
import xxhash

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data import spread
from sparseloom.data.formats.chunks import CHUNK_ROWS
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.source import Source
from sparseloom.training.inputs.input_paths import is_temporary_copy
from sparseloom.training.state import Identity


def identify(source: Source | None, folder: CheckpointDirectory, *, has_no_digest: bool = False) -> Identity:
    """Return a name and a digest of the bytes of each of a source's files, joined ones included.

    Spark never writes the same bytes twice, so an engine's copy of a frame gets a digest that matches no other, and is
    known by that of its examples. For a run that `has_no_digest` of those, as in format 1, it goes by its content.
    """
    if source is None:
        return []
    if not is_temporary_copy(source.readers[0].name, folder):
        return source.identity()
    digest = spread.run(_digest_of_content, source) if has_no_digest else ""
    return [{"name": "the table", "digest": digest}, *joined_files_of(source)]


def joined_files_of(source: Source) -> Identity:
    """Return the end of a source's identity, which is that of its joined files."""
    return [file for side in source.joined for file in side.identity()]


@spread.task
def _digest_of_content(source: Source) -> str:
    digest = xxhash.xxh3_128()
    for table in _equal_parts(source):
        digest.update(FrameReader(table).digest().encode())
    return digest.hexdigest()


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
