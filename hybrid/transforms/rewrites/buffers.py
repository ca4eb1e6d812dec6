"""Rewrites that change where values are kept."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from hybrid.analysis.bounds import is_always_reached, stays_in_range
from hybrid.analysis.dependence import can_hold, sole_reducer
from hybrid.analysis.places import Path, Place, loops_on, node_paths
from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.operators import may_reorder
from hybrid.ir.traversal import (
    Access,
    Names,
    accesses,
    allocated,
    loops_in,
    map_blocks,
    may_fault,
    redirect,
    statements,
    substitute,
    touched,
    transform,
    variables,
    written,
)
from hybrid.transforms.passes.guards import tests_on
from hybrid.transforms.passes.storage import privatise
from hybrid.transforms.rewrites.step import Step, edit_block, replace_loop

T = TypeVar("T")


def most_trips(step: Step, loop: ir.For, place: Place) -> ir.Expr:
    """An extent for a buffer, which is sized before the call: by the program's sizes, and not by its scalars."""
    step.require_countable(loop, place)
    most = place.ranges.ceiling(linear.extent(loop))
    if most is None or place.ranges.may_wrap(most):
        raise step.refusal(f"the number of iterations of {loop.name} has no known limit", loop)
    return most if place.ranges.interval(most)[0] >= 0 else build.op("max", most, build.ZERO)


def _allocation(step: Step, buffer: ir.Buffer, place: Place) -> ir.Allocate:
    least_cells = math.prod(max(1, place.ranges.interval(extent)[0]) for extent in buffer.shape)
    if least_cells * buffer.dtype.size > LARGEST_TENSOR:
        raise step.refusal(f"{buffer.name} would be too large")
    return ir.Allocate(buffer)


def _inserted(items: tuple[T, ...], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position:])


@dataclass(frozen=True)
class Expand(Step):
    """A buffer that is private to each iteration moves out of the loop, and gains an axis for the iterations."""

    buffer: str
    axis: int = 0
    aligned: bool = False  # an iteration has the same position on the axis wherever the loop starts

    def describe(self) -> str:
        return f"give {self.buffer} an axis for {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        own = [stmt for stmt in loop.body if isinstance(stmt, ir.Allocate) and stmt.buffer.name == self.buffer]
        if not own or not 0 <= self.axis <= len(own[0].buffer.shape):
            raise self.refusal("the loop's body allocates no such buffer or axis", loop)
        old = own[0].buffer
        span = replace(loop, start=place.ranges.floor(loop.start) or loop.start) if self.aligned else loop
        new = replace(old, shape=_inserted(old.shape, self.axis, most_trips(self, span, place)))
        position = linear.sub(loop.var, span.start)
        rest = tuple(stmt for stmt in loop.body if stmt is not own[0])
        body = redirect(rest, old, new, lambda indices: _inserted(indices, self.axis, position))
        return replace_loop(program, self.loop, _allocation(self, new, place), replace(loop, body=body))


@dataclass(frozen=True)
class Privatise(Step):
    """Each buffer moves as far into the loops as it can. Merged loops may have made that further than before."""

    def describe(self) -> str:
        return f"make private what only one iteration of {self.loop} uses"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.editable(program, self.loop)
        if any(other.kind is not ir.LoopKind.SERIAL for other in loops_in(program.body)):
            raise self.refusal("some loops already have their kinds", loop)
        return privatise(program)


@dataclass(frozen=True)
class Pack(Step):
    """An expression that the loop does not change is computed ahead of it, into a buffer with one axis per loop.

    `node` is the expression's number among `node_paths` of the loop. `axes` names the loops that it depends on,
    in the order that the buffer lays them out. Each gets a twin, `<buffer>_<loop>`, that fills the buffer.
    With `tested`, the fill repeats the tests of those counters that the expression stands under.
    """

    node: int
    axes: tuple[str, ...]
    buffer: str
    tested: bool = False

    def describe(self) -> str:
        return f"pack an operand into {self.buffer}[{', '.join(self.axes)}] before {self.loop}"

    def twin(self, axis: str) -> str:
        return f"{self.buffer}_{axis}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.buffer, *map(self.twin, self.axes))
        value, path = self._operand(loop)
        around = loops_on(path)
        by_name = {inner.name: inner for inner in around}
        if not set(self.axes) <= by_name.keys():
            raise self.refusal("the axes are not loops around the expression", loop)
        axes = [by_name[name] for name in self.axes]
        nest = [inner for inner in around if inner.name in self.axes]
        needs = (value, *(bound for inner in nest for bound in (inner.start, inner.stop)))
        if variables(needs) & {inner.var for inner in around if inner.name not in self.axes}:
            raise self.refusal("it depends on a loop that is not one of the axes", loop)
        is_exposed = may_fault(value) and not is_always_reached(place, path)
        if touched(needs) & (written((loop,)) | allocated((loop,))) or is_exposed:
            raise self.refusal("the loop changes it, or it can fault", loop)

        inside = place.within(*around)
        buffer = ir.Buffer(self.buffer, value.dtype, tuple(most_trips(self, axis, inside) for axis in axes))
        cell = ir.Load(buffer, tuple(linear.sub(axis.var, axis.start) for axis in axes))
        store: ir.Stmt = ir.Store(buffer, cell.indices, value, span=value.span)
        if self.tested:
            others = {inner.var for inner in around if inner.name not in self.axes}
            store = ir.If(build.all_of(test for test in tests_on(path) if not variables(test) & others), (store,))
        fill = self._fill(nest, store)
        if not stays_in_range(place, fill):
            raise self.refusal("its loads are only safe where it stands", loop)
        reader = _replaced_within(loop, nest[-1].name if nest else loop.name, value, cell)
        packed = replace_loop(program, self.loop, _allocation(self, buffer, place), *fill, reader)
        self.require_written(packed, list(statements((*fill, reader) if self.tested else fill)), loop)
        return packed

    def _operand(self, loop: ir.For) -> tuple[ir.Expr, Path]:
        """The expression, and the way to it from `loop` inwards."""
        nodes = list(node_paths((loop,)))
        value, path = nodes[self.node] if 0 <= self.node < len(nodes) else (None, ())
        if not isinstance(value, ir.Expr):
            raise self.refusal(f"node {self.node} is not an expression", loop)
        return value, path

    def _fill(self, nest: list[ir.For], store: ir.Stmt) -> ir.Block:
        twins = {inner.var: ir.Var(self.twin(inner.name)) for inner in nest}
        fill: ir.Block = (store,)
        for inner in reversed(nest):
            fill = (ir.For(twins[inner.var], inner.start, inner.stop, fill),)
        return substitute(fill, twins)


def _replaced_within(loop: ir.For, name: str, old: ir.Expr, new: ir.Expr) -> ir.For:
    """The loop, with an expression replaced in the body of the named loop and nowhere else."""

    def swap(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return new if type(node) is type(old) and node == old else node

    def visit(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        is_named = isinstance(node, ir.For) and node.name == name
        return map_blocks(node, lambda body: transform(body, swap)) if is_named else node

    return transform(loop, visit)


@dataclass(frozen=True)
class Hold(Step):
    """The cell of `buffer` that the loop updates lives in a scalar, through the loop and the stores next to it."""

    buffer: str
    scalar: str

    def describe(self) -> str:
        return f"hold the cell of {self.buffer} in a register through {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.scalar)
        updates = [a for a in accesses(loop) if isinstance(a, ir.Update) and a.buffer.name == self.buffer]
        if not updates or updates[0].buffer in allocated(loop.body):
            raise self.refusal("the loop updates no such buffer", loop)
        cell = ir.Load(updates[0].buffer, updates[0].indices)
        scalar = ir.Buffer(self.scalar, cell.dtype)
        load = ir.Store(scalar, (), cell)
        store = ir.Store(cell.buffer, cell.indices, ir.Load(scalar), span=updates[0].span)

        def is_cell(node: ir.Expr | ir.Stmt) -> bool:
            return isinstance(node, Access) and node.buffer == cell.buffer and node.indices == cell.indices

        def use_scalar(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            return replace(node, buffer=scalar, indices=()) if isinstance(node, Access) and is_cell(node) else node

        def hold(block: ir.Block, at: int) -> ir.Block:
            start, end = at, at + 1
            while start and is_cell(block[start - 1]):
                start -= 1
            while end < len(block) and is_cell(block[end]):
                end += 1
            if not can_hold(place, block[start:end], cell):
                raise self.refusal("the cell moves, or is also reached under another index", loop)
            first = block[start]
            overwritten = isinstance(first, ir.Store) and cell.buffer not in touched(first.value)
            setup = (ir.Allocate(scalar),) if overwritten else (ir.Allocate(scalar), load)
            return (*block[:start], *setup, *transform(block[start:end], use_scalar), store, *block[end:])

        held = edit_block(program, self.loop, hold)
        self.require_written(held, [load], loop)
        return held


@dataclass(frozen=True)
class Factor(Step):
    """Each iteration of a reduction loop gets its own copy of the result. The copies are then combined in order.

    The loop that combines them is named `<partial>_part`.
    """

    buffer: str
    partial: str

    def describe(self) -> str:
        return f"give each iteration of {self.loop} its own part of {self.buffer}, in {self.partial}"

    @property
    def combiner(self) -> str:
        return f"{self.partial}_part"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.partial, self.combiner)
        uses = [access for access in accesses(loop) if access.buffer.name == self.buffer]
        op = sole_reducer(uses)
        if op is None or uses[0].buffer in allocated(loop.body):
            raise self.refusal("the loop does something other than accumulate into it with one operator", loop)
        whole = uses[0].buffer
        if not may_reorder(whole.dtype, program.strict):
            raise self.refusal("strict=True keeps the order of its terms", loop)
        names = Names(program)
        for name in (self.partial, self.combiner):
            names.fresh(name)
        parts = ir.Buffer(self.partial, whole.dtype, (most_trips(self, loop, place), *whole.shape))

        def each_cell(counter: ir.Var, combine: bool) -> ir.Block:
            at = build.counters_for(whole, names)
            part = ir.Load(parts, (linear.sub(counter, loop.start), *at))
            start = ir.Store(parts, part.indices, build.identity(op, whole.dtype))
            return build.nest(at, whole.shape, [ir.Update(whole, at, part, op) if combine else start])

        own = redirect(loop.body, whole, parts, lambda indices: (linear.sub(loop.var, loop.start), *indices))
        counter = ir.Var(self.combiner)
        combiner = ir.For(counter, loop.start, loop.stop, each_cell(counter, combine=True))
        accumulate = replace(loop, body=each_cell(loop.var, combine=False) + own)
        factored = replace_loop(program, self.loop, _allocation(self, parts, place), accumulate, combiner)
        self.require_written(factored, list(statements((combiner,))), loop)
        return factored
