"""What a pointer or a Buffer refers to, and the checked cells of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hybrid.analysis.bounds import proves
from hybrid.errors import Span
from hybrid.frontends.checks import escaped, index_fault
from hybrid.frontends.tir.context import Context
from hybrid.frontends.tir.flat import Cell, dense_cell, has_rows, strided_cell
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find
from hybrid.transforms.passes.simplify import simplify_expr

_Passing = Literal["array", "address", "result"]


@dataclass(frozen=True)
class Layout:
    """A buffer as the user declared it. The IR's may be larger, or lie differently in memory."""

    shape: Cell
    strides: Cell | None = None
    offset: ir.Expr = build.ZERO

    @property
    def steps(self) -> Cell:
        return self.strides or tuple(linear.product(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def checked(self, name: str, indices: Cell, span: Span | None) -> Cell:
        pairs = enumerate(zip(indices, self.shape, strict=True))
        return tuple(ir.Check(at, (build.ZERO, n), index_fault(name, axis), span=span) for axis, (at, n) in pairs)

    def flattened(self, indices: Cell) -> ir.Expr:
        return linear.add(self.offset, *(linear.mul(at, step) for at, step in zip(indices, self.steps, strict=True)))


@dataclass(frozen=True)
class Memory:
    name: str
    buffer: ir.Buffer
    layout: Layout
    broadcasts: bool = False  # whether any index along an axis of length 1 reads its one cell
    source: Memory | None = None  # of which this is a box, along its last axes
    starts: Cell = ()

    def cell(self, indices: Cell, span: Span | None) -> Cell:
        if self.broadcasts:
            pairs = zip(indices, self.layout.shape, strict=True)
            indices = tuple(build.select(build.op("eq", n, build.ONE), build.ZERO, at) for at, n in pairs)
        return self._placed(self.layout.checked(self.name, indices, span), span)

    def _placed(self, indices: Cell, span: Span | None) -> Cell:
        if self.source is None:
            return indices
        padded = (build.ZERO,) * (len(self.starts) - len(indices)) + indices
        return self.source.cell(tuple(map(linear.add, self.starts, padded)), span)

    def cell_at(self, offset: ir.Expr, context: Context, span: Span | None) -> Cell:
        """The cell that lies a number of elements from the pointer."""
        shape, strides, place = self.layout.shape, self.layout.strides, context.place
        offset = linear.sub(offset, self.layout.offset)
        outside = ir.Fault(IndexError, f"index {{0}} is out of range for `{escaped(self.name)}`, of {{1}} elements")
        whole = ir.Check(offset, (build.ZERO, linear.product(shape)), outside, span=span)
        if not shape:
            if offset != build.ZERO:
                context.keep(whole)
            return self._placed((), span)
        if strides is not None:
            cell, rest = strided_cell(offset, shape, strides, place)
            if rest != build.ZERO:
                between = ir.Fault(IndexError, f"an index falls between the cells of `{escaped(self.name)}`")
                context.emit(ir.Assert(build.op("eq", rest, build.ZERO), between, span=span))
            return self._placed(self.layout.checked(self.name, cell, span), span)
        if len(shape) == 1 or has_rows(offset, shape, place):
            return self._placed(self.layout.checked(self.name, dense_cell(offset, shape, place), span), span)
        indices: list[ir.Expr] = [whole]
        for extent in reversed(shape[1:]):
            indices[:1] = build.op("floordiv", indices[0], extent), build.op("mod", indices[0], extent)
        return self._placed(tuple(indices), span)

    def window(self, passed_as: _Passing, context: Context, writable: bool = True) -> ir.Window:
        """All of it, for an external call."""
        return self.box((build.ZERO,) * len(self.layout.shape), self.layout.shape, passed_as, writable, context)

    def box(self, starts: Cell, shape: Cell, passed_as: _Passing, writable: bool, context: Context) -> ir.Window:
        """The cells from `starts` on, along the last axes. Unless that is all of them, its corners are checked."""
        span = context.span
        if self.source is not None or shape != self.layout.shape or set(starts) - {build.ZERO}:
            extents = (build.ONE,) * (len(starts) - len(shape)) + shape
            last = tuple(linear.add(start, extent, -1) for start, extent in zip(starts, extents, strict=True))
            for index in self.cell(last, span):
                if not all(proves(context.place, build.passes(check)) for check in find(index, ir.Check)):
                    context.keep(index)
            starts = self.cell(starts, span)
        return ir.Window(self.buffer, starts, shape, passed_as, writable, span=span)

    @property
    def actual_strides(self) -> Cell:
        return linear.strides(self.buffer)[len(self.buffer.shape) - len(self.layout.shape) :]

    def require_declared_layout(self, context: Context) -> None:
        """A function that is given an address takes the memory to lie as it was declared."""
        axes = zip(self.layout.shape, self.layout.steps, self.actual_strides, strict=True)
        agree = (build.op("or", build.op("le", n, build.ONE), build.op("eq", said, real)) for n, said, real in axes)
        condition = simplify_expr(build.all_of(agree), context.place.ranges)
        problem = f"the address of `{self.name}` is taken, but its memory does not have the strides that it declares"
        remedy = "Pass the Buffer itself to the call, or declare it with variables as `strides` and pass those too."
        if condition == build.FALSE:
            raise context.error(problem, remedy)
        if condition != build.TRUE:
            context.emit(ir.Assert(condition, ir.Fault(ValueError, escaped(problem), remedy), span=context.span))
