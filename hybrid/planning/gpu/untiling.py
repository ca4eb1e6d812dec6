"""Takes out tiles that were made for a CPU, by a schedule or by hand. The planner's rules look for plain loops."""

from collections.abc import Iterator

from hybrid.analysis.places import band
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, loops_in, variables
from hybrid.planning.fusion.nests import is_scheduled
from hybrid.planning.gpu.directed import is_directed
from hybrid.planning.schedule import Schedule, around_loops, outermost_loops
from hybrid.transforms.rewrites import Collapse, Simplify, Unschedule
from hybrid.transforms.rewrites.iteration import tile_length


def release(schedule: Schedule) -> None:
    """The loops that start a tile and those that accumulate it part ways, so that each can be joined up."""
    for nest in outermost_loops(schedule.program.body):
        is_open = is_scheduled(nest) and not is_directed(nest) and schedule.tries(Unschedule(nest.name))
        for loop in reversed(band(nest)) if is_open and not allocated(nest.body) else ():
            schedule.distribute(loop.name, around_loops)


def untile(schedule: Schedule) -> None:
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
