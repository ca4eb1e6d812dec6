"""The bits of numbers: `view`, and the primitives that `script/bits.py` translates."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays.primitives import astype, compile_time, implements, primitive, require, standing_for
from hybrid.ir.dtypes import DType


@primitive
def bit_cast(a: Any, dtype: Any, source: Any = None) -> Any:
    """A number, or each element of an array, read as another dtype of the same size. It is first cast to `source`."""
    return np.array(a, source).view(DType.of(dtype).numpy)[()]


@primitive
def population(word: Any) -> Any:
    """How many bits of an unsigned integer are set."""
    return type(word)(int(word).bit_count())


@primitive
def is_python_number(value: Any) -> bool:
    return type(value) in (bool, int, float)


@primitive
def without_gradient(value: Any) -> Any:
    """A copy of a number, an array or a tuple of them, which is a constant to every differentiation."""
    if isinstance(value, tuple | list):
        return type(value)(map(without_gradient, value))
    return value.copy() if isinstance(value, np.ndarray) else value


@compile_time
def unsigned(dtype: Any) -> Any:
    """The unsigned integer of the same size."""
    return np.dtype(f"u{DType.of(dtype).size}")


@compile_time
def _size(dtype: Any) -> int:
    return DType.of(dtype).size


@compile_time
def _dtype(spelling: Any) -> Any:
    return DType.of(spelling).numpy


@implements(method="view")
def _view(a: Any, dtype: Any = None) -> Any:
    if dtype is None or _dtype(dtype) == a.dtype:
        return a
    if a.ndim == 0:
        return bit_cast(a, dtype)
    if _size(dtype) == _size(a.dtype):
        return standing_for(astype(bit_cast(a, dtype), dtype), a)
    words = bit_cast(a, unsigned(a.dtype))
    resized = _split(words, unsigned(dtype)) if _size(dtype) < _size(a.dtype) else _joined(words, unsigned(dtype))
    return standing_for(astype(bit_cast(resized, dtype), dtype), a)


# The first part of a word is its least significant, as on every processor that we compile for.
def _split(words: Any, dtype: Any) -> Any:
    count = _size(words.dtype) // _size(dtype)
    parts = np.zeros((*words.shape[:-1], words.shape[-1] * count), dtype)
    for at in np.ndindex(words.shape):
        for k in range(count):
            parts[(*at[:-1], at[-1] * count + k)] = words[at] >> words.dtype.type(8 * _size(dtype) * k)
    return parts


def _joined(parts: Any, dtype: Any) -> Any:
    count = _size(dtype) // _size(parts.dtype)
    require(parts.shape[-1] % count == 0, "the last axis is not a whole number of the new items", "Pad it or cut it.")
    words = np.zeros((*parts.shape[:-1], parts.shape[-1] // count), dtype)
    for at in np.ndindex(words.shape):
        for k in range(count):
            words[at] |= dtype.type(parts[(*at[:-1], at[-1] * count + k)]) << dtype.type(8 * _size(parts.dtype) * k)
    return words
