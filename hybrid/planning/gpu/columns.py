"""A reduction whose results are neighbours in memory, and too few to give every thread one.

A block takes a few of the results. Each row of its threads reduces a slice of the terms, into shared memory.
"""

from hybrid.ir import nodes as ir
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.traversal import allocated
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.dividing import factor, isolate, reduction_loops
from hybrid.planning.gpu.memory import fixed_bytes
from hybrid.planning.gpu.nests import in_order_of_reach, launch
from hybrid.planning.gpu.phases import phases
from hybrid.planning.schedule import give_up, outermost_loops

FEWEST_TERMS = 4  # in a slice


def block_columns(costs: GpuCosts, axis: ir.For) -> tuple[int, int]:
    """How many of the loop's iterations a block takes, and into how many slices it cuts their terms."""
    width, gpu = max(1, costs.vector_width(axis)), costs.gpu
    threads = min(gpu.warp, power_of_two_above(-(-costs.trips(axis) // width)))
    return threads * width, gpu.block_threads // threads


def plan_columns(costs: GpuCosts, free: list[str]) -> None:
    schedule, gpu = costs.schedule, costs.gpu
    inside = outermost_loops(schedule.loop(free[-1]).body)
    if len(inside) != 1 or inside[0] not in schedule.loop(free[-1]).body:
        give_up("it is not one reduction")
    if costs.trips(*map(schedule.loop, free)) >= 2 * gpu.busy_threads:
        give_up("there are results enough")
    terms = reduction_loops(costs, inside[0].name)[0]
    *outer, axis = in_order_of_reach(costs, free)
    columns, slices = block_columns(costs, schedule.loop(axis))
    if costs.trips(schedule.loop(terms)) < FEWEST_TERMS * slices:
        give_up("it is too short")
    blocks, tile = schedule.split(axis, columns)
    step = schedule.split_cyclically(terms, slices, f"{terms}_slice", f"{terms}_turn")
    factor(costs, [tile], step.outer)
    isolate(costs, [tile], step.outer)
    if fixed_bytes(allocated(schedule.loop(blocks).body)) > gpu.shared_bytes // 2:
        give_up("its parts do not fit in shared memory")
    launch(schedule, [*outer, blocks], phases(costs, blocks, gpu.block_threads))
