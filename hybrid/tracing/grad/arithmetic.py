"""What a tape does to arrays apart from the user's kernels. Being kernels, these are traced and differentiated too."""

from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.kernel import RECORDER, kernel
from hybrid.frontends.script.intrinsics import grid, output_tensor
from hybrid.ir.dtypes import is_bfloat16
from hybrid.runtime.foreign import library_of

_SMALLEST_COMPILED = 1 << 18  # cells. NumPy copies or fills fewer before threads would have started


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | Tensor) or library_of(leaf) is not None


def is_float(array: Any) -> bool:
    return array.dtype.kind == "f" or is_bfloat16(array.dtype)


def native(array: Any) -> Any:
    """A NumPy array or a Tensor with the same memory."""
    library = None if isinstance(array, Tensor) else library_of(array)
    return Tensor(library.borrow(array)) if library else array


def converted(value: Any, dtype: np.dtype[Any]) -> Any:
    return value if value.dtype == dtype else convert(value, dtype.name)


def copied(value: Any) -> Any:
    if _is_small(value):
        return Tensor(value.asnumpy().copy()) if isinstance(value, Tensor) else value.copy()
    return convert(value, value.dtype.name)


def filled(like: Any, number: int) -> Any:
    return np.full(like.shape, number, like.dtype.name) if _is_small(like) else fill(like, number)


def _is_small(value: Any) -> bool:
    return RECORDER.get() is None and value.device == "cpu" and value.size < _SMALLEST_COMPILED


@kernel
def convert(x: Any, dtype: str) -> Any:
    y = output_tensor(x.shape, dtype)
    for at in grid(x.shape):
        y[at] = x[at]
    return y


@kernel
def fill(like: Any, number: int) -> Any:
    y = output_tensor(like.shape, like.dtype)
    for at in grid(like.shape):
        y[at] = number
    return y


@kernel
def accumulate(total: Any, term: Any) -> Any:
    y = output_tensor(total.shape, total.dtype)
    for at in grid(total.shape):
        y[at] = total[at] + term[at]
    return y


@kernel
def assign(target: Any, value: Any) -> None:
    for at in grid(target.shape):
        target[at] = value[at]
