"""Plans independent rows that each hold a chain: a loop in which every iteration waits for the one before.

One chain can use neither the lanes nor the pipelines, so those of several rows run side by side.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from hybrid.analysis.contractions import rereads_matrix
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.traversal import loops_in, own_tensors
from hybrid.planning.cpu.contractions.blocking import evenly
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.cpu.recurrences.crossing import crossed_tensors, mirror_results, turn_crossed
from hybrid.planning.cpu.threads import Sharing, mark_shared, pays, share_out
from hybrid.planning.schedule import Schedule, give_up, outermost_loops
from hybrid.transforms.rewrites import Expand, SetKind
from hybrid.transforms.rewrites.search import as_search

HEAVY_LINK = 16  # cycles
_FEWEST_ROWS = 4
_JAMMED_ROWS = 4  # more would overfill a set of the L1 cache, where rows are a whole number of pages long
_TILE_ROWS, _MOST_TILED_ROWS = 6, 96
_SHORTEST_CHAIN = 16  # the processor overlaps shorter ones by itself
_TURN_CYCLES = 8  # for each register that is transposed
_MOST_SCRATCH = 8  # times the L2 cache

PlanNest = Callable[[str, bool], None]


def is_chain(schedule: Schedule, loop: ir.For) -> bool:
    return not as_search(loop) and any(dependence.reducer is None for dependence in schedule.carried(loop))


class Chains:
    def __init__(self, schedule: Schedule, costs: CpuCosts, plan_any: PlanNest) -> None:
        self._schedule, self._costs, self._plan_any = schedule, costs, plan_any

    def plan(self, name: str, threads: bool) -> bool:
        """Gives whether the nest is now planned."""
        schedule = self._schedule
        loops = schedule.band(name)
        if not loops_in(loops[0].body) or not any(is_chain(schedule, loop) for loop in loops_in(loops[:1])):
            return False
        independent = [loop for loop in loops if schedule.is_parallel(loop)]
        rows = [loop.name for loop in takewhile(lambda loop: not self._is_vector_axis(loop), independent)]
        # A nest that has a contiguous vector axis needs no other.
        rules = (self._in_tiles, self._in_lanes, self._jammed) if len(rows) == len(independent) else (self._in_tiles,)
        for rule in rules if rows else ():
            with schedule.attempt():
                schedule.reorder([*rows, *(loop.name for loop in loops if loop.name not in rows)])
                row = schedule.loop(rows[-1])
                if self._costs.trips(row) < _FEWEST_ROWS or not any(is_chain(schedule, c) for c in loops_in(row.body)):
                    give_up("it has too few rows, or nothing in them waits")
                rule(rows[:-1], row, threads)
                return True
        return False

    def _is_vector_axis(self, loop: ir.For) -> bool:
        stores = [each for each in self._costs.memory_accesses(loop.body) if not isinstance(each, ir.Load)]
        is_contiguous = any(self._costs.stride(store, loop.var) == 1 for store in stores)
        return is_contiguous and not _own_tensors(loop) and not crossed_tensors(loop, {loop.var})

    def _in_tiles(self, outer: list[str], row: ir.For, threads: bool) -> None:
        """Where each link multiplies by one matrix, as in a recurrent layer, a group of rows makes a contraction."""
        schedule, costs = self._schedule, self._costs
        chains = [each for each in row.body if isinstance(each, ir.For) and is_chain(schedule, each)]
        if len(chains) != 1 or not rereads_matrix(replace(row, body=chains[0].body)):
            give_up("its links reread no matrix")
        tasks = costs.trips(*map(schedule.loop, outer))
        threads = threads and pays(costs, cycles := tasks * costs.best((row,)))
        most = min(_MOST_TILED_ROWS, costs.trips(row) * tasks // (costs.machine.threads if threads else 1))
        groups, members = schedule.split(row.name, evenly(costs.trips(row), max(most, _TILE_ROWS)), "group", "row")
        members, chain = schedule.perfect([members, chains[0].name])
        schedule.reorder([chain, members])
        mirror_results(schedule, members)
        others = [loop.name for loop in outermost_loops(schedule.loop(groups).body) if loop.name != chain]
        for piece in [loop.name for loop in outermost_loops(schedule.loop(chain).body)]:
            self._plan_any(piece, False)
        if not _has_register_tile(schedule.loop(chain)):
            give_up("no contraction came to light")
        for piece in others:
            self._plan_any(piece, False)
        if threads:
            mark_shared(schedule, costs, [*outer, groups], cycles)

    def _in_lanes(self, outer: list[str], row: ir.For, threads: bool) -> None:
        """A group of rows works on transposed copies of its tensors."""
        schedule, costs, machine = self._schedule, self._costs, self._costs.machine
        before, tasks = costs.best((row,)), costs.trips(*map(schedule.loop, outer))
        threads = threads and pays(costs, tasks * before)
        width = self._width(row, costs.trips(row) * tasks // (machine.threads if threads else 1))
        groups, members = schedule.split(row.name, width, "group", "lane")
        turn_crossed(schedule, members, {ir.Var(members)})
        turned = sum(map(costs.bytes, _own_tensors(schedule.loop(groups))))
        for buffer in _own_tensors(schedule.loop(members)):
            schedule.apply(Expand(members, buffer.name, len(buffer.shape)))
        scratch = sum(map(costs.bytes, _own_tensors(schedule.loop(groups))))
        turning = _TURN_CYCLES * turned / machine.vector_bytes * (1 + (scratch > machine.l2_bytes))
        after = costs.trips(schedule.loop(groups)) * (costs.as_vector_axis(schedule.loop(members)) + turning)
        if after >= before or scratch > _MOST_SCRATCH * machine.l2_bytes:
            give_up("the copies cost more than the lanes gain")
        copies = [loop.name for loop in outermost_loops(schedule.loop(groups).body) if loop.name != members]
        for inner in loops_in(schedule.loop(members).body):
            schedule.hold_cells(inner.name)
        schedule.apply(SetKind(members, LoopKind.VECTOR, width))
        for copy in copies:
            self._plan_any(copy, False)
        mark_shared(schedule, costs, [*outer, groups] if threads else [], tasks * after)

    def _width(self, row: ir.For, rows_per_thread: int) -> int:
        """Two registers hide one another's latency, if there are rows to spare and their copies stay in cache."""
        costs = self._costs
        lanes, crossed = costs.lanes(row.body), crossed_tensors(row, {row.var})
        row_bytes = sum(
            costs.bytes(buffer) // max(1, costs.typical(buffer.shape[crossed[buffer]])) for buffer in crossed
        )
        row_bytes += sum(map(costs.bytes, _own_tensors(row)))
        is_roomy = rows_per_thread >= 8 * lanes and 4 * lanes * row_bytes <= costs.machine.l2_bytes
        return power_of_two_below(min(lanes * (1 + is_roomy), costs.trips(row), max(rows_per_thread, _FEWEST_ROWS)))

    def _jammed(self, outer: list[str], row: ir.For, threads: bool) -> None:
        schedule, costs = self._schedule, self._costs
        for loop in loops_in(row.body):
            is_long_and_light = costs.trips(loop) >= _SHORTEST_CHAIN and costs.best(loop.body) <= HEAVY_LINK
            if not (loops_in(loop.body) or (is_long_and_light and is_chain(schedule, loop))):
                give_up("it has other work than long chains of light links")
        groups, members = schedule.split(row.name, _JAMMED_ROWS, "group", "row")
        sharing = share_out(schedule, costs, [*outer, groups]) if threads else Sharing([])
        schedule.apply(SetKind(members, LoopKind.JAM, _JAMMED_ROWS))
        mark_shared(schedule, costs, sharing.shared, sharing.cycles)


def _own_tensors(loop: ir.For) -> list[ir.Buffer]:
    return own_tensors(loop.body)


def _has_register_tile(nest: ir.For) -> bool:
    rows = [loop for loop in loops_in(nest.body) if loop.kind is LoopKind.JAM]
    return any(inner.kind is LoopKind.VECTOR and loops_in(inner.body) for row in rows for inner in loops_in(row.body))
