"""Lanes of int32 for indices, stores of a tile's few lanes, masks that whole vectors do without, and padded rows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated
from hybrid.transforms.passes.padding import pad_rows
from hybrid.transforms.rewrites import SetKind
from tests.support.stages import canonical, interpreted, run_scheduled


def assert_same_in_vectors(source, *arrays, width=8):
    program = canonical(source, *arrays)
    scheduled = SetKind("j", LoopKind.VECTOR, width).apply(program)
    for found, wanted in zip(run_scheduled(scheduled, *arrays), interpreted(program, *arrays), strict=True):
        assert_array_equal(found, wanted)
    return scheduled


LIMITS = np.array([-(2**40), -(2**31), -1, 0, 5, 2**31 - 1, 2**31, 2**32 + 5, 2**62])


@pytest.mark.parametrize("scale", [1, -3, 2**27, 2**33])
def test_an_index_meets_any_int64_and_becomes_a_float(scale):
    source = f"""
def f(limits):
    y = output_tensor((len(limits), 19), "float64")
    for i in range(len(limits)):
        for j in range(19):
            y[i, j] = {scale} * j - i + (0.5 if {scale} * j < limits[i] else 0.25 if j == limits[i] else 0.0)
    return y
"""
    assert_same_in_vectors(source, LIMITS)


@pytest.mark.parametrize("fold", ["min", "max"])
def test_a_search_keeps_its_wide_start_unless_a_term_beats_it(fold):
    source = f"""
def f(limits, x):
    y = output_tensor(limits.shape, "int64")
    for i in range(len(limits)):
        at = limits[i]
        for j in range(19):
            if x[i, j] > 0:
                at = {fold}(at, j - 7)
        y[i] = at
    return y
"""
    x = np.random.default_rng(0).normal(size=(len(LIMITS), 19))
    for values in (x, -abs(x)):
        assert_same_in_vectors(source, LIMITS, values)


@pytest.mark.parametrize(("length", "dtype"), [(9, "int8"), (3, "bool"), (6, "float32"), (7, "float64")])
def test_a_short_tile_is_stored_and_nothing_beside_it(length, dtype):
    source = f"""
def f(x, y):
    for i in range(5):
        for j in range(min({length}, 4 * {length} + 1 - {length} * i)):
            y[i, j] = x[i, j]
"""
    assert_same_in_vectors(source, np.ones((5, 11), dtype), np.zeros((5, 11), dtype))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_branch_leaves_the_other_lanes_of_a_temporary_alone(dtype):
    source = """
def f(x):
    t = np.full(20, 9, x.dtype)
    for j in range(20):
        if x[j] > 2:
            t[j] += x[j]
            if j > 0:
                t[j] += x[j - 1]
    return t[::-1] + t
"""
    assert_same_in_vectors(source, np.random.default_rng(0).integers(0, 6, 20).astype(dtype))


def test_a_temporary_that_is_read_down_its_columns_is_padded():
    source = """
def f(x):
    t = np.exp(x)
    y = output_tensor(x.shape[::-1], x.dtype)
    for i in range(x.shape[1]):
        for j in range(x.shape[0]):
            y[i, j] = t[j, i] + t[0, i]
    return y
"""
    x = np.zeros((9, 256), "float32")
    x[::2, ::3] = -np.inf
    (temporary,) = (each for each in allocated(pad_rows(assert_same_in_vectors(source, x)).body) if each.shape)
    assert [extent.value for extent in temporary.shape] == [9, 272]
