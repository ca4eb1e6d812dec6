"""Frees a loop whose iterations are tied together by only one of them, which writes a cell that the others read.

In an in-place shortest-path search, every cell of a row reads the row's cell in the pivot's column.
"""

from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, loops_in, touched, variables
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.cpu.threads import pays
from hybrid.planning.schedule import Schedule, give_up

_FEWEST_VECTORS = 2


def set_apart(schedule: Schedule, costs: CpuCosts, name: str, threads: bool) -> list[str]:
    """Cuts it out of one loop of the perfect nest, if it can. Gives the nests that then stand in this one's place."""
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
                if not all(_is_free(schedule, each) for each in (loop.name, rest)):
                    give_up("other iterations are tied together too")
                return [name, lone, rest] if loop.name == name else [name]
    return []


def _is_free(schedule: Schedule, name: str) -> bool:
    return not schedule.carried(schedule.loop(name))


def _crossings(loop: ir.For) -> list[ir.Expr]:
    """The values of the counter at which a store passes an index that a load keeps to."""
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
