"""Makes fewer passes over rows that are too long for a block's registers, since each pass goes to the device's memory.

What one pass would store for the next is computed again. A softmax that is too long for shared memory as well finds
its maximum and its sum in one pass.
"""

from collections.abc import Sequence
from itertools import combinations

from hybrid.analysis.softmax import as_normaliser
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, results_of, variables
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import isolate
from hybrid.planning.gpu.nests import loops_at
from hybrid.planning.gpu.reductions import ELEMENTS, longest_in_registers
from hybrid.planning.schedule import give_up
from hybrid.transforms.rewrites import Substitute
from hybrid.transforms.rewrites.rematerialisation import Rematerialise
from hybrid.transforms.rewrites.softmax import NormaliseInBlocks

_MOST_OPERANDS = 2  # that are read again, in place of one store and one load


def _passes(costs: GpuCosts, free: Sequence[str], shortest: int) -> list[ir.For]:
    body = costs.schedule.loop(free[-1]).body
    return [loop for loop in loops_at(body) if costs.trips(loop) > shortest and not loops_in(loop.body)]


def recompute_rows(costs: GpuCosts, free: Sequence[str], shortest: int) -> None:
    schedule = costs.schedule
    for name in [loop.name for loop in _passes(costs, free, shortest)]:
        for row in (each for each in results_of(schedule.loop(name).body) if each.shape):
            with schedule.attempt():
                loop = schedule.loop(name)
                operands = {load.buffer for load in find(loop, ir.Load) if loop.var in variables(load)} - {row}
                if len(operands) <= _MOST_OPERANDS:
                    schedule.apply(Rematerialise(name, row.name))


def normalise_in_blocks(costs: GpuCosts, free: Sequence[str]) -> list[str]:
    """The blocks of all the rows get a launch of their own. Gives the nests that the free loops become."""
    schedule, gpu = costs.schedule, costs.target
    for stmt in schedule.loop(free[-1]).body:  # the sum may know the maximum by another name
        if isinstance(stmt, ir.Store) and isinstance(stmt.value, ir.Load) and not stmt.indices + stmt.value.indices:
            schedule.tries(Substitute(free[-1], stmt.buffer.name))
    for earlier, later in combinations(_passes(costs, free, longest_in_registers(gpu)), 2):
        if found := as_normaliser(earlier, later):
            row_bytes = costs.trips(later) * sum(load.dtype.size for load in find(found.score, ir.Load) if load.indices)
            is_kept = row_bytes < gpu.shared_bytes and costs.vector_width(later) > 1
            if not is_kept or costs.trips(*map(schedule.loop, free)) < gpu.multiprocessors:
                blocks = schedule.fresh(f"{later.name}_block")
                length = schedule.choices.size(f"scores in {blocks}", ELEMENTS * gpu.block_threads, costs.trips(later))
                schedule.apply(NormaliseInBlocks(later.name, earlier.name, length, blocks))
                return isolate(costs, free, blocks)
    return give_up("it has no softmax that shared memory cannot hold")
