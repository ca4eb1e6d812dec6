"""Rewrites that put values where a GPU's threads reach them soonest: in registers, or in shared memory."""

import math
from dataclasses import dataclass, replace
from typing import Any

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.dependence import can_hold, sole_reducer
from hybrid.analysis.liveness import overwrites, reads_old_contents
from hybrid.analysis.places import Place, map_nested
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.operators import may_reorder
from hybrid.ir.traversal import (
    Access,
    Names,
    accesses,
    allocated,
    blocks,
    loops_in,
    map_operands,
    may_fault,
    operands,
    redirect,
    statements,
    substitute,
    touched,
    transform,
    variables,
    written,
)
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop


def sweeping(body: ir.Block, buffer: ir.Buffer) -> list[ir.Stmt]:
    """The statements that would use a copy of the buffer. If it is only read, a stray read may go on using it."""
    users = [stmt for stmt in body if buffer in touched(stmt)]
    return users if buffer in written(body) else [s for s in users if blocks(s) and not touched(operands(s))]


def swept_axes(body: ir.Block, buffer: ir.Buffer) -> tuple[int, ...]:
    """The axes along which those statements' own loops move."""
    counters, uses = {loop.var for loop in loops_in(body)}, accesses(sweeping(body, buffer), buffer)
    return tuple(
        axis for axis in range(len(buffer.shape)) if any(variables(use.indices[axis]) & counters for use in uses)
    )


@dataclass(frozen=True)
class Keep(Step):
    """Each iteration works on its own copy of the slice of `buffer` that it uses, which spans `axes`."""

    buffer: str
    axes: tuple[int, ...]
    copy: str

    def describe(self) -> str:
        return (
            f"keep each iteration of {self.loop} its {'row' if self.axes else 'cell'} of {self.buffer} in {self.copy}"
        )

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.copy)
        whole = next((each for each in touched(loop.body) - allocated(loop.body) if each.name == self.buffer), None)
        users = sweeping(loop.body, whole) if whole else []
        if whole is None or not users or not set(self.axes) <= set(range(len(whole.shape))):
            raise self.refusal("the loop uses no such buffer or axes", loop)
        fixed = self._fixed_indices(loop, accesses(users, whole))
        copy = ir.Buffer(self.copy, whole.dtype, tuple(whole.shape[axis] for axis in self.axes))
        names, inside = Names(program), place.within(loop)
        names.fresh(self.copy)

        def transfer(inward: bool) -> ir.Block:
            counters = build.counters_for(copy, names)
            at = fixed | dict(zip(self.axes, counters, strict=True))
            cells = [ir.Load(whole, tuple(at[axis] for axis in sorted(at))), ir.Load(copy, counters)]
            source, target = cells if inward else reversed(cells)
            return build.nest(counters, copy.shape, [ir.Store(target.buffer, target.indices, source)], loop.span)

        def use_copy(stmt: ir.Stmt) -> ir.Stmt:
            return redirect(stmt, whole, copy, lambda at: tuple(at[axis] for axis in self.axes))

        body = tuple(use_copy(stmt) if stmt in users else stmt for stmt in loop.body)
        changed = whole in written(loop.body)
        needs_old = reads_old_contents(inside, body, copy) or (changed and not overwrites(inside, body, copy))
        load, store = transfer(inward=True) if needs_old else (), transfer(inward=False) if changed else ()
        if not stays_in_range(inside, load + store):
            raise self.refusal("it is only safe to reach where it is used", loop)
        kept = replace_loop(program, self.loop, replace(loop, body=(ir.Allocate(copy), *load, *body, *store)))
        self.require_written(kept, list(statements(load)), loop)
        return kept

    def _fixed_indices(self, loop: ir.For, uses: list[Access]) -> dict[int, ir.Expr]:
        moving = {inner.var for inner in loops_in(loop.body)}
        fixed = {axis: index for axis, index in enumerate(uses[0].indices) if axis not in self.axes}
        indices = tuple(fixed.values())
        same = all(use.indices[axis] == index for use in uses for axis, index in fixed.items())
        if not same or variables(indices) & moving or touched(indices) or may_fault(indices):
            raise self.refusal("an iteration uses more than one slice", loop)
        return fixed


@dataclass(frozen=True)
class Renew(Step):
    """From the last statement of the loop's body that overwrites a private scalar, another takes its place."""

    scalar: str
    successor: str

    def describe(self) -> str:
        return f"give the last value of {self.scalar} a name of its own, {self.successor}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, _ = self.editable(program, self.loop)
        self.require_new(program, self.successor)
        for at, stmt in reversed(list(enumerate(loop.body))):
            if isinstance(stmt, ir.Store) and stmt.buffer.name == self.scalar and not stmt.indices:
                old, new = stmt.buffer, replace(stmt.buffer, name=self.successor)
                if ir.Allocate(old) in loop.body and old in touched(loop.body[:at]) - touched(stmt.value):
                    body = (*loop.body[:at], ir.Allocate(new), *redirect(loop.body[at:], old, new, tuple))
                    return replace_loop(program, self.loop, replace(loop, body=body))
        raise self.refusal("the body does not overwrite it", loop)


@dataclass(frozen=True)
class Subtotal(Step):
    """The loop accumulates in a copy of its own, which then updates `buffer` once. The copy is one cell, or `whole`."""

    buffer: str
    copy: str
    whole: bool = False

    def describe(self) -> str:
        return f"collect what {self.loop} accumulates into {self.buffer} in {self.copy}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.copy)
        uses = [access for access in accesses(loop) if access.buffer.name == self.buffer]
        op = sole_reducer(uses)
        if op is None or uses[0].buffer in allocated(loop.body):
            raise self.refusal("the loop does something other than accumulate into it with one operator", loop)
        target, cell = uses[0].buffer, uses[0].indices
        if not may_reorder(target.dtype, program.strict):
            raise self.refusal("strict=True keeps the order of its terms", loop)
        one_cell = all(use.indices == cell for use in uses) and can_hold(place, (loop,), ir.Load(target, cell))
        if not (self.whole or one_cell):
            raise self.refusal("the cell moves", loop)
        copy, names = ir.Buffer(self.copy, target.dtype, target.shape if self.whole else ()), Names(program)
        names.fresh(self.copy)
        start = build.fill(copy, build.identity(op, copy.dtype), names)
        at = build.counters_for(copy, names)
        update = ir.Update(target, at if self.whole else cell, ir.Load(copy, at), op, span=uses[0].span)
        own = redirect(loop, target, copy, lambda indices: indices if self.whole else ())
        collected = replace_loop(
            program, self.loop, ir.Allocate(copy), *start, own, *build.nest(at, copy.shape, [update])
        )
        self.require_written(collected, [update], loop)
        return collected


@dataclass(frozen=True)
class Relayout(Step):
    """A tensor that the loop allocates takes another shape, and its cells other places.

    A cell's number is written in `digits`, which are extents, and the new axes are those digits in the given `order`.
    The last axis gets `padding` cells that nothing uses.
    """

    buffer: str
    digits: tuple[int, ...]
    order: tuple[int, ...]
    padding: int = 0

    @property
    def is_layout(self) -> bool:
        is_permutation = sorted(self.order) == list(range(len(self.digits)))
        return is_permutation and min(self.digits, default=0) > 0 and self.padding >= 0

    @property
    def shape(self) -> list[int]:
        *outer, last = (self.digits[position] for position in self.order)
        return [*outer, last + self.padding]

    def describe(self) -> str:
        return f"lay {self.buffer} out as {self.shape if self.is_layout else list(self.digits)}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        old = next((each for each in allocated(loop.body) if each.name == self.buffer and not each.strides), None)
        cells = linear.product(old.shape) if old else None
        if old is None or not isinstance(cells, ir.Const) or cells.value > math.prod(self.digits):
            raise self.refusal("the loop allocates no such tensor that would fit", loop)
        if not self.is_layout:
            raise self.refusal("that is not a layout", loop)
        new = replace(old, shape=tuple(map(ir.Const, self.shape)))

        def visit(block: ir.Block, inside: Place) -> ir.Block:
            def move(node: Any) -> Any:
                if isinstance(node, ir.Allocate | Access) and node.buffer == old:
                    if isinstance(node, ir.Allocate):
                        return replace(node, buffer=new)
                    return replace(node, buffer=new, indices=self._indices(old, node.indices, inside))
                return node

            moved = (move(map_operands(stmt, lambda operand: transform(operand, move))) for stmt in block)
            return tuple(map_nested(stmt, inside, visit) for stmt in moved)

        return replace_loop(program, self.loop, map_nested(loop, place, visit))

    def _indices(self, old: ir.Buffer, indices: tuple[ir.Expr, ...], place: Place) -> tuple[ir.Expr, ...]:
        """Leading axes that stay as they are keep their indices, whether or not those could be worked out again."""
        kept = 0
        while kept < min(len(indices), len(self.digits)) - 1 and old.shape[kept] == ir.Const(self.digits[kept]):
            kept += 1
        if linear.product(old.shape[kept:]) != ir.Const(math.prod(self.digits[kept:])):
            kept = 0
        rest = linear.offset(replace(old, shape=old.shape[kept:]), indices[kept:])
        low: list[ir.Expr] = []
        only = {var: ir.Const(least) for var, (least, most) in place.ranges.intervals.items() if least == most}
        rest = linear.add(substitute(rest, only))
        for extent in reversed(self.digits[kept + 1 :]):
            low.insert(0, simplify_expr(build.op("mod", rest, ir.Const(extent)), place.ranges))
            rest = simplify_expr(build.op("floordiv", rest, ir.Const(extent)), place.ranges)
        digits = [*indices[:kept], rest, *low]
        return tuple(digits[position] for position in self.order)
