"""Operators on translated values.

A value has its declared dtype, or a wider one that stands for it: int64 for an int32 that no data has touched or that
is part of an index, and float32 for a 16-bit float that has not been rounded yet.
"""

from collections.abc import Sequence

from hybrid.errors import Span
from hybrid.frontends.checks import operate
from hybrid.frontends.tir.context import Context
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, INT64, DType
from hybrid.ir.operators import OPERATORS, Rule

# How TVM spells the IR's operators. One that is neither here nor in `tir.BINARY` is the Call "hybrid.<name>".
_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp2 floor hypot isfinite isinf isnan
    log log10 log1p log2 popcount pow rsqrt sigmoid sin sinh sqrt tan tanh trunc
"""
CALLS = {f"tir.{name}": name for name in _SAME_NAME.split()} | {
    "tir.fabs": "abs",
    "tir.nearbyint": "round",
    "tir.shift_left": "lshift",
    "tir.shift_right": "rshift",
    "tir.bitwise_and": "and",
    "tir.bitwise_or": "or",
    "tir.bitwise_xor": "xor",
    "tir.bitwise_not": "invert",
}

_ON_BOOLS = {"add": "or", "mul": "and"}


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
    if name == "popcount":
        args = [converted(value, declared) for value in values]
    if declared.is_half or (declared is BOOL and not row.takes(BOOL)):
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
    return build.cast(result, declared) if rounds and result.dtype is not BOOL else result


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
