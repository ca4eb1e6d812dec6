"""A product's operand that is computed on the way, as in `v = f(i, k); for j: y[i, j] += v * w[k, j]`, is stored first.

So is a product's result that is scattered on the way. What is left is a plain contraction.
An operand that is too large to store is left to `row_blocks`, which stores it for a block of rows at a time.
"""

from itertools import product

from hybrid.analysis.contractions import is_contraction
from hybrid.analysis.places import loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, find, operands, touched, variables
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.schedule import Schedule, give_up

_MOST_BYTES = 2**24
_LEAST_REUSE = 16  # of each operand


def store_operands(schedule: Schedule, costs: CpuCosts) -> None:
    for stmt, path in statement_paths(schedule.program.body):
        loops = loops_on(path)
        if not (isinstance(stmt, ir.Update) and len(path) == len(loops) > 2 and loops[-1].body == (stmt,)):
            continue
        if any(loop.fixed or touched(operands(loop)) for loop in loops):
            continue
        if names := _around_operand(costs, stmt, loops) or _around_result(costs, stmt, loops):
            with schedule.attempt():
                names = schedule.perfect(names)
                if len(schedule.band(names[0])) < len(names):
                    give_up("the product cannot be taken out")


def _around_operand(costs: CpuCosts, update: ir.Update, loops: list[ir.For]) -> list[str]:
    """The loops, from some depth inward, that should hold the update alone."""
    scalars = {ir.Allocate(buffer): buffer for buffer in touched(update.value) if not buffer.shape}
    homes = [(depth, scalars[stmt]) for depth, loop in enumerate(loops) for stmt in loop.body if stmt in scalars]
    if not homes or touched(update.indices):
        return []
    end, cell = homes[-1][0] + 1, variables(update.indices)
    size = sum(buffer.dtype.size for _, buffer in homes)
    start = next(at for at in range(end + 1) if size * costs.trips(*loops[at:end]) <= _MOST_BYTES)
    rows, columns = ([loop for loop in part if loop.var in cell] for part in (loops[start:end], loops[end:]))
    uses = [variables(load) for load in find(update.value, ir.Load)]
    shared = {r.name: r for r, c, used in product(rows, columns, uses) if c.var in used and r.var not in used}
    is_summed = any(loop.var not in cell for loop in loops[start:end])
    pays = min(costs.trips(*shared.values()), costs.trips(*columns)) >= _LEAST_REUSE
    return [loop.name for loop in loops[start:]] if is_summed and pays else []


def _around_result(costs: CpuCosts, update: ir.Update, loops: list[ir.For]) -> list[str]:
    """The same for a sum in a scalar, whose iterations only a scatter beside it ties together."""
    *free, summed = loops
    is_scattered = any(touched(other.indices) for other in find(free[-1], ir.Update))
    if not (is_scattered and ir.Allocate(update.buffer) in free[-1].body and costs.trips(summed) >= _LEAST_REUSE):
        return []
    size = sum(map(costs.bytes, allocated(free[-1].body)))
    start = next((at for at in range(len(free)) if size * costs.trips(*free[at:]) <= _MOST_BYTES), len(free))
    long = [loop for loop in free[start:] if costs.trips(loop) >= _LEAST_REUSE]
    return [loop.name for loop in loops[start:]] if is_contraction(update, long) else []
