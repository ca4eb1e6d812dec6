"""Operators that read and write the elements that an index selects."""

from typing import Any

import numpy as np

from hybrid.array.functions import in_place, kernel_for
from hybrid.array.indexing import beside, read, write
from hybrid.array.operands import integers
from hybrid.array.tensor import Tensor
from hybrid.errors import ShapeError
from hybrid.ops.operands import array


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
