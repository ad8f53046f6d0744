"""`sl.Classifier` and `sl.Regressor`."""

import numbers
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from sparseloom import api
from sparseloom.arrays import Array
from sparseloom.config.about import Group
from sparseloom.config.job import SETTINGS, keyword_of, keywords_of
from sparseloom.errors import InputError, choices, missing_extra
from sparseloom.fs import files
from sparseloom.inference.model import scorer_of
from sparseloom.kernels import parallel
from sparseloom.models.catalog import BUILT_IN, ModelFn

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_array, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

    from sparseloom.estimators import columns
except ImportError:
    raise missing_extra("sl.Classifier or sl.Regressor", "sklearn") from None

_MOST_ROWS_ON_ONE_THREAD = 4096
"""A step on so few is over before another thread has woken."""
_ELSEWHERE = {
    "out": "Each fit starts afresh. To keep one, call model_.save(folder).",
    "valid": "Give it to fit, as valid=(X, y).",
    "weight": "Give sample_weight to fit.",
    **dict.fromkeys(("label", "labels", "task", "positive"), "The label is the y that fit is given."),
    **dict.fromkeys(keywords_of(Group.DAYS), "To train day by day, use sl.train."),
}
"""The options of `train` that an estimator doesn't take, with what to do."""
_OPTIONS = sorted({*map(keyword_of, SETTINGS), "shuffle", "callbacks", "config", "quiet"} - _ELSEWHERE.keys())


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """All that doesn't depend on the kind of label."""

    _task: str

    def __init__(
        self,
        model: str | ModelFn | None = None,
        *,
        dim: int | None = None,
        hidden: Any = None,
        lr: float | None = None,
        l2: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        categorical: Any = None,
        numeric: Any = None,
        random_state: Any = None,
        **options: Any,
    ) -> None:
        self.model = model
        self.dim = dim
        self.hidden = hidden
        self.lr = lr
        self.l2 = l2
        self.epochs = epochs
        self.batch_size = batch_size
        self.categorical = categorical
        self.numeric = numeric
        self.random_state = random_state
        self._options = options

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, with the further options that were given."""
        return {**super().get_params(deep), **self._options}

    def set_params(self, **params: Any) -> Self:
        """Set parameters, which may be any options of `sl.train`, and return the estimator. `fit` checks them."""
        declared = super().get_params(deep=False)
        further = {name: value for name, value in params.items() if name not in declared}
        super().set_params(**{name: value for name, value in params.items() if name in declared})
        self._options = self._options | further
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, valid: tuple[Any, ...] | None = None) -> Self:
        """Train a new model, which becomes `model_`, and return the estimator.

        Args:
            X: A pandas, Polars or Arrow table, an array or a sparse matrix: [examples, features].
            y: [examples].
            sample_weight: [examples], each at least 0.
            valid: `(X, y)` or `(X, y, sample_weight)` to stop early by, in place of a share of the examples.
        """
        options = self._train_options()
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if valid is not None and not (isinstance(valid, tuple) and len(valid) in (2, 3)):
            raise InputError("valid must be a tuple: (X, y) or (X, y, sample_weight).")
        self.__dict__.pop("model_", None)  # A fit that fails must not leave the old model with the new columns.

        X = columns.checked(X, self)
        self._columns = columns.Columns.of(X)
        table = self._table(X, reset=True)
        options = self._columns.with_roles(options, table)

        options["label"] = [self._columns.spare_name("y")]
        if sample_weight is not None or len(valid or ()) == 3:
            options["weight"] = self._columns.spare_name("sample_weight")
        table |= self._targets(options, X.shape[0], y, sample_weight, reset=True)
        if valid is not None:
            valid_X, valid_y, valid_weight = (*valid, None)[:3]
            valid_X = columns.checked(valid_X, self)
            options["valid"] = self._table(valid_X, reset=False)
            options["valid"] |= self._targets(options, valid_X.shape[0], valid_y, valid_weight, reset=False)

        with parallel.limit(1 if X.shape[0] <= _MOST_ROWS_ON_ONE_THREAD else None):
            self.model_ = api.train(table, task=self._task, **options)
        is_built_in = self.model is None or (isinstance(self.model, str) and self.model in BUILT_IN)
        self._own_model = None if is_built_in else self.model
        self._threads = options.get("threads")
        return self

    def _train_options(self) -> dict[str, Any]:
        _check_options(self._options)
        options = {name: value for name, value in self.get_params(deep=False).items() if value is not None}
        random_state = options.pop("random_state", None)
        if random_state is not None:
            if "seed" in options:
                raise InputError("random_state and seed are the same setting. Give one of them.")
            is_seed = isinstance(random_state, numbers.Integral)
            options["seed"] = int(random_state if is_seed else check_random_state(random_state).randint(2**31))
        # Nothing is published here, and a search needs a bad model's score as much as a good one's.
        return {"quiet": True, "publish_anyway": not options.get("require"), **options}

    def _table(self, X: Any, reset: bool) -> dict[str, Any]:
        validate_data(self, X, reset=reset, skip_check_array=True)
        return self._columns.table(X)

    def _targets(self, options: dict[str, Any], size: int, y: Any, weights: Any, reset: bool) -> dict[str, Array]:
        """Return the columns of the label and of any weight."""
        y = column_or_1d(y, warn=True)
        if len(y) != size:
            raise InputError(f"y must have a value for each of the {size:,} rows of X, not {len(y):,}.")
        labels = self._encode(y, reset)
        if "weight" not in options:
            return {options["label"][0]: labels}
        weights = _checked_weights(weights, size)
        if reset and self._task == "binary" and len(np.unique(labels[weights > 0])) == 1:
            raise InputError("sample_weight must leave two classes, and is 0 for all rows but those of one class.")
        return {options["label"][0]: labels, options["weight"]: weights}

    def _encode(self, y: Array, reset: bool) -> Array:
        raise NotImplementedError

    def _predictions(self, X: Any) -> Array:
        check_is_fitted(self)
        table = self._table(columns.checked(X, self), reset=False)
        return self.model_.predict(table).astype(np.float64)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Put the bytes of the files that `Model.save` writes in the model's place."""
        state = dict(super().__getstate__())
        if "model_" in state:
            with tempfile.TemporaryDirectory(prefix="sparseloom-") as folder, files.not_durable(folder):
                self.model_.save(folder)
                paths = [path for path in Path(folder).rglob("*") if path.is_file()]
                state["model_"] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" not in state:
            return
        with tempfile.TemporaryDirectory(prefix="sparseloom-") as folder:
            for name, content in state["model_"].items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            self.model_ = api.load(folder, model=self._own_model, threads=self._threads)
            scorer_of(self.model_).load()


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn classifier of two classes, which may be numbers, text or truth values.

    It needs the extra `sklearn`. A parameter that is None is chosen from the data, as by `sl.train`.

    Args:
        model: A built-in model's name, or a function that makes your own.
        dim: The weights in a row.
        hidden: The sizes of the model's layers.
        lr: The tables' learning rate.
        l2: Each example's penalty on the rows that it uses.
        epochs: How many times to train on each example. By default, some are held out to stop by.
        batch_size: The examples in a step.
        categorical: The names or positions of columns to read as ids.
        numeric: Those to read as quantities.
        random_state: The seed, or a `RandomState` to draw it from. None is 0, so every fit repeats.
        **options: Further options of `sl.train`, such as `optimizer`, `threads` or `quiet=False`.

    Attributes:
        model_: The trained `sl.Model`.
        classes_: The two classes, sorted. The model predicts the second.

    Example:
        classifier = sl.Classifier(model="fm").fit(frame.drop(columns="click"), frame["click"])
        probabilities = classifier.predict_proba(new)[:, 1]
    """

    _task = "binary"

    def predict_proba(self, X: Any) -> Array:
        """Return the probabilities of the `classes_`, [examples, 2]."""
        positive = self._predictions(X)
        return np.column_stack([1 - positive, positive])

    def predict(self, X: Any) -> Array:
        """Return each example's likelier class."""
        is_positive = self._predictions(X) > 0.5
        return np.asarray(self.classes_[is_positive.astype(np.intp)])

    def _encode(self, y: Array, reset: bool) -> Array:
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        if y.dtype == object and not isinstance(y[0], str):  # As pandas' nullable columns give.
            y = np.array(y.tolist())
        check_classification_targets(y)
        if reset:
            self.classes_ = _two_classes(y)
        elif not np.isin(y, self.classes_).all():
            raise InputError(f"The y of valid must have only the classes {self.classes_.tolist()}.")
        return np.asarray(y == self.classes_[1], np.int8)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn regressor, trained by squared error. Its parameters are those of `sl.Classifier`.

    Example:
        ratings = sl.Regressor(model="fm").fit(frame[["user", "movie"]], frame["rating"]).predict(new)
    """

    _task = "regression"

    def predict(self, X: Any) -> Array:
        """Return each example's value."""
        return self._predictions(X)

    def _encode(self, y: Array, reset: bool) -> Array:
        return np.asarray(check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"))


def _check_options(options: dict[str, Any]) -> None:
    for name in options:
        if name in _ELSEWHERE:
            raise InputError(f'An estimator has no parameter "{name}". {_ELSEWHERE[name]}')
        if name not in _OPTIONS:
            raise InputError(f'Invalid parameter "{name}". {choices(name, _OPTIONS)}')


def _two_classes(y: Array) -> Array:
    classes = np.unique(y)
    if len(classes) == 1:
        raise InputError(f"y must have two classes, and has only one class: {classes.tolist()[0]!r}.")
    if len(classes) > 2:
        raise InputError(
            f"Only binary classification is supported. y has {len(classes):,} classes, so wrap the classifier in "
            "sklearn.multiclass.OneVsRestClassifier."
        )
    return classes


def _checked_weights(weights: Any, size: int) -> Array:
    if weights is None:
        return np.ones(size)
    if isinstance(weights, numbers.Real):
        weights = np.full(size, weights)
    array = np.asarray(check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight"))
    if array.shape != (size,):
        raise InputError(f"sample_weight must have the shape ({size},), not {array.shape}.")
    if (array < 0).any() or not array.any():
        raise InputError("sample_weight must have no negative weight, and at least one weight above zero.")
    return array
