"""Plans a nest that is not a contraction: picks its vector axis, and orders its loops for contiguous access."""

import math
from collections.abc import Callable
from dataclasses import replace

from hybrid.errors import ScheduleError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import (
    Access,
    allocated,
    blocks,
    find,
    loops_in,
    statements,
    substitute,
    transform,
    variables,
    walk,
)
from hybrid.schedule.cpu.costs import SHUFFLED_STRIDE, Costs
from hybrid.schedule.cpu.threads import Sharing, mark_shared, share_out
from hybrid.schedule.rewrites import Fuse, Locate, SetKind
from hybrid.schedule.rewrites.kinds import WIDEST_VECTOR
from hybrid.schedule.rewrites.search import as_search
from hybrid.schedule.schedule import Schedule, around_loops

Plan = Callable[[str, bool], None]  # plans the named nest, on threads if it may

_FEW_ROWS = 64  # that a vector can walk down without defeating the caches
_PAGE = 4096
_HEAVY = 8  # cycles in a body that has enough work of its own to overlap
_LARGEST_JAMMED = 80  # nodes in a body that is written out once for each row of a square
_MISS = 4  # how much more a step costs in a tensor that does not stay in cache
_ROWS_AT_ONCE = 8  # that are reduced in one pass over the results
_TILE_BYTES = 256  # along each side of a transposed tile


class Streaming:
    def __init__(self, schedule: Schedule, costs: Costs, plan: Plan) -> None:
        self._schedule, self._costs, self._plan = schedule, costs, plan

    def plan(self, name: str, threads: bool) -> None:
        for axis in self._axes(self._schedule.band(name)):
            with self._schedule.attempt():
                self._along(name, axis, threads)
                return
        with self._schedule.attempt():
            self._search(name, threads)
            return
        self._around(name, threads)

    def _search(self, name: str, threads: bool) -> None:
        """An argmax over a whole nest, or over its innermost loop, becomes two reductions."""
        schedule = self._schedule
        loops = schedule.band(name)
        if not as_search(loops[-1]):
            raise ScheduleError("it is not a search")
        names = self._collapsed([loop.name for loop in loops], lambda loop: not schedule.is_parallel(loop), math.inf)
        if not self._costs.searchable(schedule.loop(names[-1])):
            raise ScheduleError("it is too short")
        sharing = share_out(schedule, self._costs, names[:-1]) if threads else Sharing(names[:-1])
        step = Locate(names[-1], schedule.fresh(f"{names[-1]}_best"), schedule.fresh(f"{names[-1]}_where"))
        schedule.apply(step)
        for reduction in (step.scoring, step.finding):
            self.plan(reduction, threads and not sharing.shared)
        self._finish(sharing)

    def _axes(self, loops: list[ir.For]) -> list[str]:
        """The loops that are a better vector axis than anything inside the nest, best first."""
        costs = self._costs
        inside = costs.trips(*loops[:-1]) * costs.around_its_body(loops[-1])
        ranked = [
            (costs.trips(*loops[:depth]) * costs.as_vector_axis(loop), -depth, loop.name)
            for depth, loop in enumerate(loops)
            if costs.vectorisable(loop)
        ]
        return [name for cycles, _, name in sorted(ranked) if cycles < inside]

    def _around(self, name: str, threads: bool) -> None:
        """The nest stays as it is, and each nest inside it gets its own plan."""
        schedule = self._schedule
        names = [loop.name for loop in schedule.band(name)]
        children = [loop.name for loop in outermost_loops(schedule.loop(names[-1]).body)]
        sharing = share_out(schedule, self._costs, names) if threads else Sharing(names)
        for loop in sharing.loops:
            schedule.hold_cells(loop)
        for child in children:
            self._plan(child, threads and not sharing.shared)
        self._finish(sharing)

    def _finish(self, sharing: Sharing) -> None:
        for name in sharing.by_products + sharing.afterwards:
            self._plan(name, False)
        mark_shared(self._schedule, self._costs, sharing.shared, sharing.cycles)

    def _along(self, name: str, axis: str, threads: bool) -> None:
        schedule, costs = self._schedule, self._costs
        loop = schedule.loop(axis)
        names = [each.name for each in schedule.band(name)]
        if not self._stays_outside(loop):
            names = self._with_innermost(names, axis)
            if loops_in(schedule.loop(axis).body):
                self._sink(names, threads)
                return
            names = self._collapsed(names, costs.vectorisable)
            axis = names[-1]
            if across := self._transposed_with(names):
                self._transpose(names, across, threads)
                return
        sharing = share_out(schedule, costs, names, axis) if threads else Sharing(names)
        axis = sharing.loops[names.index(axis) - len(names)]
        for each in [*sharing.loops, *(inner.name for inner in loops_in(schedule.loop(sharing.loops[-1]).body))]:
            schedule.hold_cells(each)
        schedule.apply(SetKind(axis, LoopKind.VECTOR, self._width(schedule.loop(axis))))
        if sharing.loops[-1] == axis and len(sharing.loops) > 1:
            self._jam_reduction(sharing.loops[-2])
        self._finish(sharing)

    def _stays_outside(self, axis: ir.For) -> bool:
        """Whether to run the loops inside the axis as they are, on whole vectors, with accumulators in registers."""
        inside = loops_in(axis.body)
        if not inside or not self._schedule.is_parallel(axis) or self._costs.walks(axis.body, axis.var) > _FEW_ROWS:
            return False
        return self._costs.trips(*inside) <= SHUFFLED_STRIDE or not all(map(self._schedule.is_parallel, inside))

    def _jam_reduction(self, name: str) -> None:
        """Several rows at a time keep more streams of memory in flight, and revisit the results less often."""
        loop = self._schedule.loop(name)
        dependences = self._schedule.carried(loop)
        light = sum(self._costs.own(stmt) for stmt in statements(loop.body)) <= _HEAVY
        in_memory = all(each.reducer and each.buffer.shape for each in dependences)
        if dependences and in_memory and light and self._costs.trips(loop) >= _ROWS_AT_ONCE:
            self._schedule.mark(name, LoopKind.JAM, _ROWS_AT_ONCE)

    def _with_innermost(self, names: list[str], axis: str) -> list[str]:
        """The longer a loop's steps through memory, the further out it goes."""
        costs = self._costs
        accesses = costs.memory_accesses(self._schedule.loop(names[-1]).body)

        def reach(name: str) -> int:
            total = 0
            for access in accesses:
                stride = costs.stride(access, ir.Var(name))
                step = _PAGE if stride is None else min(abs(stride) * access.buffer.dtype.size, _PAGE)
                total += step * (_MISS if costs.bytes(access.buffer) > costs.machine.l2_bytes // 2 else 1)
            return total

        others = [name for name in names if name != axis]
        with self._schedule.attempt():
            order = [*sorted(others, key=reach, reverse=True), axis]
            self._schedule.reorder(order)
            return order
        self._schedule.reorder([*others, axis])
        return [*others, axis]

    def _sink(self, names: list[str], threads: bool) -> None:
        """Moves the axis inside the loops of its body, a block at a time so that its temporaries stay in cache."""
        schedule, costs = self._schedule, self._costs
        loop = schedule.loop(names[-1])
        private = sum(map(costs.bytes, allocated(loop.body)))
        block = max(4 * costs.lanes(loop.body), 1 << (costs.machine.l1_bytes // max(private, 1)).bit_length() - 1)
        outer, axis = names[:-1], names[-1]
        if private and not (isinstance(trips := linear.extent(loop), ir.Const) and trips.value <= block):
            strips, axis = schedule.split(axis, block)
            outer.append(strips)
        sharing = share_out(schedule, costs, outer) if threads else Sharing(outer)
        pieces = schedule.distribute(axis, around_loops, innermost_axis=True)
        if not any(len(schedule.band(piece)) > 1 for piece in pieces):
            raise ScheduleError("its statements cannot be separated")
        for piece in pieces:
            self._plan(piece, threads and not sharing.shared)
        self._finish(sharing)

    def _collapsed(self, names: list[str], suits: Callable[[ir.For], object], longest: float = 8) -> list[str]:
        """Rows of up to `longest` vectors that follow one another in memory become one long row."""
        schedule = self._schedule
        while len(names) > 1:
            outer, inner = schedule.loop(names[-2]), schedule.loop(names[-1])
            length = linear.extent(inner)
            short = isinstance(length, ir.Const) and length.value <= longest * self._costs.lanes(inner.body)
            if not (short and suits(outer)):
                break
            counter = ir.Var(schedule.fresh(f"{outer.name}_{inner.name}"))
            position = {outer.var: build.op("floordiv", counter, length), inner.var: build.op("mod", counter, length)}
            search = as_search(inner)
            vectorised = (*search.prelude, search.score) if search else inner.body
            if not _only_addresses(substitute(vectorised, position), counter):
                break
            if not schedule.tries(Fuse(outer.name, counter.name)):
                break
            names = [*names[:-2], counter.name]
        return names

    def _transposed_with(self, names: list[str]) -> str | None:
        """The loop along which something is contiguous that the vector axis crosses in long steps."""
        schedule, costs = self._schedule, self._costs
        axis = schedule.loop(names[-1])
        crossed = [
            access
            for access in costs.memory_accesses(axis.body)
            if isinstance(access, ir.Load) and abs(costs.stride(access, axis.var) or 0) > SHUFFLED_STRIDE
        ]
        if len(list(walk(axis.body))) > _LARGEST_JAMMED:
            return None
        for loop in map(schedule.loop, reversed(names[:-1])):
            if any(costs.stride(access, loop.var) == 1 for access in crossed) and costs.trips(loop) >= 4:
                return loop.name if schedule.is_parallel(loop) and schedule.is_parallel(axis) else None
        return None

    def _transpose(self, names: list[str], across: str, threads: bool) -> None:
        """Tiles that both directions can use whole cache lines of, made of squares that are turned in registers."""
        schedule, costs = self._schedule, self._costs
        lanes = costs.lanes(schedule.loop(names[-1]).body)
        side = min(lanes, 16, 1 << costs.trips(schedule.loop(across)).bit_length() - 1)
        tile = max(lanes, _TILE_BYTES * lanes // costs.machine.vector_bytes)
        row_tiles, rows = schedule.split(across, tile, "tile")
        column_tiles, columns = schedule.split(names[-1], tile, "tile")
        outer = [*(name for name in names[:-1] if name != across), row_tiles, column_tiles]
        schedule.reorder([*outer, rows, columns])
        sharing = share_out(schedule, costs, outer) if threads else Sharing(outer)
        schedule.apply(SetKind(columns, LoopKind.VECTOR, min(lanes, 16)))
        schedule.apply(SetKind(rows, LoopKind.JAM, side))
        self._finish(sharing)

    def _width(self, loop: ir.For) -> int:
        """Several registers at once give a chain of dependent operations something to overlap with."""
        costs = self._costs
        lanes = costs.lanes(loop.body)
        strides = [costs.stride(access, loop.var) for access in costs.memory_accesses(loop.body)]
        irregular = any(stride is None or abs(stride) > 1 for stride in strides)
        chains = len({update.buffer for update in find(loop, ir.Update) if not update.indices})
        has_chain = chains or loops_in(loop.body)
        heavy = sum(costs.own(stmt) for stmt in statements(loop.body)) > _HEAVY
        registers = (
            1 if irregular else 2 if heavy or not has_chain or chains > costs.machine.vector_registers // 8 else 4
        )
        return min(lanes * registers, WIDEST_VECTOR, 1 << (costs.trips(loop) - 1).bit_length())


def outermost_loops(block: ir.Block) -> list[ir.For]:
    return [
        loop
        for stmt in block
        for loop in (
            [stmt] if isinstance(stmt, ir.For) else [n for inner in blocks(stmt) for n in outermost_loops(inner)]
        )
    ]


def _only_addresses(block: tuple[ir.Expr | ir.Stmt, ...], counter: ir.Var) -> bool:
    """Whether the counter is used only in accesses that it moves by even steps."""

    def without_address(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        if isinstance(node, Access) and linear.slope(linear.offset(node.buffer, node.indices), counter) is not None:
            return replace(node, indices=())
        return node

    return counter not in variables(transform(block, without_address))
