"""The bits of numbers: `view`, and the primitives that `script/bits.py` translates."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays.primitives import (
    astype,
    compile_time,
    from_parts,
    implements,
    primitive,
    require,
    standing_for,
    unsupported,
)
from hybrid.frontends.element_types import element_type, part_of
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
    return type(value) in (bool, int, float, complex)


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
    return element_type(dtype).size


@compile_time
def _dtypes(spelling: Any) -> Any:
    """The dtype, and that of its real part."""
    return element_type(spelling).numpy, part_of(element_type(spelling)).numpy


@implements(method="view")
def _view(a: Any, dtype: Any = None) -> Any:
    wanted, part = _dtypes(a.dtype if dtype is None else dtype)
    if wanted == a.dtype:
        return a
    if a.ndim == 0:
        if "c" in (a.dtype.kind, wanted.kind):
            unsupported("a number cannot be viewed as a complex one, or the other way round", "View its array.")
        return bit_cast(a, wanted)
    reals = _as_reals(_interleaved(a) if a.dtype.kind == "c" else a, part)
    return standing_for(_paired(reals) if wanted.kind == "c" else reals, a)


def _as_reals(a: Any, dtype: Any) -> Any:
    if _size(dtype) != _size(a.dtype):
        resize = _split if _size(dtype) < _size(a.dtype) else _joined
        a = resize(bit_cast(a, unsigned(a.dtype)), unsigned(dtype))
    return astype(a if a.dtype == dtype else bit_cast(a, dtype), dtype)


def _interleaved(z: Any) -> Any:
    parts = np.zeros((*z.shape[:-1], 2 * z.shape[-1]), z.real.dtype)
    for at in np.ndindex(z.shape):
        parts[(*at[:-1], 2 * at[-1])], parts[(*at[:-1], 2 * at[-1] + 1)] = z[at].real, z[at].imag
    return parts


def _paired(parts: Any) -> Any:
    z = _with_fewer(parts, 2, np.result_type(parts, 1j))
    for at in np.ndindex(z.shape):
        z[at] = from_parts(parts[(*at[:-1], 2 * at[-1])], parts[(*at[:-1], 2 * at[-1] + 1)])
    return z


def _with_fewer(parts: Any, count: Any, dtype: Any) -> Any:
    require(parts.shape[-1] % count == 0, "the last axis is not a whole number of the new items", "Pad it or cut it.")
    return np.zeros((*parts.shape[:-1], parts.shape[-1] // count), dtype)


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
    words = _with_fewer(parts, count, dtype)
    for at in np.ndindex(words.shape):
        for k in range(count):
            words[at] |= dtype.type(parts[(*at[:-1], at[-1] * count + k)]) << dtype.type(8 * _size(parts.dtype) * k)
    return words


@primitive
def not_differentiable(x: Any) -> Any:
    """A Python float as it is. A gradient that would go through it is refused."""
    return x
