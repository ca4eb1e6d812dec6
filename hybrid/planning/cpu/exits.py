"""Prepares loops that each element leaves in its own time, so that several elements can run them in vector lanes."""

from dataclasses import replace

from hybrid.analysis.places import innermost
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import loops_in, statements, touched, variables
from hybrid.planning.schedule import Schedule, is_scheduled, outermost_loops
from hybrid.transforms.rewrites import Stage
from hybrid.transforms.rewrites.early_exit import ExitEarly, as_masked_iteration


def prepare_exits(schedule: Schedule) -> None:
    """Their state goes in registers, since a store under a mask is slow, and the load after it has to wait."""
    nests = [nest for nest in outermost_loops(schedule.program.body) if not is_scheduled(nest)]
    for name in [loop.name for loop in loops_in(nests)]:
        loop, *elements = schedule.band(name)
        body = innermost(loop)
        if not loops_in(body) and as_masked_iteration(replace(loop, body=body)) and schedule.is_ordered(loop):
            with schedule.attempt():
                schedule.reorder([*(each.name for each in elements), name])
                _promote(schedule, name, body, each_iteration=False)
                schedule.apply(ExitEarly(name))
        elif repeated := [stmt for stmt in loop.body if isinstance(stmt, ir.While) and not loops_in(stmt.body)]:
            _promote(schedule, name, tuple(repeated), each_iteration=True)


def _promote(schedule: Schedule, name: str, block: ir.Block, each_iteration: bool) -> None:
    moving = set() if each_iteration else {ir.Var(name)}
    writes = [stmt for stmt in statements(block) if isinstance(stmt, ir.Store | ir.Update) and stmt.indices]
    for buffer, indices in dict.fromkeys((write.buffer, write.indices) for write in writes):
        if not (touched(indices) or variables(indices) & moving):
            schedule.tries(
                Stage(name, buffer.name, schedule.fresh(f"{buffer.name}_scalar"), each_iteration=each_iteration)
            )
