"""Operators that move elements without changing them. Each makes a new tensor, never a view."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid.array.functions import Function, launch, reordered, setting, shaped
from hybrid.array.operands import broadcast_copy, integers, outline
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
    return broadcast_copy(array(x), shape)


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
    return launch(name, function, tuple(arrays(tensors)), axis=setting(axis))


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
