"""One encoding reads a whole file, and a byte that doesn't fit it is a bad row."""

import gzip
import json

import pytest
from support import assert_same_bits, command, train

import sparseloom as sl
from sparseloom.data.formats.csv import CsvReader
from sparseloom.data.formats.options import Options
from sparseloom.data.source import Source

WESTERN = ["Café", "Zürich", "São Paulo", "5 €"]
CHINESE = ["北京", "上海", "广州市", "深圳"]
JAPANESE = ["東京", "おおさか", "名古屋", "ラーメン"]
RUSSIAN = ["Москва", "Казань", "Омск", "Тверь"]


def csv_text(words, rows=60):
    return "label,city\n" + "".join(f"{n % 2},{words[n % len(words)]}\n" for n in range(rows))


def save(path, content):
    path.write_bytes(content)
    return path


def column(path, name="city", **options):
    return [cell for chunk in Source(path, Options(**options)).chunks([name]) for cell in chunk.batch[name].to_pylist()]


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        *((WESTERN, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        (CHINESE, "gbk"),
        (JAPANESE, "shift_jis"),
    ],
)
def test_the_encoding_is_told_from_the_head_and_a_guess_is_noted(words, encoding, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(CsvReader, "_block_size", 61)  # Blocks end within characters.
    path = save(tmp_path / "a", gzip.compress(csv_text(words).encode(encoding)))
    assert column(path) == words * 15
    assert ("--encoding" in caplog.text) == (not encoding.startswith("utf"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line", [2, 40])
def test_one_damaged_byte_in_the_head_of_utf_8_costs_only_its_row(encoding, line, tmp_path):
    lines = csv_text(WESTERN).encode(encoding).splitlines(keepends=True)
    lines.insert(line - 1, "1,Café".encode() + b"\xe9\n")
    path = save(tmp_path / "a", b"".join(lines))
    with pytest.raises(sl.InputError, match=f"line {line} has a byte that isn't utf-8.*--encoding"):
        column(path)
    assert column(path, skip_bad_rows=True) == WESTERN * 15


def test_a_head_of_ascii_means_utf_8(tmp_path):
    text = csv_text(["plain"], 20_000) + "1,Café\n"
    assert column(save(tmp_path / "a", text.encode()))[-1] == "Café"
    path = save(tmp_path / "b", text.encode("cp1252"))
    with pytest.raises(sl.InputError, match=r"line 20002 .*--encoding cp1252"):
        column(path)
    assert column(path, encoding="cp1252")[-1] == "Café"


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        (b"label,a\n", b"1,x\n", b'0,"x\n\x81"\n'),
        (b"", b'{"label": 1, "a": "x"}\n', b'{"label": 0, "b": "\x81"}\n'),
        (b"", b"1 1:1\n", b"0 1:1 2:1 # \x81\n"),
        (b"", b"1 |a x\n", b"0 |\x81 x\n"),
    ],
    ids=["csv", "jsonl", "libsvm", "vw"],
)
def test_it_is_a_bad_row_in_every_text_format(header, good, bad, tmp_path):
    path = save(tmp_path / "a", header + good * 2 + bad + good + bad)
    with pytest.raises(sl.InputError, match=f"line {3 + len(header.splitlines())} has a byte"):
        column(path, "label", encoding="utf-8")
    assert column(path, "label", encoding="utf-8", skip_bad_rows=True) == ["1"] * 3


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"label,Caf\xe9\n1,2\n", "utf-8", "line 1 has a byte that isn't utf-8"),
        (b"label,a\n1,2\n", "utf-9", '--encoding is "utf-9"'),
        (b"label,a\n1,2\n", "base64", '--encoding is "base64"'),
        ("label,a\n1,2\n".encode("utf-16-le"), "utf-16", "isn't utf-16.*--encoding"),
        ("label,a\n1,2\n".encode("utf-16-le"), "utf-8", "not text.*--encoding"),
    ],
)
def test_a_wrong_encoding_is_named(content, encoding, message, tmp_path):
    with pytest.raises(sl.InputError, match=message):
        column(save(tmp_path / "a", content), "label", encoding=encoding, skip_bad_rows=True)


def test_every_command_takes_the_encoding(tmp_path):
    side = "city,kind\n" + "".join(f"{word},{word[:2]}\n" for word in RUSSIAN)
    clean = save(tmp_path / "utf-8.csv", csv_text(RUSSIAN).encode())
    other = save(tmp_path / "cp1251.csv", csv_text(RUSSIAN).encode("cp1251"))
    joins = [f"{save(tmp_path / name, side.encode(name))}:city" for name in ("utf-8", "cp1251")]
    expected = train(clean, join=joins[0], epochs=1)
    model = train(other, join=joins[1], encoding="cp1251", epochs=1, out=tmp_path / "run")
    assert model.fingerprint == expected.fingerprint
    assert "Москва" in command("peek", other, "--encoding=cp1251")
    scores = json.loads(command("eval", tmp_path / "run", other, "--encoding=cp1251", "--json"))
    assert scores["logloss"] == expected.evaluate(clean)["logloss"]
    assert_same_bits(expected.predict(other, encoding="cp1251"), expected.predict(clean))
    for path in (clean, other):  # A file that isn't Unicode is read as training's were.
        assert_same_bits(model.predict(path), expected.predict(clean))


def shoppers(path, encoding="gbk", remark="这是一个很好的商品"):
    """Without its remarks, the file in GBK has so little Chinese that it passes for cp1252."""
    rows = "".join(f"{n % 2},{'男女'[n % 2]},{remark}\n" for n in range(200))
    path.parent.mkdir(exist_ok=True)
    return save(path, f"label,sex,remark\n{rows}".encode(encoding))


def test_a_run_and_its_model_keep_the_encoding_that_training_guessed(tmp_path):
    clear, unclear = shoppers(tmp_path / "clear"), shoppers(tmp_path / "unclear", remark="")
    unicode = shoppers(tmp_path / "unicode", "utf-8")
    assert Source(unclear).legacy_encoding == "cp1252"

    expected = train(unicode, valid=unicode, ignore="remark", epochs=2, out=tmp_path / "expected")
    train(clear, valid=unclear, ignore="remark", epochs=2, max_steps=1, out=tmp_path / "run")
    model = train(clear, valid=unclear, max_steps=1000, out=tmp_path / "run")
    assert model.fingerprint == expected.fingerprint
    assert_same_bits(sl.load(tmp_path / "run").predict(unclear), expected.predict(unicode))

    old = tmp_path / "run"
    for name, data in (("second", unicode), ("third", unclear)):
        later = train(data, init_from=old, epochs=1, out=tmp_path / name)
        assert len(later.store["sex"]) == 2
        old = tmp_path / name


def test_a_daily_run_keeps_the_encoding_of_the_first_day_that_shows_one(tmp_path):
    shoppers(tmp_path / "2026-01-01" / "part", "utf-8")
    shoppers(tmp_path / "2026-01-02" / "part")
    shoppers(tmp_path / "2026-01-03" / "part", remark="")
    shoppers(tmp_path / "2026-01-04" / "part", remark="")
    for last in ("03", "04"):
        model = train(f"{tmp_path}/{{day}}", days=f"2026-01-01..2026-01-{last}", ignore="remark", out=tmp_path / "run")
        assert len(model.store["sex"]) == 2


def test_files_whose_guessed_encodings_differ_are_refused(tmp_path):
    clear, unclear = shoppers(tmp_path / "clear"), shoppers(tmp_path / "unclear", remark="")
    with pytest.raises(sl.InputError, match=r"clear seems to be in gb18030, but .*unclear in cp1252.*--encoding"):
        train([clear, unclear], ignore="remark")
    assert len(train([clear, unclear], ignore="remark", encoding="gbk").store["sex"]) == 2

    side = save(tmp_path / "side", "sex,about\n男,这是一个很好的商品\n女,质量不错的商品\n".encode("gbk"))
    with pytest.raises(sl.InputError, match=r"unclear seems to be in cp1252, but .*side in gb18030"):
        train(unclear, ignore="remark", join=f"{side}:sex")
