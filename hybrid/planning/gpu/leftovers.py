"""Whatever no grid has taken runs in a single block: scalars, small nests, and control that depends on data.

Neighbouring statements share that block, since a barrier between them costs far less than a launch.
"""

from collections.abc import Iterator

from hybrid.analysis.places import Guard
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.traversal import blocks, loops_in, statements
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.directed import follow_threads, is_directed
from hybrid.planning.gpu.memory import evict
from hybrid.planning.gpu.nests import launch
from hybrid.planning.gpu.phases import phases
from hybrid.planning.gpu.rows import row_length, shuffle_bytes
from hybrid.transforms.rewrites import Enclose
from hybrid.transforms.rewrites.kinds import runs_on_host


def plan_leftovers(costs: GpuCosts) -> None:
    while run := next(_unlaunched(costs.schedule.program.body), None):
        _plan_one_block(costs, *run)


def _unlaunched(block: ir.Block, number: int = 0) -> Iterator[tuple[int, int]]:
    """The runs of statements that are neither launches nor the host's: the number of the first, and how many."""
    first = length = 0
    for stmt in block:
        holds_launch = any(loop.kind is LoopKind.BLOCK for loop in loops_in((stmt,)))
        on_host = isinstance(stmt, ir.Allocate) or (isinstance(stmt, ir.Assert) and runs_on_host(Guard(stmt.condition)))
        if holds_launch and length:
            break
        if holds_launch and not (isinstance(stmt, ir.For) and stmt.kind is LoopKind.BLOCK):
            inner_number = number + 1
            for inner in blocks(stmt):
                yield from _unlaunched(inner, inner_number)
                inner_number += len(list(statements(inner)))
        elif not holds_launch and (length or not on_host):
            first, length = first if length else number, length + 1
        number += len(list(statements((stmt,))))
    if length:
        yield first, length


def _plan_one_block(costs: GpuCosts, first: int, length: int) -> None:
    """Its threads share what they can. Failing that, one thread does everything."""
    schedule, gpu = costs.schedule, costs.gpu
    name = schedule.fresh("block")
    schedule.apply(Enclose(name, first, length))
    if is_directed(schedule.loop(name)):
        with schedule.attempt():
            return follow_threads(costs, [name])
    with schedule.attempt():
        grid = evict(costs, [name], gpu.shared_bytes - shuffle_bytes(costs, name), interleaved=False)
        threads = min(gpu.widest_block, power_of_two_above(row_length(costs, schedule.loop(grid[0]).body)))
        return launch(schedule, grid, phases(costs, grid[0], threads) if threads > 1 else [])
    return launch(schedule, evict(costs, [name], 0, interleaved=False), [])
