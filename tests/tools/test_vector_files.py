"""`table import` reads vectors as people save them, and never takes part of one for an id."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import command, train

import sparseloom as sl
from sparseloom.data.cells.ids import to_id

IDS = ["7", "Café", "b"]
VECTORS = np.float32([[0.5, -1.25, 1e-8], [3.5, 4, 5.75], [6.5, 7.125, 8.25]])


def lines(after_id, between, form="{}", header="", decimal="."):
    vectors = (between.join(str(value).replace(".", decimal) for value in row) for row in VECTORS)
    return header + "".join(f"{key}{after_id}{form.format(text)}\n" for key, text in zip(IDS, vectors, strict=True))


def frame(**columns):
    return pd.DataFrame(columns).join(pd.DataFrame(VECTORS))


@pytest.fixture
def run_import(tmp_path):
    def run(text, *flags, encoding="utf-8", code=0):
        (tmp_path / "v").write_bytes(text.encode(encoding))
        message = command("table", "import", tmp_path / "v", "--table=t", "--out", tmp_path / "out", *flags, code=code)
        assert (tmp_path / "out").exists() == (code == 0)
        return message

    return run


def imported(tmp_path, ids):
    store = sl.Store()
    store.restore(tmp_path / "out")
    assert len(store["t"]) == len(ids)
    return store["t"].pull(to_id(pa.array(ids)).ids, train=False).tolist()


FORMS = {
    "tab and commas": lines("\t", ","),
    "space and commas": lines(" ", ","),
    "comma and spaces": lines(",", " "),
    "bar and commas": lines("|", ","),
    "semicolons": lines(";", ";"),
    "decimal commas": lines(";", ";", decimal=","),
    "spaces and decimal commas": lines(" ", " ", decimal=","),
    "a bare list": lines(" ", ", ", "[{}]"),
    "as NumPy prints": lines(",", "\n ", '"[ {}]"', "id,embedding\n"),
    "spare delimiters": lines(",", ",", "{},"),
    "a title": lines("\t", "\t", header="Item vectors, May\n\n"),
    "other names": lines(",", ",", header="item,x,y,z\n"),
    "numbered columns": frame(word=IDS).to_csv(index=False),
    "in another order": frame(id=IDS)[[2, 0, "id", 1]].to_csv(index=False),
    "an index": frame(ID=IDS).to_csv(),
    "an index and another name": frame(item=IDS).to_csv(),
    "ids as the index": pd.DataFrame(VECTORS, IDS).to_csv(),
    "ids last": pd.DataFrame({"embedding": VECTORS.tolist(), "show": 2, "id": IDS}).to_csv(index=False),
    "json lines": pd.DataFrame({"id": IDS, "embedding": VECTORS.tolist()}).to_json(orient="records", lines=True),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_any_layout_gives_the_same_rows(text, run_import, tmp_path):
    run_import(text)
    assert imported(tmp_path, IDS) == VECTORS.tolist()


@pytest.mark.parametrize("separator", [" ", "\t"])
def test_words_may_be_punctuation_or_column_names(separator, run_import, tmp_path):
    words = ["id", ",", '"', "1.5", ";", "label", '"the', "|", "embedding"]
    run_import("".join(f"{word}{separator}{n}.5{separator}0.25\n" for n, word in enumerate(words)))
    assert imported(tmp_path, words) == [[n + 0.5, 0.25] for n in range(len(words))]


@pytest.mark.parametrize(
    "text", ["0.5,0.25,1.5\n1.5,2.5,3.5\n", "5.0e-01 2.5e-01\n", "a 0.5\t1.5\nb 2.5\t3.5\n", "a:0.5,1.5\nb:2.5,3.5\n"]
)
def test_a_value_is_never_taken_for_an_id(text, run_import):
    assert "looks like part of its vector" in run_import(text, code=2)


@pytest.mark.parametrize(
    ("words", "encoding", "flags"),
    [(["北京", "上海", "广州市", "深圳"], "gbk", []), (["Омск", "Тверь"], "cp1251", ["--encoding=cp1251"])],
)
def test_ids_are_decoded_as_data_is(words, encoding, flags, run_import, tmp_path):
    run_import("".join(f"{word}\t{n}.5\n" for n, word in enumerate(words)), *flags, encoding=encoding)
    assert imported(tmp_path, words) == [[n + 0.5] for n in range(len(words))]


def test_a_byte_that_does_not_fit_names_the_encoding(run_import, tmp_path):
    message = run_import("a 1.5\nCafé 2.5\n", "--encoding=utf-8", encoding="cp1252", code=2)
    assert "line 2 has a byte that isn't utf-8" in message
    assert "--on-bad-rows" not in message

    np.save(tmp_path / "v.npy", VECTORS)
    (tmp_path / "ids").write_bytes("\n".join(IDS).encode("cp1252"))
    arguments = (
        "table",
        "import",
        tmp_path / "v.npy",
        "--ids",
        tmp_path / "ids",
        "--table=t",
        "--out",
        tmp_path / "out",
    )
    assert "ids line 2 has a byte" in command(*arguments, "--encoding=utf-8", code=2)
    command(*arguments, "--encoding=cp1252")
    assert imported(tmp_path, IDS) == VECTORS.tolist()


@pytest.mark.parametrize("first", ["item-1,0,1,2", "a,1,2,3", "a 0 1 2"])
def test_a_first_vector_of_whole_numbers_is_no_header(first, run_import):
    separator = first[-2]
    assert "Imported 2 rows" in run_import(f"{first}\n{separator.join(['b', '0.5', '0', '0'])}\n")


def test_ids_are_spelled_by_the_rules_of_the_model_that_gets_them(tmp_path):
    train({"label": [0, 1], "city": ["Paris", "Oslo"]}, fold="city", dim=2, epochs=1, out=tmp_path / "run")
    (tmp_path / "v").write_text("PARIS 0.5 1.5\n")
    command("table", "import", tmp_path / "v", "--table=city", "--into", tmp_path / "run", "--out", tmp_path / "out")
    table = sl.load(tmp_path / "out").store["city"]
    assert (len(table), table.pull(to_id(pa.array(["paris"])).ids).tolist()) == (2, [[0.5, 1.5]])
