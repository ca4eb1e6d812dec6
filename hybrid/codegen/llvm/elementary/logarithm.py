"""Logarithms and powers. Each writes x as 2**k * m with m near 1; k carries the special cases into the result."""

import math

from hybrid.codegen.llvm.elementary import coefficients
from hybrid.codegen.llvm.elementary.coefficients import ATANH, ATANH_TAIL, LN2, LN2_PARTS, LOG1P, LOG2_E, LOG10_E
from hybrid.codegen.llvm.elementary.exact import decompose, is_integer, product_and_error, sum_and_error
from hybrid.codegen.llvm.elementary.exponential import exp, exp_of_sum
from hybrid.codegen.llvm.elementary.lanes import DOUBLE, SINGLE, Lanes, polynomial, where

# Beyond this exponent every base but 1 overflows or underflows.
_HUGE_EXPONENT = 2.0**70


def log(x: Lanes) -> Lanes:
    k, m = decompose(x)
    return k.mul_add(LN2, _log_near_one(m))


def log2(x: Lanes) -> Lanes:
    k, m = decompose(x)
    return _log_near_one(m).mul_add(LOG2_E, k)


def log10(x: Lanes) -> Lanes:
    """The constant comes in two parts so that powers of ten give integers."""
    k, m = decompose(x)
    high, low = coefficients.LOG10_2_PARTS[x.format]
    return k.mul_add(high, _log_near_one(m).mul_add(LOG10_E, k * low))


def log1p(x: Lanes) -> Lanes:
    rounded = x + 1
    k, m = decompose(rounded)
    correction = where(k.is_finite(), (x - (rounded - 1)) / rounded, k)
    return k.mul_add(LN2, _log_near_one(m) + correction).with_sign_of(x)


def power(x: Lanes, y: Lanes) -> Lanes:
    """e**(y * log|x|), with the special cases of C99. The product needs some ten bits more than the format has."""
    bounded = y.at_least(-_HUGE_EXPONENT).at_most(_HUGE_EXPONENT)
    if x.format is SINGLE:
        size = exp(bounded.to(DOUBLE) * log(abs(x).to(DOUBLE))).to(SINGLE)
    else:
        high, low = _log_and_error(abs(x))
        product, error = product_and_error(bounded, high)
        size = exp_of_sum(product, bounded.mul_add(low, error))
    whole = is_integer(y)
    signed = where(whole & ~is_integer(y * 0.5), size.with_sign_of(x), size)
    real = where((x < 0) & x.is_finite() & ~whole, math.nan, signed)
    return where(x.equals(1) | y.equals(0), 1, real)


def _log_near_one(m: Lanes) -> Lanes:
    f = m - 1
    if m.format is SINGLE:
        return (f * f).mul_add(polynomial(f, LOG1P), f)
    # log m = 2 atanh s, which needs far fewer terms. 2s = f - s * f keeps the leading term exact.
    s = f / (m + 1)
    z = s * s
    return s.mul_add(z.mul_add(polynomial(z, ATANH), -f), f)


def _log_and_error(x: Lanes) -> tuple[Lanes, Lanes]:
    """log x to about 62 bits, as k ln 2 + 2s + s**3 * (2/3 + ...) with s = (m - 1) / (m + 1), in float64."""
    k, m = decompose(x)
    f = m - 1
    divisor, divisor_error = sum_and_error(x.like(2), f)
    s = f / divisor
    back, back_error = product_and_error(s, divisor)
    # 1 / divisor = (1 - s) / 2, and the slope of 2 atanh s is 2 / (1 - s**2).
    from_s_error = (f - back - back_error - s * divisor_error) / (s + 1)

    z, z_error = product_and_error(s, s)
    cube, cube_error = product_and_error(z, s)
    cube_error = z_error.mul_add(s, cube_error)
    two_thirds, two_thirds_error = coefficients.TWO_THIRDS_PARTS
    series, series_error = sum_and_error(x.like(two_thirds), z.mul_add(polynomial(z, ATANH_TAIL), two_thirds_error))
    tail, tail_error = product_and_error(cube, series)
    tail_error = cube.mul_add(series_error, cube_error.mul_add(series, tail_error))

    ln2_high, ln2_low = LN2_PARTS[DOUBLE]
    total, first_error = sum_and_error(k * ln2_high, s * 2)
    total, second_error = sum_and_error(total, tail)
    total, error = sum_and_error(total, k.mul_add(ln2_low, first_error + second_error + (tail_error + from_s_error)))
    return where(k.is_finite(), total, k), error
