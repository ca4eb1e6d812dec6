"""Rewrites that give the tiles at an edge the shape of all the others."""

from dataclasses import dataclass, replace
from typing import Any

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.places import Guard, Place, map_nested
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, INT64
from hybrid.ir.traversal import (
    accesses,
    allocated,
    find,
    map_blocks,
    map_operands,
    may_fault,
    substitute,
    touched,
    transform,
    variables,
    written,
)
from hybrid.transforms.passes.guards import guarded
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Pad(Step):
    """The loop always goes as far as it ever does, and a guard skips the iterations that it gains.

    With `inward`, the guard stands inside the loops of the body, so that a perfect nest stays so.
    """

    inward: bool = False

    def describe(self) -> str:
        return f"give {self.loop} a constant length"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_countable(loop, place)
        trips = linear.extent(loop)
        most = place.ranges.ceiling(trips)
        if not isinstance(most, ir.Const) or touched((loop.start, loop.stop)):
            raise self.refusal("its length has no constant limit", loop)
        body = substitute(loop.body, {loop.var: linear.add(loop.start, loop.var)})
        real = build.op("lt", loop.var, trips)
        body = guarded(body, real) if self.inward else (ir.If(real, body),)
        return replace_loop(program, self.loop, replace(loop, start=build.ZERO, stop=most, body=body))


@dataclass(frozen=True)
class ClampedSplit(Step):
    """Like Split, but the last tile is whole too: past the end it repeats the last `granule` iterations.

    Those keep their results to themselves, since only what they would store outside the loop is guarded. So the loops
    inside need no test.
    """

    factor: int
    granule: int
    outer: str
    inner: str

    def describe(self) -> str:
        return f"split {self.loop} into {self.outer} and {self.inner}, in whole tiles of {self.factor}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.outer, self.inner)
        if not 0 < self.granule <= self.factor or self.factor % self.granule:
            raise self.refusal("a tile must be a whole number of granules", loop)
        trips, outer, inner = linear.extent(loop), ir.Var(self.outer), ir.Var(self.inner)
        self.require_countable(loop, place, ir.Op("add", (trips, ir.Const(self.factor)), INT64))
        position = linear.add(loop.start, linear.mul(outer, self.factor), inner)
        if place.ranges.tails(loop, self.factor) == set():
            body = substitute(loop.body, {loop.var: position})
        elif self.granule > 1 and place.ranges.tails(loop, self.granule) != set():
            raise self.refusal("the loop must be a whole number of granules", loop)
        else:
            lane = build.op("mod", inner, ir.Const(self.granule)) if self.granule > 1 else build.ZERO
            whole = build.op("floordiv", inner, ir.Const(self.granule)) if self.granule > 1 else inner
            first = linear.add(linear.mul(outer, self.factor), linear.mul(whole, self.granule))
            clamped = linear.add(loop.start, build.op("min", first, linear.sub(trips, self.granule)), lane)
            body = substitute(self._confined(loop, build.op("lt", first, trips), position), {loop.var: clamped})
        tile = replace(loop, var=inner, start=build.ZERO, stop=ir.Const(self.factor), body=body)
        count = linear.ceil_div(trips, self.factor)
        return replace_loop(program, self.loop, replace(loop, var=outer, start=build.ZERO, stop=count, body=(tile,)))

    def _confined(self, loop: ir.For, real: ir.Expr, position: ir.Expr) -> ir.Block:
        """The body, in which only real iterations touch what the loop changes outside itself."""
        results = written(loop.body) - allocated(loop.body)
        rereads = any(isinstance(use, ir.Load) and use.buffer in results for use in accesses(loop.body))
        if rereads and (may_fault(loop.body) or find(loop.body, ir.While)):
            raise self.refusal("a repeated iteration could go another way, and fault", loop)

        def read(expr: ir.Expr) -> ir.Expr:
            if isinstance(expr, ir.Load) and expr.buffer in results:
                return ir.Select(real, substitute(expr, {loop.var: position}), build.const(0, expr.dtype))
            return map_operands(expr, read)

        def confine(stmt: ir.Stmt) -> ir.Stmt:
            if isinstance(stmt, ir.Store | ir.Update) and stmt.buffer in results:
                return ir.If(real, (substitute(stmt, {loop.var: position}),))
            return map_blocks(map_operands(stmt, read), lambda block: tuple(map(confine, block)))

        return tuple(map(confine, loop.body))


def half_factors(body: ir.Block) -> tuple[ir.Expr, ir.Expr] | None:
    """For a body that only adds the product of two 16-bit floats of one dtype to a float32, those two."""
    match body:
        case (ir.Update(total, _, ir.Op("mul", (ir.Cast(a), ir.Cast(b))), "add"),) if total.dtype is FLOAT32:
            if a.dtype.is_half and a.dtype is b.dtype and total not in touched((a, b)):
                return a, b
    return None


@dataclass(frozen=True)
class ZeroPad(Step):
    """A sum of products gains terms that are zero times zero, until its length is a multiple."""

    multiple: int

    def describe(self) -> str:
        return f"pad {self.loop} with zeros to a multiple of {self.multiple}"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, place = self.editable(program, self.loop)
        factors, trips = half_factors(loop.body), linear.extent(loop)
        update = loop.body[0] if factors else None
        if (
            not factors
            or not isinstance(update, ir.Update)
            or loop.var in variables(update.indices)
            or self.multiple < 1
        ):
            raise self.refusal("it is not a sum of 16-bit products in one cell", loop)
        if program.strict:
            raise self.refusal("strict=True keeps the sign of a zero", loop)
        self.require_countable(loop, place, ir.Op("add", (loop.stop, ir.Const(self.multiple)), INT64))
        real = build.op("lt", loop.var, loop.stop)
        padded = tuple(ir.Cast(ir.Select(real, each, build.const(0, each.dtype)), FLOAT32) for each in factors)
        stop = linear.add(loop.start, linear.mul(linear.ceil_div(trips, self.multiple), self.multiple))
        body = (replace(update, value=ir.Op("mul", padded, FLOAT32)),)
        return replace_loop(program, self.loop, replace(loop, stop=stop, body=body))


@dataclass(frozen=True)
class Shield(Step):
    """Each load that is safe only because of the tests around it in the loop repeats them. Then it can be packed."""

    def describe(self) -> str:
        return f"let the loads of {self.loop} carry their own tests"

    def apply(self, program: ir.Program) -> ir.Program:
        loop, outside = self.editable(program, self.loop)

        def visit(block: ir.Block, place: Place) -> ir.Block:
            frames = place.path[len(outside.path) :]
            guards = [f for f in frames if isinstance(f, Guard) and f.condition and not touched(f.condition)]
            tests = [g.condition if g.holds else build.op("invert", g.condition) for g in guards if g.condition]
            bare = outside.within(*(frame for frame in frames if frame not in guards))

            def shield(node: Any) -> Any:
                if isinstance(node, ir.Load) and not stays_in_range(bare, [ir.Store(node.buffer, node.indices, node)]):
                    return ir.Select(build.all_of(tests), node, build.const(0, node.dtype))
                return node

            if tests and not may_fault(tests):
                block = tuple(map_operands(stmt, lambda operand: transform(operand, shield)) for stmt in block)
            return tuple(map_nested(stmt, place, visit) for stmt in block)

        return replace_loop(program, self.loop, map_nested(loop, outside, visit))
