"""Plans a stencil that steps through time, so that rows take several steps while they are in one core's cache."""

import math

from hybrid.analysis.stencils import Skew, row_axes, skew_of, sweeps_of
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, loops_in, touched, variables, vars_of
from hybrid.planning.costs import CpuCosts, share_of
from hybrid.planning.cpu.locality import ROWS
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.schedule import PlanNest, Schedule, give_up, is_scheduled, outermost_loops
from hybrid.transforms.rewrites.time_tiling import TileInTime

_FEWEST_STEPS, _USEFUL_STEPS, _MOST_STEPS = 3, 8, 256  # in a tile
_FEWEST_ROWS = 16  # for each thread
_TILES_PER_THREAD = 4


def stepped_loops(schedule: Schedule) -> list[str]:
    """The loops of each time step that may come to be tiled."""
    return [loop.name for loop in loops_in([each for each in loops_in(schedule.program.body) if _skew(schedule, each)])]


def _skew(schedule: Schedule, loop: ir.For) -> Skew | None:
    sweeps = sweeps_of(loop) if loops_in(loop.body) and not is_scheduled(loop) else None
    skew = sweeps and skew_of(schedule.find(loop.name)[1], loop, sweeps)
    return skew if skew and skew.period and schedule.is_ordered(loop) else None


def plan_time_steps(schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, name: str, threads: bool) -> None:
    band = schedule.band(name)
    batch = schedule.leading_parallel(band[:-1]) if any(map(sweeps_of, band)) else give_up("it has no sweeps")
    name = band[len(batch)].name
    _part_boundaries(schedule, name)
    loop = schedule.loop(name)
    period = (_skew(schedule, loop) or give_up("it does not step through time")).period
    rows = max(costs.typical(grid.shape[axis]) for grid, axis in row_axes(sweeps_of(loop) or []).items())
    if 2 * max(map(costs.trips, schedule.nests_in(name))) < rows:
        give_up("it sweeps only a corner of its grid")
    size, cycles, machine = _bytes_in_a_step(costs, loop), costs.best(loop.body), costs.target
    is_shared = threads and costs.trips(*batch) < machine.threads and pays(costs, cycles * _USEFUL_STEPS)
    workers = machine.threads if is_shared else 1
    if rows < _FEWEST_ROWS * workers or not (is_shared or size > machine.l2_bytes):
        give_up("it is small")
    # A wave's rows should stay in the second cache. Where too few fit there, the last is still better than memory.
    near, far = (cache * rows // (2 * size * period) for cache in (machine.l2_bytes, machine.l3_bytes))
    most = costs.trips(loop) if isinstance(linear.extent(loop), ir.Const) else _MOST_STEPS
    steps = min(max(near, min(far, _USEFUL_STEPS)), most, _MOST_STEPS, rows // (2 * period * workers))
    if steps < _FEWEST_STEPS:
        give_up("too few of its steps fit in the cache")
    _, name = schedule.split(name, steps)
    tiles = workers * min(_TILES_PER_THREAD, rows // (2 * period * steps * workers)) if is_shared else 1
    strip = ROWS * max(1, machine.l1_bytes * rows // (2 * size * ROWS))
    strips = math.ceil(rows / tiles / schedule.choices.size(f"rows in a strip of {name}", strip, rows))
    skew = _skew(schedule, schedule.loop(name)) or give_up("its rows move")
    loops = (schedule.fresh(f"{name}_{part}") for part in ("phase", "tile", "wave"))
    schedule.apply(step := TileInTime(name, skew, share_of(math.ceil(rows / tiles), strips, ROWS), strips, *loops))
    for sweep in schedule.nests_in(name):
        plan_any(sweep.name, False)
    if is_shared and not schedule.mark(step.tile, ir.LoopKind.PARALLEL):
        give_up("its tiles cannot run on threads")
    if threads and not is_shared and pays(costs, total := cycles * steps * costs.trips(*batch)):
        mark_shared(schedule, costs, [each.name for each in batch], total)


def _bytes_in_a_step(costs: CpuCosts, loop: ir.For) -> int:
    inner, total = vars_of(loops_in(loop.body)), 0
    for buffer in touched(loop) - allocated(outermost_loops(loop.body)):
        columns = zip(*(use.indices for use in accesses(loop, buffer)), strict=True)
        extents = zip(buffer.shape, columns, strict=True)
        counts = (costs.typical(n) if variables(each) & inner else len(set(each)) for n, each in extents)
        total += buffer.dtype.size * math.prod(counts)
    return total


def _part_boundaries(schedule: Schedule, name: str) -> None:
    """Fusion may have put the updates of the first and the last row in one loop."""
    loop = schedule.loop(name)
    axes = row_axes(sweeps_of(loop) or [])
    for nest in outermost_loops(loop.body):
        stores = [stmt for stmt in nest.body if isinstance(stmt, ir.Store) and stmt.buffer in axes]
        rows = list({store.indices[axes[store.buffer]] for store in stores})
        if len(rows) > 1 and nest.var not in variables(rows):
            schedule.distribute(nest.name, lambda before, after: True)
