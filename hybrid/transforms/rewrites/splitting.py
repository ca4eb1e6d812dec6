"""The two ways to split a loop: into a nest (strip mining), or into two loops in a row (index-set splitting)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

from hybrid.analysis.bounds import greatest, least, stays_in_range
from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Place
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import clone_loop, map_blocks, map_operands, substitute
from hybrid.ir.traversal import (
    accesses,
    allocated,
    bounds_of,
    find,
    is_arithmetic,
    loops_in,
    may_fault,
    touched,
    variables,
    written,
)
from hybrid.transforms.passes.guards import guarded
from hybrid.transforms.passes.simplify import simplify_expr
from hybrid.transforms.rewrites.step import Step, replace_loop

_ENDLESS = ir.Const(2**61)
_FEW_TURNS = 32  # iterations of a cyclic split's inner loop that are worth a guard each, for a constant length


class By(Enum):
    """What a split's factor is."""

    LENGTH = "by {}"  # that of the inner loop
    PARTS = "in {} parts"  # the length of the outer loop
    CYCLE = "cyclically, {} ways"  # the same, but neighbouring iterations go to different parts, as threads want


class Tail(Enum):
    """What a split does where its factor does not divide the loop."""

    SHORTEN = ""  # the inner loop stops early
    GUARD = ", under a guard"  # a test skips what is past the end, so the two loops can be reordered and collapsed
    CLAMP = ", in whole tiles"  # past the end, the last `granule` iterations are repeated, and only stores are guarded
    MASK = ", in whole tiles with zeros"  # past the end, its loads give zero, and its stores are guarded


@dataclass(frozen=True)
class Split(Step):
    """One loop becomes a nest of two. The factor may depend on the program's sizes.

    for i in range(n):        for outer in range(ceil(n / 4)):
        f(i)                      for inner in range(min(4, n - 4 * outer)):
                                      f(4 * outer + inner)
    """

    factor: int | ir.Expr
    outer: str
    inner: str
    by: By = By.LENGTH
    tail: Tail = Tail.SHORTEN
    granule: int = 1

    @property
    def _factor(self) -> ir.Expr:
        return ir.Const(self.factor) if isinstance(self.factor, int) else self.factor

    def describe(self) -> str:
        how = self.by.value.format(show(self._factor))
        return f"split {self.loop} into {self.outer} and {self.inner}, {how}{self.tail.value}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        self.require_new(program, self.outer, self.inner)
        is_endless = not place.ranges.can_count(loop) or place.ranges.interval(linear.extent(loop))[1] > _ENDLESS.value
        if self.by is By.CYCLE and touched((loop.start, loop.stop)) and is_endless:
            loop = _countable(loop)
        factor, other, is_even = self._lengths(loop, place)
        count, length = (other, factor) if self.by is By.LENGTH else (factor, other)
        trips, outer, inner = linear.extent(loop), ir.Var(self.outer), ir.Var(self.inner)
        if self.by is By.CYCLE:
            self.require_free(carried(place, loop), loop)
            parts = ir.For(outer, build.ZERO, count, (), span=loop.span)  # the loop's hints suit neither of the two
            done = outer if length == build.ONE else linear.add(linear.mul(inner, count), outer)
            left = linear.ceil_div(linear.sub(trips, outer), count)
        else:
            parts, first = replace(loop, var=outer, start=build.ZERO, stop=count), linear.mul(outer, length)
            if self.tail is Tail.SHORTEN and not isinstance(length, ir.Const):
                first = build.op("max", first, build.ZERO)  # isl cannot tell the sign of a product
            done, left = linear.add(first, inner), build.op("min", length, linear.sub(trips, first))
            left = simplify_expr(left, place.ranges.within(parts)) if isinstance(length, ir.Const) else left
        body = substitute(loop.body, {loop.var: linear.add(loop.start, done)})
        if not is_even:
            match self.tail:
                case Tail.SHORTEN:
                    length = left
                case Tail.GUARD:
                    real = build.op("lt", done, trips)
                    body = (ir.If(real, body),) if self.by is By.CYCLE else guarded(body, real)
                case Tail.CLAMP:
                    body = self._clamped(loop, place, linear.add(loop.start, done))
                case Tail.MASK:
                    body = self._masked(loop, linear.add(loop.start, done), build.op("lt", done, trips))
        nest = replace(parts, body=(replace(parts, var=inner, stop=length, body=body),))
        if self.tail is Tail.MASK and not (is_even or stays_in_range(place, (nest,))):
            raise self.refusal("its accesses are only safe in the real iterations", loop)
        return replace_loop(program, self.loop, nest)

    def _lengths(self, loop: ir.For, place: Place) -> tuple[ir.Expr, ir.Expr, bool]:
        """The factor, the length of the other loop, and whether their product is the number of iterations."""
        ranges, factor, trips = place.ranges, self._factor, linear.extent(loop)
        smallest, largest = ranges.interval(factor)
        if not 0 < largest <= LARGEST_SIZE or not is_arithmetic(factor):
            raise self.refusal(f"the factor must be positive, and at most {LARGEST_SIZE}", loop)
        is_whole = isinstance(factor, ir.Const) and self.granule > 0 and largest % self.granule == 0
        if self.tail in (Tail.CLAMP, Tail.MASK) and not (self.by is By.LENGTH and is_whole):
            raise self.refusal("a tile must be a whole number of granules", loop)
        factor = factor if smallest > 0 else build.op("max", factor, build.ONE)
        if ranges.overflows(ir.Op("sub", (loop.stop, loop.start), INT64)):
            self.require_countable(loop, place)
        other = linear.ceil_div(trips, factor)
        other = other if isinstance(factor, ir.Const) else simplify_expr(other, ranges)
        if ranges.may_wrap(padded := ir.Op("add", (trips, factor), INT64)) and ranges.overflows(padded):
            if self.tail is not Tail.GUARD:  # only a guard is sure to skip what a length that has wrapped would run
                raise self.refusal(f"the number of iterations of {loop.name} may not fit in 64 bits", loop)
            other = linear.add(build.op("floordiv", linear.sub(trips, 1), factor), 1)
        if self.by is By.CYCLE and self.tail is Tail.GUARD:
            fewest, most = ranges.interval(trips)
            if not isinstance(factor, ir.Const) or (fewest < most and most > _FEW_TURNS * largest):
                raise self.refusal("its length has no small constant limit", loop)
            turns = max(0, -(-most // largest))
            return factor, ir.Const(turns), fewest >= turns * largest
        return factor, other, isinstance(factor, ir.Const) and ranges.tails(loop, largest) == set()

    def _clamped(self, loop: ir.For, place: Place, position: ir.Expr) -> ir.Block:
        """The body. Only the real iterations touch what the loop changes outside itself."""
        trips, granule, inner = linear.extent(loop), ir.Const(self.granule), ir.Var(self.inner)
        if self.granule > 1 and place.ranges.tails(loop, self.granule) != set():
            raise self.refusal("the loop must be a whole number of granules", loop)
        lane = build.op("mod", inner, granule) if self.granule > 1 else build.ZERO
        whole = build.op("floordiv", inner, granule) if self.granule > 1 else inner
        first = linear.add(linear.mul(ir.Var(self.outer), self.factor), linear.mul(whole, granule))
        clamped = linear.add(loop.start, build.op("min", first, linear.sub(trips, granule)), lane)
        real = build.op("lt", first, trips)
        results = written(loop.body) - allocated(loop.body)
        rereads = any(isinstance(use, ir.Load) and use.buffer in results for use in accesses(loop.body))
        if rereads and (may_fault(loop.body) or find(loop.body, ir.While)):
            raise self.refusal("a repeated iteration could go another way, and fault", loop)

        return substitute(_confined(loop, position, real, lambda load: load.buffer in results), {loop.var: clamped})

    def _masked(self, loop: ir.For, position: ir.Expr, real: ir.Expr) -> ir.Block:
        """Unlike a clamp, this keeps vectors whole where the length is not known until the call."""
        bounds, results = bounds_of(loops_in(loop.body)), written(loop.body) - allocated(loop.body)
        if may_fault(loop.body) or find(loop.body, ir.While) or not is_arithmetic(bounds):
            raise self.refusal("an iteration on zeros could fault, or never end", loop)
        body = _confined(loop, position, real, lambda load: load.buffer in results or loop.var in variables(load))
        return substitute(body, {loop.var: position})


def _confined(loop: ir.For, position: ir.Expr, real: ir.Expr, is_masked: Callable[[ir.Load], bool]) -> ir.Block:
    """The body, in which only the real iterations store its results, and make these loads."""
    results = written(loop.body) - allocated(loop.body)

    def read(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Load) and is_masked(expr):
            return ir.Select(real, substitute(expr, {loop.var: position}), build.const(0, expr.dtype))
        return map_operands(expr, read)

    def confine(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Store | ir.Update) and stmt.buffer in results:
            return ir.If(real, (substitute(stmt, {loop.var: position}),))
        return map_blocks(map_operands(stmt, read), lambda block: tuple(map(confine, block)))

    return tuple(map(confine, loop.body))


def _countable(loop: ir.For) -> ir.For:
    """From 0, for bounds that are 64 bits of data. It stops after more iterations than anyone could wait for."""
    apart = ir.Op("sub", (loop.stop, loop.start), INT64)  # it wraps if they are 2**63 apart
    trips = build.op("max", build.op("min", apart, _ENDLESS), build.ZERO)
    trips = ir.Select(build.op("lt", apart, build.ZERO), _ENDLESS, trips)
    stop = ir.Select(build.op("lt", loop.start, loop.stop), trips, build.ZERO)
    body = substitute(loop.body, {loop.var: linear.add(loop.start, loop.var)})
    return replace(loop, start=build.ZERO, stop=stop, body=body)


@dataclass(frozen=True)
class Cut(Step):
    """The iterations from `at` onwards get a loop of their own, named `second`. Either part may be empty.

    `at` may use the program's sizes and the variables of the loops around. The loops inside `second` get new names.
    """

    at: ir.Expr
    second: str

    def describe(self) -> str:
        return f"give the iterations of {self.loop} from {show(self.at)} their own loop, {self.second}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names = self.require_new(program, self.second)
        known = place.ranges.intervals.keys() | set(program.scalars)
        if self.at.dtype is not INT64 or not is_arithmetic(self.at) or not variables(self.at) <= known:
            raise self.refusal("that is not an index made of sizes and outer loop variables", loop)
        second = replace(clone_loop(loop, self.second, names), start=greatest(place, self.at, loop.start))
        return replace_loop(program, self.loop, replace(loop, stop=least(place, self.at, loop.stop)), second)
