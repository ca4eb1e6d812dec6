"""Numba's spellings in a kernel, and what a kernel says of the functions that it cannot call."""

import pickle

import jax.numpy as jnp
import numba
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from numba.extending import overload
from numba.typed import List

import hybrid
from tests.support.agreement import assert_same, run_ir

X = np.float32([[1.5, -2, 300], [0.25, 4, -6]])


@numba.njit
def gap(u, v):
    return np.abs(u - v).max()


@numba.vectorize
def halved(v):
    return v / 2 if v > 0 else v


@numba.vectorize(["float64(float64, float64)"])
def product(u, v):
    return u * v


@numba.njit(parallel=True)
def spellings(x):
    y, kept = np.empty(len(x), numba.float64), List.empty_list(numba.types.int16)
    for i in numba.prange(len(x)):
        y[i] = gap(np.ascontiguousarray(x[i]), x[0]) + numba.int32(x[i, 0])
    for v in x.flat:
        kept.append(numba.int16(v))
    return y, np.array([v for v in kept]), halved(x), product(x, x[0])  # noqa: C416


def test_numbas_spellings():
    kernel, wanted = hybrid.kernel(spellings), ([1, 306], np.int16(X.ravel()), np.where(X > 0, X / 2, X), X * X[0])
    wanted = np.float64(wanted[0]), *wanted[1:3], np.float64(wanted[3])
    assert_same(run_ir(kernel, X), wanted)
    assert_same(kernel(X), wanted)


@numba.njit(["int8(float32[:], int16)", "float32(float64[:], float64)"])
def scaled(row, by):
    if by < 0:
        return row[1]
    return row[0] * by * by


@numba.njit("Tuple((int64, float64))(float32[:, :], int64)")
def both_scaled(x, n):
    return scaled(x[0], n + 2**16) / 4, scaled(x[1].astype(np.float64), n) + n


@pytest.mark.parametrize("args", [(X[0], 9.75), (X[0], 2**16 - 1), (np.float64(X[1]) / 3, 7), (X, 9.75)])
def test_explicit_signatures_convert_arguments_and_results(args):
    function = both_scaled if args[0].ndim == 2 else scaled
    kernel, wanted = hybrid.kernel(function), function(*args)
    for found in (run_ir(kernel, *args), kernel.interpret(*args), run_ir(pickle.loads(pickle.dumps(kernel)), *args)):
        assert found == wanted


def test_narrow_integers_of_a_signature_are_multiplied_in_64_bits():
    product = numba.njit("int64(int32, int32)")(lambda u, v: u * v)
    assert run_ir(hybrid.kernel(product), np.int32(10**5), np.int32(10**5)) == 10**10


def test_arguments_that_fit_no_signature_are_refused():
    with pytest.raises(hybrid.CompileError, match="no signature"):
        hybrid.kernel(scaled)(np.int32([1, 2]), 1)


def stub(v):
    pass


@overload(stub)
def _stub(v):
    return lambda v: v + 1


@pytest.mark.parametrize(
    ("function", "name", "remedy"),
    [
        (lambda x: torch.exp(x), "torch.exp", "Use `np.exp`"),
        (lambda x: torch.clamp(x, 0, 1), "torch.clamp", "Use `np.clip`"),
        (lambda x: torch.sigmoid(x), "torch.sigmoid", "Use `hybrid.sigmoid`"),
        (lambda x: F.silu(x), "F.silu", "`x / (1 + np.exp(-x))`"),
        (lambda x: jnp.cumsum(x), "jnp.cumsum", "Use `np.cumsum`"),
        (lambda x: scipy.special.gammaln(x), "scipy.special.gammaln", "lgamma`"),
        (lambda x: np.fft.rfft(x), "np.fft.rfft", "outside the kernel"),
        (lambda x: stub(x), "stub", "plain function"),
    ],
)
def test_a_refusal_names_the_call_as_it_is_written(function, name, remedy):
    with pytest.raises(hybrid.CompileError) as caught:
        hybrid.kernel(function)(X)
    assert caught.value.problem.startswith(f"`{name}` cannot be called") and remedy in caught.value.remedy
