"""Nests whose inner loops a block's threads share: by rows, or by slices of columns.

By rows, each iteration of the free loops gets a block or a part of a warp. A row that several of the inner loops go
through is kept in the threads' registers meanwhile, or if it is long in shared memory.
"""

import math

from hybrid.analysis.places import band, loops_on
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_above, power_of_two_below
from hybrid.ir.traversal import accesses, allocated, blocks, find, loops_in, own_tensors, touched, variables, written
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import factor, isolate, reduction_loops
from hybrid.planning.gpu.nests import Kinds
from hybrid.planning.gpu.partial_sums import shared_tensors, stage_own_terms
from hybrid.planning.gpu.phases import phases
from hybrid.planning.schedule import give_up, outermost_loops
from hybrid.planning.targets import Gpu
from hybrid.transforms.rewrites import Relayout, SetKind
from hybrid.transforms.rewrites.search import as_search
from hybrid.transforms.rewrites.staging import sweeping

ELEMENTS = 16  # of a long row, for each thread
_FEWEST_ELEMENTS = 4
_MOST_ELEMENTS = 32  # of one row, that a thread keeps
_MOST_STAGED = 256  # bytes of rows in a thread's registers
_MOST_TENSORS = 4  # of a row's own, whose parts fit in the registers that the widest block leaves each thread
_WHILE = 8  # iterations, for want of knowing
_SHUFFLES = 16  # what sharing a loop costs, in iterations
FEWEST_TERMS = 4  # in a slice


def suits_rows(costs: GpuCosts, free: list[ir.For]) -> bool:
    """Whether threads do better to share the loops inside than to take an iteration of the free loops each."""
    body, gpu = free[-1].body, costs.target
    if (breadth := costs.breadth(body)) < 2 * _FEWEST_ELEMENTS:
        return False
    count, alone = costs.trips(*free), _serial_work(costs, body)
    apart = alone + min(costs.traffic(body, loop.var) for loop in [f for f in free if costs.trips(f) > 1] or free)
    if nests.fixed_bytes(allocated(body)) > gpu.thread_bytes:
        apart += 2 * costs.work(body)
    together = 0.0
    for access, loops in costs.sites(body):
        shared = [loop for loop in loops if costs.can_spread(loop)]
        waste = min((costs.waste(access, loop.var) for loop in shared if loop.var in variables(access)), default=1)
        together += costs.trips(*loops) * waste * (1 + _SHUFFLES / costs.trips(*shared))
    # Where each has a thread, too few threads can be made up for by dividing the loops inside, if their order is free.
    threads = count * (breadth if all(map(costs.is_loose, outermost_loops(body))) else 1)
    rows = min(count, gpu.busy_threads / min(breadth, gpu.warp))
    return together / min(count * breadth, gpu.busy_threads) + alone / rows < apart / min(threads, gpu.busy_threads)


def _serial_work(costs: GpuCosts, block: ir.Block) -> int:
    """The innermost iterations that have no loop around them that threads could share."""
    total = 0
    for stmt in block:
        if not (isinstance(stmt, ir.For) and costs.can_spread(stmt)):
            inside = sum(_serial_work(costs, inner) for inner in blocks(stmt))
            repeats = costs.trips(stmt) if isinstance(stmt, ir.For) else _WHILE if isinstance(stmt, ir.While) else 0
            total += repeats * max(inside, 1) if repeats else inside
    return total


def longest_in_registers(gpu: Gpu) -> int:
    return _MOST_ELEMENTS * gpu.widest_block


def row_threads(costs: GpuCosts, free: list[str], is_atomic: bool = False) -> int:
    """How many threads share an iteration."""
    loops, gpu = [costs.schedule.loop(name) for name in free], costs.target
    count, length = costs.trips(*loops), row_length(costs, loops[-1].body)
    # Atomic updates have no vectors, so they are side by side only if each thread takes single elements.
    fewest = 1 if is_atomic and length <= gpu.warp else _FEWEST_ELEMENTS
    threads = max(
        min(gpu.warp, power_of_two_above(math.ceil(length / fewest))),
        power_of_two_above(math.ceil(length / ELEMENTS)),
    )
    while count * threads < gpu.busy_threads and threads * _FEWEST_ELEMENTS < length:
        threads *= 2
    is_crowded = sum(bool(each.shape) for each in allocated(loops[-1].body)) > _MOST_TENSORS
    return max(2, min(threads, gpu.block_threads if is_crowded else gpu.widest_block))


def plan_rows(costs: GpuCosts, free: list[str]) -> None:
    schedule, gpu = costs.schedule, costs.target
    stage_own_terms(costs, free)
    # A few threads that held much shared memory would keep other blocks off their multiprocessor.
    room = (
        gpu.shared_bytes * row_threads(costs, free, is_atomic := bool(shared_tensors(costs, free))) // gpu.block_threads
    )
    free = nests.evict(costs, free, min(room, gpu.shared_bytes - shuffle_bytes(costs, free[-1])), interleaved=False)
    row, guess = schedule.loop(free[-1]), row_threads(costs, free, is_atomic)
    threads = max(2, schedule.choices.size(f"threads for each iteration of {row.name}", guess, gpu.widest_block))
    count, length = costs.trips(*map(schedule.loop, free)), row_length(costs, row.body)
    teams = gpu.block_threads // 2 // threads
    if threads <= gpu.warp and count > 1 and teams * nests.fixed_bytes(allocated(row.body)) <= gpu.shared_bytes // 2:
        with schedule.attempt():
            groups, team = schedule.split(nests.collapsed(schedule, free), teams)
            kinds = _passes(costs, team, threads, length)
            return nests.launch(schedule, [groups], [SetKind(team, LoopKind.THREAD, teams * threads), *kinds])
    return nests.launch(schedule, free, _passes(costs, free[-1], threads, length))


def shuffle_bytes(costs: GpuCosts, name: str) -> int:
    """The shared memory through which the warps of a block may have to pass their totals."""
    loop = costs.schedule.loop(name)
    totals = len(find(loop, ir.Update)) + 2 * sum(as_search(inner) is not None for inner in loops_in(loop.body))
    return min(8 * costs.target.warp * totals, costs.target.shared_bytes // 2)


def row_length(costs: GpuCosts, body: ir.Block) -> int:
    """The iterations of the longest nest that threads would share."""
    lengths = [1]
    for loop in outermost_loops(body):
        shared = [each for each in band(loop) if costs.can_spread(each)]
        own = costs.trips(*shared)
        lengths.append(own if own >= costs.target.warp else max(own, row_length(costs, band(loop)[-1].body)))
    return max(lengths)


def _passes(costs: GpuCosts, name: str, threads: int, length: int) -> Kinds:
    schedule = costs.schedule
    holders = _holders(costs, name, length)
    for loop in [loop for holder in holders for loop in schedule.nests_in(holder) if loop.name not in holders]:
        if not nests.locate(costs, loop.name):
            nests.stage_totals(costs, loop.name)
    sweeps = [each for holder in holders for each in schedule.nests_in(holder) if costs.trips(*band(each)) == length]
    if sweeps and length <= _MOST_ELEMENTS * threads:
        with schedule.attempt():
            return _in_registers(costs, holders, threads, length, max(costs.vector_width(band(s)[-1]) for s in sweeps))
    if sweeps and length > _MOST_ELEMENTS * threads and all(costs.vector_width(band(each)[-1]) > 1 for each in sweeps):
        _in_shared_memory(costs, name, length)
    return phases(costs, name, threads) or give_up("no loop inside can be shared")


def _in_shared_memory(costs: GpuCosts, name: str, length: int) -> None:
    schedule = costs.schedule
    for buffer, axes in _reused_rows(costs, schedule.loop(name), length):
        used = nests.fixed_bytes(allocated(schedule.loop(name).body)) + shuffle_bytes(costs, name)
        if used + length * buffer.dtype.size <= costs.target.shared_bytes:
            nests.stage_slice(schedule, name, buffer, axes)


def _holders(costs: GpuCosts, name: str, length: int) -> list[str]:
    """The loop, and those in it that run in order around passes over the row."""
    inner = (loop for loop in costs.schedule.nests_in(name) if not costs.can_spread(loop))
    around = (loop for loop in inner if row_length(costs, loop.body) == length)
    return [name, *(each for loop in around for each in _holders(costs, loop.name, length))]


def _in_registers(costs: GpuCosts, holders: list[str], threads: int, length: int, width: int) -> Kinds:
    """Every pass splits the row among the threads alike, so a thread meets the same elements in each."""
    schedule, name = costs.schedule, holders[0]
    own = allocated(schedule.loop(name).body)
    rows = [each for holder in holders for each in own_tensors(schedule.loop(holder).body) if _elements(each) == length]
    copies: list[ir.Buffer] = []
    for holder in holders:
        for buffer, axes in _reused_rows(costs, schedule.loop(holder), length):
            kept = nests.fixed_bytes(rows + copies) / threads + buffer.dtype.size * length / threads
            is_new = buffer not in rows + copies and kept <= _MOST_STAGED
            if is_new and (copy := nests.stage_slice(schedule, holder, buffer, axes)):
                copies += [each for each in allocated(schedule.loop(name).body) - own if each.name == copy]
    if not rows + copies:
        give_up("no row is used twice")
    width = min(width, power_of_two_below(math.ceil(length / threads)))
    if not (kinds := phases(costs, name, threads, {length: width})):
        give_up("no loop inside can be shared")
    thread_loops = {step.loop for step in kinds if step.kind is LoopKind.THREAD}
    digits = (math.ceil(length / threads / width), threads, width)
    shared = set(own) | set(copies)
    for buffer in rows + copies:
        with schedule.attempt():
            schedule.apply(Relayout(name, buffer.name, digits, (1, 0, 2)))
            body = schedule.loop(name).body
            if not nests.in_registers(
                body, next(each for each in allocated(body) if each.name == buffer.name), thread_loops
            ):
                give_up("a thread needs the elements of others")
            shared.remove(buffer)
    if shared - own and (threads <= costs.target.warp or nests.fixed_bytes(shared) > costs.target.shared_bytes // 2):
        give_up("the rows are better left to the cache")
    return kinds


def _elements(buffer: ir.Buffer) -> int | None:
    elements = linear.product(buffer.shape)
    return int(elements.value) if buffer.shape and isinstance(elements, ir.Const) else None


def _reused_rows(costs: GpuCosts, row: ir.For, length: int) -> list[tuple[ir.Buffer, tuple[int, ...]]]:
    """The tensors of which several passes use this iteration's own `length` elements, each with the axes of those."""
    around = loops_on(costs.schedule.find(row.name)[1].path)
    shared = {each.buffer for loop in (*around, row) for each in costs.schedule.carried(loop) if each.reducer}
    found = []
    for buffer in sorted(touched(row.body) - allocated(row.body) - shared, key=lambda each: each.name):
        users, axes = sweeping(row.body, buffer), nests.swept_axes(row.body, buffer)
        is_own = row.var in variables(accesses(users, buffer)) or buffer not in written(row.body)
        is_row = linear.product(buffer.shape[axis] for axis in axes) == ir.Const(length)
        passes = [stmt for stmt in users if isinstance(stmt, ir.For)]
        is_repeated = any(each.buffer == buffer for loop in passes for each in costs.schedule.carried(loop))
        if is_own and is_row and (len(passes) > 1 or is_repeated):
            found.append((buffer, axes))
    return found


def block_columns(costs: GpuCosts, axis: ir.For) -> tuple[int, int]:
    """How many of the loop's iterations a block takes, and into how many slices it cuts their terms."""
    width, gpu = max(1, costs.vector_width(axis)), costs.target
    threads = min(gpu.warp, power_of_two_above(-(-costs.trips(axis) // width)))
    threads = costs.schedule.choices.size(f"threads across {axis.name}", threads, gpu.block_threads // 2)
    return threads * width, gpu.block_threads // threads


def plan_columns(costs: GpuCosts, free: list[str]) -> None:
    """A reduction whose results are neighbours in memory, and too few to give every thread one.

    A block takes a few of the results. Each row of its threads reduces a slice of the terms, into shared memory.
    """
    schedule, gpu = costs.schedule, costs.target
    inside = schedule.nests_in(free[-1])
    if len(inside) != 1 or inside[0] not in schedule.loop(free[-1]).body:
        give_up("it is not one reduction")
    if costs.trips(*map(schedule.loop, free)) >= 2 * gpu.busy_threads:
        give_up("there are results enough")
    if nests.fixed_bytes(allocated(inside[0].body)) > gpu.thread_bytes:
        give_up("a term's tensors are too large for one thread")
    terms = reduction_loops(costs, inside[0].name)[0]
    *outer, axis = nests.in_order_of_reach(costs, free)
    columns, slices = block_columns(costs, schedule.loop(axis))
    if costs.trips(schedule.loop(terms)) < FEWEST_TERMS * slices:
        give_up("it is too short")
    blocks, tile = schedule.split(axis, columns)
    step = schedule.split_cyclically(terms, slices, f"{terms}_slice", f"{terms}_turn")
    factor(costs, [tile], step.outer)
    isolate(costs, [tile], step.outer)
    if nests.fixed_bytes(allocated(schedule.loop(blocks).body)) > gpu.shared_bytes // 2:
        give_up("its parts do not fit in shared memory")
    nests.launch(schedule, [*outer, blocks], phases(costs, blocks, gpu.block_threads))
