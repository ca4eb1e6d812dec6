"""Helps the caches with tensors that are too large for them."""

from collections import defaultdict

from hybrid.analysis.places import loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, loops_in
from hybrid.planning.cpu.costs import CpuCosts
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import CACHE_LINE
from hybrid.transforms.rewrites import NonTemporal, Prefetch

_ROWS_IN_CACHE = 8


def _overflows_caches(costs: CpuCosts, buffer: ir.Buffer) -> bool:
    return costs.bytes(buffer) >= costs.machine.l3_bytes * costs.machine.threads


def streams_rows(costs: CpuCosts, store: ir.Store, rows: ir.Var) -> bool:
    """Whether the store should go past the caches, in rows that each start a line."""
    row_bytes = (costs.stride(store, rows) or 1) * store.buffer.dtype.size
    return _overflows_caches(costs, store.buffer) and row_bytes % CACHE_LINE == 0


def stream_outputs(schedule: Schedule, costs: CpuCosts) -> None:
    """An output that one vector loop writes goes past the caches, which saves reading each line first."""
    program = schedule.program
    large = [output for output in program.outputs if _overflows_caches(costs, output)]
    writers: dict[ir.Buffer, list[tuple[ir.Store, ir.For]]] = defaultdict(list)
    for stmt, path in statement_paths(program.body) if large else ():
        if isinstance(stmt, ir.Store) and stmt.buffer in large:
            writers[stmt.buffer] += [(stmt, loop) for loop in loops_on(path) if loop.kind is ir.LoopKind.VECTOR]
    for output in large:
        match writers[output]:
            case [(store, axis)] if len(accesses(program.body, output)) == 1 and costs.stride(store, axis.var) == 1:
                schedule.apply(NonTemporal(axis.name, output.name))


def fetch_next_rows(schedule: Schedule, costs: CpuCosts) -> None:
    """Memory would idle while a row is gone over a second time, so that pass fetches the next row."""
    machine = costs.machine
    large = [each for each in schedule.program.inputs if costs.bytes(each) > machine.l2_bytes * machine.threads]
    for rows in loops_in(schedule.program.body) if large else ():
        passes = [stmt for stmt in rows.body if isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTOR]
        for buffer in large:
            reads = [(each, use) for each in passes if not loops_in(each.body) for use in accesses(each, buffer)[:1]]
            if len(reads) > 1:
                second, read = reads[1]
                step, row_bytes = costs.stride(read, rows.var), costs.trips(second) * buffer.dtype.size
                if step and costs.stride(read, second.var) == 1 and row_bytes <= machine.l2_bytes // _ROWS_IN_CACHE:
                    schedule.apply(Prefetch(second.name, buffer.name, step))
