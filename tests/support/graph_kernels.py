"""Kernels that the tests of graphs and fusion share, and a way to compare the ways of running a function."""

import numpy as np

import hybrid
from benchmarks.tables import core, further_kernels
from hybrid import allocate, exp, grid, output_tensor, tanh
from hybrid.dispatch.trees import leaves_of
from hybrid.tracing.jit.jit import Jit

softmax, layernorm, matmul, stencil, transpose, column_sum, gather = (
    hybrid.kernel(getattr(core, name))
    for name in ("softmax", "layernorm", "matmul", "stencil", "transpose", "column_sum", "gather")
)
running_sum = hybrid.kernel(further_kernels.running_sum)


@hybrid.kernel
def bump(x):
    y = output_tensor(x.shape, x.dtype)
    for at in grid(x.shape):
        y[at] = x[at] + 1
    return y


@hybrid.kernel
def scaled(x, factor):
    y = output_tensor(x.shape, x.dtype)
    for at in grid(x.shape):
        y[at] = x[at] * factor
    return y


@hybrid.kernel
def smooth(x):
    y = output_tensor(x.shape, x.dtype)
    for at in grid(x.shape):
        v = exp(-abs(x[at]))
        y[at] = tanh(v) * v + v
    return y


@hybrid.kernel
def add_into(target, x):
    for at in grid(x.shape):
        target[at] += x[at]
    return target


@hybrid.kernel
def jacobi(x):
    """Its border stays zero."""
    y = output_tensor(x.shape, x.dtype)
    for i in range(1, x.shape[0] - 1):
        for j in range(1, x.shape[1] - 1):
            y[i, j] = (x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1]) / 4
    return y


@hybrid.kernel
def clamped(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = (x[max(i - 1, 0), j] + x[min(i + 1, x.shape[0] - 1), j]) / 2
    return y


@hybrid.kernel
def sum_and_difference(x):
    """Two results, by way of a temporary."""
    mirrored, total, difference = allocate(x.shape, x.dtype), output_tensor(x.shape), output_tensor(x.shape, x.dtype)
    for i, j in grid(x.shape):
        mirrored[i, j] = x[x.shape[0] - 1 - i, j]
    for j in range(x.shape[1]):
        for i in range(x.shape[0]):
            total[i, j] = x[i, j] + mirrored[i, j]
    for i, j in grid(x.shape):
        difference[i, j] = x[i, j] - mirrored[i, j]
    return total, difference


def sample(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def unfused(function):
    return Jit(function, lambda: False)


def launches(function, *args, **kwargs):
    """The arrays of the result, and how many programs ran."""
    with hybrid.profile() as seen:
        result = function(*args, **kwargs)
    return [np.asarray(leaf) for leaf in leaves_of(result)], len(seen.launches)
