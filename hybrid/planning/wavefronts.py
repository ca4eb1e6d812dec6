"""The orders in which many elements of a table do not wait for one another, for both planners."""

from collections.abc import Collection, Sequence

from hybrid.analysis.bounds import least
from hybrid.analysis.places import leaves
from hybrid.analysis.regions import Site, limits
from hybrid.analysis.wavefronts import skewed_columns
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, loops_in, node_count, touched, variables
from hybrid.planning.scans import is_recurrence
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.rewrites import Expand, Group
from hybrid.transforms.rewrites.regrouping import torn_buffers

_MOST_LAG = 3  # tiles, from one band of rows to the next


def in_waves(schedule: Schedule, rows: str, sweeps: Collection[str], lag: int, stem: str) -> Group:
    """Each row runs `lag` columns behind the one above. The loop over rows then goes along one wavefront."""
    waves = _grouped(schedule, rows, skewed_columns(schedule.loop(rows), sweeps, lag), 1, f"{stem}_wave")
    if is_recurrence(schedule, schedule.loop(rows)):
        give_up("the elements of a wavefront still wait for one another")
    return waves


def in_diagonals(
    schedule: Schedule, rows: str, columns: Sequence[Site], tile: tuple[int, int], stem: str
) -> tuple[str, str]:
    """Gives the loop over diagonals of tiles, and that over the tiles of one."""
    across = _grouped(schedule, rows, columns, tile[1], f"{stem}_tile").outer
    down = _grouped(schedule, across, everywhere(schedule, across, ir.Var(rows)), tile[0], f"{stem}_band").outer
    for lag in range(1, _MOST_LAG + 1):  # each band of a slanted table may count its tiles from its own first
        with schedule.attempt():
            diagonal = everywhere(schedule, down, linear.add(linear.mul(ir.Var(down), lag), ir.Var(across)))
            diagonals = _grouped(schedule, down, diagonal, 1, f"{stem}_diagonal").outer
            if not schedule.is_ordered(schedule.loop(down)):
                return diagonals, down
            give_up("it has too little lag")
    return give_up("the tiles of a diagonal still wait for one another")


def everywhere(schedule: Schedule, name: str, key: ir.Expr) -> list[Site]:
    return [(key, path) for _, path in leaves((schedule.loop(name),))]


def _grouped(schedule: Schedule, name: str, sites: Sequence[Site], size: int, outer: str) -> Group:
    nest, place = schedule.find(name)
    keys, (starts, stops) = tuple(key for key, _ in sites), limits(place, sites)
    if not (starts and stops):
        give_up("it has no known limits")
    for buffer, _ in torn_buffers(nest, keys):
        if size > 1 and len(buffer.shape) > 1:
            give_up(f"{buffer.name} would be as large as the table")
        schedule.apply(Expand(name, buffer.name))
    stop = least(place, *stops)

    def looseness(start: ir.Expr) -> tuple[bool, int]:
        is_near = any(isinstance(linear.sub(each, start), ir.Const) for each in stops)
        return not is_near, node_count(start)

    start = min(starts, key=looseness)  # a maximum of several would make every index piecewise
    schedule.apply(step := Group(name, keys, start, stop, size, schedule.fresh(outer)))
    return step


def cut_out_lone_iteration(schedule: Schedule, name: str) -> list[str]:
    """Frees a loop whose iterations are tied by only one of them, which writes an element that the others read.

    In an in-place shortest-path search, every element of a row reads the row's element in the pivot's column.
    Gives the loops over the iterations before it, over it alone, and over those after it.
    """
    loop = schedule.loop(name)
    for point in crossings(loop):
        if schedule.is_parallel(loop):
            break
        with schedule.attempt():
            lone = schedule.cut(name, point, "lone")
            rest = schedule.cut(lone, linear.add(point, 1), "on")
            if any(schedule.carried(schedule.loop(each)) for each in (name, rest)):
                give_up("other iterations are tied together too")
            return [name, lone, rest]
    return give_up("no one iteration ties it together")


def crossings(loop: ir.For) -> list[ir.Expr]:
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
