"""Pads the loops of a batch whose lengths are data, as those of sequences are, so that a grid can be made of them."""

from itertools import takewhile

from hybrid.errors import ScheduleError
from hybrid.ir.traversal import touched
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import isolate
from hybrid.planning.gpu.free_nests import PlanAll
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.rewrites import Align, Simplify, Sink
from hybrid.transforms.rewrites.lengths import Limit, may_gain_by_limit


def fix_lengths(schedule: Schedule, name: str) -> None:
    """The loop, and those in its body, go as far as they ever can. Tests inside them all skip the rest."""
    inner = nests.names_of(nests.loops_at(schedule.loop(name).body))
    for each in (*inner, name):
        if may_gain_by_limit(schedule.loop(each)):
            schedule.tries(Limit(each, schedule.fresh(f"{each}_length")))
    for each in (*inner, name):
        if touched((loop := schedule.loop(each)).stop):
            # A loop that reads its own length counts down from it.
            schedule.apply(Align(each, at_end=touched(loop.stop) <= touched(loop.body)))
            if each == name and inner:
                schedule.apply(Sink(inner[-1]))
            schedule.apply(Simplify(each))


def plan_ragged_batch(costs: GpuCosts, name: str, plan_all: PlanAll) -> None:
    """A batch has too few members to fill the device, and a loop over each one's own length is free too."""
    schedule = costs.schedule
    batch = list(takewhile(lambda loop: schedule.is_parallel(loop) and not touched(loop.stop), schedule.band(name)))
    if not batch or costs.trips(*batch) >= costs.target.busy_blocks:
        give_up("it is no batch, or is large enough")
    ragged = [loop for loop in nests.loops_at(batch[-1].body) if touched(loop.stop) and not touched(loop.start)]
    for each in nests.names_of(ragged):
        with schedule.attempt():
            fix_lengths(schedule, each)
            padded = schedule.loop(each)
            if schedule.carried(padded) or costs.breadth((padded,)) < 4 * costs.target.launch_work:
                give_up("it is not free, or one block is enough for it")
            is_alone = len(schedule.loop(batch[-1].name).body) == 1
            return plan_all([name] if is_alone else isolate(costs, nests.names_of(batch), each))
    raise ScheduleError("it has no such loop")
