"""A tensor that is looked up many times over, at places that its channels share, gets its channels last.

A vector of channels is then one load or store, where it would have been a gather or a scatter.
"""

from collections import defaultdict

from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import Path, loops_on, node_paths
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, allocated, touched
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.fusion.nests import is_scheduled
from hybrid.planning.schedule import Schedule, outermost_loops
from hybrid.transforms.rewrites import Stage

_LEAST_VISITS = 8  # to each cell, that pay for copying it


def put_channels_last(schedule: Schedule, costs: CpuCosts) -> None:
    for nest in outermost_loops(schedule.program.body):
        uses: dict[ir.Buffer, list[tuple[Access, Path]]] = defaultdict(list)
        for node, path in () if is_scheduled(nest) else node_paths((nest,)):
            if isinstance(node, Access) and len(node.indices) > 1 and touched(node.indices[-1]):
                uses[node.buffer].append((node, path))
        for buffer, sites in uses.items():
            if buffer in allocated(nest.body):
                continue
            visits = sum(costs.trips(*loops_on(path)) for _, path in sites) * buffer.dtype.size
            axes = set.intersection(*(_channel_axes(costs, access, path) for access, path in sites))
            if axes and visits >= _LEAST_VISITS * costs.bytes(buffer):
                order = tuple(sorted(range(len(buffer.shape)), key=lambda axis: axis == max(axes)))
                schedule.tries(Stage(nest.name, buffer.name, schedule.fresh(f"{buffer.name}_turned"), order))


def _channel_axes(costs: CpuCosts, access: Access, path: Path) -> set[int]:
    """Those that a long loop steps along, while the other indices stay as they are."""
    return {
        axis
        for loop in loops_on(path)
        for axis, index in enumerate(access.indices[:-1])
        if linear.slope(index, loop.var) == ir.Const(1)
        and not touched(index)
        and costs.trips(loop) * access.buffer.dtype.size >= costs.machine.vector_bytes
        and not varying_in(loop).affects(access.indices[:axis] + access.indices[axis + 1 :])
    }
