"""Reshapes a perfect nest so that it goes through memory in long, contiguous runs."""

from collections.abc import Callable
from dataclasses import replace

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, substitute, transform, variables
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import PAGE
from hybrid.transforms.rewrites import Collapse
from hybrid.transforms.rewrites.search import as_search

_MISS = 4  # how much more a step costs in a tensor that does not stay in cache


def move_innermost(schedule: Schedule, costs: CpuCosts, names: list[str], axis: str) -> list[str]:
    """Of the other loops, the longer one's steps through memory are, the further out it goes."""
    accesses = costs.memory_accesses(schedule.loop(names[-1]).body)

    def reach(name: str) -> int:
        total = 0
        for access in accesses:
            stride = costs.stride(access, ir.Var(name))
            step = PAGE if stride is None else min(abs(stride) * access.buffer.dtype.size, PAGE)
            total += step * (_MISS if costs.bytes(access.buffer) > costs.machine.l2_bytes // 2 else 1)
        return total

    others = [name for name in names if name != axis]
    with schedule.attempt():
        order = [*sorted(others, key=reach, reverse=True), axis]
        schedule.reorder(order)
        return order
    schedule.reorder([*others, axis])
    return [*others, axis]


def move_fields_inside(schedule: Schedule, costs: CpuCosts, names: list[str], axis: str) -> list[str] | None:
    """A short loop that fills the gaps between the axis's stores, as over a pixel's channels, goes inside it."""
    accesses = costs.memory_accesses(schedule.loop(names[-1]).body)
    for name in names[: names.index(axis)] if axis == names[-1] else ():
        if any(fills_gaps(costs, schedule.loop(name), access, ir.Var(axis)) for access in accesses):
            order = [*(other for other in names if other != name), name]
            with schedule.attempt():
                schedule.reorder(order)
                return order
    return None


def fills_gaps(costs: CpuCosts, loop: ir.For, access: Access, axis: ir.Var) -> bool:
    count = linear.extent(loop)
    if not (isinstance(access, ir.Store) and isinstance(count, ir.Const) and 1 < count.value <= SHUFFLED_STRIDE):
        return False
    return (costs.stride(access, loop.var), costs.stride(access, axis)) == (1, count.value)


def join_rows(schedule: Schedule, names: list[str], suits: Callable[[ir.For], bool], longest: float) -> list[str]:
    """Rows of up to `longest` iterations that follow one another in memory become one long row."""
    while len(names) > 1:
        outer, inner = schedule.loop(names[-2]), schedule.loop(names[-1])
        length = linear.extent(inner)
        if not (isinstance(length, ir.Const) and length.value <= longest and suits(outer)):
            break
        counter = ir.Var(schedule.fresh(f"{outer.name}_{inner.name}"))
        position = {outer.var: build.op("floordiv", counter, length), inner.var: build.op("mod", counter, length)}
        search = as_search(inner)
        vectorised = substitute((*search.prelude, search.score) if search else inner.body, position)
        if not (_only_addresses(vectorised, counter) and schedule.tries(Collapse(outer.name, counter.name))):
            break
        names = [*names[:-2], counter.name]
    return names


def _only_addresses(nodes: tuple[ir.Expr | ir.Stmt, ...], counter: ir.Var) -> bool:
    """Whether the counter is used only in accesses that it moves by even steps."""

    def without_address(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        if isinstance(node, Access) and linear.slope(linear.offset(node.buffer, node.indices), counter) is not None:
            return replace(node, indices=())
        return node

    return counter not in variables(transform(nodes, without_address))
