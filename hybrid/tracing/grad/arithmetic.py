"""What a tape does to arrays apart from the user's kernels. Being kernels, these are traced and differentiated too."""

from typing import Any

import numpy as np

from hybrid.array.functions import launch
from hybrid.array.tensor import Tensor
from hybrid.dispatch.call import INTERCEPTOR
from hybrid.dispatch.placement import foreign_library
from hybrid.ir.dtypes import is_bfloat16

_NATIVE = (np.ndarray, Tensor)
_SMALLEST_COMPILED = 1 << 18  # elements. NumPy copies or fills fewer before threads would have started


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, _NATIVE) or foreign_library(leaf) is not None


def is_float(array: Any) -> bool:
    return array.dtype.kind == "f" or is_bfloat16(array.dtype)


def native(array: Any) -> Any:
    """A NumPy array or a Tensor with the same memory."""
    return Tensor(library.borrow(array)) if (library := foreign_library(array)) else array


def converted(value: Any, dtype: np.dtype[Any]) -> Any:
    return value if value.dtype == dtype else launch("convert", np.array, value, dtype=dtype.name)


def copied(value: Any) -> Any:
    if _is_small(value):
        return Tensor.wrap(value.storage().copy()) if isinstance(value, Tensor) else value.copy()
    return launch("copy", np.array, value)


def filled(like: Any, number: int) -> Any:
    return (
        np.full(like.shape, number, like.dtype.name) if _is_small(like) else launch("fill", np.full_like, like, number)
    )


def _is_small(value: Any) -> bool:
    return INTERCEPTOR.get() is None and value.size < _SMALLEST_COMPILED and value.device == "cpu"


def accumulate(total: Any, term: Any) -> Any:
    return launch("accumulate", np.add, total, term)
