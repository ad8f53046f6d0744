"""A joined file gives the model of rows that were joined beforehand, and goes with it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SLICED, assert_same_bits, train, write_csv

import sparseloom as sl
from sparseloom.data import join_files
from sparseloom.data.formats.options import Options
from sparseloom.inference.model import scorer_of

ITEMS = pa.table(
    {
        "item": [f"item-{n}" for n in range(45, 2, -1)],  # It lacks three, and has six that no row uses.
        "tags": [f"a{n % 3}^b{n % 5}" for n in range(43)],
        "size": [n / 4 for n in range(43)],
    }
)
OPTIONS = {"multi": "tags", "separator": "^", "max_steps": 12, **SLICED}


@pytest.fixture(scope="module")
def joined(clicks):
    frame = clicks.to_pandas().merge(ITEMS.to_pandas(), on="item", how="left")
    return frame, train(frame, **OPTIONS)


@pytest.mark.parametrize("header", [True, False], ids=["header", "no header"])
def test_a_join_is_a_left_join_that_needs_its_file_only_once(header, clicks, joined, tmp_path):
    side, (frame, expected) = write_csv(ITEMS, tmp_path / "items.csv"), joined
    if not header:
        side.write_text(side.read_text().split("\n", 1)[1].replace(",", "::"))
    train(clicks, join=f"{side}:item" + ("" if header else ",tags,size"), out=tmp_path / "run", **OPTIONS)
    side.unlink()
    model = sl.load(tmp_path / "run")
    assert model.fingerprint == expected.fingerprint
    assert_same_bits(model.predict(clicks.drop_columns("click")), expected.predict(frame))
    assert model.evaluate(clicks) == expected.evaluate(frame)


def test_a_resume_notices_that_the_joined_file_changed(clicks_csv, joined, tmp_path):
    side, out = write_csv(ITEMS, tmp_path / "items.csv"), tmp_path / "run"
    train(clicks_csv, join=f"{side}:item", out=out, **OPTIONS | {"max_steps": 5})
    assert sl.train(config=out / "settings.toml", out=out, max_steps=12, quiet=True).step > 5
    write_csv(ITEMS[1:], side)
    with pytest.raises(sl.InputError, match=r"items\.csv has changed"):
        train(clicks_csv, join=f"{side}:item", out=out, **OPTIONS)


def test_one_join_may_bring_the_key_of_the_next(tmp_path):
    items = write_csv(pa.table({"item": [1, 2], "brand": ["x", "y"], "title": ["a", "b"]}), tmp_path / "a.csv")
    brands = write_csv(pa.table({"brand": ["y", "x"], "land": ["de", "fr"]}), tmp_path / "b.csv")
    model = train(
        {"label": [0, 1], "item": [1.0, 2.0]}, join=[f"{items}:item", f"{brands}:brand"], features="land", epochs=1
    )
    assert model.fingerprint == train({"label": [0, 1], "land": ["fr", "de"]}, epochs=1).fingerprint
    assert [join.columns for join in scorer_of(model).schema.joins] == [("brand",), ("land",)]


@pytest.mark.parametrize(
    ("text", "key", "message"),
    [
        ("item,x\n1,a\n", "", "must be FILE:KEY"),
        ("item,x\n1,a\n", ":x", 'the table has no column "x", which --join names'),
        ("id,x\n1,a\n", ":item", r'side\.csv has no column "item"'),
        ("item,x\n1,a\n2,b\n1.0,c\n", ":item", r'line 4: key "item" is "1", as at .*line 2'),
        ("item,user\n1,a\n", ":item", 'has a column "user", and so has the data'),
        ("item,x\n1,0.5\n2,1.5\n9,cheap\n", ":item", r'side\.csv line 4: column "x" is "cheap"'),
        ("item,x\n", ":item", "no rows"),
    ],
)
def test_bad_joins(text, key, message, tmp_path):
    (tmp_path / "side.csv").write_text(text)
    with pytest.raises(sl.InputError, match=message):
        train({"label": [0, 1], "user": [1, 2], "item": [1, 2]}, join=f"{tmp_path / 'side.csv'}{key}")


def test_a_side_table_has_a_limit_and_keys_that_miss_draw_a_warning(clicks, tmp_path, monkeypatch, caplog):
    join = f"{write_csv(ITEMS[:8], tmp_path / 'items.csv')}:item"
    train(clicks, join=join, max_steps=1)
    assert 'Most rows have no match for "item"' in caplog.text
    monkeypatch.setattr(join_files, "MOST_BYTES", 100)
    with pytest.raises(sl.InputError, match="too large to keep with the model"):
        train(clicks, join=join)


PLAYS = {"label": [0, 1, 1, 0], "band": [1, 2, 3, 2]}
STYLES = "id,style\n1,folk\n2,jazz\n"


def trained_with(text, flag, folder, data=PLAYS, name="side.csv", **options):
    (folder / name).write_text(text)
    return train(data, join=f"{folder / name}:{flag}", epochs=1, **options)


@pytest.fixture(scope="module")
def with_styles():
    return train(PLAYS | {"style": ["folk", "jazz", None, "jazz"]}, epochs=1)


def test_a_key_may_have_another_name_in_the_file(with_styles, tmp_path):
    assert trained_with(STYLES, "id=band", tmp_path).fingerprint == with_styles.fingerprint
    assert trained_with("1,folk\n2,jazz\n", "id=band,style", tmp_path).fingerprint == with_styles.fingerprint
    for flag in ("band", "band=id"):
        with pytest.raises(sl.InputError, match=r"side\.csv:id=band"):
            trained_with(STYLES, flag, tmp_path)


def test_paths_and_names_may_hold_colons(with_styles, tmp_path):
    data, text = {"label": PLAYS["label"], "band:token": PLAYS["band"]}, STYLES.replace("id", "id:token")
    model = trained_with(text, "id:token=band:token", tmp_path, data, name="10:30.csv", features="style")
    assert model.fingerprint == trained_with(STYLES, "id=band", tmp_path, features="style").fingerprint


@pytest.mark.parametrize(
    "path", ["hdfs://namenode:8020/a.csv", "s3://b/a.csv?endpoint_override=http://127.0.0.1:9000", "C:\\a.csv"]
)
def test_a_port_or_a_drive_is_part_of_the_path(path):
    assert join_files.parse_join(f"{path}:id=band") == (path, "id", "band", None)
    with pytest.raises(sl.InputError, match="must be FILE:KEY"):
        join_files.parse_join(path)


def test_exact_repeats_of_a_row_count_once(with_styles, tmp_path):
    assert trained_with(STYLES + "1,folk\n2,jazz\n1,folk\n", "id=band", tmp_path).fingerprint == with_styles.fingerprint

    def read(**last):
        row = {"band": 1, "size": float("nan"), "none": None, "tags": [{"id": "a", "weight": 0.5}]}
        pq.write_table(pa.Table.from_pylist([row, row | {"band": 2, "tags": []}, row, row | last]), tmp_path / "a")
        return join_files.SideFile(f"{tmp_path / 'a'}:band", Options()).read(["size", "none", "tags"])[0]

    assert read().match_keys(pa.array([2, 1])).to_pylist() == [1, 0]
    for last in ({"size": 1.0}, {"none": "x"}, {"tags": []}, {"tags": [{"id": "a", "weight": 1.0}]}):
        with pytest.raises(sl.InputError, match=f'row 4: key "band" is "1", .*"{next(iter(last))}" differs'):
            read(**last)


@pytest.mark.parametrize(
    ("in_data", "in_file", "message"),
    [
        (["04120X", "004121"], ["04120X", "4121"], 'leading zeros.*the data has "004121" and the file "4121"'),
        ([90210, 2134], ["90210", "02134"], 'leading zeros.*the data has "2134" and the file "02134"'),
        (["de", "Éire"], ["de", "éIRE"], 'letter case: the data has "Éire" and the file "éIRE"'),
        (["a", "b"], ["c", "d"], 'No row matches .* the data has keys such as "a", and the file has "c"'),
    ],
)
def test_keys_that_were_meant_to_match_and_do_not_are_refused(in_data, in_file, message, tmp_path):
    data, text = {"label": [0, 1], "code": in_data}, "code,genre\n" + "".join(f"{key},g\n" for key in in_file)
    with pytest.raises(sl.InputError, match=f"{message}.*--allow-unmatched"):
        trained_with(text, "code", tmp_path, data)
    assert trained_with(text, "code", tmp_path, data, allow_unmatched=True).step


def test_codes_in_which_case_matters_may_be_unmatched(tmp_path):
    assert trained_with("code,genre\nab,g\naB,h\n", "code", tmp_path, {"label": [0, 1], "code": ["ab", "AB"]}).step


def test_a_value_that_is_sent_for_a_joined_column_wins(clicks, joined, tmp_path):
    model = train(clicks, join=f"{write_csv(ITEMS, tmp_path / 'items.csv')}:item", **OPTIONS)
    frame, prejoined = joined
    rows = clicks[:4].drop_columns(["click", "item"]).to_pydict() | {"item": ["item-5", "item-6", "new", "item-7"]}
    sent = {"tags": [["a0", "b1"], None, ["a2"], []], "size": [None, 9.5, 0.25, None]}
    filled = {"tags": ["a0^b1", "a0^b4", "a2", "a2^b3"], "size": [10.0, 9.5, 0.25, 9.5]}
    expected = prejoined.predict(rows | filled)
    assert_same_bits(model.predict(rows | sent), expected)
    as_text = {"tags": ["a0^b1", "", "a2", "[]"], "size": ["NULL", "9.5", "0.25", " "]}
    assert_same_bits(model.predict(rows | as_text), expected)
    assert (model.predict(rows) != expected).tolist() == [True, True, True, False]

    records = [{name: cells[row] for name, cells in (rows | sent).items()} for row in range(4)]
    lines = (json.dumps({k: v for k, v in each.items() if v is not None or k in rows}) for each in records)
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    assert_same_bits(model.predict(tmp_path / "rows.jsonl"), expected)
    assert model.evaluate(frame) == prejoined.evaluate(frame)


def test_data_that_has_every_joined_column_needs_no_key(tmp_path):
    model = trained_with(STYLES, "id=band", tmp_path, features="style")
    assert_same_bits(model.predict({"style": ["jazz", "folk"]}), model.predict({"band": [2, 1]}))


def test_a_bad_key_is_skipped_even_if_it_is_alone_in_its_span_but_not_if_all_are(tmp_path):
    side = write_csv(pa.table({"item": range(5), "size": [0.5, 1.5, 0.5, 1.5, 0.5]}), tmp_path / "items.csv")
    options = {"join": f"{side}:item", "features": "size", "on_bad_rows": "skip", "model": "lr", "max_steps": 2}
    items = [float(number % 5) for number in range(8192)]  # The statistics' first round ends here.
    labels = [int(item) % 2 for item in items]
    rounded = 1e18

    expected = train(pa.table({"click": labels, "item": items}), **options)
    skipping = train(pa.table({"click": [*labels, 1], "item": [*items, rounded]}), **options)
    assert skipping.fingerprint == expected.fingerprint
    with pytest.raises(sl.InputError, match=r'^Row 0 .*key "item"'):
        train(pa.table({"click": labels, "item": [rounded] * len(labels)}), **options)
