"""Operators that select, move and assign elements. Apart from `getitem`, none gives a view."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid.array import functions
from hybrid.array.functions import (
    MOST_JOINED,
    Function,
    in_place,
    integers,
    kernel_for,
    launch,
    outline,
    reordered,
    runs_of,
    setting,
    shaped,
)
from hybrid.array.indexing import beside, read, write
from hybrid.array.tensor import Tensor
from hybrid.errors import ShapeError
from hybrid.frontends.arrays import axes
from hybrid.frontends.arrays.layout import take_along
from hybrid.ops.operands import array, arrays, axes_or_all


def reshape(x: Any, shape: Any) -> Any:
    """One extent may be -1, to be worked out from the others."""
    new = axes.completed_shape((x := array(x)).shape, integers("reshape", "shape", shape))
    return launch("reshape", shaped, x, outline(new), by=np.reshape)


def flatten(x: Any, *, start_dim: int = 1, end_dim: int = -1) -> Any:
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the batch."""
    shape = (x := array(x)).shape
    if len(shape) < 2 and (start_dim, end_dim) == (1, -1):
        return reshape(x, (x.size, 1))
    start, stop = axes.normalized_axis(start_dim, len(shape)), axes.normalized_axis(end_dim, len(shape)) + 1
    if start >= stop:
        raise ShapeError(f"flatten is given the axes {start_dim} to {end_dim}", remedy="Give the earlier one first.")
    return reshape(x, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def expand_dims(x: Any, axis: int) -> Any:
    return launch("expand_dims", reordered, x := array(x), order=axes.expansion(setting(axis), x.ndim))


def squeeze(x: Any, axis: Any = None) -> Any:
    return launch("squeeze", reordered, x := array(x), order=axes.squeezing(axes_or_all("squeeze", axis), x.shape))


def transpose(x: Any, input_perm: Any = None) -> Any:
    """With no permutation, reverses the axes."""
    return launch("transpose", reordered, x := array(x), order=axes.permutation(setting(input_perm), x.ndim))


def swapaxes(x: Any, axis0: int, axis1: int) -> Any:
    return transpose(x := array(x), axes.exchange(axis0, axis1, x.ndim))


def broadcast_to(x: Any, shape: Any) -> Any:
    """An extent of -1 keeps the input's."""
    return functions.broadcast_copy(array(x), shape)


def tile(x: Any, multiples: Any) -> Any:
    return launch("tile", shaped, array(x), outline(integers("tile", "multiples", multiples)), by=np.tile)


def full(size: Any, fill_value: Any, dtype: Any = None) -> Any:
    like = outline(integers("full", "shape", size))
    return launch("full", shaped, Tensor(fill_value, dtype), like, by=np.broadcast_to)


def zeros(size: Any, dtype: Any = None) -> Any:
    return full(size, 0.0, dtype)


def ones(size: Any, dtype: Any = None) -> Any:
    return full(size, 1.0, dtype)


def _join(name: str, function: Function, tensors: Sequence[Any], axis: int) -> Any:
    if not isinstance(tensors, tuple | list) or not tensors:
        raise ShapeError(f"{name} needs a tuple or list of one or more tensors", remedy=f"Call it as {name}([x, y]).")
    parts = arrays(tensors)
    if len(parts) > MOST_JOINED and len({part.dtype for part in parts}) == 1:  # promotion is not associative
        return _join(name, np.concatenate, [_join(name, function, run, axis) for run in runs_of(parts)], axis)
    return launch(name, function, tuple(parts), axis=setting(axis))


def concat(tensors: Sequence[Any], axis: int = 0) -> Any:
    return _join("concat", np.concatenate, tensors, axis)


def stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    return _join("stack", np.stack, tensors, axis)


def gather(input_params: Any, input_indices: Any, axis: int = 0) -> Any:
    """NumPy's `take`. An index that is out of range raises IndexError."""
    x, indices = array(input_params), array(input_indices)
    if isinstance(x, Tensor) and isinstance(indices, np.ndarray) and x.device != "cpu":
        indices = Tensor(indices).to(x.device)
    return launch("gather", take_along, x, indices, axis=setting(axis))


def getitem(x: Any, key: Any) -> Any:
    return x[key] if isinstance(x, Tensor) else read("getitem", array(x), key)


def _changeable(name: str, x: Any) -> Any:
    if not isinstance(x, Tensor | np.ndarray):
        raise ShapeError(f"{name} cannot change a {type(x).__name__}", remedy="Pass a Tensor or a Parameter.")
    return x


def setitem(x: Any, key: Any, value: Any) -> Any:
    return write("setitem", _changeable("setitem", x), key, value)


def assign(variable: Any, value: Any) -> Any:
    return write("assign", _changeable("assign", variable), ..., value)


def _update(name: str, ufunc: np.ufunc, variable: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        (value,) = beside(variable, [np.asarray(value)])
    return kernel_for(name, ufunc, 2, in_place)(_changeable(name, variable), value)


def assign_add(variable: Any, value: Any) -> Any:
    return _update("assign_add", np.add, variable, value)


def assign_sub(variable: Any, value: Any) -> Any:
    return _update("assign_sub", np.subtract, variable, value)


def window(x: Any, begin: Any, size: Any) -> Any:
    """MindSpore's `slice`. A size of -1 reaches the end of its axis."""
    x, starts, sizes = array(x), integers("slice", "begin", begin), integers("slice", "size", size)
    stops = [end if count == -1 else start + count for start, count, end in zip(starts, sizes, x.shape, strict=False)]
    fits = all(0 <= start <= stop <= end for start, stop, end in zip(starts, stops, x.shape, strict=False))
    if not (fits and len(starts) == len(sizes) == x.ndim):
        problem = f"slice cannot take the size {sizes} at {starts} from the shape {x.shape}"
        raise ShapeError(problem, remedy="Give a start and a size for each axis, which stay inside it.")
    return read("slice", x, tuple(map(slice, starts, stops)))


def strided_slice(x: Any, begin: Any, end: Any, strides: Any) -> Any:
    bounds = [integers("strided_slice", "bound", each) for each in (begin, end, strides)]
    if len(set(map(len, bounds))) > 1:
        raise ShapeError(f"strided_slice is given {begin}, {end} and {strides}", remedy="Make them one length.")
    return read("strided_slice", array(x), tuple(map(slice, *bounds)))
