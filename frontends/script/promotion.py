"""NumPy 2's promotion rules, with Python's own numbers as weak types that adopt the dtype they meet."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from hybrid.ir import build
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, Number, promote
from hybrid.ir.nodes import Const, Expr

_WEAK_ORDER = (BOOL, INT64, FLOAT64)


@dataclass(frozen=True)
class ScalarType:
    dtype: DType
    weak: bool = False
    constants: tuple[Number, Number] = (0, 0)  # the least and greatest weak constants that it must be able to hold


@dataclass(frozen=True)
class Scalar:
    expr: Expr
    weak: bool = False
    constants: tuple[Number, Number] = (0, 0)  # as in its type, where it is one of several constants

    @staticmethod
    def typed(expr: Expr, type_: ScalarType) -> Scalar:
        return Scalar(expr, type_.weak, type_.constants)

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
        return self.expr.value if isinstance(self.expr, Const) else None

    @property
    def type(self) -> ScalarType:
        value = self.constant
        if self.weak and value is not None and abs(value) < float("inf"):
            return ScalarType(self.dtype, True, (min(value, 0), max(value, 0)))
        return ScalarType(self.dtype, self.weak, self.constants)

    def to(self, dtype: DType) -> Expr:
        return build.cast(self.expr, dtype) if self.constant is None else build.const(self.constant, dtype)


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

    return reduce(meet, types)


def join(*types: ScalarType) -> ScalarType:
    """The type of a value that may be any of these. A weak constant that it could not hold widens it."""
    ordered = sorted(types, key=lambda each: (each.weak, each.dtype.value))  # promotion is not associative
    common = common_type(*ordered)
    ends = [end for each in types for end in each.constants]
    if common.weak:
        return ScalarType(common.dtype, True, (min(ends), max(ends)))
    dtype = common.dtype
    for end in (max(ends), min(ends)):
        if not dtype.holds(end):
            wider = (FLOAT32, FLOAT64) if dtype.is_float else (DType.INT16, DType.INT32, INT64, DType.UINT64)
            dtype = promote(dtype, next((each for each in wider if each.holds(end)), FLOAT64))
    return ScalarType(dtype)


def float_type(type_: ScalarType) -> ScalarType:
    """The type that a math function works in."""
    return ScalarType(FLOAT64, weak=True) if type_.weak else ScalarType(promote(type_.dtype, DType.FLOAT16))
