"""Sends past the caches the outputs that they could not hold, which saves reading each line before it is written."""

from collections import defaultdict

from hybrid.analysis.places import loops_on, statement_paths
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses
from hybrid.schedule.cpu.costs import Costs
from hybrid.schedule.rewrites import Stream
from hybrid.schedule.schedule import Schedule


def stream_outputs(schedule: Schedule, costs: Costs) -> None:
    """For a planned program. An output qualifies if one vector loop is all that touches it."""
    program, machine = schedule.program, costs.machine
    large = [output for output in program.outputs if costs.bytes(output) >= machine.l3_bytes * machine.threads]
    writers: dict[ir.Buffer, list[tuple[ir.Store, ir.For]]] = defaultdict(list)
    for stmt, path in statement_paths(program.body) if large else ():
        if isinstance(stmt, ir.Store) and stmt.buffer in large:
            writers[stmt.buffer] += [(stmt, loop) for loop in loops_on(path) if loop.kind is ir.LoopKind.VECTOR]
    for output in large:
        match writers[output]:
            case [(store, axis)] if len(accesses(program.body, output)) == 1 and costs.stride(store, axis.var) == 1:
                schedule.apply(Stream(axis.name, output.name))
