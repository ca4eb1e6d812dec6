"""Reading an operator's arguments: tensors, dtypes, axes and shapes. Only shapes and dtypes are looked at."""

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.array.tensor import Tensor
from hybrid.errors import ShapeError
from hybrid.ir.dtypes import FLOAT32, FLOAT64, DType, is_supported, promote

Shape = tuple[int, ...]
Array = Tensor | NDArray[Any]


def array(value: Any) -> Array:
    return value if isinstance(value, Tensor | np.ndarray) else Tensor(value)


def arrays(values: Sequence[Any], keep_numbers: bool = False) -> list[Any]:
    """Operands that meet. A list of Python floats is float32, unless its values would then be widened to float64."""
    kept = (Tensor, np.ndarray, int, float, np.generic) if keep_numbers else (Tensor, np.ndarray)
    operands: list[Any] = [value if isinstance(value, kept) else Tensor(value) for value in values]
    for place, value in enumerate(values):
        if operands[place] is not value and not hasattr(value, "dtype") and operands[place].dtype == np.float32:
            dtypes = (DType.of(each.dtype) for each in operands if hasattr(each, "dtype") and is_supported(each.dtype))
            if any(promote(dtype, FLOAT32) is FLOAT64 for dtype in dtypes):
                operands[place] = Tensor(value, FLOAT64)
    return operands


def dtype_of(name: str, spelling: Any) -> DType:
    try:
        return _known_dtype(spelling)
    except (TypeError, ValueError):
        remedy = f"Use one of {', '.join(map(str, DType))}."
        raise ShapeError(f"{name} does not support the dtype {spelling}", remedy=remedy) from None


_known_dtype = lru_cache(maxsize=64, typed=True)(DType.of)


def integers(name: str, role: str, value: Any) -> Shape:
    """From one integer or several."""
    items = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    try:
        return tuple(map(operator.index, items if isinstance(items, Iterable) else (items,)))
    except TypeError:
        raise ShapeError(f"the {role} of {name} is {value!r}", remedy="Give an integer or a tuple of them.") from None


def axes_of(name: str, axis: Any, rank: int) -> Shape:
    """Counted from the start, in the order given."""
    given = integers(name, "axis", axis)
    if any(not -rank <= each < rank for each in given):
        remedy = f"Use axes from {-rank} to {rank - 1}." if rank else "Leave the axis out."
        raise ShapeError(f"the axis {axis} of {name} is out of range for rank {rank}", remedy=remedy)
    axes = tuple(each % rank for each in given)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name} is given an axis twice in {axis}", remedy="Name each axis once.")
    return axes


def axis_of(name: str, axis: Any, rank: int) -> int:
    axes = axes_of(name, axis, rank)
    if len(axes) != 1:
        raise ShapeError(f"{name} works along one axis, not {axis}", remedy="Give one integer.")
    return axes[0]


def broadcast(name: str, shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        problem = f"{name} cannot broadcast the shapes {' and '.join(map(str, shapes))}"
        raise ShapeError(problem, remedy="Counting from the last axis, extents must be equal or 1.") from None


def require_broadcast(name: str, shape: Shape, target: Shape) -> None:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(own not in (1, wanted) for own, wanted in pairs):
        remedy = "Counting from the last axis, each extent must be the same or 1."
        raise ShapeError(f"{name} cannot broadcast the shape {shape} to {target}", remedy=remedy)


@lru_cache(maxsize=1024)
def outline(shape: Shape) -> NDArray[Any]:
    """An empty array that has these extents after its first.

    A kernel is compiled anew for each integer that sets a shape, but soon serves a whole band of an array's extents.
    """
    try:
        return np.empty((0, *shape), bool)
    except ValueError:
        raise ShapeError(f"no tensor can have the shape {shape}", remedy="Use extents from 0 up.") from None
