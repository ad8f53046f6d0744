"""Files that are small on disk, or past a parser's limit, are refused before they fill the memory or the disk."""

import json

import pyarrow as pa
import pytest

import sparseloom as sl
from sparseloom.data.formats import file_reader
from sparseloom.data.source import Source


def read(path):
    source = Source(path)
    source.discover()
    return sum(len(chunk.rows) for chunk in source.chunks(source.columns))


@pytest.mark.parametrize("start", [b"label,a\n1,2\n", b"PAR1\x15\x00"], ids=["csv", "parquet"])
def test_a_decompression_bomb(start, tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "_ALWAYS_EXPANDED", 1 << 20)
    (tmp_path / "a").write_bytes(pa.compress(start + b"\n" * (8 << 20), "zstd", asbytes=True))
    with pytest.raises(sl.InputError, match="expands to more than the limit of 800 times"):
        read(tmp_path / "a")


def test_a_log_that_compresses_well_is_no_bomb(tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "_ALWAYS_EXPANDED", 1000)
    text = "label,a\n" + "".join(f"{n % 2},{'x' * 200}{n}\n" for n in range(5000))
    (tmp_path / "a").write_bytes(pa.compress(text.encode(), "zstd", asbytes=True))
    assert read(tmp_path / "a") == 5000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"k" * 100_000: dict.fromkeys(range(400), 1)}), "name is longer than the limit of 1,000"),
        (json.dumps({"." * 10_000: 1}), "name is longer than the limit of 1,000"),
        ("Title\nlabel" + ",a" * 100_000 + "\n1" + ",1" * 100_000, "line 2 has more than the limit of 100,000 cells"),
        ("label" + " a" * 100_000 + "\n1" + " 1" * 100_000, "line 1 has more than the limit of 100,000 cells"),
    ],
    ids=["a long parent", "many points", "below a title", "spaces"],
)
def test_names_past_a_limit(text, message, tmp_path):
    (tmp_path / "a").write_text(text)
    with pytest.raises(sl.InputError, match=message):
        read(tmp_path / "a")
