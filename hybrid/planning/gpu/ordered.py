"""Plans a nest whose outer loops have to run in order, by the rule that finds the most independent work in it."""

import math
from collections.abc import Callable
from itertools import takewhile

from hybrid.analysis.places import Guard, access_paths, loops_on
from hybrid.analysis.scans import carried_scalars, scans_of
from hybrid.errors import ScheduleError
from hybrid.ir import linear
from hybrid.ir.traversal import bounds_of, jumps, loops_in, touched, variables
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.closures import plan_closure, untie
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.factorisations import plan_factorisation
from hybrid.planning.gpu.free_nests import PlanAll
from hybrid.planning.gpu.lengths import plan_ragged_batch
from hybrid.planning.gpu.wavefronts import plan_wavefronts, tables_in
from hybrid.planning.schedule import give_up
from hybrid.planning.wavefronts import crossings
from hybrid.transforms.rewrites import Rectify, Sink
from hybrid.transforms.rewrites.early_exit import MaskExits
from hybrid.transforms.rewrites.kinds import runs_on_host
from hybrid.transforms.rewrites.last_writers import LocateLast
from hybrid.transforms.rewrites.scans import Isolate

_Rule = Callable[[GpuCosts, str, PlanAll], None]

_SPARSEST = 64  # elements of a tensor, for each that is stored
_WIDE_STEP = 64  # launches' worth of work, that pays for several launches in place of one block
_FEWEST_STEPS = 16  # that a loop is taken to run before its break


def plan_ordered(costs: GpuCosts, name: str, plan_all: PlanAll) -> None:
    rules: list[_Rule] = [_steps_with_exits, plan_factorisation, plan_closure, _lone_iterations, _tables]
    rules += plan_ragged_batch, _shrinking_steps, _scattered_stores
    for rule in rules if loops_in(costs.schedule.loop(name).body) else [_scattered_stores]:
        with costs.schedule.attempt():
            return rule(costs, name, plan_all)
    raise ScheduleError("nothing in it waits, or no rule suits it")


def _steps_with_exits(costs: GpuCosts, name: str, plan_all: PlanAll) -> None:
    """The host cannot see a break. So it launches every step, and the threads of those after the break do nothing."""
    schedule, loop = costs.schedule, costs.schedule.loop(name)
    if not jumps(loop.body):
        give_up("it has no break")
    schedule.apply(MaskExits(name, schedule.fresh(f"{name}_done")))
    steps = nests.names_of(schedule.nests_in(name))
    for each in steps:
        if touched(bounds_of(loops_in((schedule.loop(each),)))):
            schedule.tries(Rectify(each, by_data=True))
        while isinstance(schedule.find(each)[1].path[-1], Guard):
            schedule.apply(Sink(each))
    body, launch = schedule.loop(name).body, costs.target.launch_work
    if costs.breadth(body) < _WIDE_STEP * launch or costs.trips(loop) * launch > _FEWEST_STEPS * costs.work(body):
        give_up("its steps are better left in one block")
    return plan_all(steps)


def _lone_iterations(costs: GpuCosts, name: str, plan_all: PlanAll) -> None:
    """A closure that is small, or one of a batch, goes a pivot at a time."""
    schedule = costs.schedule
    for loop in loops_in(schedule.loop(name).body):
        is_matrix = len(sides := schedule.band(loop.name)) == 2 and costs.trips(*sides) >= costs.target.block_threads
        if is_matrix and crossings(loop) and untie(schedule, loop.name):
            return plan_all([name])
    raise ScheduleError("no one iteration ties a nest together")


def _tables(costs: GpuCosts, name: str, plan_all: PlanAll) -> None:
    """One table, a batch of them, or one that the host sweeps again and again."""
    schedule, loop = costs.schedule, costs.schedule.loop(name)
    batch = list(takewhile(costs.is_loose, schedule.band(name)))
    if not batch and runs_on_host(loop) and any(tables_in(costs, loop.body)):
        return plan_all(nests.names_of(nests.loops_at(loop.body)))
    return plan_wavefronts(costs, nests.names_of(batch), batch[-1].body if batch else (loop,), plan_all)


def _shrinking_steps(costs: GpuCosts, name: str, plan_all: PlanAll) -> None:
    """Each step changes the elements after its own, as a box that is kept suppresses the later ones that it overlaps.

    A block of steps first goes through its own elements, in one block of threads. Each later element then has a thread,
    which takes it through all of those steps.
    """
    schedule, gpu = costs.schedule, costs.target
    steps, inside = schedule.loop(name), schedule.nests_in(name)
    if len(inside) != 1 or steps.var not in variables(inside[0].start) or steps.var in variables(inside[0].stop):
        give_up("its steps do not shrink")
    if costs.trips(steps) < 2 * gpu.block_threads or not schedule.is_ordered(steps) or schedule.carried(inside[0]):
        give_up("it is short, or its elements wait for one another")
    if costs.breadth(inside[0].body) >= gpu.warp:
        give_up("each step is wide enough for a launch")
    if inside[0] not in steps.body:
        schedule.apply(Sink(inside[0].name))
    blocks, own = schedule.split(name, gpu.block_threads, "block", "step")
    size = costs.trips(schedule.loop(own))
    later = schedule.cut(inside[0].name, linear.add(steps.start, linear.mul(schedule.loop(blocks).var, size), size))
    return plan_all(schedule.perfect([own, later])[:1])


def _scattered_stores(costs: GpuCosts, name: str, plan_all: PlanAll) -> None:
    """Only stores to elements that data chooses tie the loop together, as in a permutation or a sparse softmax.

    Where a running count chooses them, as in a compaction, that scan goes ahead in a loop of its own.
    """
    schedule, loop = costs.schedule, costs.schedule.loop(name)
    if costs.work((loop,)) < _WIDE_STEP * costs.target.launch_work or costs.trips(loop) < costs.target.block_threads:
        give_up("it is short")
    tied = [each.buffer for each in schedule.carried(loop) if not each.reducer and each.buffer.shape]
    uses = [site for buffer in tied for site in access_paths((loop,), buffer)]
    if not tied or not all(touched((*use.indices, *bounds_of(loops_on(path)))) for use, path in uses):
        give_up("other work ties it together, or nothing does")
    if sum(math.prod(map(costs.typical, each.shape)) for each in tied) > _SPARSEST * costs.work((loop,)):
        give_up("a pass over all of those tensors would take longer than the loop")
    if counts := set(carried_scalars(schedule.program, loop)):
        schedule.apply(Isolate(name, parted=True))
        if not all(scan.link for scan in scans_of(schedule.program, schedule.loop(name)) or give_up("it is no scan")):
            give_up("its count has to run in order")
        pieces = schedule.distribute(name, lambda before, after: bool(counts & touched(before) - touched(after)))
        return plan_all(pieces if len(pieces) > 1 else give_up("its count cannot go ahead"))
    known = set(nests.names_of(loops_in(schedule.program.body))) - {name}
    for buffer in tied:
        schedule.apply(LocateLast(name, buffer.name))
    before, after = (nests.names_of(nests.loops_at(side)) for side in schedule.neighbours(name))
    return plan_all([each for each in (*before, name, *after) if each not in known])
