"""Operators that scale each row by a reduction of it."""

import math
from typing import Any

import numpy as np

from hybrid.array.functions import kernel_for
from hybrid.frontends.arrays.axes import Axes, broadcast_index, normalized_axis, picked, sorted_axes
from hybrid.frontends.arrays.primitives import compile_time, rearranged
from hybrid.frontends.script.intrinsics import MATH, allocate, grid, output_tensor
from hybrid.ops.operands import array, arrays, axes_or_all, launch, require_broadcast

_rsqrt = MATH["rsqrt"]


def _float_types(x: Any) -> Any:
    """That of the result, and the one to work in."""
    dtype = np.dtype("float64") if x.dtype.kind in ("b", "i", "u") else x.dtype
    return dtype, np.result_type(dtype, np.float32).type


@compile_time
def _grouped(folded: Axes, rank: int) -> tuple[Axes, Axes]:
    """The other axes: those before the last of these, and those after it."""
    kept = [axis for axis in range(rank) if axis not in folded]
    return tuple(axis for axis in kept if axis < folded[-1]), tuple(axis for axis in kept if axis > folded[-1])


def _softmax(x: Any, axis: Any, is_log: Any) -> Any:
    """The rows that lie side by side in memory are done together, so that the innermost loop is always contiguous."""
    x = np.asarray(x)
    dtype, work = _float_types(x)
    folded = sorted_axes(axis, x.ndim)
    before, after = _grouped(folded, x.ndim)
    y = output_tensor(x.shape, dtype)
    source, target = rearranged(x, before + folded + after), rearranged(y, before + folded + after)
    rows, row, beside = picked(x.shape, before), picked(x.shape, folded), picked(x.shape, after)
    for i in grid(rows):
        peak = allocate(beside, work)
        total = allocate(beside, work)
        norm = allocate(beside, work)
        weights = allocate(() if is_log else row + beside, work)
        for k in grid(beside):
            peak[k] = -np.inf
        for j in grid(row):
            for k in grid(beside):
                peak[k] = max(peak[k], work(source[i + j + k]))
        for j in grid(row):
            for k in grid(beside):
                weight = np.exp(source[i + j + k] - peak[k])
                total[k] += weight
                if not is_log:
                    weights[j + k] = weight
        for k in grid(beside):
            norm[k] = np.log(total[k]) if is_log else 1 / total[k]
        for j in grid(row):
            for k in grid(beside):
                target[i + j + k] = source[i + j + k] - peak[k] - norm[k] if is_log else weights[j + k] * norm[k]
    return y


def _normalise(name: str, x: Any, axis: Any) -> Any:
    axis = axes_or_all(name, axis) if (x := array(x)).ndim or axis not in (0, -1) else None
    return launch(name, _softmax, x, axis=axis, is_log=name == "log_softmax")


def softmax(x: Any, axis: Any = -1) -> Any:
    return _normalise("softmax", x, axis)


def log_softmax(x: Any, axis: Any = -1) -> Any:
    return _normalise("log_softmax", x, axis)


def _layer_norm(x: Any, gamma: Any, beta: Any, epsilon: Any, first: Any) -> Any:
    dtype, work = _float_types(x)
    rows, row = x.shape[:first], x.shape[first:]
    y = output_tensor(x.shape, dtype)
    means = output_tensor(rows + (1,) * len(row), dtype)
    variances = output_tensor(means.shape, dtype)
    for i in grid(rows):
        # A rounded sum would leave a constant row off its own mean, and the division would magnify that.
        total, spread = np.float64(0), work(0)
        for j in grid(row):
            total += x[i + j]
        mean = work(total / math.prod(row))
        for j in grid(row):
            spread += (x[i + j] - mean) ** 2
        variance = work(spread / math.prod(row))
        scale = _rsqrt(variance + epsilon)
        for j in grid(row):
            gain, bias = gamma[broadcast_index(gamma.shape, i + j)], beta[broadcast_index(beta.shape, i + j)]
            y[i + j] = (x[i + j] - mean) * scale * gain + bias
        means[i], variances[i] = mean, variance
    return y, means, variances


def layer_norm(
    x: Any, gamma: Any, beta: Any, begin_norm_axis: int = 1, begin_params_axis: int = 1, epsilon: float = 1e-7
) -> Any:
    """Normalises over the axes from `begin_norm_axis`. Gives the result, and each row's mean and variance."""
    x, gamma, beta = arrays((x, gamma, beta))
    for parameter in (gamma, beta):
        require_broadcast("layer_norm", parameter.shape, x.shape[normalized_axis(begin_params_axis, x.ndim) :])
    kernel = kernel_for("layer_norm", _layer_norm, 4, first=normalized_axis(begin_norm_axis, x.ndim))
    return kernel(x, gamma, beta, float(epsilon))
