"""The hyperbolic functions but tanh, their inverses, hypot and cbrt. Each is a short formula in other functions."""

import math

from hybrid.codegen.llvm.elementary.coefficients import LN2
from hybrid.codegen.llvm.elementary.exponential import exp2, expm1, half_exp, log1p, log2, split_in_halves
from hybrid.codegen.llvm.elementary.lanes import Lanes, polynomial, where

_FAR = 2.0**28  # beside the square of this, 1 is lost
_ONE_SIDED = 20.0  # beside e to this power, its reciprocal is lost


def sinh(x: Lanes) -> Lanes:
    rise = expm1(abs(x))
    return where(abs(x) > _ONE_SIDED, half_exp(abs(x)), (rise + rise / (rise + 1)) * 0.5).with_sign_of(x)


def cosh(x: Lanes) -> Lanes:
    half = half_exp(abs(x))
    return (half + x.like(0.25) / half).at_least(1)


def asinh(x: Lanes) -> Lanes:
    size = abs(x)
    square = size * size
    return _log_of_sum(size, size + square / ((square + 1).sqrt() + 1)).with_sign_of(x)


def acosh(x: Lanes) -> Lanes:
    excess = x - 1
    return where(x < 1, math.nan, _log_of_sum(x, excess + (excess * (x + 1)).sqrt()))


def _log_of_sum(x: Lanes, less_one: Lanes) -> Lanes:
    """log(x + sqrt(x**2 ± 1)), given that sum less one. Far out, where it would overflow, it is 2x."""
    is_far = x > _FAR
    return log1p(where(is_far, x - 1, less_one)) + where(is_far, LN2, x.like(0))


def atanh(x: Lanes) -> Lanes:
    size = abs(x)
    return (log1p(size * 2 / (1 - size)) * 0.5).with_sign_of(x)


def hypot(x: Lanes, y: Lanes) -> Lanes:
    """Both are scaled by a power of two, to where their squares neither overflow nor vanish."""
    a, b, bias = abs(x), abs(y), x.format.bias
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    far, step = 2.0 ** (bias // 3), 2.0 ** (bias * 3 // 4)
    scale, back = (where(larger > far, 1 / n, where(larger < 1 / far, n, x.like(1))) for n in (step, 1 / step))
    larger, smaller = larger * scale, smaller * scale
    length = larger.mul_add(larger, smaller * smaller).sqrt() * back
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, length)


def cbrt(x: Lanes) -> Lanes:
    """A rough root is cut to half of its bits, so that its square is exact, and a series in the residual mends it."""
    rough, _ = split_in_halves(exp2(log2(abs(x)) * (1 / 3)))
    residual = (abs(x) / (rough * rough) - rough) / rough
    root = (rough * residual).mul_add(polynomial(residual, (1 / 3, -1 / 9, 5 / 81)), rough)
    return where(x.is_finite() & ~x.equals(0), root.with_sign_of(x), x)
