"""Cells as people write them give the model of the clean cells, or a refusal that names the cause."""

import json
import re
import unicodedata
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same_bits, command, train, write_csv

import sparseloom as sl
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells import ids
from sparseloom.data.formats.arrow_types import plain
from sparseloom.inference.model import scorer_of

ROWS = 120
rng = np.random.default_rng(0)
LABELS = rng.integers(2, size=ROWS).tolist()
HISTORIES = [rng.integers(1, 21, size=rng.integers(7)).tolist() for _ in range(ROWS)]
WORDS = ["red", "it's", "New York", "a, b", 'say "hi"', "Café", "back\\slash"]
TAGS = [rng.choice(WORDS, size=rng.integers(4)).tolist() for _ in range(ROWS)]
CITIES = rng.choice(["Paris", "Málaga", "Zürich", "São Paulo"], size=ROWS).tolist()
MASSES = rng.uniform(1, 50, size=ROWS).round(2).tolist()
USERS = rng.integers(1000, 1010, size=ROWS).tolist()


def model_of(column, **options):
    table = {"label": LABELS, "item": [1 + row % 20 for row in range(ROWS)], "x": column}
    return train(table, **{"model": "lr", "epochs": 1, "publish_anyway": True, **options})


def assert_read_alike(messy, clean, **options):
    assert model_of(messy, **options).fingerprint == model_of(clean).fingerprint


def role_of(column, **options):
    return scorer_of(model_of(column, **options)).schema.features[-1].role


def every_fifth(column, cell):
    return [cell if row % 5 == 0 else value for row, value in enumerate(column)]


def joined(lists, separator):
    return [separator.join(map(str, items)) for items in lists]


PRINTERS = {
    "Python": str,
    "tuples": lambda items: str(tuple(items)),
    "NumPy": lambda items: np.array2string(np.array(items), max_line_width=12),
    "JSON": json.dumps,
    "NumPy scalars": lambda items: str(list(np.array(items))),
}


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("lists", [HISTORIES, TAGS], ids=["numbers", "words"])
def test_printed_lists_are_lists(lists, printer):
    assert_read_alike(list(map(PRINTERS[printer], lists)), lists)


def test_lists_as_spark_and_numpy_s_floats_print_them():
    printed = pa.array(["[New York, red, null]", " [4. 8.]", "a|b", "[]", None])
    stored = pa.array([["New York", "red"], ["4", "8"], ["a", "b"], [], []])
    for found, expected in zip(ids.to_bags(printed), ids.to_bags(stored), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("cell", [str(np.arange(5000)), "[[1, 2], [3]]", "[('a', 0.5)]"])
def test_a_printed_list_that_can_not_be_read_is_a_bad_cell(cell):
    with pytest.raises(BadCell) as error:
        ids.to_bags(pa.array(["[1]", cell]))
    assert error.value.position == 1


def test_a_printed_sequence_is_the_stored_one_whatever_the_separator():
    printed = model_of(list(map(str, HISTORIES)), sequence="x:item", separator=",")
    assert printed.fingerprint == model_of(HISTORIES, sequence="x:item").fingerprint


@pytest.mark.parametrize("separator", ["|", ",", ", ", ";", "^", " ", "\x02"])
def test_joined_ids_are_lists_without_a_flag(separator, caplog):
    assert_read_alike(joined(HISTORIES, separator), HISTORIES)
    assert '"x" is read as lists' in caplog.text


def test_lists_that_look_like_numbers_with_thousands():
    lists = [[100 + item for item in items] for items in HISTORIES]
    assert_read_alike(joined(lists, ","), lists)


def test_categorical_keeps_a_cell_whole():
    column = joined(HISTORIES, "|")
    assert len(model_of(column, categorical="x").store["x"]) == len(set(column) - {""})


@pytest.mark.parametrize(
    "values",
    [
        ["Lyon, France", "Paris, France", "Oslo, Norway", "Singapore"],
        ["1,250,000", "12,500", "900", "2,900"],
        ["Matrix, The (1999)", "Heat (1995)", "Good, the Bad and the Ugly, The (1966)"],
        ["web|fr", "app|fr", "web|de"],
        ['{"a": 1, "b": 2}', '{"b": 2}'],
        ["12A", "3B", "14C", "7"],
        ["1.6L", "2.0T", "2.0L"],
        ["{6F9619FF-8B86}", "{7A9619FF-8B86}"],
    ],
)
def test_other_text_stays_one_id_a_cell(values):
    assert role_of((values * ROWS)[:ROWS]) == "categorical"


def test_joined_pairs_are_weighted_ids():
    assert role_of([",".join(f"w{item}:0.{item}" for item in items) for items in HISTORIES]) == "weighted"


@pytest.mark.parametrize(("pad", "in_front"), [(0, False), (0, True), (-1, False), (21, False), ("<PAD>", False)])
def test_padding_is_dropped(pad, in_front):
    fillers = [[pad] * (60 - len(items)) for items in HISTORIES]
    padded = [filler + items if in_front else items + filler for items, filler in zip(HISTORIES, fillers, strict=True)]
    expected = model_of(HISTORIES, sequence="x:item").fingerprint
    assert model_of(joined(padded, "|"), sequence="x:item").fingerprint == expected


def test_padded_lists_in_text_need_no_flag():
    histories = [[1000 * row + item for item in (1, *items)] for row, items in enumerate(HISTORIES)]
    assert_read_alike(joined([items + [0] * (30 - len(items)) for items in histories], ","), histories)


def test_padding_of_one_length_is_dropped_too():
    histories = rng.integers(1, 21, size=(ROWS, 5)).tolist()
    assert_read_alike([items + [0] * 60 for items in histories], histories)


def test_pad_names_the_id_or_none():
    padded = [items + [0] * (8 - len(items)) for items in HISTORIES]
    assert len(model_of(padded, pad="none").store["x"]) == 21
    assert_read_alike([[99, *items] for items in HISTORIES], HISTORIES, pad=99)
    with pytest.raises(sl.InputError, match="no column holds lists"):
        model_of(CITIES, pad=0)


def test_an_id_0_is_no_padding():
    assert len(model_of(rng.integers(6, size=(ROWS, 5)).tolist()).store["x"]) == 6


@pytest.mark.parametrize("word", ["NULL", " na", "\\N", "<NA>"])
def test_null_words_among_whole_numbers_are_blanks(word):
    assert_read_alike(every_fifth(USERS, word), every_fifth(USERS, None))
    model = model_of(USERS, categorical="x")
    assert_same_bits(model.predict({"item": [1], "x": [word]}), model.predict({"item": [1], "x": [None]}))


def test_a_null_word_among_words_is_an_id():
    assert len(model_of(every_fifth(CITIES, "NA")).store["x"]) == 5


@pytest.mark.parametrize("mark", [",", " ", "\N{NO-BREAK SPACE}", "'"])
def test_whole_numbers_may_have_their_thousands_marked(mark):
    assert_read_alike([f"{user * 1001:,}".replace(",", mark) for user in USERS], [user * 1001 for user in USERS])


def test_points_that_may_mark_thousands_beside_decimal_commas_are_refused():
    table = {"label": LABELS, "user": [f"{user / 1000:.3f}" for user in USERS], "mass": joined([[7, 5]] * ROWS, ",")}
    with pytest.raises(sl.InputError, match='points in column "user" may mark thousands'):
        train(table)


def test_dashes_and_the_words_of_missing_are_missing_values():
    blanks = every_fifth(MASSES, None)
    assert_read_alike(every_fifth(MASSES, "\N{EM DASH}"), blanks)
    assert_read_alike(every_fifth(MASSES, "Unknown"), blanks, missing="other,unknown")
    assert_read_alike(every_fifth(MASSES, -999.0), blanks, missing=-999)
    assert_read_alike(every_fifth(USERS, -1), every_fifth(USERS, None), missing=["-1"])
    assert_read_alike(every_fifth(CITIES, "UNKNOWN"), every_fifth(CITIES, None), missing="Unknown")
    with pytest.raises(sl.InputError, match=r'text among its numbers, such as "Unknown".*--missing'):
        model_of(every_fifth(MASSES, "Unknown"))


def test_numbers_may_be_typeset():
    wide = str.maketrans("0123456789.-", "".join(map(chr, [*range(0xFF10, 0xFF1A), 0xFF0E, 0x2212])))
    assert_read_alike([str(-mass).translate(wide) for mass in MASSES], [-mass for mass in MASSES])


def test_an_accent_or_a_space_is_one_id_however_it_is_encoded():
    decomposed = [unicodedata.normalize("NFD", city).replace(" ", "\N{NO-BREAK SPACE}") for city in CITIES]
    assert_read_alike(decomposed[:60] + CITIES[60:], CITIES)


def test_fold_makes_spellings_one_and_holds_for_a_shared_table():
    messy = every_fifth(CITIES, "PARIS.")
    messy[5] = "".join(chr(ord(letter) + 0xFEE0) for letter in "Paris")
    assert len(model_of(messy).store["x"]) == 6
    assert len(model_of(messy, fold="x").store["x"]) == 4
    table = {"label": LABELS, "city": CITIES, "seen": [[city.upper()] for city in CITIES]}
    assert len(train(table, sequence="seen:city", fold="city", epochs=1, publish_anyway=True).store["city"]) == 4
    with pytest.raises(sl.InputError, match='--fold names "x", which is read as numbers'):
        model_of(MASSES, fold="x")


def test_list_flags_add_up_and_are_config_keys(tmp_path):
    path = write_csv(pa.table({"label": [0, 1, 0], "a": ["x", "?!", "1"], "b": ["y", "gone", "Y"]}), tmp_path / "a.csv")
    (tmp_path / "job.toml").write_text('missing = ["?!", "gone"]\nfold = ["a", "b"]\npad = "none"\n')
    by_flags = command("peek", path, "--missing", "?!", "--missing", "gone", "--fold", "a", "--fold", "b")
    assert by_flags == command("peek", path, "--config", tmp_path / "job.toml")
    assert re.search(r"^a +categorical +x +1 +text .*\nb +categorical +y +Y +text ", by_flags.rstrip(), re.MULTILINE)


@pytest.mark.parametrize("layout", ["{} kg", "{}KG", "${}", "{} €", "{}%", "USD {}"])
def test_one_unit_is_dropped(layout):
    assert_read_alike([layout.format(mass) for mass in MASSES], MASSES)


def test_whole_numbers_with_a_unit_are_quantities():
    expected = model_of(USERS, numeric="x").fingerprint
    assert {model_of([layout.format(user) for user in USERS]).fingerprint for layout in ("{}ms", "{} views")} == {
        expected
    }


def test_several_units_are_refused():
    column = every_fifth([f"{mass} kg" for mass in MASSES], "2.5 lb")
    with pytest.raises(sl.InputError, match=r'different units: "kg", "lb".*--categorical'):
        model_of(column)
    assert role_of(column, categorical="x") == "categorical"
    with pytest.raises(sl.InputError, match=r'"2.5 lb", not a number in "kg"'):
        model_of([f"{mass} kg" for mass in MASSES]).predict({"item": [1], "x": ["2.5 lb"]})


def test_a_list_of_floats_is_learned_from_as_its_columns_are():
    vectors = rng.normal(size=(1500, 4)).astype(np.float32)
    labels = (vectors @ [2, -1, 1, 0] + rng.logistic(size=1500) > 0).astype(int)
    tables = [
        pa.table({"label": labels, "x": vectors.tolist()}),
        pa.table({"label": labels, "x": list(map(str, vectors.tolist()))}),
        pa.table({"label": labels, **{f"x{position}": vectors[:, position] for position in range(4)}}),
    ]
    stored, printed, apart = (train(table[:1000], epochs=3).evaluate(table[1000:])["auc"] for table in tables)
    assert stored == printed == pytest.approx(apart, abs=0.02)


def test_lists_of_floats_that_are_no_vectors_are_refused():
    ragged = [[item + 0.5 for item in items] for items in HISTORIES]
    with pytest.raises(sl.InputError, match=r"lists of 1 to 6 numbers.*--multi"):
        model_of(ragged)
    assert role_of(ragged, multi="x") == "multi"
    with pytest.raises(sl.InputError, match="no ids for them to weigh"):
        model_of([[mass, 0.5] for mass in MASSES], weighted="x")
    with pytest.raises(sl.InputError, match=r"Row 1 .*not a list of 2 numbers"):
        model_of([[mass, 0.5] for mass in MASSES]).predict({"item": [1, 1], "x": [None, [0.5, 0.5, 0.5]]})


KEY = uuid.UUID("123e4567-e89b-12d3-a456-426614174000")
MOMENT = datetime(2026, 1, 2, 10, 0, 0, 250000, UTC)


@pytest.mark.parametrize(
    ("stored", "texts"),
    [
        (pa.array([KEY.bytes, None], pa.binary(16)).cast(pa.uuid()), [str(KEY)]),
        (pa.array([Decimal(0), None], pa.decimal128(38, 10)), ["0", "0E-10", "0.0000000000"]),
        (
            pa.array([MOMENT, None], pa.timestamp("us", "UTC")),
            [str(MOMENT), "2026-01-02T10:00:00.250Z", "2026-01-02T10:00:00.250000+0000", "2026-01-02 10:00:00.25+00"],
        ),
    ],
    ids=["UUID", "decimal zero", "UTC timestamp"],
)
def test_a_value_in_parquet_has_the_id_of_its_text(stored, texts, tmp_path):
    in_lists = pa.ListArray.from_arrays([0, 2, 2], stored)
    pq.write_table(pa.table({"x": stored, "lists": in_lists}), tmp_path / "a.parquet")
    [batch] = map(plain, pq.read_table(tmp_path / "a.parquet").to_batches())
    for bags in (ids.to_id(batch["x"]), ids.to_bags(batch["lists"])):
        assert bags.lengths.tolist() == [1, 0]
        assert set(ids.to_id(pa.array(texts)).ids) == set(bags.ids)
