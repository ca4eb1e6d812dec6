"""Shares the nests of one block among its threads. What lies between the nests, every thread does alike."""

from collections.abc import Mapping

from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, loops_in
from hybrid.planning.gpu.memory import fixed_bytes
from hybrid.planning.gpu.nests import (
    Kinds,
    free_outermost,
    fused,
    hold_inner_totals,
    hold_totals,
    in_order_of_reach,
    is_constant,
    locate,
    names_of,
)
from hybrid.planning.gpu.survey import Survey
from hybrid.planning.schedule import give_up, outermost_loops
from hybrid.transforms.rewrites import SetKind, Split
from hybrid.transforms.rewrites.sharing import Deal

_SHORTEST_REDUCTION = 4  # that is worth its shuffles
_MOST_TURNS = 32  # that are written out


def phases(survey: Survey, name: str, threads: int, widths: Mapping[int, int] | None = None) -> Kinds:
    """For the nests in the body of the named loop. `widths` fixes the vectors of the nests that have those lengths."""
    schedule = survey.schedule
    for loop in outermost_loops(schedule.loop(name).body):
        locate(survey, loop.name)
    nests = outermost_loops(schedule.loop(name).body)
    return [step for loop in nests for step in share(survey, loop.name, threads, widths)]


def share(survey: Survey, name: str, threads: int, widths: Mapping[int, int] | None = None) -> Kinds:
    """The nest is one phase, or else its loop runs in order around the phases inside it."""
    with survey.schedule.attempt():
        return _phase(survey, name, threads, widths or {})
    return phases(survey, name, threads, widths)


def _phase(survey: Survey, name: str, threads: int, widths: Mapping[int, int]) -> Kinds:
    schedule = survey.schedule
    names = free_outermost(survey, name, threads, may_crowd=False) or _reduction(survey, name)
    loops = [schedule.loop(each) for each in names]
    trips, body = survey.trips(*loops), loops[-1].body
    if trips < min(threads, survey.gpu.warp) and survey.breadth(body) > trips:
        give_up("the loops inside it would keep more threads busy")
    if fixed_bytes(allocated(body)) > survey.gpu.thread_bytes:
        give_up("its tensors are too large for one thread")
    hold_inner_totals(survey, names[-1])
    return deal(survey, in_order_of_reach(survey, names), threads, widths.get(trips))


def _reduction(survey: Survey, name: str) -> list[str]:
    """The outer loops of a nest that accumulate into scalars, once it has been given some."""
    schedule = survey.schedule
    hold_totals(survey, name)
    loops = schedule.band(name)
    count = next((at for at, loop in enumerate(loops) if not survey.is_loose(loop)), len(loops))
    while count > 1 and not all(map(is_constant, loops[1:count])):
        count -= 1
    if not count or not survey.can_spread(loops[0]) or survey.trips(*loops[:count]) < _SHORTEST_REDUCTION:
        give_up("it has to run in order, or is too short to share")
    return names_of(loops[:count])


def deal(survey: Survey, names: list[str], threads: int, width: int | None = None) -> Kinds:
    """Neighbouring threads take neighbouring vectors of a perfect nest, in as many turns as that takes."""
    schedule = survey.schedule
    if all(is_constant(schedule.loop(name)) for name in names):
        names = [fused(schedule, names)]
    *outer, axis = names
    if width is None:
        width = survey.vector_width(schedule.loop(axis))
        # Loops inside make a vector a long task, which is no reason to leave threads without any.
        while (
            width > 1
            and loops_in(schedule.loop(axis).body)
            and survey.trips(*map(schedule.loop, names)) < width * threads
        ):
            width //= 2
    lanes = []
    if width > 1:
        split = Split(axis, width, schedule.fresh("vector"), schedule.fresh("lane"))
        schedule.apply(split)
        axis, lanes = split.outer, [SetKind(split.inner, LoopKind.VECTOR, width)]
    name = fused(schedule, [*outer, axis])
    step = Deal(name, threads, schedule.fresh("thread"), schedule.fresh("turn"))
    schedule.apply(step)
    return [SetKind(step.hand, LoopKind.THREAD, threads), *lanes, *_unrolled(survey, step.turn, len(lanes))]


def _unrolled(survey: Survey, name: str, vector_loops: int) -> Kinds:
    """Turns that are written out have their loads in flight together, and can index registers."""
    turn = survey.schedule.loop(name)
    count = linear.extent(turn)
    is_straight = len(loops_in(turn.body)) == vector_loops
    if isinstance(count, ir.Const) and 1 < count.value <= _MOST_TURNS and is_straight:
        return [SetKind(name, LoopKind.UNROLL, int(count.value))]
    return []
