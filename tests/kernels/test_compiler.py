"""The lean compiler gives what Numba's own does, and leaves the process as it found it."""

import gc

import numba
import numpy as np
import pytest
from numba.core import errors

from sparseloom.kernels import jit


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def arithmetic(a, b):
    total = a
    total += b
    total *= 3
    return total, a - b, a / b, a // b, a % b, a**2, a**-1.0, a < b, a == b, min(a, b), abs(b), np.float32(a) * b


def bitwise(a, b):
    mixed = a
    mixed ^= b
    return mixed, a & b, a | 1, a << 3, a >> 1, ~a, a > 0 and b > 0


@pytest.mark.parametrize(
    ("function", "pairs"),
    [
        (arithmetic, [(-7, 2), (np.uint64(2**63 + 1), 3), (np.float32(0.1), np.float32(-3)), (np.uint8(200), 0.0)]),
        (bitwise, [(-7, 2), (np.uint64(2**63 + 1), np.uint32(3)), (True, np.int8(-1))]),
    ],
)
def test_scalars_have_numbas_own_types_and_values(function, pairs):
    theirs = numba.njit(error_model="numpy")(function)
    ours = jit.kernel(function)
    for pair in pairs:
        assert repr(ours(*pair)) == repr(theirs(*pair))
    assert [str(each) for each in ours.nopython_signatures] == [str(each) for each in theirs.nopython_signatures]


@jit.inline
def show(value):
    print("value", value)


def test_an_inlined_function_can_print_whether_its_kernel_is_new_or_loaded(capsys):
    for number in range(2):

        def show_next(value):
            show(value + 1)

        kernel = jit.kernel(show_next)
        kernel(number)
        assert len(kernel.stats.cache_hits) == number
    assert capsys.readouterr().out == "value 1\nvalue 2\n"


def test_python_cannot_call_an_inlined_function():
    with pytest.raises(TypeError, match="not callable"):
        show(1)


def test_the_collector_and_numbas_colors_are_put_back_even_after_an_error():
    colors = errors.termcolor()
    for collects in (False, True):
        kernel = jit.kernel(lambda values: values.no_such_attribute)
        (gc.enable if collects else gc.disable)()
        with pytest.raises(errors.TypingError, match="no_such_attribute"):
            kernel(1)
        assert gc.isenabled() == collects
        assert errors.termcolor() is colors
