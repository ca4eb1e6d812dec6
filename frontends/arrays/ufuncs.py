"""Element-wise functions that are not rows of the IR's operator table."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.primitives import elementwise, implements, implements_ufunc, is_python_int


def cast(a: Any, dtype: Any) -> Any:
    """Unlike `astype`, it makes no array, and does nothing to one that has the dtype."""
    return a if np.result_type(a) == np.dtype(dtype) else np.dtype(dtype).type(a)


def update(out: Any, value: Any) -> Any:
    """What a ufunc does with `out=`."""
    primitives.require_same_kind(value.dtype, out.dtype)
    out[...] = cast(value, out.dtype)
    return out


@implements(method="clip")
def _clip_method(a: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        return np.copy(a)
    if min is not None:
        a = elementwise(_at_least, a, min)
    return a if max is None else elementwise(_at_most, a, max)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, min: Any = None, max: Any = None) -> Any:
    a = _clip_method(a, min if a_min is None else a_min, max if a_max is None else a_max)
    return a if out is None else update(out, a)


# At a bound the gradient goes to `x`, as in PyTorch. `maximum` and `minimum` would give it to a constant.
# As in NumPy, a Python int that no value can reach need not fit the dtype.
def _at_least(x: Any, low: Any) -> Any:
    if np.result_type(x).kind in ("i", "u") and is_python_int(low):
        return np.maximum(x, max(low, np.iinfo(np.result_type(x)).min))
    return np.where(low <= x, x, np.maximum(x, low))


def _at_most(x: Any, high: Any) -> Any:
    if np.result_type(x).kind in ("i", "u") and is_python_int(high):
        return np.minimum(x, min(high, np.iinfo(np.result_type(x)).max))
    return np.where(x <= high, x, np.minimum(x, high))


@implements_ufunc(np.fmod)
def _fmod(x: Any, y: Any) -> Any:
    """`%` agrees where the signs do. Only a positive operand is negated, so nothing overflows."""
    if np.result_type(x, y).kind in ("b", "u"):
        return x % y
    a, b = cast(x, np.result_type(x, y)), cast(y, np.result_type(x, y))
    return a % -b if a < 0 < b else -(-a % b) if b < 0 < a else a % b


@implements(np.fabs)
def _fabs(x: Any, /) -> Any:
    return np.copysign(x, 1)


@implements(np.reciprocal)
def _reciprocal(x: Any, /) -> Any:
    return cast(np.divide(1, x), np.result_type(x))


@implements(np.divmod)
def _divmod(x: Any, y: Any, /) -> Any:
    return np.floor_divide(x, y), np.remainder(x, y)


@implements_ufunc(np.logical_and)
def _logical_and(x: Any, y: Any) -> Any:
    return bool(x) & bool(y)


@implements_ufunc(np.logical_or)
def _logical_or(x: Any, y: Any) -> Any:
    return bool(x) | bool(y)


@implements_ufunc(np.logical_xor)
def _logical_xor(x: Any, y: Any) -> Any:
    return bool(x) ^ bool(y)


@implements_ufunc(np.logical_not)
def _logical_not(x: Any) -> Any:
    return not x
