"""A product's operand that is computed on the way, as in `v = f(i, k); for j: y[i, j] += v * w[k, j]`, is stored first.

What is left is a plain contraction.
"""

from itertools import product

from hybrid.analysis.places import loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, operands, touched, variables
from hybrid.schedule.cpu.costs import Costs
from hybrid.schedule.schedule import Schedule, give_up

_MOST_BYTES = 2**24
_LEAST_REUSE = 16  # of each operand


def store_operands(schedule: Schedule, costs: Costs) -> None:
    for stmt, path in statement_paths(schedule.program.body):
        loops = loops_on(path)
        if not (isinstance(stmt, ir.Update) and len(path) == len(loops) > 2 and loops[-1].body == (stmt,)):
            continue
        if names := _loops_to_clear(costs, stmt, loops):
            with schedule.attempt():
                names = schedule.perfect(names)
                if len(schedule.band(names[0])) < len(names):
                    give_up("the operand depends on the product")


def _loops_to_clear(costs: Costs, update: ir.Update, loops: list[ir.For]) -> list[str]:
    """The loops, from some depth inward, that should hold the update alone."""
    scalars = {ir.Allocate(buffer): buffer for buffer in touched(update.value) if not buffer.shape}
    homes = [(depth, scalars[stmt]) for depth, loop in enumerate(loops) for stmt in loop.body if stmt in scalars]
    bounds = [bound for loop in loops for bound in operands(loop)]
    if not homes or any(loop.fixed for loop in loops) or touched(bounds) or touched(update.indices):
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
