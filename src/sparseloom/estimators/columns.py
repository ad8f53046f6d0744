"""scikit-learn's `X` as the named columns that training reads."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.utils import check_array

from sparseloom.data.formats.arrow_types import flat_names
from sparseloom.data.options import Role
from sparseloom.data.profiling.column_names import name_words
from sparseloom.errors import InputError

SPARSE_COLUMN = "x"
"""The one feature that a sparse matrix is."""

_ROLE_OPTIONS = (*get_args(Role), "ignore", "fold", "counts")
_ROWS_JUDGED = 1 << 20


def checked(X: Any, estimator: Any) -> Any:
    """Return a pandas frame, an Arrow table, a two-dimensional array or a CSR matrix."""
    if hasattr(X, "iloc") and X.ndim == 2:
        return X
    if hasattr(X, "__arrow_c_stream__") and hasattr(X, "columns"):
        return pa.table(X)
    if isinstance(X, str | dict) or hasattr(X, "__fspath__"):
        raise InputError(f"X must be a frame, an array or a sparse matrix, not {type(X).__name__}. Use sl.train.")
    if isinstance(X, list | tuple):
        X = _from_lists(X)
    return check_array(
        X, accept_sparse="csr", dtype=None, ensure_all_finite="allow-nan", estimator=estimator, input_name="X"
    )


def _from_lists(rows: Sequence[Any]) -> Any:
    """Return lists as an array. NumPy alone would round ids that stand beside fractions."""
    objects = np.array(rows, dtype=object)
    has_large_ids = any(isinstance(value, int) and abs(value) > 2**53 for value in objects.flat)
    return objects if has_large_ids else rows


def names_in(X: Any) -> list[str] | None:
    """Return the names of a checked X's columns, if they are all text."""
    names = list(X.column_names if isinstance(X, pa.Table) else getattr(X, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


@dataclass(frozen=True)
class Columns:
    """How the X of a fit was read, so that each later X is read alike. Columns go by their positions."""

    names: list[str]
    """X's own, or x0, x1 and so on."""
    are_named: bool
    is_sparse: bool

    @classmethod
    def of(cls, X: Any) -> Self:
        if not X.shape[0] or not X.shape[1]:
            raise InputError(f"X must have at least one row and one column, not the shape {tuple(X.shape)}.")
        if sparse.issparse(X):
            return cls([SPARSE_COLUMN], are_named=False, is_sparse=True)
        names = names_in(X)
        if names and len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise InputError(f'X must have distinct column names, and has "{repeated}" twice.')
        return cls(names or [f"x{index}" for index in range(X.shape[1])], are_named=bool(names), is_sparse=False)

    def table(self, X: Any) -> dict[str, Any]:
        """Return a checked X, which has as many columns as the fit's had, as a table in memory."""
        if self.is_sparse:
            return {SPARSE_COLUMN: _weighted_ids(X)}
        names = names_in(X)
        if self.are_named and names and names != self.names:
            raise InputError(f"X must have the columns that fit had, in their order: {self.names}. It has {names}.")
        if isinstance(X, pa.Table):
            return dict(zip(self.names, X.columns, strict=True))
        if hasattr(X, "iloc"):
            return {name: _dense(X.iloc[:, index]) for index, name in enumerate(self.names)}
        array = X.toarray() if sparse.issparse(X) else X
        return dict(zip(self.names, array.T, strict=True))

    def spare_name(self, name: str) -> str:
        """Return a name that no column has, in any case of letters."""
        taken = {name.casefold() for name in self.names}
        while name in taken:
            name += "_"
        return name

    def with_roles(self, options: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
        """Return the options of `train` with names in place of positions, and with what X's form says of the roles."""
        options = dict(options)
        for option in ("features", *_ROLE_OPTIONS):
            if option in options:
                options[option] = self._named(option, options[option])
        if self.is_sparse:
            return options | {"weighted": [SPARSE_COLUMN]}

        if "join" not in options:  # All of X is meant, even a column that is called y or click.
            options.setdefault("features", [name for key, cells in table.items() for name in _leaves(key, cells)])
        if "config" not in options:
            options["numeric"] = [*options.get("numeric", ()), *self._quantities(options, table)]
        return options

    def _quantities(self, options: dict[str, Any], table: dict[str, Any]) -> list[str]:
        """Return the features that can only be quantities, of those that no option and no name says anything of."""
        decided = {name for option in _ROLE_OPTIONS for name in options.get(option, ())}
        decided |= {name.partition(":")[0] for name in options.get("sequence", ())}
        decided |= {name.partition(":")[2] for name in options.get("sequence", ())}
        decided |= {*options.get("columns", ()), options.get("time")}
        undecided = [name for name in options.get("features", table) if name in table and name not in decided]
        return [name for name in undecided if name_words(name)[-1:] != ["id"] and _cannot_be_ids(table[name])]

    def _named(self, option: str, columns: Any) -> list[str]:
        if self.is_sparse:
            raise InputError(f"{option} names columns, but a sparse X is one feature of weighted ids. Leave it out.")
        if isinstance(columns, str):
            columns = [columns] if columns in self.names else [name.strip() for name in columns.split(",")]
        names = []
        for column in columns if np.iterable(columns) else [columns]:
            is_position = isinstance(column, numbers.Integral) and not isinstance(column, bool)
            if is_position and -len(self.names) <= int(column) < len(self.names):
                names.append(self.names[int(column)])
            elif isinstance(column, str):
                names.append(str(column))
            else:
                raise InputError(f"{option} must list names, or positions below {len(self.names)}, not {column!r}.")
        return names


def _dense(column: Any) -> Any:
    """Return a pandas column that Arrow can read."""
    return column.sparse.to_dense() if type(column.dtype).__name__ == "SparseDtype" else column


def _leaves(name: str, cells: Any) -> list[str]:
    """Return the features that a column holds: itself, or a struct's fields."""
    return flat_names([pa.field(name, cells.type)]) if isinstance(cells, pa.ChunkedArray) else [name]


def _cannot_be_ids(cells: Any) -> bool:
    """Tell numbers that can't be ids: those with a fraction, and floats so large that they have lost digits."""
    if isinstance(cells, pa.ChunkedArray):
        if not pa.types.is_floating(cells.type):
            return False
        cells = cells.drop_null()
    elif cells.dtype.kind != "f":
        return False
    values = np.asarray(cells.dropna() if hasattr(cells, "dropna") else cells)
    values = values[:: len(values) // _ROWS_JUDGED + 1]
    values = values[~np.isnan(values)]
    is_exact = np.abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    return not (is_exact & (values == np.floor(values))).all()


def _weighted_ids(X: Any) -> pa.Array:
    """Return each row as a list of its columns' numbers and their values. Zeros and NaNs are left out."""
    values = X if sparse.issparse(X) else np.asarray(X, np.float64)
    matrix = sparse.csr_array(values, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.data[np.isnan(matrix.data)] = 0
    matrix.eliminate_zeros()
    pairs = pa.StructArray.from_arrays([pa.array(matrix.indices), pa.array(matrix.data)], ["id", "weight"])
    return pa.LargeListArray.from_arrays(matrix.indptr.astype(np.int64), pairs)
