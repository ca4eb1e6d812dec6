"""Cuts a nest into several, each of which is then planned by itself.

That is for a nest whose free loops are too few to fill the device, or that hides a contraction.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from hybrid.analysis.contractions import free_loops, is_contraction
from hybrid.analysis.places import loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.rebuilding import replace_each
from hybrid.ir.traversal import allocated, loops_in, own_tensors, touched
from hybrid.planning.costs import share_of
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import collapsed_if_constant, in_rounds, names_of, reducing_loops
from hybrid.planning.gpu.tiles import SMALLEST_SIDE
from hybrid.planning.schedule import Schedule, borders, give_up
from hybrid.transforms.rewrites import Expand
from hybrid.transforms.rewrites.statements import may_overtake


def isolate(costs: GpuCosts, free: Sequence[str], inner: str) -> list[str]:
    """Gives a loop in the body of the free loops a nest of its own. Gives all of the nests that they become."""
    schedule = costs.schedule
    _advance(schedule, inner)
    if not free:
        return [inner]
    tensors = own_tensors(schedule.loop(free[-1]).body)
    free = in_rounds(costs, free, tensors) if tensors else free
    pieces = schedule.distribute_nest(free, partial(borders, inner))
    if len(pieces) == 1:
        give_up("its statements cannot be parted")
    return pieces


def _advance(schedule: Schedule, name: str) -> None:
    """Moves a loop, with its allocations, ahead of the statements that it has nothing to do with. Launches stay."""
    (before, _), loop = schedule.neighbours(name), schedule.loop(name)

    def stops_it(stmt: ir.Stmt) -> bool:
        is_launch = any(inner.kind is not ir.LoopKind.SERIAL for inner in loops_in((stmt,)))
        return is_launch or not (isinstance(stmt, ir.Allocate) or may_overtake(loop, [stmt]))

    start, uses = max((at + 1 for at, stmt in enumerate(before) if stops_it(stmt)), default=0), touched(loop)
    own = [ir.Allocate(buffer) for buffer in uses]
    schedule.postpone(name, [at for at in range(start, len(before)) if before[at] not in own])


def factor(costs: GpuCosts, free: Sequence[str], name: str) -> list[str]:
    """Each iteration of the loop gets its own part of each total. Gives the loops that combine them.

    The free loops become the later axes of the parts, so that threads which combine them read side by side.
    """
    schedule = costs.schedule
    totals = [buffer for buffer in costs.totals(schedule.loop(name)) if not buffer.shape]
    if not totals:
        give_up("it has no totals to take in parts")
    factored = dict(schedule.factor(name, buffer) for buffer in totals)
    for parts in factored:
        for outer in reversed(free):
            schedule.apply(Expand(outer, parts, 1))
    return list(factored.values())


def reduction_loops(costs: GpuCosts, name: str) -> list[str]:
    """Gives a reduction's totals scalars, and makes one loop of its perfect nest where it can."""
    if not (loops := reducing_loops(costs, name)):
        give_up("it has to run in order")
    return collapsed_if_constant(costs.schedule, names_of(loops))


def in_two_stages(costs: GpuCosts, free: Sequence[str], name: str, parts: int, granule: int) -> list[str]:
    """One launch reduces about this many parts of a loop, and what follows combines them. Gives the new nests."""
    schedule = costs.schedule
    outer, *inner = map(schedule.loop, reduction_loops(costs, name))
    size = share_of(costs.trips(outer), parts, 1 if inner else granule)
    has_room = costs.trips(outer, *map(schedule.loop, free)) * INT64.size <= costs.target.scratch_bytes
    if has_room and not inner and costs.work(outer.body) >= costs.target.warp and costs.trips(outer) > 1:
        chunks = outer.name  # each term is so much work that it may as well be a part
    elif size < costs.trips(outer):
        chunks, _ = schedule.split(outer.name, size, "part")
    else:
        give_up("it is too short")
    combiners = factor(costs, free, chunks)
    nests = isolate(costs, free, chunks)
    return nests if free else [*nests, *combiners]


def hidden_contractions(costs: GpuCosts, free: Sequence[str]) -> Iterator[tuple[list[ir.For], list[ir.For]]]:
    """In attention, one row's scores are a matrix-vector product, and a loop over the rows makes that a contraction.

    Gives each one's loops inside the free loops, and those of them that count its results.
    """
    loops = [costs.schedule.loop(name) for name in free]
    private = allocated(loops[-1].body)

    def expanded(load: ir.Load) -> ir.Load:
        return replace(load, indices=(*(loop.var for loop in loops), *load.indices)) if load.buffer in private else load

    for stmt, path in statement_paths(loops[-1].body):
        if isinstance(stmt, ir.Update) and len(around := loops_on(path)) > 1 and path[0] is around[0]:
            sides = [loop for loop in free_loops(stmt, (*loops, *path)) if costs.trips(loop) >= SMALLEST_SIDE]
            depth = costs.trips(*(loop for loop in around if loop not in sides))
            own_sides = [loop for loop in around if loop in sides]
            if own_sides and depth >= SMALLEST_SIDE and is_contraction(replace_each(stmt, ir.Load, expanded), sides):
                yield around, own_sides


def bring_out_contraction(costs: GpuCosts, free: Sequence[str]) -> list[str]:
    for around, sides in hidden_contractions(costs, free):
        with costs.schedule.attempt():
            outer = around[0]
            return isolate(costs, free, _without_consumers(costs, outer, around[-1]) if outer in sides else outer.name)
    return give_up("it hides no contraction")


def _without_consumers(costs: GpuCosts, loop: ir.For, reduction: ir.For) -> str:
    """Parts a contraction from what takes its results in order, such as a running maximum."""
    schedule = costs.schedule
    running = {each.buffer for each in schedule.carried(loop)}
    nests = schedule.distribute(loop.name, lambda before, after: bool(running & touched(after) - touched(before)))
    name = schedule.holding(nests, reduction.name)
    if schedule.carried(schedule.loop(name)):
        give_up("its results depend on one another")
    return name
