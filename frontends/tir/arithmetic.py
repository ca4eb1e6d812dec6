"""The operators of expressions, with constants folded, so that shapes and ranges stay plain."""

import operator
from collections.abc import Callable

from hybrid.errors import CompileError, user_span
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir.datatypes import HANDLE, element_of, lanes_of, with_lanes
from hybrid.frontends.tir.expr import Call, FloatImm, IntImm, PrimExpr, as_expr, const
from hybrid.frontends.tir.promotion import beside, literal, promoted, wrapped
from hybrid.frontends.tir.promotion import cast as cast
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from hybrid.ir.operators import OPERATORS

_Binary = Callable[..., PrimExpr]


def _is(expr: PrimExpr, value: int) -> bool:
    return isinstance(expr, IntImm) and expr.value == value


def _integer(value: int, dtype: str) -> PrimExpr:
    """Arithmetic on int32 constants is exact, as it is on sizes."""
    return wrapped(value, INT64 if dtype == "int32" and not DType.INT32.holds(value) else element_of(dtype))


def _folded(name: str, a: PrimExpr, b: PrimExpr) -> PrimExpr | None:
    if not (isinstance(a, IntImm | FloatImm) and isinstance(b, IntImm | FloatImm)):
        return None
    element, row = element_of(a.dtype), OPERATORS[name]
    if element.is_half or not row.takes(element):
        return None
    working = FLOAT64 if element.is_float else INT64 if element is DType.INT32 else element  # as in TVM
    value = row.evaluate(working.convert(a.value), working.convert(b.value)).item()
    if row.result(element) is BOOL:
        return const(value, BOOL)
    return const(value, element) if element.is_float else _integer(value, a.dtype)


def add(a: object, b: object, span: object = None) -> PrimExpr:
    a, b = promoted(a, b, modular=True)
    return b if _is(a, 0) else a if _is(b, 0) else _fold_or(tir.Add, "add", a, b)


def subtract(a: object, b: object, span: object = None) -> PrimExpr:
    a, b = promoted(a, b, modular=True)
    return a if _is(b, 0) else _fold_or(tir.Sub, "sub", a, b)


def multiply(a: object, b: object, span: object = None) -> PrimExpr:
    a, b = promoted(a, b, modular=True)
    return b if _is(a, 1) or _is(b, 0) else a if _is(b, 1) or _is(a, 0) else _fold_or(tir.Mul, "mul", a, b)


def _fold_or(node: _Binary, name: str, a: PrimExpr, b: PrimExpr) -> PrimExpr:
    folded = _folded(name, a, b)
    return node(a, b) if folded is None else folded


def negative(a: object, span: object = None) -> PrimExpr:
    a = as_expr(a)
    if isinstance(a, FloatImm):
        return FloatImm(a.dtype, -a.value)
    return multiply(a, cast(const(-1), "int32" if a.dtype == "bool" else a.dtype))


def as_float(value: object) -> PrimExpr:
    expr = as_expr(value)
    return expr if element_of(expr.dtype).is_float else cast(expr, with_lanes(FLOAT32, lanes_of(expr.dtype)))


def as_floats(a: object, b: object) -> list[PrimExpr]:
    """Two integers do not meet in an integer dtype first, where a negative one might wrap round."""
    has_float = any(
        isinstance(number, float) if (number := literal(each)) is not None else "float" in as_expr(each).dtype
        for each in (a, b)
    )
    return promoted(a, b) if has_float else promoted(as_float(a), as_float(b))


def true_divide(a: object, b: object, span: object = None) -> PrimExpr:
    return _fold_or(tir.Div, "div", *as_floats(a, b))


def _division(node: _Binary, name: str, truncates: bool = False) -> _Binary:
    def divide(a: object, b: object, span: object = None) -> PrimExpr:
        a, b = promoted(a, b)
        if _is(b, 0):
            raise CompileError("integer division or modulo by zero", user_span(), "Use another divisor.")
        if _is(b, 1):
            return a if name == "floordiv" else const(0, a.dtype)
        if not truncates:
            return _fold_or(node, name, a, b)
        if isinstance(a, IntImm) and isinstance(b, IntImm):
            quotient = abs(a.value) // abs(b.value) * (1 if (a.value < 0) == (b.value < 0) else -1)
            return _integer(quotient if name == "floordiv" else a.value - quotient * b.value, a.dtype)
        return _fold_or(node, "div", a, b) if node is tir.Div and isinstance(a, FloatImm) else node(a, b)

    return divide


floordiv, floormod = _division(tir.FloorDiv, "floordiv"), _division(tir.FloorMod, "mod")
truncdiv, truncmod = _division(tir.Div, "floordiv", truncates=True), _division(tir.Mod, "mod", truncates=True)


def ceildiv(a: object, b: object, span: object = None) -> PrimExpr:
    return floordiv(add(a, subtract(b, 1)), b)


def minimum(a: object, b: object, span: object = None) -> PrimExpr:
    return _fold_or(tir.Min, "min", *promoted(a, b))


def maximum(a: object, b: object, span: object = None) -> PrimExpr:
    return _fold_or(tir.Max, "max", *promoted(a, b))


def absolute(x: object, span: object = None) -> PrimExpr:
    x = as_expr(x)
    if isinstance(x, IntImm):
        return _integer(abs(x.value), x.dtype)
    return FloatImm(x.dtype, abs(x.value)) if isinstance(x, FloatImm) else Call(x.dtype, "tir.fabs", [x])


def power(x: object, y: object, span: object = None) -> PrimExpr:
    x, y = promoted(x, y)
    if isinstance(x, IntImm) and isinstance(y, IntImm) and y.value >= 0:
        return _integer(pow(x.value, y.value, 2**64) if y.value > 64 else x.value**y.value, x.dtype)
    return Call(x.dtype, "tir.pow", [x, y])


def _comparison(node: _Binary, name: str) -> _Binary:
    def compare(a: object, b: object, span: object = None) -> PrimExpr:
        values = [each.value if isinstance(each, IntImm | FloatImm) else literal(each) for each in (a, b)]
        if None not in values:
            return const(getattr(operator, name)(*values))
        if HANDLE in (as_expr(a).dtype, as_expr(b).dtype) and name in ("eq", "ne"):
            return const((a is b) == (name == "eq"))
        left, right = promoted(a, b, modular=True)
        element = element_of(left.dtype)
        if element is DType.INT32:  # small integers compare the same without being widened
            return node(beside(a, b), beside(b, a))
        signed = [each for each in (a, b) if _may_be_negative(each)]
        if element.is_float or element.is_signed or not signed:
            return node(left, right)
        # A negative operand must not wrap round to a large one.
        if element is not DType.UINT64:
            return node(*(cast(each, with_lanes(INT64, lanes_of(left.dtype))) for each in (a, b)))
        outcome = getattr(operator, name)(*((-1, 0) if signed[0] is a else (0, -1)))
        return tir.Select(less(signed[0], 0), outcome, node(left, right))

    return compare


def _may_be_negative(operand: object) -> bool:
    number = operand.value if isinstance(operand, IntImm) else literal(operand)
    return element_of(as_expr(operand).dtype).is_signed if number is None else number < 0


equal, not_equal = _comparison(tir.EQ, "eq"), _comparison(tir.NE, "ne")
less, less_equal = _comparison(tir.LT, "lt"), _comparison(tir.LE, "le")
greater, greater_equal = _comparison(tir.GT, "gt"), _comparison(tir.GE, "ge")


def truth(value: object) -> PrimExpr:
    expr = as_expr(value)
    return expr if element_of(expr.dtype) is BOOL else not_equal(expr, 0)


def logical_and(a: object, b: object) -> PrimExpr:
    a, b = truth(a), truth(b)
    return b if _is(a, 1) or _is(b, 0) else a if _is(b, 1) or _is(a, 0) else tir.And(a, b)


def logical_or(a: object, b: object) -> PrimExpr:
    a, b = truth(a), truth(b)
    return b if _is(a, 0) or _is(b, 1) else a if _is(b, 0) or _is(a, 1) else tir.Or(a, b)


def logical_not(a: object) -> PrimExpr:
    a = truth(a)
    return const(not a.value) if isinstance(a, IntImm) else tir.Not(a)


def require_bits(expr: PrimExpr, function: str) -> DType:
    element = element_of(expr.dtype)
    if element.is_float:
        raise CompileError(f"`{function}` needs integers, not {element}", user_span(), "Cast the operands first.")
    return element


def _bitwise(function: str, name: str) -> _Binary:
    def apply(a: object, b: object, span: object = None) -> PrimExpr:
        a, b = promoted(a, b, modular=name != "rshift")
        bits = 8 * require_bits(a, OPERATORS[name].symbol).size
        if name.endswith("shift") and isinstance(b, IntImm) and not 0 <= b.value < bits:
            problem = f"a shift of {a.dtype} by {b.value} bits"
            raise CompileError(problem, user_span(), f"Shift by 0 to {bits - 1}, or cast to a wider dtype first.")
        folded = _folded(name, a, b)
        return Call(a.dtype, function, [a, b]) if folded is None else cast(folded, a.dtype)

    return apply


shift_left, shift_right = _bitwise("tir.shift_left", "lshift"), _bitwise("tir.shift_right", "rshift")
bitwise_and, bitwise_or = _bitwise("tir.bitwise_and", "and"), _bitwise("tir.bitwise_or", "or")
bitwise_xor = _bitwise("tir.bitwise_xor", "xor")


def bitwise_not(a: object, span: object = None) -> PrimExpr:
    a = as_expr(a)
    if require_bits(a, "~") is BOOL:
        return logical_not(a)
    return wrapped(~a.value, element_of(a.dtype)) if isinstance(a, IntImm) else Call(a.dtype, "tir.bitwise_not", [a])
