"""Collects the IR statements of one translation."""

import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.errors import Span
from hybrid.frontends.element_types import part_of
from hybrid.frontends.limits import ExpressionSizes
from hybrid.frontends.script.compaction import Compactions
from hybrid.frontends.script.integers import Integers
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import (
    PAIR,
    Complex,
    Elementwise,
    Indices,
    Stretch,
    Value,
    View,
    parts_of,
    places,
    same,
)
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64, DType
from hybrid.ir.rebuilding import Names, transform
from hybrid.ir.traversal import find, is_arithmetic, may_fault, touched, walk, written
from hybrid.transforms.passes.scalars import without_unread

N = TypeVar("N", Scalar, Complex)
Arguments = frozenset[int]  # the positions of some run-time scalar arguments
_FARTHEST_REUSE = 16  # statements
_LARGEST_CASES = 100  # nodes, which each operator on the number would repeat many times


def identifier(name: str) -> str:
    """For one of our own variables, whose names are not."""
    return re.sub(r"[ []", "_", name).replace("]", "")


class Writer:
    flat_room: Callable[[Indices, Indices], Indices | None]  # the context's

    def __init__(self, integers: Integers) -> None:
        self.names, self.integers = Names(), integers
        self.block: list[ir.Stmt] = []
        self.region = object()  # there is a new one inside each run-time branch or loop
        self.compactions = Compactions(self)
        self._outer: list[list[ir.Stmt]] = []
        self.tensors: list[ir.Buffer] = []  # in the order of their making
        self.layouts: dict[ir.Buffer, tuple[int, ...]] = {}  # how NumPy would have laid out those that `evaluate` made
        self.row_major: set[ir.Buffer] = set()  # those that NumPy is sure to have laid out in order
        self._scalars: dict[Hashable, ir.Buffer] = {}
        self._kept: set[ir.Buffer] = set()
        self._origins: dict[ir.Buffer, ir.Expr] = {}  # for each kept value, the first that was kept of its formula
        self._firsts: dict[Hashable, ir.Expr] = {}
        self._epoch = 0  # counts the statements that may change a value
        self._spares: set[ir.Buffer] = set()
        self._arguments: dict[ir.Buffer | ir.Var, Arguments] = {}
        self._sizes = ExpressionSizes()
        self.rooms: dict[ir.Expr, ir.Expr] = {}  # for the extents of the tensors that have room to spare
        self.ragged: set[ir.Expr] = set()  # lengths of the slices that loops take, which are seldom near their room
        self._from_data: set[ir.Buffer] = set()  # the scalars that have been given a value which was read from a tensor

    def finish(self, results: Collection[ir.Buffer]) -> ir.Block:
        """Scalars are allocated at the top, as Python's locals are. A later pass moves them in."""
        scalars = self._scalars.values()
        block = (*self.integers.assumptions, *map(ir.Allocate, scalars), *self.block)
        pruned = partial(without_unread, among=set(scalars), faults_elsewhere=self._spares)
        return self.compactions.without_unused(block, pruned, results)

    def emit(self, *stmts: ir.Stmt) -> None:
        self.block += stmts
        scalars = (stmt for stmt in stmts if isinstance(stmt, ir.Store) and stmt.buffer.dtype is INT64)
        self._from_data |= {each.buffer for each in scalars if not each.indices and self.depends_on_data(each.value)}
        self._epoch += any(not (isinstance(stmt, ir.Store) and stmt.buffer in self._origins) for stmt in stmts)

    def depends_on_data(self, expr: ir.Expr) -> bool:
        return any(buffer.shape or buffer in self._from_data for buffer in touched(expr))

    def note_data(self, scalar: ir.Buffer) -> None:
        self._from_data.add(scalar)

    def note_room(self, shape: Sequence[ir.Expr], room: Sequence[ir.Expr]) -> None:
        pairs = zip(shape, room, strict=True)
        self.rooms |= {self._resolved(extent): most for extent, most in pairs if not is_arithmetic(extent)}
        for extent in (each for each in shape if isinstance(each, ir.Load) and each.buffer in self._kept):
            self.integers.narrow(extent.buffer, (0, LARGEST_SIZE))

    def is_of_lengths(self, expr: ir.Expr) -> bool:
        """Whether it cannot fault, and reads nothing but tensors' extents that have been kept."""
        return not may_fault(expr) and all(each in self._kept and self.room_of(ir.Load(each)) for each in touched(expr))

    def room_of(self, extent: ir.Expr) -> ir.Expr | None:
        return self.rooms.get(self._resolved(extent))

    def trips(self, extent: ir.Expr, room: ir.Expr | None = None) -> ir.Expr:
        """The same, as a loop's stop. One that is data shows its room, so that the planner expects it to be long."""
        if not touched(extent) or self._is_ragged(extent) or not (room := room or self.room_of(extent)):
            return extent
        return build.op("min", extent, room)

    def _is_ragged(self, expr: ir.Expr) -> bool:
        return bool(self.ragged) and not self.ragged.isdisjoint(find(expr, ir.Op) + find(expr, ir.Load))

    def are_equal(self, first: ir.Expr, second: ir.Expr) -> bool:
        """Whether they are the same formula, also of values that were kept apart with nothing stored in between."""
        return first == second or self._resolved(first) == self._resolved(second)

    def _resolved(self, expr: ir.Expr) -> ir.Expr:
        return transform(expr, lambda node: self._origins.get(node.buffer, node) if isinstance(node, ir.Load) else node)

    def allocate(self, tensor: ir.Buffer, span: Span | None) -> None:
        self.tensors.append(tensor)
        self.emit(ir.Allocate(tensor, span=span))

    @contextmanager
    def nested(self) -> Iterator[list[ir.Stmt]]:
        self._outer.append(self.block)
        self.block = []
        try:
            yield self.block
        finally:
            self.block = self._outer.pop()

    def last(self) -> ir.Stmt | None:
        return next((block[-1] for block in (self.block, *self._outer[::-1]) if block), None)

    def since(self, mark: ir.Stmt) -> list[ir.Stmt] | None:
        """The statements after this one. None unless it is in a block that is still open."""
        stmts = [stmt for block in (*self._outer, self.block) for stmt in block]
        return next((stmts[at + 1 :] for at in reversed(range(len(stmts))) if stmts[at] is mark), None)

    def scalar(self, name: str, dtype: DType, key: Hashable = None, is_spare: bool = False) -> ir.Buffer:
        """The same buffer for the same key, and a new one without a key."""
        key = object() if key is None else key
        if key not in self._scalars:
            self._scalars[key] = ir.Buffer(self.names.fresh(identifier(name)), dtype)
            self._spares |= {self._scalars[key]} if is_spare else set()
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
        if is_kept or is_arithmetic(expr):
            return expr
        # Two uses of `x[index[i]]` in a statement get one value, which shows that they are the same element.
        for stmt in reversed(self.block[-_FARTHEST_REUSE:]):
            if isinstance(stmt, ir.Store) and stmt.buffer in self._spares:
                continue
            if not (isinstance(stmt, ir.Store) and stmt.buffer in self._kept):
                break
            if stmt.value == expr:
                return ir.Load(stmt.buffer)
        return self._spill(expr, span)

    def spare(self, expr: ir.Expr) -> ir.Expr:
        """`keep`, for another form of a value that is kept. Unless it is read, it is dropped with its faults."""
        if is_arithmetic(expr) and not self._sizes.is_too_large(expr):
            return expr
        kept = self._spill(expr, expr.span)
        self._kept.remove(kept.buffer)
        self._spares.add(kept.buffer)
        return kept

    def bounded(self, value: Scalar) -> Scalar:
        """The value, in temporaries if its expressions have grown too deep or too large for the passes."""
        others = (*value.casts, *(part for case in value.cases for part in (case.when, case.value) if part))
        if not self._sizes.is_too_large(value.expr) and sum(map(self._sizes.size, others)) <= _LARGEST_CASES:
            return value
        return value.changed(lambda expr: self._spill(expr, expr.span), self.spare)

    def _spill(self, expr: ir.Expr, span: Span | None) -> ir.Load:
        buffer = self.scalar("value", expr.dtype)
        if expr.dtype is INT64:
            self.integers.note(buffer, self.integers.interval(expr), self.integers.depth_of(expr))
        self._kept.add(buffer)
        self.ragged |= {ir.Load(buffer)} if expr.dtype is INT64 and self._is_ragged(expr) else set()
        key = (self._resolved(expr), self._epoch) if expr.dtype is INT64 else buffer
        self._origins[buffer] = self._firsts.setdefault(key, ir.Load(buffer))
        self.depends(buffer, self.arguments_behind(expr))
        self.emit(ir.Store(buffer, (), expr, span=span))
        return ir.Load(buffer)

    def freeze(self, value: Value, before: Sequence[ir.Stmt] | None = None) -> Value:
        """`keep`, for every expression in a value. It need only outlast the statements that it comes `before`."""
        match value:
            case Scalar():
                return self.freeze_number(value)
            case Complex():
                return value.map(self.freeze_number)
            case View():
                return self.freeze_view(value)
            case Elementwise() if before is None or value.reads & written(before):
                return self.evaluate(value)
            case tuple():
                return same(value, [self.freeze(item, before) for item in value])
        return value

    def freeze_number(self, number: N) -> N:
        return number.map(self.freeze_number) if isinstance(number, Complex) else number.changed(self.keep, self.spare)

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
        source = self.compactions.source_of(array)
        with self.compactions.droppable() if source and not self.can_fault(array) else nullcontext():
            view = self._evaluated(array)
        self.compactions.note(view, source)
        return view

    def can_fault(self, array: Elementwise) -> bool:
        """Whether working out an element may raise or call out."""
        with self.nested() as body:
            element = array.at(tuple(ir.Var(f"axis {axis}") for axis in range(len(array.shape))))
        nodes = walk([*body, *(part.expr for part in parts_of(element))])
        return any(
            n.fault.is_possible if isinstance(n, ir.Check) else isinstance(n, ir.Assert | ir.Call) for n in nodes
        )

    def _evaluated(self, array: Elementwise) -> View:
        induction_vars = tuple(ir.Var(self.names.fresh(f"tensor_{axis}")) for axis in range(len(array.shape)))
        with self.nested() as body:
            element = array.at(induction_vars)
        is_complex, parts = isinstance(element, Complex), parts_of(element)
        flat = self.flat_room(array.shape, array.room)
        buffer = ir.Buffer(self.names.fresh("tensor"), part_of(element.dtype), (flat or array.room) + PAIR * is_complex)
        view = View.corner(buffer, array.shape, is_complex)
        if flat:
            layout = array.layout or range(len(array.shape))
            shape, room = (tuple(extents[axis] for axis in layout) for extents in (array.shape, array.room))
            view = View.packed(buffer, tuple(map(self.keep, shape)), room, is_complex)
            view = replace(view, order=tuple(map(layout.index, range(len(layout)))))
        for at, part in zip(places(view.indices(induction_vars), is_complex), parts, strict=True):
            body.append(ir.Store(buffer, at, part.to(buffer.dtype), span=array.span))
        self.allocate(buffer, array.span)
        self.layouts[buffer] = array.layout
        self.emit(*build.nest(induction_vars, [*map(self.trips, array.shape, array.room)], body, array.span))
        return view
