"""Plans nests with a true dependence, by the independent work that can be found beside it."""

from dataclasses import replace
from functools import partial
from itertools import takewhile

from hybrid.analysis.contractions import rereads_matrix
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import loops_in, own_tensors
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.contractions.blocking import evenly
from hybrid.planning.cpu.lanes import FEWEST_ROWS, plan_rows_in_lanes
from hybrid.planning.cpu.precomputation import crossed_tensors, stage_results
from hybrid.planning.cpu.scans import plan_scan
from hybrid.planning.cpu.threads import Sharing, mark_shared, pays, share_out
from hybrid.planning.scans import is_recurrence
from hybrid.planning.schedule import PlanNest, Schedule, give_up
from hybrid.transforms.rewrites import SetKind
from hybrid.transforms.rewrites.softmax import rescaling_once

HEAVY_STEP = 16  # cycles
_JAMMED_ROWS = 4  # more would overfill a set of the L1 cache, where rows are a whole number of pages long
_TILE_ROWS, _MOST_TILED_ROWS = 6, 96
_SHORTEST_SCAN = 16  # the processor overlaps shorter ones by itself


def rescale_once(schedule: Schedule) -> None:
    with schedule.optional("finding a softmax's maximum first"):
        for step in rescaling_once(schedule.program, repairs=True):
            schedule.apply(step)


class Scans:
    """Plans independent rows that each hold a chain: a loop in which every iteration waits for the one before.

    One chain can use neither the lanes nor the pipelines, so those of several rows run side by side.
    A lone chain is regrouped, if it is a scan.
    """

    def __init__(self, schedule: Schedule, costs: CpuCosts, plan_any: PlanNest) -> None:
        self._schedule, self._costs, self._plan_any = schedule, costs, plan_any

    def plan(self, name: str, threads: bool) -> None:
        schedule = self._schedule
        loops = schedule.band(name)
        if not any(is_recurrence(schedule, loop) for loop in loops_in(loops[:1])):
            give_up("nothing in it waits")
        if not loops_in(loops[0].body):
            return plan_scan(schedule, self._costs, self._plan_any, name, threads)
        independent = [loop for loop in loops if schedule.is_parallel(loop)]
        rows = [loop.name for loop in takewhile(lambda loop: not self._is_vector_axis(loop), independent)]
        # A nest that has a contiguous vector axis needs no other.
        in_lanes = partial(plan_rows_in_lanes, schedule, self._costs, self._plan_any)
        rules = (self._in_tiles, in_lanes, self._jammed) if len(rows) == len(independent) else (self._in_tiles,)
        for rule in rules if rows else ():
            with schedule.attempt():
                schedule.reorder([*rows, *(loop.name for loop in loops if loop.name not in rows)])
                row = schedule.loop(rows[-1])
                waits = (is_recurrence(schedule, loop) for loop in loops_in(row.body))
                if self._costs.trips(row) < FEWEST_ROWS or not any(waits):
                    give_up("it has too few rows, or nothing in them waits")
                return rule(rows[:-1], row, threads)
        if len(rows) < len(independent) or loops_in(loops[-1].body) or not is_recurrence(schedule, loops[-1]):
            give_up("its rows gain nothing side by side")
        return self._row_by_row(loops, threads)

    def _row_by_row(self, loops: list[ir.For], threads: bool) -> None:
        schedule, (*outer, chain) = self._schedule, (loop.name for loop in loops)
        rows = self._costs.trips(*(loop for loop in loops if not schedule.is_ordered(loop)))
        if rows >= _JAMMED_ROWS * (self._costs.target.threads if threads else 1):
            give_up("its rows are a better vector axis")
        sharing = share_out(schedule, self._costs, outer) if threads else Sharing(outer)
        plan_scan(schedule, self._costs, self._plan_any, chain, threads and not sharing.shared)
        for name in sharing.unplanned:
            self._plan_any(name, False)
        mark_shared(schedule, self._costs, sharing.shared, sharing.cycles)

    def _is_vector_axis(self, loop: ir.For) -> bool:
        stores = [each for each in self._costs.memory_accesses(loop.body) if not isinstance(each, ir.Load)]
        is_contiguous = any(self._costs.stride(store, loop.var) == 1 for store in stores)
        return is_contiguous and not own_tensors(loop.body) and not crossed_tensors(loop, {loop.var})

    def _in_tiles(self, outer: list[str], row: ir.For, threads: bool) -> None:
        """Where each link multiplies by one matrix, as in a recurrent layer, a group of rows makes a contraction."""
        schedule, costs = self._schedule, self._costs
        chains = [each for each in row.body if isinstance(each, ir.For) and is_recurrence(schedule, each)]
        if len(chains) != 1 or not rereads_matrix(replace(row, body=chains[0].body)):
            give_up("its links reread no matrix")
        tasks = costs.trips(*map(schedule.loop, outer))
        threads = threads and pays(costs, cycles := tasks * costs.best((row,)))
        most = min(_MOST_TILED_ROWS, costs.trips(row) * tasks // (costs.target.threads if threads else 1))
        groups, members = schedule.split(row.name, evenly(costs.trips(row), max(most, _TILE_ROWS)), "group", "row")
        members, chain = schedule.perfect([members, chains[0].name])
        schedule.reorder([chain, members])
        stage_results(schedule, members)
        others = [loop.name for loop in schedule.nests_in(groups) if loop.name != chain]
        for piece in [loop.name for loop in schedule.nests_in(chain)]:
            self._plan_any(piece, False)
        if not _has_register_tile(schedule.loop(chain)):
            give_up("no contraction came to light")
        for piece in others:
            self._plan_any(piece, False)
        if threads:
            mark_shared(schedule, costs, [*outer, groups], cycles)

    def _jammed(self, outer: list[str], row: ir.For, threads: bool) -> None:
        schedule, costs = self._schedule, self._costs
        for loop in loops_in(row.body):
            is_long_and_light = costs.trips(loop) >= _SHORTEST_SCAN and costs.best(loop.body) <= HEAVY_STEP
            if not (loops_in(loop.body) or (is_long_and_light and is_recurrence(schedule, loop))):
                give_up("it has other work than long chains of light links")
        groups, members = schedule.split(row.name, _JAMMED_ROWS, "group", "row")
        sharing = share_out(schedule, costs, [*outer, groups]) if threads else Sharing([])
        schedule.apply(SetKind(members, LoopKind.JAM, _JAMMED_ROWS))
        mark_shared(schedule, costs, sharing.shared, sharing.cycles)


def _has_register_tile(nest: ir.For) -> bool:
    rows = [loop for loop in loops_in(nest.body) if loop.kind is LoopKind.JAM]
    return any(inner.kind is LoopKind.VECTOR and loops_in(inner.body) for row in rows for inner in loops_in(row.body))
