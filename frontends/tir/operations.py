"""TVM's operators and intrinsics in terms of the IR's: as one of them, or as a formula of several.

A translated value has its declared dtype, or a wider one that stands for it: int64 for an int32 that no data has
touched or that is part of an index, and float32 for a 16-bit float that has not been rounded yet.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from hybrid.errors import Span
from hybrid.frontends.checks import operate
from hybrid.frontends.tir import intrinsics as fn
from hybrid.frontends.tir.context import Context
from hybrid.frontends.tir.datatypes import element_of
from hybrid.frontends.tir.expr import Call, PrimExpr, Select, StringImm, as_expr, cast, const, maximum
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, INT64, DType
from hybrid.ir.operators import OPERATORS, Rule

# How TVM spells the IR's operators. One that is neither here nor in `tir.BINARY` is the Call "hybrid.<name>".
_IN_C = """
    acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp2 floor hypot
    log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc
"""
CALLS = {f"tir.{name}": name for name in (*_IN_C.split(), "isfinite", "isinf", "isnan", "popcount", "sigmoid")} | {
    "tir.fabs": "abs",
    "tir.nearbyint": "round",
    "tir.shift_left": "lshift",
    "tir.shift_right": "rshift",
    **{f"tir.bitwise_{name}": name for name in ("and", "or", "xor")},
    "tir.bitwise_not": "invert",
}

_ON_BOOLS = {"add": "or", "mul": "and"}
_LONGEST_CHAIN = 24  # of choices; a longer one would nest too deeply for the passes


def converted(value: ir.Expr, dtype: DType) -> ir.Expr:
    """A cast, which undoes a widening rather than stacking on it."""
    if isinstance(value, ir.Cast) and value.dtype is INT64 and value.value.dtype is dtype is DType.INT32:
        return value.value
    return build.cast(value, dtype)


def unified(values: Sequence[ir.Expr], declared: DType, in_index: bool) -> list[ir.Expr]:
    """Values of one declared dtype, in the dtype in which they meet."""
    dtypes = {value.dtype for value in values}
    if declared is DType.INT32 and (in_index or dtypes == {INT64}):
        declared = INT64
    elif declared.is_half and dtypes != {declared}:
        declared = FLOAT32
    return [converted(value, declared) for value in values]


def truth(value: ir.Expr) -> ir.Expr:
    if value.dtype is BOOL:
        return value
    value = build.cast(value, FLOAT32) if value.dtype.is_half else value
    return build.op("ne", value, build.const(0, value.dtype))


def apply(
    context: Context, name: str, values: Sequence[ir.Expr], declared: DType, in_index: bool, span: Span | None
) -> ir.Expr:
    """`name` is a row of the operator table, or "truncdiv" or "truncmod"; `declared` is the dtype of the operands."""
    row = OPERATORS[{"truncdiv": "floordiv", "truncmod": "mod"}.get(name, name)]
    if declared is BOOL and name in _ON_BOOLS:
        return build.op(_ON_BOOLS[name], *values, span=span)
    if row.rule is Rule.COMPARE:  # an induction variable is compared as it is, so that a guard bounds it
        in_index = any(value.dtype is INT64 and not isinstance(value, ir.Const) for value in values)
    args = unified(values, declared, in_index)
    if name == "popcount" or row.rule is Rule.BIT_CAST:
        args = [converted(value, declared) for value in values]
    if (declared.is_half or declared is BOOL) and not row.takes(declared):
        args = [build.cast(arg, FLOAT32 if declared.is_half else DType.INT32) for arg in args]
    if len(args) != row.arity or not row.takes(args[0].dtype):
        problem = f"`{name}` cannot be applied to {len(args)} of {declared}"
        raise context.error(problem, "Check the number of its operands, and cast them.", span)
    if name == "mul" and args[1] == build.const(-1, args[1].dtype):
        result = build.op("neg", args[0], span=span)
    elif name == row.name:
        result = operate(name, args, span)
    else:
        result = _truncated(context, row.name, args[0], args[1], span)
    rounds = declared is BOOL or (declared.is_half and context.strict)
    return build.cast(result, declared) if rounds and result.dtype is args[0].dtype else result


def _truncated(context: Context, name: str, a: ir.Expr, b: ir.Expr, span: Span | None) -> ir.Expr:
    """The quotient or the remainder of a division that rounds toward zero."""
    floored = operate(name, [a, b], span)
    if all(context.place.ranges.interval(operand)[0] >= 0 for operand in (a, b)):
        return floored
    zero = build.const(0, a.dtype)
    is_inexact = build.op("ne", operate("mod", [a, b], span), zero)
    differs = build.op("and", is_inexact, build.op("ne", build.op("lt", a, zero), build.op("lt", b, zero)))
    if name == "floordiv":
        return build.op("add", floored, build.cast(differs, a.dtype))
    return build.op("sub", floored, build.select(differs, b, zero))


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
_C_FUNCTIONS = {*_IN_C.split(), "expm1", "fabs", "nearbyint", *EXPANSIONS}
_C_FUNCTIONS -= {"likely", "if_then_else", "clz", "q_multiply_shift"}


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
