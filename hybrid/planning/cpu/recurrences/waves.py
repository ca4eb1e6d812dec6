"""Plans a table whose cells wait for their neighbours on the left and above, as in a dynamic programme.

A band of rows goes by diagonals, each row a little behind the one above. The cells of a diagonal are independent.
"""

from hybrid.analysis.limits import tightest_range
from hybrid.analysis.places import leaves, loops_on
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find, loops_in, touched, variables
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.cpu.recurrences.chains import HEAVY_LINK, PlanNest, is_chain
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.rewrites import Expand, Group
from hybrid.transforms.rewrites.regrouping import torn_buffers

_BAND_ROWS = 8
_LONGEST_LAG = 3


def plan_waves(schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, name: str, threads: bool) -> bool:
    """Gives whether the nest ends in such a table. If so it is now planned."""
    with schedule.attempt():
        _plan(schedule, costs, plan_any, name, threads)
        return True
    return False


def _plan(schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, name: str, threads: bool) -> None:
    loops = [loop for loop in schedule.band(name) if loops_in(loop.body)]
    chains = [stmt for stmt in loops[-1].body if isinstance(stmt, ir.For)] if loops else []
    if len(chains) != 1 or not (is_chain(schedule, row := loops[-1]) and is_chain(schedule, chain := chains[0])):
        give_up("it is not a table")
    is_heavy = costs.best(chain.body) > HEAVY_LINK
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
        if is_chain(schedule, schedule.loop(rows)):
            give_up("the cells of a wave still wait for one another")
        return True
    return False
