"""Operators that are made of others, against NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import ShapeError, Tensor, ops
from tests.support.interpreting import interpreting

RANDOM = np.random.default_rng(0)
X, DY, ROW = RANDOM.normal(size=(2, 4)), RANDOM.normal(size=(2, 4)), RANDOM.normal(size=4)


@pytest.fixture(autouse=True)
def _without_compiling():
    with interpreting():
        yield


def slopes(function, x):
    """Of the sum of `function(x) * DY`."""
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([np.sum((function(x + step) - function(x - step)) * DY) / 2e-6 for step in steps], x.shape)


def normalised(x, gamma=ROW, beta=ROW):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-7) * gamma + beta


def test_gradients_of_one_input():
    for gradient, forward in [
        (ops.LogSoftmaxGrad(0)(ops.log_softmax(X, 0), DY), ops.LogSoftmax(0)),
        (ops.DropoutGrad(0.8)(DY, ROW > 0), lambda x: x * (ROW > 0) / 0.8),
    ]:
        assert_allclose(gradient, slopes(forward, X), atol=1e-7)
    assert_allclose(ops.BiasAddGrad()(DY), DY.sum(0))


@pytest.mark.parametrize(("operator", "forward"), [(ops.MaximumGrad(), np.maximum), (ops.MinimumGrad(), np.minimum)])
def test_gradients_of_extremes_undo_the_broadcast(operator, forward):
    dx, dy = operator(X, ROW, DY)
    assert_allclose(dx, slopes(lambda x: forward(x, ROW), X), atol=1e-7)
    assert_allclose(dy, slopes(lambda row: forward(X, row), ROW), atol=1e-7)


def test_layer_norm_grad():
    dx, dgamma, dbeta = ops.LayerNormGrad()(X, DY, X.var(1, keepdims=True), X.mean(1, keepdims=True), ROW)
    assert_allclose(dx, slopes(normalised, X), atol=1e-7)
    assert_allclose(dgamma, slopes(lambda gamma: normalised(X, gamma), ROW), atol=1e-7)
    assert_allclose(dbeta, DY.sum(0))


def test_positions_and_counts():
    x, indices = Tensor(X), Tensor([2, -1, 0, 3])
    expected = np.float32([[0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 0, 0]])
    assert_array_equal(ops.OneHot(0)(indices, 3, Tensor(1.0), Tensor(0.0)), expected, strict=True)
    assert_array_equal(ops.one_hot(indices, 3), expected.T)
    assert_array_equal(ops.ArgMaxWithValue(1)(x), [X.argmax(1), X.max(1)])
    assert_array_equal(ops.ArgMinWithValue()(x), [X.argmin(0), X.min(0)])
    assert ops.EqualCount()(x, abs(x)).tolist() == [np.sum(X >= 0)]
    assert [ops.FloatStatus()(each).tolist() for each in (x, x / 0)] == [[0], [1]]


def test_split():
    assert_array_equal(ops.Split(-1, 2)(X), np.split(X, 2, 1))
    with pytest.raises(ShapeError, match="extent of 4 into 3 equal parts"):
        ops.Split(1, 3)(X)


def test_advice_for_another_compiler_is_accepted():
    cell = hybrid.nn.ReLU()
    assert cell.set_grad().add_flags(defer_inline=True).set_inputs(Tensor(X)) is cell
