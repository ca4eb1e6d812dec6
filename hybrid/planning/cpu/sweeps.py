"""Takes each row through all of the sweeps along it, as in a tridiagonal solve that is written with whole slices.

    for k: c[:, k] = f(c[:, k - 1])         for i:
    for k: y[:, -k] = g(c[:, -k])               for k: c[k] = f(c[k - 1])
                                                for k: y[i, -k] = g(c[-k])

What one sweep leaves for the next is then one row long, and stays in cache.
"""

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.analysis.places import band
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, node_count, touched, vars_of, written
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.lanes import FEWEST_ROWS
from hybrid.planning.fusion.profitability import LARGEST_NEST
from hybrid.planning.schedule import Schedule, give_up, is_scheduled
from hybrid.planning.targets import PAGE
from hybrid.transforms.rewrites import Fuse, Shrink, Substitute

_LARGE = 4  # times the L2 caches
_STRIP_BYTES = 256  # of L2 for each step, where a group of rows is a cache line of each of a few tensors


def join_sweeps(schedule: Schedule, costs: CpuCosts) -> None:
    for name in [loop.name for loop in loops_in(schedule.program.body) if _may_sweep(costs, loop)]:
        with schedule.optional(f"joining the sweeps around {name}"):
            while _joined(schedule, costs, name):
                pass


def _may_sweep(costs: CpuCosts, loop: ir.For) -> bool:
    """Whether it fills a temporary a slice at a time, and the slice is scattered, or the whole is out of cache."""
    inside = [stmt for stmt in loop.body if loops_in((stmt,))]
    if len(inside) != 1 or not isinstance(inside[0], ir.For) or is_scheduled(loop) or costs.trips(loop) < FEWEST_ROWS:
        return False
    rows, machine, outputs = band(inside[0]), costs.target, costs.schedule.program.outputs
    if loops_in(rows[-1].body):
        return False
    for store in find(rows[-1].body, ir.Store):
        along, across = (abs(costs.stride(store, each.var) or 0) for each in (loop, rows[0]))
        if along and across and store.buffer not in outputs:
            is_large = costs.bytes(store.buffer) > _LARGE * machine.l2_bytes * machine.threads
            has_strips = costs.trips(loop) * _STRIP_BYTES <= machine.l2_bytes and along * store.buffer.dtype.size % PAGE
            if (along == 1 and across > SHUFFLED_STRIDE) or (len(rows) == across == 1 and is_large and has_strips):
                return True
    return False


def _joined(schedule: Schedule, costs: CpuCosts, name: str) -> bool:
    """Moves one loop over rows out of the sweep, and fuses it with its neighbours."""
    with schedule.attempt():
        if not (_may_sweep(costs, schedule.loop(name)) and schedule.is_ordered(schedule.loop(name))):
            give_up("it is no sweep")
        row = _rows_of(schedule, name)[0].name
        schedule.reorder([row, name])
        while fused := _with_neighbour(schedule, row, earlier=True) or _with_neighbour(schedule, row, earlier=False):
            row = fused
        uses = touched(schedule.loop(row))
        own = [each.buffer for each in schedule.neighbours(row)[0] if isinstance(each, ir.Allocate)]
        if not [each for each in own if each.shape and each in uses and schedule.tries(Shrink(row, each.name))]:
            give_up("no tensor gets smaller")
        return True
    return False


def _rows_of(schedule: Schedule, name: str) -> list[ir.For]:
    """The independent loops of a map, or of a sweep, once the scalars that stand between its loops are written out."""
    if loops_in(body := schedule.loop(name).body):
        for scalar in [stmt.buffer for stmt in body if isinstance(stmt, ir.Allocate) and not stmt.buffer.shape]:
            schedule.apply(Substitute(name, scalar.name))
    loops = schedule.band(name)
    rows = loops[schedule.is_ordered(loops[0]) :]
    if not rows or loops_in(loops[-1].body) or not all(map(schedule.is_parallel, rows)):
        give_up("it is neither a map nor a sweep")
    return rows


def _with_neighbour(schedule: Schedule, name: str, earlier: bool) -> str | None:
    """Gives the name of the fused loop."""
    row, (before, after) = schedule.loop(name), schedule.neighbours(name)
    other = next((stmt for stmt in (before[::-1] if earlier else after) if isinstance(stmt, ir.For)), None)
    if not other or is_scheduled(other) or node_count((row, other)) > LARGEST_NEST:
        return None
    passed = written((other,)) & touched(row) | touched(other) & written((row,))
    for twin in (each for each in loops_in((other,)) if passed and (each.start, each.stop) == (row.start, row.stop)):
        with schedule.attempt():
            if twin.var not in vars_of(_rows_of(schedule, other.name)):
                give_up("it is not over rows")
            schedule.reorder([twin.name, *(loop.name for loop in schedule.band(other.name) if loop.name != twin.name)])
            schedule.apply(step := Fuse(name, twin.name) if earlier else Fuse(twin.name, name))
            if not schedule.is_parallel(schedule.loop(step.loop)):
                give_up("a row needs another's results")
            return step.loop
    return None
