"""Text as other programs write it, and files whose first bytes look like another format's."""

import csv
import io
import json
import random
import re
import subprocess
import sys
import zlib

import pyarrow as pa
import pytest
from support import STORED_RUNS, assert_same_bits, train, writers

import sparseloom as sl
from sparseloom.data.formats.csv import CsvReader
from sparseloom.data.formats.options import Options
from sparseloom.data.source import Source


def rows_of(path, columns=None, **options):
    source = Source(path, Options(**options))
    source.discover()
    return [list(row.values()) for chunk in source.chunks(columns or source.columns) for row in chunk.batch.to_pylist()]


def pairs(*items):
    return [{"id": key, "weight": weight} for key, weight in items]


def as_spark_writes(rows):
    def cell(text):
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"' if re.search('[",\n]', text) else text

    return "".join(",".join(map(cell, row)) + "\n" for row in rows)


def as_python_writes(rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("write", [as_spark_writes, as_python_writes])
def test_quotes_are_escaped_by_a_backslash_or_by_a_quote(write, save, monkeypatch):
    for seed in range(40):
        rng = random.Random(seed)
        monkeypatch.setattr(CsvReader, "_block_size", rng.choice([300, 1 << 20]))
        rows = [["1", *("".join(rng.choices('abc,"\\\n', k=rng.randint(0, 7))) for _ in range(6))] for _ in range(40)]
        assert rows_of(save(write([["label", *"abcdef"], *rows]))) == rows, seed


def test_the_first_backslash_quote_may_come_late(save, monkeypatch):
    monkeypatch.setattr(CsvReader, "_block_size", 1000)
    rows = [["0", "C:\\a, b"], *[["0", "plain"]] * 20_000, ["1", '"Stop", she said'], ["1", '24" panel']]
    assert rows_of(save(as_spark_writes([["label", "title"], *rows]))) == rows


def test_the_escape_can_be_named(save):
    path = save('label,a\n1,"x\\\\y, z"\n0,"24\\" panel"\n')
    assert rows_of(path, escape="quote") == [["1", "x\\\\y, z"], ["0", '"24\\" panel"']]
    model = train(save('label,a\n1,"x\\\\y, z"\n0,b\n', "b"), escape="backslash", epochs=1)
    assert model.fingerprint == train({"label": [1, 0], "a": ["x\\y, z", "b"]}, epochs=1).fingerprint


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ("3 4 5\n2 2 1\n", ["user", "item", "rating"], [["3", "4", "5"], ["2", "2", "1"]]),
        ("user item rating\n3 4 5\n", None, [["3", "4", "5"]]),
        (
            "  user  item rating \n     3    40    4,5\n\n   \n    12     4      1 \n",
            None,
            [["3", "40", "4,5"], ["12", "4", "1"]],
        ),
        ('"label" "city"\n1 "New York"\n0 Paris\n', None, [["1", "New York"], ["0", "Paris"]]),
        ("label a b\n1  y\n0 x y\n1 x \n", None, [["1", "", "y"], ["0", "x", "y"], ["1", "x", ""]]),
        ("1 a|b c\n0 d|e f\n", ["label", "tags", "x"], [["1", "a|b", "c"], ["0", "d|e", "f"]]),
        ("mean rating given,user name\n4 of 5,Ann Lee\n", None, [["4 of 5", "Ann Lee"]]),
        ("New York\nSan Jose\n", ["city"], [["New York"], ["San Jose"]]),
    ],
)
def test_spaces_separate_columns_only_where_nothing_else_does(text, names, expected, save):
    assert rows_of(save(text), names=names) == expected


@pytest.mark.parametrize("format", [None, "csv"])
@pytest.mark.parametrize("start", ["FEA1,", "PAR1,", "ARROW1,", "x\x01", "Obj\x01", "x^2,", "hC,"])
def test_a_header_may_start_as_a_binary_format_does(start, format, save):
    for count in (1, 2000):
        path = save(f"{start}label\n" + f"a{start[-1]}1\n" * count)
        assert rows_of(path, format=format) == [["a", "1"]] * count


@pytest.mark.parametrize("window", [9, 15])
@pytest.mark.parametrize("level", range(10))
def test_a_tfrecord_at_any_level_of_zlib(level, window, save):
    rng = random.Random(0)
    rows = [{"a": rng.randbytes(100)} for _ in range(3 if level % 2 else 50)]
    path = save(zlib.compress(writers.tfrecord(rows), level, window))
    assert rows_of(path) == [[row["a"]] for row in rows]


def test_the_advice_for_python_dicts_can_be_followed(save):
    rows = [{"label": 1, "title": "Ann's", "new": True}, {"label": 0, "title": "b", "new": None}]
    path = save("".join(f"{row}\n" for row in rows))
    with pytest.raises(sl.InputError, match="written as Python dicts") as refusal:
        train(path, on_bad_rows="skip")
    program = re.search(r'python -c "(.*)" < OLD', str(refusal.value))[1]
    converted = subprocess.run([sys.executable, "-c", program], input=path.read_bytes(), capture_output=True).stdout
    assert list(map(json.loads, converted.splitlines())) == rows


def test_vowpal_wabbit_s_text_values_and_nameless_features(save):
    assert rows_of(save("1 |a:2 city:Paris sku:12ab n:3 |b :0.5 :0.25 x\n"), ["a", "b"]) == [
        [pairs(("city:Paris", 2), ("sku:12ab", 2), ("n", 6)), pairs(("0", 0.5), ("1", 0.25), ("x", 1))]
    ]
    nameless, named = save("1 | :0.5 :2\n-1 | :1 :3\n"), save("1 | 0:0.5 1:2\n-1 | 0:1 1:3\n", "b")
    assert train(nameless, epochs=1).fingerprint == train(named, epochs=1).fingerprint


@pytest.mark.parametrize("features", ["|u u{0} |i i{0}", "|u u{0}", "| u{0}"])
def test_vowpal_wabbit_s_tags_need_no_label(features, save):
    labelled = save("".join(f"{n % 2} {features.format(n)}\n" for n in range(5)))
    tagged = save("".join(f"req{n}{features.format(n)}\n" for n in range(5)), "b")
    model = train(labelled, epochs=1)
    assert_same_bits(model.predict(tagged), model.predict(labelled))


@pytest.mark.parametrize("separator", ["\t", ",", ", ", ";", "|", "\x01", "\x02"])
@pytest.mark.parametrize("after_label", [" ", None])
def test_other_separators_between_sparse_pairs(separator, after_label, save):
    for first, second in (("3:0.5", "7:1"), ("0:3:0.5", "1:7:1")):
        line = f"1{after_label or separator}{first}{separator}{second}\n"
        assert rows_of(save(line * 2)) == rows_of(save(f"1 {first} {second}\n" * 2, "b"))


def test_xgboost_s_label_and_weight(save):
    rows = [(n % 2, 0.5 + n % 3, f"{1 + n % 7}:1" + " 9:2" * (n % 3 == 0)) for n in range(200)]
    weighted = save("".join(f"{label}:{weight} {features}\n" for label, weight, features in rows))
    table = pa.table([*zip(*rows, strict=True)], ["label", "w", "features"])
    model = train(weighted, epochs=1)
    assert model.fingerprint == train(table, weight="w", weighted="features", separator=" ", epochs=1).fingerprint

    unlabelled = save("".join(f"{features}\n" for _, _, features in rows), "b")
    plain = save("".join(f"{label} {features}\n" for label, _, features in rows), "c")
    for trained in (model, train(plain, epochs=1)):
        for path in (weighted, unlabelled):
            assert_same_bits(trained.predict(path), trained.predict(plain))


def test_a_first_pair_that_may_be_a_rating_and_its_weight_must_be_named(save):
    path = save("3:0.5 10:1\n5:2 11:1\n")
    with pytest.raises(sl.InputError, match=r'"3:0\.5".*--format xgboost.*--format libsvm'):
        rows_of(path)
    assert rows_of(path, format="xgboost") == [["3", "0.5", pairs((10, 1))], ["5", "2", pairs((11, 1))]]
    assert rows_of(path, ["features"], format="libsvm")[0] == [pairs((3, 0.5), (10, 1))]
    assert rows_of(save("-1:2 qid:4 10:1\n"), ["label", "weight", "qid"]) == [["-1", "2", "4"]]


def test_a_model_of_format_1_reads_text_as_it_was_trained_to(save, caplog):
    model = sl.load(STORED_RUNS / "v1" / "run")
    path = save('user,item,site,price\n1,"北京 \\"上海\\", 广州市",2,3\n'.encode("gbk"))
    with pytest.raises(sl.InputError, match=r"line 2 has 5 cells.*--escape backslash"):
        model.predict(path)
    assert len(model.predict(path, escape="backslash")) == 1
    assert "is read as cp1252" in caplog.text
