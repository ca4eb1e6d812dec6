"""Rewrites that change where values are kept."""

from dataclasses import dataclass, replace
from typing import TypeVar

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.dependence import can_hold
from hybrid.analysis.places import Place, loops_on, node_paths
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.operators import may_reorder
from hybrid.ir.traversal import (
    Access,
    Names,
    accesses,
    allocated,
    loops_in,
    may_fault,
    redirect,
    substitute,
    touched,
    transform,
    variables,
    written,
)
from hybrid.passes.storage import privatise
from hybrid.schedule.rewrites.step import Step, edit_block, replace_loop

T = TypeVar("T")


def _most_trips(step: Step, loop: ir.For, place: Place) -> ir.Expr:
    most = place.ranges.ceiling(linear.extent(loop))
    if most is None or place.ranges.may_wrap(most):
        raise step.refusal(f"the number of iterations of {loop.name} has no known limit", loop)
    return most if place.ranges.interval(most)[0] >= 0 else build.op("max", most, build.ZERO)


def _inserted(items: tuple[T, ...], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position:])


@dataclass(frozen=True)
class Expand(Step):
    """A buffer that is private to each iteration moves out of the loop, and gains an axis for the iterations."""

    buffer: str
    axis: int = 0

    def describe(self) -> str:
        return f"give {self.buffer} an axis for {self.loop}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        own = [stmt for stmt in loop.body if isinstance(stmt, ir.Allocate) and stmt.buffer.name == self.buffer]
        if not own or not 0 <= self.axis <= len(own[0].buffer.shape):
            raise self.refusal("the loop's body allocates no such buffer or axis", loop)
        old = own[0].buffer
        new = replace(old, shape=_inserted(old.shape, self.axis, _most_trips(self, loop, place)))
        position = linear.sub(loop.var, loop.start)
        rest = tuple(stmt for stmt in loop.body if stmt is not own[0])
        body = redirect(rest, old, new, lambda indices: _inserted(indices, self.axis, position))
        return replace_loop(program, self.loop, ir.Allocate(new), replace(loop, body=body))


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
    """

    node: int
    axes: tuple[str, ...]
    buffer: str

    def describe(self) -> str:
        return f"pack an operand into {self.buffer}[{', '.join(self.axes)}] before {self.loop}"

    def twin(self, axis: str) -> str:
        return f"{self.buffer}_{axis}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.buffer, *map(self.twin, self.axes))
        nodes = list(node_paths((loop,)))
        value, path = nodes[self.node] if 0 <= self.node < len(nodes) else (loop, ())
        if not isinstance(value, ir.Expr):
            raise self.refusal(f"node {self.node} is not an expression", loop)
        around = {inner.name: inner for inner in loops_on(path)}
        if not set(self.axes) <= around.keys() or len(set(self.axes)) != len(self.axes):
            raise self.refusal("the axes are not different loops around the expression", loop)
        loops = [inner for inner in around.values() if inner.name in self.axes]
        needs = (value, *(bound for inner in loops for bound in (inner.start, inner.stop)))
        if variables(needs) & {inner.var for inner in around.values() if inner.name not in self.axes}:
            raise self.refusal("it depends on a loop that is not one of the axes", loop)
        if touched(needs) & (written((loop,)) | allocated((loop,))) or may_fault(value):
            raise self.refusal("the loop changes it, or it can fault", loop)

        axes = [around[name] for name in self.axes]
        inside = place.within(*around.values())
        packed = ir.Buffer(self.buffer, value.dtype, tuple(_most_trips(self, axis, inside) for axis in axes))
        cell = ir.Load(packed, tuple(linear.sub(axis.var, axis.start) for axis in axes))
        twins = {inner.var: ir.Var(self.twin(inner.name)) for inner in loops}
        fill: ir.Block = (ir.Store(packed, cell.indices, value, span=value.span),)
        for inner in reversed(loops):
            fill = (replace(inner, var=twins[inner.var], body=fill, span=None, hint=""),)
        fill = substitute(fill, twins)
        if not stays_in_range(place, fill):
            raise self.refusal("its loads are only safe where it stands", loop)

        def read_packed(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            return cell if type(node) is type(value) and node == value else node

        def within_axes(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
            innermost = loops[-1] if loops else loop
            if isinstance(node, ir.For) and node.name == innermost.name:
                return replace(node, body=transform(node.body, read_packed))
            return node

        return replace_loop(program, self.loop, ir.Allocate(packed), *fill, transform(loop, within_axes))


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
            load = () if overwritten else (ir.Store(scalar, (), cell),)
            store = ir.Store(cell.buffer, cell.indices, ir.Load(scalar), span=updates[0].span)
            held = (ir.Allocate(scalar), *load, *transform(block[start:end], use_scalar), store)
            return (*block[:start], *held, *block[end:])

        return edit_block(program, self.loop, hold)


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
        reducers = {use.op if isinstance(use, ir.Update) else "" for use in uses}
        if len(reducers) != 1 or not (op := reducers.pop()) or uses[0].buffer in allocated(loop.body):
            raise self.refusal("the loop does something other than accumulate into it with one operator", loop)
        whole = uses[0].buffer
        if not may_reorder(op, whole.dtype, program.strict):
            raise self.refusal("strict=True keeps the order of its terms", loop)
        names = Names(program)
        parts = ir.Buffer(self.partial, whole.dtype, (_most_trips(self, loop, place), *whole.shape))

        def each_cell(counter: ir.Var, combine: bool) -> ir.Block:
            at = build.counters_for(whole, names)
            part = ir.Load(parts, (linear.sub(counter, loop.start), *at))
            start = ir.Store(parts, part.indices, build.identity(op, whole.dtype))
            return build.nest(at, whole.shape, [ir.Update(whole, at, part, op) if combine else start])

        own = redirect(loop.body, whole, parts, lambda indices: (linear.sub(loop.var, loop.start), *indices))
        counter = ir.Var(self.combiner)
        combiner = ir.For(counter, loop.start, loop.stop, each_cell(counter, combine=True))
        accumulate = replace(loop, body=each_cell(loop.var, combine=False) + own)
        return replace_loop(program, self.loop, ir.Allocate(parts), accumulate, combiner)
