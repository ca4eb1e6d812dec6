"""Random graphs with views and updates in place, eagerly and under nested transformations, against NumPy.

Gradients are checked against complex-step derivatives of the same function on NumPy's arrays.
HYBRID_FUZZ_CASES sets how many graphs are tried, and HYBRID_FUZZ_SEED the first seed. A test's id is its seed.
"""

import os
import random
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hybrid
from hybrid import Parameter, Tensor, grad, jit, ops, vjp

FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("HYBRID_FUZZ_CASES", "13")))
SLICES = [slice(None), slice(1, None), slice(None, -1), slice(None, None, 2), slice(None, None, -1)]


def _shift_in(y, x):
    for j in range(y.shape[1]):
        y[0, j] = y[-1, j] * x[0, j] + 1


def _doubled(x):
    return 2 * x


shift_in, doubled = hybrid.kernel(_shift_in), hybrid.kernel(_doubled)


def dense(x):
    """NumPy lays a result out as its operands lie, and we always in rows."""
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x


def view(x, y, row, r):
    options = [x.T, x[r.choice(SLICES), r.choice(SLICES)], x[r.randrange(len(x))][None], x[:, -1, None]]
    options += [x.reshape(x.shape[::-1]), x.ravel()[None], x[None].swapaxes(0, 2).squeeze(2)]
    chosen = r.choice([*options, x[row][None]] if len(x) > 1 else options)
    return chosen if chosen.size else x


def compute(x, y, row, r):
    options = lambda: x + y, lambda: x * y, lambda: np.tanh(x), lambda: x.sum(r.randrange(2), keepdims=True), x.copy
    return dense(r.choice([*options, lambda: x[[0, -1, 0]]])())


def update(x, y, row, r):
    match r.randrange(5):
        case 0:
            x += y
        case 1:
            x *= y
        case 2:
            x -= 0.5
        case 3:
            x[::-1] *= 0.5
        case 4:
            np.multiply(y, 0.25, out=x)
    return x


def assign(x, y, row, r):
    match r.randrange(6):
        case 0:
            x[...] = y
        case 1:
            x[-1, r.choice(SLICES)] = 0.75
        case 2:
            x[0, 0], x[-1, -1] = x[-1, -1], x[0, 0]
        case 3:
            x[[-1]] += y[:1]
        case 4:
            x[np.arange(x.size).reshape(x.shape) % 3 == 0] = y[0, 0]
        case 5 if len(x) > 1:
            x[row] += y[0]
    return x


def launch(x, y, row, r):
    is_numpy = isinstance(x, np.ndarray)
    if x.shape[1] == y.shape[1] and r.random() < 0.5:
        (_shift_in if is_numpy else shift_in)(x, dense(y * 1))
    elif x.shape == y.shape:
        x.__setitem__(..., _doubled(y)) if is_numpy else doubled(y, out=x)
    return x


def random_graph(seed):
    def graph(a, b, row):
        r = random.Random(seed)
        values = [a, b, dense(a * 1.5)]
        for _ in range(r.randint(3, 8)):
            x = r.choice(values[-2:] if r.random() < 0.6 else values)
            y = r.choice([y for y in values if all(n in (1, m) for n, m in zip(y.shape, x.shape, strict=True))])
            values.append(r.choice([view, view, view, compute, update, update, assign, launch])(x, y, row, r))
        return values[-1], *r.sample(values, 2)

    return graph


def inputs_for(seed):
    a, b = np.random.default_rng(seed).uniform(-1, 1, (2, 3, 4))
    return a.copy(), np.asfortranarray(b) if seed % 3 == 0 else b.copy(), np.int64(seed % 2)


def loss_of(graph):
    return lambda *args: sum((result * result).sum() * (n + 1) for n, result in enumerate(graph(*args)))


def slope(function, a, b, row, direction):
    return function(a + 1e-30j * direction, b.astype(complex), row).imag * 1e30


def gradient_by_numpy(loss, a, b, row):
    return np.reshape([slope(loss, a, b, row, unit.reshape(a.shape)) for unit in np.eye(a.size)], a.shape)


def as_tensors(a, b, row):
    return Tensor(a), Tensor(b), Tensor(row)


def as_arrays(a, b, row):
    return a, b, np.asarray(row)


def check_values(run, graph, seed):
    outcomes = []
    for function in (graph, run):
        a, b, row = inputs_for(seed)
        arrays = [*map(np.asarray, function(a, b, row)), a, b]
        outcomes.append((arrays, [np.shares_memory(x, y) for x in arrays for y in arrays]))
    (wanted, wanted_aliases), (found, aliases) = outcomes
    for pair in zip(found, wanted, strict=True):
        assert_allclose(*pair, rtol=1e-12, atol=1e-12, strict=True)
    assert aliases == wanted_aliases


def captured(graph):
    def run(a, b, row):
        a, b, row = as_tensors(a, b, row)
        return jit(lambda: graph(a, b, row))()

    return run


def of_a_weight(loss, wrap):
    def gradient(a, b, row):
        weight = Parameter(a)
        return wrap(ops.grad(lambda b, row: loss(weight, b, row), None, weight))(b, row)

    return gradient


def on_copies(loss, seed):
    """JAX's arguments never change, and torch refuses a change to one that an earlier call has saved."""

    def function(a, b, row):
        return loss(a.copy(), b.T.copy().T if seed % 3 == 0 else b.copy(), row) + 0 * a.sum()

    return jit(function)


def by_torch(loss, a, b, row):
    torch = pytest.importorskip("torch")
    a = torch.tensor(a, requires_grad=True)
    return torch.autograd.grad(loss(a, torch.tensor(b), torch.tensor(row)), a)[0]


def by_jax(loss, a, b, row):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(True):
        return jax.jit(jax.grad(loss))(a, b, row)


VALUES = [
    lambda graph: lambda *args: jit(graph)(*as_arrays(*args)),
    lambda graph: lambda *args: jit(graph)(*as_tensors(*args)),
    lambda graph: lambda *args: jit(lambda *inner: jit(graph)(*inner))(*as_arrays(*args)),
    captured,
]
GRADIENTS = [
    lambda loss, seed: grad(loss),
    lambda loss, seed: jit(grad(loss)),
    lambda loss, seed: lambda *args: vjp(jit(loss), *args)[1](1.0)[0],
    lambda loss, seed: of_a_weight(loss, lambda function: function),
    lambda loss, seed: of_a_weight(loss, jit),
    lambda loss, seed: partial(by_torch, on_copies(loss, seed)),
    lambda loss, seed: partial(by_jax, on_copies(loss, seed)),
]
SECOND_DERIVATIVES = [lambda function: function, jit]
MODES = [*VALUES, *GRADIENTS, *SECOND_DERIVATIVES]


@pytest.mark.parametrize("seed", SEEDS)
def test_views_and_updates_mean_what_they_do_in_numpy(seed):
    graph, mode, (a, b, row) = random_graph(seed), MODES[seed % len(MODES)], inputs_for(seed)
    check_values(lambda *args: graph(*as_tensors(*args)), graph, seed)
    if mode in VALUES:
        check_values(mode(graph), graph, seed)
    elif mode in GRADIENTS:
        wanted = gradient_by_numpy(loss_of(graph), a, b, row)
        assert_allclose(mode(loss_of(graph), seed)(*as_arrays(a, b, row)), wanted, rtol=1e-9, atol=1e-9)
    else:
        loss, direction, step = loss_of(graph), np.cos(a), 1e-5
        found = mode(grad(lambda *args: (grad(loss)(*args) * direction).sum()))(*as_arrays(a, b, row))
        ahead, behind = (gradient_by_numpy(loss, a + sign * step * direction, b, row) for sign in (1, -1))
        assert_allclose(found, (ahead - behind) / (2 * step), rtol=1e-5, atol=1e-5)
    for pair in zip((a, b), inputs_for(seed), strict=False):
        assert_allclose(*pair)  # a gradient leaves its caller's arrays alone


@pytest.mark.parametrize("seed", SEEDS[::13])
def test_views_and_updates_on_a_gpu(seed, gpu):
    graph, (a, b, row) = random_graph(seed), inputs_for(seed)

    def arguments():
        return [Tensor(each).to("cuda") for each in (a, b, row)]

    dense_arguments = a.copy(), b.copy(), row  # as the copies on the GPU are
    wanted = *graph(*dense_arguments), *dense_arguments
    for run in (graph, jit(graph)):
        given = arguments()
        for found, expected in zip((*run(*given), *given), wanted, strict=True):
            assert found.device == "cuda:0"
            assert_allclose(found, expected, rtol=1e-12, atol=1e-12)
    gradient = gradient_by_numpy(loss_of(graph), a, b.copy(), row)
    assert_allclose(grad(loss_of(graph))(*arguments()), gradient, rtol=1e-9, atol=1e-9)
