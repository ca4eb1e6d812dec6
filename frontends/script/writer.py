"""Collects the IR statements of one translation."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from hybrid.errors import Span
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import Stretch, Value, View
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.traversal import Names, may_fault, touched


class Writer:
    def __init__(self) -> None:
        self.names = Names()
        self.block: list[ir.Stmt] = []
        self._scalars: dict[Hashable, ir.Buffer] = {}

    def finish(self) -> ir.Block:
        """Scalars are allocated at the top, as Python's locals are. A later pass moves them in."""
        return (*map(ir.Allocate, self._scalars.values()), *self.block)

    def emit(self, *stmts: ir.Stmt) -> None:
        self.block += stmts

    @contextmanager
    def nested(self) -> Iterator[list[ir.Stmt]]:
        outer, self.block = self.block, []
        try:
            yield self.block
        finally:
            self.block = outer

    def scalar(self, name: str, dtype: DType, key: Hashable = None) -> ir.Buffer:
        """The same buffer for the same key, and a new one without a key."""
        key = object() if key is None else key
        if key not in self._scalars:
            self._scalars[key] = ir.Buffer(self.names.fresh(name.replace(" ", "_")), dtype)
        return self._scalars[key]

    def keep(self, expr: ir.Expr, span: Span | None = None) -> ir.Expr:
        """An expression for the value that `expr` has now. Its faults happen here, and no later store changes it."""
        if not touched(expr) and not may_fault(expr):
            return expr
        buffer = self.scalar("value", expr.dtype)
        self.emit(ir.Store(buffer, (), expr, span=span))
        return ir.Load(buffer)

    def freeze(self, value: Value) -> Value:
        """`keep`, for every expression in a value."""
        match value:
            case Scalar(expr, weak):
                return Scalar(self.keep(expr), weak)
            case View(buffer, axes):
                return View(buffer, tuple(map(self._freeze_axis, axes)))
            case tuple():
                return tuple(map(self.freeze, value))
        return value

    def _freeze_axis(self, axis: ir.Expr | Stretch) -> ir.Expr | Stretch:
        if isinstance(axis, Stretch):
            return Stretch(self.keep(axis.start), axis.step, self.keep(axis.extent))
        return self.keep(axis)
