"""Gives a convolution copies of its images with their channels last, where the planes would defeat the caches.

A register tile takes its terms from one channel after another, and stores its lanes to as many. Planes whose size is
a multiple of a large power of two all fall in the same few sets of a cache.
"""

from hybrid.analysis.contractions import free_loops, is_contraction
from hybrid.analysis.places import Path, loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.traversal import Access, accesses, find, results_of, variables, vars_of
from hybrid.planning.costs import CpuCosts
from hybrid.planning.schedule import Schedule, is_scheduled, outermost_loops
from hybrid.planning.targets import PAGE
from hybrid.transforms.rewrites import Stage

_LEAST_REUSE = 64  # terms for each element, that pay for copying it


def turn_images(schedule: Schedule, costs: CpuCosts) -> None:
    for nest in outermost_loops(schedule.program.body):
        for stmt, path in () if is_scheduled(nest) else statement_paths((nest,)):
            if isinstance(stmt, ir.Update) and len(path) > 3 and is_contraction(stmt, free_loops(stmt, path)):
                _turn(schedule, costs, nest, stmt, path)


def _turn(schedule: Schedule, costs: CpuCosts, nest: ir.For, update: ir.Update, path: Path) -> None:
    loops, free = loops_on(path), vars_of(free_loops(update, path))
    terms = vars_of(loops) - free

    def slides(index: ir.Expr) -> bool:
        """Whether a window of terms moves with the results. In a weight's gradient it is the other way round."""
        moving = sorted((loop for loop in loops if loop.var in Linear.of(index).terms), key=costs.trips)
        return bool(vars_of(moving) & terms) and moving[-1].var in free

    images = [load for load in find(update.value, ir.Load) if load.indices and slides(load.indices[-1])]
    if not images or schedule.is_seldom_run(nest.name):
        return
    results = {use.buffer: use for use in accesses(nest) if use.buffer in results_of((nest,))}
    for uses, channels in ((images, terms), (results.values(), free - variables(images))):
        for use in uses:
            axes = [use.indices.index(loop.var) for loop in loops if loop.var in channels and _crowds(costs, use, loop)]
            if axes and costs.trips(*loops) * use.buffer.dtype.size >= _LEAST_REUSE * costs.bytes(use.buffer):
                order = tuple(sorted(range(len(use.indices)), key=lambda axis: axis == max(axes)))
                copy = schedule.fresh(f"{use.buffer.name}_turned")
                with schedule.optional(f"channels last for {use.buffer.name} in {nest.name}"):
                    schedule.tries(Stage(nest.name, use.buffer.name, copy, order))


def _crowds(costs: CpuCosts, use: Access, loop: ir.For) -> bool:
    """Whether the loop goes along an axis, and puts more lines in one set of the first cache than that has room for."""
    stride = (costs.stride(use, loop.var) or 0) * use.buffer.dtype.size
    return loop.var in use.indices and costs.trips(loop) * min(stride & -stride, PAGE) > costs.target.l1_bytes
