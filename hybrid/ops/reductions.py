"""The library's reductions and products with MindSpore's keywords and dtypes, and the operators built on one."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from hybrid.array.functions import Function, as_array, dtype_of, kernel_for, launch, setting
from hybrid.errors import ShapeError
from hybrid.frontends.arrays.axes import normalized_axis
from hybrid.frontends.arrays.primitives import astype
from hybrid.frontends.arrays.reductions import position_of_extreme, transposed_matmul
from hybrid.frontends.arrays.ufuncs import cast
from hybrid.frontends.script.intrinsics import MATH, grid, output_tensor
from hybrid.ops.operands import Row, array, arrays, axes_or_all

_rsqrt = MATH["rsqrt"]


@dataclass(frozen=True, eq=False)
class Reduction(Row):
    definition: Function

    def __call__(
        self,
        x: Any,
        axis: Any = None,
        keep_dims: bool = False,
        *,
        dim: Any = None,
        keepdim: bool = False,
        keepdims: bool = False,
    ) -> Any:
        """MindSpore's functions differ in their keywords, so each takes them all."""
        axis = axes_or_all(self.name, dim if axis is None else axis)
        return _reducer(self, axis, bool(keep_dims or keepdim or keepdims))(array(x))


@lru_cache(maxsize=1024)
def _reducer(row: Reduction, axis: Any, keepdims: bool) -> Function:
    return kernel_for(row.name, row.definition, 1, as_array, axis=axis, keepdims=keepdims)


def _total(function: Any, x: Any, axis: Any, keepdims: Any) -> Any:
    """MindSpore keeps a dtype of 32 bits, and makes any narrower integer an int64."""
    dtype = np.result_type(x)
    return function(x, axis, dtype if dtype.itemsize >= 4 or dtype.kind in ("f", "V") else "int64", keepdims=keepdims)


BY_CLASS = {
    "ReduceSum": Reduction("reduce_sum", partial(_total, np.sum)),
    "ReduceProd": Reduction("reduce_prod", partial(_total, np.prod)),
    "ReduceMean": Reduction("reduce_mean", np.mean),
    "ReduceMax": Reduction("reduce_max", np.max),
    "ReduceMin": Reduction("reduce_min", np.min),
    "ReduceAll": Reduction("reduce_all", np.all),
    "ReduceAny": Reduction("reduce_any", np.any),
}


@dataclass(frozen=True, eq=False)
class Position(Row):
    """With no axis, it is the position among all the elements."""

    better: Function

    def __call__(
        self,
        x: Any,
        axis: Any = None,
        keepdims: bool = False,
        *,
        dim: Any = None,
        keepdim: bool = False,
        output_type: Any = "int64",
    ) -> Any:
        settings = {"axis": setting(dim if axis is None else axis), "keepdims": bool(keepdims or keepdim)}
        dtype = dtype_of(self.name, output_type).value
        return launch(self.name, position_of_extreme, array(x), better=self.better, dtype=dtype, **settings)


argmax, argmin = Position("argmax", np.maximum), Position("argmin", np.minimum)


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


def matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """NumPy's: the last two axes are a matrix, and any before them broadcast."""
    flags = {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
    return launch("matmul", transposed_matmul, *arrays((a, b)), **flags)


def channel_axis(name: str, data_format: str) -> int:
    if data_format not in ("NCHW", "NCDHW", "NHWC"):
        raise ShapeError(f"{name} has no data_format {data_format!r}", remedy='Use "NCHW", "NCDHW" or "NHWC".')
    return -1 if data_format == "NHWC" else 1


def _biased(x: Any, bias: Any, inner: Any) -> Any:
    return np.add(x, bias[(...,) + (None,) * inner])


def bias_add(x: Any, bias: Any, data_format: str = "NCHW") -> Any:
    """Adds one value to each channel."""
    x, bias = arrays((x, bias))
    channel = channel_axis("bias_add", data_format)
    if x.ndim < 2 or bias.shape != (x.shape[channel],):
        remedy = f"Give a tensor of rank 2 or more, and a vector as long as its axis {channel}."
        raise ShapeError(f"bias_add cannot add the shape {bias.shape} to {x.shape}", remedy=remedy)
    return launch("bias_add", _biased, x, bias, inner=len(x.shape[channel:]) - 1)
