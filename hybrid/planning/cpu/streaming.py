"""Plans a nest that is not a contraction, around the loop that makes the cheapest vector axis."""

import math

from hybrid.analysis.lockstep import SHUFFLED_STRIDE, has_exits, varying_in
from hybrid.analysis.places import loops_on
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.operators import OPERATORS
from hybrid.ir.powers_of_two import power_of_two_above, power_of_two_below
from hybrid.ir.traversal import allocated, find, loops_in, node_count, statements
from hybrid.planning.costs import CpuCosts, share_of
from hybrid.planning.cpu import locality
from hybrid.planning.cpu.threads import Sharing, mark_shared, share_out
from hybrid.planning.schedule import PlanNest, Schedule, around_loops, give_up, outermost_loops
from hybrid.planning.targets import CACHE_LINE
from hybrid.transforms.rewrites import Reorder, SetKind
from hybrid.transforms.rewrites.kinds import WIDEST_VECTOR
from hybrid.transforms.rewrites.search import as_search

_FEW_ROWS = 64  # that a vector can walk down without defeating the caches
_SHORT_ROW = 8  # vectors
_HEAVY = 8  # cycles in a body that has enough work of its own to overlap
_ROWS_AT_ONCE = 8  # that are reduced in one pass over the results
_LONG_SUM = 16  # terms
_FUNCTION = 15  # instructions
_LONG_FORMULA_BYTES, _SHORT_BODY, _HOT = 128, 150, 2**16  # of its vectors; nodes; iterations
_LARGEST_UNROLLED = 400  # nodes
_REGISTER_ROW = 4  # vectors
_TILE_BYTES = 256  # along each side of a transposed tile
_TALL = 16  # times as far along the loads, where the stores do not mind
_LARGEST_SQUARE = 16


class Streaming:
    def __init__(self, schedule: Schedule, costs: CpuCosts, plan_any: PlanNest) -> None:
        """`plan_any` is for the nests inside this one, which may be contractions."""
        self._schedule, self._costs, self._plan_any = schedule, costs, plan_any
        self._jammed: dict[str, int] = {}  # the loops that will be, and by how much, once those inside them are planned

    def plan(self, name: str, threads: bool) -> None:
        schedule = self._schedule
        names = [loop.name for loop in schedule.band(name)]
        for axis in self._axes(schedule.band(name)):
            with schedule.attempt():
                return self._along(names, axis, threads)
        with schedule.attempt():
            return self._search(names, threads)
        return self._around(names, threads)

    def _axes(self, loops: list[ir.For]) -> list[str]:
        """The loops that are a better vector axis than anything inside the nest, best first."""
        costs = self._costs
        inside = costs.trips(*loops[:-1]) * costs.around_its_body(loops[-1])
        ranked = [
            (costs.trips(*loops[:depth]) * costs.as_vector_axis(loop), -depth, loop.name)
            for depth, loop in enumerate(loops)
            if costs.vectorisable(loop)
        ]
        axes = [name for cycles, _, name in sorted(ranked) if cycles < inside]
        if len(axes) > 1 and costs.turns_loads(loops):
            axes.sort(key=lambda name: name != loops[-1].name)
        others = {name: [name] for _, _, name in sorted(ranked) if name not in axes[:1]}
        options = {next(iter(axes), "none"): axes} | others
        return self._schedule.choices.one_of(f"vector axis of {loops[0].name}", options)

    def _share(self, names: list[str], threads: bool, axis: str | None = None) -> Sharing:
        return share_out(self._schedule, self._costs, names, axis) if threads else Sharing(names)

    def _in_groups(self, names: list[str], axes: list[ir.For], threads: bool) -> Sharing | None:
        """Takes the last of the loops a few rows at a time, if those share what the vector loops `axes` load."""
        schedule = self._schedule
        if not (names and axes and locality.gains_from_jam(schedule, self._costs, schedule.loop(names[-1]), axes)):
            return None
        with schedule.attempt():
            count = schedule.choices.size(f"rows of {names[-1]} at once", locality.ROWS, 4 * locality.ROWS)
            groups, rows = schedule.split(names[-1], count, "group")
            sharing = self._share([*names[:-1], groups], threads)
            sharing.loops.append(rows)
            self._jammed[rows] = count
            return sharing
        return None

    def _finish(self, sharing: Sharing) -> None:
        for name in self._jammed.keys() & sharing.loops:
            self._schedule.mark(name, LoopKind.JAM, self._jammed[name])
        for name in sharing.unplanned:
            self.plan(name, threads=False)
        mark_shared(self._schedule, self._costs, sharing.shared, sharing.cycles)

    def _around(self, names: list[str], threads: bool) -> None:
        """The nest stays as it is, and each nest inside it gets its own plan."""
        children = self._schedule.nests_in(names[-1])
        are_axes = all(not loops_in(child.body) and self._costs.vectorisable(child) for child in children)
        sharing = (are_axes and self._in_groups(names, children, threads)) or self._share(names, threads)
        for name in sharing.loops:
            self._schedule.replace_scalars(name)
        for child in children:
            self._plan_any(child.name, threads and not sharing.shared)
        self._finish(sharing)

    def _search(self, names: list[str], threads: bool) -> None:
        """An argmax over a whole nest, or over its innermost loop, becomes two reductions."""
        schedule = self._schedule
        if not as_search(schedule.loop(names[-1])):
            give_up("it is not a search")
        *outer, name = locality.join_rows(schedule, names, lambda loop: not schedule.is_parallel(loop), math.inf)
        if not self._costs.searchable(schedule.loop(name)):
            give_up("it is too short")
        sharing = self._share(outer, threads)
        for reduction in schedule.locate(name):
            self.plan(reduction, threads and not sharing.shared)
        self._finish(sharing)

    def _along(self, names: list[str], axis: str, threads: bool) -> None:
        schedule, costs = self._schedule, self._costs
        if self._stays_outside(schedule.loop(axis)):
            return self._vectorise(names, axis, threads)
        if order := locality.move_fields_inside(schedule, costs, names, axis):
            return self._vectorise(order, axis, threads)
        names = locality.move_innermost(schedule, costs, names, axis)
        body = schedule.loop(axis).body
        if loops_in(body):
            return self._sink(names, threads)
        names = locality.join_rows(schedule, names, costs.vectorisable, _SHORT_ROW * costs.lanes(body))
        if crossing := costs.crossing_loop(names):
            return self._transpose(names, crossing, threads)
        return self._vectorise(names, names[-1], threads)

    def _stays_outside(self, axis: ir.For) -> bool:
        """Whether to run the loops inside the axis as they are, on whole vectors, with accumulators in registers."""
        inside = loops_in(axis.body)
        if not inside or not self._schedule.is_parallel(axis) or self._costs.walks(axis.body, axis.var) > _FEW_ROWS:
            return False
        return self._costs.trips(*inside) <= SHUFFLED_STRIDE or not all(map(self._schedule.is_parallel, inside))

    def _vectorise(self, names: list[str], axis: str, threads: bool) -> None:
        schedule, depth = self._schedule, names.index(axis)
        is_sum_of_rows = depth and schedule.carried(schedule.loop(names[depth - 1]))  # `_jam_reduction` has those
        if sharing := None if is_sum_of_rows else self._in_groups(names[:depth], [schedule.loop(axis)], threads):
            sharing.loops += names[depth:]
        sharing = sharing or self._share(names, threads, axis)
        from_the_end = depth - len(names)
        axis = sharing.loops[from_the_end]
        if from_the_end == -1 and self._sinks_row_sum(sharing.loops):
            sharing.loops[-2:], from_the_end = [axis, sharing.loops[-2]], -2
        for name in [*sharing.loops, *(inner.name for inner in loops_in(schedule.loop(sharing.loops[-1]).body))]:
            schedule.replace_scalars(name)
        schedule.apply(SetKind(axis, LoopKind.VECTOR, self._width(schedule.loop(axis))))
        self._unroll_inside(axis)
        if from_the_end == -1 and len(sharing.loops) > 1:
            self._jam_reduction(schedule.loop(sharing.loops[-2]))
        self._finish(sharing)

    def _sinks_row_sum(self, names: list[str]) -> bool:
        """Moves a sum of short rows inside the loop along them, where each row would store part of a vector."""
        schedule, costs, axis = self._schedule, self._costs, self._schedule.loop(names[-1])
        vectors, rest = divmod(costs.trips(axis), costs.lanes(axis.body))
        is_short = rest and vectors < _REGISTER_ROW and not loops_in(axis.body)
        if len(names) > 1 and is_short and schedule.is_parallel(axis):
            terms, updates = schedule.loop(names[-2]), find(axis, ir.Update)
            if updates and all(each.indices and costs.stride(each, terms.var) == 0 for each in updates):
                return schedule.tries(Reorder(terms.name, (axis.name, terms.name)))
        return False

    def _unroll_inside(self, name: str) -> None:
        """Written out, short loops show which of their loads are the same, and which stores fill each other's gaps."""
        costs, (axis, place) = self._costs, self._schedule.find(name)
        is_hot = costs.trips(*loops_on(place.path), axis) >= costs.target.launch_cycles
        written: dict[str, int] = {}  # the nodes that each loop becomes
        for loop in reversed(loops_in(axis.body)) if is_hot else ():
            inner = outermost_loops(loop.body)
            if locality.is_window(loop) and all(each.name in written for each in inner):
                growth = sum(written[each.name] - node_count(each) for each in inner)
                nodes = costs.trips(loop) * (node_count(loop) + growth)
                if nodes <= _LARGEST_UNROLLED and self._schedule.mark(loop.name, LoopKind.UNROLL, costs.trips(loop)):
                    written[loop.name] = nodes

    def _is_heavy(self, loop: ir.For) -> bool:
        return sum(self._costs.own(stmt) for stmt in statements(loop.body)) > _HEAVY

    def _has_long_formula(self, loop: ir.For) -> bool:
        """Whether it is a short body around a math function, whose many steps each wait for the one before."""
        calls = sum(OPERATORS[op.name].cost >= _FUNCTION for op in find(loop, ir.Op) if op.dtype.is_float)
        in_order = all(self._costs.stride(each, loop.var) in (0, 1) for each in self._costs.repeated_accesses(loop))
        is_hot = self._costs.trips(*loops_on(self._schedule.find(loop.name)[1].path), loop) >= _HOT
        return calls == 1 and in_order and is_hot and not loops_in(loop.body) and node_count(loop) <= _SHORT_BODY

    def _is_long_sum(self, loop: ir.For) -> bool:
        """Whether each lane has one running value, and a loop that is long enough to wait on it."""
        is_long = any(self._costs.trips(inner) >= _LONG_SUM for inner in loops_in(loop.body))
        return is_long and len(varying_in(loop).scalars) == 1 and not has_exits(loop.body)

    def _width(self, loop: ir.For) -> int:
        """Several registers at once give a chain of dependent operations something to overlap with."""
        costs = self._costs
        strides = [costs.stride(access, loop.var) for access in costs.repeated_accesses(loop)]
        chains = len({update.buffer for update in find(loop, ir.Update) if not update.indices})
        if any(stride is None or abs(stride) > 1 for stride in strides):
            registers = 1
        elif (chains or loops_in(loop.body)) and 8 * chains <= costs.target.vector_registers:
            is_heavy = any(map(self._is_heavy, outermost_loops(loop.body) or [loop]))  # only its own work hides a chain
            registers = 2 if is_heavy else 8 if self._is_long_sum(loop) else 4
        else:
            registers = 2
        if self._has_long_formula(loop):
            registers = max(registers, _LONG_FORMULA_BYTES // costs.target.vector_bytes)
        if self._jammed.keys() & {outer.name for outer in loops_on(self._schedule.find(loop.name)[1].path)}:
            registers = min(registers, max(1, costs.target.vector_registers // (4 * locality.ROWS * max(chains, 1))))
        guess, most = registers * costs.lanes(loop.body, varying_in(loop)), power_of_two_above(costs.trips(loop))
        return self._schedule.choices.size(f"vector width of {loop.name}", guess, min(most, WIDEST_VECTOR))

    def _jam_reduction(self, loop: ir.For) -> None:
        """Several rows at a time keep more streams of memory in flight, and revisit the results less often."""
        dependences = self._schedule.carried(loop)
        in_memory = dependences and all(each.reducer and each.buffer.shape for each in dependences)
        is_hot = self._costs.trips(loop) >= _ROWS_AT_ONCE and not self._schedule.is_seldom_run(loop.name)
        if in_memory and is_hot and not self._is_heavy(loop):
            count = self._schedule.choices.size(f"rows of {loop.name} at once", _ROWS_AT_ONCE, 2 * _ROWS_AT_ONCE)
            self._schedule.mark(loop.name, LoopKind.JAM, count)

    def _sink(self, names: list[str], threads: bool) -> None:
        """Moves the axis inside the loops of its body, a strip at a time so that its temporaries stay in cache."""
        schedule, costs = self._schedule, self._costs
        *outer, axis = names
        loop = schedule.loop(axis)
        if private := sum(map(costs.bytes, allocated(loop.body))):
            strip = max(4 * costs.lanes(loop.body), power_of_two_below(costs.target.l1_bytes // private))
            if not (isinstance(trips := linear.extent(loop), ir.Const) and trips.value <= strip):
                count = math.ceil(costs.trips(loop) / strip)
                count += -count % costs.target.threads if threads and not outer and count > 1 else 0
                even = share_of(costs.trips(loop), count, 4 * costs.lanes(loop.body))
                strips, axis = schedule.split(axis, even if count > 1 else strip)
                outer.append(strips)
        sharing = self._share(outer, threads)
        is_short = costs.trips(loop) <= _SHORT_ROW * costs.lanes(loop.body) and axis == names[-1]
        if not sharing.shared and is_short and not all(map(self._has_rows_to_share, outermost_loops(loop.body))):
            # Once it is innermost, it will be too short for threads.
            sharing = self._share(names, threads, axis)
            axis = sharing.loops[-1]
        pieces = schedule.distribute(axis, around_loops, innermost_axis=True)
        if not any(len(schedule.band(piece)) > 1 for piece in pieces):
            give_up("its statements cannot be separated")
        for piece in pieces:
            self._plan_any(piece, threads and not sharing.shared)
        self._finish(sharing)

    def _has_rows_to_share(self, loop: ir.For) -> bool:
        is_long = self._costs.trips(loop) > _FEW_ROWS * self._costs.target.threads
        return is_long and not self._schedule.is_ordered(loop)

    def _transpose(self, names: list[str], crossing: str, threads: bool) -> None:
        """Tiles that both directions can use whole cache lines of, made of squares that are turned in registers."""
        schedule, costs = self._schedule, self._costs
        lanes = costs.lanes(schedule.loop(names[-1]).body)
        stores = [each for each in find(schedule.loop(names[-1]), ir.Store) if each.indices]
        # Whole lines that go past the caches may be written in any order, so the loads can have long runs.
        is_streamed = all(locality.streams_rows(costs, store, ir.Var(crossing)) for store in stores)
        line = lanes * max(1, CACHE_LINE // costs.target.vector_bytes)
        width = min(line if stores and is_streamed else lanes, _LARGEST_SQUARE)
        height = min(width, lanes, power_of_two_below(costs.trips(schedule.loop(crossing))))
        tile = max(lanes, _TILE_BYTES * lanes // costs.target.vector_bytes)
        tall, wide = (_TALL * tile, tile // 2) if stores and is_streamed else (tile, tile)
        row_tiles, rows = schedule.split(crossing, tall, "tile")
        column_tiles, columns = schedule.split(names[-1], wide, "tile")
        outer = [*(name for name in names[:-1] if name != crossing), row_tiles, column_tiles]
        schedule.reorder([*outer, rows, columns])
        sharing = self._share(outer, threads)
        schedule.apply(SetKind(columns, LoopKind.VECTOR, width))
        schedule.apply(SetKind(rows, LoopKind.JAM, height))
        self._finish(sharing)
