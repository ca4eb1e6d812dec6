"""A loop's sum into a buffer in memory: which cells it reaches, and how many terms one of them may get."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hybrid.analysis.places import Place, loops_on
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.regions import hull, stretch_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, accesses, allocated, clone, loops_in, substitute, touched, variables, written
from hybrid.passes.summation import chains
from hybrid.passes.summation.chains import Loop

_UNKNOWN_TRIPS = 16
_MARGIN = 4  # times their typical values, up to which sizes may grow before a short sum needs other code


@dataclass(frozen=True)
class Term:
    update: ir.Update
    around: tuple[Loop, ...]  # from the sum's own loop inwards

    @property
    def counted(self) -> list[ir.For]:
        return [loop for loop in self.around if isinstance(loop, ir.For)]

    @cached_property
    def indices(self) -> tuple[ir.Expr, ...]:
        """With every loop counting from zero, so that a tile's counter shows in them."""
        indices = self.update.indices
        for loop in reversed(self.counted):
            if not touched(loop.start):
                indices = substitute(indices, {loop.var: linear.add(loop.start, loop.var)})
        return indices

    @property
    def is_affine(self) -> bool:
        return all(linear.slope(index, loop.var) for index in self.indices for loop in self.counted)

    def repeating(self, typical: Ranges) -> list[Loop]:
        """The loops whose iterations may add to one cell.

        The cell tells every counter of a tiled or flattened index, but only one of a window's, such as `i + r`.
        """
        told = {loop.var for loop in self.counted if loop.kind is ir.LoopKind.PARALLEL}
        for index in (index for index in self.indices if not touched(index)):
            steps = ((loop, linear.slope(index, loop.var)) for loop in self.counted)
            axes = [(abs(typical.interval(s)[1]), -chains.most_trips(o, typical), o.name) for o, s in steps if s]
            reach = 1.0
            for stride, negated_trips, name in sorted(axes):
                if stride >= reach:
                    told.add(ir.Var(name))
                    reach = -stride * negated_trips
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
        """Whether two of the loop's own iterations may add to one cell."""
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
            is_part = part and typical.interval(part.length)[1] < typical.interval(extent)[1]
            found[axis] = (
                (part.low, build.op("max", part.length, build.ZERO)) if part and is_part else (build.ZERO, extent)
            )
        return found

    def cut_by(self, cut: Callable[["Sum", Names], ir.Block], names: Names) -> ir.Block | None:
        """None if its chains are short. If they are only typically so, the loop also stays as it is, under a test."""
        program, loop = self.place.program, self.loop
        if not self._is_long(Ranges.of(program)):
            return None
        if not isinstance(loop, ir.For):
            return cut(self, names)
        inner = variables([bound for each in loops_in(loop.body) for bound in (each.start, each.stop)])
        margins = {size: (typical, _MARGIN * typical) for size, typical in program.sizes if size in inner}
        sizes, bounds = Ranges(Ranges.typical(program).intervals | margins, {}), (loop.start, loop.stop)
        is_data = touched(bounds) or variables(bounds) & set(program.scalars)
        trips = _UNKNOWN_TRIPS if is_data else int(min(chains.most_trips(loop, self._typical), 2**40))
        if self._is_long(sizes, trips):
            return cut(self, names)
        while trips < chains.LIMITS.scattered_terms and not self._is_long(sizes, 2 * trips):
            trips *= 2
        tests = [build.op("le", size, ir.Const(most)) for size, (_, most) in margins.items()]
        tests.append(build.op("le", loop.stop, linear.add(loop.start, trips)))
        return (ir.If(build.all_of(tests), clone((loop,), names), cut(self, names)),)

    def _is_long(self, sizes: Ranges, trips: int = 0) -> bool:
        """With `trips`, if that were the number of the loop's own iterations."""
        ranges, limits = self._within(sizes), chains.LIMITS

        def count(loops: list[Loop] | tuple[Loop, ...]) -> float:
            return math.prod(trips if trips and o is self.loop else chains.most_trips(o, ranges) for o in loops)

        by_cell: dict[tuple[ir.Expr, ...], float] = defaultdict(float)
        for term, loops in zip(self.terms, self._repeating, strict=True):
            by_cell[term.update.indices] += count(loops)
        is_scatter = any(self._moves(load) for term in self.terms for load in accesses(term.update.indices))
        if not is_scatter and all(term.is_affine for term in self.terms):
            return max(by_cell.values()) > limits.usual.longest
        cells = math.prod(max(1, ranges.interval(length)[0]) for _, length in self.box.values())
        chain, average = sum(by_cell.values()), sum(count(term.around) for term in self.terms) / cells
        is_crowded = chain > limits.usual.longest and average > limits.terms_for_each_cell
        return is_crowded or (is_scatter and chain > limits.scattered_terms)

    def _moves(self, node: ir.Expr | ir.Stmt) -> bool:
        block = (self.loop,)
        counters = {loop.var for loop in loops_in(block)}
        return bool(variables(node) & counters or touched(node) & (written(block) | allocated(block)))

    def _within(self, sizes: Ranges) -> Ranges:
        return sizes.within(*loops_on(self.place.path), *loops_in((self.loop,)))

    @cached_property
    def _typical(self) -> Ranges:
        return self._within(Ranges.typical(self.place.program))

    @cached_property
    def _repeating(self) -> list[list[Loop]]:
        return [term.repeating(self._typical) for term in self.terms]
