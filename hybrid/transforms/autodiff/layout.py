"""Where each statement stands, the order in which accesses can reach an element, and the nests that fill or copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from hybrid.analysis import solver
from hybrid.analysis.affine import Instance, Question
from hybrid.analysis.delinearisation import delinearised_vars
from hybrid.analysis.places import Guard, Path, Place, loops_on, nested_blocks
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, map_blocks
from hybrid.ir.traversal import written


@dataclass(frozen=True, eq=False)
class Point:
    """One statement. `outer` has the statements around it, and `path` the frame that each of them adds."""

    stmt: ir.Stmt
    number: int
    outer: tuple[Point, ...]
    path: Path
    blocks: list[list[Point]] = field(default_factory=list)

    @property
    def chain(self) -> tuple[Point, ...]:
        return (*self.outer, self)

    @cached_property
    def written(self) -> set[ir.Buffer]:
        return written((self.stmt,))


@dataclass(frozen=True)
class Site:
    """An access in a statement, under the conditions of the Selects around it."""

    point: Point
    access: ir.Load | ir.Store | ir.Update
    guards: tuple[Guard, ...] = ()

    @property
    def path(self) -> Path:
        return self.point.path + self.guards

    @property
    def value(self) -> ir.Expr:
        """What is read, or what is stored."""
        return self.access if isinstance(self.access, ir.Load) else self.access.value

    @property
    def turn(self) -> tuple[int, bool]:
        """A statement reads before it writes."""
        return self.point.number, not isinstance(self.access, ir.Load)


_Insertions = Mapping[Point, Sequence[ir.Stmt]]
_NONE: _Insertions = {}


class Layout:
    """For a program that has no While."""

    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.points: list[Point] = []
        self.writes: dict[ir.Buffer, list[Site]] = defaultdict(list)
        self._depths: dict[ir.Buffer, int] = {}
        self.top = self._enter(program.body, (), ())

    def _enter(self, block: ir.Block, outer: tuple[Point, ...], path: Path) -> list[Point]:
        points = []
        for stmt in block:
            points.append(point := Point(stmt, len(self.points), outer, path))
            self.points.append(point)
            if isinstance(stmt, ir.Allocate):
                self._depths[stmt.buffer] = len(path)
            elif isinstance(stmt, ir.Store | ir.Update):
                self.writes[stmt.buffer].append(Site(point, stmt))
            point.blocks.extend(self._enter(inner, point.chain, (*path, frame)) for inner, frame in nested_blocks(stmt))
        return points

    def depth(self, buffer: ir.Buffer) -> int:
        """How many statements are around the block that it lives for."""
        return self._depths.get(buffer, 0)

    def place(self, point: Point) -> Place:
        return Place(self.program, point.path)

    def is_overwritten(self, site: Site) -> bool:
        """Whether the element may be written after this access, in the same life of its buffer."""
        return any(self.may_precede(site, write) for write in self.writes[site.access.buffer])

    def may_precede(self, first: Site, second: Site, depth: int | None = None) -> bool:
        """Whether one access can touch an element, and the other touch it later in the same life of their buffer.

        With a depth, it is later in the same visit to the block at that depth, which is around them both.
        """
        if linear.plainly_differ(first.access.indices, second.access.indices):
            return False
        depth = self.depth(first.access.buffer) if depth is None else depth
        shared = sum(a is b for a, b in zip(first.point.outer, second.point.outer, strict=False))
        in_other_arms = shared and first.path[shared - 1] is not second.path[shared - 1]
        in_one_iteration = first.turn < second.turn and not in_other_arms
        loops = loops_on(first.path[depth:shared])
        if not (in_one_iteration or loops) or not first.access.indices:
            return bool(in_one_iteration or loops)
        place = Place(self.program, first.path[:depth])

        def collide() -> bool:
            question = Question(place, [point.stmt for point in first.point.outer[depth:shared][:1]])
            a, b = Instance(question, first.path[depth:], "a"), Instance(question, second.path[depth:], "b")
            reached = [a.domain(first.path[depth:]), b.domain(second.path[depth:])]
            reached += a.touches(first.access.indices), b.touches(second.access.indices)
            order = solver.precedes(((a.loop_var(loop), b.loop_var(loop)) for loop in loops), in_one_iteration)
            equal = delinearised_vars(place, loops, [(site.access, site.path[shared:]) for site in (first, second)])
            same = [a.loop_var(loop).eq_set(b.loop_var(loop)) for loop in loops if loop.var in equal]
            return not solver.all_of([question.context(), *reached, *same, order]).is_empty()

        return solver.decide(collide, unknown=True)

    def following(self, point: Point) -> list[Point]:
        """The later statements of its block."""
        return [other for other in self._block_of(point) if other.number > point.number]

    def preceding(self, point: Point) -> list[Point]:
        return [other for other in self._block_of(point) if other.number < point.number]

    def _block_of(self, point: Point) -> list[Point]:
        return next(block for block in (point.outer[-1].blocks if point.outer else [self.top]) if point in block)

    def edited(
        self, changed: Mapping[Point, ir.Stmt | None], before: _Insertions = _NONE, after: _Insertions = _NONE
    ) -> ir.Program:
        """With statements changed, removed or added. The blocks of a changed statement are those that it had."""

        def rebuilt(point: Point) -> ir.Block:
            stmt, inner = changed.get(point, point.stmt), map(block, point.blocks)
            own = (map_blocks(stmt, lambda _: next(inner)),) if stmt else ()
            return (*before.get(point, ()), *own, *after.get(point, ()))

        def block(points: list[Point]) -> ir.Block:
            return tuple(stmt for point in points for stmt in rebuilt(point))

        return replace(self.program, body=block(self.top))


def copy(source: ir.Buffer, target: ir.Buffer, names: Names) -> ir.Block:
    return build.define(target, lambda element: ir.Load(source, element), names)


def zeroed(buffer: ir.Buffer, names: Names) -> ir.Block:
    return build.fill(buffer, build.const(0, buffer.dtype), names)


def with_zero_fills(program: ir.Program, buffers: Collection[ir.Buffer], names: Names) -> ir.Program:
    """These temporaries and outputs start at zero, so that all of one can be copied when only a part is in use."""

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            result.append(map_blocks(stmt, visit))
            result += zeroed(stmt.buffer, names) if isinstance(stmt, ir.Allocate) and stmt.buffer in buffers else ()
        return tuple(result)

    fills = tuple(stmt for output in program.outputs if output in buffers for stmt in zeroed(output, names))
    return replace(program, body=fills + visit(program.body))
