"""Gives each iteration of a nest's free loops to one thread, with whatever loops are inside it.

Neighbouring threads take the iterations that are neighbours in memory. A block is a run of them, unless something is
read across that direction, as in a transpose or a stencil: then it is a tile.
"""

import math

from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.traversal import allocated, find, loops_in, variables, written
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import Kinds
from hybrid.planning.gpu.partial_sums import shared_tensors, stage_own_terms
from hybrid.planning.gpu.phases import phases, spread_cyclically
from hybrid.planning.schedule import give_up
from hybrid.transforms.rewrites import Relayout, Stage

_ELEMENTS = 4  # that a thread takes at least, so that their loads are in flight together
_SHORT_ROW = 16
_BANK = 4  # bytes


def plan_map(costs: GpuCosts, free: list[str]) -> None:
    schedule = costs.schedule
    nests.stage_inner_totals(costs, free[-1])
    stage_own_terms(costs, free)
    _stage_short_rows(costs, free)
    names = nests.evict(costs, nests.in_order_of_reach(costs, free), costs.target.thread_bytes, interleaved=True)
    rules = {"copies in shared memory": _crowded_scatter}
    if len(names) > 1 and not loops_in(schedule.loop(names[-1]).body):
        rules = {"transposed tiles": _transpose, "tiles": _stencil} | rules
    for wording, rule in rules.items():
        with schedule.attempt():
            rule(costs, names)
            return None if schedule.choices.whether(f"{wording} for {names[-1]}") else give_up("it is slower so")
    with schedule.attempt():
        return _runs(costs, _joined(costs, names))
    return _runs(costs, names)


def _stage_short_rows(costs: GpuCosts, free: list[str]) -> None:
    """A few elements that an iteration keeps accumulating into, such as a force's components, get registers."""
    schedule, body = costs.schedule, costs.schedule.loop(free[-1]).body
    shared = allocated(body) | {*shared_tensors(costs, free)}
    inner = loops_in(body)
    for buffer in dict.fromkeys(each.buffer for loop in inner for each in schedule.carried(loop) if each.reducer):
        axes = nests.swept_axes(body, buffer)
        elements = linear.product(buffer.shape[axis] for axis in axes)
        if buffer not in shared and axes and isinstance(elements, ir.Const) and elements.value <= _SHORT_ROW:
            nests.stage_slice(schedule, free[-1], buffer, axes)


def _joined(costs: GpuCosts, names: list[str]) -> list[str]:
    """Dividing by a length that is not known until the call is slow, so a long enough row keeps its own blocks."""
    schedule = costs.schedule
    names = nests.collapsed_if_constant(schedule, names)
    is_short = costs.trips(schedule.loop(names[-1])) < _ELEMENTS * costs.target.block_threads
    return [nests.collapsed(schedule, names)] if is_short else names


def _crowded_scatter(costs: GpuCosts, names: list[str]) -> None:
    """Many updates of a small tensor would wait for one another. Each block collects its own in shared memory."""
    schedule, gpu = costs.schedule, costs.target
    loops = [schedule.loop(name) for name in names]
    targets = shared_tensors(costs, names)
    size = nests.fixed_bytes(targets) if all(map(costs.scatters, loops)) else 0
    count = min(gpu.busy_blocks, costs.trips(*loops) // int(size)) if 0 < size <= gpu.shared_bytes // 2 else 0
    if count < (gpu.multiprocessors if loops_in(loops[-1].body) else 2):
        give_up("its updates seldom meet")
    name = nests.collapsed(schedule, names)
    run = _ELEMENTS * gpu.block_threads
    blocks, inside = schedule.split(name, run * math.ceil(costs.trips(schedule.loop(name)) / count / run))
    for buffer in targets:
        axes = tuple(range(len(buffer.shape)))
        schedule.apply(Stage(inside, buffer.name, schedule.fresh(f"{buffer.name}_own"), axes, partial=True))
    nests.launch(schedule, [blocks], phases(costs, blocks, gpu.block_threads))


def _runs(costs: GpuCosts, names: list[str]) -> None:
    schedule, gpu = costs.schedule, costs.target
    total = costs.trips(*map(schedule.loop, names))
    *outer, axis = names
    loop = schedule.loop(axis)
    width = costs.vector_width(loop)
    elements = width if loops_in(loop.body) else max(width, _ELEMENTS)
    while elements > 1 and loops_in(loop.body) and total < elements * gpu.busy_threads:
        elements //= 2
    threads = gpu.block_threads
    while threads > gpu.warp and total < threads * elements * gpu.multiprocessors:
        threads //= 2
    threads = schedule.choices.size(f"threads in a block of {axis}", threads, gpu.widest_block)
    blocks, inside = schedule.split(axis, threads * elements)
    nests.launch(schedule, [*outer, blocks], spread_cyclically(costs, [inside], threads, min(width, elements)))


def _tiles(costs: GpuCosts, names: list[str], other: str, height: int, length: int) -> tuple[list[str], list[str]]:
    """The loops over tiles, and the two loops of one."""
    schedule = costs.schedule
    (down, rows), (across, columns) = schedule.split(other, height), schedule.split(names[-1], length)
    blocks = [*(name for name in names[:-1] if name != other), down, across]
    schedule.reorder([*blocks, rows, columns])
    return blocks, [rows, columns]


def _transpose(costs: GpuCosts, names: list[str]) -> None:
    """What is contiguous along another loop is read along that one, into shared memory, and turned there."""
    schedule, gpu = costs.schedule, costs.target
    axis = schedule.loop(names[-1])
    loads = [a for a, _ in costs.sites(axis.body) if isinstance(a, ir.Load) and a.buffer not in written(axis.body)]
    crossed = [load for load in loads if abs(costs.step(load, axis.var) or 0) > SHUFFLED_STRIDE]
    for other in map(schedule.loop, reversed(names[:-1])):
        if turned := [load for load in crossed if costs.step(load, other.var) == 1 and costs.trips(other) > 1]:
            break
    else:
        give_up("nothing is read across the threads")
    side = gpu.warp * max(1, min(2, _BANK // turned[0].dtype.size))
    height, length = (min(side, power_of_two_above(costs.trips(loop))) for loop in (other, axis))
    height, length = (height, side * side // height) if height < length else (side * side // length, length)
    blocks, tile = _tiles(costs, names, other.name, height, length)
    kinds: Kinds = []
    room = gpu.shared_bytes
    for buffer in dict.fromkeys(load.buffer for load in turned):
        with schedule.attempt():
            fill, used = _stage(costs, blocks[-1], tile, buffer)
            if used > room:
                give_up("shared memory is full")
            kinds, room = kinds + spread_cyclically(costs, fill, gpu.block_threads), room - int(used)
    if not kinds:
        give_up("it cannot be read ahead")
    nests.launch(schedule, blocks, kinds + spread_cyclically(costs, tile, gpu.block_threads))


def _stage(costs: GpuCosts, block: str, tile: list[str], buffer: ir.Buffer) -> tuple[list[str], float]:
    """Gives the loops that fill the shared tile, and its size. Its rows are one bank longer than they need be."""
    schedule = costs.schedule
    load = next(each for each in find(schedule.loop(tile[0]), ir.Load) if each.buffer == buffer)
    schedule.apply(step := schedule.pack(tile[0], load, reversed(tile), f"{buffer.name}_tile"))
    fill = [step.twin(name) for name in reversed(tile)]
    schedule.reorder(fill)
    staged = find(schedule.loop(fill[0]), ir.Store)[0].buffer
    extents = tuple(map(costs.typical, staged.shape))
    schedule.apply(Relayout(block, step.buffer, extents, (0, 1), max(1, _BANK // buffer.dtype.size)))
    return fill, nests.fixed_bytes([find(schedule.loop(fill[0]), ir.Store)[0].buffer])


def _stencil(costs: GpuCosts, names: list[str]) -> None:
    """A tile finds in the cache the rows that its neighbouring rows have read."""
    schedule, gpu = costs.schedule, costs.target
    axis, other = schedule.loop(names[-1]), schedule.loop(names[-2])
    rows = {
        (access.buffer, at, linear.add(index))
        for access, _ in costs.sites(axis.body)
        for at, index in enumerate(access.indices)
        if other.var in variables(index) and axis.var not in variables(index)
    }
    length = _ELEMENTS * gpu.warp
    if len(rows) == len({(buffer, at) for buffer, at, _ in rows}) or costs.trips(axis) < 2 * length:
        give_up("no row is read twice, or a block has several rows anyway")
    blocks, tile = _tiles(costs, names, other.name, 2 * gpu.block_threads // gpu.warp, length)
    nests.launch(schedule, blocks, spread_cyclically(costs, tile, gpu.block_threads))
