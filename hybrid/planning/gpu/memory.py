"""Where the private tensors of a launch live: in registers, in shared memory, or, if too large, in the device's."""

import math
from collections.abc import Collection, Iterable, Sequence

from hybrid.analysis.places import loops_on, node_paths
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, allocated
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.transforms.rewrites import Expand, Lift, Split

_ALIGNMENT = 16
_LONGEST_WAVE = 1 << 20  # iterations


def fixed_bytes(buffers: Iterable[ir.Buffer]) -> float:
    """The room that these tensors take. A block or a thread has none for a size that is not known until the call."""
    total = 0
    for buffer in buffers:
        if buffer.shape:
            cells = linear.product(buffer.shape)
            if not all(isinstance(extent, ir.Const) for extent in buffer.shape) or not isinstance(cells, ir.Const):
                return math.inf
            total += math.ceil(max(cells.value, 1) * buffer.dtype.size / _ALIGNMENT) * _ALIGNMENT
    return total


def in_registers(block: ir.Block, buffer: ir.Buffer, threads: Collection[str]) -> bool:
    """Whether each thread uses only its own part: these loops' counters index the same axes in every access."""
    owners = set()
    for node, path in node_paths(block):
        if isinstance(node, Access) and node.buffer == buffer:
            loops = [loop for loop in loops_on(path) if loop.name in threads]
            own: list[tuple[ir.Expr, ...]] = [(loop.var, loop.start, loop.stop) for loop in loops]
            axes: list[tuple[ir.Expr, ...]] = [
                (at, build.ZERO, n) for at, n in zip(node.indices, buffer.shape, strict=True)
            ]
            if not own or not all(each in axes for each in own):
                return False
            owners.add(tuple(map(axes.index, own)))
    return len(owners) < 2 and fixed_bytes([buffer]) < math.inf


def in_waves(costs: GpuCosts, free: Sequence[str], tensors: Iterable[ir.Buffer]) -> list[str]:
    """Has the host run the free loops a part at a time, so that every iteration of a part can have these tensors.

    Gives the loops within a part.
    """
    schedule, budget = costs.schedule, ir.Const(costs.gpu.scratch_bytes)
    each = linear.add(*(linear.product((*buffer.shape, buffer.dtype.size)) for buffer in tensors))
    host: list[str] = []
    within: list[str] = []
    for name in reversed(free):
        loop, place = schedule.find(name)
        most = place.ranges.ceiling(linear.extent(loop)) or ir.Const(_LONGEST_WAVE)
        amount = _even_share(build.op("max", build.op("min", most, ir.Const(_LONGEST_WAVE)), build.ONE), each, budget)
        if not isinstance(amount, ir.Const) or amount != most:
            step = Split(name, amount, schedule.fresh(f"{name}_wave"), schedule.fresh(name))
            schedule.apply(step)
            host.insert(0, step.outer)
            name = step.inner
        within.insert(0, name)
        each = linear.mul(each, amount)
    schedule.reorder([*host, *within])
    return within


def _even_share(count: ir.Expr, each: ir.Expr, budget: ir.Const) -> ir.Expr:
    """How many go in one of the fewest equal parts that fit the budget. As a quotient, isl need not look into it."""
    if count == build.ONE:
        return count
    parts = linear.ceil_div(linear.mul(count, each), budget)
    return linear.add(build.op("floordiv", linear.sub(count, 1), build.op("max", parts, build.ONE)), 1)


def evict(costs: GpuCosts, free: Sequence[str], limit: float, interleaved: bool) -> list[str]:
    """The largest private tensors move to the device's memory, until the others fit the limit. Gives the free loops.

    `interleaved` puts the copies of a cell side by side, for iterations that neighbouring threads will run.
    """
    schedule = costs.schedule
    tensors = sorted(allocated(schedule.loop(free[-1]).body), key=lambda each: (fixed_bytes([each]), each.name))
    leaving = [buffer for at, buffer in enumerate(tensors) if fixed_bytes(tensors[: at + 1]) > limit]
    return move_out(costs, free, leaving, interleaved) if leaving else list(free)


def move_out(costs: GpuCosts, free: Sequence[str], tensors: Sequence[ir.Buffer], interleaved: bool) -> list[str]:
    schedule, within = costs.schedule, in_waves(costs, free, tensors)
    for buffer in tensors:
        schedule.apply(Lift(within[-1], buffer.name))
        for name in reversed(within):
            schedule.apply(Expand(name, buffer.name, len(buffer.shape) if interleaved else 0))
    return within
