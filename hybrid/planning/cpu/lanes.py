"""Runs whole rows side by side, one to a lane, where the loops inside a row give no vectors.

The rows may add to the same elements, as they do for the gradient of whatever they all read. The lanes then combine
their terms, and each task has partial results of its own.
"""

import math
from dataclasses import dataclass

from hybrid.analysis.dependence import Dependence
from hybrid.analysis.effects import parted
from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import access_paths, loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.traversal import (
    accesses,
    allocated,
    find,
    loops_in,
    own_tensors,
    results_of,
    touched,
    variables,
    vars_of,
    written,
)
from hybrid.planning.costs import HORIZONTAL_SUM, CpuCosts
from hybrid.planning.cpu.precomputation import crossed_tensors, turn_crossed
from hybrid.planning.cpu.threads import Sharing, mark_shared, pays, share_out
from hybrid.planning.scans import carry_elements
from hybrid.planning.schedule import PlanNest, Schedule, give_up
from hybrid.transforms.rewrites import Align, Expand, SetKind, Simplify, Stage

FEWEST_ROWS = 4
_TURN_CYCLES = 8  # for each register that is transposed
_MOST_SCRATCH = 8  # times the L2 cache
_LEAST_GAIN = 1.5  # that pays for lanes which share elements
_FURTHER_OUT = 1.2  # the gain for which an outer loop takes the lanes from an inner one


@dataclass(frozen=True)
class _Groups:
    loop: str
    lanes: str
    width: int
    cycles: float  # for all of the groups


def plan_shared_sums(schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, name: str, threads: bool) -> None:
    """Plans a nest whose rows are tied together only by the tensors that they accumulate into."""
    loops = schedule.band(name)
    cycles = costs.best(loops[:1])
    one_by_one = sum(costs.trips(*loops_on(path)) * costs.own(stmt) for stmt, path in statement_paths(loops[:1]))
    if cycles < max(costs.target.launch_cycles, 2 * one_by_one / costs.lanes(loops[0].body)):
        give_up("it is small, or has vectors enough")
    best, least = None, cycles / _LEAST_GAIN
    for depth, row in reversed(list(enumerate(loops))):
        is_long = costs.trips(row) >= max(FEWEST_ROWS, costs.lanes(row.body) // 2)
        if is_long and _shared(schedule, row) and not schedule.is_ordered(row):
            with schedule.attempt():
                tasks = costs.trips(*loops[:depth])
                if (found := tasks * _grouped(schedule, costs, row, tasks, threads).cycles) < least:
                    best, least = depth, found / _FURTHER_OUT
                give_up("this was only a trial")
    if best is None:
        give_up("its rows share no sums, or gain nothing side by side")
    plan_rows_in_lanes(schedule, costs, plan_any, [loop.name for loop in loops[:best]], loops[best], threads)


def plan_rows_in_lanes(
    schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, outer: list[str], row: ir.For, threads: bool
) -> None:
    """`outer` are the loops of the perfect nest around the rows."""
    before, tasks = costs.best((row,)), costs.trips(*map(schedule.loop, outer))
    shares_sums = bool(_shared(schedule, row))
    threads = threads and pays(costs, tasks * before)
    groups = _grouped(schedule, costs, row, tasks, threads)
    if groups.cycles >= before:
        give_up("the copies cost more than the lanes gain")
    copies = [loop.name for loop in schedule.nests_in(groups.loop) if loop.name != groups.lanes]
    schedule.replace_scalars_in(schedule.loop(groups.lanes).body)
    for chain in (loop for loop in loops_in(schedule.loop(groups.lanes).body) if not loops_in(loop.body)):
        carry_elements(schedule, chain.name)
    sharing = Sharing([], [*outer, groups.loop] if threads else [], tasks * groups.cycles)
    if threads and shares_sums:
        sharing = share_out(schedule, costs, sharing.shared)
    schedule.apply(SetKind(groups.lanes, LoopKind.VECTOR, groups.width, atomic=shares_sums))
    for name in (*copies, *sharing.unplanned):
        plan_any(name, False)
    mark_shared(schedule, costs, sharing.shared, sharing.cycles)


def _grouped(schedule: Schedule, costs: CpuCosts, row: ir.For, tasks: int, threads: bool) -> _Groups:
    """A group of rows works on transposed copies of its tensors."""
    machine, shared = costs.target, {each.buffer for each in _shared(schedule, row)}
    width = _width(costs, row, costs.trips(row) * tasks // (machine.threads if threads else 1))
    groups, lanes = schedule.split(row.name, width, "group", "lane")
    _align_lengths(schedule, lanes)
    _stage_own_terms(schedule, lanes, shared)
    turn_crossed(schedule, lanes, {ir.Var(lanes)}, shared)
    turned = sum(map(costs.bytes, own_tensors(schedule.loop(groups).body)))
    for buffer in _tensors(schedule.loop(lanes)):
        schedule.apply(Expand(lanes, buffer.name, len(buffer.shape)))
    scratch = sum(map(costs.bytes, own_tensors(schedule.loop(groups).body)))
    if scratch > _MOST_SCRATCH * machine.l2_bytes:
        give_up("the copies would take too much memory")
    turning = _TURN_CYCLES * turned / machine.vector_bytes * (1 + (scratch > machine.l2_bytes))
    axis = schedule.loop(lanes)
    each = costs.as_vector_axis(axis) + turning + _combining(costs, axis, shared)
    return _Groups(groups, lanes, width, costs.trips(schedule.loop(groups)) * each)


def _tensors(row: ir.For) -> list[ir.Buffer]:
    return [stmt.buffer for stmt in find(row, ir.Allocate) if stmt.buffer.shape]


def _shared(schedule: Schedule, row: ir.For) -> list[Dependence]:
    return [each for each in schedule.carried(row) if not ir.in_register(schedule.program, each.buffer)]


def _width(costs: CpuCosts, row: ir.For, rows_per_thread: int) -> int:
    """Two registers hide one another's latency, if there are rows to spare and their copies stay in cache.

    A division takes four.
    """
    lanes, crossed = costs.lanes(row.body), crossed_tensors(row, {row.var})
    inner, row_bytes = vars_of(loops_in(row.body)), 0
    for each, axis in crossed.items():
        columns = enumerate(zip(*(use.indices for use in accesses(row, each)), strict=True))
        swept = (at for at, column in columns if at != axis and (variables(column) & inner or touched(column)))
        row_bytes += each.dtype.size * math.prod(costs.typical(each.shape[at]) for at in swept)
    row_bytes += sum(map(costs.bytes, _tensors(row)))
    is_roomy = rows_per_thread >= 8 * lanes and 4 * lanes * row_bytes <= costs.target.l2_bytes
    divides = any(map(_waits_for_division, loops_in(row.body)))
    registers = 1 if not is_roomy else 4 if divides and 16 * lanes * row_bytes <= costs.target.l2_bytes else 2
    return power_of_two_below(min(lanes * registers, costs.trips(row), max(rows_per_thread, FEWEST_ROWS)))


def _waits_for_division(loop: ir.For) -> bool:
    links = written(parted(loop.body, results_of(loop.body))[1])
    return any(op.name == "div" and touched(op) & links for op in find(loop, ir.Op))


def _align_lengths(schedule: Schedule, lanes: str) -> None:
    """A loop that reads its own length counts down from it, so the lanes have the same indices if they end together."""
    for loop in loops_in(schedule.loop(lanes).body):
        loop = schedule.loop(loop.name)
        if touched(loop.stop) and varying_in(schedule.loop(lanes)).affects(loop.stop):
            schedule.apply(Align(loop.name, at_end=touched(loop.stop) <= touched(loop.body)))
            schedule.apply(Simplify(loop.name))


def _stage_own_terms(schedule: Schedule, lanes: str, shared: set[ir.Buffer]) -> None:
    """What an inner loop adds to one element of a shared tensor is first summed in a register."""
    for loop in schedule.nests_in(lanes):
        moving, private = {inner.var for inner in loops_in((loop,))}, allocated(loop.body)
        uses = (use for use in accesses(loop.body) if use.buffer in shared and not touched(use.indices) & private)
        for buffer, _ in dict.fromkeys((u.buffer, u.indices) for u in uses if not variables(u.indices) & moving):
            schedule.tries(Stage(loop.name, buffer.name, schedule.fresh(f"{buffer.name}_scalar"), partial=True))


def _combining(costs: CpuCosts, axis: ir.For, shared: set[ir.Buffer]) -> float:
    """Cycles to sum across the lanes, where all of them have the same element."""
    varying = varying_in(axis)
    updates = ((use, path) for use, path in access_paths(axis.body) if use.buffer in shared)
    return HORIZONTAL_SUM * sum(
        costs.trips(*loops_on(path)) for use, path in updates if not varying.affects(use.indices)
    )
