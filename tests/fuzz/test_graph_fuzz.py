"""Random graphs give the same answer fused, unfused and eagerly.

HYBRID_FUZZ_CASES sets how many kernels the other fuzzers try; a graph is many kernels, so this tries a tenth as many.
HYBRID_FUZZ_SEED is the first seed. A test's id is its seed.
"""

import os
import random

import ml_dtypes
import numpy as np
import pytest

import hybrid
from hybrid import Tensor, ops
from hybrid.runtime import host
from tests.support import graph_kernels as k
from tests.support.stages import TINY

FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + max(1, int(os.environ.get("HYBRID_FUZZ_CASES", "40")) // 10))
DTYPES = ("float32", "float32", "float32", "float64", "float16", ml_dtypes.bfloat16)
strictly_scaled = hybrid.kernel(k.scaled, strict=True)


def total(x, axis):
    """Whole numbers add up alike in any order, so that every graph can be compared to the bit."""
    return ops.round(x.clip(-8.0, 8.0)).sum(axis, keep_dims=True)


def product(x, y):
    return ops.round(x.clip(-4.0, 4.0)) @ ops.round(y.clip(-4.0, 4.0)).T


def look_up(x, y):
    return k.gather(x, abs(y[:, 0]).clip(0.0, x.shape[0] - 1.0).astype("int32"))


# Each takes two matrices, of which the second broadcasts to the first, and a source of choices.
STEPS = [
    lambda x, y, r: x + y,
    lambda x, y, r: x * y,
    lambda x, y, r: x * y - x,
    lambda x, y, r: ops.maximum(x, y) * r.choice((0.3, 2, -1.5)),
    lambda x, y, r: ops.where(x > y, x, y.astype(x.dtype) * 0.7),
    lambda x, y, r: ops.tanh(x),
    lambda x, y, r: k.smooth(x),
    lambda x, y, r: k.bump(x),
    lambda x, y, r: strictly_scaled(x, 0.1),
    lambda x, y, r: x.astype(r.choice(DTYPES)),
    lambda x, y, r: total(x, r.choice((0, 1, 1, None))),
    lambda x, y, r: x - x.max(r.choice((0, 1, 1, None)), keep_dims=True),
    lambda x, y, r: x.argmin(1, keepdims=True).astype(x.dtype) + y,
    lambda x, y, r: x + k.column_sum(ops.round(x.clip(-2.0, 2.0))),
    lambda x, y, r: product(x, y) if x.shape[1] == y.shape[1] else x,
    lambda x, y, r: x.T,
    lambda x, y, r: x.reshape(r.choice([x.shape[::-1], (1, -1), (-1, 1)]) if x.size < 200 else x.shape[::-1]),
    lambda x, y, r: x[r.choice([slice(1, None), slice(None, None, 2), slice(None, None, -1)])] if len(x) > 1 else x,
    lambda x, y, r: k.stencil(x) if min(x.shape) > 2 else x,
    lambda x, y, r: k.jacobi(k.jacobi(x) if r.random() < 0.5 else x) if min(x.shape) > 2 else x,
    lambda x, y, r: k.clamped(x),
    lambda x, y, r: k.running_sum(ops.round(x.clip(-8.0, 8.0))),
    lambda x, y, r: r.choice(k.sum_and_difference(x)),
    lambda x, y, r: look_up(x, y),
    lambda x, y, r: k.add_into(x, k.bump(x)),
]


def random_graph(seed):
    def graph(*inputs):
        choices, values = random.Random(seed), list(inputs)
        for _ in range(choices.randint(3, 9)):
            x = choices.choice(values[-2:] if choices.random() < 0.8 else values)
            fitting = [y for y in values if all(n in (1, m) for n, m in zip(y.shape, x.shape, strict=True))]
            y = choices.choice([y for y in fitting if {x.dtype.name, y.dtype.name} != {"float16", "bfloat16"}])
            values.append(choices.choice(STEPS)(x, y, choices))
        return values[-1], *choices.sample(values, choices.choice((0, 0, 1, 2)))

    return graph


def inputs_for(seed, extra_rows=0):
    choices = random.Random(-seed)
    shape = choices.choice((1, 2, 7, 19, 37, 70)) + extra_rows, choices.choice((1, 3, 16, 33, 67))
    x, y, row = (k.sample(*each, dtype=choices.choice(DTYPES)) * 2 for each in (shape, shape[::-1], (1, shape[1])))
    return [Tensor(array) for array in (x, x if choices.random() < 0.15 else y.T, row)]


@pytest.mark.parametrize("seed", SEEDS)
def test_fusion_never_changes_the_answer(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(host, "machine", lambda: TINY)
    graph, outcomes = random_graph(seed), []
    for function in (graph, k.unfused(graph), hybrid.jit(graph)):
        inputs = inputs_for(seed)
        results, count = k.launches(function, *inputs)
        arrays = [*results, *(tensor.asnumpy() for tensor in inputs)]
        aliases = [np.shares_memory(a, b) for a in arrays for b in arrays]
        outcomes.append((arrays, aliases, count))
    (wanted, wanted_aliases, _), *traced = outcomes
    for arrays, aliases, _ in traced:
        assert aliases == wanted_aliases
        for found, expected in zip(arrays, wanted, strict=True):
            assert found.dtype == expected.dtype
            np.testing.assert_array_equal(found.astype("float64"), expected.astype("float64"), strict=True)
    assert traced[0][2] >= traced[1][2]


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_run_time_sizes_never_change_the_answer(seed):
    graph = random_graph(seed)
    traced = hybrid.jit(graph)
    for extra_rows in (2, 4, 8, 14):
        found, expected = (k.launches(function, *inputs_for(seed, extra_rows))[0] for function in (traced, graph))
        for pair in zip(found, expected, strict=True):
            np.testing.assert_array_equal(*(array.astype("float64") for array in pair), strict=True)
