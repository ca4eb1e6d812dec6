"""Shares the nests of one block among its threads. What lies between the nests, every thread does alike."""

from collections.abc import Mapping
from itertools import takewhile

from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import allocated, loops_in
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import (
    Kinds,
    collapsed,
    fixed_bytes,
    free_outermost,
    in_order_of_reach,
    is_constant,
    locate,
    names_of,
    reducing_loops,
    stage_inner_totals,
)
from hybrid.planning.schedule import give_up
from hybrid.planning.targets import VECTOR_BYTES, WIDEST_VECTOR
from hybrid.transforms.rewrites import SetKind, Split

_SHORTEST_REDUCTION = 4  # that is worth its shuffles
_SHORTEST_PEELED = 16  # elements for each thread
_MOST_ELEMENTS = 32  # of a thread, that are written out. The compiler keeps what several passes load in registers


def phases(costs: GpuCosts, name: str, threads: int, widths: Mapping[int, int] | None = None) -> Kinds:
    """For the nests in the body of the named loop. `widths` fixes the vectors of the nests that have those lengths."""
    schedule = costs.schedule
    for loop in schedule.nests_in(name):
        locate(costs, loop.name)
    nests = schedule.nests_in(name)
    return [step for loop in nests for step in share(costs, loop.name, threads, widths)]


def share(costs: GpuCosts, name: str, threads: int, widths: Mapping[int, int] | None = None) -> Kinds:
    """The nest is one phase, or else its loop runs in order around the phases inside it."""
    with costs.schedule.attempt():
        return _phase(costs, name, threads, widths or {})
    return phases(costs, name, threads, widths)


def _phase(costs: GpuCosts, name: str, threads: int, widths: Mapping[int, int]) -> Kinds:
    schedule = costs.schedule
    names = free_outermost(costs, name, threads, may_crowd=False) or _reduction(costs, name)
    loops = [schedule.loop(each) for each in names]
    trips, body = costs.trips(*loops), loops[-1].body
    if trips < min(threads, costs.target.warp) and costs.breadth(body) > trips:
        give_up("the loops inside it would keep more threads busy")
    if fixed_bytes(allocated(body)) > costs.target.thread_bytes:
        give_up("its tensors are too large for one thread")
    stage_inner_totals(costs, names[-1])
    if len(names) == 1 and trips >= _SHORTEST_PEELED * threads and trips not in widths:
        with schedule.attempt():
            return spread_cyclically(costs, [_peeled(costs, names[0])], threads)
    width = widths.get(trips, 1 if trips <= threads else None)
    return spread_cyclically(costs, in_order_of_reach(costs, names), threads, width)


def _peeled(costs: GpuCosts, name: str) -> str:
    """Where a row may start in the middle of a vector, its two ends get loops of their own. Gives the rest."""
    loop = costs.schedule.loop(name)
    runs = [use for use, _ in costs.sites(loop.body) if costs.is_far(use.buffer) and costs.stride(use, loop.var) == 1]
    if not runs or loops_in(loop.body) or costs.vector_width(loop) > 1:
        give_up("it has vectors already, or no use for them")
    use = max(runs, key=lambda each: (not isinstance(each, ir.Load), len(each.indices)))
    first = substitute(linear.offset(use.buffer, use.indices), {loop.var: loop.start})
    width = ir.Const(min(WIDEST_VECTOR, VECTOR_BYTES // use.buffer.dtype.size))
    rest = costs.schedule.cut(name, linear.add(loop.start, build.op("mod", linear.sub(0, first), width)), "aligned")
    middle = costs.schedule.loop(rest)
    costs.schedule.cut(rest, linear.sub(middle.stop, build.op("mod", linear.extent(middle), width)), "end")
    return rest if costs.vector_width(costs.schedule.loop(rest)) > 1 else give_up("its rows start unevenly")


def _reduction(costs: GpuCosts, name: str) -> list[str]:
    """The outer loops of a nest that accumulate into scalars, once it has been given some."""
    loops = reducing_loops(costs, name)
    loops = [*loops[:1], *takewhile(is_constant, loops[1:])]
    for at, inner in enumerate(loops):
        if at and any(total.shape for total in costs.totals(inner)):  # threads that shared it would update one element
            loops = loops[:at] if costs.trips(inner) < costs.target.block_threads else []
            break
    if not loops or not costs.can_spread(loops[0]) or costs.trips(*loops) < _SHORTEST_REDUCTION:
        give_up("it has to run in order, or is too short to share")
    return names_of(loops)


def spread_cyclically(costs: GpuCosts, names: list[str], threads: int, width: int | None = None) -> Kinds:
    """Neighbouring threads take neighbouring vectors of a perfect nest, in as many turns as that takes."""
    schedule = costs.schedule
    if all(is_constant(schedule.loop(name)) for name in names):
        names = [collapsed(schedule, names)]
    *outer, axis = names
    if width is None:
        width = costs.vector_width(schedule.loop(axis))
        # Loops inside make a vector a long task, which is no reason to leave threads without any.
        if loops_in(schedule.loop(axis).body):
            width = min(width, power_of_two_below(costs.trips(*map(schedule.loop, names)) // threads))
    lanes = []
    if width > 1:
        split = Split(axis, width, schedule.fresh("vector"), schedule.fresh("lane"))
        schedule.apply(split)
        axis, lanes = split.outer, [SetKind(split.inner, LoopKind.VECTOR, width)]
    name = collapsed(schedule, [*outer, axis])
    step = schedule.split_cyclically(name, threads, "thread", "turn")
    return [SetKind(step.outer, LoopKind.THREAD, threads), *lanes, *_unrolled(costs, step.inner, width)]


def _unrolled(costs: GpuCosts, name: str, width: int) -> Kinds:
    """Turns that are written out have their loads in flight together, and can index registers."""
    turn = costs.schedule.loop(name)
    count = linear.extent(turn)
    is_straight = len(loops_in(turn.body)) == (width > 1)
    if isinstance(count, ir.Const) and 1 < count.value <= _MOST_ELEMENTS // min(width, 4) and is_straight:
        return [SetKind(name, LoopKind.UNROLL, int(count.value))]
    return []
