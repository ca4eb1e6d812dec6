"""The types of numbers, and NumPy 2's promotion rules, in which Python's own numbers adopt the dtype they meet."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce

import numpy as np

from hybrid.analysis.ranges import Interval
from hybrid.ir import build
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, Number, promote
from hybrid.ir.nodes import Buffer, Const, Expr

_WEAK_ORDER = (BOOL, INT64, FLOAT64)
_PRECISION = {DType.BFLOAT16: 8, DType.FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}  # bits
MOST_CONSTANTS = 8  # that a type keeps track of


@dataclass(frozen=True)
class ScalarType:
    """A dtype, or with `weak` one of Python's `bool`, `int` and `float`, and what is known of the value."""

    dtype: DType
    weak: bool = False
    constants: frozenset[Const] | None = None  # a weak value is one of these
    bounds: Interval | None = None  # of a weak integer
    is_total: bool = False  # a sum that is held in 64 bits, and has yet to be checked or rounded for its dtype
    came_from: DType | None = None  # the float dtype that a Python int was made from, which holds it exactly
    arrays: frozenset[int] = frozenset()  # the calls whose array of rank 0 it may stand for: see `unboxing`

    @property
    def held_in(self) -> DType:
        return (FLOAT64 if self.dtype.is_float else INT64) if self.is_total else self.dtype

    @property
    def is_python_int(self) -> bool:
        return self.weak and self.dtype is INT64

    @property
    def constant(self) -> Const | None:
        return next(iter(self.constants)) if self.constants and len(self.constants) == 1 else None

    @property
    def kind(self) -> Hashable:
        """Types of one kind differ only in what is known. An integer beyond int64 exists only as a constant."""
        is_huge = self.is_python_int and self.constant and not INT64.holds(self.constant.value)
        return self.dtype, self.weak, self.constant if is_huge else None

    @property
    def interval(self) -> Interval:
        """Of an integer or a bool."""
        low, high = self.bounds or self.held_in.limits
        return int(low), int(high)

    def is_exact_in(self, dtype: DType) -> bool:
        """Whether a cast keeps each of its values."""
        if self.constants:
            return all(_is_exact(each.value, dtype) for each in self.constants)
        if self.dtype.is_float:
            return dtype.is_float and promote(self.held_in, dtype) is dtype
        low, high = self.interval
        return max(-low, high) <= 2 ** _PRECISION[dtype] if dtype.is_float else dtype.holds(low) and dtype.holds(high)


PYTHON_INT = ScalarType(INT64, weak=True)
_plain_type = cache(ScalarType)  # a number is asked for its type many times


@lru_cache(maxsize=1024, typed=True)
def _type_of_integer(value: Number) -> ScalarType:
    return ScalarType(INT64, True, frozenset([Const(value)]), (int(value), int(value)))


def _is_exact(value: Number, dtype: DType) -> bool:
    return dtype.is_float if value != value else bool(build.const(value, dtype).value == value)


@dataclass(frozen=True)
class Case:
    """One of the types that a number may have as the kernel runs."""

    when: Expr
    type: ScalarType
    value: Expr | None = None  # only good where `when` holds; None if the type or the number's own `expr` tells it


@dataclass(frozen=True)
class Scalar:
    """A number. Where its type depends on the path taken it has cases, and `expr` is it cast to their `holder`."""

    expr: Expr
    weak: bool = False
    known: ScalarType | None = None  # where that says more than `expr` does
    cases: tuple[Case, ...] = ()
    casts: tuple[Expr, ...] = ()  # other dtypes in which it is at hand
    copy_of: tuple[Buffer, ...] = ()  # arrays of rank 0, one of which it may be in Python: see `unboxing`

    @staticmethod
    def typed(expr: Expr, type_: ScalarType) -> Scalar:
        return Scalar(expr, type_.weak, type_ if type_.weak or type_.is_total or type_.arrays else None)

    @staticmethod
    def of(number: Number | np.generic) -> Scalar:
        if isinstance(number, np.generic):
            return Scalar(Const(number.item(), DType.of(number.dtype)))
        if isinstance(number, bool):
            return Scalar(Const(number, BOOL), weak=True)
        # An integer stays exact until it meets a dtype, even if int64 cannot hold it.
        return Scalar(Const(int(number)) if isinstance(number, int) else Const(float(number), FLOAT64), weak=True)

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def constant(self) -> Number | None:
        return self.expr.value if isinstance(self.expr, Const) and not self.cases else None

    @property
    def type(self) -> ScalarType:
        """With cases, that of `expr`."""
        if self.weak and (value := self.constant) is not None:
            if self.dtype is INT64:
                return _type_of_integer(value)
            return ScalarType(self.dtype, True, frozenset([Const(value, self.dtype)]))
        return self.known or _plain_type(self.dtype, self.weak)

    @property
    def types(self) -> tuple[ScalarType, ...]:
        return tuple(case.type for case in self.cases) or (self.type,)

    @property
    def members(self) -> list[tuple[Expr, Scalar]]:
        """Each number of one type that it may be, after the condition on which it is."""
        if not self.cases:
            return [(build.TRUE, self)]
        return [(case.when, Scalar.typed(self._value_of(case), case.type)) for case in self.cases]

    def _value_of(self, case: Case) -> Expr:
        return case.type.constant or case.value or build.cast(self.expr, case.type.held_in)

    def to(self, dtype: DType) -> Expr:
        """Cast, with no check. Each case is cast from its own type, so nothing is rounded twice."""
        if self.constant is not None:
            return build.const(self.constant, dtype)
        if at_hand := next((each for each in (self.expr, *self.casts) if each.dtype is dtype), None):
            return at_hand
        result = build.cast(self.expr, dtype)
        for when, member in self.members if self.cases else ():
            saturates = self.dtype.is_float and not (member.dtype.is_float or dtype.is_float)
            if not member.type.is_exact_in(self.dtype) or (saturates and not member.type.is_exact_in(dtype)):
                result = build.select(when, member.to(dtype), result)
        return result

    def changed(self, own: Callable[[Expr], Expr], others: Callable[[Expr], Expr]) -> Scalar:
        """With `expr` and its other expressions replaced by ones of the same value, which may be evaluated anywhere."""

        def moved(case: Case) -> Case:
            value = case.value and others(build.select(case.when, case.value, build.const(0, case.value.dtype)))
            return Case(others(case.when), case.type, value)

        cases, casts = tuple(map(moved, self.cases)), tuple(map(others, self.casts))
        return replace(self, expr=own(self.expr), cases=cases, casts=casts)


def common_type(*types: ScalarType) -> ScalarType:
    """The type that an operator works in."""

    def meet(a: ScalarType, b: ScalarType) -> ScalarType:
        if a.weak and b.weak:
            return ScalarType(max(a.dtype, b.dtype, key=_WEAK_ORDER.index), weak=True)
        if not (a.weak or b.weak):
            return ScalarType(promote(a.dtype, b.dtype))
        weak, strong = (a.dtype, b.dtype) if a.weak else (b.dtype, a.dtype)
        adopts = weak is BOOL or strong.is_float or (weak is INT64 and strong is not BOOL)
        return ScalarType(strong if adopts else weak)

    return reduce(meet, types, ScalarType(types[0].dtype, types[0].weak))


def float_type(type_: ScalarType) -> ScalarType:
    """The type that a math function works in."""
    return ScalarType(FLOAT64, weak=True) if type_.weak else ScalarType(promote(type_.dtype, DType.FLOAT16))


def union(types: Iterable[ScalarType]) -> tuple[ScalarType, ...]:
    """One type of each kind, the weak ones first."""
    kinds: dict[Hashable, ScalarType] = {}
    for each in types:
        kinds[each.kind] = joined(kinds.get(each.kind, each), each)
    return tuple(sorted(kinds.values(), key=lambda each: (not each.weak, each.dtype.value, each.bounds or (0, 0))))


def joined(a: ScalarType, b: ScalarType) -> ScalarType:
    """What is known of both of two types of one kind."""
    constants = a.constants and b.constants and a.constants | b.constants
    bounds = a.bounds and b.bounds and (min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1]))
    came_from = a.came_from if a.came_from is b.came_from else None
    few = constants if constants and len(constants) <= MOST_CONSTANTS else None
    return ScalarType(a.dtype, a.weak, few, bounds, a.is_total or b.is_total, came_from, a.arrays | b.arrays)


def holder(types: Sequence[ScalarType]) -> DType:
    """The dtype for a number that may have any of a union's types: their promotion, widened to their range."""
    if len(types) == 1:
        return types[0].held_in
    held = (ScalarType(each.held_in) if each.is_total else each for each in types)
    dtype = common_type(*sorted(held, key=lambda each: each.weak)).dtype  # promotion is not associative
    ends: list[Number] = [c.value for each in types for c in each.constants or () if math.isfinite(c.value)]
    if dtype.is_integer and dtype is not DType.UINT64:
        ends += [end for each in types if each.is_python_int for end in each.interval]
    for end in (max(ends, default=0), min(ends, default=0)):
        if not dtype.holds(end):
            wider = (FLOAT32, FLOAT64) if dtype.is_float else (DType.INT16, DType.INT32, INT64, DType.UINT64)
            dtype = promote(dtype, next((each for each in wider if each.holds(end)), FLOAT64))
    return dtype
