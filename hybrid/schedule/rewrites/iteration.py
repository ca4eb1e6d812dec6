"""Rewrites that change how a perfect nest counts through its iterations."""

from dataclasses import dataclass, replace

from hybrid.analysis.dependence import reversed_by
from hybrid.analysis.places import band
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.ir import build, linear
from hybrid.ir.nodes import Block, Const, Expr, For, Op, Program, Var
from hybrid.ir.traversal import loops_in, substitute, touched, variables
from hybrid.passes.simplify import simplify_expr
from hybrid.schedule.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class Split(Step):
    """One loop becomes two. The inner one has `factor` iterations, or fewer the last time round."""

    factor: int
    outer: str
    inner: str

    def describe(self) -> str:
        return f"split {self.loop} into {self.outer} and {self.inner}, by {self.factor}"

    def apply(self, program: Program) -> Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.outer, self.inner)
        if not 0 < self.factor <= LARGEST_SIZE:
            raise self.refusal(f"the factor must be positive, and at most {LARGEST_SIZE}", loop)
        trips = linear.extent(loop)
        self.require_countable(loop, place, Op("add", (trips, Const(self.factor)), trips.dtype))
        outer, inner = Var(self.outer), Var(self.inner)
        done = linear.mul(outer, self.factor)
        length: Expr = Const(self.factor)
        if place.ranges.tails(loop, self.factor) != set():
            length = build.op("min", length, linear.sub(trips, done))
        body = substitute(loop.body, {loop.var: linear.add(loop.start, done, inner)})
        tiles = replace(loop, var=outer, start=build.ZERO, stop=linear.ceil_div(trips, self.factor))
        length = simplify_expr(length, place.ranges.within(tiles))
        tile = replace(loop, var=inner, start=build.ZERO, stop=length, body=body)
        return replace_loop(program, self.loop, replace(tiles, body=(tile,)))


@dataclass(frozen=True)
class Reorder(Step):
    """The perfect nest that starts at `loop` takes the given order, outermost first."""

    order: tuple[str, ...]

    def describe(self) -> str:
        return f"reorder the loops from {self.loop} as {', '.join(self.order)}"

    def apply(self, program: Program) -> Program:
        first, place = self.editable(program, self.loop)
        loops = band(first)[: len(self.order)]
        names = [loop.name for loop in loops]
        if not names or sorted(names) != sorted(self.order):
            raise self.refusal(f"the perfect nest there is {', '.join(loop.name for loop in band(first))}", first)
        self.editable(program, names[-1])
        positions = [names.index(name) for name in self.order]
        body: Block = loops[-1].body
        inside: set[Var] = set()
        for loop in (loops[position] for position in reversed(positions)):
            bounds = (loop.start, loop.stop)
            if variables(bounds) & inside:
                raise self.refusal(f"the bounds of {loop.name} depend on what would be inside it", loop)
            # A bound that loads a cell was proved safe only where the loops around it are not empty.
            if any(buffer.shape for buffer in touched(bounds)):
                raise self.refusal(f"the bounds of {loop.name} read a tensor", loop)
            inside.add(loop.var)
            body = (replace(loop, body=body),)
        self.require_free(reversed_by(place, loops, positions), first)
        reordered = replace_loop(program, self.loop, *body)
        self.require_written(reordered, loops_in(body)[: len(loops)], first)
        return reordered


@dataclass(frozen=True)
class Fuse(Step):
    """A loop and the one loop inside it become a single loop over the same iterations, in the same order."""

    fused: str

    def describe(self) -> str:
        return f"fuse {self.loop} with the loop inside it, as {self.fused}"

    def apply(self, program: Program) -> Program:
        outer, place = self.editable(program, self.loop)
        self.require_new(program, self.fused)
        if len(band(outer)) < 2:
            raise self.refusal("its body is not a single loop", outer)
        inner, _ = self.editable(program, band(outer)[1].name)
        length = linear.extent(inner)
        if not isinstance(length, Const) or length.value < 1:
            raise self.refusal(f"{inner.name} does not have a fixed number of iterations", inner)
        self.require_countable(inner, place.within(outer))
        self.require_countable(outer, place, Op("mul", (linear.extent(outer), length), length.dtype))
        total = linear.mul(linear.extent(outer), length)
        counter = Var(self.fused)
        row = {outer.var: linear.add(outer.start, build.op("floordiv", counter, length))}
        column = {inner.var: linear.add(inner.start, build.op("mod", counter, length))}
        body = substitute(substitute(inner.body, column), row)
        return replace_loop(program, self.loop, For(counter, build.ZERO, total, body, span=inner.span))
