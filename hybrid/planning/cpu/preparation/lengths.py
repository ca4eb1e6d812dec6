"""A loop whose length is data gets a known limit, so that its indices need no checks."""

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, touched
from hybrid.planning.schedule import Schedule
from hybrid.transforms.rewrites import Limit


def limit_lengths(schedule: Schedule) -> None:
    for loop in loops_in(schedule.program.body):
        if touched(loop.stop) and isinstance(loop.start, ir.Const) and find(loop, ir.Check) and not loop.fixed:
            schedule.tries(Limit(loop.name, schedule.fresh(f"{loop.name}_length")))
