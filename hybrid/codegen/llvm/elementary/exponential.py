"""exp and its relatives, and erf. The first write x as n * ln 2 + r with |r| <= ln 2 / 2, so e**x = 2**n * e**r."""

from hybrid.codegen.llvm.elementary.coefficients import COTH, ERF, ERFC_ROOT, EXP, EXPM1, LN2, LN2_PARTS, LOG2_E
from hybrid.codegen.llvm.elementary.exact import PowerOfTwo, half_power_of_two, sum_and_error
from hybrid.codegen.llvm.elementary.lanes import DOUBLE, SINGLE, Lanes, polynomial, where

# e**x is infinite above this.
_OVERFLOW = {SINGLE: 89.0, DOUBLE: 710.0}
# e**x is zero below this, by a margin: results on the edge of the subnormals are slow on some processors.
_UNDERFLOW = {SINGLE: -150.0, DOUBLE: -900.0}
# e**-x is lost beside 1 above this.
_NEGLIGIBLE = {SINGLE: 20.0, DOUBLE: 40.0}

# erf rounds to 1 from here on.
_SATURATED = {SINGLE: 4.0, DOUBLE: 6.0}


def exp(x: Lanes) -> Lanes:
    x = _clamp(x)
    power = PowerOfTwo(x, LOG2_E)
    return power.times(_exp_near_zero(_remainder(x, power.n)))


def exp2(x: Lanes) -> Lanes:
    x = x.at_least(_UNDERFLOW[x.format] * LOG2_E).at_most(_OVERFLOW[x.format] * LOG2_E)
    power = PowerOfTwo(x, 1.0)
    return power.times(_exp_near_zero((x - power.n) * LN2))


def exp_of_sum(high: Lanes, low: Lanes) -> Lanes:
    """e**(high + low) for a tiny `low`, which is ignored where the result is out of range.

    All but the last rounding are small, so a result that the format can hold comes out exactly.
    """
    x = _clamp(high)
    power = PowerOfTwo(x, LOG2_E)
    ln2_high, ln2_low = LN2_PARTS[x.format]
    low = where(x.equals(high), low, x.like(0))
    r, r_error = sum_and_error(power.n.mul_add(-ln2_high, x), power.n.mul_add(-ln2_low, low))
    linear, linear_error = sum_and_error(x.like(1), r)
    rest = (r * r).mul_add(polynomial(r, EXPM1[x.format]), r_error.mul_add(linear, linear_error))
    return power.times(linear + rest)


def expm1(x: Lanes) -> Lanes:
    clamped = x.at_least(-_NEGLIGIBLE[x.format]).at_most(_OVERFLOW[x.format])
    # 2**n itself can overflow when the result does not.
    n, half_power = half_power_of_two(clamped, LOG2_E)
    r = _remainder(clamped, n)
    near_zero = (r * r).mul_add(polynomial(r, EXPM1[x.format]), r)
    return where(n.equals(0), near_zero.with_sign_of(x), half_power.mul_add(near_zero, half_power - 0.5) * 2)


def tanh(x: Lanes) -> Lanes:
    """With c = r * coth(r), e**2r = (c + r) / (c - r): that division merges with the one in tanh."""
    size = abs(x).at_most(_NEGLIGIBLE[x.format] / 2)
    n, half_power = half_power_of_two(size, 2 * LOG2_E)
    # One float32 is close enough to ln 2 here, because tanh flattens out as n grows.
    r = n.mul_add(-LN2 / 2, size) if x.format is SINGLE else _remainder(size, n, 0.5)
    c = polynomial(r * r, (1, *COTH[x.format]))
    weight, growth = half_power - 0.5, c + r
    return (weight.mul_add(growth, r) / weight.mul_add(growth, c)).with_sign_of(x)


def sigmoid(x: Lanes) -> Lanes:
    """Takes e**-|x| as a ratio, like tanh. 1 / (1 + e**-x) would overflow before the subnormal results."""
    falling = (-abs(x)).at_least(_UNDERFLOW[x.format])
    power = PowerOfTwo(falling, LOG2_E)
    r = _remainder(falling, power.n)
    # r * coth(r / 2): the halving goes into the coefficients.
    c = polynomial(r * r, [2 * term / 4**degree for degree, term in enumerate((1, *COTH[x.format]))])
    above, below = power.times(c + r), c - r
    return where(x < 0, above, below) / (above + below)


def _clamp(x: Lanes) -> Lanes:
    return x.at_least(_UNDERFLOW[x.format]).at_most(_OVERFLOW[x.format])


def _remainder(x: Lanes, n: Lanes, unit: float = 1.0) -> Lanes:
    """x - n * unit * ln 2, where `unit` is a power of two."""
    for part in LN2_PARTS[x.format]:
        x = n.mul_add(-unit * part, x)
    return x


def _exp_near_zero(r: Lanes) -> Lanes:
    return polynomial(r, (1, *EXP[r.format]))


def erf(x: Lanes) -> Lanes:
    """From two polynomials, and no exponential."""
    size = abs(x).at_most(_SATURATED[x.format])
    near_zero = size.mul_add(polynomial(size * size, ERF[x.format]), size)
    # erfc falls too fast for a short polynomial, but its eighth root does not.
    root = polynomial(size - 1, ERFC_ROOT[x.format])
    for _ in range(2):
        root = root * root
    return where(size < 1, near_zero, root.mul_add(-root, 1)).with_sign_of(x)
