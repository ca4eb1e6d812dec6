"""The functions of Python's `math` that are no operator of ours, and `round` with digits, written in the language."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.frontends.arrays.bits import is_python_number
from hybrid.frontends.arrays.primitives import compile_time, is_python_int, unsupported
from hybrid.frontends.arrays.ufuncs import require_integers

_EXACT_POWERS_OF_TEN = 22  # in float64


def _whole(name: str, number: Any) -> Any:
    require_integers(name, np.result_type(number + 0))
    return int(number)


def _frexp(x: Any, /) -> Any:
    fraction, exponent = np.frexp(float(x))
    return float(fraction), int(exponent)


def _ldexp(x: Any, i: Any, /) -> Any:
    return float(np.ldexp(float(x), np.int64(_whole("ldexp", i))))


def _modf(x: Any, /) -> Any:
    fraction, whole = np.modf(float(x))
    return float(fraction), float(whole)


def _fmod(x: Any, y: Any, /) -> Any:
    return float(np.fmod(float(x), float(y)))


def _nextafter(x: Any, y: Any, /) -> Any:
    return float(np.nextafter(float(x), float(y)))


def _degrees(x: Any, /) -> Any:
    return float(x) * (180 / math.pi)


def _radians(x: Any, /) -> Any:
    return float(x) * (math.pi / 180)


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-09, abs_tol: Any = 0.0) -> Any:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("a tolerance is negative")
    x, y = float(a), float(b)
    allowed = max(float(rel_tol) * max(abs(x), abs(y)), float(abs_tol))
    return x == y or (math.isfinite(x) and math.isfinite(y) and abs(x - y) <= allowed)


def _gcd(*integers: Any) -> Any:
    result = 0
    for each in integers:
        result = abs(int(np.gcd(result, _whole("gcd", each))))
    return result


def _lcm(*integers: Any) -> Any:
    result = 1
    for each in integers:
        result = result // max(_gcd(result, each), 1) * abs(int(each))
    return result


def _isqrt(n: Any, /) -> Any:
    """The float root is at most one too large."""
    whole = _whole("isqrt", n)
    if whole < 0:
        raise ValueError("a negative number has no square root")
    root = int(math.sqrt(whole))
    return root - 1 if np.uint64(root) * np.uint64(root) > whole else root


def _perm(n: Any, k: Any = None, /) -> Any:
    total, chosen = _whole("perm", n), _whole("perm", n if k is None else k)
    if total < 0 or chosen < 0:
        raise ValueError("a count is negative")
    result = int(chosen <= total)
    for taken in range(chosen * result):
        result *= total - taken
    return result


def _factorial(n: Any, /) -> Any:
    return _perm(_whole("factorial", n))


def _comb(n: Any, k: Any, /) -> Any:
    """Dividing first keeps every step within the result's size."""
    total, chosen = _whole("comb", n), _whole("comb", k)
    if total < 0 or chosen < 0:
        raise ValueError("a count is negative")
    result = int(chosen <= total)
    for taken in range(min(chosen, total - chosen)):
        common = _gcd(result, taken + 1)
        result = result // common * ((total - taken) // ((taken + 1) // common))
    return result


def _log(x: Any, base: Any, /) -> Any:
    return math.log(x) / math.log(base)


def _hypot(*coordinates: Any) -> Any:
    length = 0.0
    for each in coordinates:
        length = math.hypot(length, each)
    return length


def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return round(number)
    if not is_python_number(number):
        return np.round(number, ndigits)
    scale, is_finer = _power_of_ten(ndigits)
    if not is_python_int(number * 1):
        return _rounded_exactly(float(number), float(scale), is_finer)
    if is_finer:
        return int(number)
    quotient, left = divmod(number, scale)
    return (quotient + (2 * left + quotient % 2 > scale)) * scale


@compile_time
def _power_of_ten(ndigits: int) -> tuple[int, bool]:
    if abs(ndigits) > _EXACT_POWERS_OF_TEN:
        unsupported(f"`round` takes at most {_EXACT_POWERS_OF_TEN} digits in a kernel", "Use `np.round`.")
    return 10 ** abs(ndigits), ndigits >= 0


def _rounded_exactly(x: Any, scale: Any, is_finer: Any) -> Any:
    """Python rounds the exact value. Where scaling it has made a tie, what that rounding lost decides."""
    scaled = x * scale if is_finer else x / scale
    lost = _lost_in_product(x, scale) if is_finer else x - scaled * scale - _lost_in_product(scaled, scale)
    whole = float(np.rint(scaled))
    if abs(scaled - whole) == 0.5 and lost != 0:
        whole = math.copysign(scaled + math.copysign(0.5, lost), x)
    return x if abs(scaled) > 2**53 else whole / scale if is_finer else whole * scale


def _lost_in_product(a: Any, b: Any) -> Any:
    """Dekker's product: halves of 26 bits multiply exactly."""
    a_high, b_high = _upper_half(a), _upper_half(b)
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


def _upper_half(x: Any) -> Any:
    shifted = x * (2**27 + 1)
    return shifted - (shifted - x)


_ON_FLOATS = _frexp, _ldexp, _modf, _fmod, _nextafter, _degrees, _radians, _isclose
_ON_INTEGERS = _gcd, _lcm, _isqrt, _perm, _factorial, _comb
DEFINED_AS: dict[object, Callable[..., Any]] = {
    getattr(math, function.__name__[1:]): function for function in (*_ON_FLOATS, *_ON_INTEGERS)
}
# An operator, its number of arguments, and what it means with any other number.
OTHER_FORMS = (math.log, 1, _log), (math.hypot, 2, _hypot), (builtins.round, 1, _round)
