"""A job, as the configs that each part of training takes."""

import pytest

import sparseloom as sl
from sparseloom.config.job import Job
from sparseloom.config.resolved import CountedColumn, InputConfig

ADAGRAD = {"name": "adagrad", "lr": 0.1}


def inputs_of(columns, **settings):
    return InputConfig.of(Job.of({"columns": columns, "optimizer": ADAGRAD, "dim": 8, **settings}))


def test_only_a_model_that_takes_sequences_gets_them_padded():
    columns = {"user": {}, "item": {}, "history": {"role": "sequence", "table": "item", "length": 50}}
    padded = inputs_of(columns, model="din")
    assert padded.table_of == {"user": "user", "item": "item", "history": "item"}
    assert padded.shapes == {"user": (8,), "item": (8,), "history": (50, 8)}
    assert inputs_of(columns, model="fm").shapes["history"] == (8,)


def test_counts_and_wide_weights_follow_the_datas_columns():
    columns = {"user": {}, "item": {"max_rows": 9}}
    inputs = inputs_of(columns, model="wide-deep", wide_optimizer={"name": "ftrl"}, counts="item")
    assert inputs.columns == ("user", "item", "item:show", "item:rate")
    assert inputs.counted == (CountedColumn(field=1, table="item"),)
    assert list(inputs.shapes) == [*inputs.columns, *(f"{name}:wide" for name in inputs.columns)]
    assert (inputs.tables["item:wide"].dim, inputs.tables["item:wide"].max_rows) == (1, 9)


@pytest.mark.parametrize(("key", "one", "other"), [("dim", 4, 6), ("l2", 0.0, 0.5), ("admit_after", 2, 3)])
def test_columns_that_share_a_table_share_its_settings(key, one, other):
    inputs = inputs_of({"a": {}, "b": {"table": "a", key: one}})
    assert getattr(inputs.tables["a"], key) == one
    with pytest.raises(sl.InputError, match=f'share the table "a" need one {key}'):
        inputs_of({"a": {key: other}, "b": {"table": "a", key: one}})
