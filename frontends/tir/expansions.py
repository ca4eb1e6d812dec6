"""The intrinsics that the IR has no operator for, written in terms of those that it has."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from hybrid.frontends.tir import intrinsics as fn
from hybrid.frontends.tir.datatypes import element_of
from hybrid.frontends.tir.expr import Call, PrimExpr, Select, StringImm, as_expr, cast, const, maximum

_LONGEST_CHAIN = 24  # of choices; a longer one would nest too deeply for the passes
_C_OPERATORS = """
    acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp2 expm1 fabs floor hypot
    log log10 log1p log2 nearbyint pow rsqrt sin sinh sqrt tan tanh trunc
"""


def _round(x: PrimExpr) -> PrimExpr:
    dtype = "float64" if x.dtype == "float64" else "float32"
    # Adding a whole half would carry the number just below one half up to 1.
    under_half = const(np.nextafter(np.array(0.5, dtype), np.array(0, dtype)))
    wide = cast(x, dtype)
    return cast(fn.trunc(wide + fn.copysign(under_half, wide)), x.dtype)


def _fmod(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    return fn.copysign(abs(a) % abs(b), a)


def _ldexp(x: PrimExpr, exponent: PrimExpr) -> PrimExpr:
    whole = fn.trunc(cast(exponent, "float64"))
    half = fn.trunc(whole * 0.5)  # the power itself may overflow where the product does not
    return cast(cast(x, "float64") * fn.exp2(half) * fn.exp2(whole - half), x.dtype)


def _nextafter(start: PrimExpr, toward: PrimExpr) -> PrimExpr:
    """Moves by a little over half a unit in the last place, and lets rounding finish the step."""
    import ml_dtypes  # slow to load

    info = ml_dtypes.finfo(element_of(start.dtype).numpy)  # type: ignore[no-untyped-call]
    unit, tiny = float(info.eps) / 2, float(info.smallest_subnormal)
    x, y = cast(start, "float64"), cast(toward, "float64")
    scale = Select(abs(x) < 1, const(2.0**100, "float64"), 1)  # keeps the step clear of underflow
    step = maximum(abs(x * scale) * (unit * (1 + 2 * unit)), scale * tiny)
    moved = (x * scale + Select(y > x, step, -step)) / scale
    moved = Select(fn.isinf(x), fn.copysign(float(info.max), x), Select(moved.equal(0), x * 0.0, moved))
    return cast(Select(x.equal(y), y, Select(fn.any(fn.isnan(x), fn.isnan(y)), math.nan, moved)), start.dtype)


def _halves(x: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """Veltkamp's split of a float64 into two parts of 26 bits."""
    scaled = x * float(2**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma(a: PrimExpr, b: PrimExpr, c: PrimExpr) -> PrimExpr:
    """The product is not rounded. That of narrower floats is exact in float64, and Dekker's gives what that loses."""
    product = a * b
    if not element_of(product.dtype).is_float:
        return product + c
    if product.dtype != "float64":
        return cast(a, "float64") * b + c
    (a_high, a_low), (b_high, b_low), total = _halves(cast(a, "float64")), _halves(cast(b, "float64")), product + c
    lost_in_product = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    lost_in_sum = (product - (total - (total - product))) + (c - (total - product))
    lost = lost_in_sum + lost_in_product
    return Select(fn.all(fn.isfinite(lost), lost != 0), total + lost, total)


def _clz(x: PrimExpr) -> PrimExpr:
    bits = 8 * element_of(x.dtype).size
    for step in range(bits.bit_length() - 1):
        x = x | (x >> const(2**step, x.dtype))
    return bits - cast(fn.popcount(x), "int32")


def _q_multiply_shift(x: PrimExpr, y: PrimExpr, fraction_bits: PrimExpr, shift: PrimExpr) -> PrimExpr:
    dropped = cast(fraction_bits + maximum(-shift, 0), "int64")
    product = (cast(x, "int64") << maximum(shift, 0)) * y
    return (product + (1 << (dropped - 1))) >> dropped


EXPANSIONS: dict[str, Callable[..., PrimExpr]] = {
    "likely": lambda condition: condition,
    "if_then_else": Select,
    "round": _round,
    "rint": fn.nearbyint,
    "fmod": _fmod,
    "exp10": lambda x: fn.pow(10, x),
    "ldexp": _ldexp,
    "nextafter": _nextafter,
    "clz": _clz,
    "q_multiply_shift": _q_multiply_shift,
    "fma": _fma,
    "fmax": lambda a, b: Select(fn.any(fn.isnan(a), b > a), b, a),
    "fmin": lambda a, b: Select(fn.any(fn.isnan(a), b < a), b, a),
}
_C_FUNCTIONS = {*_C_OPERATORS.split(), *EXPANSIONS} - {"likely", "if_then_else", "clz", "q_multiply_shift"}


def as_intrinsic(call: Call) -> Call | None:
    """An external call of one of C's math functions, such as `expf` or CUDA's `__expf`, as the intrinsic."""
    if not (call.args and isinstance(call.args[0], StringImm) and "float" in call.dtype):
        return None
    spelling = call.args[0].value.removeprefix("__")
    name = next((each for each in (spelling, spelling.removesuffix("f")) if each in _C_FUNCTIONS), None)
    return Call(call.dtype, name, [cast(arg, call.dtype) for arg in call.args[1:]], call.span) if name else None


def balanced(choice: Select) -> Select:
    """A long chain of choices, such as a table or a concatenation, as a choice between its two halves."""
    conditions, values, rest = [], [], as_expr(choice)
    while isinstance(rest, Select) or (isinstance(rest, Call) and rest.name == "if_then_else"):
        link = rest if isinstance(rest, Select) else Select(*rest.args)
        conditions.append(link.condition)
        values.append(link.true_value)
        rest = link.false_value
    if len(conditions) <= _LONGEST_CHAIN:
        return choice
    half = len(conditions) // 2

    def chain(cases: range, otherwise: PrimExpr) -> PrimExpr:
        return reduce(lambda later, at: Select(conditions[at], values[at], later), reversed(cases), otherwise)

    first, second = chain(range(half - 1), values[half - 1]), chain(range(half, len(conditions)), rest)
    return Select(fn.any(*conditions[:half]), first, second)
