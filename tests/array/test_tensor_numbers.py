"""Python's numbers and updates in place are taken or refused as NumPy 2 takes or refuses them."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid import Tensor, ops
from tests.support.interpreting import interpreting

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def assert_as_numpy(function, x, numpy_function=None):
    try:
        with np.errstate(all="ignore"):
            expected = (numpy_function or function)(x.copy())
    except (OverflowError, TypeError) as error:
        with pytest.raises(OverflowError if isinstance(error, OverflowError) else (TypeError, hybrid.ShapeError)):
            function(Tensor(x.copy()))
    else:
        with interpreting():
            assert_array_equal(function(Tensor(x.copy())), expected)


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_operators(name):
    function = getattr(operator, f"__{name}__")
    for dtype, numbers in [("uint8", [255, 256, -1]), ("int64", [2**63]), ("uint64", [2**64 - 1, 2**64])]:
        for number in numbers:
            assert_as_numpy(lambda x, number=number: function(x, number), np.array([1, 2], dtype))
            assert_as_numpy(lambda x, number=number: function(number, x), np.array([1, 2], dtype))


@pytest.mark.parametrize("name", [*ARITHMETIC, "matmul"])
def test_augmented_assignment(name):
    function, x = getattr(operator, f"i{name}"), np.uint8([[1, 2], [3, 4]])
    for other in [x, x.astype("int8"), x.astype("float32"), *([] if name == "matmul" else [2, 300, 0.5])]:
        assert_as_numpy(lambda x, other=other: function(x, other), x)


def assigned(x, key, value):
    x[key] = value
    return x


@pytest.mark.parametrize("number", [127, 128, -129, 2**70])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ops.maximum, np.maximum),
        (ops.fmod, np.fmod),
        (lambda x, n: ops.select(x > 1, x, n), lambda x, n: np.where(x > 1, x, np.int8(n))),
        (lambda x, n: ops.clip(x, -abs(n), abs(n)), lambda x, n: np.clip(x, -abs(n), abs(n))),
        (lambda x, n: ops.full(2, n, x.dtype), lambda x, n: np.full(2, n, x.dtype)),
        (lambda x, n: ops.cast(n, x.dtype), lambda x, n: np.int8(n)),
        (lambda x, n: Tensor([1, n], x.dtype), lambda x, n: np.array([1, n], x.dtype)),
        (ops.assign_sub, operator.isub),
        (lambda x, n: assigned(x, 0, n),) * 2,
        (lambda x, n: assigned(x, ..., [1, n]),) * 2,
        (lambda x, n: assigned(x, x > 1, n),) * 2,
    ],
)
def test_functions(ours, theirs, number):
    assert_as_numpy(lambda x: ours(x, number), np.int8([1, 2]), lambda x: theirs(x, number))


@pytest.mark.parametrize("value", [0.5, [0.5], np.int8([1]), np.uint16([1]), True])
def test_assign_add(value):
    assert_as_numpy(lambda x: ops.assign_add(x, value), np.uint8([1]), lambda x: operator.iadd(x, value))


@pytest.mark.parametrize("transform", [hybrid.jit, hybrid.grad])
def test_under_transformations(transform):
    with pytest.raises(OverflowError, match="300"):
        transform(lambda x, counts: (x * (counts + 300)).sum())(np.ones(1), np.uint8([1]))
    with pytest.raises(TypeError, match="float64, so it cannot be put in place"):
        transform(lambda x, counts: (x * operator.itruediv(counts, 2)).sum())(np.ones(1), np.uint8([1]))


def test_a_list_of_floats_is_not_rounded_on_its_way_to_float64():
    x = Tensor(np.ones(1))
    with interpreting():
        assert (x * [0.1]).tolist() == ops.concat([x[:0], [0.1]]).tolist() == [(x @ [0.1]).item()] == [0.1]
        assert ops.cast([0.1], "float64").tolist() == [0.1]


def test_a_python_operator_returns_an_int_that_does_not_fit():
    with pytest.raises(OverflowError):
        ops.Custom(lambda x: 300, lambda shape: (), lambda dtype: dtype, "pyfunc")(np.uint8([1]))
