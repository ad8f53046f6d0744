"""The same rows in any form give the same model, and bad input is reported with its place."""

import gzip

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SLICED, assert_same_bits, train, write_csv

import sparseloom as sl


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def csv_bytes(table, folder):
    return write_csv(table, folder / "plain.txt").read_bytes()


def parquet(table, path, **options):
    pq.write_table(table, path, **options)
    return path


def folder_of_parts(table, folder):
    save(folder / "parts" / "_SUCCESS", b"done")
    save(folder / "parts" / ".part-0.crc", b"\0\1")
    save(folder / "parts" / "part-1", b"")
    write_csv(table[:1234], folder / "parts" / "part-0")
    write_csv(table[:0], folder / "parts" / "part-2")
    parquet(table[1234:].select(table.column_names[::-1]), folder / "parts" / "part-3")
    return folder / "parts"


def from_pandas(table, folder):
    table.to_pandas().to_csv(folder / "pandas.csv")  # With an index, and 3.0 for the 3 of a column with blanks.
    return folder / "pandas.csv"


FORMS = {
    "csv": lambda table, folder: write_csv(table, folder / "a.csv"),
    "tsv": lambda table, folder: write_csv(table, folder / "a.tsv", "\t"),
    "semicolons": lambda table, folder: write_csv(table, folder / "a.csv", ";"),
    "bom, crlf, blank lines": lambda table, folder: save(
        folder / "a.csv", b"\xef\xbb\xbf" + csv_bytes(table, folder).replace(b"\n", b"\r\n\r\n")
    ),
    "gzip": lambda table, folder: save(folder / "a", gzip.compress(csv_bytes(table, folder))),
    "csv from pandas": from_pandas,
    "parquet": lambda table, folder: parquet(table, folder / "a[1].parquet", row_group_size=777),
    "parquet with a dictionary": lambda table, folder: parquet(
        table.set_column(2, "item", table["item"].dictionary_encode()), folder / "a.bin"
    ),
    "folder": folder_of_parts,
    "glob": lambda table, folder: str(folder_of_parts(table, folder) / "*"),
    "pandas": lambda table, folder: table.to_pandas().astype({"item": "category"}),
    "polars": lambda table, folder: pl.from_arrow(table),
    "arrow in small chunks": lambda table, folder: pa.Table.from_batches(table.to_batches(101)),
}


@pytest.fixture(scope="module")
def reference(clicks):
    return train(clicks, max_steps=25, **SLICED)


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
def test_the_same_rows_give_the_same_bits(make, clicks, reference, tmp_path):
    data = make(clicks, tmp_path)
    model = train(data, max_steps=25, **SLICED)
    assert model.fingerprint == reference.fingerprint
    assert_same_bits(model.predict(data), reference.predict(clicks))
    assert model.evaluate(data) == reference.evaluate(clicks)


def test_a_file_without_a_header_needs_its_names_only_once(clicks, reference, tmp_path):
    def bare(table, name):
        return save(tmp_path / name, csv_bytes(table, tmp_path).split(b"\n", 1)[1])

    model = train(bare(clicks, "a.csv"), columns=",".join(clicks.column_names), max_steps=25, **SLICED)
    assert model.fingerprint == reference.fingerprint
    for data in (
        tmp_path / "a.csv",
        bare(clicks.drop_columns("click"), "b.csv"),
        write_csv(clicks, tmp_path / "c.csv"),
    ):
        assert_same_bits(model.predict(data), reference.predict(clicks))


@pytest.mark.parametrize("words", [("-1", "1"), ("false", "TRUE"), ("no", "Yes"), ("0.0", "1.0"), (False, True)])
def test_spellings_of_a_binary_label(words, clicks, reference):
    spelled = clicks.set_column(0, "click", pa.array(words).take(clicks["click"]))
    assert train(spelled, max_steps=25, **SLICED).fingerprint == reference.fingerprint


def test_roles_go_by_the_whole_column(tmp_path):
    rows = 100_000
    late = {"label": [0, 1] * (rows // 2), "x": [None] * (rows // 2) + [1] * (rows // 2 - 1) + [2.5]}
    model = train(write_csv(pa.table(late), tmp_path / "a.csv"), model="lr", epochs=1, batch_size=4096)
    assert [feature.role for feature in model._schema.features] == ["numeric"]


GOOD = "label,user,price\n" + "".join(f"{n % 2},u{n % 7},{n}.5\n" for n in range(300))  # The next line is 302.


@pytest.mark.parametrize("options", [{}, {"no_shuffle": True, "epochs": 1}], ids=["shuffled", "streamed"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows in .*bad.csv"),
        ("\n \n", "no rows in .*bad.csv"),
        ("label,user\n", "no rows in .*bad.csv"),
        ("label,user", "no rows in .*bad.csv"),
        ("label\n1\n", "no column left"),
        ("label,a,a\n1,2,3\n", 'two columns named "a"'),
        ("a,b\n1,2\n", "--label.*There are: a, b"),
        (GOOD + "1,u\n", "bad.csv line 302 has 2 cells, not 3"),
        (GOOD + '\n1,"u\nv",2\n1,u,2,9\n', "bad.csv line 305 has 4 cells, not 3"),
        (GOOD + "four,u,1\n", 'bad.csv line 302: label "label" is "four", not a number'),
        (GOOD + '1,"u\n\nv",1\n\n2,u,1\n', 'bad.csv line 306: label "label" is "2", not 0 or 1'),
        (GOOD + ",u,1\n", 'bad.csv line 302: label "label" is blank'),
        (GOOD + "nan,u,1\n", 'bad.csv line 302: label "label" is "nan"'),
        (GOOD + "1,u,cheap\n", 'bad.csv line 302: column "price" is "cheap", not a number'),
        (GOOD + "1,u,-inf\n", 'bad.csv line 302: column "price" is "-inf"'),
        (GOOD + '1,u,"1\n0,v,2\n', "bad.csv line 302 has a quote that is never closed"),
        (GOOD + '1,"u,1\n0,v,2\n1,"w",3\n', "bad.csv line 302 has a stray quote.*up to line 304"),
        (GOOD + '1,"u,1\n0,27",2\n', "bad.csv line 302 has a stray quote"),
        (GOOD + "-1,u,1\n", "bad.csv line 302: .*both 0 and -1"),
        (GOOD.encode() + b"1,caf\xe9,1\n", "bad.csv line 302 is not UTF-8"),
        (GOOD + "1," + "u" * 5_000_000 + ",1\n", "bad.csv line 302 .*2,097,152 bytes"),
        (GOOD.encode("utf-16"), "UTF-16"),
        (bytes(range(256)), "not CSV, TSV or Parquet"),
        (gzip.compress(GOOD.encode())[:-30], "bad.csv is cut off"),
        (b"PAR1 and no more", "bad.csv is cut off or damaged"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_bad_files_are_reported_before_anything_is_saved(content, message, options, tmp_path):
    path = save(tmp_path / "bad.csv", content if isinstance(content, bytes) else content.encode())
    with pytest.raises(sl.InputError, match=message):
        train(path, out=tmp_path / "run", **options)
    assert not (tmp_path / "run" / "head.json").exists()


def test_an_error_names_the_right_one_of_several_inputs(tmp_path):
    first = save(tmp_path / "a.csv", GOOD.encode())
    second = parquet(pa.table({"label": [1, None], "user": [1, 2], "price": [1, 2]}), tmp_path / "b.parquet")
    with pytest.raises(sl.InputError, match=r"b\.parquet row 2: label"):
        train([first, second, first])
    with pytest.raises(sl.InputError, match=r'c\.csv has no column "price"'):
        train([first, save(tmp_path / "c.csv", b"label,user\n1,u\n")])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("missing.csv", {}, "missing.csv: no such file"),
        ([], {}, "No data"),
        (42, {}, "must be paths"),
        ({"label": [1], "user": [1]}, {"label": "lable"}, 'no column "lable".*Did you mean "label"'),
        ({"label": [1], "user": [1]}, {"ignore": "User"}, 'which --ignore names. Did you mean "user"'),
        ({"label": [1], "user": [1]}, {"numeric": "user", "multi": "user"}, "both --numeric and --multi"),
        ({"label": [1], "user": [1]}, {"features": "label,user"}, "both --label and --features"),
        ({"label": [1], "user": [{"a": 1}]}, {}, 'column "user".*struct'),
        ({"label": [1, 0], "user": [1.0, 1e18]}, {}, 'Row 1 of the table.*"user".*as an id'),
        ({"label": [1, 0], "user": [1, 2], "w": [1, -1]}, {"weight": "w"}, 'Row 1 .*weight "w" is "-1"'),
        ({"label": [1, 0], "user": [1, 2], "w": [0, 0]}, {"weight": "w"}, "all 0"),
        (pd.DataFrame({"label": [1, 0], "user": [1, "a"]}), {}, "can't be read.*column user"),
    ],
)
def test_other_bad_data(data, options, message):
    with pytest.raises(sl.InputError, match=message):
        train(data, **options)


def test_prediction_names_a_missing_column_and_needs_no_label(clicks, reference):
    assert len(reference.predict(clicks.drop_columns("click"))) == len(clicks)
    assert reference.predict(clicks[:0]).shape == (0,)
    with pytest.raises(sl.InputError, match='no column "item", which the model was trained on'):
        reference.predict(clicks.drop_columns("item"))
    with pytest.raises(sl.InputError, match='no column "click", which is the label'):
        reference.evaluate(clicks.drop_columns("click"))
    with pytest.raises(sl.InputError, match="no rows"):
        reference.evaluate(clicks[:0])


def test_booleans_and_times_are_the_same_ids_however_they_were_saved(tmp_path):
    times = pd.to_datetime(["2026-01-01 10:00:00", "2026-01-01 11:30:00"] * 50)
    frame = pd.DataFrame({"label": [0, 1] * 50, "new": [True, False] * 50, "time": times})
    frame.to_csv(tmp_path / "a.csv", index=False)
    forms = [tmp_path / "a.csv", *(frame.astype({"time": f"datetime64[{unit}]"}) for unit in ("s", "ms", "ns"))]
    assert len({train(each, epochs=1).fingerprint for each in forms}) == 1


def test_a_blank_line_is_a_row_of_a_file_with_one_column(tmp_path):
    model = train({"label": [0, 1], "user": [1, 2]}, epochs=1)
    assert_same_bits(model.predict(save(tmp_path / "a.csv", b"user\n1\n\n2\n")), model.predict({"user": [1, None, 2]}))


def test_a_run_may_lie_in_its_data_folder(clicks, tmp_path):
    write_csv(clicks, tmp_path / "a.csv")
    assert [train(tmp_path, out=tmp_path / "run", epochs=1, max_steps=steps).step for steps in (1, 2)] == [1, 2]


def test_a_doubtful_role_and_an_unused_option_draw_warnings(tmp_path, capsys):
    train({"label": [0, 1] * 100, "user": [*range(199), 3.5]}, epochs=1, hidden="8", quiet=False)
    printed = capsys.readouterr().err
    assert '"user" is taken as numeric for only 1 fraction(s), the first at Row 199' in printed
    assert "--hidden is left unused" in printed
