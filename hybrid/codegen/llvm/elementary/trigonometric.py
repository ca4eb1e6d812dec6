"""sin, cos and tan, which write |x| as n quarter turns plus r with |r| near pi / 4 at most; and their inverses."""

import math

from hybrid.codegen.llvm.elementary.coefficients import ATAN, COS, HALF_PI_PARTS, HALF_PI_SHORT_PARTS, SIN, TAN
from hybrid.codegen.llvm.elementary.lanes import DOUBLE, Lanes, libm_call, polynomial, rarely, sum_and_error, where

# Up to here the parts of pi / 2 leave an accurate remainder.
REDUCIBLE = 2.0**20


def _sin(x: Lanes, turns: Lanes, r: Lanes) -> Lanes:
    return _flip_sign(_sine(turns, r), x.bits())


def _cos(x: Lanes, turns: Lanes, r: Lanes) -> Lanes:
    return _sine(turns + 1, r)


def _tan(x: Lanes, turns: Lanes, r: Lanes) -> Lanes:
    tangent = _odd_series(r, TAN[x.format])
    return _flip_sign(where((turns & 1).equals(0), tangent, x.like(-1) / tangent), x.bits())


PERIODIC = {"sin": _sin, "cos": _cos, "tan": _tan}  # each takes x, and the quarter turns of |x|


def periodic(name: str, x: Lanes) -> Lanes:
    is_far, near = abs(x) > REDUCIBLE, PERIODIC[name](x, *quarter_turns(abs(x)))
    return rarely(is_far, lambda: [where(is_far, libm_call(name, x), near)], near)[0]


def atan(x: Lanes) -> Lanes:
    size = abs(x)
    steep = size > 1
    angle = _odd_series(where(steep, x.like(1) / size, size), ATAN[x.format])
    return where(steep, math.pi / 2 - angle, angle).with_sign_of(x)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    # 0 / 0 counts as 0, and inf / inf as 1.
    slope = where(rise.equals(run), where(rise > 0, 1, rise), slope)
    angle = _odd_series(slope, ATAN[x.format])
    angle = where(steep, math.pi / 2 - angle, angle)
    return where(x.like(1).with_sign_of(x) < 0, math.pi - angle, angle).with_sign_of(y)


def asin(x: Lanes) -> Lanes:
    return atan2(x, _other_side(x))


def acos(x: Lanes) -> Lanes:
    return atan2(_other_side(x), x)


def _other_side(x: Lanes) -> Lanes:
    """sqrt(1 - x**2), which does not cancel near 1."""
    return (x.mul_add(-x, 1) if x.has_fma else (1 - x) * (x + 1)).sqrt()


def quarter_turns(size: Lanes) -> tuple[Lanes, Lanes]:
    """An integer whose low bits are n, and r."""
    if size.has_fma:
        n, turns = size.nearest_integer(2 / math.pi)
        r = size
        for part in HALF_PI_PARTS[size.format]:
            r = n.mul_add(-part, r)
        return turns, r
    # Without FMA, only float64 has room for exact products with n.
    wide = size.to(DOUBLE)
    n, _ = wide.nearest_integer(2 / math.pi)
    first, second, third, fourth = HALF_PI_SHORT_PARTS
    r, second_error = sum_and_error(wide - n * first, n * -second)
    r, third_error = sum_and_error(r, n * -third)
    _, turns = n.to(size.format).nearest_integer(1.0)
    return turns, (r + (second_error + third_error - n * fourth)).to(size.format)


def _sine(turns: Lanes, r: Lanes) -> Lanes:
    """sin(turns * pi / 2 + r)."""
    value = where((turns & 1).equals(0), _odd_series(r, SIN[r.format]), polynomial(r * r, (1, *COS[r.format])))
    return _flip_sign(value, turns << (r.format.width - 2))


def _odd_series(x: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    """x + x**3 * P(x**2)."""
    z = x * x
    return (x * z).mul_add(polynomial(z, coefficients), x)


def _flip_sign(x: Lanes, flags: Lanes) -> Lanes:
    """-x in the lanes where the top bit of `flags` is set."""
    return (x.bits() ^ (flags & x.like(-0.0).bits())).as_float()
