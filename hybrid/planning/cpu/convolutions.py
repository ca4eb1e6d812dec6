"""Gives a convolution copies of its images with their channels last, where the planes would defeat the caches.

A register tile takes its terms from one channel after another, and stores its lanes to as many. Planes whose size is
a multiple of a large power of two all fall in the same few sets of a cache. And a transposed convolution's phases,
which go to different threads, would write to the same lines.
"""

from hybrid.analysis.contractions import free_loops, is_contraction
from hybrid.analysis.places import Path, loops_on, statement_paths
from hybrid.analysis.scatters import overlapping_axes
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, accesses, find, results_of, variables, vars_of
from hybrid.planning.costs import CpuCosts
from hybrid.planning.schedule import Schedule, is_scheduled, outermost_loops
from hybrid.planning.targets import PAGE
from hybrid.transforms.rewrites import Stage

_LEAST_REUSE = 64  # terms for each element, that pay for copying it


def turn_images(schedule: Schedule, costs: CpuCosts) -> None:
    for nest in outermost_loops(schedule.program.body):
        for stmt, path in () if is_scheduled(nest) or schedule.is_seldom_run(nest.name) else statement_paths((nest,)):
            if isinstance(stmt, ir.Update) and len(path) > 3 and is_contraction(stmt, free_loops(stmt, path)):
                _turn(schedule, costs, nest, stmt, path)


def _turn(schedule: Schedule, costs: CpuCosts, nest: ir.For, update: ir.Update, path: Path) -> None:
    loops, free = loops_on(path), vars_of(free_loops(update, path))
    terms, operands = vars_of(loops) - free, find(update.value, ir.Load)

    def along_rows(use: Access) -> list[ir.For]:
        """The loops that move its last index, the longest last."""
        return sorted((loop for loop in loops if loop.var in variables(use.indices[-1:])), key=costs.trips)

    def stage(use: Access, channels: set[ir.Var], regardless: bool = False) -> None:
        own = (loop for loop in loops if loop.var in channels and loop.var in use.indices)
        axes = [use.indices.index(loop.var) for loop in own if regardless or _crowds(costs, use, loop)]
        if axes and costs.trips(*loops) * use.buffer.dtype.size >= _LEAST_REUSE * costs.bytes(use.buffer):
            order = tuple(sorted(range(len(use.indices)), key=lambda axis: axis == max(axes)))
            with schedule.optional(f"channels last for {use.buffer.name} in {nest.name}"):
                schedule.tries(Stage(nest.name, use.buffer.name, schedule.fresh(f"{use.buffer.name}_turned"), order))

    def is_image(load: ir.Load) -> bool:
        """Whether a window of terms moves with the results. In a weight's gradient it is the other way round."""
        *taps, position = along_rows(load) or loops[-1:]
        slides = overlapping_axes([load.indices[-1:]], loops) or (costs.stride(load, position.var) or 0) > 1
        return bool(slides and vars_of(taps) & terms) and position.var in free

    images = list(filter(is_image, operands))
    for image in {load.buffer: load for load in images}.values():
        stage(image, terms)
    for result in {use.buffer: use for use in accesses(nest) if use.buffer in results_of((nest,))}.values():
        for position in along_rows(result)[-1:]:
            has_phases = 1 < (costs.stride(result, position.var) or 0) == costs.trips(*along_rows(result)[:-1])
            if images or has_phases:
                stage(
                    result, free - variables([load for load in operands if position.var in variables(load)]), has_phases
                )


def _crowds(costs: CpuCosts, use: Access, loop: ir.For) -> bool:
    """Whether the loop puts more lines in one set of the first cache than that has room for."""
    stride = (costs.stride(use, loop.var) or 0) * use.buffer.dtype.size
    return costs.trips(loop) * min(stride & -stride, PAGE) > costs.target.l1_bytes
