"""Exponentials, logarithms and powers, and the functions that are made of them.

An exponential writes x as n * ln 2 + r with |r| <= ln 2 / 2, so e**x = 2**n * e**r. A logarithm writes x as 2**k * m
with m near 1, and k carries the special cases into the result.
"""

import math

from llvmlite import ir

from hybrid.codegen.llvm.elementary import coefficients
from hybrid.codegen.llvm.elementary.coefficients import LN2, LN2_PARTS, LOG2_E
from hybrid.codegen.llvm.elementary.lanes import DOUBLE, SINGLE, Lanes, polynomial, sum_and_error, where
from hybrid.codegen.llvm.emitter import I32, call_intrinsic, numbers

# e**x is infinite above this.
_OVERFLOW = {SINGLE: 89.0, DOUBLE: 710.0}
# e**x is zero below this, by a margin: results on the edge of the subnormals are slow on some processors.
_UNDERFLOW = {SINGLE: -150.0, DOUBLE: -900.0}
# e**-x is lost beside 1 above this.
_NEGLIGIBLE = {SINGLE: 20.0, DOUBLE: 40.0}

# erf rounds to 1 from here on.
_SATURATED = {SINGLE: 4.0, DOUBLE: 6.0}
# Beyond this exponent every base but 1 overflows or underflows.
_HUGE_EXPONENT = 2.0**70
# Immediates of AVX-512.
_CURRENT_ROUNDING = I32(4)
_AROUND_ONE = 0b0011
_NAN_IF_NEGATIVE = 0b1100


def exp(x: Lanes) -> Lanes:
    x = _clamp(x)
    power = PowerOfTwo(x, LOG2_E)
    return power.times(_exp_near_zero(_remainder(x, power.n)))


def half_exp(x: Lanes) -> Lanes:
    """e**x / 2, for x that is not negative. It is finite a little further than e**x is."""
    x = x.at_most(_OVERFLOW[x.format] + 1)
    power = PowerOfTwo(x, LOG2_E)
    return power.times(_exp_near_zero(_remainder(x, power.n)) * 0.5)


def exp2(x: Lanes) -> Lanes:
    x = x.at_least(_UNDERFLOW[x.format] * LOG2_E).at_most(_OVERFLOW[x.format] * LOG2_E)
    power = PowerOfTwo(x, 1.0)
    return power.times(_exp_near_zero((x - power.n) * LN2))


def _exp_of_sum(high: Lanes, low: Lanes) -> Lanes:
    """e**(high + low) for a tiny `low`, which is ignored where the result is out of range.

    All but the last rounding are small, so a result that the format can hold comes out exactly.
    """
    x = _clamp(high)
    power = PowerOfTwo(x, LOG2_E)
    ln2_high, ln2_low = LN2_PARTS[x.format]
    low = where(x.equals(high), low, x.like(0))
    r, r_error = sum_and_error(power.n.mul_add(-ln2_high, x), power.n.mul_add(-ln2_low, low))
    linear, linear_error = sum_and_error(x.like(1), r)
    rest = (r * r).mul_add(polynomial(r, coefficients.EXPM1[x.format]), r_error.mul_add(linear, linear_error))
    return power.times(linear + rest)


def expm1(x: Lanes) -> Lanes:
    clamped = x.at_least(-_NEGLIGIBLE[x.format]).at_most(_OVERFLOW[x.format])
    # 2**n itself can overflow when the result does not.
    n, half_power = half_power_of_two(clamped, LOG2_E)
    r = _remainder(clamped, n)
    near_zero = (r * r).mul_add(polynomial(r, coefficients.EXPM1[x.format]), r)
    return where(n.equals(0), near_zero.with_sign_of(x), half_power.mul_add(near_zero, half_power - 0.5) * 2)


def tanh(x: Lanes) -> Lanes:
    """With c = r * coth(r), e**2r = (c + r) / (c - r): that division merges with the one in tanh."""
    size = abs(x).at_most(_NEGLIGIBLE[x.format] / 2)
    n, half_power = half_power_of_two(size, 2 * LOG2_E)
    # One float32 is close enough to ln 2 here, because tanh flattens out as n grows.
    r = n.mul_add(-LN2 / 2, size) if x.format is SINGLE else _remainder(size, n, 0.5)
    c = polynomial(r * r, (1, *coefficients.COTH[x.format]))
    weight, growth = half_power - 0.5, c + r
    return (weight.mul_add(growth, r) / weight.mul_add(growth, c)).with_sign_of(x)


def sigmoid(x: Lanes) -> Lanes:
    """Takes e**-|x| as a ratio, like tanh. 1 / (1 + e**-x) would overflow before the subnormal results."""
    falling = (-abs(x)).at_least(_UNDERFLOW[x.format])
    power = PowerOfTwo(falling, LOG2_E)
    r = _remainder(falling, power.n)
    # r * coth(r / 2): the halving goes into the coefficients.
    c = polynomial(r * r, [2 * term / 4**degree for degree, term in enumerate((1, *coefficients.COTH[x.format]))])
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
    return polynomial(r, (1, *coefficients.EXP[r.format]))


def erf(x: Lanes) -> Lanes:
    """From two polynomials, and no exponential."""
    size = abs(x).at_most(_SATURATED[x.format])
    near_zero = size.mul_add(polynomial(size * size, coefficients.ERF[x.format]), size)
    # erfc falls too fast for a short polynomial, but its eighth root does not.
    root = polynomial(size - 1, coefficients.ERFC_ROOT[x.format])
    for _ in range(2):
        root = root * root
    return where(size < 1, near_zero, root.mul_add(-root, 1)).with_sign_of(x)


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
    return k.mul_add(high, _log_near_one(m).mul_add(coefficients.LOG10_E, k * low))


def log1p(x: Lanes) -> Lanes:
    rounded = x + 1
    k, m = decompose(rounded)
    correction = where(k.is_finite(), (x - (rounded - 1)) / rounded, k)
    return k.mul_add(LN2, _log_near_one(m) + correction).with_sign_of(x)


def logaddexp(x: Lanes, y: Lanes) -> Lanes:
    """max(x, y) + log(1 + e**-|x - y|). That sum is between 1 and 2, so one halving at most brings it near 1."""
    small = exp(where(x.equals(y), 0, -abs(x - y)))
    is_far = small > 0.5
    rest = _log1p_near_zero(where(is_far, small.mul_add(0.5, -0.5), small))
    return where(x > y, x, y) + where(is_far, rest + LN2, rest)


def power(x: Lanes, y: Lanes) -> Lanes:
    """e**(y * log|x|), with the special cases of C99. The product needs some ten bits more than the format has."""
    bounded = y.at_least(-_HUGE_EXPONENT).at_most(_HUGE_EXPONENT)
    if x.format is SINGLE:
        size = exp(bounded.to(DOUBLE) * log(abs(x).to(DOUBLE))).to(SINGLE)
    else:
        high, low = _log_and_error(abs(x))
        product, error = product_and_error(bounded, high)
        size = _exp_of_sum(product, bounded.mul_add(low, error))
    whole = is_integer(y)
    signed = where(whole & ~is_integer(y * 0.5), size.with_sign_of(x), size)
    real = where((x < 0) & x.is_finite() & ~whole, math.nan, signed)
    return where(x.equals(1) | y.equals(0), 1, real)


def _log_near_one(m: Lanes) -> Lanes:
    return _log1p_near_zero(m - 1)


def _log1p_near_zero(f: Lanes) -> Lanes:
    if f.format is SINGLE:
        return (f * f).mul_add(polynomial(f, coefficients.LOG1P), f)
    # log(1 + f) = 2 atanh s, which needs far fewer terms. 2s = f - s * f keeps the leading term exact.
    s = f / (f + 2)
    z = s * s
    return s.mul_add(z.mul_add(polynomial(z, coefficients.ATANH), -f), f)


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
    series, series_error = sum_and_error(
        x.like(two_thirds), z.mul_add(polynomial(z, coefficients.ATANH_TAIL), two_thirds_error)
    )
    tail, tail_error = product_and_error(cube, series)
    tail_error = cube.mul_add(series_error, cube_error.mul_add(series, tail_error))

    ln2_high, ln2_low = LN2_PARTS[DOUBLE]
    total, first_error = sum_and_error(k * ln2_high, s * 2)
    total, second_error = sum_and_error(total, tail)
    total, error = sum_and_error(total, k.mul_add(ln2_low, first_error + second_error + (tail_error + from_s_error)))
    return where(k.is_finite(), total, k), error


def half_power_of_two(x: Lanes, factor: float) -> tuple[Lanes, Lanes]:
    """n = round(x * factor), and 2**(n - 1), which must be a normal number."""
    n, biased = x.nearest_integer(factor, x.format.bias - 1)
    return n, _from_exponent_field(biased)


class PowerOfTwo:
    """2**n for n = round(x * factor), which may lie almost twice as far out as the format's exponents."""

    def __init__(self, x: Lanes, factor: float) -> None:
        self.n, self._twice_biased = x.nearest_integer(factor, 2 * x.format.bias)

    def times(self, y: Lanes) -> Lanes:
        """y * 2**n for y near 1, rounded once even if it is subnormal."""
        if _has_avx512(y):
            return _per_register("scalef", [y, self.n])
        half = self._twice_biased >> 1
        return y * _from_exponent_field(half) * _from_exponent_field(self._twice_biased - half)


def _from_exponent_field(biased: Lanes) -> Lanes:
    return (biased << biased.as_float().format.fraction_bits).as_float()


def decompose(x: Lanes) -> tuple[Lanes, Lanes]:
    """k and m with x = 2**k * m and m in [0.75, 1.5).

    Where log(x) is not finite, k is log(x), and m is NaN only if k is.
    """
    if _has_avx512(x):
        m = _per_register("getmant", [x], I32(_AROUND_ONE | _NAN_IF_NEGATIVE))  # 1 for zeros and +inf
        return _per_register("getexp", [x]) - _per_register("getexp", [m]), m
    places, bias = x.format.fraction_bits, x.format.bias
    subnormal = x < 2.0 ** (1 - bias)
    # Adding half to the fraction carries into the exponent exactly when the significand reaches 1.5.
    half = 1 << (places - 1)
    carried = where(subnormal, x * 2.0**places, x).bits() + half
    m = ((carried & ((1 << places) - 1)) + ((bias << places) - half)).as_float()
    # Few targets convert 64-bit integers, so read the exponent as the last places of a float.
    shifter = 2.0**places
    shifted = ((carried >> places) | x.like(shifter).bits()).as_float()
    k = shifted - where(subnormal, shifter + bias + places, x.like(shifter + bias))
    k = where(x < math.inf, k, x)
    return where(x.equals(0), -math.inf, where(x < 0, math.nan, k)), m


def is_integer(x: Lanes) -> Lanes:
    """True for the infinities too. llvm.floor would be a call per lane on SSE2."""
    shifter = 2.0**x.format.fraction_bits
    size = abs(x).at_most(shifter)
    return (size + shifter - shifter).equals(size)


def product_and_error(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """Without FMA the error term is itself rounded, far below its leading bits."""
    product = a * b
    if a.has_fma:
        return product, a.mul_add(b, -product)
    a_high, a_low = split_in_halves(a)
    b_high, b_low = split_in_halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def split_in_halves(x: Lanes) -> tuple[Lanes, Lanes]:
    high = (x.bits() & -(1 << (x.format.fraction_bits // 2 + 1))).as_float()
    return high, x - high


def _has_avx512(x: Lanes) -> bool:
    narrowest = 128 if "avx512vl" in x.features else 512
    return "avx512f" in x.features and x.count * x.format.width >= narrowest


def _per_register(instruction: str, operands: list[Lanes], *immediates: ir.Value) -> Lanes:
    """An instruction of AVX-512. LLVM splits only its generic operations, so halve the operands until they fit."""
    x = operands[0]
    width = x.count * x.format.width
    if width > 512:
        low, high = (
            _per_register(instruction, [_shuffle(operand, operand, half) for operand in operands], *immediates)
            for half in (range(x.count // 2), range(x.count // 2, x.count))
        )
        return _shuffle(low, high, range(x.count))
    every_lane = ir.IntType(max(x.count, 8))(-1)
    args = [*(operand.value for operand in operands), *immediates, x.value, every_lane]
    if width == 512:
        args.append(_CURRENT_ROUNDING)
    name = f"x86.avx512.mask.{instruction}.{'ps' if x.format is SINGLE else 'pd'}.{width}"
    return x.wrap(call_intrinsic(x.builder, name, x.value.type, args, []))


def _shuffle(first: Lanes, second: Lanes, picks: range) -> Lanes:
    return first.wrap(first.builder.shuffle_vector(first.value, second.value, numbers(I32, picks)))
