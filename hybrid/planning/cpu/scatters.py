"""Gives threads a scatter of rows into a tensor that is too large for each to have a copy, as an embedding's gradient.

Each task owns a block of the tensor, goes through all of the indices, and adds the rows that fall in its block. It
also fills the block first, so that the block stays in one core's caches.
"""

from itertools import takewhile

from hybrid.analysis.contractions import has_contraction
from hybrid.analysis.places import Path, access_paths, loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, accesses, allocated, find, loops_in, touched, variables, written
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.threads import pays
from hybrid.planning.schedule import Schedule, give_up, is_scheduled, outermost_loops
from hybrid.transforms.rewrites import By, Fuse, Partition, Simplify, Split

_BLOCKS_PER_THREAD = 2  # with more, a task skips so many of the terms that the processor no longer prefetches them
_SHORTEST_ROW = 128  # bytes


def partition_scatters(schedule: Schedule, costs: CpuCosts) -> None:
    for nest in outermost_loops(schedule.program.body):
        looked_up = (update.buffer for update in find(nest, ir.Update) if touched(update.indices[:1]))
        for target in () if is_scheduled(nest) else dict.fromkeys(looked_up):
            if costs.bytes(target) > costs.target.l2_bytes and target not in allocated(nest.body):
                with schedule.attempt():
                    _partition(schedule, costs, schedule.loop(nest.name), target)


def _partition(schedule: Schedule, costs: CpuCosts, nest: ir.For, target: ir.Buffer) -> None:
    row_bytes = min(_row_bytes(costs, use, path) for use, path in access_paths((nest,), target))
    if row_bytes < _SHORTEST_ROW or not pays(costs, costs.best((nest,))):
        give_up("its rows are too short to be worth passing over")
    if has_contraction(nest):
        give_up("each task would repeat its products")
    if schedule.is_parallel(nest) or schedule.is_ordered(nest):
        give_up("it is not only the scatter that keeps it from threads")
    name = _isolated(schedule, costs, nest, target)
    rows = costs.typical(target.shape[0])
    parts = schedule.choices.size(f"blocks of {target.name}", _BLOCKS_PER_THREAD * costs.target.threads, rows)
    schedule.apply(step := Partition(name, parts, schedule.fresh(f"{target.name}_block")))
    if not schedule.is_parallel(schedule.loop(step.blocks)):
        give_up("its blocks cannot be told apart")
    with schedule.attempt():
        match [stmt for stmt in schedule.neighbours(step.blocks)[0] if target in written((stmt,))]:
            case [*_, ir.For() as fill]:
                outer, inner = (schedule.fresh(f"{fill.name}_{part}") for part in ("block", "in"))
                schedule.apply(Split(fill.name, parts, outer, inner, By.PARTS))
                schedule.apply(Simplify(outer))
                schedule.apply(Fuse(step.blocks, outer))
                if not schedule.is_parallel(schedule.loop(step.blocks)):
                    give_up("it is not a fill")


def _row_bytes(costs: CpuCosts, use: Access, path: Path) -> int:
    """What an update adds for each time that it looks a row up."""

    def stays_in_the_row(loop: ir.For) -> bool:
        return loop.var not in variables(use.indices[0]) and not touched(use.indices[0]) & written(loop.body)

    return costs.trips(*takewhile(stays_in_the_row, reversed(loops_on(path)))) * use.buffer.dtype.size


def _isolated(schedule: Schedule, costs: CpuCosts, nest: ir.For, target: ir.Buffer) -> str:
    """Parts the scatter from the nest's other results, and gives the loop that it then stands in."""
    if written(nest.body) - allocated(nest.body) == {target}:
        return nest.name
    before = sum(map(costs.bytes, allocated(schedule.program.body)))
    around = [loop.name for loop in loops_in((nest,)) if target in written(loop.body)]
    pieces = schedule.distribute_nest(around, lambda a, b: (target in touched(a)) != (target in touched(b)))
    if sum(map(costs.bytes, allocated(schedule.program.body))) - before > costs.bytes(target) // 4:
        give_up("too much would have to be handed over")
    return next(name for name in pieces if accesses(schedule.loop(name), target))
