"""Operators that are a few of the others. Eagerly each of those is a launch, and a graph fuses them."""

from typing import Any

import numpy as np

from hybrid.array import indexing
from hybrid.array.functions import Shape, integers
from hybrid.errors import ShapeError
from hybrid.frontends.arrays.axes import normalized_axis
from hybrid.ops import layout, reductions
from hybrid.ops.formulas import BY_CLASS, cast
from hybrid.ops.operands import array

_select, _equal, _exp, _rsqrt = (BY_CLASS[name] for name in ("Select", "Equal", "Exp", "Rsqrt"))
_sum, _mean = (reductions.BY_CLASS[name] for name in ("ReduceSum", "ReduceMean"))


def one_hot(indices: Any, depth: int, on_value: Any = 1, off_value: Any = 0, axis: int = -1) -> Any:
    """An index that is out of range, or negative, gives only `off_value`."""
    indices = layout.expand_dims(indices, axis)
    place, (count,) = normalized_axis(axis, indices.ndim), integers("one_hot", "depth", depth)
    classes = np.arange(count).reshape(count, *[1] * (indices.ndim - place - 1))
    return _select(_equal(indices, *indexing.beside(indices, [classes])), on_value, off_value)


def split(x: Any, axis: int = 0, output_num: int = 1) -> tuple[Any, ...]:
    x = array(x)
    place = normalized_axis(axis, x.ndim)
    if output_num < 1 or x.shape[place] % output_num:
        problem = f"Split cannot cut an extent of {x.shape[place]} into {output_num} equal parts"
        raise ShapeError(problem, remedy="Give an output_num that divides it.")
    length, before = x.shape[place] // output_num, [slice(None)] * place
    return tuple(indexing.read("split", x, (*before, slice(k * length, (k + 1) * length))) for k in range(output_num))


def argmax_with_value(x: Any, axis: int = 0, keep_dims: bool = False) -> tuple[Any, Any]:
    index = reductions.argmax(x, axis, keep_dims, output_type="int32")
    return index, reductions.BY_CLASS["ReduceMax"](x, axis, keep_dims)


def argmin_with_value(x: Any, axis: int = 0, keep_dims: bool = False) -> tuple[Any, Any]:
    index = reductions.argmin(x, axis, keep_dims, output_type="int32")
    return index, reductions.BY_CLASS["ReduceMin"](x, axis, keep_dims)


def equal_count(x: Any, y: Any) -> Any:
    return layout.reshape(cast(_sum(_equal(x, y)), array(x).dtype), 1)


def float_status(x: Any) -> Any:
    """One float32, which is 1 if any element is infinite or NaN."""
    return layout.reshape(cast(~reductions.BY_CLASS["ReduceAll"](BY_CLASS["IsFinite"](x)), "float32"), 1)


def _summed_to(x: Any, shape: Shape) -> Any:
    """Undoes a broadcast from that shape."""
    own = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, extent in enumerate(own) if extent != x.shape[axis]]
    return layout.reshape(_sum(x, axes) if axes else x, shape)


def _shared_out(is_first: Any, x: Any, y: Any, dout: Any) -> tuple[Any, Any]:
    first, second = _select(is_first, dout, 0), _select(is_first, 0, dout)
    return _summed_to(first, array(x).shape), _summed_to(second, array(y).shape)


def maximum_grad(x: Any, y: Any, dout: Any, grad_x: bool = True, grad_y: bool = True) -> tuple[Any, Any]:
    """Both gradients are given, whichever are asked for. A tie goes to `x`."""
    return _shared_out(BY_CLASS["GreaterEqual"](x, y), x, y, dout)


def minimum_grad(x: Any, y: Any, dout: Any, grad_x: bool = True, grad_y: bool = True) -> tuple[Any, Any]:
    return _shared_out(BY_CLASS["LessEqual"](x, y), x, y, dout)


def bias_add_grad(dout: Any, data_format: str = "NCHW") -> Any:
    dout = array(dout)
    if dout.ndim < 2:
        raise ShapeError(f"BiasAddGrad is given the shape {dout.shape}", remedy="Give a tensor of rank 2 or more.")
    channel = reductions.channel_axis("BiasAddGrad", data_format) % dout.ndim
    return _sum(dout, [axis for axis in range(dout.ndim) if axis != channel])


def dropout_grad(dy: Any, mask: Any, keep_prob: float = 0.5) -> Any:
    return BY_CLASS["Mul"](dy, cast(mask, array(dy).dtype)) * (1 / keep_prob)


def log_softmax_grad(y: Any, dy: Any, axis: int = -1) -> Any:
    return dy - _exp(y) * _sum(dy, axis, True)


def layer_norm_grad(
    x: Any,
    dy: Any,
    variance: Any,
    mean: Any,
    gamma: Any,
    begin_norm_axis: int = 1,
    begin_params_axis: int = 1,
    epsilon: float = 1e-7,
) -> tuple[Any, ...]:
    """The gradients of `x`, gamma and beta. Gamma's own shape says which axes it is shared by."""
    dtype = array(x).dtype
    work = np.result_type(dtype, np.float32)
    x, dy, variance, mean, gamma = (cast(each, work) for each in (x, dy, variance, mean, gamma))
    axes = range(normalized_axis(begin_norm_axis, x.ndim), x.ndim)
    scale = _rsqrt(variance + epsilon)
    normal, pulled = (x - mean) * scale, dy * gamma
    dx = (pulled - _mean(pulled, axes, True) - normal * _mean(pulled * normal, axes, True)) * scale
    return tuple(cast(each, dtype) for each in (dx, _summed_to(dy * normal, gamma.shape), _summed_to(dy, gamma.shape)))
