"""Takes out of an index the clamps, wraps and tests whose outcome is known, as it is away from an array's edges."""

from collections.abc import Callable

from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.traversal import is_arithmetic, map_operands, variables

Less = Callable[[ir.Expr, ir.Expr], bool | None]  # whether one index is below another, or None if that varies


def settled(expr: ir.Expr, counter: ir.Var, less: Less) -> ir.Expr:
    """Only the choices that depend on the counter are asked about."""
    expr = map_operands(expr, lambda operand: settled(operand, counter, less))
    match expr:
        case ir.Select(condition, then, otherwise):
            return build.select(condition, then, otherwise)
        case ir.Op(name, args) if args[0].dtype is BOOL:
            return build.op(name, *args, span=expr.span)
        case ir.Op(_, args) if args[0].dtype is INT64 and counter in variables(expr):
            return (is_arithmetic(expr) and _chosen(expr, less)) or expr
    return expr


def _chosen(op: ir.Op, less: Less) -> ir.Expr | None:
    def either(a: ir.Expr, b: ir.Expr, if_less: ir.Expr, otherwise: ir.Expr) -> ir.Expr | None:
        return {True: if_less, False: otherwise, None: None}[less(a, b)]

    match op.name, op.args:
        case ("lt", (a, b)) | ("gt", (b, a)):
            return either(a, b, build.TRUE, build.FALSE)
        case ("ge", (a, b)) | ("le", (b, a)):
            return either(a, b, build.FALSE, build.TRUE)
        case "eq" | "ne", (a, b) if less(a, b) or less(b, a):
            return build.const(op.name == "ne", BOOL)
        case "min", (a, b):
            return either(a, b, a, b)
        case "max", (a, b):
            return either(a, b, b, a)
        case "abs", (a,):
            return either(a, build.ZERO, build.op("neg", a), a)
        case "wrap", (a, extent):
            return either(a, build.ZERO, build.op("add", a, extent), a)
        case "mod", (a, period):
            for turns in (0, 1, -1):
                low, high = (ir.Op("mul", (ir.Const(count), period), INT64) for count in (turns, turns + 1))
                if less(a, low) is False and less(a, high):
                    return linear.sub(a, low)
    return None
