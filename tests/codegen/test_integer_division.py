"""Vectors divide narrow integers as floats, which must be exact at the very ends of each dtype."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid


def quotients_and_remainders(x, y):
    return x // y, x % y


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int16", "int32", "uint32"])
def test_quotients_are_exact_just_beside_a_multiple(dtype):
    info, generator = np.iinfo(dtype), np.random.default_rng(0)
    ends = [info.min, info.min + 1, info.max - 1, info.max, info.max // 2, 1, 3, -1 if info.min else 7]
    y = np.repeat([*ends, *(generator.integers(info.min, info.max, 200) >> np.arange(200) % info.bits)], 8)
    y[y == 0] = 5
    multiples = np.resize(ends, len(y)) // y * y
    x = np.concatenate([np.resize(ends, len(y)), multiples - 1, multiples, multiples + 1]).astype(dtype)
    y = np.tile(y, 4).astype(dtype)
    with np.errstate(over="ignore"):
        wanted = quotients_and_remainders(x, y)
    for found, expected in zip(hybrid.kernel(quotients_and_remainders)(x, y), wanted, strict=True):
        assert_array_equal(found, expected)
