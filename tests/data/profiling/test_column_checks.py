"""Input that could be misread without a word."""

import pytest
from support import assert_same_bits, train

import sparseloom as sl

QUICK = {"model": "lr", "max_steps": 3}
ROWS = "".join(f"{n % 2},{n % 5},a|{n % 3}\n" for n in range(30))


def saved(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize("table", ["itme", "items", "it"])
def test_a_sequence_s_table_that_is_nearly_a_column_is_refused(table, tmp_path):
    path = saved(tmp_path / "a", "label,item,hist\n" + ROWS)
    with pytest.raises(sl.InputError, match=r"write hist:item\."):
        train(path, sequence=f"hist:{table}", **QUICK)
    assert table in train(path, sequence="hist", columns={"hist": {"table": table}}, **QUICK).store


def test_a_sequence_may_have_a_table_of_its_own(tmp_path, caplog):
    assert "seen" in train(saved(tmp_path / "a", "label,item,hist\n" + ROWS), sequence="hist:seen", **QUICK).store
    assert 'gives "hist" a new table' in caplog.text


@pytest.mark.parametrize(
    ("cells", "options", "warning"),
    [
        ([f"r{n}" for n in range(200)], {}, '"x" are nearly all distinct'),
        ([None] * 200, {}, "blank in the 200 rows"),
        ([*[1, 2] * 99, 1, 3.5], {}, "numeric for only 1 fraction(s), the first at Row 199"),
        (["red", "red silk", "silk", "blue silk", "blue"] * 40, {}, "name it in --multi and pass --separator ' '"),
        (["a^b", "c"] * 100, {"multi": "x", "separator": ";"}, "pass --separator"),
        (["a:0.5|b:2", "c:1"] * 100, {"multi": "x"}, "name it in --weighted"),
        ([f"{n % 50}.5" if n % 3 else f"V{n % 20}" for n in range(200)], {}, "some of its numbers are text"),
        (["Paris", "paris", "Lyon", "Paris."] * 50, {}, '"Paris", "paris", "Paris.". To make them one, pass --fold x'),
    ],
)
def test_what_only_the_user_can_judge_draws_a_warning_even_in_a_quiet_run(cells, options, warning, caplog):
    train(
        {"label": [0, 1] * 100, "x": cells, "y": [1, 2] * 100},
        columns={"y": {"role": "categorical"}},
        **QUICK,
        **options,
    )
    [message] = caplog.messages
    assert message.startswith("Warning")
    assert warning in message


def test_a_sequence_shares_the_table_of_a_column_in_another_case(tmp_path):
    lower, upper = (
        train(saved(tmp_path / "a", header + ROWS), sequence="hist:item", **QUICK)
        for header in ("label,item,hist\n", "LABEL,ITEM,HIST\n")
    )
    assert lower.fingerprint == upper.fingerprint


@pytest.mark.parametrize("epochs", [1, 2], ids=["streamed", "in order"])
def test_a_fraction_after_the_surveyed_rows_is_refused(epochs, tmp_path, monkeypatch):
    monkeypatch.setattr("sparseloom.config.defaults.HEAD_ROWS", 20)
    path = saved(tmp_path / "a", "label,c1,user\n" + "1,3,7\n0,4,8\n" * 20 + "1,2.5,9.0\n")
    with pytest.raises(sl.InputError, match=r'line 42: column "c1" has a fraction.*--numeric or --categorical'):
        train(path, model="lr", no_shuffle=True, epochs=epochs)
    assert len(train(path, model="lr", no_shuffle=True, epochs=epochs, categorical="c1").store["c1"]) == 3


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
    path = saved(tmp_path / "a", "label~item\n1~a\n0~b\n")
    with pytest.raises(sl.InputError, match=r"reads as one column.*--format"):
        train(path, **QUICK)


def test_a_title_may_be_a_column_s_name(tmp_path):
    titled, clean = (
        train(saved(tmp_path / "a", title + "click,item,tag\n" + ROWS), label="click", **QUICK)
        for title in ("Click\n", "")
    )
    assert titled.fingerprint == clean.fingerprint


def test_a_list_beyond_the_limit_is_a_bad_row_in_the_first_look_too(tmp_path, monkeypatch):
    monkeypatch.setattr("sparseloom.data.cells.ids.LONGEST_LIST", 5)
    with pytest.raises(sl.InputError, match=r'line 32: column "tag".*limit of 5 ids'):
        train(saved(tmp_path / "a", "label,item,tag\n" + ROWS + "1,1,a|b|c|d|e|f\n"), multi="tag", **QUICK)


AMOUNTS = [(n * 7919 % 200 - 80) * 1234.25 for n in range(200)]


def fingerprint_of(cells):
    return train({"label": [0, 1] * 100, "x": cells, "y": [1, 2] * 100}, publish_anyway=True, **QUICK).fingerprint


@pytest.mark.parametrize(
    ("positive", "negative", "marks"),
    [
        ("{}", "({})", ",."),
        ("${} ", "(${})", ",."),
        (" $ {} ", " $ ({})", ",."),
        ("{}", "{}-", ".,"),
        ("{}\N{NO-BREAK SPACE}€", "-{}\N{NO-BREAK SPACE}€", "\N{NARROW NO-BREAK SPACE},"),
        ("{} zł", "-{} zł", " ,"),
        ("CHF {}", "CHF -{}", "\N{RIGHT SINGLE QUOTATION MARK}."),
    ],
)
def test_amounts_as_spreadsheets_show_them_give_the_model_of_plain_ones(positive, negative, marks):
    digits = [f"{abs(amount):,.2f}".translate(str.maketrans(",.", marks)) for amount in AMOUNTS]
    cells = [(negative if amount < 0 else positive).format(text) for amount, text in zip(AMOUNTS, digits, strict=True)]
    assert fingerprint_of(cells) == fingerprint_of(AMOUNTS)


def test_amounts_that_are_all_in_parentheses_are_no_lists():
    losses = [abs(amount) + 1 for amount in AMOUNTS]
    assert fingerprint_of([f"({loss:,.2f})" for loss in losses]) == fingerprint_of([-loss for loss in losses])


@pytest.mark.parametrize("unit", ["", " €"])
def test_points_among_whole_numbers_may_mark_thousands(unit):
    with pytest.raises(sl.InputError, match="may mark thousands"):
        fingerprint_of([f"{n * 50:,}{unit}".replace(",", ".") for n in range(200)])
    assert fingerprint_of([f"{n / 8:g}{unit}" for n in range(200)]) == fingerprint_of([n / 8 for n in range(200)])
