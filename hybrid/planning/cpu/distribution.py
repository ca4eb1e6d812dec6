"""Loop distribution: an ordered loop is cut apart, a strip at a time, where that frees most of its work for vectors.

That parts a recurrence from the work before and after it. A strip also frees a loop whose iterations wait only for
those far behind. One like `v[i] = v[i] + v[i + 1]` needs no cut: a vector's loads only have to come before its stores.
"""

from collections.abc import Iterator
from itertools import pairwise

from hybrid.analysis.lockstep import dependences_in_lanes
from hybrid.analysis.places import loops_on
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    accesses,
    find,
    loops_in,
    may_fault,
    own_tensors,
    touched,
    value_operands,
    variables,
)
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.threads import Sharing, mark_shared, share_out
from hybrid.planning.schedule import PlanNest, Schedule, give_up
from hybrid.transforms.rewrites import Fuse, NameValue, SetKind, Shrink

_SHORTEST, _STRIP = 8, 64  # vectors
_WORTH_PARTING = 3  # cycles
_LEAST_GAIN = 1.3
_MOST_STATEMENTS = 64


def distribute_ordered_loop(schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, name: str, threads: bool) -> None:
    *outer, loop = schedule.band(name)
    if loops_in(loop.body) or may_fault(loop) or costs.trips(loop) < _SHORTEST * costs.lanes(loop.body):
        give_up("it is not a long innermost loop")
    if len(loop.body) > _MOST_STATEMENTS:
        give_up("trying every cut would take too long")
    if not schedule.is_ordered(loop) or any(map(costs.vectorisable, outer)) or schedule.is_seldom_run(name):
        give_up("nothing keeps it from vectors")
    before = costs.best((loop,))
    if before * costs.trips(*loops_on(schedule.find(loop.name)[1].path)) < costs.target.launch_cycles:
        give_up("it is small")
    _name_values(schedule, costs, loop.name)
    strided = any(abs(costs.stride(use, loop.var) or 0) > 1 for use in costs.memory_accesses(loop.body))
    in_lanes = SetKind(loop.name, ir.LoopKind.VECTOR, costs.lanes(loop.body) * (1 if strided else 2))
    is_whole = not dependences_in_lanes(*schedule.find(loop.name)[::-1])
    pieces = [] if is_whole else _in_strips(schedule, costs, loop.name, before)
    sharing = share_out(schedule, costs, [each.name for each in outer]) if threads else Sharing([])
    if is_whole:
        schedule.apply(in_lanes)
    for piece in (*pieces, *sharing.unplanned):
        plan_any(piece, False)
    mark_shared(schedule, costs, sharing.shared, sharing.cycles)


def _in_strips(schedule: Schedule, costs: CpuCosts, name: str, cycles: float) -> list[str]:
    """Gives the pieces that can be vectorised."""
    strips, inner = schedule.split(name, _STRIP * costs.lanes(schedule.loop(name).body), "strip")
    pieces = _pieces(schedule, costs, inner)
    for buffer in own_tensors(schedule.loop(strips).body):
        any(schedule.tries(Shrink(piece, buffer.name)) for piece in pieces)
    if costs.best((schedule.loop(strips),)) * _LEAST_GAIN > cycles:
        give_up("too little of it can be vectorised")
    return [piece for piece in pieces if costs.vectorisable(schedule.loop(piece))]


def _name_values(schedule: Schedule, costs: CpuCosts, name: str) -> None:
    """New statements go in before the one that they serve, so those that follow it keep their places from the end."""
    loop = schedule.loop(name)
    state = {dependence.buffer for dependence in schedule.carried(loop)}
    for at, stmt in enumerate(loop.body):
        for value in dict.fromkeys(_worth_naming(costs, loop, stmt, state)):
            position = at + len(schedule.loop(name).body) - len(loop.body)
            schedule.tries(NameValue(name, position, value, schedule.fresh("part")))


def _worth_naming(costs: CpuCosts, loop: ir.For, stmt: ir.Stmt, state: set[ir.Buffer]) -> list[ir.Expr]:
    if not isinstance(stmt, ir.Store | ir.Update) or not touched(stmt.value) & state:
        return []
    scalars: list[ir.Expr] = [load for load in find(stmt.value, ir.Load) if load.buffer in state and not load.indices]
    if stmt.indices and scalars:  # it follows a recurrence
        return scalars if costs.own(stmt.value) >= _WORTH_PARTING else []
    if stmt.indices and not _reads_back(costs, loop, stmt):
        return [stmt.value] if stmt.buffer in touched(stmt.value) else []
    parts = _free_parts(stmt.value, state)
    return [part for part in parts if loop.var in variables(part) and costs.own(part) >= _WORTH_PARTING]


def _reads_back(costs: CpuCosts, loop: ir.For, store: ir.Store | ir.Update) -> bool:
    """Whether it seems to read what it stored in an earlier iteration."""
    step, own = costs.stride(store, loop.var) or 0, linear.offset(store.buffer, store.indices)
    gaps = (linear.sub(linear.offset(use.buffer, use.indices), own) for use in accesses(store.value, store.buffer))
    return any(isinstance(gap, ir.Const) and gap.value * step < 0 for gap in gaps)


def _free_parts(expr: ir.Expr, state: set[ir.Buffer]) -> Iterator[ir.Expr]:
    """The largest parts that read nothing which the loop carries."""
    if touched(expr) & state:
        for operand in value_operands(expr):
            yield from _free_parts(operand, state)
    else:
        yield expr


def _pieces(schedule: Schedule, costs: CpuCosts, name: str) -> list[str]:
    """Of all the cuts that are legal, only those stay that let a piece be vectorised."""
    pieces = schedule.distribute(name, lambda before, after: True)
    for first, second in list(pairwise(pieces)):
        with schedule.attempt():
            was_free = any(costs.vectorisable(schedule.loop(each)) for each in (first, second))
            schedule.apply(Fuse(second, first))
            if was_free and not costs.vectorisable(schedule.loop(second)):
                give_up("this cut is needed")
            pieces.remove(first)
    return pieces
