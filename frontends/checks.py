"""The checks that every frontend puts around divisors, exponents and indices."""

from collections.abc import Sequence

from hybrid.errors import Span
from hybrid.ir import build
from hybrid.ir.nodes import Check, Const, Expr, Fault
from hybrid.ir.rebuilding import transform

ZERO_DIVISOR = Fault(ZeroDivisionError, "integer division or modulo by zero")
_NEGATIVE_POWER = Fault(ValueError, "an integer is raised to the negative power {0}", "Cast the base to a float.")
_POWERS = {1: (), 2: ("square",), 3: ("cube",), 4: ("square", "square"), 0.5: ("pow_half",)}


def escaped(text: str) -> str:
    """Text as it must be written in a fault's message."""
    return text.replace("{", "{{").replace("}", "}}")


def index_fault(tensor: str, axis: int) -> Fault:
    return Fault(IndexError, f"index {{0}} is out of range for axis {axis} of `{escaped(tensor)}`, of length {{1}}")


def operate(name: str, args: Sequence[Expr], span: Span | None) -> Expr:
    """An operator on operands of one dtype, with its checks. Small constant powers become cheaper operators."""
    dtype, last = args[0].dtype, args[-1]
    exponent = last.value if name == "pow" and isinstance(last, Const) else 0
    if exponent in _POWERS or (exponent in (-1, -0.5) and dtype.is_float):
        result = args[0]
        for step in _POWERS[abs(exponent)]:
            result = build.op(step, result, span=span)
        return result if exponent > 0 else build.op("div", build.const(1, dtype), result, span=span)
    if dtype.is_integer and name in ("floordiv", "mod") and not (isinstance(last, Const) and last.value):
        args = [args[0], Check(last, (), ZERO_DIVISOR, span=span)]
    if dtype.is_signed and name == "pow" and not (isinstance(last, Const) and last.value >= 0):
        zero, one = build.const(0, dtype), build.const(1, dtype)
        not_negative = Check(build.op("min", last, zero), (zero, one), _NEGATIVE_POWER, span=span)
        args = [args[0], build.op("max", not_negative, last)]
    return build.op(name, *args, span=span)


def without_checks(expr: Expr) -> Expr:
    return transform(expr, lambda node: node.value if isinstance(node, Check) else node)
