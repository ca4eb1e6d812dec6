"""Brings a loop to the form of a scan, for both planners."""

from hybrid.analysis.scans import Scan, carried_scalars, previous_element, scans_of
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, results_of, variables
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.rewrites import Stage
from hybrid.transforms.rewrites.scans import Carry, Isolate
from hybrid.transforms.rewrites.search import as_search


def is_recurrence(schedule: Schedule, loop: ir.For) -> bool:
    return not as_search(loop) and schedule.is_ordered(loop)


def carry_elements(schedule: Schedule, name: str) -> None:
    """A store and a load would take longer than a link does."""
    for buffer in (each.name for each in results_of(schedule.loop(name).body) if each.shape):
        while previous_element(schedule.loop(name), buffer):
            if not schedule.tries(Carry(name, buffer, schedule.fresh(f"{buffer}_last"))):
                break


def isolate_scans(schedule: Schedule, name: str, parted: bool = False) -> list[Scan]:
    """Gives up unless all that the loop carries can be scalars, each assigned once."""
    carry_elements(schedule, name)
    loop = schedule.loop(name)
    for buffer in [each.buffer for each in schedule.carried(loop)]:
        if not ir.in_register(schedule.program, buffer):
            if loop.var in variables([index for use in accesses(loop, buffer) for index in use.indices]):
                give_up("its iterations share more than one element")
            schedule.apply(Stage(name, buffer.name, schedule.fresh(f"{buffer.name}_scalar")))
    if not carried_scalars(schedule.program, schedule.loop(name)):
        give_up("it carries nothing")
    schedule.apply(Isolate(name, parted))
    return scans_of(schedule.program, schedule.loop(name)) or give_up("it is no scan")
