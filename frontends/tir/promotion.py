"""Brings operands to one dtype, by TVM's rules: a literal is int32 or float32, whatever it meets."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from hybrid.errors import CompileError, user_span
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir.datatypes import common_element, element_of, lanes_of, spelled, with_lanes
from hybrid.frontends.tir.expr import (
    Broadcast,
    Cast,
    DoesNotFit,
    FloatImm,
    ImplicitCast,
    IntImm,
    PrimExpr,
    as_expr,
    const,
)
from hybrid.ir.dtypes import BOOL, FLOAT32, INT32, DType, Number


def literal(value: object) -> Number | None:
    """The value of a Python or NumPy number; None for anything else."""
    number = value.item() if isinstance(value, np.generic) else value
    return number if isinstance(number, int | float) else None


def cast(value: object, dtype: object, span: object = None) -> PrimExpr:
    name, number = spelled(dtype), literal(value)
    if number is not None:
        return const(number, name)
    expr = as_expr(value)
    if expr.dtype == name:
        return expr
    element, lanes = element_of(name), lanes_of(name)
    source, own_lanes = element_of(expr.dtype), lanes_of(expr.dtype)
    if isinstance(expr, IntImm | FloatImm):
        return const(expr.value if element.is_float else element.convert(source.convert(expr.value)), name)
    if own_lanes == lanes:
        return Cast(name, expr)
    if own_lanes != 1:
        raise CompileError(f"{expr.dtype} and {name} differ in their lanes", user_span(), "Use vectors of one length.")
    return Broadcast(cast(expr, element), lanes)


def promoted(*operands: object, lanes: int = 1, modular: bool = False) -> list[PrimExpr]:
    """A literal that the common dtype cannot hold is refused, unless the operator is `modular`, as in `x & ~3`."""
    numbers = [number for number in map(literal, operands) if number is not None]
    exprs = [as_expr(operand) for operand in operands if literal(operand) is None]
    elements = [element_of(expr.dtype) for expr in exprs]
    met = reduce(common_element, elements) if elements else BOOL
    element = reduce(common_element, (_literal_dtype(number, met) for number in numbers), met)
    dtype = with_lanes(element, max([lanes, *(lanes_of(expr.dtype) for expr in exprs)]))
    if modular and element.is_integer:
        return [_adopted(each if literal(each) is None else wrapped(each, element), dtype) for each in operands]
    if met.is_signed and element is DType.UINT64:
        raise DoesNotFit(f"{max(numbers)} does not fit in {met}", user_span(), "Cast the other operand to uint64.")
    return [_adopted(operand, dtype) for operand in operands]


def wrapped(number: Any, dtype: DType) -> PrimExpr:
    return const(dtype.convert(number))


def _literal_dtype(number: Number, met: DType) -> DType:
    """TVM has no literal beyond int32, so such a one takes the dtype that it meets, if that holds it."""
    if isinstance(number, bool):
        return BOOL if met is BOOL else INT32
    is_large = isinstance(number, int) and not INT32.holds(number)
    return met if is_large and _fits(number, met) else element_of(const(number).dtype)


def _fits(number: Number, dtype: DType) -> bool:
    if isinstance(number, bool):
        return True
    return dtype is not BOOL and (dtype.is_float or isinstance(number, int)) and dtype.holds(number)


def beside(value: object, other: object) -> object:
    """A literal as a constant of the other operand's dtype, if it fits. Anything else is left as it is."""
    number = literal(value)
    if number is None or literal(other) is not None:
        return value
    element = element_of(as_expr(other).dtype)
    return _adopted(number, str(element)) if _fits(number, element) else value


def _adopted(operand: object, dtype: str) -> PrimExpr:
    number = operand.value if isinstance(operand, IntImm) else literal(operand)
    if number is not None and lanes_of(dtype) == 1 and element_of(dtype).is_float:
        return FloatImm(dtype, number)  # not rounded: 16-bit arithmetic is done in float32
    expr = cast(operand, dtype)
    is_new_half = isinstance(expr, Cast) and element_of(dtype).is_half
    return ImplicitCast(dtype, operand) if is_new_half and as_expr(operand).dtype != dtype else expr


def is_widened_by_literals(expr: PrimExpr, dtype: str) -> bool:
    """Whether the value is wider than `dtype` only because of its literals, as `p[i] + 1` is for a uint8 `p`."""
    element = element_of(dtype)
    wide = with_lanes(FLOAT32 if element.is_float else INT32, lanes_of(dtype))
    if element.size >= 4 or element is BOOL or expr.dtype != wide:
        return False
    pending, seen, has_literal = [expr], set(), False
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, IntImm | FloatImm) and _fits(node.value, element):
            has_literal = True
        elif isinstance(node, Cast) and common_element(element_of(node.value.dtype), element) is element:
            has_literal |= node is expr and node.value.dtype == dtype  # all that is left of `x * 1`
        elif operands := _operands(node):
            pending += operands
        else:
            return False
    return has_literal


def _operands(expr: PrimExpr) -> Sequence[PrimExpr]:
    match expr:
        case tir.BinaryOpExpr():
            return expr.a, expr.b
        case tir.Select():
            return expr.true_value, expr.false_value
        case Broadcast():
            return (expr.value,)
        case tir.Call():
            return [arg for arg in expr.args if isinstance(arg, PrimExpr) and arg.dtype == expr.dtype]
        case tir.Reduce():
            return (expr.source[expr.value_index],)
        case tir.ProducerLoad(producer=tensor) if isinstance(body := getattr(tensor.op, "body", None), tuple):
            return (body[tensor.value_index],)
    return ()
