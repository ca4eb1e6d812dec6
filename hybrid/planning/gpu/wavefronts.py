"""Plans a table whose elements wait for their neighbours on the left and above, as in a dynamic programme.

    a diagonal of tiles, as a launch
        a table of the batch, and a tile of the diagonal, as a block
            the threads copy the tile and its border to shared memory
            a wavefront, in which each row is a little behind the one above
                the tile's rows, on threads
            the threads copy the tile back

Where each element is a long loop of its own, as in the best order for a chain of products, each wavefront is a launch.
"""

import math
from collections.abc import Iterator

from hybrid.analysis.wavefronts import least_slant, skewed_columns
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, touched, variables, written
from hybrid.planning.costs import share_of
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import isolate
from hybrid.planning.gpu.free_nests import PlanAll
from hybrid.planning.gpu.lengths import fix_lengths
from hybrid.planning.gpu.staging import stage_tiles
from hybrid.planning.scans import is_recurrence
from hybrid.planning.schedule import around_loops, give_up, has_loops
from hybrid.planning.wavefronts import in_diagonals, in_waves
from hybrid.transforms.rewrites import SetKind, Stage


def tables_in(costs: GpuCosts, block: ir.Block) -> Iterator[ir.For]:
    """The loops over the rows of what look like tables: both they and the last loop along a row are recurrences."""

    def waits(loop: ir.For) -> bool:
        return costs.trips(loop) >= costs.target.warp // 2 and is_recurrence(costs.schedule, loop)

    for rows in nests.loops_at(block):
        sweeps = nests.loops_at(rows.body)
        if sweeps and waits(sweeps[-1]) and waits(rows) and not any(tables_in(costs, rows.body)):
            yield rows


def plan_wavefronts(costs: GpuCosts, batch: list[str], block: ir.Block, plan_all: PlanAll) -> None:
    """For the first table in the block, which is the body of the batch's loops."""
    schedule, gpu = costs.schedule, costs.target
    rows = next(tables_in(costs, block), None) or give_up("it has no table")
    count = costs.trips(*map(schedule.loop, batch))
    if count >= (enough := gpu.busy_threads // 8):
        is_private = any(each.shape for each in written((rows,)) & allocated(block))
        fits = enough * sum(map(costs.bytes, allocated(block))) <= gpu.scratch_bytes
        if fits if is_private else costs.trips(rows) < gpu.warp:
            give_up("it has tables enough to give each thread one")
    fix_lengths(schedule, rows.name)
    rows, place = schedule.find(rows.name)
    sweeps = nests.names_of(nests.loops_at(rows.body))
    if not sweeps or (slant := least_slant(place, rows, sweeps)) is None:
        give_up("a row needs too much of the one above")
    if batch and len(schedule.loop(batch[-1]).body) > 1:
        return plan_all(isolate(costs, batch, rows.name))
    with schedule.attempt():
        return plan_all(_without_free_loops(costs, batch, rows.name, sweeps[-1]))
    if costs.breadth(schedule.loop(sweeps[-1]).body) >= gpu.warp:
        waves = in_waves(schedule, rows.name, sweeps, slant + 1, sweeps[-1])
        schedule.reorder([waves.outer, *batch])
        return plan_all([*batch, rows.name][:1])
    return _in_tiles(costs, batch, rows, sweeps, slant)


def _without_free_loops(costs: GpuCosts, batch: list[str], rows: str, chain: str) -> list[str]:
    """A loop in each element that waits for no other, such as a distance between vectors, runs ahead of them all."""
    schedule = costs.schedule
    state = {each.buffer for each in schedule.carried(schedule.loop(chain)) if not each.reducer}
    pieces = schedule.distribute(chain, lambda before, _: has_loops(before) and not touched(before) & state)
    if len(pieces) < 2 or len(tables := schedule.distribute_nest([*batch, rows], around_loops)) < 2:
        give_up("it has no such loop")
    return tables


def _in_tiles(costs: GpuCosts, batch: list[str], rows: ir.For, sweeps: list[str], slant: int) -> None:
    schedule, gpu, chain = costs.schedule, costs.target, costs.schedule.loop(sweeps[-1])
    totals = [each.buffer for each in schedule.carried(rows) if each.reducer and each.buffer in costs.totals(rows)]
    changed = written((rows,))
    uses = [use for use, _ in costs.sites((rows,)) if use.buffer not in totals]
    tiled = dict.fromkeys(u.buffer for u in uses if u.buffer in changed or {rows.var, chain.var} <= variables(u))
    height, width = _tile(costs, costs.trips(*map(schedule.loop, batch)), rows, chain, slant, list(tiled))
    threads = max(gpu.block_threads // 2, gpu.warp * math.ceil(height / gpu.warp))
    columns = skewed_columns(rows, sweeps, slant)
    diagonals, tiles = in_diagonals(schedule, rows.name, columns, (height, width), chain.name)
    schedule.reorder([diagonals, *batch])
    kinds = []
    for buffer in tiled:
        with schedule.attempt():
            copying = stage_tiles(costs, rows.name, [buffer], threads, slant + 1)
            if buffer in changed and schedule.is_ordered(schedule.loop(tiles)):
                give_up("the box around a tile reaches into another of its diagonal")
            kinds += copying
    for total in totals:  # each row of a tile keeps its own part
        schedule.apply(Stage(rows.name, total.name, part := schedule.fresh(f"{total.name}_part"), partial=True))
        _, combiner = schedule.factor(rows.name, ir.Buffer(part, total.dtype))
        kinds.append(SetKind(combiner, ir.LoopKind.THREAD, threads))
    in_waves(schedule, rows.name, sweeps, slant + 1, chain.name)
    if nests.fixed_bytes(allocated(schedule.loop(tiles).body)) > gpu.shared_bytes:
        give_up("its temporaries do not fit in shared memory")
    nests.launch(schedule, [*batch, tiles], [*kinds, SetKind(rows.name, ir.LoopKind.THREAD, threads)])


def _tile(
    costs: GpuCosts, tables: int, rows: ir.For, chain: ir.For, slant: int, tiled: list[ir.Buffer]
) -> tuple[int, int]:
    gpu, height, width = costs.target, costs.trips(rows), costs.trips(chain)
    if slant and tables >= gpu.multiprocessors and height <= gpu.widest_block:
        # Slanted tiles cannot be copied back, and a whole table takes half as many steps as its tiles do.
        return height, width + slant * height
    side = 2 * gpu.warp
    while side * side * sum(buffer.dtype.size for buffer in tiled) > gpu.shared_bytes // 2:
        side //= 2
    side = costs.schedule.choices.size(f"side of a tile of {rows.name}", side, 4 * gpu.warp)
    return share_of(height, math.ceil(height / side), 1), share_of(width, math.ceil(width / side), 1)
