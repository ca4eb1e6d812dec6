"""Plans tables whose elements wait for one another, by finding an order in which many of them do not."""

from hybrid.analysis.places import leaves, loops_on
from hybrid.analysis.regions import tightest_range
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import accesses, allocated, find, loops_in, touched, variables
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.recurrences import HEAVY_STEP, is_recurrence
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.schedule import PlanNest, Schedule, give_up
from hybrid.transforms.rewrites import Expand, Group
from hybrid.transforms.rewrites.regrouping import torn_buffers

_BAND_ROWS = 8
_LONGEST_LAG = 3
_FEWEST_VECTORS = 2


def plan_wavefronts(schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, name: str, threads: bool) -> None:
    """Plans a table whose elements wait for their neighbours on the left and above, as in a dynamic programme.

    A band of rows goes by diagonals, each row a little behind the one above. A diagonal's elements are independent.
    """
    loops = [loop for loop in schedule.band(name) if loops_in(loop.body)]
    chains = [stmt for stmt in loops[-1].body if isinstance(stmt, ir.For)] if loops else []
    if len(chains) != 1 or not all(is_recurrence(schedule, loop) for loop in (loops[-1], *chains)):
        give_up("it is not a table")
    row, chain = loops[-1], chains[0]
    is_heavy = costs.best(chain.body) > HEAVY_STEP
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
