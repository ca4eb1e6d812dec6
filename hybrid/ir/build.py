"""Constructors that fold constants, and never change a value in doing so."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from hybrid.errors import Span
from hybrid.ir.dtypes import BOOL, INT64, DType, Number
from hybrid.ir.nodes import Block, Buffer, Cast, Check, Const, Expr, For, Indices, Op, Select, Stmt, Store, Var
from hybrid.ir.operators import OPERATORS, Rule
from hybrid.ir.rebuilding import Names
from hybrid.ir.traversal import may_fault

ZERO, ONE = Const(0), Const(1)
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)


_index = lru_cache(maxsize=4096)(Const)


def const(value: Number, dtype: DType = INT64) -> Const:
    if dtype is INT64 and type(value) is int and -(2**63) <= value < 2**63:
        return _index(value)
    return Const(dtype.convert(value).item(), dtype)


def op(name: str, *args: Expr, span: Span | None = None) -> Expr:
    row, dtype = OPERATORS[name], args[0].dtype
    constants = [arg for arg in args if isinstance(arg, Const)]
    if len(constants) == len(args):
        folded = const(row.evaluate(*(dtype.convert(arg.value) for arg in constants)), row.result(dtype))
        if row.rule is not Rule.BIT_CAST or folded.value == folded.value:  # a constant does not keep a NaN's bits
            return folded
    if dtype is BOOL and name in ("and", "or") and constants:
        other = args[0] if args[1] is constants[0] else args[1]
        if constants[0].value == (name == "and"):
            return other
        if not may_fault(other):
            return constants[0]
    return Op(name, args, row.result(dtype), span=span)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    return const(value.value, dtype) if isinstance(value, Const) else Cast(value, dtype, span=value.span)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return Select(condition, then, otherwise, span=condition.span)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = op("and", result, condition)
    return result


def identity(reducer: str, dtype: DType) -> Const:
    rule = OPERATORS[reducer].identity
    assert rule is not None, reducer
    return const(rule(dtype), dtype)


def passes(check: Check) -> Expr:
    """The condition under which a check does not fault."""
    if not check.bounds:
        return op("ne", check.value, const(0, check.dtype))
    low, high = check.bounds
    return op("and", op("le", low, check.value), op("lt", check.value, high))


def nest(loop_vars: Sequence[Var], extents: Sequence[Expr], body: Sequence[Stmt], span: Span | None = None) -> Block:
    block = tuple(body)
    for loop_var, extent in reversed(list(zip(loop_vars, extents, strict=True))):
        block = (For(loop_var, ZERO, extent, block, span=span),)
    return block


def twin(buffer: Buffer, suffix: str, names: Names, shape: tuple[Expr, ...] | None = None) -> Buffer:
    """A new dense buffer of the same dtype, and by default of the same shape."""
    return Buffer(names.fresh(buffer.name + suffix), buffer.dtype, buffer.shape if shape is None else shape)


def loop_vars_for(buffer: Buffer, names: Names) -> tuple[Var, ...]:
    return tuple(Var(names.fresh(f"{buffer.name}_{axis}")) for axis in range(len(buffer.shape)))


def for_each(buffer: Buffer, names: Names, body: Callable[[Indices], Stmt], span: Span | None = None) -> Block:
    """A nest with a statement for each element."""
    loop_vars = loop_vars_for(buffer, names)
    return nest(loop_vars, buffer.shape, [body(loop_vars)], span)


def define(buffer: Buffer, value: Callable[[Indices], Expr], names: Names, span: Span | None = None) -> Block:
    return for_each(buffer, names, lambda at: Store(buffer, at, cast(value(at), buffer.dtype), span=span), span)


def fill(buffer: Buffer, value: Expr, names: Names, span: Span | None = None) -> Block:
    return define(buffer, lambda _: value, names, span)
