"""Arrays and generators that a kernel reaches by itself, or is given in place of a key."""

import gc
import pickle
import random
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import CompileError, Tensor
from tests.support.agreement import run_ir
from tests.support.dynamic_kernels import (
    globally_noisy,
    noisy,
    scaling,
)

X = np.array([1.0, 2.0, 3.0])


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


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_every_way_of_calling_draws_one_key(make):
    rng = make(5)
    wanted = [noisy(X, rng) for _ in range(6)]
    assert len({each[0] for each in wanted}) == 6
    rng = make(5)
    noisy.explain(X, rng), noisy.compile(X, rng)
    graph = hybrid.jit(lambda x: noisy(x, rng))
    found = [noisy.interpret(X, rng), hybrid.vjp(noisy, X, rng)[1](X)[0], graph(X), graph(X), graph(X), noisy(X, rng)]
    assert_allclose(found, wanted)
    assert "runs eagerly" not in str(graph.explain(X))


def test_a_graph_is_not_replayed_if_python_draws_too():
    rng = np.random.default_rng(0)
    graph = hybrid.jit(lambda x: noisy(x, rng) * 0 + rng.random())
    assert graph(X)[0] != graph(X)[0]


def test_finding_a_captured_generator_draws_no_key_twice():
    own = np.random.default_rng(1)
    kernel = hybrid.kernel(lambda rng: (rng.random(), own.random(), np.random.random()))
    runs = []
    for run in (kernel, kernel, kernel.interpret):
        own.bit_generator.state = np.random.default_rng(1).bit_generator.state
        np.random.seed(2)
        runs.append(run(np.random.default_rng(3)))
    assert runs[0] == runs[1] == runs[2] and len(set(runs[0])) == 3


def test_captured_arrays_and_keys_follow_a_call_to_a_gpu(gpu):
    (held, kernel), there = scaling(), Tensor(X).to("cuda")
    graph = hybrid.jit(lambda x: globally_noisy(x) * 0 + kernel(x))
    for _ in range(2):
        held.weights += 1
        assert kernel(there).item() == graph(there).asnumpy()[0] == X @ held.weights
        assert_array_equal(hybrid.grad(kernel)(there).asnumpy(), held.weights)
    assert_allclose(noisy(there, np.random.default_rng(0)).asnumpy(), noisy(X, np.random.default_rng(0)))
    hybrid.kernel(lambda x: held.weights.fill(x[1]))(there)
    assert (held.weights == 2).all()


def test_a_graph_draws_in_the_order_of_the_function():
    def reseeding(x):
        np.random.seed(0)
        first = globally_noisy(x)
        np.random.seed(0)
        return first, globally_noisy(x), np.random.random()

    graph = hybrid.jit(reseeding)
    for found in (graph(X), graph(X)):
        np.testing.assert_equal(found, reseeding(X))


def test_pythons_generator_keeps_its_own_methods():
    kernel = hybrid.kernel(lambda rng: rng.randint(3, 3))
    assert kernel(random.Random(0)) == kernel.interpret(random.Random(0)) == 3


def test_numbas_lists_and_functions():
    numba = pytest.importorskip("numba")
    helper = numba.njit(lambda row: row.sum())

    @numba.njit
    def total(rows):
        return helper(rows[0]) + helper(rows[1])

    stored = pickle.dumps(hybrid.kernel(total))
    rows = numba.typed.List([X, X[:2].copy()])
    assert b"numba" not in stored and run_ir(pickle.loads(stored), rows) == 9
