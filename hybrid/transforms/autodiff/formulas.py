"""Evaluates a row's derivative, which is written with Python's arithmetic, to expressions of the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.operators import OPERATORS


def partial_derivatives(name: str, result: ir.Expr, operands: Sequence[ir.Expr]) -> list[ir.Expr]:
    derivative, functions = OPERATORS[name].derivative, _Functions(result.dtype)
    assert derivative, name
    found = derivative(functions, *(_Term(each, functions) for each in (result, *operands)))
    return [functions.expr(each) for each in (found if isinstance(found, tuple) else (found,))]


@dataclass(frozen=True)
class _Functions:
    dtype: DType  # of the numbers in a formula

    def expr(self, term: _Term | float) -> ir.Expr:
        return term.expr if isinstance(term, _Term) else build.const(term, self.dtype)

    def select(self, *terms: _Term | float) -> _Term:
        return _Term(build.select(*map(self.expr, terms)), self)

    def __getattr__(self, name: str) -> Callable[..., _Term]:
        return lambda *terms: _Term(build.op(name, *map(self.expr, terms)), self)


def _operator(name: str, reflected: bool = False) -> Callable[[_Term, _Term | float], _Term]:
    return lambda own, other: getattr(own.functions, name)(*((other, own) if reflected else (own, other)))


@dataclass(frozen=True)
class _Term:
    expr: ir.Expr
    functions: _Functions

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)

    def __neg__(self) -> _Term:
        return self.functions.neg(self)
