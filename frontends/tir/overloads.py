"""Python's operators, for expressions and for the things that stand for one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.errors import CompileError, user_span

if TYPE_CHECKING:
    from hybrid.frontends.tir.expr import PrimExpr


def _apply(name: str, *operands: object) -> PrimExpr:
    from hybrid.frontends.tir import arithmetic  # it makes nodes, which inherit from ExprOp

    result: PrimExpr = getattr(arithmetic, name)(*operands)
    return result


def _binary(name: str, reflected: bool = False) -> Callable[[Any, Any], PrimExpr]:
    def method(self: ExprOp, other: object) -> Any:
        # A whole tensor has operators of its own.
        shape = getattr(other, "shape", ())
        if shape or not isinstance(other, ExprOp | int | float | np.number | np.bool_):
            return NotImplemented
        return _apply(name, other, self) if reflected else _apply(name, self, other)

    return method


def _both(name: str) -> tuple[Callable[[Any, Any], PrimExpr], Callable[[Any, Any], PrimExpr]]:
    return _binary(name), _binary(name, reflected=True)


class ExprOp:
    __array_ufunc__ = None  # so that NumPy's scalars leave `scalar * expression` to us

    def asobject(self) -> PrimExpr:
        """The expression that this stands for."""
        raise NotImplementedError

    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("subtract")
    __mul__, __rmul__ = _both("multiply")
    __truediv__, __rtruediv__ = _both("true_divide")
    __floordiv__, __rfloordiv__ = _both("floordiv")
    __mod__, __rmod__ = _both("floormod")
    __pow__, __rpow__ = _both("power")
    __lshift__, __rlshift__ = _both("shift_left")
    __rshift__, __rrshift__ = _both("shift_right")
    __and__, __rand__ = _both("bitwise_and")
    __or__, __ror__ = _both("bitwise_or")
    __xor__, __rxor__ = _both("bitwise_xor")
    __lt__, __gt__ = _binary("less"), _binary("greater")
    __le__, __ge__ = _binary("less_equal"), _binary("greater_equal")

    def __eq__(self, other: object) -> Any:
        return _binary("equal")(self, other)

    def __ne__(self, other: object) -> Any:
        return _binary("not_equal")(self, other)

    def __hash__(self) -> int:
        return object.__hash__(self)

    def __neg__(self) -> PrimExpr:
        return _apply("negative", self)

    def __pos__(self) -> PrimExpr:
        return self.asobject()

    def __abs__(self) -> PrimExpr:
        return _apply("absolute", self)

    def __invert__(self) -> PrimExpr:
        return _apply("bitwise_not", self)

    def __bool__(self) -> bool:
        raise CompileError(
            f"`{self!r}` has no value until the program runs, so Python's `if`, `and`, `or` and `not` cannot test it",
            user_span(),
            "Use `if_then_else`, `all` and `any`, or a builder's `if_scope`.",
        )

    def equal(self, other: object, span: object = None) -> PrimExpr:
        return _apply("equal", self, other)

    def astype(self, dtype: object, span: object = None) -> PrimExpr:
        return _apply("cast", self, dtype)
