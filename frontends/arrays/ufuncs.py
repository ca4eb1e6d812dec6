"""Element-wise functions that are not rows of the IR's operator table."""

import math
from typing import Any

import numpy as np

from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.bits import is_python_number, population, unsigned
from hybrid.frontends.arrays.primitives import compile_time, elementwise, implements, implements_ufunc, is_python_int
from hybrid.ir.dtypes import DType, promote

_LN2 = math.log(2)


def cast(a: Any, dtype: Any) -> Any:
    """Unlike `astype`, it makes no array, and does nothing to one that has the dtype."""
    is_ready = np.result_type(a) == np.dtype(dtype) and not is_python_number(a)
    return a if is_ready else np.dtype(dtype).type(a)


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
    """`%` agrees where the signs do. Only an operand that is not negative is negated, so nothing overflows."""
    if np.result_type(x, y).kind in ("b", "u"):
        return x % y
    a, b = cast(x, np.result_type(x, y)), cast(y, np.result_type(x, y))
    is_negative = np.signbit(a) if a.dtype.kind == "f" else a < 0
    is_flipped = (b < 0) & ~is_negative
    left = np.where(is_flipped, -a, a) % np.where(is_negative & (b > 0), -b, b)
    return np.where(is_flipped, -left, left)


@implements(np.fabs)
def _fabs(x: Any, /) -> Any:
    return np.abs(cast(x, float_dtype(x)))


@implements(np.reciprocal)
def _reciprocal(x: Any, /) -> Any:
    return cast(np.divide(1, x), np.int8 if np.result_type(x).kind == "b" else np.result_type(x))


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


@compile_time
def _as_float(dtype: Any) -> Any:
    if np.dtype(dtype).kind == "c":
        raise primitives.CastingError("this function takes no complex numbers", remedy="Give it `z.real` or `abs(z)`.")
    return dtype if DType.of(dtype).is_float else promote(DType.of(dtype), DType.FLOAT16).numpy


def float_dtype(*operands: Any) -> Any:
    """That of the result of a ufunc which has only float forms."""
    return _as_float(np.result_type(*operands))


@compile_time
def require_integers(name: str, dtype: Any) -> None:
    if np.dtype(dtype).kind not in "iu":
        raise primitives.CastingError(f"`{name}` needs integers, not {dtype}", remedy="Convert them with `astype`.")


@implements_ufunc(np.fmax)
def _fmax(x: Any, y: Any) -> Any:
    a, b = cast(x, np.result_type(x, y)), cast(y, np.result_type(x, y))
    return np.where((b > a) | (a != a), b, a)


@implements_ufunc(np.fmin)
def _fmin(x: Any, y: Any) -> Any:
    a, b = cast(x, np.result_type(x, y)), cast(y, np.result_type(x, y))
    return np.where((b < a) | (a != a), b, a)


@implements_ufunc(np.heaviside)
def _heaviside(x: Any, at_zero: Any) -> Any:
    dtype = float_dtype(x, at_zero)
    return np.where(x == 0, cast(at_zero, dtype), np.maximum(np.sign(cast(x, dtype)), 0))


@implements(np.float_power)
def _float_power(x: Any, y: Any, /) -> Any:
    dtype = np.result_type(x, y, np.float64)
    return np.power(cast(x, dtype), cast(y, dtype))


@implements_ufunc(np.logaddexp2)
def _logaddexp2(x: Any, y: Any) -> Any:
    """Equal operands, which may be infinite, share the gradient."""
    a, b = cast(x, float_dtype(x, y)), cast(y, float_dtype(x, y))
    gap = np.where(a == b, 0, -np.abs(a - b))
    return np.where(a == b, a / 2 + b / 2, np.maximum(a, b)) + np.log1p(np.exp2(gap)) / _LN2


@implements(np.deg2rad, np.radians)
def _radians(x: Any, /) -> Any:
    return np.multiply(cast(x, float_dtype(x)), np.pi / 180)


@implements(np.rad2deg, np.degrees)
def _degrees(x: Any, /) -> Any:
    return np.multiply(cast(x, float_dtype(x)), 180 / np.pi)


@implements_ufunc(np.gcd)
def _gcd(x: Any, y: Any) -> Any:
    dtype = np.result_type(x, y)
    require_integers("gcd", dtype)
    return cast(_euclid(_magnitude(x, dtype), _magnitude(y, dtype)), dtype)


@implements_ufunc(np.lcm)
def _lcm(x: Any, y: Any) -> Any:
    dtype = np.result_type(x, y)
    require_integers("lcm", dtype)
    a, b = _magnitude(x, dtype), _magnitude(y, dtype)
    return cast(a // np.maximum(_euclid(a, b), 1) * b, dtype)


def _magnitude(x: Any, dtype: Any) -> Any:
    """Unsigned, so that the lowest integer has one too."""
    return cast(np.abs(cast(x, dtype)), unsigned(dtype))


def _euclid(a: Any, b: Any) -> Any:
    while b != 0:
        a, b = b, a % b
    return a


@implements_ufunc(np.bitwise_count)
def _bitwise_count(x: Any) -> Any:
    require_integers("bitwise_count", np.result_type(x, np.uint8))
    return np.uint8(population(_magnitude(x, np.result_type(x))))
