"""The file of ids, as users save one."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from support import command, succeed

import sparseloom as sl

NAMES = ["ann", "Zoë, Jr", "42", "user", "bob"]


@pytest.fixture
def saved(tmp_path):
    store = sl.Store()
    store.table("user", 2).assign(sl.ids(NAMES), np.ones((len(NAMES), 2)))
    store.save(tmp_path / "saved")
    return tmp_path / "saved"


def left_in(saved):
    store = sl.Store()
    store.restore(saved)
    return [name for name in NAMES if sl.ids([name])[0] in store["user"].ids()]


def written(write, value):
    file = io.BytesIO()
    write(file, value) if write is np.save else write(value, file)
    return file.getvalue()


FILES = {
    "plain": "ann\nZoë, Jr\n42\n".encode(),
    "untidy": "\n  ann \n\nZoë, Jr\nann\n42.0".encode(),
    "Excel's UTF-8": '\ufeffUser\r\nann\r\n"Zoë, Jr"\r\n42\r\n""\r\n'.encode(),
    "Excel's blank columns": "user;;\r\nann;;\r\nZoë, Jr;;\r\n42;;\r\n;;\r\n".encode("cp1252"),
    "PowerShell's": "ann\r\nZoë, Jr\r\n42\r\n".encode("utf-16"),
    "an old Mac's": "ann\rZoë, Jr\r42\r".encode(),
    "decomposed": "ann\nZoe\u0308, Jr\n42\n".encode(),
    "gzip": gzip.compress('"user"\n"ann"\n"Zoë, Jr"\n"42"\n'.encode()),
    "a table": 'asked,User\n2026-01-05,ann\n2026-01-06,"Zoë, Jr"\n2026-01-06,42\n'.encode(),
    "JSON lines": '{"user": "ann"}\n{"user": "Zoë, Jr"}\n{"user": 42}\n'.encode(),
    "Parquet": written(pa.parquet.write_table, pa.table({"id": [*NAMES[:3], None]})),
    "npy": written(np.save, sl.ids(NAMES[:3])),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_file_gives_what_the_plain_one_does(saved, tmp_path, kind):
    (tmp_path / "ids").write_bytes(FILES[kind])
    result = json.loads(command("forget", saved, "--column", "user", tmp_path / "ids", "--json"))
    assert result == {"erased": 3, "not_found": [], "places": {"table user": 3}, "checkpoints": 1}
    assert left_in(saved) == ["user", "bob"]


def test_standard_input(saved):
    printed = succeed("forget", saved, "--column", "user", "-", input="bob\n\x1b[2Jeve\n").stdout
    assert "Not found" in printed
    assert "\x1b" not in printed
    assert left_in(saved) == NAMES[:-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "IDS is a file with an id a line"),
        (b"", "has no ids"),
        (b"\n \n", "has no ids"),
        (b"ann\n1.23457E+18\n", 'has the id "1.23457E+18"'),
        (b"PK\x03\x04\x00\x00", "an Excel workbook"),
        (bytes(range(32)) * 9, "is not text"),
        (b"day,who\n1,ann\n2,bob\n", "seems to have several values"),
        (b'"ann","bob"', "seems to have several values"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_erased(saved, tmp_path, content, message):
    if content is not None:
        (tmp_path / "ids").write_bytes(content)
    assert message in command("forget", saved, "--column", "user", tmp_path / "ids", code=2)
    assert left_in(saved) == NAMES


def test_ids_in_python(saved, tmp_path):
    with pytest.raises(sl.InputError, match=r"a list, such as \['ann'\]"):
        sl.forget(saved, "user", "ann")
    assert sl.forget(saved, "user", []).erased == 0
    assert sl.forget(saved, "user", ["ann", 42, "eve"]).not_found == ["eve"]
    assert sl.forget(saved, "user", {"bob"}).erased == 1
    (tmp_path / "ids").write_text("user\n")  # Alone, it is no header.
    assert sl.forget(saved, "user", tmp_path / "ids").erased == 1
    (tmp_path / "ids").write_text("Zoë, Jr\n", "utf-8")
    assert sl.forget(saved, "user", tmp_path / "ids").erased == 1
    assert left_in(saved) == []
