"""Nests that the user scheduled. Loops that are bound to blocks and threads run there, unless that would be a race.

A schedule that was made for a CPU is undone.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile

from hybrid.analysis.lockstep import has_exits
from hybrid.analysis.places import band
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.traversal import accesses, allocated, loops_in, variables
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import Kinds
from hybrid.planning.gpu.phases import share
from hybrid.planning.gpu.reductions import shuffle_bytes
from hybrid.planning.schedule import Schedule, give_up, is_scheduled, outermost_loops
from hybrid.planning.targets import WIDEST_VECTOR
from hybrid.transforms.rewrites import Collapse, Pad, SetKind, Simplify, Unschedule
from hybrid.transforms.rewrites.iteration import tile_length
from hybrid.transforms.rewrites.kinds import MOST_THREADS, WARP

_MOST_UNROLLED = 16


def is_directed(nest: ir.For) -> bool:
    return any(_is_block(loop) or _is_thread(loop) for loop in loops_in((nest,)))


def _is_block(loop: ir.For) -> bool:
    return loop.thread.startswith("blockIdx")


def _is_thread(loop: ir.For) -> bool:
    return loop.thread.startswith("threadIdx")


def has_grid(nest: ir.For) -> bool:
    return any(map(_is_block, loops_in((nest,))))


def follow(costs: GpuCosts, name: str) -> None:
    """Gives up unless the nest is one launch: it may be a loop that the host is to run around several."""
    blocks = _outermost(costs.schedule, name, _is_block)
    if not blocks or not all(costs.is_loose(costs.schedule.loop(each)) for each in blocks):
        give_up("its launches are further in, or its blocks would race")
    follow_threads(costs, blocks)


def follow_threads(costs: GpuCosts, blocks: list[str]) -> None:
    kinds = _bound_threads(costs, blocks[-1])
    if kinds:
        kinds += _unbound_nests(costs, blocks[-1], max(step.width for step in kinds))
    threads = {step.loop for step in kinds if step.kind is LoopKind.THREAD}
    if leaving := _too_large(costs, blocks[-1], threads):
        blocks = nests.move_out(costs, blocks, leaving, interleaved=False)
    nests.launch(costs.schedule, blocks, kinds + _hints(costs, blocks[-1], threads))


def _outermost(schedule: Schedule, name: str, is_wanted: Callable[[ir.For], bool]) -> list[str]:
    """Moves the wanted loops of a perfect nest to its outside, with the x axis the fastest. Gives their names."""
    loops = schedule.band(name)
    wanted = nests.names_of(sorted(filter(is_wanted, loops), key=lambda loop: loop.thread, reverse=True))
    schedule.reorder([*wanted, *(loop.name for loop in loops if loop.name not in wanted)])
    return wanted


def _bound_threads(costs: GpuCosts, name: str) -> Kinds:
    """For the nests in the body of the named loop."""
    kinds: Kinds = []
    for loop in costs.schedule.nests_in(name):
        if any(map(_is_thread, band(loop))):
            with costs.schedule.attempt():
                kinds += _phase(costs, loop.name)
                continue
        kinds += _bound_threads(costs, loop.name)
    return kinds


def _phase(costs: GpuCosts, name: str) -> Kinds:
    """Threads that reduce into an element of their own iteration of an outer thread loop are a team within a warp."""
    schedule = costs.schedule
    nests.stage_totals(costs, name)
    loops = schedule.band(name)
    for loop in filter(_is_thread, loops):
        if variables(loop.stop) & {each.var for each in loops}:
            schedule.apply(Pad(loop.name, inward=True))
    order = _outermost(schedule, name, _is_thread)
    for each in order:
        nests.stage_totals(costs, each)
    threads = list(takewhile(_is_thread, schedule.band(order[0])))
    if not all(map(costs.is_loose, threads)):
        give_up("its threads would race")
    team = _bound_threads(costs, threads[-1].name)
    lanes = power_of_two_above(max((step.width for step in team), default=1))
    if lanes > WARP or any(is_directed(inner) for step in team for inner in loops_in(schedule.loop(step.loop).body)):
        give_up("the threads inside are not one loop that fits a warp")
    if not team:
        nests.stage_inner_totals(costs, threads[-1].name)
    count = min(MOST_THREADS, costs.trips(*threads) * lanes)
    return [SetKind(loop.name, LoopKind.THREAD, count) for loop in threads] + [replace(s, width=lanes) for s in team]


def _unbound_nests(costs: GpuCosts, name: str, threads: int) -> Kinds:
    """Every thread would do all of such a nest, as when a shared tile is filled with no binding. They share it."""
    kinds: Kinds = []
    for loop in costs.schedule.nests_in(name):
        if not is_directed(loop):
            kinds += share(costs, loop.name, threads)
        elif not _is_thread(loop):
            kinds += _unbound_nests(costs, loop.name, threads)
    return kinds


def _hints(costs: GpuCosts, name: str, threads: set[str]) -> Kinds:
    kinds = []
    for loop in loops_in(costs.schedule.loop(name).body):
        if (trips := costs.trips(loop)) < 2 or loop.name in threads:
            continue
        if loop.hint == "vectorize" and not has_exits(loop.body):
            kinds.append(SetKind(loop.name, LoopKind.VECTOR, min(WIDEST_VECTOR, power_of_two_above(trips))))
        elif loop.hint == "unroll" and not loops_in(loop.body) and isinstance(linear.extent(loop), ir.Const):
            kinds.append(SetKind(loop.name, LoopKind.UNROLL, min(trips, _MOST_UNROLLED)))
        elif _is_few_virtual_threads(costs, loop):
            kinds.append(SetKind(loop.name, LoopKind.UNROLL, trips))
    return kinds


def _is_few_virtual_threads(costs: GpuCosts, loop: ir.For) -> bool:
    """Written out, they keep their tiles in the registers of the real thread."""
    virtual = [each for each in loops_in((loop,)) if each.thread == "vthread"]
    is_constant = all(isinstance(linear.extent(each), ir.Const) for each in virtual)
    return loop in virtual and is_constant and not is_directed(loop) and costs.trips(*virtual) <= _MOST_UNROLLED


def _too_large(costs: GpuCosts, name: str, threads: set[str]) -> list[ir.Buffer]:
    """The tensors that a block's threads share, and that it has no room for."""
    body, gpu = costs.schedule.loop(name).body, costs.target
    own = allocated([loop for loop in loops_in(body) if loop.name in threads])
    if nests.fixed_bytes(own) > gpu.shared_bytes:
        give_up("its threads' own tensors are too large")
    shared = [each for each in allocated(body) - own if each.shape and not nests.in_registers(body, each, threads)]
    return nests.overflowing(shared, gpu.shared_bytes - shuffle_bytes(costs, name))


def release(schedule: Schedule) -> None:
    """The loops that start a tile and those that accumulate it part ways, so that each can be joined up."""
    for nest in outermost_loops(schedule.program.body):
        is_open = is_scheduled(nest) and not is_directed(nest) and schedule.tries(Unschedule(nest.name))
        for loop in reversed(band(nest)) if is_open and not allocated(nest.body) else ():
            schedule.distribute(loop.name)


def untile(schedule: Schedule) -> None:
    """Takes out tiles that were made for a CPU, by a schedule or by hand. The planner's rules look for plain loops."""
    tried: set[tuple[str, ...]] = set()
    while names := next((names for names in _tiles(schedule.program.body) if names not in tried), None):
        tried.add(names)
        outer, *between, inner = names
        for order in ([*between, outer, inner], [outer, inner, *between]):
            with schedule.attempt():
                schedule.reorder(order)
                step = Collapse(outer, schedule.fresh(outer.partition(".")[0]))
                schedule.apply(step)
                schedule.apply(Simplify(step.collapsed))
                break


def _tiles(body: ir.Block) -> Iterator[tuple[str, ...]]:
    """The parts of perfect nests that reach from a loop over tiles to the loop across one."""
    for nest in outermost_loops(body):
        for loops in () if is_directed(nest) else map(band, loops_in((nest,))):
            for depth, inner in enumerate(loops[1:], 2):
                if (tile := tile_length(loops[0], inner)) and _steps_by_tiles(loops[0], inner, tile[0]):
                    yield tuple(loop.name for loop in loops[:depth])


def _steps_by_tiles(outer: ir.For, inner: ir.For, length: int) -> bool:
    """Whether the two count as one in what they store to, or else in all that they reach. A pooling window does not."""

    def is_joint(index: ir.Expr) -> bool:
        return (linear.slope(index, outer.var), linear.slope(index, inner.var)) == (ir.Const(length), ir.Const(1))

    uses = [use for use in accesses(inner.body) if variables(use.indices) & {outer.var, inner.var}]
    stores = [use for use in uses if not isinstance(use, ir.Load)]
    return bool(uses) and all(any(map(is_joint, use.indices)) for use in stores or uses)
