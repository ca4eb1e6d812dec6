"""The body of a BLOCK loop becomes the program of one thread. It still lacks its barriers.

A block is a team of threads, and a phase may divide it into smaller ones. Outside its phases all of a team's threads
do the same, except that only the first writes to memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hybrid.analysis.dependence import sole_reducer
from hybrid.analysis.ranges import Ranges
from hybrid.codegen.cuda import tensor_cores
from hybrid.codegen.cuda.abi import WARP
from hybrid.codegen.cuda.barriers import Combine, divergent
from hybrid.codegen.forms import Band, outermost_loops
from hybrid.errors import InternalError
from hybrid.ir import build, linear, rebuilding, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.operators import may_reorder
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.rebuilding import Names, substitute, transform
from hybrid.ir.traversal import accesses, written

_PARTING_KINDS = (LoopKind.THREAD, LoopKind.MATRIX)  # in these the threads of a team do different things

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Phase:
    """A band of THREAD loops, which runs `slots` iterations at a time, each on a team of `lanes` threads."""

    band: Band
    slots: int
    lanes: int

    @staticmethod
    def at(outermost: ir.For, team: int | None) -> Phase:
        """Within a team of the given size, which is not divided again, or within the whole block."""
        shared = Band.at(outermost)
        if team:
            return Phase(shared, min(outermost.width, team), 1)
        widest = max((inner.width for inner in thread_loops(shared.body)), default=1)
        lanes = (
            WARP if any(loop.kind is LoopKind.MATRIX for loop in traversal.loops_in(shared.body)) else min(WARP, widest)
        )
        lanes = power_of_two_above(lanes)
        return Phase(shared, max(1, outermost.width // lanes), lanes)


def thread_loops(block: ir.Block) -> Iterator[ir.For]:
    return outermost_loops(block, LoopKind.THREAD)


@dataclass(frozen=True)
class _Team:
    rank: ir.Expr
    size: int
    ranges: Ranges
    lanes: int | None = None  # its size, unless it is the whole block
    own: frozenset[ir.Buffer] = frozenset()  # what its body allocates
    alike: frozenset[ir.Buffer] = frozenset()  # the scalars of which every thread has an equal copy


def distribute(body: ir.Block, ranges: Ranges, names: Names, strict: bool) -> tuple[ir.For, set[ir.Buffer]]:
    """The loop over a block's threads, which holds what each does, and the buffers in shared memory."""
    phases = [Phase.at(loop, None) for loop in thread_loops(body)]
    busiest = max((phase.slots * phase.lanes for phase in phases), default=1)
    threads = 1 if busiest == 1 else -(-busiest // WARP) * WARP
    thread = ir.For(ir.Var(names.fresh("thread")), build.ZERO, ir.Const(threads), (), LoopKind.THREAD, threads)
    lowering = _Lowering(thread.var, names, strict)
    body = tensor_cores.with_tiles_written_out(body, names)
    body = lowering.team_body(body, _Team(thread.var, threads, ranges.within(thread)))
    return replace(thread, body=body), lowering.shared


def _alone(block: ir.Block) -> ir.Block:
    """For one thread to run all of."""

    def in_order(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        if isinstance(node, ir.For) and node.kind in ir.GPU_KINDS:
            return replace(node, kind=LoopKind.SERIAL, width=1)
        return node

    return transform(block, in_order)


def _reallocated(block: ir.Block, old: ir.Buffer, new: ir.Buffer | None) -> ir.Block:
    allocation = (ir.Allocate(new),) if new else ()
    return transform(block, lambda node: allocation if isinstance(node, ir.Allocate) and node.buffer == old else node)


def _team_buffers(block: ir.Block) -> list[ir.Buffer]:
    """Those that are allocated where the team keeps together."""
    found = [stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)]
    together = (stmt for stmt in block if not (isinstance(stmt, ir.For) and stmt.kind in _PARTING_KINDS))
    return found + [buffer for stmt in together for inner in traversal.blocks(stmt) for buffer in _team_buffers(inner)]


class _Lowering:
    def __init__(self, thread: ir.Var, names: Names, strict: bool) -> None:
        self._thread, self._names, self._strict = thread, names, strict
        self.shared: set[ir.Buffer] = set()
        self._private: set[ir.Buffer] = set()  # tensors in registers
        self._parts: set[ir.Buffer] = set()  # each thread's part of a reduction
        self._hoisted: list[ir.Stmt] = []  # the shared memory of teams, which must last for their whole phase

    def team_body(self, body: ir.Block, team: _Team, slots: int = 1) -> ir.Block:
        if team.size == 1:
            return _alone(body)
        buffers = _team_buffers(body)
        alike = {buffer for buffer in buffers if not buffer.shape and self._stays_alike(buffer, body)}
        for buffer in buffers:
            if buffer not in alike:
                body = self._place(buffer, body, team, slots)
        return self._together(body, replace(team, own=frozenset(buffers), alike=frozenset(alike)))

    def _stays_alike(self, scalar: ir.Buffer, body: ir.Block) -> bool:
        parted = (*thread_loops(body), *tensor_cores.matrix_nests(body))
        return all(
            loop.kind is LoopKind.THREAD and self._reducer(scalar, loop.body)
            for loop in parted
            if scalar in written(loop.body)
        )

    def _reducer(self, scalar: ir.Buffer, body: ir.Block) -> str | None:
        return sole_reducer(accesses(body, scalar)) if may_reorder(scalar.dtype, self._strict) else None

    def _place(self, buffer: ir.Buffer, body: ir.Block, team: _Team, slots: int) -> ir.Block:
        """Puts a buffer in registers if it can, and otherwise in shared memory."""
        axes, lanes = owned_axes(buffer, body, team.lanes) or ((), team.lanes)
        in_fragments = lanes == WARP and len(buffer.shape) >= len(axes) + 2 and tensor_cores.is_fragment(buffer, body)
        if lanes == 1 or in_fragments:
            own = tensor_cores.fragment_of(buffer) if in_fragments else buffer
            own = replace(own, shape=_other_axes(own.shape, axes), strides=None)
            held = tensor_cores.fragment_indices if in_fragments else tuple
            body = rebuilding.redirect(body, buffer, own, lambda at: _other_axes(held(at), axes))
            self._private.add(own)
            return _reallocated(body, buffer, own)
        if not team.lanes:
            self.shared.add(buffer)
            return body
        slot = build.op("floordiv", self._thread, ir.Const(team.size))
        copies = replace(buffer, shape=(ir.Const(slots), *buffer.shape), strides=None)
        self.shared.add(copies)
        self._hoisted.append(ir.Allocate(copies))
        return _reallocated(rebuilding.redirect(body, buffer, copies, lambda at: (slot, *at)), buffer, None)

    def _together(self, block: ir.Block, team: _Team) -> ir.Block:
        return tuple(new for stmt in block for new in self._statement(stmt, team))

    def _statement(self, stmt: ir.Stmt, team: _Team) -> ir.Block:
        if isinstance(stmt, ir.For) and stmt.kind is LoopKind.THREAD:
            return self._phase(Phase.at(stmt, team.lanes), team)
        if isinstance(stmt, ir.For) and stmt.kind is LoopKind.MATRIX:
            return self._matrix(stmt, team)
        changed = written((stmt,))
        is_shared = any(loop.kind in _PARTING_KINDS for loop in traversal.loops_in((stmt,)))
        only_for_memory = changed - team.alike and not (changed - traversal.allocated((stmt,))) & team.alike
        if only_for_memory and not is_shared and not traversal.jumps((stmt,)):
            return (self._only(build.op("eq", team.rank, build.ZERO), _alone((stmt,))),)
        match stmt:
            case ir.For():
                inside = replace(team, ranges=team.ranges.within(stmt))
                return (replace(stmt, body=self._together(stmt.body, inside), kind=LoopKind.SERIAL, width=1),)
            case ir.While(condition, body):  # so that a barrier can come before the test
                leave = ir.If(build.op("invert", condition), (ir.Break(),))
                return (replace(stmt, condition=build.TRUE, body=(leave, *self._together(body, team))),)
        return (rebuilding.map_blocks(stmt, lambda inner: self._together(inner, team)),)

    def _only(self, condition: ir.Expr, body: ir.Block) -> ir.For:
        return divergent((ir.If(condition, body),), 1, self._names)

    def _matrix(self, nest: ir.For, team: _Team) -> ir.Block:
        product = tensor_cores.Product.of(nest)
        if team.lanes != WARP or (product and product.element.buffer not in self._private):
            raise InternalError(f"the matrix loop {nest.name} is not a warp's, on its own fragments", nest.span)
        return (
            nest if product else divergent(tensor_cores.own_elements(nest, team.rank, self._names), 1, self._names),
        )

    def _phase(self, phase: Phase, team: _Team) -> ir.Block:
        body, before, after = phase.band.body, list[ir.Stmt](), list[ir.Stmt]()
        outer = written(body) - traversal.allocated(body) - self._private - self._parts
        for scalar in sorted((buffer for buffer in outer if not buffer.shape), key=lambda buffer: buffer.name):
            if op := self._reducer(scalar, body):
                part = ir.Buffer(self._names.fresh(f"{scalar.name}_part"), scalar.dtype)
                self._parts.add(part)
                body = rebuilding.redirect(body, scalar, part, lambda at: at)
                before += ir.Allocate(part), ir.Store(part, (), build.identity(op, part.dtype))
                after += self._combined(part, op, phase.slots * phase.lanes, team)
                total = ir.Update(scalar, (), ir.Load(part), op, atomic=scalar not in team.own)
                after += self._statement(total, team)

        lanes, ranges = ir.Const(phase.lanes), team.ranges.within(*phase.band.loops)
        inner = _Team(build.op("mod", team.rank, lanes), phase.lanes, ranges, phase.lanes)
        body = self.team_body(body, inner, phase.slots)
        slot = build.op("floordiv", team.rank, lanes) if phase.lanes > 1 else team.rank
        turns = self._turns(phase, slot, body, team.ranges)
        if not team.lanes:
            before, self._hoisted = [*before, *self._hoisted], []
        return *before, divergent((turns,), phase.lanes, self._names), *after

    def _turns(self, phase: Phase, slot: ir.Expr, body: ir.Block, ranges: Ranges) -> ir.Stmt:
        """The iterations that fall to one slot."""
        turn, trips = ir.Var(self._names.fresh("turn")), phase.band.trips
        number = linear.add(slot, linear.mul(turn, phase.slots))
        body, most = substitute(body, phase.band.positions(number)), ranges.interval(trips)[1]
        guarded = (ir.If(build.op("lt", number, trips), body),)
        if most <= phase.slots:
            return ir.For(turn, build.ZERO, build.ONE, guarded)  # a `continue` needs a loop to leave
        if isinstance(trips, ir.Const):  # with a constant count, LLVM can write the turns out
            turns = ir.For(turn, build.ZERO, linear.ceil_div(trips, phase.slots), guarded)
        else:
            turns = ir.For(turn, build.ZERO, linear.ceil_div(linear.sub(trips, slot), phase.slots), body)
        return ir.If(build.op("lt", slot, ir.Const(phase.slots)), (turns,))

    def _combined(self, part: ir.Buffer, op: str, busy: int, team: _Team) -> ir.Block:
        """Gives every thread the reduction of the first `busy` threads' parts. Warps pass theirs through memory."""
        if team.size <= WARP:
            return (Combine(part, op, team.size),)
        warps = -(-busy // WARP)
        totals = ir.Buffer(self._names.fresh(f"{part.name}s"), part.dtype, (ir.Const(warps),))
        self.shared.add(totals)
        warp, lane = (build.op(name, team.rank, ir.Const(WARP)) for name in ("floordiv", "mod"))
        is_first = build.op("and", build.op("eq", lane, build.ZERO), build.op("lt", warp, ir.Const(warps)))
        source = build.op("mod", team.rank, ir.Const(power_of_two_above(warps)))
        exists = build.op("lt", source, ir.Const(warps))
        return (
            Combine(part, op, WARP),
            ir.Allocate(totals),
            self._only(is_first, (ir.Store(totals, (warp,), ir.Load(part)),)),
            ir.Store(part, (), ir.Select(exists, ir.Load(totals, (source,)), build.identity(op, part.dtype))),
            Combine(part, op, power_of_two_above(warps)),
        )


def owned_axes(buffer: ir.Buffer, body: ir.Block, team: int | None) -> tuple[Axes, int] | None:
    """The axes that only say whose an element is, and how many lanes the owner has, if every access agrees.

    No two threads then share the tensor, and each can keep its own part in registers.
    """
    found, seen = set(), 0
    for loop in thread_loops(body):
        phase = Phase.at(loop, team)
        for use in accesses(loop.body, buffer):
            if not all(induction_var in use.indices for induction_var in phase.band.induction_vars):
                return None
            axes = tuple(map(use.indices.index, phase.band.induction_vars))
            if not _one_each(phase, tuple(buffer.shape[axis] for axis in axes)):
                return None
            found.add((axes, phase.lanes))
            seen += 1
    return found.pop() if len(found) == 1 and seen == len(accesses(body, buffer)) else None


def _one_each(phase: Phase, extents: tuple[ir.Expr, ...]) -> bool:
    """Whether the slot that runs an iteration is the position of its induction variables in axes of these extents."""
    loops = phase.band.loops
    lengths = [int(extent.value) for extent in extents if isinstance(extent, ir.Const)]
    if len(lengths) < len(loops) or math.prod(lengths) > phase.slots:
        return False
    return all(loop.start == build.ZERO for loop in loops) and tuple(loop.stop for loop in loops[1:]) == extents[1:]


def _other_axes(by_axis: tuple[ir.Expr, ...], axes: Axes) -> tuple[ir.Expr, ...]:
    return tuple(each for axis, each in enumerate(by_axis) if axis not in axes)
