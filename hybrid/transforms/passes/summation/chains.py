"""What the summation passes share: the sums that a loop makes, the lengths of their chains, and Kahan's addition."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hybrid.analysis.bounds import proves_less, stays_in_range
from hybrid.analysis.dependence import sole_reducer
from hybrid.analysis.places import Place, loops_on, nested
from hybrid.analysis.ranges import LARGEST_SIZE, Ranges
from hybrid.analysis.regions import hull, stretch_of
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.rebuilding import Names, clone, substitute
from hybrid.ir.traversal import accesses, allocated, bounds_of, loops_in, may_fault, touched, unstable, variables

Loop = ir.For | ir.While
_SMALL_SCALAR = 8  # the most that an argument is typically, where it is the length of an inner loop
_MARGIN = 4  # times their typical values, up to which sizes may grow before a short sum needs other code


@dataclass(frozen=True)
class Limit:
    longest: int  # a chain that is left alone
    part: int  # the terms in each part of a longer one
    plain_parts: int = 0  # that are added up with no compensation


@dataclass(frozen=True)
class Limits:
    usual: Limit = Limit(128, 64, 16)  # NumPy's pairwise sum also adds up to 128 terms in a block
    # A register tile has no room for its totals, so each part costs it a trip to memory. These are a BLAS's blocks.
    tile: Limit = Limit(256, 256, 64)
    gpu_tile: Limit = Limit(4096, 512)  # the totals double a thread's registers, so only a long sum gets them
    # Nobody knows a scatter's chains before it runs. It is left alone if its terms are few, and few for each element.
    scattered_terms: int = 2**14
    terms_for_each_element: int = 16


LIMITS = Limits()


def sums_of(loop: Loop) -> list[ir.Buffer]:
    """The float buffers that outlive the loop, and that it does nothing but add to."""
    updated = (
        stmt.buffer for stmt in traversal.statements(loop.body) if isinstance(stmt, ir.Update) and stmt.op == "add"
    )
    private = allocated(loop.body)
    outer = (buffer for buffer in dict.fromkeys(updated) if buffer.dtype.is_float and buffer not in private)
    return [buffer for buffer in outer if sole_reducer(accesses(loop, buffer))]


def most_trips(loop: Loop, ranges: Ranges) -> float:
    if isinstance(loop, ir.While) or not ranges.can_count(loop):
        return math.inf
    extent = linear.distance(loop.start, loop.stop)
    return max(1, min(ranges.interval(each)[1] for each in (extent, ranges.ceiling(extent) or extent)))


def is_within(loop: Loop, place: Place, trips: int) -> bool:
    """For the bounds that intervals cannot relate, such as those of a triangle's corner."""
    return isinstance(loop, ir.For) and proves_less(place, loop.stop, linear.add(loop.start, trips), or_equal=True)


def zeroed(wanted: str, like: ir.Buffer, names: Names) -> tuple[ir.Buffer, ir.Block]:
    """A new scalar for part of a sum, and the statements that begin it."""
    scalar = ir.Buffer(names.fresh(f"{like.name}_{wanted}"), like.dtype)
    return scalar, (ir.Allocate(scalar), cleared(ir.Load(scalar)))


def cleared(element: ir.Load) -> ir.Store:
    return ir.Store(element.buffer, element.indices, build.identity("add", element.dtype))


def compensated(total: ir.Load, lost: ir.Load, term: ir.Expr, names: Names) -> ir.Block:
    """Adds a term, together with what the addition before it rounded away. An infinite total loses nothing."""
    steps: list[ir.Stmt] = []

    def named(wanted: str, value: ir.Expr) -> ir.Expr:
        scalar = ir.Buffer(names.fresh(wanted), value.dtype)
        steps.extend((ir.Allocate(scalar), ir.Store(scalar, (), value, span=term.span)))
        return ir.Load(scalar)

    owed = named("owed", build.op("add", term, lost))
    old = named("old", total)
    new = named("new", build.op("add", old, owed))
    error = named("error", build.op("sub", owed, build.op("sub", new, old)))
    kept = ir.Select(build.op("isfinite", error), error, build.identity("add", error.dtype))
    return *steps, ir.Store(total.buffer, total.indices, new, span=term.span), ir.Store(lost.buffer, lost.indices, kept)


def periodically(loop: Loop, period: int, work: Sequence[ir.Stmt], names: Names) -> tuple[ir.Block, ir.Block]:
    """What goes before a loop, and what goes first in its body, so that some work is done once in each period."""
    if period == 1:
        return (), tuple(work)
    before, first = list[ir.Stmt](), list[ir.Stmt]()
    if isinstance(loop, ir.For):
        count = linear.add(linear.sub(loop.var, loop.start), 1)
    else:
        turns = ir.Buffer(names.fresh("turns"), INT64)
        before += ir.Allocate(turns), ir.Store(turns, (), build.ZERO)
        first += (ir.Store(turns, (), linear.add(count := ir.Load(turns), 1)),)
    is_due = build.op("eq", build.op("and", count, ir.Const(period - 1)), build.ZERO)
    return tuple(before), (*first, ir.If(is_due, tuple(work)))


@dataclass(frozen=True)
class Term:
    update: ir.Update
    around: tuple[Loop, ...]  # from the sum's own loop inwards

    @property
    def counted(self) -> list[ir.For]:
        return [loop for loop in self.around if isinstance(loop, ir.For)]

    @cached_property
    def indices(self) -> tuple[ir.Expr, ...]:
        """With every loop counting from zero, so that a tile's loop variable shows in them."""
        indices = self.update.indices
        for loop in reversed(self.counted):
            if not touched(loop.start):
                indices = substitute(indices, {loop.var: linear.add(loop.start, loop.var)})
        return indices

    @property
    def is_affine(self) -> bool:
        return all(linear.slope(index, loop.var) for index in self.indices for loop in self.counted)

    def repeating(self, typical: Ranges) -> list[Loop]:
        """The loops whose iterations may add to one element.

        The element fixes every loop variable of a tiled or flattened index, but only one of a window's, like `i + r`.
        """
        told = {loop.var for loop in self.counted if loop.kind is ir.LoopKind.PARALLEL}
        for index in (index for index in self.indices if not touched(index)):
            steps = ((loop, linear.slope(index, loop.var)) for loop in self.counted)
            axes = [(abs(typical.interval(s)[1]), most_trips(o, typical), o.var) for o, s in steps if s]
            reach = 1.0  # the elements that the loop variables so far span
            for stride, trips, loop_var in sorted(axes, key=lambda axis: (axis[0], -axis[1])):
                if stride >= reach:
                    told.add(loop_var)
                    reach = stride * trips
        return [loop for loop in self.around if not (isinstance(loop, ir.For) and loop.var in told)]


@dataclass(frozen=True)
class Sum:
    """A loop that does nothing to a buffer but add to it."""

    loop: Loop
    place: Place
    buffer: ir.Buffer

    @cached_property
    def terms(self) -> list[Term]:
        def found(block: ir.Block, around: tuple[Loop, ...]) -> Iterator[Term]:
            for stmt in block:
                if isinstance(stmt, ir.Update) and stmt.buffer == self.buffer:
                    yield Term(stmt, around)
                elif isinstance(stmt, ir.If):
                    yield from found(stmt.then + stmt.otherwise, around)
                elif isinstance(stmt, Loop):
                    yield from found(stmt.body, (*around, stmt))

        return list(found((self.loop,), ()))

    @property
    def is_atomic(self) -> bool:
        return any(term.update.atomic for term in self.terms)

    @property
    def revisits(self) -> bool:
        """Whether two of the loop's own iterations may add to one element."""
        return any(loop is self.loop for loops in self._repeating for loop in loops)

    @cached_property
    def box(self) -> dict[int, tuple[ir.Expr, ir.Expr]]:
        """The first position and the length of what is reached on each axis, unless that is a single position."""
        found, typical = {}, self._typical
        for axis, extent in enumerate(self.buffer.shape):
            indices = [term.update.indices[axis] for term in self.terms]
            if len(set(indices)) == 1 and not self._moves(indices[0]):
                continue
            stretches = [stretch_of(self.place, term.update.indices[axis], term.counted) for term in self.terms]
            part = hull(self.place, stretches)
            part = part if part and typical.interval(part.length)[1] < typical.interval(extent)[1] else None
            found[axis] = (part.low, build.op("max", part.length, build.ZERO)) if part else (build.ZERO, extent)
        return found

    def cut_by(self, cut: Callable[["Sum", Names], ir.Block], names: Names) -> ir.Block | None:
        """None if its chains are short."""
        if not self._is_long(Ranges.of(self.place.program), longest := LIMITS.usual.longest):
            return None
        return self.unless_short(cut(self, names), longest, names)

    def unless_short(self, cut: ir.Block, longest: int, names: Names) -> ir.Block:
        """Where its chains are typically short, the loop as it is stays beside the one that is cut, under a test."""
        program, loop = self.place.program, self.loop
        if not isinstance(loop, ir.For):
            return cut
        around = loops_on(self.place.path) + loops_in((loop,))
        inner = variables(bounds_of(loops_in(loop.body)))
        for each in reversed(around):  # an inner loop's length may follow an outer loop variable
            inner |= variables((each.start, each.stop)) if each.var in inner else set()
        margins = {size: (typical // _MARGIN, _MARGIN * typical) for size, typical in program.sizes if size in inner}
        margins |= {var: (0, _SMALL_SCALAR) for var in program.scalars if var in inner and var.dtype.is_signed}
        assumed, bounds = Ranges(Ranges.typical(program).intervals | margins, {}), (loop.start, loop.stop)
        is_unknown = touched(bounds) or variables(bounds) & set(program.scalars)
        # The test lets the loop run for as many iterations as keep its chains short.
        trips = 1 if is_unknown else int(min(most_trips(loop, self._typical), LARGEST_SIZE))
        if self._is_long(assumed, longest, 2 if is_unknown else trips):
            return cut
        while trips < LARGEST_SIZE and not self._is_long(assumed, longest, 2 * trips):
            trips *= 2
        tests = [build.op("le", loop.stop, linear.add(loop.start, trips))]
        for var, (least, most) in margins.items():
            value = build.cast(var, INT64)
            tests += build.op("ge", value, ir.Const(least)), build.op("le", value, ir.Const(most))
        return (ir.If(build.all_of(tests), clone((loop,), names), cut, is_likely=True),)

    def element_loops(self) -> list[ir.For] | None:
        """The loops that go over the elements, if every iteration of the sum's own loop goes over the same ones."""
        first = self.terms[0]
        indices, inner = first.update.indices, first.counted[1:]
        elements = [replace(loop, ahead=()) for loop in inner if loop.var in variables(indices)]
        where = [*indices, *bounds_of(elements)]
        others = {loop.var for loop in first.counted} - {loop.var for loop in elements}
        is_alike = all(term.update.indices == indices for term in self.terms) and not self.is_atomic
        if not is_alike or touched(where) or variables(where) & others or may_fault(where):
            return None
        reset = replace(first.update, value=build.ZERO)
        return elements if stays_in_range(self.place, nested(elements, (reset,))) else None

    def _is_long(self, sizes: Ranges, longest: int, trips: int = 0) -> bool:
        """With `trips`, if that were the number of the loop's own iterations."""
        ranges, limits = self._within(sizes), LIMITS

        def count(loops: list[Loop] | tuple[Loop, ...]) -> float:
            return math.prod(trips if trips and o is self.loop else most_trips(o, ranges) for o in loops)

        by_element: dict[tuple[ir.Expr, ...], float] = defaultdict(float)
        for term, loops in zip(self.terms, self._repeating, strict=True):
            by_element[term.update.indices] += count(loops)
        is_scatter = any(self._moves(load) for term in self.terms for load in accesses(term.update.indices))
        if not is_scatter and all(term.is_affine for term in self.terms):
            return max(by_element.values()) > longest
        elements = math.prod(max(1, ranges.interval(length)[0]) for _, length in self.box.values())
        chain, average = sum(by_element.values()), sum(count(term.around) for term in self.terms) / elements
        is_crowded = chain > longest and average > limits.terms_for_each_element
        return is_crowded or (is_scatter and chain > limits.scattered_terms)

    def _moves(self, node: ir.Expr | ir.Stmt) -> bool:
        block = (self.loop,)
        loop_vars = {loop.var for loop in loops_in(block)}
        return bool(variables(node) & loop_vars or touched(node) & unstable(block))

    def _within(self, sizes: Ranges) -> Ranges:
        return sizes.within(*loops_on(self.place.path), *loops_in((self.loop,)))

    @cached_property
    def _typical(self) -> Ranges:
        return self._within(Ranges.typical(self.place.program))

    @cached_property
    def _repeating(self) -> list[list[Loop]]:
        return [term.repeating(self._typical) for term in self.terms]
