"""Partial results for tensors that many iterations of a nest's free loops accumulate into, as for a gain's gradient.

Atomic updates of one element wait for one another. So each block or thread takes a group of the iterations, and has a
copy of such a tensor. A later launch combines the copies.
"""

import math
from collections.abc import Sequence

from hybrid.analysis.places import access_paths, loops_on
from hybrid.ir import build, linear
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


def in_groups(costs: GpuCosts, free: Sequence[str], wanted: int, interleaved: bool) -> tuple[list[str], list[str]]:
    """Gives free loops of about so many iterations, which share nothing, and the nests that start and combine copies.

    `interleaved` puts the copies of an element side by side, for groups that neighbouring threads will run.
    """
    schedule, loops = costs.schedule, [costs.schedule.loop(name) for name in free]
    sharing = [loop for loop in loops if schedule.carried(loop)]
    apart = [loop for loop in loops if loop not in sharing]
    groups = min(max(2, wanted // costs.trips(*apart)), costs.trips(*sharing))
    crowded = _crowded(costs, free, groups)
    if not crowded or not schedule.choices.whether(f"partial results for {free[-1]}"):
        give_up("atomic updates are quicker")
    groups = schedule.choices.size(f"groups of {free[-1]}", groups, 2 * groups)
    schedule.reorder(nests.names_of(sharing + apart))
    name, turns = nests.collapsed(schedule, nests.names_of(sharing)), []
    # At other sizes than those that were planned for, the copies must still fit.
    each = linear.add(*(linear.product((*buffer.shape, buffer.dtype.size)) for buffer in crowded))
    fitting = build.op("floordiv", ir.Const(costs.target.scratch_bytes), build.op("max", each, build.ONE))
    ways = build.op("max", build.op("min", ir.Const(groups), fitting), build.ONE)
    if ways != linear.extent(schedule.loop(name)):
        step = Split(name, ways, schedule.fresh(f"{name}_group"), schedule.fresh(f"{name}_turn"), By.CYCLE)
        schedule.apply(step)
        name, turns = step.outer, [step.inner]
    schedule.reorder([name, *nests.names_of(apart), *turns])
    others = [schedule.factor(name, each, len(each.shape) if interleaved and not apart else 0)[1] for each in crowded]
    if apart:
        *starts, name = schedule.distribute(name)
        others += starts
    return [name, *nests.names_of(apart)], others


def _crowded(costs: GpuCosts, free: Sequence[str], groups: int) -> list[ir.Buffer]:
    """The tensors whose copies would have no more elements than they get updates, and fit in memory."""
    loops, found, room = [costs.schedule.loop(name) for name in free], [], costs.target.scratch_bytes
    for buffer in shared_tensors(costs, free):
        sites = access_paths(loops[-1].body, buffer)
        moving = ([each for each in loops_on(path) if each.var in variables(use.indices)] for use, path in sites)
        updates = costs.trips(*loops) * max(costs.trips(*each) for each in moving)
        is_steered = any(touched(use.indices) for use, _ in sites)  # data may scatter its updates more thinly
        if not is_steered and groups * costs.bytes(buffer) <= min(room, updates * buffer.dtype.size):
            found.append(buffer)
            room -= groups * costs.bytes(buffer)
    return found


def stage_own_terms(costs: GpuCosts, free: Sequence[str]) -> None:
    """What a loop inside adds to a few elements of a shared tensor, again and again, is first summed privately."""
    schedule = costs.schedule
    for buffer in shared_tensors(costs, free):
        for loop in outermost_loops(schedule.loop(free[-1]).body):
            uses, axes = accesses(loop, buffer), nests.swept_axes((loop,), buffer)
            is_short = math.prod(costs.typical(buffer.shape[axis]) for axis in axes) <= _SHORT_ROW
            if uses and is_short and loop.var not in variables([index for use in uses for index in use.indices]):
                schedule.tries(Stage(loop.name, buffer.name, schedule.fresh(f"{buffer.name}_own"), axes, partial=True))
