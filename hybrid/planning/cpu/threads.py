"""Chooses the loops of a perfect nest that threads share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.traversal import touched, variables
from hybrid.planning.costs import CpuCosts, share_of
from hybrid.planning.schedule import Schedule, outermost_loops
from hybrid.planning.targets import CACHE_LINE, PAGE

TASKS_PER_THREAD = 8  # enough that a slow core delays the rest by little
_LIGHTER = 4  # times, that a nest may be than pays for threads, and still go where its data is
_SMALL_SHARE = 1 / 16  # of the work, that partial results may add
_FAIR_SHARE = 1 / 4  # and that they may add to give every thread one
_STOLEN_LINE = 64  # cycles, to get a line back from another core
_FEWEST_PAGES = 4  # in a row of light work that threads share


@dataclass
class Sharing:
    """A nest restructured for threads. `mark_shared` is called once everything inside it has been planned."""

    loops: list[str]  # the nest's other loops, outermost first; a loop that was split is now its inner part
    shared: list[str] = field(default_factory=list)
    cycles: float = 0  # of the shared loops
    unplanned: list[str] = field(default_factory=list)  # new nests, in the tasks or after them


def pays(costs: CpuCosts, cycles: float) -> bool:
    return costs.target.threads > 1 and cycles >= costs.target.launch_cycles


def mark_shared(schedule: Schedule, costs: CpuCosts, shared: Sequence[str], cycles: float) -> None:
    if shared:
        iterations = costs.trips(*map(schedule.loop, shared))
        grain = max(1, int(iterations * costs.target.launch_cycles / 4 / max(cycles, 1)))
        for name in shared:
            if not schedule.mark(name, LoopKind.PARALLEL, grain):
                break


def share_out(schedule: Schedule, costs: CpuCosts, names: list[str], axis: str | None = None) -> Sharing:
    """Threads take the outermost independent loops; failing that, parts of a reduction, or a loop from further in."""
    for depth, name in enumerate(names):
        cycles = costs.best((schedule.loop(name),))
        if not depth and _follows_its_data(schedule, costs, name, cycles):
            cycles = costs.target.launch_cycles
        if not pays(costs, cycles):
            break
        for rule in (_leading_loops, _partial_results, _hoisted_loop):
            with schedule.attempt():
                if sharing := rule(schedule, costs, names[depth:], axis):
                    sharing.loops, sharing.cycles = names[:depth] + sharing.loops, cycles
                    return sharing
        if name == axis:
            break
    return Sharing(names)


def _follows_its_data(schedule: Schedule, costs: CpuCosts, name: str, cycles: float) -> bool:
    """Whether a light nest shares tensors with a neighbour on threads. Alone, it would drag them from core to core."""
    loop, place = schedule.find(name)
    if not place.path or pays(costs, cycles) or not pays(costs, _LIGHTER * cycles):
        return False
    tensors = {buffer for buffer in touched(loop) if buffer.shape}
    neighbours = (each for each in outermost_loops(sum(schedule.neighbours(name), ())) if touched(each) & tensors)
    return any(pays(costs, costs.best((each,))) and schedule.is_parallel(each) for each in neighbours)


def _wanted(costs: CpuCosts) -> int:
    return costs.target.threads * TASKS_PER_THREAD


def _in_blocks(schedule: Schedule, costs: CpuCosts, loop: ir.For, pieces: int) -> tuple[str, str]:
    """Blocks of the vector axis are whole groups of vectors, so that only the last has a tail."""
    lanes = costs.lanes(loop.body)
    granule = min(4 * lanes, max(lanes, power_of_two_below(costs.trips(loop) // costs.target.threads)))
    return schedule.split(loop.name, share_of(costs.trips(loop), pieces, granule))


def _leading_loops(schedule: Schedule, costs: CpuCosts, names: list[str], axis: str | None) -> Sharing | None:
    shared: list[ir.For] = []
    for loop in map(schedule.loop, names):
        rectangular = not variables((loop.start, loop.stop)) & {outer.var for outer in shared}
        if costs.trips(*shared) >= _wanted(costs) or not rectangular or not schedule.is_parallel(loop):
            break
        if loop.name == axis:
            blocks, inner = _in_blocks(schedule, costs, loop, math.ceil(_wanted(costs) / costs.trips(*shared)))
            return Sharing([inner, *names[len(shared) + 1 :]], [*names[: len(shared)], blocks])
        shared.append(loop)
    # Too few iterations would leave cores idle, when what is inside has enough work to be shared itself.
    tasks = costs.trips(*shared)
    if not shared or (tasks < costs.target.threads and pays(costs, costs.best(shared[:1]) / tasks / 8)):
        return None
    return Sharing(names[len(shared) :], names[: len(shared)])


def _partial_results(schedule: Schedule, costs: CpuCosts, names: list[str], axis: str | None) -> Sharing | None:
    loop = schedule.loop(names[0])
    dependences = schedule.carried(loop)
    if not dependences or not all(dependence.reducer for dependence in dependences):
        return None
    cycles, size = costs.best((loop,)), sum(costs.bytes(dependence.buffer) for dependence in dependences)
    part_cycles = 4 * math.ceil(size / costs.target.vector_bytes)
    parts = min(_wanted(costs), costs.trips(loop))
    parts = min(parts, int(cycles * _SMALL_SHARE / part_cycles)) if size > 64 else parts
    if size > costs.target.l2_bytes:  # each part then goes to memory and back
        parts = min(parts, costs.target.threads)
    if costs.target.threads * part_cycles <= cycles * _FAIR_SHARE:
        parts = max(parts, min(costs.target.threads, costs.trips(loop)))
    if parts < 2:
        return None
    if loop.name == axis:
        blocks, inner = _in_blocks(schedule, costs, loop, parts)
    else:
        blocks, inner = schedule.split(loop.name, math.ceil(costs.trips(loop) / parts), "part")
    combiners = [schedule.factor(blocks, each.buffer)[1] for each in dependences]
    fills = [stmt.name for stmt in schedule.loop(blocks).body if isinstance(stmt, ir.For) and stmt.name != inner]
    return Sharing([inner, *names[1:]], [blocks], unplanned=fills + combiners)


def _hoisted_loop(schedule: Schedule, costs: CpuCosts, names: list[str], axis: str | None) -> Sharing | None:
    if schedule.is_parallel(schedule.loop(names[0])):
        return None
    inner = [loop for loop in map(schedule.loop, names[1:]) if costs.trips(loop) >= costs.target.threads]
    loop = next((loop for loop in inner if schedule.is_parallel(loop)), None)
    if loop is None:
        return None
    pieces = _wanted(costs)
    if loop.name == axis:
        # Each task walks down a strip. If that is narrow, its prefetcher takes the lines that a neighbour is writing.
        row_bytes = costs.trips(loop) * costs.target.vector_bytes // costs.lanes(loop.body)
        writes = [use.indices for use in costs.memory_accesses(loop.body) if not isinstance(use, ir.Load)]
        writes_rows = any(ir.Var(name) in variables(at) for at in writes for name in names if name != axis)
        if not writes_rows or costs.best((loop,)) > _STOLEN_LINE * row_bytes / CACHE_LINE:
            strips = max(costs.target.threads, row_bytes // PAGE)
        elif (strips := row_bytes // PAGE) < _FEWEST_PAGES:
            return None
        blocks, part = _in_blocks(schedule, costs, loop, min(pieces, strips))
    else:
        blocks, part = schedule.split(loop.name, math.ceil(costs.trips(loop) / pieces))
    rest = [part if name == loop.name else name for name in names]
    schedule.reorder([blocks, *rest])
    return Sharing(rest, [blocks])
