"""What the operators share: reading arguments by MindSpore's rules, and calling the array library on them."""

import operator
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.array.functions import Function, kernel_for, require_supported, setting
from hybrid.array.tensor import Tensor
from hybrid.errors import ShapeError
from hybrid.ir.dtypes import FLOAT32, FLOAT64, DType, is_supported, promote

Shape = tuple[int, ...]
Array = Tensor | NDArray[Any]
NUMBERS = (int, float, np.generic)


@dataclass(frozen=True, eq=False)
class Row:
    """An operator that is a row of a table. Like a function, it is pickled and copied by its name."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"hybrid.ops:{self.name}",)


def as_array(function: Any, *operands: Any) -> Any:
    """The form of every operator's kernel: a result of rank 0 is an array, where NumPy's is a scalar."""
    return np.asarray(function(*operands))


def launch(name: str, function: Function, *operands: Any, **settings: Any) -> Any:
    return kernel_for(name, function, len(operands), as_array, **settings)(*operands)


def array(value: Any) -> Array:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, np.ndarray):
        return Tensor(value)
    require_supported(value)
    return value


def arrays(values: Sequence[Any], keep_numbers: bool = False) -> list[Any]:
    """Operands that meet. A list of Python floats is float32, unless its values would then be widened to float64."""
    keep_numbers = keep_numbers and not all(isinstance(value, NUMBERS) for value in values)
    operands: list[Any] = [value if keep_numbers and isinstance(value, NUMBERS) else array(value) for value in values]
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
    items = setting(value)
    try:
        return tuple(map(operator.index, items if isinstance(items, Iterable) else (items,)))
    except TypeError:
        raise ShapeError(f"the {role} of {name} is {value!r}", remedy="Give an integer or a tuple of them.") from None


def axes_or_all(name: str, axis: Any) -> int | Shape | None:
    """To MindSpore, no axes mean all of them."""
    return axis if axis is None or type(axis) is int else integers(name, "axis", axis) or None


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
