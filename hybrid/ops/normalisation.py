"""Operators that scale each row by a reduction of it."""

from functools import cache
from typing import Any

import numpy as np

from hybrid.dispatch.kernel import Kernel, LibraryKernel
from hybrid.frontends.script.intrinsics import MATH, allocate, grid, output_tensor
from hybrid.ir.dtypes import FLOAT32, DType, promote
from hybrid.ops.loops import broadcast_index, picked, product
from hybrid.ops.operands import array, arrays, axis_of, dtype_of, require_broadcast
from hybrid.ops.rows import Split, real, split_at

_rsqrt = MATH["rsqrt"]


@cache
def _softmax(name: str, split: Split, accumulator: DType, result: DType) -> Kernel:
    dtype, work, wide = result.value, promote(result, FLOAT32).numpy.type, accumulator.value
    # The rows that lie side by side in memory are done together, so that the innermost loop is always contiguous.
    leading = sum(axis < max(split.inner) for axis in split.outer)
    is_log = name == "log_softmax"

    def softmax(x: Any) -> Any:
        rows, cells = picked(x.shape, split.outer), picked(x.shape, split.inner)
        beside = rows[leading:]
        y = output_tensor(x.shape, dtype)
        for i in grid(rows[:leading]):
            peak = allocate(beside, work)
            total = allocate(beside, wide)
            norm = allocate(beside, work)
            weights = allocate(() if is_log else cells + beside, work)
            for k in grid(beside):
                peak[k] = -np.inf
            for j in grid(cells):
                for k in grid(beside):
                    peak[k] = max(peak[k], work(x[picked(i + k + j, split.order)]))
            for j in grid(cells):
                for k in grid(beside):
                    weight = np.exp(x[picked(i + k + j, split.order)] - peak[k])
                    total[k] += weight
                    if not is_log:
                        weights[j + k] = weight
            for k in grid(beside):
                norm[k] = np.log(total[k]) if is_log else 1 / total[k]
            for j in grid(cells):
                for k in grid(beside):
                    at = picked(i + k + j, split.order)
                    y[at] = x[at] - peak[k] - norm[k] if is_log else weights[j + k] * norm[k]
        return y

    return LibraryKernel(name, softmax)


def _normalise(name: str, x: Any, axis: Any) -> Any:
    x = array(x)
    split, result = split_at(name, x, axis if x.ndim or axis not in (0, -1) else ()), real(dtype_of(name, x.dtype))
    return _softmax(name, split, split.accumulator(x, result), result)(x)


def softmax(x: Any, axis: Any = -1) -> Any:
    return _normalise("softmax", x, axis)


def log_softmax(x: Any, axis: Any = -1) -> Any:
    return _normalise("log_softmax", x, axis)


@cache
def _layer_norm(split: Split, accumulator: DType, result: DType) -> Kernel:
    dtype, work, zero = result.value, promote(result, FLOAT32).numpy.type, accumulator.convert(0)

    def layer_norm(x: Any, gamma: Any, beta: Any, epsilon: float) -> Any:
        rows, cells = picked(x.shape, split.outer), picked(x.shape, split.inner)
        y = output_tensor(x.shape, dtype)
        means = output_tensor(rows + (1,) * len(cells), dtype)
        variances = output_tensor(means.shape, dtype)
        for i in grid(rows):
            # A rounded sum would leave a constant row off its own mean, and the division would magnify that.
            total, spread = np.float64(0), zero
            for j in grid(cells):
                total += x[i + j]
            mean = work(total / product(cells))
            for j in grid(cells):
                spread += (x[i + j] - mean) ** 2
            variance = work(spread / product(cells))
            scale = _rsqrt(variance + epsilon)
            for j in grid(cells):
                gain, bias = gamma[broadcast_index(gamma.shape, i + j)], beta[broadcast_index(beta.shape, i + j)]
                y[i + j] = (x[i + j] - mean) * scale * gain + bias
            first = i + (0,) * len(cells)
            means[first], variances[first] = mean, variance
        return y, means, variances

    return Kernel(layer_norm)


def layer_norm(
    x: Any, gamma: Any, beta: Any, begin_norm_axis: int = 1, begin_params_axis: int = 1, epsilon: float = 1e-7
) -> Any:
    """Normalises over the axes from `begin_norm_axis`. Gives the result, and each row's mean and variance."""
    x, gamma, beta = arrays((x, gamma, beta))
    split = split_at("layer_norm", x, range(axis_of("layer_norm", begin_norm_axis, x.ndim), x.ndim))
    for parameter in (gamma, beta):
        require_broadcast("layer_norm", parameter.shape, x.shape[axis_of("layer_norm", begin_params_axis, x.ndim) :])
    result = real(dtype_of("layer_norm", x.dtype))
    return _layer_norm(split, split.accumulator(x, result), result)(x, gamma, beta, float(epsilon))
