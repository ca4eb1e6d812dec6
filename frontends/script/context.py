"""The state that one translation shares between statements, expressions and calls, and its basic conversions."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hybrid.analysis.ranges import Ranges
from hybrid.errors import Span
from hybrid.frontends.script.arithmetic import Arithmetic
from hybrid.frontends.script.captures import Captures
from hybrid.frontends.script.frame import Frame, Function
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.source import Source, read_source
from hybrid.frontends.script.storage import Storage
from hybrid.frontends.script.values import Refusal, Static, Value, View, describe
from hybrid.frontends.script.writer import Writer
from hybrid.frontends.signature import NeedsValue
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, DType
from hybrid.ir.traversal import touched, variables
from hybrid.passes.simplify import simplify_expr


class Context:
    def __init__(self, strict: bool, storage: Storage, functions: dict[object, Function]) -> None:
        self.storage, self._functions = storage, functions
        self.arithmetic, self.writer, self.captures = Arithmetic(strict), Writer(), Captures()
        self.frames: list[Frame] = []
        self.scalar_arguments: dict[ir.Var, int] = {}
        self.ranges = Ranges({}, {})  # of the sizes
        self.span: Span | None = None  # of the syntax that is being translated

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        source = self.frame.function.source
        outer, self.span = self.span, source.span(node)
        try:
            yield
        except Refusal as refusal:
            raise source.error(node, refusal.problem, refusal.remedy) from None
        finally:
            self.span = outer

    def function(self, callee: Any) -> Function:
        if callee not in self._functions:
            self._functions[callee] = Function(callee if isinstance(callee, Source) else read_source(callee))
        return self._functions[callee]

    def from_python(self, value: object) -> Value:
        if isinstance(value, np.generic) and not isinstance(value, str):
            self.dtype(Static(value.dtype))
            return self.arithmetic.value(Scalar.of(value).expr)
        if isinstance(value, bool | int | float):
            return Scalar.of(value)
        if isinstance(value, tuple | list):
            return tuple(map(self.from_python, value))
        if hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__"):
            raise Refusal("a kernel cannot capture an array", "Pass it as an argument.")
        return Static(value)

    def load(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Scalar:
        return self.arithmetic.value(ir.Load(buffer, indices, span=self.span))

    def scalar(self, value: Value) -> Scalar:
        if isinstance(value, View) and not value.shape:
            return self.load(value.buffer, value.cell(()))
        if not isinstance(value, Scalar):
            indexable = hasattr(value, "shape")
            remedy = "Index every axis, or pass an argument of the rank that the kernel expects."
            raise Refusal(f"expected a number, not {describe(value)}", remedy if indexable else "Use a number here.")
        return value

    def truth(self, value: Value) -> ir.Expr:
        if isinstance(value, Static | tuple):
            return build.TRUE if (value.value if isinstance(value, Static) else value) else build.FALSE
        return self.arithmetic.truth(self.scalar(value))

    def integer(self, value: Value, role: str) -> ir.Expr:
        number = self.scalar(value)
        if not (number.dtype.is_integer or (number.dtype is BOOL and number.weak)):
            raise Refusal(f"{role} must be an integer, not {number.dtype}", "Cast it with int(...), or pass integers.")
        lowest, highest = INT64.limits
        if number.constant is not None:
            return ir.Const(int(min(max(number.constant, lowest), highest)))
        if number.dtype is DType.UINT64:
            return build.cast(build.op("min", number.expr, build.const(highest, DType.UINT64)), INT64)
        return number.to(INT64)

    def size(self, value: Value, role: str) -> ir.Expr:
        """An integer that depends on nothing but the arguments' shapes."""
        expr = simplify_expr(self.integer(value, role), self.ranges)
        self.require_values(expr)
        if touched(expr) or not variables(expr) <= self.ranges.intervals.keys():
            raise Refusal(
                f"{role} may depend only on the arguments' shapes and scalar arguments",
                "Use the largest size that can be needed, and keep a count of the part in use.",
            )
        return expr

    def constant(self, value: Value, role: str) -> int:
        expr = simplify_expr(self.integer(value, role), self.ranges)
        self.require_values(expr)
        if not isinstance(expr, ir.Const):
            raise Refusal(f"{role} must be known while compiling", "Use a constant, or loop with `const_range`.")
        return int(expr.value)

    def require_values(self, expr: ir.Expr) -> None:
        if positions := {self.scalar_arguments[var] for var in variables(expr) if var in self.scalar_arguments}:
            raise NeedsValue(positions)

    def dtype(self, value: Value) -> DType:
        try:
            return DType.of(value.value if isinstance(value, Static) else None)
        except (TypeError, ValueError):
            label = repr(value.value) if isinstance(value, Static) else describe(value)
            raise Refusal(f"{label} is not a supported dtype", f"Use one of {', '.join(map(str, DType))}.") from None
