"""What several rules share: ways to reshape a nest, and to place its private tensors in registers or in memory."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, takewhile

from hybrid.analysis.places import access_paths, band, loops_on
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import Indices, LoopKind
from hybrid.ir.traversal import accesses, allocated, find, loops_in, touched, variables, vars_of
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.rewrites import Collapse, Expand, Pad, SetKind, Split, Stage
from hybrid.transforms.rewrites.search import LocateEach, as_contest, as_search
from hybrid.transforms.rewrites.staging import sweeping

_LONGEST_NAME = 16

Kinds = list[SetKind]  # for the loops of one launch, outermost first. They wait until it has its final shape
_ALIGNMENT = 16
_LONGEST_ROUND = 1 << 20  # iterations


def launch(schedule: Schedule, grid: Sequence[str], kinds: Kinds) -> None:
    """Gives up if the blocks or threads are refused. Vectors and unrolling are only wishes."""
    for name in grid:
        schedule.apply(SetKind(name, LoopKind.BLOCK))
    for step in kinds:
        if step.kind in ir.GPU_KINDS:
            schedule.apply(step)
    for step in kinds:
        if step.kind not in ir.GPU_KINDS:
            schedule.tries(step)


def names_of(loops: Sequence[ir.For]) -> list[str]:
    return [loop.name for loop in loops]


def is_constant(loop: ir.For) -> bool:
    return isinstance(linear.extent(loop), ir.Const)


def free_outermost(costs: GpuCosts, name: str, wanted: int, may_crowd: bool = True) -> list[str]:
    """Moves to the outside of a perfect nest the loops whose iterations can all run at once. Gives their names.

    Loops that need atomic updates are among them only if the others have fewer iterations than wanted.
    `may_crowd` allows, last of all, those whose iterations all update the same elements.
    """
    schedule, order = costs.schedule, names_of(costs.schedule.band(name))
    count, atomic = 0, False
    for suits in (_is_independent, _is_scatter, *[_is_crowded] * may_crowd):
        for candidate in order[count:]:
            free, loop = [*map(schedule.loop, order[:count])], schedule.loop(candidate)
            is_wanted = suits is _is_independent or (atomic and suits is _is_scatter) or costs.trips(*free) < wanted
            if is_wanted and suits(costs, loop):
                with schedule.attempt():
                    moved = [*order[:count], candidate, *(each for each in order[count:] if each != candidate)]
                    if variables((loop.start, loop.stop)) & {each.var for each in free}:
                        give_up("the nest is not rectangular")
                    schedule.reorder(moved)
                    if not suits(costs, schedule.loop(candidate)) or (free and touched(loop.stop)):
                        give_up("it is only free inside the others")
                    order, count, atomic = moved, count + 1, suits is not _is_independent
    return order[:count]


def _is_independent(costs: GpuCosts, loop: ir.For) -> bool:
    return costs.is_loose(loop) and not costs.schedule.carried(loop)


def _is_scatter(costs: GpuCosts, loop: ir.For) -> bool:
    return costs.is_loose(loop) and costs.scatters(loop)


def _is_crowded(costs: GpuCosts, loop: ir.For) -> bool:
    """Its iterations all update one row, among work of their own that keeps the loop over that row inside."""
    has_own_work = bool(loops_in(band(loop)[-1].body)) or len(band(loop)) == 1
    return has_own_work and costs.is_loose(loop) and not costs.totals(loop)


def collapsed(schedule: Schedule, names: Sequence[str]) -> str:
    """One loop over a perfect nest. Tiles are padded first, so that only constants divide the loop variable."""
    *outer, name = names
    for each in reversed(outer):
        if not is_constant(schedule.loop(name)):
            schedule.tries(Pad(name))
        step = Collapse(each, schedule.fresh(f"{each}_{name}" if len(each + name) < _LONGEST_NAME else "element"))
        schedule.apply(step)
        name = step.collapsed
    return name


def collapsed_if_constant(schedule: Schedule, names: Sequence[str]) -> list[str]:
    """Fuses the innermost loops for as long as their lengths are known. Gives the loops that are left."""
    count = len(list(takewhile(is_constant, map(schedule.loop, reversed(names[1:])))))
    with schedule.attempt():
        return [*names[: -count - 1], collapsed(schedule, names[-count - 1 :])]
    return list(names)


def in_order_of_reach(costs: GpuCosts, names: Sequence[str]) -> list[str]:
    """Reorders a perfect nest, if it may, so that its innermost loop is the best for neighbouring threads."""
    schedule = costs.schedule
    body = schedule.loop(names[-1]).body
    loops = [schedule.loop(name) for name in names]
    axis = min(reversed(loops), key=lambda loop: (costs.trips(loop) < 2, costs.traffic(body, loop.var)))
    others = sorted((loop for loop in loops if loop is not axis), key=lambda loop: -costs.reach(body, loop.var))
    return schedule.try_reorder(names_of([*others, axis]), names)


def stage_totals(costs: GpuCosts, name: str) -> None:
    """Each element that the loop accumulates into throughout gets a scalar.

    An element that is not given its first value here may be one that other threads update too, so it is not read early.
    """
    schedule = costs.schedule
    loop = schedule.loop(name)
    for buffer in costs.totals(loop):
        beside = chain(*schedule.neighbours(name))
        starts_here = any(isinstance(stmt, ir.Store) and stmt.buffer == buffer for stmt in beside)
        elements = {use.indices for use in accesses(loop, buffer)}
        for _ in elements if buffer.shape or costs.is_far(buffer) else ():
            scalar = schedule.fresh(f"{buffer.name}_scalar")
            steps = (Stage(name, buffer.name, scalar, partial=partial) for partial in (not starts_here, starts_here))
            any(map(schedule.tries, steps))


def reducing_loops(costs: GpuCosts, name: str) -> list[ir.For]:
    """Gives a reduction's totals scalars. Returns the outer loops of its perfect nest whose order is then free."""
    stage_totals(costs, name)
    return list(takewhile(costs.is_loose, costs.schedule.band(name)))


def stage_inner_totals(costs: GpuCosts, name: str) -> None:
    for loop in loops_in(costs.schedule.loop(name).body):
        if find(loop, ir.Update):
            stage_totals(costs, loop.name)


def locate(costs: GpuCosts, name: str) -> list[str]:
    """A nest that searches for its best iteration becomes two reductions. Gives them, or nothing for any other nest."""
    schedule = costs.schedule
    loops = schedule.band(name)
    if as_search(loops[-1]) and not touched(loops[-1].start) and not any(map(costs.is_loose, loops)):
        with schedule.attempt():
            return schedule.locate(collapsed(schedule, names_of(loops)))
    return []


def locate_scattered(costs: GpuCosts) -> None:
    """So does a long nest that searches for the best iteration of each key, as a depth buffer does."""
    schedule = costs.schedule
    for nest in loops_at(schedule.program.body):
        for depth, loop in enumerate(band(nest)):
            contest = as_contest(loop) if costs.trips(*band(nest)[: depth + 1]) > costs.target.launch_work else None
            if contest and touched(contest.best.indices):
                with schedule.attempt():
                    schedule.apply(LocateEach(collapsed(schedule, names_of(band(nest)[: depth + 1]))))
                break


def swept_axes(body: ir.Block, buffer: ir.Buffer) -> tuple[int, ...]:
    """The axes along which those statements' own loops move."""
    columns = zip(*(use.indices for use in accesses(sweeping(body, buffer), buffer)), strict=True)
    return tuple(axis for axis, indices in enumerate(columns) if variables(indices) & vars_of(loops_in(body)))


def stage_slice(schedule: Schedule, name: str, buffer: ir.Buffer, axes: tuple[int, ...]) -> str | None:
    """Gives each iteration a copy of its slice of a buffer, if it uses only one. Gives the copy's name."""
    uses = accesses(sweeping(schedule.loop(name).body, buffer), buffer)
    slices = {tuple(index for axis, index in enumerate(use.indices) if axis not in axes) for use in uses}
    copy = schedule.fresh(f"{buffer.name}_{'row' if axes else 'element'}")
    is_staged = len(slices) == 1 and schedule.tries(Stage(name, buffer.name, copy, axes, each_iteration=True))
    return copy if is_staged else None


def fixed_bytes(buffers: Iterable[ir.Buffer]) -> float:
    """The room that these tensors take. A block or a thread has none for a size that is not known until the call."""
    total = 0
    for buffer in buffers:
        if buffer.shape:
            elements = linear.product(buffer.shape)
            if not all(isinstance(extent, ir.Const) for extent in buffer.shape) or not isinstance(elements, ir.Const):
                return math.inf
            total += math.ceil(max(elements.value, 1) * buffer.dtype.size / _ALIGNMENT) * _ALIGNMENT
    return total


def overflowing(buffers: Iterable[ir.Buffer], room: float) -> list[ir.Buffer]:
    """The largest of them, without which the others fit."""
    ranked = sorted(buffers, key=lambda each: (fixed_bytes([each]), each.name))
    return [buffer for at, buffer in enumerate(ranked) if fixed_bytes(ranked[: at + 1]) > room]


def in_registers(block: ir.Block, buffer: ir.Buffer, threads: Collection[str]) -> bool:
    """Whether each thread uses only its own part: these loops' variables index the same axes in every access."""
    owners = set()
    for use, path in access_paths(block, buffer):
        own = [(loop.var, loop.start, loop.stop) for loop in loops_on(path) if loop.name in threads]
        axes: list[Indices] = [(at, build.ZERO, n) for at, n in zip(use.indices, buffer.shape, strict=True)]
        if not own or not all(each in axes for each in own):
            return False
        owners.add(tuple(map(axes.index, own)))
    return len(owners) < 2 and fixed_bytes([buffer]) < math.inf


def in_rounds(costs: GpuCosts, free: Sequence[str], tensors: Iterable[ir.Buffer]) -> list[str]:
    """Has the host run the free loops a part at a time, so that every iteration of a part can have these tensors.

    Gives the loops within a part.
    """
    schedule, budget = costs.schedule, ir.Const(costs.target.scratch_bytes)
    each = linear.add(*(linear.product((*buffer.shape, buffer.dtype.size)) for buffer in tensors))
    host: list[str] = []
    within: list[str] = []
    for name in reversed(free):
        loop, place = schedule.find(name)
        most = place.ranges.ceiling(linear.extent(loop)) or ir.Const(_LONGEST_ROUND)
        amount = _even_share(build.op("max", build.op("min", most, ir.Const(_LONGEST_ROUND)), build.ONE), each, budget)
        if not isinstance(amount, ir.Const) or amount != most:
            step = Split(name, amount, schedule.fresh(f"{name}_wave"), schedule.fresh(name))
            schedule.apply(step)
            host.insert(0, step.outer)
            name = step.inner
        within.insert(0, name)
        each = linear.mul(each, amount)
    schedule.reorder([*host, *within])
    return within


def _even_share(count: ir.Expr, each: ir.Expr, budget: ir.Const) -> ir.Expr:
    """How many go in one of the fewest equal parts that fit the budget. As a quotient, isl need not look into it."""
    if count == build.ONE:
        return count
    parts = linear.ceil_div(linear.mul(count, each), budget)
    return linear.add(build.op("floordiv", linear.sub(count, 1), build.op("max", parts, build.ONE)), 1)


def evict(costs: GpuCosts, free: Sequence[str], limit: float, interleaved: bool) -> list[str]:
    """The largest private tensors move to the device's memory, until the others fit the limit. Gives the free loops.

    `interleaved` puts the copies of an element side by side, for iterations that neighbouring threads will run.
    """
    leaving = overflowing(allocated(costs.schedule.loop(free[-1]).body), limit)
    return move_out(costs, free, leaving, interleaved) if leaving else list(free)


def move_out(costs: GpuCosts, free: Sequence[str], tensors: Sequence[ir.Buffer], interleaved: bool) -> list[str]:
    schedule, within = costs.schedule, in_rounds(costs, free, tensors)
    for buffer in tensors:
        for name in reversed(within):
            schedule.apply(Expand(name, buffer.name, len(buffer.shape) if interleaved else 0))
    return within


def loops_at(block: ir.Block) -> list[ir.For]:
    return [stmt for stmt in block if isinstance(stmt, ir.For)]
