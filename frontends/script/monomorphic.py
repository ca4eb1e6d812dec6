"""Python's operators on numbers that have one type each: promotion, explicit casts, and the checks that they need."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from hybrid.errors import Span
from hybrid.frontends.checks import operate
from hybrid.frontends.script.integers import Integers, fitted, with_low_bits
from hybrid.frontends.script.promotion import MOST_CONSTANTS, PYTHON_INT, Scalar, ScalarType, common_type, float_type
from hybrid.frontends.script.values import Refusal
from hybrid.ir import build
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from hybrid.ir.nodes import Const, Expr
from hybrid.ir.operators import OPERATORS, Rule
from hybrid.ir.traversal import may_fault

_ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and"}
ZERO_OR_NAN = frozenset(Const(value, FLOAT64) for value in (0.0, math.nan))


class Monomorphic:
    """With `ufunc`, an operator is one of NumPy's functions, which give NumPy's numbers even for Python's."""

    def __init__(self, strict: bool, integers: Integers) -> None:
        self._strict, self._integers = strict, integers

    def cast(self, number: Scalar, dtype: DType, span: Span | None, is_checked: bool = False) -> Expr:
        """One of Python's numbers must fit an integer dtype. With `is_checked`, any number must."""
        must_fit = dtype.is_integer and (number.weak or is_checked)
        return fitted(self._integers.bounded(number), dtype, span) if must_fit else number.to(dtype)

    def apply(self, name: str, operands: Sequence[Scalar], span: Span | None, ufunc: bool = False) -> Scalar:
        type_ = self.working_type(name, operands, ufunc)
        if compares_integers(name, operands):
            return Scalar(_compare_integers(name, *operands), type_.weak)
        if (decided := _compared_with_infinity(name, operands)) is not None:
            return Scalar(decided, type_.weak)
        if type_ == PYTHON_INT:
            return self._integers.apply(name, operands, span)
        if type_.dtype is BOOL:
            name = _ON_BOOLS.get(name, name)
        # In a strict kernel a weak operand first rounds to 16 bits, as it does in NumPy.
        working = FLOAT32 if type_.dtype.is_half else type_.dtype
        args = [build.cast(self.cast(each, type_.dtype, span), working) for each in operands]
        result = operate(name, with_low_bits(name, args, [each.type for each in operands]), span)
        if result.dtype is BOOL or not type_.weak or isinstance(result, Const):
            return Scalar(result if result.dtype is BOOL else build.cast(result, type_.dtype), type_.weak)
        return Scalar.typed(result, replace(type_, constants=_float_results(name, operands)))

    def working_type(self, name: str, operands: Sequence[Scalar], ufunc: bool) -> ScalarType:
        type_ = common_type(*(operand.type for operand in operands))
        row, dtype = OPERATORS[name], type_.dtype
        type_, spelling = ScalarType(dtype) if ufunc else type_, f"`{row.symbol or name}`"
        if row.rule is Rule.COMPARE:
            return type_
        if row.rule is Rule.BITS and dtype.is_float:
            raise Refusal(f"{spelling} needs integers, not {dtype}", "Cast the operands to one integer dtype.")
        negative_power = name == "pow" and type_.weak and (operands[1].constant or 0) < 0
        if (name == "div" or negative_power) and not dtype.is_float:
            return ScalarType(FLOAT64, type_.weak)
        if row.rule in (Rule.FLOAT, Rule.CLASSIFY) and not dtype.is_float:
            type_ = float_type(type_)
            return ScalarType(FLOAT32) if type_.dtype.is_half and not self._strict else type_
        if dtype is BOOL and name not in ("and", "or", "xor", "min", "max"):
            if type_.weak:
                return PYTHON_INT
            if name in ("sub", "neg", "sign"):
                raise Refusal(f"NumPy does not define {spelling} on bools", "Cast an operand with int(...).")
            if name not in ("add", "mul", "invert", "abs"):
                return ScalarType(DType.INT8)
        return type_


def _float_results(name: str, operands: Sequence[Scalar]) -> frozenset[Const] | None:
    """The few values that an operator on Python floats can give, where that is known."""
    choices = [operand.type.constants for operand in operands]
    if all(choices) and len(every := list(product(*(each or () for each in choices)))) <= MOST_CONSTANTS:
        results = [operate(name, [build.const(each.value, FLOAT64) for each in choice], None) for choice in every]
        return frozenset(result for result in results if isinstance(result, Const))
    factors = {"mul": choices, "div": choices[:1]}.get(name, ())
    is_zero = any(each and all(c.value == 0 or c.value != c.value for c in each) for each in factors)
    return ZERO_OR_NAN if is_zero else None


def _compared_with_infinity(name: str, operands: Sequence[Scalar]) -> Expr | None:
    """Every integer is less than `math.inf`, so `min(math.inf, x[i])` is an integer."""
    if OPERATORS[name].rule is not Rule.COMPARE:
        return None
    for integer, other in (operands, operands[::-1]):
        if not integer.dtype.is_float and other.constant is not None and math.isinf(other.constant):
            values = (0 if each is integer else other.constant for each in operands)
            return _decided(bool(OPERATORS[name].function(*values)), integer)
    return None


def _decided(outcome: bool, operand: Scalar) -> Expr:
    evaluated = build.op("eq", operand.expr, operand.expr) if may_fault(operand.expr) else build.TRUE
    return evaluated if outcome else build.op("invert", evaluated)


def compares_integers(name: str, operands: Sequence[Scalar]) -> bool:
    return OPERATORS[name].rule is Rule.COMPARE and not any(each.dtype.is_float for each in operands)


def _compare_integers(name: str, a: Scalar, b: Scalar) -> Expr:
    """Exact, whatever the widths and signs."""
    if a.constant is not None and b.constant is not None:
        return Const(bool(OPERATORS[name].function(a.constant, b.constant)), BOOL)
    for dtype in (a.dtype, b.dtype, DType.INT32, INT64, DType.UINT64):
        if all(dtype.holds(end) for operand in (a, b) for end in _limits(operand)):
            return build.op(name, a.to(dtype), b.to(dtype))
    # No dtype holds both, so one side is a negative number or a huge constant for which the outcome is known.
    for operand, other, sign in ((a, b, 1), (b, a, -1)):
        if operand.constant is not None:
            return _decided(bool(OPERATORS[name].function(sign * operand.constant, 0)), other)
    signed, sign = (a, 1) if a.dtype.is_signed else (b, -1)
    negative = build.op("lt", signed.expr, build.const(0, signed.dtype))
    unsigned = build.op(name, a.to(DType.UINT64), b.to(DType.UINT64))
    if OPERATORS[name].function(-sign, 0):
        return build.op("or", negative, unsigned)
    return build.op("and", build.op("invert", negative), unsigned)


def _limits(operand: Scalar) -> Sequence[float]:
    return operand.dtype.limits if operand.constant is None else (operand.constant,)
