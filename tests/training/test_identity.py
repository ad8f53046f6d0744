import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data.source import Source
from sparseloom.training.inputs.identity import identify


def test_for_a_run_of_format_1_a_frames_copy_goes_by_its_rows_however_they_were_cut(tmp_path):
    rows = 70_000
    table = pa.table({"a": np.arange(rows), "b": [[str(n)] * (n % 3) if n % 7 else None for n in range(rows)]})

    def identity(name, table, cuts):
        folder = CheckpointDirectory(tmp_path / name)
        folder.scratch.mkdir(parents=True)
        for n, (start, stop) in enumerate(zip([0, *cuts], [*cuts, rows], strict=True)):
            pq.write_table(table[start:stop], folder.scratch / f"{n}.parquet", row_group_size=4096)
        return identify(Source(sorted(folder.scratch.iterdir())), folder, has_no_digest=True)

    assert identity("whole", table, []) == identity("cut", table, [5, 5, 40_001])
    assert identity("other", table.take([*range(rows - 2), rows - 1, rows - 2]), []) != identity("again", table, [])


def test_a_frames_identity_covers_its_joined_files(tmp_path):
    folder = CheckpointDirectory(tmp_path / "run")
    folder.scratch.mkdir(parents=True)
    pq.write_table(pa.table({"item": [1, 2]}), folder.scratch / "0.parquet")

    def identity(genre):
        (tmp_path / "items.csv").write_text(f"item,genre\n1,{genre}\n")
        source = Source(folder.scratch / "0.parquet")
        source.joined = [Source(tmp_path / "items.csv")]
        return identify(source, folder)

    assert identity("drama") == identity("drama") != identity("comedy")
