"""Plans nests with a true dependence, by the independent work that can be found beside it."""

from dataclasses import replace
from functools import partial
from itertools import takewhile

from hybrid.analysis.contractions import rereads_matrix
from hybrid.analysis.places import leaves, loops_on
from hybrid.analysis.regions import tightest_range
from hybrid.errors import ScheduleError
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import accesses, allocated, find, loops_in, own_tensors, touched, variables
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.contractions.blocking import evenly
from hybrid.planning.cpu.lanes import FEWEST_ROWS, plan_rows_in_lanes
from hybrid.planning.cpu.precomputation import crossed_tensors, stage_results
from hybrid.planning.cpu.threads import Sharing, mark_shared, pays, share_out
from hybrid.planning.schedule import PlanNest, Schedule, give_up
from hybrid.transforms.rewrites import Expand, Group, SetKind
from hybrid.transforms.rewrites.regrouping import torn_buffers
from hybrid.transforms.rewrites.search import as_search

_HEAVY_STEP = 16  # cycles
_JAMMED_ROWS = 4  # more would overfill a set of the L1 cache, where rows are a whole number of pages long
_TILE_ROWS, _MOST_TILED_ROWS = 6, 96
_SHORTEST_SCAN = 16  # the processor overlaps shorter ones by itself
_BAND_ROWS = 8
_LONGEST_LAG = 3
_FEWEST_VECTORS = 2


def is_recurrence(schedule: Schedule, loop: ir.For) -> bool:
    return not as_search(loop) and schedule.is_ordered(loop)


class Scans:
    """Plans independent rows that each hold a chain: a loop in which every iteration waits for the one before.

    One chain can use neither the lanes nor the pipelines, so those of several rows run side by side.
    """

    def __init__(self, schedule: Schedule, costs: CpuCosts, plan_any: PlanNest) -> None:
        self._schedule, self._costs, self._plan_any = schedule, costs, plan_any

    def plan(self, name: str, threads: bool) -> None:
        schedule = self._schedule
        loops = schedule.band(name)
        if not loops_in(loops[0].body) or not any(is_recurrence(schedule, loop) for loop in loops_in(loops[:1])):
            give_up("nothing in it waits")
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
        raise ScheduleError("its rows gain nothing side by side")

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
            is_long_and_light = costs.trips(loop) >= _SHORTEST_SCAN and costs.best(loop.body) <= _HEAVY_STEP
            if not (loops_in(loop.body) or (is_long_and_light and is_recurrence(schedule, loop))):
                give_up("it has other work than long chains of light links")
        groups, members = schedule.split(row.name, _JAMMED_ROWS, "group", "row")
        sharing = share_out(schedule, costs, [*outer, groups]) if threads else Sharing([])
        schedule.apply(SetKind(members, LoopKind.JAM, _JAMMED_ROWS))
        mark_shared(schedule, costs, sharing.shared, sharing.cycles)


def _has_register_tile(nest: ir.For) -> bool:
    rows = [loop for loop in loops_in(nest.body) if loop.kind is LoopKind.JAM]
    return any(inner.kind is LoopKind.VECTOR and loops_in(inner.body) for row in rows for inner in loops_in(row.body))


def plan_wavefronts(schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, name: str, threads: bool) -> None:
    """Plans a table whose elements wait for their neighbours on the left and above, as in a dynamic programme.

    A band of rows goes by diagonals, each row a little behind the one above. A diagonal's elements are independent.
    """
    loops = [loop for loop in schedule.band(name) if loops_in(loop.body)]
    chains = [stmt for stmt in loops[-1].body if isinstance(stmt, ir.For)] if loops else []
    if len(chains) != 1 or not all(is_recurrence(schedule, loop) for loop in (loops[-1], *chains)):
        give_up("it is not a table")
    row, chain = loops[-1], chains[0]
    is_heavy = costs.best(chain.body) > _HEAVY_STEP
    rows = max(_BAND_ROWS, costs.lanes(chain.body)) if is_heavy else _BAND_ROWS
    if costs.trips(row) < rows or costs.trips(chain) < 4 * rows or row.var in variables((chain.start, chain.stop)):
        give_up("it is small, or not a rectangle")
    if _branches(chain) and not is_heavy:
        give_up("the branches of several rows would be harder to predict")
    cycles, shared = costs.best(loops[:1]), [loop.name for loop in schedule.leading_parallel(loops[:-1])]
    _, members = schedule.split(row.name, rows, "band", "row")
    if not any(_skews(schedule, members, chain.name, lag) for lag in range(1, _LONGEST_LAG + 1)):
        give_up("a row needs too much of the one above")
    if is_heavy:
        plan_any(members, False)
    else:
        schedule.mark(members, LoopKind.UNROLL, rows)
    mark_shared(schedule, costs, shared if threads and pays(costs, cycles) else [], cycles)


def _branches(chain: ir.For) -> bool:
    arms = [arm for choice in find(chain, ir.Select) for arm in (choice.then, choice.otherwise)]
    return bool(find(chain, ir.If)) or any(buffer.shape for buffer in touched(arms))


def _skews(schedule: Schedule, rows: str, name: str, lag: int) -> bool:
    """What stands before the chain takes the step before its first, and what follows it the step after its last."""
    (nest, place), chain = schedule.find(rows), schedule.loop(name)
    sites, step = [], linear.sub(chain.start, 1)
    for _, path in leaves((nest,)):
        is_link = any(loop.name == name for loop in loops_on(path))
        sites.append((linear.add(linear.mul(nest.var, lag), chain.var if is_link else step), path))
        step = chain.stop if is_link else step
    with schedule.attempt():
        keys, reach = tuple(key for key, _ in sites), tightest_range(place, sites) or give_up("it has no known limits")
        for buffer, _ in torn_buffers(nest, keys):
            schedule.apply(Expand(rows, buffer.name))
        schedule.apply(Group(rows, keys, *reach, 1, schedule.fresh(f"{name}_wave")))
        if is_recurrence(schedule, schedule.loop(rows)):
            give_up("the elements of a wavefront still wait for one another")
        return True
    return False


def peel_lone_iteration(schedule: Schedule, costs: CpuCosts, name: str, threads: bool) -> list[str]:
    """Frees a loop whose iterations are tied by only one of them, which writes an element that the others read.

    In an in-place shortest-path search, every element of a row reads the row's element in the pivot's column.
    Cuts it out of one loop of the perfect nest. Gives the nests that then stand in this one's place.
    """
    for loop in schedule.band(name):
        if loops_in(loop.body):
            is_wanted = threads and pays(costs, costs.best((loop,)) / costs.lanes(loop.body))
        else:
            is_wanted = costs.trips(loop) >= _FEWEST_VECTORS * costs.lanes(loop.body)
        for point in _crossings(loop) if is_wanted else ():
            with schedule.attempt():
                if schedule.is_parallel(loop):
                    break
                lone = schedule.cut(loop.name, point, "lone")
                rest = schedule.cut(lone, linear.add(point, 1), "on")
                if any(schedule.carried(schedule.loop(each)) for each in (loop.name, rest)):
                    give_up("other iterations are tied together too")
                return [name, lone, rest] if loop.name == name else [name]
    return give_up("no one iteration ties a loop together")


def _crossings(loop: ir.For) -> list[ir.Expr]:
    """The values of the loop variable at which a store passes an index that a load keeps to."""
    moving, private = {each.var for each in loops_in((loop,))}, allocated(loop.body)
    uses = [use for use in accesses(loop.body) if use.buffer not in private]
    points = (
        linear.sub(fixed, linear.sub(index, loop.var))
        for store in uses
        for load in uses
        if isinstance(load, ir.Load) and isinstance(store, ir.Store | ir.Update) and load.buffer == store.buffer
        for index, fixed in zip(store.indices, load.indices, strict=True)
        if loop.var in variables(index)
    )
    return [point for point in dict.fromkeys(points) if not (variables(point) & moving or touched(point))]
