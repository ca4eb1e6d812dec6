"""The backward passes of dynamic programmes, and of loops whose lengths are data."""

import numpy as np
import pytest

from hybrid.ir.traversal import loops_in
from tests.support.differences import Call, applied, check_gradients
from tests.support.stages import translated


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def call_of(function, *args):
    return Call(translated(function, *args), args)


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [("i", "i + 4", False), ("7 - i", "3 - i", False), ("2 * i", "2 * i + 1", False), ("i", "i + 3", True)],
)
def test_only_slices_that_overlap_become_a_gather(first, second, overlap):
    source = f"""
def f(x):
    y = output_tensor((4,), x.dtype)
    for i in range(4):
        y[i] = sin(x[{first}] * x[{second}])
    return y
"""
    program = check_gradients(call_of(source, normal(8))).program
    assert any(loop.name.startswith("element") for loop in loops_in(program.body)) == overlap


def test_logaddexp_at_infinities():
    a, b = [-np.inf, np.inf, -np.inf, np.inf, 1e300, np.nan, np.nan], [-np.inf, np.inf, 0, 0, 1e300, 0, 0]
    gradients = applied("logaddexp", a, b).gradients([1, 1, 1, 1, 1, 1, 0])
    np.testing.assert_array_equal(gradients, [[0.5, 0.5, 0, 1, 0.5, np.nan, 0], [0.5, 0.5, 1, 0, 0.5, np.nan, 0]])
