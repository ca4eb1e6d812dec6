"""Takes the checks out of innermost loops over runs of elements that data places, such as a sparse matrix's rows."""

from hybrid.analysis.places import loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in, statements
from hybrid.planning.costs import UNKNOWN_TRIPS, CpuCosts
from hybrid.planning.schedule import Schedule
from hybrid.transforms.rewrites.bounds_versioning import VersionOnBounds, even_checks


def version_on_bounds(schedule: Schedule, costs: CpuCosts) -> None:
    for name in [loop.name for loop in loops_in(schedule.program.body) if find(loop, ir.Check)]:
        loop, place = schedule.find(name)
        is_innermost = not any(isinstance(stmt, ir.For | ir.While) for stmt in statements(loop.body))
        is_open = is_innermost and not (loop.fixed or schedule.is_seldom_run(name))
        if not (is_open and costs.trips(loop) >= UNKNOWN_TRIPS and even_checks(loop, place)):
            continue
        if not any(map(costs.vectorisable, loops_on(place.path))):  # in its lanes, both versions would run
            schedule.tries(VersionOnBounds(name, costs.lanes(loop.body)))
