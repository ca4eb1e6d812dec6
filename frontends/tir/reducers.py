"""Reductions: their nodes, and `sum`, `min`, `max`, and `comm_reducer`, which makes others."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from hybrid.errors import CompileError, Span, user_span
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir.buffer import ProducerLoad
from hybrid.frontends.tir.datatypes import common_element, element_of, lanes_of, with_lanes
from hybrid.frontends.tir.expr import IterVar, PrimExpr, Var, as_expr, as_exprs, cast, const
from hybrid.frontends.tir.functor import post_order
from hybrid.frontends.tir.node import Array, Node
from hybrid.ir.dtypes import BOOL, FLOAT32, INT32

__all__ = ["comm_reducer", "max", "min", "sum"]  # those that `te` has too


class CommReducer(Node):
    def __init__(
        self,
        lhs: Iterable[Var],
        rhs: Iterable[Var],
        result: Iterable[object],
        identity_element: Iterable[object],
        span: Span | None = None,
    ) -> None:
        self.lhs, self.rhs, self.span = Array(lhs), Array(rhs), span
        self.result, self.identity_element = as_exprs(result), as_exprs(identity_element)


class Reduce(PrimExpr):
    """One of the values of a reduction. `init` is empty where it starts from the combiner's identity."""

    def __init__(
        self,
        combiner: CommReducer,
        source: Iterable[object],
        axis: Iterable[IterVar],
        condition: object,
        value_index: int,
        init: Iterable[object] | None = None,
        span: Span | None = None,
    ) -> None:
        self.combiner, self.source, self.axis = combiner, as_exprs(source), Array(axis)
        self.condition, self.value_index = as_expr(True if condition is None else condition), value_index
        self.init, self.span = as_exprs(init or ()), span or user_span()
        self.dtype = self.source[value_index].dtype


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
        condition = tir.truth(True if where is None else where)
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
        number = value.value if isinstance(value, tir.Constant) else tir.literal(value)
        if number is not None:
            if element.is_float or abs(number) == math.inf or number % 1 == 0:
                return const(number, dtype)
        elif is_widened_by_literals(value := as_expr(value), dtype):
            return tir.ImplicitCast(dtype, value) if element.is_half else cast(value, dtype)
        elif element.is_float or common_element(element_of(value.dtype), element) is element:
            return cast(value, dtype)
        problem = f"`{self.__name__}` reduces {dtype}, but its {role} is {as_expr(value).dtype}"
        raise CompileError(problem, user_span(), "Convert one of them with `.astype`.")


def _reduces(axis: object) -> bool:
    return isinstance(axis, IterVar) and axis.iter_type == IterVar.CommReduce


def comm_reducer(fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> Reducer:
    """`fcombine(x, y)` joins two values, or two tuples of them; `fidentity(*dtypes)` gives what it starts from."""
    return Reducer(fcombine, fidentity, name)


def is_widened_by_literals(expr: PrimExpr, dtype: str) -> bool:
    """Whether the value is wider than `dtype` only because of its literals, as `p[i] + 1` is for a uint8 `p`."""
    element = element_of(dtype)
    wide = with_lanes(FLOAT32 if element.is_float else INT32, lanes_of(dtype))
    if element.size >= 4 or element is BOOL or expr.dtype != wide:
        return False

    def is_literal(node: PrimExpr) -> bool:
        return isinstance(node, tir.Constant) and tir.literal_fits(node.value, element)

    def is_narrow(node: PrimExpr) -> bool:
        return isinstance(node, tir.Cast) and common_element(element_of(node.value.dtype), element) is element

    leaves = [node for node in post_order([expr], _operands) if not _operands(node)]
    is_bare = isinstance(expr, tir.Cast) and expr.value.dtype == dtype  # all that is left of `x * 1`
    return all(is_literal(leaf) or is_narrow(leaf) for leaf in leaves) and (is_bare or any(map(is_literal, leaves)))


def _operands(expr: PrimExpr) -> Sequence[PrimExpr]:
    match expr:
        case tir.BinaryOpExpr():
            return expr.a, expr.b
        case tir.Select():
            return expr.true_value, expr.false_value
        case tir.Broadcast():
            return (expr.value,)
        case tir.Call():
            return [arg for arg in expr.args if isinstance(arg, PrimExpr) and arg.dtype == expr.dtype]
        case Reduce():
            return (expr.source[expr.value_index],)
        case ProducerLoad(producer=tensor) if isinstance(body := getattr(tensor.op, "body", None), tuple):
            return (body[tensor.value_index],)
    return ()


def _extreme(dtype: str, highest: bool) -> PrimExpr:
    element = element_of(dtype)
    return const(((-math.inf, math.inf) if element.is_float else element.limits)[highest], dtype)


sum = comm_reducer(tir.add, lambda dtype: const(0, dtype), "sum")
min = comm_reducer(tir.minimum, lambda dtype: _extreme(dtype, highest=True), "min")
max = comm_reducer(tir.maximum, lambda dtype: _extreme(dtype, highest=False), "max")
