"""Delimited text as people save it has the cells of the clean file."""

import csv
import io
import random

import pyarrow as pa
import pyarrow.csv
import pytest
from support import assert_same_bits, train

import sparseloom as sl
from sparseloom.data.formats.csv import CsvReader
from sparseloom.data.formats.options import Options
from sparseloom.data.source import Source

NAMES = ["label", "user", "price", "note"]
NOTES = ["", "plain", "Café €5", 'say "hi"', "a,b", "a;b", "a|b", "a\tb", "two\nlines", "Wars: IV", "a::b", '"', "#1"]


def rows_of(path, **options):
    source = Source(path, Options(**options))
    return source.columns, [
        list(row.values()) for chunk in source.chunks(source.columns) for row in chunk.batch.to_pylist()
    ]


def random_rows(rng, count):
    return [
        [rng.choice("01"), str(rng.getrandbits(64)), f"{rng.lognormvariate(2, 2):.2f}", rng.choice(NOTES)]
        for _ in range(count)
    ]


def saved(rng, rows, header):
    """The rows in a random mix of habits."""
    delimiter, end = rng.choice([",", "\t", ";", "|", "::"]), rng.choice(["\n", "\r\n", "\r"])
    padding, all_quoted, spare = rng.choice(["", " "]), rng.random() < 0.2, rng.random() < 0.2

    def line(cells):
        quoted = (all_quoted or delimiter in cell or '"' in cell or "\n" in cell for cell in cells)
        cells = ['"' + cell.replace('"', '""') + '"' if q else cell for cell, q in zip(cells, quoted, strict=True)]
        return (delimiter + padding).join(cells) + delimiter * spare

    lines = rng.choice([[], ["Clicks in March", ""], ["Report" + delimiter * 3], [f"sep={delimiter}"]])
    lines += [line(NAMES)] if header else []
    for row in rows:
        lines += [line(row), *rng.choices([[], [""], ["  "], [delimiter * 3]], [20, 1, 1, 1])[0]]
    text = "\n".join(lines) + rng.choice(["", "\n", "\n\n"])
    return text.replace("\n", end).encode(
        rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
    )


@pytest.mark.parametrize("header", [True, False], ids=["header", "no header"])
def test_any_mix_of_habits_gives_the_same_cells(header, tmp_path, monkeypatch):
    for seed in range(250):
        rng = random.Random(seed)
        monkeypatch.setattr(CsvReader, "_block_size", rng.choice([256, 1001, 1 << 20]))
        rows = random_rows(rng, rng.choice([1, 2, 60]))
        (tmp_path / "a").write_bytes(saved(rng, rows, header))
        columns, parsed = rows_of(tmp_path / "a", names=None if header else NAMES)
        assert (columns[:4], [row[:4] for row in parsed]) == (NAMES, rows), seed


def test_well_formed_text_is_split_as_python_and_arrow_split_it(tmp_path):
    rng = random.Random(0)
    rows = [["1", *("".join(rng.choices('ab,"\n;', k=rng.randint(0, 9))) for _ in range(7))] for _ in range(2000)]
    names, text = ["label", *"abcdefg"], io.StringIO()
    csv.writer(text).writerows([names, *rows])
    (tmp_path / "a").write_bytes(text.getvalue().encode())
    types = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    by_arrow = pa.csv.read_csv(tmp_path / "a", None, pa.csv.ParseOptions(newlines_in_values=True), types)
    assert rows_of(tmp_path / "a")[1] == rows == [list(row.values()) for row in by_arrow.to_pylist()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Exported:,today\nBy:,me\n\nlabel,a,b\n1,x,y\n", [["1", "x", "y"]]),
        ("Target,Features,,\nlabel,a,b,c\n1,x,y,z\n", [["1", "x", "y", "z"]]),
        ("user,event\n1,click\n", [["1", "click"]]),
        ("Rating,export\n\nuser,item,rating\n1,2,3\n1,3,4\n", [["1", "2", "3"], ["1", "3", "4"]]),
        ("label,a,\n1,x\n0,y\n", [["1", "x"], ["0", "y"]]),
        ('label,a\n1,"Weird Al" Y\n0,27" screen\n', [["1", '"Weird Al" Y'], ["0", '27" screen']]),
        ("label,tags\n1,a|b|c|d\n0,e|f|g|h\n", [["1", "a|b|c|d"], ["0", "e|f|g|h"]]),
        ("label;x;y\n1;2,5;3,5\n", [["1", "2,5", "3,5"]]),
        ("label|city\n1|New York\n0|San Jose\n", [["1", "New York"], ["0", "San Jose"]]),
        ("label\x01a\n1\x01x,y\n", [["1", "x,y"]]),
        ("label,a\r\r\n1,x\r\r\n\x1a", [["1", "x"]]),
    ],
)
def test_layouts(text, expected, tmp_path):
    (tmp_path / "a").write_bytes(text.encode())
    assert rows_of(tmp_path / "a")[1] == expected


def test_a_row_of_bare_delimiters_gets_its_prediction(tmp_path):
    model = train({"label": [0, 1], "a": [1, 2], "b": [1, 2]}, epochs=1)
    (tmp_path / "a").write_text("a,b\n1,1\n,\n2,2\n")
    assert_same_bits(model.predict(tmp_path / "a"), model.predict({"a": [1, None, 2], "b": [1, None, 2]}))


def test_a_first_row_of_one_word_and_blanks_is_no_title(tmp_path):
    (tmp_path / "a").write_text("yes,,\nno,1,2\nyes,3,4\n")
    assert len(rows_of(tmp_path / "a", names=["label", "a", "b"])[1]) == 3
    (tmp_path / "a").write_text("ann,\nbob,2\n")
    assert len(rows_of(tmp_path / "a", names=["label", "a", "b"], targets=["label"])[1]) == 2


def test_a_column_of_lists_alone_is_not_cut_at_its_bars(tmp_path):
    model = train({"label": [0, 1], "tags": ["a|b", "c|d"]}, multi="tags", epochs=1)
    (tmp_path / "a").write_text("tags\na|b\nc|d\n")
    assert_same_bits(model.predict(tmp_path / "a"), model.predict({"tags": [["a", "b"], ["c", "d"]]}))


def prices(path, texts):
    path.write_text("label;price\n" + "".join(f"{n % 2};{text}\n" for n, text in enumerate(texts)))
    return path


def test_decimal_commas_give_the_clean_file_s_model(tmp_path):
    texts = [f"{n * 0.037:.3f}" for n in range(300)]
    clean = train(prices(tmp_path / "a", texts), epochs=1)
    commas = prices(tmp_path / "b", [text.replace(".", ",") for text in texts])
    model = train(commas, epochs=1)
    assert model.fingerprint == clean.fingerprint
    assert_same_bits(clean.predict(commas), model.predict(tmp_path / "a"))

    unclear, expected = prices(tmp_path / "c", ["1,234"]), clean.predict({"price": [1.234]})
    assert_same_bits(model.predict(unclear), expected)
    assert_same_bits(clean.predict(unclear, decimal=","), expected)
    with pytest.raises(sl.InputError, match=r'line 2: column "price" is "1,234".*--decimal'):
        clean.predict(unclear)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["1,234", "5,678", "12"], "line 2: .*decimals or thousands"),
        (["12,5", "1.234", "3"], "line 3: .*may mark thousands"),
    ],
)
def test_numbers_that_could_be_either_are_refused_even_when_skipping(texts, message, tmp_path):
    with pytest.raises(sl.InputError, match=message):
        train(prices(tmp_path / "a", texts), on_bad_rows="skip")


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (b"u" * (17 << 20), "line 3 is longer than the limit of 16,777,216"),
        (b'"' + b"u,\n1" * (5 << 20), "line 3 has a quote"),
    ],
    ids=["line", "cell"],
)
def test_a_record_past_the_limit_is_refused(tail, message, tmp_path):
    (tmp_path / "a").write_bytes(b"label,user\n0,v\n1," + tail + b"\n")
    with pytest.raises(sl.InputError, match=message):
        rows_of(tmp_path / "a")


def test_a_list_past_the_limit_is_refused():
    with pytest.raises(sl.InputError, match=r"Row 1 .*limit of 1,000,000 ids"):
        train({"label": [0, 1], "tags": ["a", "a|" * 1_000_001]}, multi="tags")
