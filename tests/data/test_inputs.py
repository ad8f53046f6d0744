"""The same rows in any form give the same model, and bad input is reported with its place."""

import bz2
import gzip

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SLICED, assert_same_bits, train, write_csv, writers

import sparseloom as sl
from sparseloom.data.discovery import partition_values
from sparseloom.inference.model import scorer_of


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


def arrow(table, path, new):
    with new(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1700)
    return path


def hive(table, folder):
    for number in range(3):
        (folder / "t" / f"part={number}").mkdir(parents=True)
        parquet(table[2000 * number : 2000 * (number + 1)], folder / "t" / f"part={number}" / "a.parquet")
    return sorted((folder / "t").iterdir())


def later_file_differs(table, folder):
    shouted = table[100:].select(table.column_names[::-1]).rename_columns([n.upper() for n in table.column_names[::-1]])
    return [write_csv(table[:100], folder / "a.csv"), write_csv(shouted, folder / "b.csv", ";")]


def without_nulls(table):
    return [{name: cell for name, cell in row.items() if cell is not None} for row in table.to_pylist()]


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
    "parquet in zstd": lambda table, folder: save(
        folder / "a", pa.compress(parquet(table, folder / "b").read_bytes(), "zstd", asbytes=True)
    ),
    "bzip2": lambda table, folder: save(folder / "a", bz2.compress(csv_bytes(table, folder))),
    "gzip in members": lambda table, folder: save(
        folder / "a", b"".join(map(gzip.compress, csv_bytes(table, folder).partition(b"item-7")))
    ),
    "arrow file": lambda table, folder: arrow(table, folder / "a", pa.ipc.new_file),
    "arrow stream": lambda table, folder: arrow(table, folder / "a", pa.ipc.new_stream),
    "json lines": lambda table, folder: save(folder / "a", writers.json_lines(table.to_pylist())),
    "json lines without nulls": lambda table, folder: save(folder / "a", writers.json_lines(without_nulls(table))),
    "tfrecord in gzip": lambda table, folder: save(folder / "a", gzip.compress(writers.tfrecord(table.to_pylist()))),
    "a header in capitals": lambda table, folder: write_csv(
        table.rename_columns(list(map(str.upper, table.column_names))), folder / "a.csv"
    ),
    "a later file in another order and case": later_file_differs,
    "partitions named one by one": hive,
    "pandas with mixed objects": lambda table, folder: table.to_pandas().assign(
        user=pd.Series([str(each) if each % 2 else each for each in table["user"].to_pylist()], dtype=object)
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


@pytest.mark.parametrize(
    ("words", "positive"),
    [((" <=50K.", ">50K"), ">50k"), ((1, 2), 2), (("none", "Click"), "click."), ((1.0, 0.0), "0")],
)
def test_a_label_of_two_words(words, positive, clicks, reference):
    spelled = clicks.set_column(0, "click", pa.array(words).take(clicks["click"]))
    model = train(spelled, positive=positive, max_steps=25, **SLICED)
    assert model.fingerprint == reference.fingerprint
    assert model.evaluate(spelled) == reference.evaluate(clicks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'Row 0 .*"buy", not a number.*--positive'),
        ({"positive": "buy"}, 'Row 4 .*"lose", neither "buy" nor "leave"'),
        ({"positive": "buys"}, 'never is. Did you mean "buy"'),
        ({"positive": "buy", "task": "regression"}, "can't be regression"),
    ],
)
def test_words_that_are_not_a_label(options, message):
    with pytest.raises(sl.InputError, match=message):
        train({"label": ["buy", "leave", "leave", "buy", "lose"], "user": range(5)}, **options)


def test_options_name_columns_in_any_case_and_their_case_is_kept(clicks, reference):
    shouted = clicks.rename_columns([name.upper() for name in clicks.column_names])
    assert_same_bits(reference.predict(shouted), reference.predict(clicks))
    for names in ({"label": "click", "features": "user,item,site,price"}, {"columns": clicks.column_names}):
        assert train(shouted, max_steps=25, **names, **SLICED).fingerprint == reference.fingerprint


def test_partition_folders_are_columns(clicks, tmp_path):
    shops = ["a/b", None, "7"]
    for number, name in enumerate(["shop=a%2Fb", "shop=__HIVE_DEFAULT_PARTITION__", "shop=7"]):
        (tmp_path / f"{number}" / name).mkdir(parents=True)
        (parquet if number else write_csv)(
            clicks[300 * number : 300 * (number + 1)], tmp_path / f"{number}" / name / "a"
        )
    table = clicks[:900].append_column("shop", pa.array([shop for shop in shops for _ in range(300)]))
    model = train(tmp_path, epochs=1)
    assert model.fingerprint == train(table, epochs=1).fingerprint == train(tmp_path / "*/*/a", epochs=1).fingerprint
    assert_same_bits(model.predict(tmp_path / "2" / "shop=7" / "a"), model.predict(table[600:]))


def test_a_column_of_objects_may_be_ignored(clicks, reference):
    frame = clicks.to_pandas().assign(thing=[object()] * len(clicks))
    assert train(frame, ignore="thing", max_steps=25, **SLICED).fingerprint == reference.fingerprint


def test_unseen_ids_at_prediction_draw_a_warning(clicks, reference, caplog):
    reference.predict(clicks)
    assert not caplog.text
    reference.predict(clicks.set_column(2, "item", pa.array([f"ITEM-{n % 40}" for n in range(len(clicks))])))
    assert 'almost none of the ids in "item" of' in caplog.text


def test_roles_go_by_the_whole_column(tmp_path):
    rows = 100_000
    late = {"label": [0, 1] * (rows // 2), "x": [None] * (rows // 2) + [1] * (rows // 2 - 1) + [2.5]}
    model = train(write_csv(pa.table(late), tmp_path / "a.csv"), model="lr", epochs=1, batch_size=4096)
    assert [feature.role for feature in scorer_of(model).schema.features] == ["numeric"]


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
        (GOOD + '1,"u,1\n0,v,2\n1,"w",3\n', "bad.csv line 302 has a stray quote.*next 2 line"),
        (GOOD + '1,"u,1\n0,27",2\n', "bad.csv line 302 has a stray quote"),
        (GOOD + "-1,u,1\n", "bad.csv line 302: .*both 0 and -1"),
        (
            GOOD.replace("1,u", "1,1").replace("0,u", "0,1") + "1,1.23E+18,1\n",
            'bad.csv line 302: column "user" .*spreadsheet',
        ),
        (GOOD.encode("utf-16")[:-1], "bad.csv line 301 has a byte that isn't utf-16"),
        (bytes(range(256)), "not text, Parquet"),
        (b"PK\x03\x04 a workbook", "save the sheet as CSV"),
        ("1,a,2.5\n0,b,3.5\n", "has no header. Name its columns with --columns"),
        (gzip.compress(GOOD.encode())[:-30], "bad.csv is cut off"),
        (b"PAR1\x15\x04 and no more", "bad.csv is cut off or damaged"),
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
        ({"label": [1], "user": [1]}, {"ignore": "usr"}, 'which --ignore names. Did you mean "user"'),
        ({"label": [1], "user": [1]}, {"numeric": "user", "multi": "user"}, "both --numeric and --multi"),
        ({"label": [1], "user": [1]}, {"features": "label,user"}, "both --label and --features"),
        ({"label": [1], "user": [[[1]]]}, {}, 'column "user".*of the type'),
        ({"label": [1], "seen": [[{"item": 1, "time": 2}]]}, {}, 'column "seen".*--weighted if'),
        ({"label": [1, 0], "user": [1.0, 1e18]}, {}, 'Row 1 of the table.*"user".*as an id'),
        ({"label": [1, 0], "user": [1, 2], "w": [1, -1]}, {"weight": "w"}, 'Row 1 .*weight "w" is "-1"'),
        ({"label": [1, 0], "user": [1, 2], "w": [0, 0]}, {"weight": "w"}, "all 0"),
        (pd.DataFrame({"label": [1, 0], "user": [1, object()]}), {}, 'column "user" can.t be read.*--ignore'),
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


def test_options_after_an_s3_path_are_not_partitions():
    assert partition_values("s3://bucket/dt=1/part?endpoint_override=http://127.0.0.1:1/x&scheme=http") == {"dt": "1"}


@pytest.mark.parametrize("first", ["a.csv", "a.jsonl"])
def test_a_column_absent_from_one_of_several_files_is_refused_unless_chance_explains_it(first, tmp_path):
    frame = pd.DataFrame({"label": [0, 1] * 100, "user": [1, 2, 3, 4] * 50, "coupon": ["spring", *[None] * 199]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    model = train(frame, model="lr", max_steps=2)

    def predict_with(second):
        second.to_json(tmp_path / "b.jsonl", orient="records", lines=True)
        return model.predict([tmp_path / first, tmp_path / "b.jsonl"])

    with pytest.raises(sl.InputError, match=r'b.jsonl has no column "user"'):
        predict_with(frame.drop(columns="user"))
    assert len(predict_with(frame.drop(columns="coupon"))) == 400
    assert len(predict_with(frame.drop(columns="user")[:3])) == 203
