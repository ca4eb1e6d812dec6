"""The ufuncs that take a float apart, or put one together."""

from typing import Any

import numpy as np

from hybrid.frontends.arrays.bits import bit_cast, unsigned, without_gradient
from hybrid.frontends.arrays.primitives import astype, elementwise, implements, implements_ufunc
from hybrid.frontends.arrays.ufuncs import cast, float_dtype, require_integers


def _widened(x: Any) -> Any:
    """As a float32 or a float64, whichever holds it."""
    return cast(x, np.result_type(float_dtype(x), np.float32))


def _stored_as(x: Any, dtype: Any) -> Any:
    """Unlike `cast`, this leaves an array of 16-bit floats in their own dtype."""
    return x if np.result_type(x) == dtype else astype(x, dtype)


@implements_ufunc(np.signbit)
def _signbit(x: Any) -> Any:
    return np.copysign(1, _widened(x)) < 0


@implements(np.modf)
def _modf(x: Any, /) -> Any:
    x = cast(x, float_dtype(x))
    return elementwise(_fraction, x), np.trunc(x)


def _fraction(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.isinf(x), np.copysign(0, x), np.where(np.signbit(x), -(whole - x), x - whole))


@implements(np.frexp)
def _frexp(x: Any, /) -> Any:
    exponent = elementwise(_exponent, x)
    return _ldexp(x, -exponent), exponent


def _exponent(x: Any) -> Any:
    size = np.abs(_widened(x))
    info = np.finfo(size.dtype)
    is_subnormal = size < info.smallest_normal
    normal = np.where(is_subnormal, size / info.eps, size)
    biased = np.int32(bit_cast(normal, unsigned(size.dtype)) >> info.nmant)
    exponent = np.where(is_subnormal, biased - info.nmant, biased) + info.minexp
    return np.where((size > 0) & (size < np.inf), exponent, 0)


@implements(np.ldexp)
def _ldexp(x: Any, exponent: Any, /) -> Any:
    require_integers("ldexp", np.result_type(exponent, np.int32))
    return _stored_as(elementwise(_scaled, x, exponent), float_dtype(x))


def _scaled(x: Any, exponent: Any) -> Any:
    """Three normal powers of two span the whole range. Only the last product can round to anything but zero."""
    result = _widened(x)
    info = np.finfo(result.dtype)
    wanted = np.int32(_clamped(cast(exponent, np.result_type(exponent, np.int32)), 3 * info.minexp, -3 * info.minexp))
    last = _clamped(wanted, info.minexp, -info.minexp)
    middle = _clamped(wanted - last, info.minexp, -info.minexp)
    for part in (wanted - last - middle, middle, last):
        result = result * bit_cast(cast(part + (info.maxexp - 1), unsigned(result.dtype)) << info.nmant, result.dtype)
    return result


def _clamped(x: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


@implements(np.nextafter)
def _nextafter(x: Any, toward: Any, /) -> Any:
    dtype = float_dtype(x, toward)
    x, toward = cast(x, dtype), cast(toward, dtype)
    return _stored_as(elementwise(_following, _neighbour(x, toward, dtype), x, toward), dtype)


def _neighbour(x: Any, toward: Any, dtype: Any) -> Any:
    return bit_cast(elementwise(_next_word, bit_cast(x, unsigned(dtype), dtype), x, toward), dtype)


def _next_word(word: Any, x: Any, toward: Any) -> Any:
    """Floats of one sign are ordered as their bits are."""
    sign = word.dtype.type(toward < 0) << (8 * word.dtype.itemsize - 1)
    return np.where(x == 0, sign | 1, np.where((x < toward) == (x > 0), word + 1, word - 1))


def _following(neighbour: Any, x: Any, toward: Any) -> Any:
    """The neighbour, with the gradient of `x`."""
    nothing = np.where(np.isfinite(x), without_gradient(x) - x, 0)
    unordered = np.where(x == toward, without_gradient(toward), x + toward)
    return np.where((x < toward) | (x > toward), neighbour, unordered) - nothing


@implements(np.spacing)
def _spacing(x: Any, /) -> Any:
    dtype = float_dtype(x)
    x = without_gradient(cast(x, dtype))
    return np.where(np.isfinite(x), _neighbour(x, _away(x, dtype), dtype) - x, np.nan)


def _away(x: Any, dtype: Any) -> Any:
    """NumPy measures away from zero, but upward for a float16."""
    return np.inf if dtype == np.float16 else np.where(x < 0, -np.inf, np.inf)
