"""Arrays and generators that a kernel reaches by itself, or is given in place of a key."""

import gc
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import CompileError

X = np.array([1.0, 2.0, 3.0])


def scaling():
    held = SimpleNamespace(weights=np.array([2.0, 3.0, 4.0]))
    return held, hybrid.kernel(lambda x: (x * held.weights).sum())


def test_a_captured_array_is_read_on_each_call():
    held, kernel = scaling()
    graph = hybrid.jit(kernel)

    def check():
        for function in (kernel, kernel, graph, graph):
            assert function(X) == (X * held.weights).sum()

    check()
    held.weights[1] = -1
    check()
    assert_array_equal(hybrid.grad(kernel)(X), held.weights)
    assert pickle.loads(pickle.dumps(kernel))(X) == kernel(X)
    held.weights.shape = 3, 1
    check()
    held.weights = np.array([7.0, 8.0, 9.0])
    check()


def test_an_array_that_is_no_longer_captured_is_let_go():
    held, kernel = scaling()
    kernel(X), hybrid.grad(kernel)(X)
    old, held.weights = weakref.ref(held.weights), np.ones(3)
    assert kernel(X) == 6
    gc.collect()
    assert old() is None


def test_a_kernel_writes_a_captured_array():
    totals = np.zeros(3)

    @hybrid.kernel
    def add(x):
        totals[:] += x
        return totals

    assert add(X) is totals and add(X) is totals and hybrid.jit(add)(X) is totals
    assert_allclose(totals, 3 * X)
    with pytest.raises(CompileError, match="shares memory"):
        add(totals[::-1])
