"""Input that could be misread without a word."""

import pytest
from support import assert_same_bits, train

import sparseloom as sl

QUICK = {"model": "lr", "max_steps": 3}
ROWS = "".join(f"{n % 2},{n % 5},a|{n % 3}\n" for n in range(30))


def saved(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize(("table", "warns"), [("itme", True), ("items", True), ("item", False), ("seen", False)])
def test_a_sequence_s_table_that_is_nearly_a_column_draws_a_warning(table, warns, tmp_path, capsys):
    train(saved(tmp_path / "a", "label,item,hist\n" + ROWS), sequence=f"hist:{table}", quiet=False, **QUICK)
    assert ("write hist:item." in capsys.readouterr().err) == warns


def test_a_sequence_shares_the_table_of_a_column_in_another_case(tmp_path):
    lower, upper = (
        train(saved(tmp_path / "a", header + ROWS), sequence="hist:item", **QUICK)
        for header in ("label,item,hist\n", "LABEL,ITEM,HIST\n")
    )
    assert lower.fingerprint == upper.fingerprint


@pytest.mark.parametrize("epochs", [1, 2], ids=["streamed", "in order"])
def test_a_fraction_after_the_surveyed_rows_draws_a_warning(epochs, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("sparseloom.training.intake.HEAD_ROWS", 20)
    path = saved(tmp_path / "a", "label,price,user\n" + "1,3,7\n0,4,8\n" * 20 + "1,2.5,9.0\n")
    train(path, model="lr", no_shuffle=True, epochs=epochs)
    [message] = caplog.messages
    assert '"price" is read as ids' in message
    assert f"{path} line 42" in message
    train(path, model="lr", no_shuffle=True, epochs=epochs, categorical="price")
    assert caplog.messages == [message]


def test_files_joined_by_cat(tmp_path):
    header, half = "\ufeffitem,tag\n", "1,a\nitem,b\n"
    model = train(saved(tmp_path / "a", "label,item,tag\n" + ROWS), **QUICK)
    expected = model.predict(saved(tmp_path / "b", header + 2 * half))
    joined = saved(tmp_path / "c", 2 * (header + half))
    with pytest.raises(sl.InputError, match="line 4 repeats the header"):
        model.predict(joined)
    assert_same_bits(model.predict(joined, on_bad_rows="skip"), expected)
    assert_same_bits(model.predict(saved(tmp_path / "d", 2 * ("\ufeff" + half)), columns="item,tag"), expected)


def test_a_short_first_line_does_not_decide_the_delimiter(tmp_path):
    options = {"columns": "label,item,tag", **QUICK}
    titled = saved(tmp_path / "a", "Clicks, in March\n" + ROWS)
    with pytest.raises(sl.InputError, match="line 1 has 2 cells, not 3"):
        train(titled, **options)
    clean = train(saved(tmp_path / "b", ROWS), **options)
    assert train(titled, on_bad_rows="skip", **options).fingerprint == clean.fingerprint


def test_a_file_that_reads_as_one_column_says_so(tmp_path):
    path = saved(tmp_path / "a", "label item\n1 a\n0 b\n")
    with pytest.raises(sl.InputError, match=r"reads as one column.*--format"):
        train(path, **QUICK)


def test_a_title_may_be_a_column_s_name(tmp_path):
    titled, clean = (
        train(saved(tmp_path / "a", title + "click,item,tag\n" + ROWS), label="click", **QUICK)
        for title in ("Click\n", "")
    )
    assert titled.fingerprint == clean.fingerprint


def test_a_list_beyond_the_limit_is_a_bad_row_in_the_first_look_too(tmp_path, monkeypatch):
    monkeypatch.setattr("sparseloom.data.cells.LONGEST_LIST", 5)
    with pytest.raises(sl.InputError, match=r'line 32: column "tag".*limit of 5 ids'):
        train(saved(tmp_path / "a", "label,item,tag\n" + ROWS + "1,1,a|b|c|d|e|f\n"), multi="tag", **QUICK)
