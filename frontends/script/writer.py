"""Collects the IR statements of one translation."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hybrid.errors import Span
from hybrid.frontends.limits import ExpressionSizes
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import Elementwise, Stretch, Value, View, like
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.traversal import Names, may_fault, touched, walk, written

Arguments = frozenset[int]  # the positions of some run-time scalar arguments
_FARTHEST_REUSE = 16  # statements


class Writer:
    def __init__(self) -> None:
        self.names = Names()
        self.block: list[ir.Stmt] = []
        self.tensors: list[ir.Buffer] = []  # in the order of their making
        self._scalars: dict[Hashable, ir.Buffer] = {}
        self._kept: set[ir.Buffer] = set()
        self._arguments: dict[ir.Buffer | ir.Var, Arguments] = {}
        self._sizes = ExpressionSizes()

    def finish(self) -> ir.Block:
        """Scalars are allocated at the top, as Python's locals are. A later pass moves them in."""
        return (*map(ir.Allocate, self._scalars.values()), *self.block)

    def emit(self, *stmts: ir.Stmt) -> None:
        self.block += stmts

    def allocate(self, tensor: ir.Buffer, span: Span | None) -> None:
        self.tensors.append(tensor)
        self.emit(ir.Allocate(tensor, span=span))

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

    def depends(self, item: ir.Buffer | ir.Var, arguments: Arguments) -> None:
        if arguments:
            self._arguments[item] = arguments | self._arguments.get(item, frozenset())

    def arguments_behind(self, expr: ir.Expr) -> Arguments:
        """The run-time scalar arguments that an expression depends on, also by way of variables."""
        nodes = walk(expr) if self._arguments else ()
        items = (n.buffer if isinstance(n, ir.Load) else n for n in nodes if isinstance(n, ir.Load | ir.Var))
        return frozenset(position for item in items for position in self._arguments.get(item, ()))

    def keep(self, expr: ir.Expr, span: Span | None = None) -> ir.Expr:
        """An expression for the value that `expr` has now. Its faults happen here, and no later store changes it."""
        is_kept = isinstance(expr, ir.Load) and expr.buffer in self._kept
        if is_kept or not (touched(expr) or may_fault(expr)):
            return expr
        # Two uses of `x[index[i]]` in a statement get one value, which shows that they are the same cell.
        for stmt in reversed(self.block[-_FARTHEST_REUSE:]):
            if not (isinstance(stmt, ir.Store) and stmt.buffer in self._kept):
                break
            if stmt.value == expr:
                return ir.Load(stmt.buffer)
        return self._spill(expr, span)

    def bounded(self, value: Scalar) -> Scalar:
        """The value, in a temporary if its expression has grown too deep or too large for the passes."""
        if not self._sizes.is_too_large(value.expr):
            return value
        return replace(value, expr=self._spill(value.expr, value.expr.span))

    def _spill(self, expr: ir.Expr, span: Span | None) -> ir.Expr:
        buffer = self.scalar("value", expr.dtype)
        self._kept.add(buffer)
        self.depends(buffer, self.arguments_behind(expr))
        self.emit(ir.Store(buffer, (), expr, span=span))
        return ir.Load(buffer)

    def freeze(self, value: Value, before: Sequence[ir.Stmt] | None = None) -> Value:
        """`keep`, for every expression in a value. It need only outlast the statements that it comes `before`."""
        match value:
            case Scalar(expr):
                return replace(value, expr=self.keep(expr))
            case View():
                return self.freeze_view(value)
            case Elementwise() if before is None or value.reads & written(before):
                return self.evaluate(value)
            case tuple():
                return like(value, [self.freeze(item, before) for item in value])
        return value

    def freeze_view(self, view: View) -> View:
        axes = [
            Stretch(self.keep(axis.start), axis.step, self.keep(axis.extent))
            if isinstance(axis, Stretch)
            else self.keep(axis)
            for axis in view.axes
        ]
        return replace(view, axes=tuple(axes))

    def evaluate(self, array: Elementwise) -> View:
        """Computes every element into a new tensor."""
        counters = tuple(ir.Var(self.names.fresh(f"tensor_{axis}")) for axis in range(len(array.shape)))
        with self.nested() as body:
            element = array.at(counters)
        buffer = ir.Buffer(self.names.fresh("tensor"), element.dtype, array.room)
        body.append(ir.Store(buffer, counters, element.expr, span=array.span))
        self.allocate(buffer, array.span)
        self.emit(*build.nest(counters, array.shape, body, array.span))
        return View.corner(buffer, array.shape)
