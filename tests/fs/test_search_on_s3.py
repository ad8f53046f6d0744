"""A search whose folder is on S3, where a trial's files are copied and not linked."""

from support import click_table

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.fs import files


def test_it_resumes_and_ends_as_on_a_disk(s3, tmp_path):
    data = click_table(1500)
    options = {"model": "fm", "batch_size": 512, "epochs": 1, "holdout": 0.2, "quiet": True, "threads": 1}
    remote = f"{s3.root}/tuned"
    sl.tune(data, 1, out=remote, **options)
    on_s3 = sl.tune(data, 2, out=remote, quiet=True)
    on_disk = sl.tune(data, 2, out=tmp_path, **options)

    assert on_s3.settings == on_disk.settings == on_s3.trials[1]["settings"]
    assert len({CheckpointDirectory(out).manifest("best").fingerprint for out in (remote, tmp_path)}) == 1
    assert b"<h2>Trials</h2>" in (files.locate(remote) / "report.html").read_bytes()
    assert not files.children(files.locate(remote) / ".trials")
