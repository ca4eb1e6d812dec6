"""Reductions: `sum`, `min`, `max`, and `comm_reducer`, which makes others."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from hybrid.errors import CompileError, user_span
from hybrid.frontends.tir import arithmetic
from hybrid.frontends.tir.datatypes import common_element, element_of
from hybrid.frontends.tir.expr import (
    CommReducer,
    FloatImm,
    ImplicitCast,
    IntImm,
    IterVar,
    PrimExpr,
    Reduce,
    Var,
    as_expr,
    as_exprs,
    const,
)
from hybrid.frontends.tir.promotion import cast, is_widened_by_literals, literal


class Reducer:
    """Called with reduction axes it reduces over them. Called with plain operands it combines those."""

    def __init__(self, fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> None:
        self._combine, self._identity, self.__name__ = fcombine, fidentity, name

    def __call__(self, expr: Any, *others: Any, axis: Any = None, where: Any = None, init: Any = None) -> Any:
        if axis is None and 0 < len(others) <= 3 and (isinstance(others[0], list | tuple) or _reduces(others[0])):
            axis, where, init = *others, *(where, init)[len(others) - 1 :]
        elif others and axis is None and where is None and init is None:
            return reduce(self._combine, others, expr)
        elif others or axis is None:
            problem = f"`{self.__name__}` takes either an axis or more operands"
            raise CompileError(problem, user_span(), "Pass `axis=`, made with `reduce_axis`.")
        return self._reduction(expr, axis if isinstance(axis, list | tuple) else [axis], where, init)

    def _reduction(self, expr: Any, axes: Sequence[Any], where: Any, init: Any) -> PrimExpr | tuple[PrimExpr, ...]:
        for position, axis in enumerate(axes):
            if not _reduces(axis):
                problem = f"`{self.__name__}` cannot reduce over `{axis!r}`"
                raise CompileError(problem, user_span(), "Make each axis with `reduce_axis`.")
            if any(axis is earlier for earlier in axes[:position]):
                raise CompileError(f"the axis `{axis.var.name}` is given twice", user_span(), "Name each axis once.")
        is_tuple, source = isinstance(expr, list | tuple), as_exprs(expr)
        dtypes = [each.dtype for each in source]
        lhs, rhs = (
            tuple(Var(f"{name}_{number}" if is_tuple else name, dtype) for number, dtype in enumerate(dtypes))
            for name in "xy"
        )
        result = self._combine(lhs, rhs) if is_tuple else self._combine(*lhs, *rhs)
        identity = self._typed("identity", self._identity(*dtypes), dtypes)
        combiner = CommReducer(lhs, rhs, self._typed("combiner", result, dtypes), identity)
        condition = arithmetic.truth(True if where is None else where)
        first = () if init is None else self._typed("`init`", init, dtypes)
        values = tuple(Reduce(combiner, source, axes, condition, index, first) for index in range(len(source)))
        return values if len(values) > 1 else values[0]

    def _typed(self, role: str, given: Any, dtypes: list[str]) -> list[PrimExpr]:
        values = given if isinstance(given, list | tuple) else [given]
        if len(values) != len(dtypes):
            problem = f"`{self.__name__}` reduces {len(dtypes)} values, but its {role} has {len(values)}"
            raise CompileError(problem, user_span(), "Give one for each value.")
        return [self._converted(role, value, dtype) for value, dtype in zip(values, dtypes, strict=True)]

    def _converted(self, role: str, value: Any, dtype: str) -> PrimExpr:
        """A float reduction rounds what it is given. An integer one refuses what it would wrap or truncate."""
        element = element_of(dtype)
        number = value.value if isinstance(value, IntImm | FloatImm) else literal(value)
        if number is not None:
            if element.is_float or abs(number) == math.inf or number % 1 == 0:
                return const(number, dtype)
        elif is_widened_by_literals(value := as_expr(value), dtype):
            return ImplicitCast(dtype, value) if element.is_half else cast(value, dtype)
        elif element.is_float or common_element(element_of(value.dtype), element) is element:
            return cast(value, dtype)
        problem = f"`{self.__name__}` reduces {dtype}, but its {role} is {as_expr(value).dtype}"
        raise CompileError(problem, user_span(), "Convert one of them with `.astype`.")


def _reduces(axis: object) -> bool:
    return isinstance(axis, IterVar) and axis.iter_type == IterVar.CommReduce


def comm_reducer(fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> Reducer:
    """`fcombine(x, y)` joins two values, or two tuples of them; `fidentity(*dtypes)` gives what it starts from."""
    return Reducer(fcombine, fidentity, name)


def _extreme(dtype: str, highest: bool) -> PrimExpr:
    element = element_of(dtype)
    return const(((-math.inf, math.inf) if element.is_float else element.limits)[highest], dtype)


sum = comm_reducer(arithmetic.add, lambda dtype: const(0, dtype), "sum")
min = comm_reducer(arithmetic.minimum, lambda dtype: _extreme(dtype, highest=True), "min")
max = comm_reducer(arithmetic.maximum, lambda dtype: _extreme(dtype, highest=False), "max")
