"""Plans a scan along its own axis: in the lanes of a vector, and where it is long, in blocks on threads."""

import math
from dataclasses import replace

from hybrid.analysis.contractions import costly_parts
from hybrid.analysis.lockstep import Varying, varying_in
from hybrid.analysis.places import loops_on
from hybrid.analysis.scans import DELAY, LINEAR, Scan, scans_of
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find, touched
from hybrid.planning.costs import CpuCosts, instructions, share_of
from hybrid.planning.cpu.threads import mark_shared
from hybrid.planning.scans import isolate_scans
from hybrid.planning.schedule import PlanNest, Schedule, give_up
from hybrid.transforms.rewrites import SetKind
from hybrid.transforms.rewrites.scan_blocks import SplitScan

_FLOAT_DELAY = 2  # cycles that a float's operator keeps the next one waiting, beyond its own
_LEVEL = 2  # cycles for each level of a tree in one register
_TESTED = 3  # and to test its floats and carry them on
_BY_LANE = 7  # cycles to take the operands out of a lane, and put the result back
_STALLS = 1.3  # a tree is deep, and the processor cannot overlap as many as it can of other work
_LEAST_GAIN = 1.2
_FEWEST_VECTORS = 4  # in a loop, whose last few iterations run one by one
_FEWEST_LINKS = 1 / 16  # of the cycles that are worth threads, that are worth the longer code
_WORTH_TWO_PASSES = 16  # times the cycles that are worth threads
_BLOCKS_PER_THREAD = 4


def plan_scan(schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, name: str, threads: bool) -> None:
    loop, place = schedule.find(name)
    is_long = costs.trips(loop) >= _FEWEST_VECTORS * costs.lanes(loop.body)
    is_hot = costs.trips(*loops_on(place.path), loop) >= _FEWEST_LINKS * costs.target.launch_cycles
    if not (is_long and is_hot) or schedule.is_seldom_run(name):
        give_up("it is short")
    scans = isolate_scans(schedule, name)
    loop = schedule.loop(name)
    width, cycles = _in_lanes(costs, loop, scans)
    if threads and _gains_from_threads(costs, loop, scans, cycles):
        with schedule.optional(f"threads for the scan {name}"), schedule.attempt():
            _in_blocks(schedule, costs, plan_any, loop, width, cycles)
    if schedule.loop(name).kind is LoopKind.SERIAL:
        if not _gains_from_lanes(costs, loop, scans):
            give_up("it gains nothing from lanes")
        width = schedule.choices.size(f"vector width of {name}", width, 2 * width)
        schedule.apply(SetKind(name, LoopKind.VECTOR, width, scans=True))


def scanning_cycles(costs: CpuCosts, loop: ir.For, trips: float) -> float:
    """What a vector loop's scans add to its statements. Half a vector, as a rule, is left to run one by one."""
    if not (scans := scans_of(costs.schedule.program, loop)):
        return 0
    return _STALLS * trips * _linking(costs, loop, scans) + loop.width / 2 * max(map(_latency, scans))


def _latency(scan: Scan) -> float:
    waiting = (op for op in find(scan.store.value, ir.Op) if scan.store.buffer in touched(op))
    return sum(instructions(op) + _FLOAT_DELAY * op.args[0].dtype.is_float for op in waiting)


def _varying(loop: ir.For, scans: list[Scan]) -> Varying:
    return varying_in(loop, [scan.store.buffer for scan in scans])


def _trees_of_scales(loop: ir.For, scans: list[Scan]) -> int:
    return sum(_varying(loop, scans).affects(scan.link.scale) for scan in scans if scan.link and scan.link.scale)


def _linking(costs: CpuCosts, loop: ir.For, scans: list[Scan]) -> float:
    """Cycles for each iteration. Scales that vary have a tree too, and are tested."""
    trees = sum(scan.link.op != DELAY for scan in scans if scan.link and scan.link.term) + 2 * _trees_of_scales(
        loop, scans
    )
    in_order = sum(max(_latency(scan), _BY_LANE) for scan in scans if not scan.link)
    lanes = costs.lanes(loop.body, _varying(loop, scans))
    tests = _TESTED * sum(scan.state.dtype.is_float for scan in scans)
    return (_LEVEL * math.log2(lanes) * trees + tests) / lanes + in_order


def _in_lanes(costs: CpuCosts, loop: ir.For, scans: list[Scan]) -> tuple[int, float]:
    """The vector's width, and the cycles for each iteration."""
    varying = _varying(loop, scans)
    lanes, is_light = costs.lanes(loop.body, varying), all(s.link for s in scans) and not _trees_of_scales(loop, scans)
    return lanes * (1 + is_light), costs.lock_step(loop.body, varying, lanes) / lanes + _linking(costs, loop, scans)


def _gains_from_lanes(costs: CpuCosts, loop: ir.For, scans: list[Scan]) -> bool:
    """One by one, light work hides behind the links, and branches skip some of it."""
    heavy = sum(costs.own(replace(op, args=())) for op in costly_parts(loop.body))
    one_by_one = max(costs.best(loop.body) / 2, heavy + max(map(_latency, scans)))
    return _LEAST_GAIN * _in_lanes(costs, loop, scans)[1] < one_by_one


def _gains_from_threads(costs: CpuCosts, loop: ir.For, scans: list[Scan], cycles: float) -> bool:
    """The terms are worked out twice, and a linear recurrence's summary takes as long as two scans."""
    machine, is_linear = costs.target, any(scan.link and scan.link.op == LINEAR for scan in scans)
    is_long = costs.trips(loop) * cycles >= _WORTH_TWO_PASSES * machine.launch_cycles
    return is_long and machine.threads >= (4 if is_linear else 2)


def _in_blocks(
    schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, loop: ir.For, width: int, cycles: float
) -> None:
    length = share_of(costs.trips(loop), _BLOCKS_PER_THREAD * costs.target.threads, width)
    step = SplitScan(loop.name, length, *(schedule.fresh(f"{loop.name}_{s}") for s in ("summary", "carry", "block")))
    schedule.apply(step)
    if not schedule.is_parallel(schedule.loop(step.blocks)):
        give_up("its blocks share a sum")
    plan_any(schedule.nests_in(step.summaries)[0].name, False)
    schedule.apply(SetKind(loop.name, LoopKind.VECTOR, width, scans=True))
    for each in (step.summaries, step.blocks):
        mark_shared(schedule, costs, [each], costs.trips(schedule.loop(each)) * length * cycles)
