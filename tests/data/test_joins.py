"""A joined file gives the model of rows that were joined beforehand, and goes with it."""

import pyarrow as pa
import pytest
from support import SLICED, assert_same_bits, train, write_csv

import sparseloom as sl
from sparseloom.data import joins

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
    assert [join.columns for join in model._schema.joins] == [("brand",), ("land",)]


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


def test_a_side_table_has_a_limit_and_keys_that_miss_draw_a_warning(clicks, tmp_path, monkeypatch, capsys):
    join = f"{write_csv(ITEMS[:8], tmp_path / 'items.csv')}:item"
    train(clicks, join=join, max_steps=1, quiet=False)
    assert 'Most rows have no match for "item"' in capsys.readouterr().err
    monkeypatch.setattr(joins, "MOST_BYTES", 100)
    with pytest.raises(sl.InputError, match="too large to keep with the model"):
        train(clicks, join=join)
