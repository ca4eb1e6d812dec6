"""Operators that scale each row by a reduction of it."""

import math
from typing import Any

import numpy as np

from hybrid.array.functions import kernel_for, launch
from hybrid.frontends.arrays.axes import normalized_axis
from hybrid.frontends.arrays.primitives import astype
from hybrid.frontends.arrays.ufuncs import cast
from hybrid.frontends.script.intrinsics import MATH, grid, output_tensor
from hybrid.ops.operands import array, arrays, axes_or_all

_rsqrt = MATH["rsqrt"]


def _float_types(x: Any) -> Any:
    """That of the result, and the one to work in."""
    dtype = np.dtype("float64") if x.dtype.kind in ("b", "i", "u") else x.dtype
    return dtype, np.result_type(dtype, np.float32).type


def _softmax(x: Any, axis: Any, is_log: Any) -> Any:
    dtype, work = _float_types(np.asarray(x))
    x = cast(np.asarray(x), work)
    if 0 in x.shape:
        return astype(x, dtype)
    peak = np.max(x, axis, keepdims=True)
    if is_log:
        norm = np.log(np.sum(np.exp(x - peak), axis, keepdims=True))
        return astype(x - peak - norm, dtype)
    weights = np.exp(x - peak)
    norm = 1 / np.sum(weights, axis, keepdims=True)
    return astype(weights * norm, dtype)


def _normalise(name: str, x: Any, axis: Any) -> Any:
    axis = axes_or_all(name, axis) if (x := array(x)).ndim or axis not in (0, -1) else None
    return launch(name, _softmax, x, axis=axis, is_log=name == "log_softmax")


def softmax(x: Any, axis: Any = -1) -> Any:
    return _normalise("softmax", x, axis)


def log_softmax(x: Any, axis: Any = -1) -> Any:
    return _normalise("log_softmax", x, axis)


def _layer_norm(x: Any, gamma: Any, beta: Any, epsilon: Any, first: Any, shared: Any) -> Any:
    dtype, work = _float_types(x)
    gain, bias = np.broadcast_to(gamma, x.shape[shared:]), np.broadcast_to(beta, x.shape[shared:])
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
            y[i + j] = (x[i + j] - mean) * scale * gain[(i + j)[shared:]] + bias[(i + j)[shared:]]
        means[i], variances[i] = mean, variance
    return y, means, variances


def layer_norm(
    x: Any, gamma: Any, beta: Any, begin_norm_axis: int = 1, begin_params_axis: int = 1, epsilon: float = 1e-7
) -> Any:
    """Normalises over the axes from `begin_norm_axis`. Gives the result, and each row's mean and variance."""
    x, gamma, beta = arrays((x, gamma, beta))
    first, shared = normalized_axis(begin_norm_axis, x.ndim), normalized_axis(begin_params_axis, x.ndim)
    return kernel_for("layer_norm", _layer_norm, 4, first=first, shared=shared)(x, gamma, beta, float(epsilon))
