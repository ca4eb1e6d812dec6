"""Plans a nest whose free loops hold other loops: who takes an iteration, and whether there are iterations enough."""

import math
from collections.abc import Callable

from hybrid.analysis.places import band
from hybrid.ir import nodes as ir
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import in_two_stages, isolate
from hybrid.planning.gpu.long_rows import normalise_in_blocks, recompute_rows
from hybrid.planning.gpu.maps import plan_map
from hybrid.planning.gpu.nests import is_constant, locate, loops_at
from hybrid.planning.gpu.partial_sums import in_groups
from hybrid.planning.gpu.reductions import (
    FEWEST_TERMS,
    block_columns,
    longest_in_registers,
    plan_columns,
    plan_rows,
    row_threads,
    suits_rows,
)
from hybrid.planning.schedule import give_up
from hybrid.transforms.rewrites import Pad

PlanAll = Callable[[list[str]], None]

STEP_LAUNCHES = 8  # a step of a serial loop with less work than this many launches' is quicker within one block


def plan_free_nest(costs: GpuCosts, free: list[str], plan_all: PlanAll) -> None:
    schedule, gpu = costs.schedule, costs.target
    by_rows = suits_rows(costs, [schedule.loop(name) for name in free])
    recompute_rows(costs, free, longest_in_registers(gpu) if by_rows else gpu.thread_bytes)
    with schedule.attempt():
        if by_rows:
            return plan_all(normalise_in_blocks(costs, free))
    for inner in _heavy_sums(costs, free) if not by_rows else ():
        with schedule.attempt():
            parts = math.ceil(gpu.busy_threads / costs.trips(*map(schedule.loop, free)))
            return plan_all(in_two_stages(costs, free, inner.name, parts, 1))
    with schedule.attempt():
        return plan_all(_widened(costs, free, by_rows))
    with schedule.attempt():
        wanted = gpu.busy_threads // (row_threads(costs, free) if by_rows else 1)
        groups, others = in_groups(costs, free, wanted, interleaved=not by_rows)
        (plan_rows if by_rows else plan_map)(costs, groups)
        return plan_all(others)
    with schedule.attempt():
        return plan_rows(costs, free) if by_rows else plan_columns(costs, free)
    return plan_map(costs, free)


def _heavy_sums(costs: GpuCosts, free: list[str]) -> list[ir.For]:
    """Where threads are few, the sums of which each term is work enough for one, as a batch's recurrences are."""
    schedule, gpu = costs.schedule, costs.target
    if costs.trips(*map(schedule.loop, free)) >= gpu.busy_threads:
        return []
    sums = (loop for loop in loops_at(schedule.loop(free[-1]).body) if costs.totals(loop) and costs.is_loose(loop))
    return [loop for loop in sums if costs.work(band(loop)[-1].body) >= 4 * gpu.warp]


def widest_step(costs: GpuCosts, block: ir.Block) -> int:
    """The most threads that a launch could keep busy. Its blocks may accumulate into the same rows."""
    loose = (loop for loop in loops_at(block) if costs.is_loose(loop))
    return max([costs.breadth(block), *(costs.trips(loop) * costs.breadth(loop.body) for loop in loose)])


def _widened(costs: GpuCosts, free: list[str], by_rows: bool) -> list[str]:
    """Where the free loops make too few blocks, a long loop inside them gets a launch of its own. Gives the nests."""
    schedule, gpu = costs.schedule, costs.target
    loops = [schedule.loop(name) for name in free]
    body, count = loops[-1].body, costs.trips(*loops)
    if by_rows:
        wanted = gpu.multiprocessors * gpu.widest_block // row_threads(costs, free)
        shortest, granule = 4 * gpu.launch_work, 4 * gpu.block_threads
    else:
        axis = min(reversed(loops), key=lambda loop: costs.traffic(body, loop.var))
        columns, slices = block_columns(costs, axis)
        count = count // costs.trips(axis) * math.ceil(costs.trips(axis) / columns)
        wanted, shortest, granule = gpu.busy_blocks // 2, 4 * FEWEST_TERMS * slices, slices
    if count >= wanted:
        give_up("there are blocks enough")

    def long_loops() -> list[ir.For]:
        return [loop for loop in loops_at(schedule.loop(free[-1]).body) if widest_step(costs, (loop,)) > shortest]

    for inner in long_loops() if by_rows else ():
        locate(costs, inner.name)
    for inner in long_loops():
        with schedule.attempt():
            parts = min(2 * gpu.busy_blocks // count, costs.breadth((inner,)) * 2 // shortest)
            return in_two_stages(costs, free, inner.name, max(1, parts), granule)
        with schedule.attempt():
            return isolate(costs, free, inner.name)
        if not costs.is_loose(inner) and costs.breadth(inner.body) * count > STEP_LAUNCHES * gpu.launch_work:
            schedule.reorder([inner.name, *free])
            return free[:1]
        if body == (inner,) and not is_constant(inner):  # a triangle is free as the rectangle around it
            schedule.apply(Pad(inner.name))
            return free[:1]
    return give_up("no loop inside is long enough")
