"""Plans scans whose links can be regrouped: sums, products, extrema and linear recurrences.

A block takes a row in one pass over memory, a tile at a time:

    the threads work out the tile's terms, side by side, into shared memory
    each thread sums up a short run of them; a few sum up groups of runs; and all go through the groups in order
    each thread scans its run, from the state before it
    the threads do what follows the scan, side by side

Too few rows are first cut into chunks. One launch sums each up, a small one joins them, and a third scans each as a
row. That reads the terms twice: to read them once, a block would have to wait for another.
"""

import math
from collections.abc import Sequence
from itertools import groupby

from hybrid.analysis.places import loops_on
from hybrid.analysis.scans import Scan, carried_scalars
from hybrid.ir import nodes as ir
from hybrid.ir.powers_of_two import power_of_two_above, power_of_two_below
from hybrid.ir.traversal import allocated, loops_in, own_tensors, results_of, touched, unstable, written
from hybrid.planning.costs import share_of
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import isolate
from hybrid.planning.gpu.free_nests import PlanAll
from hybrid.planning.gpu.maps import plan_map
from hybrid.planning.gpu.nests import Kinds
from hybrid.planning.gpu.phases import share, spread_cyclically
from hybrid.planning.gpu.reductions import shuffle_bytes
from hybrid.planning.gpu.staging import BANK
from hybrid.planning.scans import is_recurrence, isolate_scans
from hybrid.planning.schedule import Schedule, give_up, outermost_loops
from hybrid.transforms.passes.scalars import without_unread
from hybrid.transforms.rewrites import Expand, Relayout, Split
from hybrid.transforms.rewrites.scan_blocks import SplitScan

_RUN = 16  # elements that a thread scans in order
_TILES_AT_ONCE = 3  # in the shared memory that a block may have, so that others load while one scans


def plan_scans(costs: GpuCosts, free: list[str], plan_all: PlanAll) -> None:
    schedule, gpu = costs.schedule, costs.target
    rows = [schedule.loop(name) for name in free]
    chain = max(_long_chains(costs, rows[-1].body), key=costs.trips, default=None) or give_up("it has no long chain")
    count, length = costs.trips(*rows), costs.trips(chain)
    if not _goes_along_memory(costs, rows, chain):
        if count >= gpu.busy_threads // 8 or costs.breadth(rows[-1].body) >= gpu.warp:
            give_up("it has columns enough")
        return in_chunks(costs, free, chain.name, max(2 * _RUN, length * count // gpu.busy_threads), plan_all)
    if count < gpu.multiprocessors:
        with schedule.attempt():
            return in_chunks(costs, free, chain.name, chunk_length(costs, count * length), plan_all)
    if count >= gpu.busy_threads // 8 and length < 2 * gpu.block_threads:
        give_up("its short rows are enough to give each thread one")
    return plan_scans_in_blocks(costs, free)


def _long_chains(costs: GpuCosts, block: ir.Block) -> list[ir.For]:
    """The innermost long recurrences that have no free loop around them, nor a longer one inside."""
    found = []
    for loop in outermost_loops(block):
        if is_recurrence(costs.schedule, loop):
            is_long = costs.trips(loop) >= 4 * costs.target.warp and costs.breadth(loop.body) < costs.trips(loop)
            found += _long_chains(costs, loop.body) or [loop] * is_long
    return found


def _goes_along_memory(costs: GpuCosts, rows: Sequence[ir.For], chain: ir.For) -> bool:
    """Whether neighbouring threads do better to take neighbouring links than neighbouring rows."""
    sites = [use for use, _ in costs.sites(chain.body) if use.buffer not in allocated(rows[-1].body)]
    along, *across = (
        sum(costs.waste(use, loop.var) for use in sites)
        for loop in (chain, *rows)
        if costs.trips(loop) >= costs.target.warp // 4
    )
    return not sites or all(along < each for each in across)


def chunk_length(costs: GpuCosts, links: int) -> int:
    """Whole tiles, in chunks enough that it matters little when the last of them end."""
    return share_of(links, 4 * costs.target.busy_blocks, _RUN * costs.target.block_threads)


def in_chunks(costs: GpuCosts, free: Sequence[str], name: str, length: int, plan_all: PlanAll) -> None:
    schedule, loop = costs.schedule, costs.schedule.loop(name)
    rows = [schedule.loop(each) for each in free]
    if (count := math.ceil(costs.trips(loop) / length)) < 4 or (rows and loop not in rows[-1].body):
        give_up("it is short, or inside a loop that runs in order")
    if rows and (tensors := own_tensors(rows[-1].body)):
        free = nests.move_out(costs, free, tensors, interleaved=not _goes_along_memory(costs, rows, loop))
    if len(pieces := _with_one_scan(schedule, name)) > 1:
        return plan_all(schedule.distribute_nest(free) if free else pieces)
    step = _split(schedule, name, length, count if count > 2 * costs.target.warp else 1, "chunk")
    if not free:
        return plan_all([*isolate(costs, [], step.summaries), step.blocks])
    for table in own_tensors(schedule.loop(free[-1]).body):
        for outer in reversed(free):
            schedule.apply(Expand(outer, table.name, 1))

    def rows_of(inner: str) -> list[str]:
        return nests.names_of(loops_on(schedule.find(inner)[1].path)[-len(free) :])

    pieces = isolate(costs, free, step.summaries)
    pieces += isolate(costs, rows_of(step.blocks), step.blocks)
    joining = rows_of(step.carries)
    if step.fan > 1:
        nests.launch(schedule, joining, _on_threads(costs, [step.folds, step.unfolds], 2 * costs.target.warp))
    else:
        plan_map(costs, joining)
    return plan_all([piece for piece in dict.fromkeys(pieces) if piece != joining[0]])


def _with_one_scan(schedule: Schedule, name: str) -> list[str]:
    """Cuts the loop after each scan but the last, or else after the stores that a lone scan's terms are made from."""
    *earlier, scan = _regroupable(schedule, name)
    ahead = schedule.loop(name).body[: scan.first]
    terms = without_unread((*ahead, scan.store), unstable(ahead))[:-1]
    parting = {each.store.buffer for each in earlier} or set(results_of(terms))
    uses = touched if earlier else lambda stmt: written((stmt,))
    pieces = schedule.distribute(name, lambda before, after: bool(parting & uses(before) - uses(after)))
    return pieces if len(pieces) > 1 or not parting else give_up("its scans cannot be parted")


def plan_scans_in_blocks(costs: GpuCosts, free: list[str]) -> None:
    """Each iteration gets a block, whose threads share its nests. Gives up unless a scan is among them."""
    schedule, gpu = costs.schedule, costs.target
    if not _long_chains(costs, schedule.loop(free[-1]).body):
        give_up("it has no long chain")
    *outer, name = nests.evict(costs, free, gpu.shared_bytes // 2 - shuffle_bytes(costs, free[-1]), interleaved=False)
    chains = {loop.name: costs.trips(loop) for loop in _long_chains(costs, schedule.loop(name).body)}
    threads = min(gpu.block_threads, max(gpu.warp, power_of_two_above(max(chains.values(), default=1)) * 2 // _RUN))
    scanned: list[str] = []

    def visit(loop: ir.For) -> Kinds:
        if loop.name in chains:
            with schedule.attempt():
                kinds = _in_tiles(costs, loop.name, threads)
                scanned.append(loop.name)
                return kinds
        elif any(inner.name in chains for inner in loops_in(loop.body)):
            return [step for inner in schedule.nests_in(loop.name) for step in visit(inner)]
        return [step for nest in nests.locate(costs, loop.name) or [loop.name] for step in share(costs, nest, threads)]

    kinds = [step for loop in schedule.nests_in(name) for step in visit(loop)]
    return nests.launch(schedule, [*outer, name], kinds) if scanned else give_up("it has no scan")


def _in_tiles(costs: GpuCosts, name: str, threads: int) -> Kinds:
    schedule = costs.schedule
    _regroupable(schedule, name)
    loop = schedule.loop(name)
    most = costs.target.shared_bytes // _TILES_AT_ONCE // threads // max(1, _bytes_between_parts(schedule, loop))
    run = min(_RUN, power_of_two_below(most), power_of_two_above(math.ceil(costs.trips(loop) / threads)))
    if not most or any(buffer.shape for buffer in allocated(loop.body)):
        give_up("its terms would not fit in shared memory")
    run = schedule.choices.size(f"links for each thread of {name}", run, 2 * run)
    tiles, inside = schedule.fresh(f"{name}_tile"), schedule.fresh(f"{name}_in")
    schedule.apply(Split(name, threads * run, tiles, inside))
    pieces, kinds = _parted(schedule, inside), []
    for table in own_tensors(schedule.loop(tiles).body):  # so that the runs start in different banks
        schedule.apply(Relayout(tiles, table.name, (threads, run), (0, 1), max(1, BANK // table.dtype.size)))
    for piece in pieces:
        if carried_scalars(schedule.program, schedule.loop(piece)):
            _regroupable(schedule, piece)
            step = _split(schedule, piece, run, threads, "run")
            kinds += _on_threads(costs, [step.summaries, step.folds, step.unfolds, step.blocks], threads)
        else:
            kinds += share(costs, piece, threads)
    return kinds


def _regroupable(schedule: Schedule, name: str) -> list[Scan]:
    scans = isolate_scans(schedule, name, parted=True)
    return scans if all(scan.link for scan in scans) else give_up("its links have to run in order")


def _parted(schedule: Schedule, name: str) -> list[str]:
    """Each scan gets a loop of its own, as does the work before, between and after them."""
    states = set(carried_scalars(schedule.program, schedule.loop(name)))
    pieces = schedule.distribute(name, lambda before, after: touched(before) & states != touched(after) & states)
    if any(len(carried_scalars(schedule.program, schedule.loop(piece))) > 1 for piece in pieces):
        give_up("its scans cannot be parted")
    return pieces


def _bytes_between_parts(schedule: Schedule, loop: ir.For) -> int:
    states = set(carried_scalars(schedule.program, loop))
    work = (stmt for stmt in loop.body if not isinstance(stmt, ir.Allocate))
    parts = [touched(list(part)) for _, part in groupby(work, lambda stmt: touched(stmt) & states)]
    return sum(each.dtype.size for each in allocated(loop.body) if sum(each in part for part in parts) > 1)


def _split(schedule: Schedule, name: str, length: int, count: int, unit: str) -> SplitScan:
    """So many blocks go in as many groups as each has members."""
    names = (schedule.fresh(f"{name}_{suffix}") for suffix in ("summary", "carry", unit))
    step = SplitScan(name, length, *names, fan=power_of_two_above(math.isqrt(count)), lean=True)
    schedule.apply(step)
    return step


def _on_threads(costs: GpuCosts, names: Sequence[str], threads: int) -> Kinds:
    return [step for name in names for step in spread_cyclically(costs, [name], threads, 1)]
