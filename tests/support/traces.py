"""Looking for a person in a run's folder, by its bytes and by reading it."""

import numpy as np
import pyarrow as pa

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.fs import files
from sparseloom.store.store import backend_of


def files_in(folder):
    """Every file's bytes, by its path within the folder."""
    found = {}
    for path in files.children(files.locate(folder)):
        if path.is_dir():
            found |= {f"{path.name}/{name}": content for name, content in files_in(path).items()}
        else:
            found[path.name] = path.read_bytes()
    return found


def bytes_of(folder):
    """All that the folder's files hold, and what the compressed ones come to."""
    parts = []
    for name, content in files_in(folder).items():
        parts.append(content)
        if "attachment-" in name and content:
            batch = pa.ipc.open_stream(content).read_next_batch()
            parts += [buffer.to_pybytes() for column in batch.columns for buffer in column.buffers() if buffer]
    return b"\n".join(parts)


def forms_of(name):
    """The ways in which a name could be stored."""
    key = int(sl.ids([name])[0])
    return {str(name).encode(), key.to_bytes(8, "little"), str(key).encode(), f"{key:016x}".encode()}


def traces_of(names, folder):
    content = bytes_of(folder)
    return {form for name in names for form in forms_of(name) if form in content}


def cross_id(*ids):
    """The id of a cross, in plain Python."""

    def mix(word):
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    crossed, *others = map(int, ids)
    for other in others:
        crossed = mix((mix((crossed + 0x9E3779B97F4A7C15) % 2**64) + other) % 2**64)
    return crossed


def rows_by_checkpoint(folder):
    """For each kept checkpoint, every bit of every row, by its table and id. Its manifest must agree with them."""
    directory = CheckpointDirectory(folder)
    checkpoints = []
    for name in directory.head().checkpoints:
        store = sl.Store()
        store.restore(f"{folder}@{name}")
        manifest = directory.manifest(name)
        assert store.fingerprint() == manifest.fingerprint
        rows_by_id = {}
        for table, entry in manifest.tables.items():
            rows = backend_of(store).export(table)
            assert entry.rows == sum(entry.shows) == len(rows)
            for key, *fields in zip(rows.ids.tolist(), *rows.arrays[1:], strict=True):
                rows_by_id[table, key] = [np.asarray(field).tobytes() for field in fields]
        checkpoints.append(rows_by_id)
    return checkpoints


def without(checkpoints, ids_by_table):
    """What `rows_by_checkpoint` should give once these ids have left these tables and their twins."""

    def stays(table, key):
        return key not in ids_by_table.get(table.removeprefix("waiting:").removesuffix(":wide"), ())

    return [{place: row for place, row in rows.items() if stays(*place)} for rows in checkpoints]
