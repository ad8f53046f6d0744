"""A format is one reader and its line in the table of readers."""

from typing import get_args

import pyarrow as pa
from support import train

from sparseloom.data.formats import detect
from sparseloom.data.formats.format_reader import FormatReader
from sparseloom.data.options import Format


class ClicksReader(FormatReader):
    format = "clicks as sentences"

    @classmethod
    def recognizes(cls, head, options):
        return head.text.startswith("#clicks")

    def __init__(self, file, options, head):
        super().__init__(file, options, head)
        self.stored_columns = ["label", "user"]

    def _read(self, columns):
        words = b"".join(self._file.lines(1 << 20)).decode().split()[1:]
        labels = [int(verb == "clicked") for verb in words[1::2]]
        yield pa.record_batch({"label": labels, "user": words[::2]}).select(columns)


def test_a_new_reader_trains_as_the_same_examples_in_a_frame_do(tmp_path, monkeypatch):
    monkeypatch.setattr(detect, "READERS", {"clicks": ClicksReader} | detect.READERS)
    path = tmp_path / "log"
    path.write_text("#clicks\n" + "ann clicked\nbob passed\n" * 20)
    frame = {"label": [1, 0] * 20, "user": ["ann", "bob"] * 20}
    assert train(path).fingerprint == train(frame).fingerprint


def test_the_flag_offers_every_reader_and_no_other():
    assert set(get_args(Format)) == set(detect.READERS)
