"""`sl.Classifier` and `sl.Regressor`, with scikit-learn itself."""

import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.utils.estimator_checks import check_estimator
from support import assert_same_bits, click_table, train

import sparseloom as sl
from sparseloom.inference.model import scorer_of

_BATCHES_DIFFER = "Repeating a row changes the shuffled batches and the bucket edges, and weighting it doesn't."
EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": _BATCHES_DIFFER,
    "check_sample_weight_equivalence_on_sparse_data": _BATCHES_DIFFER,
}


@pytest.fixture(scope="module")
def table():
    return click_table(2000)


@pytest.fixture(scope="module")
def X(table):
    return table.drop_columns("click").to_pandas()


@pytest.fixture(scope="module")
def y(table):
    return table["click"].to_numpy()


def classifier(**options):
    return sl.Classifier(**{"model": "fm", "epochs": 3, **options})


def roles(estimator):
    return {feature.name: feature.role for feature in scorer_of(estimator.model_).schema.features}


@pytest.mark.parametrize("kind", ["Classifier", "Regressor"])
def test_scikit_learns_own_checks(kind):
    results = check_estimator(getattr(sl, kind)(), expected_failed_checks=EXCEPTIONS, on_skip=None, on_fail=None)
    assert [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"] == []
    assert {each["check_name"] for each in results if each["status"] == "xfail"} == set(EXCEPTIONS)
    assert sum(each["status"] == "passed" for each in results) > 40


def test_any_frame_gives_the_model_that_train_does(table, X, y):
    expected = train(table, epochs=3).predict(table)
    arrow = table.drop_columns("click")
    for frame in (X, arrow, pl.from_arrow(arrow)):
        fitted = classifier().fit(frame, y)
        assert_same_bits(fitted.predict_proba(frame)[:, 1].astype(np.float32), expected)
        with pytest.raises(ValueError, match="order"):
            fitted.predict(X[X.columns[::-1]] if frame is X else frame.select(list(X.columns[::-1])))


def test_classes_of_any_type_come_back_as_they_were_given(X, y):
    expected = classifier().fit(X, y).predict(X)
    words = np.array(["no", "yes"])
    for labels in (words, np.array([False, True]), np.array([-1, 7])):
        for holder in (np.asarray, list, pd.Series, pd.Categorical, pd.array, pl.Series, pa.array):
            fitted = classifier().fit(X, holder(labels[y].tolist()))
            assert fitted.classes_.tolist() == labels.tolist()
        assert fitted.predict(X).tolist() == labels[expected].tolist()


def test_unnamed_whole_numbers_are_ids_and_in_doubt_quantities_too(y):
    rng = np.random.default_rng(0)
    array = np.column_stack([rng.integers(20, size=2000), rng.random(2000), rng.integers(10**6, size=2000)])
    expected = {"x0": "categorical", "x1": "numeric", "x2": "categorical", "x2:buckets": "numeric"}
    assert roles(classifier().fit(array, y)) == roles(classifier().fit(pd.DataFrame(array), y)) == expected
    assert roles(classifier(numeric=[0], categorical=[-1], ignore="x1").fit(array, y)) == {
        "x0": "numeric",
        "x2": "categorical",
    }


def test_named_whole_numbers_go_by_their_names_and_types():
    values = np.random.default_rng(0).integers(5000, size=2000)
    frame = pd.DataFrame({"price": pd.array(values), "user_id": values, "kind": pd.Categorical(values)})
    for holder in (pd.DataFrame, pa.table):
        fitted = classifier().fit(holder(frame[:1500]), values[:1500] > 2500)
        assert roles(fitted) == {"price": "numeric", "user_id": "categorical", "kind": "categorical"}
        assert fitted.score(frame[1500:], values[1500:] > 2500) > 0.9


def test_every_column_of_a_frame_is_a_feature_whatever_its_name(X, y):
    renamed = X.set_axis(["y", "click", "sample_weight", "a,b"], axis=1)
    assert list(roles(classifier().fit(renamed, y, sample_weight=np.ones(len(y))))) == list(renamed.columns)


def test_a_sparse_matrix_reads_alike_in_any_form(X, y):
    matrix = OneHotEncoder().fit_transform(X[["user", "item"]])
    fitted = classifier(model="lr").fit(matrix, y)
    expected = fitted.predict_proba(matrix)
    assert roc_auc_score(y, expected[:, 1]) > 0.75
    halves = sparse.csr_array((matrix.data.repeat(2) / 2, matrix.indices.repeat(2), 2 * matrix.indptr), matrix.shape)
    for form in (matrix.tocsc(), sparse.coo_array(matrix), matrix.toarray(), halves):
        assert_same_bits(fitted.predict_proba(form), expected)


def test_weights_move_the_predictions_to_the_weighted_mean():
    X = np.zeros((400, 1), int)
    y = np.tile([0, 1], 200)
    weights = np.where(y, 3.0, 1.0)
    assert classifier().fit(X, y, weights).predict_proba(X)[0, 1] == pytest.approx(0.75, abs=0.03)
    assert sl.Regressor("fm").fit(X, 100 * y, weights, valid=(X, 100 * y, weights)).predict(X)[0] == pytest.approx(
        75, abs=3
    )


def test_pipelines_searches_and_calibration(X, y):
    pipeline = make_pipeline(OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), classifier())
    assert cross_val_score(pipeline, X[["user", "item"]], y, cv=2, scoring="roc_auc").min() > 0.65

    grid = {"lr": [1e-6, 0.1], "optimizer": ["adagrad"]}
    search = GridSearchCV(classifier(model="lr"), grid, cv=2, scoring="neg_log_loss", n_jobs=2).fit(X, y)
    assert search.best_params_["lr"] == 0.1
    assert search.best_score_ == cross_val_score(search.best_estimator_, X, y, cv=2, scoring="neg_log_loss").mean()

    calibrated = CalibratedClassifierCV(classifier(), cv=2).fit(X, y)
    assert roc_auc_score(y, calibrated.predict_proba(X)[:, 1]) > 0.75


def test_pickles_and_clones(X, y, tmp_path):
    fitted = classifier(optimizer="adam", random_state=3).fit(X, y)
    joblib.dump(fitted, tmp_path / "model.joblib")
    for copy in (pickle.loads(pickle.dumps(fitted)), joblib.load(tmp_path / "model.joblib"), clone(fitted).fit(X, y)):
        assert copy.get_params() == fitted.get_params()
        assert_same_bits(copy.predict_proba(X), fitted.predict_proba(X))
    assert clone(fitted).set_params(random_state=4).fit(X, y).model_.fingerprint != fitted.model_.fingerprint


def test_wrong_arguments_are_named(X, y):
    calls = {
        'mean "optimizer"': lambda: classifier(optimiser="adam").fit(X, y),
        'mean "dense_lr"': lambda: classifier().set_params(dense_l=1).fit(X, y),
        "model_.save": lambda: classifier(out="run").fit(X, y),
        "random_state and seed": lambda: classifier(seed=1, random_state=1).fit(X, y),
        "2,000 rows of X, not 5": lambda: classifier().fit(X, y[:5]),
        "OneVsRest": lambda: classifier().fit(X, np.arange(len(y)) % 3),
        r"sample_weight must have the shape \(2000,\)": lambda: classifier().fit(X, y, np.ones(3)),
        "no negative weight": lambda: classifier().fit(X, y, -np.ones(len(y))),
        "positions below 4": lambda: classifier(numeric=[4]).fit(X, y),
        "sparse X": lambda: classifier(numeric=[0]).fit(sparse.eye(len(y)), y),
        "valid must": lambda: classifier().fit(X, y, valid=X),
        "y of valid": lambda: classifier().fit(X, y, valid=(X, y + 1)),
        "X must be a frame": lambda: classifier().fit("clicks.csv", y),
    }
    for message, call in calls.items():
        with pytest.raises(sl.InputError, match=message):
            call()
