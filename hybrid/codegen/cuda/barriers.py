"""Puts a Sync in a thread's program wherever one is needed, and as late as possible.

One is needed between two steps of which one may write an element that another thread uses in the other. One is also
needed between a step that may fault and one that waits for other threads, or that may never end without the fault:
a thread that faults goes straight to the next Sync, and there takes the others with it.

In a thread's program a THREAD loop has one iteration. It marks where threads part ways: inside it, control is the
same only within each team of `width` neighbouring threads.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from hybrid.analysis.dependence import backward
from hybrid.analysis.places import Guard, Place
from hybrid.codegen.cuda.storage import Layout, overlap
from hybrid.ir import build, linear, rebuilding, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, substitute
from hybrid.ir.traversal import may_fault, touched, written

_Pending = tuple[ir.Stmt, ...]  # what may have run since the last Sync


@dataclass(frozen=True)
class Sync(ir.Barrier):
    """A team of this many lanes meets, or with None the block. Each thread then sees what the others wrote."""

    lanes: int | None


@dataclass(frozen=True)
class Combine(ir.Barrier):
    """Each of `lanes` neighbouring threads gets the reduction of all their scalars. It orders no memory."""

    scalar: ir.Buffer
    op: str
    lanes: int


def divergent(body: ir.Block, lanes: int, names: Names) -> ir.For:
    return ir.For(ir.Var(names.fresh("divergent")), build.ZERO, build.ONE, body, ir.LoopKind.THREAD, lanes)


def is_divergent(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.THREAD


def is_matrix_nest(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.MATRIX


def waits(block: ir.Block) -> bool:
    """Whether a thread that runs it needs others to run it too."""
    return any(isinstance(stmt, ir.Barrier) or is_matrix_nest(stmt) for stmt in traversal.statements(block))


def synchronised(thread: ir.For, place: Place, memory: Collection[ir.Buffer], layout: Layout) -> ir.Block:
    """The body of the loop over a block's threads. `memory` is what they share, and none of it is allocated there."""
    if thread.width == 1:
        return thread.body
    body, pending = _Barriers(thread, None, memory, layout).block(_in_teams(thread, place, memory, layout), (), place)
    meets = Sync(None) in traversal.statements(body)
    return (*body, Sync(None)) if meets and may_fault(pending) else body


def _in_teams(thread: ir.For, place: Place, memory: Collection[ir.Buffer], layout: Layout) -> ir.Block:
    def visit(block: ir.Block) -> ir.Block:
        return tuple(
            team(s) if isinstance(s, ir.For) and is_divergent(s) else rebuilding.map_blocks(s, visit) for s in block
        )

    def team(phase: ir.For) -> ir.For:
        if phase.width == 1:
            return phase
        # A team's lanes seldom share an element, so one query about the phase saves one about each pair of steps.
        changed = (buffer for buffer in written(phase.body) if buffer in memory)
        probe, used = _Barriers(thread, phase.width, memory, layout), touched(phase)
        shared = {buffer for buffer in changed if probe.collide(phase, phase, used - {buffer}, place)}
        body, pending = _Barriers(thread, phase.width, shared, {}).block(phase.body, (), place)
        return replace(phase, body=(*body, Sync(phase.width)) if may_fault(pending) else body)

    return visit(thread.body)


class _Barriers:
    def __init__(self, thread: ir.For, lanes: int | None, memory: Collection[ir.Buffer], layout: Layout) -> None:
        self._sync, self._memory, self._layout = Sync(lanes), memory, layout
        # The spaces keep these apart from every name in the program.
        size, team, member = lanes or thread.width, ir.Var("the team"), ir.Var("a member")
        self._teams = ir.For(team, build.ZERO, ir.Const(thread.width // size), ())
        self._members = ir.For(member, build.ZERO, ir.Const(size), ())
        self._thread = {thread.var: linear.add(linear.mul(team, size), member) if lanes else member}
        self._answers: dict[tuple[object, ...], bool] = {}
        self._loops: dict[tuple[object, ...], tuple[ir.Block, _Pending]] = {}

    def block(self, block: ir.Block, pending: _Pending, place: Place) -> tuple[ir.Block, _Pending]:
        result: list[ir.Stmt] = []
        for stmt in block:
            if stmt == self._sync:
                result.append(stmt)
                pending = ()
                continue
            is_entered = self._is_entered(stmt)
            step = _header(stmt) if is_entered else stmt
            if any(self._conflict(earlier, step, place) for earlier in pending):
                result.append(self._sync)
                pending = ()
            if self._matters(step):
                pending = (*pending, step)
            if is_entered and isinstance(stmt, ir.If):
                stmt, pending = self._branch(stmt, pending, place)
            elif is_entered and isinstance(stmt, ir.For | ir.While):
                before, stmt, pending = self._loop(stmt, pending, place)
                result += before
            result.append(stmt)
        return tuple(result), pending

    def _is_entered(self, stmt: ir.Stmt) -> bool:
        """Whether it is control that the team shares, around something that may need a Sync."""
        if is_divergent(stmt) or is_matrix_nest(stmt) or not isinstance(stmt, ir.If | ir.For | ir.While):
            return False
        return any(map(is_divergent, traversal.statements((stmt,)))) or waits((stmt,))

    def _matters(self, step: ir.Stmt) -> bool:
        return may_fault(step) or any(buffer in self._memory for buffer in touched(step))

    def _branch(self, branch: ir.If, pending: _Pending, place: Place) -> tuple[ir.Stmt, _Pending]:
        then, first = self.block(branch.then, pending, place.within(Guard(branch.condition)))
        otherwise, second = self.block(branch.otherwise, pending, place.within(Guard(branch.condition, holds=False)))
        kept = tuple(step for step in pending if step in first or step in second)
        new = [tuple(step for step in arm if step not in pending) for arm in (first, second)]
        added = (ir.If(branch.condition, *new),) if any(new) else ()
        return replace(branch, then=then, otherwise=otherwise), (*kept, *added)

    def _loop(self, loop: ir.For | ir.While, pending: _Pending, place: Place) -> tuple[ir.Block, ir.Stmt, _Pending]:
        """Gives what must come before the loop, the loop, and what is pending after it."""
        inside = place.within(loop if isinstance(loop, ir.For) else Guard())
        # Each loop around this one goes over it several times, which would cost a power of the nest's depth.
        if (key := (loop, *_context(place))) not in self._loops:
            body, _ = self.block(loop.body, (), inside)
            body, _ = self.block(body, self._left_by(loop, body, inside, finished=False), inside)
            self._loops[key] = body, self._left_by(loop, body, inside, finished=True)
        body, left = self._loops[key]
        # What only the first iteration needs is done once, outside.
        before = () if self.block(body, pending, inside)[0] == body else (self._sync,)
        runs = isinstance(loop, ir.For) and place.ranges.interval(linear.extent(loop))[0] > 0
        cleared = before or (runs and self._always_meets(body))
        return before, replace(loop, body=body), left if cleared else (*pending, *left)

    def _always_meets(self, body: ir.Block) -> bool:
        return self._sync in body and not traversal.jumps(body)

    def _left_by(self, loop: ir.For | ir.While, body: ir.Block, inside: Place, finished: bool) -> _Pending:
        """What is pending from the iterations before this one, or from them all."""
        steps = body if traversal.jumps(body) else self.block(body, (), inside)[1]
        if isinstance(loop, ir.While) or not steps:
            return steps
        past, stop = ir.Var(f"past {loop.name}"), loop.stop if finished else loop.var
        start = build.op("max", loop.start, linear.sub(stop, 1)) if self._always_meets(body) else loop.start
        return (ir.For(past, start, stop, substitute(steps, {loop.var: past})),)

    def _conflict(self, earlier: ir.Stmt, later: ir.Stmt, place: Place) -> bool:
        if may_fault(earlier) and (waits((later,)) or traversal.find(later, ir.While)):
            return True
        first, second = touched(earlier), touched(later)
        reused = (
            overlap(self._layout[one], self._layout[other])
            for one in first & self._layout.keys()
            for other in second & self._layout.keys()
            if one != other
        )
        if any(reused):
            return True
        contested = {b for b in (written((earlier,)) & second) | (written((later,)) & first) if b in self._memory}
        if not contested:
            return False
        if (key := (earlier, later, *_context(place))) not in self._answers:
            self._answers[key] = self.collide(earlier, later, (first | second) - contested, place)
        return self._answers[key]

    def collide(self, earlier: ir.Stmt, later: ir.Stmt, ignored: set[ir.Buffer], place: Place) -> bool:
        """Whether two members touch one element. To the analysis, a buffer that a step allocates is its own."""
        path = tuple(self._as_member(frame) for frame in place.path)
        place = Place(place.program, (self._teams, *path))
        first, second = ((*map(ir.Allocate, ignored), substitute(step, self._thread)) for step in (earlier, later))
        orders = [(first, second)] if earlier is later else [(first, second), (second, first)]
        return any(backward(place, self._members, *order) for order in orders)

    def _as_member(self, frame: ir.For | Guard) -> ir.For | Guard:
        if isinstance(frame, ir.For):
            return substitute(replace(frame, body=()), self._thread)
        return replace(frame, condition=frame.condition and substitute(frame.condition, self._thread))


def _context(place: Place) -> list[tuple[object, ...]]:
    """What the answers at a place depend on."""
    return [(f.var, f.start, f.stop) if isinstance(f, ir.For) else (f.condition, f.holds) for f in place.path]


def _header(control: ir.Stmt) -> ir.Stmt:
    """A step that evaluates what the statement does before it enters a block."""
    if isinstance(control, ir.While):
        return replace(control, body=())
    return ir.If(build.TRUE, tuple(ir.If(operand, ()) for operand in traversal.operands(control)))
