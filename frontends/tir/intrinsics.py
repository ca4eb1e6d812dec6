"""TVM's functions of expressions."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from hybrid.errors import CompileError, user_span
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir.datatypes import HANDLE, element_of, lanes_of, spelled, with_lanes
from hybrid.frontends.tir.expr import Call, IntImm, PrimExpr, as_expr, as_float, const, truth
from hybrid.ir.dtypes import BOOL, DType

# Those that `te` has too.
__all__ = ["abs", "ceil", "div", "floor", "fmod", "indexdiv", "indexmod", "nearbyint", "popcount", "round", "trunc"]
__all__ += ["acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh"]
__all__ += ["erf", "exp", "log", "log2", "log10", "rsqrt", "sigmoid", "sqrt"]
__all__ += ["all", "any", "if_then_else", "isfinite", "isinf", "isnan", "max_value", "min_value"]

_Function = Callable[..., PrimExpr]


def _named(function: _Function, name: str) -> _Function:
    function.__name__ = function.__qualname__ = name
    return function


def _unary(name: str) -> _Function:
    def function(x: object, span: object = None) -> PrimExpr:
        x = as_float(x)
        return Call(x.dtype, name, [x])

    return _named(function, name)


def _binary(name: str) -> _Function:
    def function(x1: object, x2: object, span: object = None) -> PrimExpr:
        operands = tir.as_floats(x1, x2)
        return Call(operands[0].dtype, name, operands)

    return _named(function, name)


def _rounding(name: str, rule: Callable[[float], int]) -> _Function:
    def function(x: object, span: object = None) -> PrimExpr:
        x = as_expr(x)
        element = element_of(x.dtype)
        if isinstance(x, tir.FloatImm) and element.holds(x.value) and math.isfinite(x.value):
            return tir.FloatImm(x.dtype, math.copysign(rule(element.convert(x.value).item()), x.value))
        return Call(x.dtype, name, [x]) if element.is_float else x

    return _named(function, name)


def _test(name: str) -> _Function:
    def function(x: object, span: object = None) -> PrimExpr:
        x = as_expr(x)
        dtype = with_lanes(BOOL, lanes_of(x.dtype))
        return Call(dtype, name, [x]) if element_of(x.dtype).is_float else const(name == "isfinite", dtype)

    return _named(function, name)


exp, exp2, exp10, log, log2, log10, log1p = map(_unary, ("exp", "exp2", "exp10", "log", "log2", "log10", "log1p"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
erf, sigmoid, sqrt, rsqrt = map(_unary, ("erf", "sigmoid", "sqrt", "rsqrt"))
atan2, hypot, copysign, nextafter, fmod = map(_binary, ("atan2", "hypot", "copysign", "nextafter", "fmod"))
floor, ceil, trunc = _rounding("floor", math.floor), _rounding("ceil", math.ceil), _rounding("trunc", math.trunc)
nearbyint = _rounding("nearbyint", round)
round = _rounding("round", lambda x: math.trunc(2 * x) - math.trunc(x))  # halves go away from zero, as in C
isnan, isinf, isfinite = map(_test, ("isnan", "isinf", "isfinite"))

abs, pow, div, indexdiv, indexmod = tir.absolute, tir.power, tir.truncdiv, tir.floordiv, tir.floormod


def ldexp(x1: object, x2: object) -> PrimExpr:
    x1 = as_float(x1)
    return Call(x1.dtype, "ldexp", [x1, x2])


def popcount(x: object) -> PrimExpr:
    x = as_expr(x)
    tir.require_bits(x, "popcount")
    return Call(x.dtype, "popcount", [x])


def clz(x: object) -> PrimExpr:
    """The number of zero bits above the highest one."""
    x = as_expr(x)
    tir.require_bits(x, "clz")
    return Call(with_lanes(DType.INT32, lanes_of(x.dtype)), "clz", [x])


def q_multiply_shift(x: object, y: object, q: object, s: object) -> PrimExpr:
    """`x * y * 2**s`, rounded, where `y` is a fixed-point number with `q` bits of fraction."""
    return Call("int32", "q_multiply_shift", [x, y, q, s])


def if_then_else(cond: object, t: object, f: object, span: object = None) -> PrimExpr:
    """Evaluates only the chosen value, so the condition can guard a load."""
    t, f = tir.promoted(t, f)
    choice = tir.Select(truth(cond), t, f)
    if isinstance(choice.condition, IntImm):
        return choice.true_value if choice.condition.value else choice.false_value
    return Call(choice.dtype, "if_then_else", [choice.condition, choice.true_value, choice.false_value])


def likely(cond: object, span: object = None) -> PrimExpr:
    cond = as_expr(cond)
    return cond if isinstance(cond, IntImm) else Call(cond.dtype, "likely", [cond])


def _joined(name: str, join: _Function, conditions: tuple[object, ...]) -> PrimExpr:
    if not conditions:
        raise CompileError(f"`{name}` is given no conditions", user_span(), "Give it at least one.")
    return reduce(join, map(truth, conditions))


def all(*args: object, span: object = None) -> PrimExpr:
    """Tests the conditions in order, and stops at the first that fails."""
    return _joined("all", tir.logical_and, args)


def any(*args: object, span: object = None) -> PrimExpr:
    """Tests the conditions in order, and stops at the first that holds."""
    return _joined("any", tir.logical_or, args)


def min_value(dtype: object, span: object = None) -> PrimExpr:
    """The lowest finite value."""
    return const(element_of(spelled(dtype)).limits[0], dtype)


def max_value(dtype: object, span: object = None) -> PrimExpr:
    """The highest finite value."""
    return const(element_of(spelled(dtype)).limits[1], dtype)


def infinity(dtype: object, span: object = None) -> PrimExpr:
    if not element_of(spelled(dtype)).is_float:
        raise CompileError(f"{dtype} has no infinity", user_span(), "Use `max_value`.")
    return const(math.inf, dtype)


def call_packed(*args: object, span: object = None) -> PrimExpr:
    """Calls the registered function that the first argument names. A Buffer reaches it as an array."""
    return Call("int32", "tvm_call_packed", args)


def call_extern(dtype: object, func_name: str, *args: object, span: object = None) -> PrimExpr:
    """Calls one of C's math functions, or else a registered function."""
    return Call(dtype, "call_extern", [func_name, *args])


def call_pure_extern(dtype: object, func_name: str, *args: object, span: object = None) -> PrimExpr:
    return Call(dtype, "call_pure_extern", [func_name, *args])


def call_intrin(dtype: object, func_name: tir.Op | str, *args: object, span: object = None) -> PrimExpr:
    return Call(dtype, func_name, args)


call_pure_intrin = call_intrin


def address_of(load: object, span: object = None) -> PrimExpr:
    return Call(HANDLE, "address_of", [load])


def checked(value: object, bounds: tuple[object, ...], error: type[Exception], message: str, remedy: str = "") -> Call:
    """Gives `value`, or raises a built-in error unless `low <= value < high`; with no bounds, unless it is nonzero.

    In the message, `{0}` is the value and `{1}` its upper bound.
    """
    operands: list[Any] = tir.promoted(value, *bounds)
    return Call(operands[0].dtype, "hybrid.check", [*map(tir.StringImm, (error.__name__, message, remedy)), *operands])
