"""Gives a nest transposed copies of the tensors whose rows its vector axis would cross."""

from collections import Counter, defaultdict

from hybrid.analysis.lockstep import varying_in
from hybrid.analysis.places import Path, access_paths, loops_on
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, accesses, allocated, find, loops_in, touched, variables, written
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.schedule import Schedule, give_up, is_scheduled, outermost_loops
from hybrid.transforms.rewrites import Stage

_LEAST_VISITS = 8  # to each element, that pay for copying it


def turn_columns(schedule: Schedule, costs: CpuCosts) -> None:
    """A matrix that a nest takes one column after another, as in Gram-Schmidt, is transposed for the whole nest."""
    for nest in outermost_loops(schedule.program.body):
        visits: Counter[ir.Buffer] = Counter()
        for node, path in () if is_scheduled(nest) else access_paths((nest,)):
            if _goes_down_a_column(schedule, node, loops_on(path)):
                visits[node.buffer] += costs.trips(*loops_on(path)) * node.buffer.dtype.size
        for buffer, count in visits.items():
            if count >= _LEAST_VISITS * costs.bytes(buffer):
                with schedule.attempt():
                    _stage(schedule, nest.name, buffer, len(buffer.shape) - 2)


def _goes_down_a_column(schedule: Schedule, access: Access, loops: list[ir.For]) -> bool:
    """Whether the innermost loop does, and the column is chosen by a loop that runs in order and never picks a row."""
    if len(access.indices) < 2 or len(loops) < 3 or loops[-1].var not in variables(access.indices[-2]):
        return False
    return any(
        loop.var in variables(access.indices[-1])
        and loop.var not in variables([use.indices[-2] for use in accesses(loop, access.buffer)])
        and schedule.is_ordered(schedule.loop(loop.name))
        for loop in loops[:-2]
    )


def crossed_tensors(nest: ir.For, loop_vars: set[ir.Var]) -> dict[ir.Buffer, int]:
    """Each with the axis that the loop variables run along."""
    lanes, private = loop_vars & {loop.var for loop in loops_in((nest,))}, allocated(nest.body)
    return {
        access.buffer: axis
        for access in accesses(nest)
        for axis, index in enumerate(access.indices[:-1])
        if variables(index) & lanes and not variables(access.indices[-1]) & lanes and access.buffer not in private
    }


def turn_crossed(schedule: Schedule, name: str, loop_vars: set[ir.Var]) -> None:
    for buffer, axis in crossed_tensors(schedule.loop(name), loop_vars).items():
        with schedule.attempt():
            _stage(schedule, name, buffer, axis)


def stage_results(schedule: Schedule, name: str) -> None:
    """So that the nest no longer writes the tensors whose other elements are its operands."""
    nest = schedule.loop(name)
    operands = touched([update.value for update in find(nest, ir.Update)])
    for buffer in sorted(operands & written((nest,)) - allocated(nest.body), key=lambda buffer: buffer.name):
        with schedule.attempt():
            _stage(schedule, name, buffer)
            if buffer not in touched(schedule.loop(name)):
                give_up("its operands went to the copy too")


def _stage(schedule: Schedule, name: str, buffer: ir.Buffer, last_axis: int | None = None, tight: bool = True) -> None:
    order = sorted(range(len(buffer.shape)), key=lambda axis: axis == last_axis)
    schedule.apply(Stage(name, buffer.name, schedule.fresh(f"{buffer.name}_tile"), tuple(order), tight))


def put_channels_last(schedule: Schedule, costs: CpuCosts) -> None:
    """A tensor that is looked up many times over, at places that its channels share, gets its channels last.

    A vector of channels is then one load or store, where it would have been a gather or a scatter.
    """
    for nest in outermost_loops(schedule.program.body):
        uses: dict[ir.Buffer, list[tuple[Access, Path]]] = defaultdict(list)
        for node, path in () if is_scheduled(nest) else access_paths((nest,)):
            if len(node.indices) > 1 and touched(node.indices[-1]):
                uses[node.buffer].append((node, path))
        for buffer, sites in uses.items():
            visits = sum(costs.trips(*loops_on(path)) for _, path in sites) * buffer.dtype.size
            axes = set.intersection(*(_channel_axes(costs, access, path) for access, path in sites))
            if axes and buffer not in allocated(nest.body) and visits >= _LEAST_VISITS * costs.bytes(buffer):
                with schedule.attempt():
                    _stage(schedule, nest.name, buffer, max(axes), tight=False)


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
