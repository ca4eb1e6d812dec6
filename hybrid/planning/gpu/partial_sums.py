"""Partial results for tensors that many iterations of a nest's free loops accumulate into, as for a gain's gradient.

Atomic updates of one element wait for one another. So each block or thread takes a group of the iterations, and has a
copy of such a tensor. A later launch combines the copies.
"""

import math
from collections.abc import Sequence

from hybrid.analysis.places import access_paths, loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, touched, variables
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.schedule import give_up, outermost_loops
from hybrid.transforms.rewrites import By, Split, Stage

_SHORT_ROW = 16  # elements


def shared_tensors(costs: GpuCosts, free: Sequence[str]) -> list[ir.Buffer]:
    """Those that several iterations accumulate into."""
    schedule = costs.schedule
    return list({each.buffer: None for name in free for each in schedule.carried(schedule.loop(name))})


def in_groups(costs: GpuCosts, free: Sequence[str], groups: int, interleaved: bool) -> tuple[str, list[str]]:
    """Gives the loop over at most so many groups, and the nests that combine their results.

    `interleaved` puts the copies of an element side by side, for groups that neighbouring threads will run.
    """
    schedule, loops = costs.schedule, [costs.schedule.loop(name) for name in free]
    groups, crowded, room = min(groups, costs.trips(*loops)), [], costs.target.scratch_bytes
    for buffer in shared_tensors(costs, free):
        sites = access_paths(loops[:1], buffer)
        reached = max(
            costs.trips(*(each for each in loops_on(path)[len(free) :] if each.var in variables(use.indices)))
            for use, path in sites
        )
        is_crowded = costs.trips(*loops) * reached >= groups * math.prod(map(costs.typical, buffer.shape))
        is_steered = any(touched(use.indices) for use, _ in sites)  # data may scatter its updates more thinly
        if is_crowded and not is_steered and groups * costs.bytes(buffer) <= room:
            crowded.append(buffer)
            room -= groups * costs.bytes(buffer)
    if not crowded:
        give_up("no tensor gets so many updates")
    if not schedule.choices.whether(f"partial results for {free[-1]}"):
        give_up("atomic updates are quicker")
    groups = schedule.choices.size(f"groups of {free[-1]}", groups, 2 * groups)
    name = nests.collapsed(schedule, free)
    if groups < costs.trips(*loops) or not nests.is_constant(schedule.loop(name)):
        step = Split(name, groups, schedule.fresh(f"{name}_group"), schedule.fresh(f"{name}_turn"), By.CYCLE)
        schedule.apply(step)
        name = step.outer
    combiners = []
    for buffer in crowded:
        with schedule.attempt():
            combiners.append(schedule.factor(name, buffer, len(buffer.shape) if interleaved else 0)[1])
    return (name, combiners) if combiners else give_up("its tensors cannot be taken in parts")


def stage_own_terms(costs: GpuCosts, free: Sequence[str]) -> None:
    """What a loop inside adds to a few elements of a shared tensor, again and again, is first summed privately."""
    schedule = costs.schedule
    for buffer in shared_tensors(costs, free):
        for loop in outermost_loops(schedule.loop(free[-1]).body):
            uses, axes = accesses(loop, buffer), nests.swept_axes((loop,), buffer)
            is_short = math.prod(costs.typical(buffer.shape[axis]) for axis in axes) <= _SHORT_ROW
            if uses and is_short and loop.var not in variables([index for use in uses for index in use.indices]):
                schedule.tries(Stage(loop.name, buffer.name, schedule.fresh(f"{buffer.name}_own"), axes, partial=True))
