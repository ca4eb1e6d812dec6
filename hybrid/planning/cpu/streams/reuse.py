"""Finds the loops whose neighbouring iterations load the same vectors, so that they gain from running jammed."""

from collections.abc import Sequence

from hybrid.analysis.lockstep import has_exits, varying_in
from hybrid.analysis.places import loops_on, node_paths
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Access, may_fault, node_count, statements, variables, written
from hybrid.planning.costs import is_reread
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Machine
from hybrid.transforms.rewrites.kinds import control_obstacle

ROWS = Machine.jammed_rows
_LEAST_SHARED = 0.25  # of the cycles that go to vector loads and stores
_LARGEST = 250  # nodes in a body that is written out for each row
_WIDEST_WINDOW = 7
_LEAST_WORK = 2  # launches' worth of cycles, below which more code would only slow the compiler
_FEWEST_GROUPS = 4  # of rows, for each thread


def gains_from_jam(schedule: Schedule, costs: CpuCosts, around: Sequence[ir.For], axes: Sequence[ir.For]) -> bool:
    """For the last of the loops `around`, which holds the vector loops `axes`."""
    rows, machine = around[-1], costs.machine
    if costs.trips(rows) < 2 * ROWS or costs.trips(*around) < ROWS * _FEWEST_GROUPS * machine.threads:
        return False
    if control_obstacle(rows, ir.LoopKind.JAM) or has_exits(rows.body) or may_fault(rows):
        return False
    if any(isinstance(stmt, ir.If) and rows.var in variables(stmt.condition) for stmt in statements(rows.body)):
        return False  # each row would go its own way
    if node_count(rows) > _LARGEST or any(rows.var in variables((axis.start, axis.stop)) for axis in axes):
        return False
    traffic = [_traffic(schedule.program, costs, rows, axis) for axis in axes]
    total = sum(cycles for cycles, _ in traffic)
    is_large = total * costs.trips(*around) >= _LEAST_WORK * machine.launch_cycles
    passes = [(cycles, shared) for cycles, shared in traffic if cycles > total / (4 * len(axes))]
    return (
        is_large and all(shared >= _LEAST_SHARED * cycles for cycles, shared in passes) and schedule.is_parallel(rows)
    )


def is_window(loop: ir.For) -> bool:
    """Whether it is short enough to be written out."""
    return isinstance(count := linear.extent(loop), ir.Const) and count.value <= _WIDEST_WINDOW


def _overlap(costs: CpuCosts, cell: ir.Load, rows: ir.For, window: ir.For) -> float:
    """The share of a window that the next row's covers too."""
    step, inner = costs.stride(cell, rows.var), costs.stride(cell, window.var)
    if not (is_window(window) and step and inner) or step % inner:
        return 0
    return max(0, 1 - abs(step // inner) / costs.trips(window))


def _traffic(program: ir.Program, costs: CpuCosts, rows: ir.For, axis: ir.For) -> tuple[float, float]:
    """The cycles of one row's vector loads and stores, and those of the loads that the row before has made too."""
    sites, varying, lanes = _vector_accesses(costs, axis), varying_in(axis), costs.lanes(axis.body)
    changing = written(program.body)  # LLVM cannot keep a load of these across the stores of the row before
    has_stores = any(cell.buffer in changing for cell in sites)
    total = shared = 0.0
    for cell, inner in sites.items():
        cycles = costs.trips(axis, *inner) / lanes * costs.own(cell, varying, lanes)
        total += cycles
        # Beside a stream of stores, a row that is always the same, such as a bias, costs nothing to load again.
        is_free = has_stores and costs.stride(cell, rows.var) == 0 and costs.stride(cell, axis.var) == 1
        if cell.buffer not in changing and not is_free:
            overlaps = (_overlap(costs, cell, rows, loop) for loop in inner)
            shared += cycles * (1 if is_reread(cell, rows, list(sites)) else max(overlaps, default=0))
    return total, shared


def _vector_accesses(costs: CpuCosts, axis: ir.For) -> dict[ir.Load, list[ir.For]]:
    """The cells that differ between lanes, each with the loops around it inside the axis."""
    return {
        ir.Load(node.buffer, node.indices): loops_on(path)
        for node, path in node_paths(axis.body)
        if isinstance(node, Access) and costs.stride(node, axis.var) != 0
    }
