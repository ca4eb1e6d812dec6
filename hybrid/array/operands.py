"""Reading the arguments of an operation on tensors: data, dtypes and shapes."""

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.array.functions import launch, setting, shaped
from hybrid.errors import HybridError, ShapeError
from hybrid.ir.dtypes import DType

Shape = tuple[int, ...]


def numbers_of(data: Any, dtype: Any) -> NDArray[Any]:
    """With no dtype, Python's floats become float32."""
    try:
        array = np.asarray(data)
        if dtype is not None and not hasattr(data, "dtype") and _holds_numbers(array):
            # Python's numbers are converted one by one, so that an int stays exact or raises OverflowError.
            kind = DType.of(dtype)
            array = np.asarray(data, kind.numpy if kind.is_integer else "float64" if array.dtype == object else None)
        if dtype is None:
            dtype = "float32" if array.dtype == np.float64 and not hasattr(data, "dtype") else array.dtype
        if array.dtype.kind in "biufV" and not isinstance(data, np.ma.MaskedArray):
            return array.astype(DType.of(dtype).numpy, copy=False)
    except (TypeError, ValueError) as error:
        if isinstance(error, HybridError):
            raise
    problem = f"cannot make a Tensor of dtype {dtype} from {type(data).__name__} data"
    raise ShapeError(problem, remedy=f"Give a regular array of numbers, and one of {', '.join(map(str, DType))}.")


def _holds_numbers(array: NDArray[Any]) -> bool:
    """NumPy keeps an int of more than 64 bits as an object."""
    if array.dtype == object:
        return all(isinstance(each, int | float) for each in array.flat)
    return array.dtype.kind in "biuf"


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


def broadcast_copy(x: Any, shape: Any) -> Any:
    """An extent of -1 keeps the input's."""
    given = integers("broadcast_to", "shape", shape)
    own = (-1,) * (len(given) - x.ndim) + x.shape
    target = tuple(kept if extent == -1 else extent for extent, kept in zip(given, own, strict=False))
    return launch("broadcast_to", shaped, x, outline(target), by=np.broadcast_to)
