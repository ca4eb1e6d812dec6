"""Rewrites that change how a perfect nest counts through its iterations."""

from dataclasses import dataclass, replace

from hybrid.analysis.dependence import reversed_by
from hybrid.analysis.places import band
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.ir import build, linear
from hybrid.ir.dtypes import INT64
from hybrid.ir.nodes import Block, Const, Expr, For, Op, Program, Var
from hybrid.ir.printer import show
from hybrid.ir.traversal import loops_in, may_fault, substitute, touched, variables
from hybrid.transforms.passes.guards import guarded
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop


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
class EvenSplit(Step):
    """Like Split, but every part has the same length, and a guard skips what is past the end.

    So the two loops can be reordered and fused freely. `amount` is the length of the inner loop, or, with `parts`, of
    the outer one. It may depend on the program's sizes.
    """

    amount: Expr
    outer: str
    inner: str
    parts: bool = False

    def describe(self) -> str:
        how = f"in {show(self.amount)} parts" if self.parts else f"by {show(self.amount)}"
        return f"split {self.loop} into {self.outer} and {self.inner}, {how}"

    def apply(self, program: Program) -> Program:
        loop, place = self.editable(program, self.loop)
        self.require_new(program, self.outer, self.inner)
        least, most = place.ranges.interval(self.amount)
        if most < 1 or most > LARGEST_SIZE or touched(self.amount) or may_fault(self.amount):
            raise self.refusal(f"the factor must be positive, and at most {LARGEST_SIZE}", loop)
        if place.ranges.overflows(Op("sub", (loop.stop, loop.start), INT64)):
            raise self.refusal(f"the number of iterations of {loop.name} may not fit in 64 bits", loop)
        trips, amount = linear.extent(loop), self.amount if least > 0 else build.op("max", self.amount, build.ONE)
        if place.ranges.overflows(Op("add", (trips, amount), INT64)):
            other = linear.add(build.op("floordiv", linear.sub(trips, 1), amount), 1)
        else:
            other = simplify_expr(build.op("floordiv", linear.add(trips, amount, -1), amount), place.ranges)
        count, length = (amount, other) if self.parts else (other, amount)
        outer, inner = Var(self.outer), Var(self.inner)
        done = linear.add(linear.mul(outer, length), inner)
        body = substitute(loop.body, {loop.var: linear.add(loop.start, done)})
        if not (isinstance(trips, Const) and linear.mul(count, length) == trips):
            body = guarded(body, build.op("lt", done, trips))
        tile = replace(loop, var=inner, start=build.ZERO, stop=length, body=body)
        return replace_loop(program, self.loop, replace(loop, var=outer, start=build.ZERO, stop=count, body=(tile,)))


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
            was_around = {outer.var for outer in loops[: names.index(loop.name)]}
            if inside & was_around and any(buffer.shape for buffer in touched(bounds)):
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
        count, length = linear.extent(outer), linear.extent(inner)
        if outer.var in variables(length) or touched(length):
            raise self.refusal(f"{inner.name} does not have a fixed number of iterations", inner)
        ranges = place.ranges.within(outer)
        if ranges.overflows(
            Op("mul", tuple(Op("sub", (each.stop, each.start), INT64) for each in (outer, inner)), INT64)
        ):
            raise self.refusal("the number of iterations may not fit in 64 bits", outer)
        if isinstance(count, Const) and isinstance(length, Const) and not INT64.holds(count.value * length.value):
            raise self.refusal("the number of iterations does not fit in 64 bits", outer)
        if not (ranges.is_natural(count) or ranges.is_natural(length)):
            count = build.op("max", count, build.ZERO)
        total = linear.mul(count, length)
        counter = Var(self.fused)
        row = {outer.var: linear.add(outer.start, build.op("floordiv", counter, length))}
        column = {inner.var: linear.add(inner.start, build.op("mod", counter, length))}
        body = substitute(substitute(inner.body, column), row)
        return replace_loop(
            program, self.loop, For(counter, build.ZERO, total, body, fixed=outer.fixed, span=inner.span)
        )
