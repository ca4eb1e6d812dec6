"""Makes a tile program of a loop whose rows each multiply vectors by the same matrices, as in attention.

    for each tile of rows:
        for each tile of keys:  scores = a contraction;  the rows' maxima
        for each tile of keys:  the scores again;  their weights;  the rows' sums;  results += a contraction

A long row of values is never kept: each pass over it makes its own tile. That costs attention a third product, but
every weight is the one that the loop computes, so nothing has to be rescaled or repaired.
"""

from itertools import pairwise

from hybrid.analysis.contractions import has_contraction, rereads_matrix
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    accesses,
    find,
    is_arithmetic,
    loops_in,
    own_tensors,
    results_of,
    touched,
    variables,
    vars_of,
    written,
)
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.contraction import whole_tiles
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import hidden_contractions
from hybrid.planning.gpu.nests import loops_at
from hybrid.planning.gpu.tile_programs import plan_tile_program, usual_side, usual_work
from hybrid.planning.schedule import give_up
from hybrid.planning.targets import VECTOR_BYTES
from hybrid.transforms.rewrites import EliminateGuards, Fuse, Rectify, Shift, Shrink, Sink, Split, Tail
from hybrid.transforms.rewrites.guards import is_ragged
from hybrid.transforms.rewrites.if_conversion import Unguard
from hybrid.transforms.rewrites.rematerialisation import Rematerialise
from hybrid.transforms.rewrites.softmax import rescaling_once

_DEEPEST = 4  # tiles' sides of terms. A value that has more costs less to store than to compute again
_MOST_WORK = 2.1  # beside the loop's own


def plan_chains(costs: GpuCosts) -> None:
    """Array code makes a whole matrix of scores, and then goes through it in several nests. They become one loop."""
    schedule = costs.schedule
    for name in [loop.name for loop in loops_at(schedule.program.body) if has_contraction(loop)]:
        with schedule.attempt():
            plan_row_tiles(costs, _fused_by_rows(costs, name))


def _fused_by_rows(costs: GpuCosts, name: str) -> list[str]:
    """Fuses a nest with all that use its large temporaries, or theirs. Gives the loops over their rows."""
    schedule, chain = costs.schedule, [costs.schedule.loop(name)]
    before, after = schedule.neighbours(name)
    temporaries = set(own_tensors(before + after))
    matrix = max(written(chain) & temporaries, key=costs.bytes, default=None)
    if matrix is None or costs.bytes(matrix) < VECTOR_BYTES * costs.target.busy_threads:
        give_up("it makes no large temporary")
    later = loops_at(after)
    while touched(later) & {each for each in written(chain) & temporaries if each.shape == matrix.shape}:
        chain.append(later.pop(0))
    rows: list[str] = []
    for _ in (extent for extent in matrix.shape[:-1] if extent != build.ONE):
        if len(chain) < 2:
            give_up("no other nest goes through its rows")
        for earlier, following in pairwise(chain):
            schedule.apply(Fuse(following.name, earlier.name))
        rows.append(chain[-1].name)
        for buffer in own_tensors(schedule.neighbours(rows[-1])[0]):
            schedule.tries(Shrink(rows[-1], buffer.name))
        chain = loops_at(schedule.loop(rows[-1]).body)
    is_perfect = rows and nests.names_of(schedule.band(rows[0])[: len(rows)]) == rows
    return rows if is_perfect else give_up("their loops differ")


def plan_row_tiles(costs: GpuCosts, free: list[str]) -> None:
    schedule, gpu, side = costs.schedule, costs.target, usual_side(costs.target)
    _align_slices(costs, free)
    loops = [schedule.loop(name) for name in free]
    rows = [each for each in loops if 2 * costs.trips(each) >= side and rereads_matrix(each)]
    counts = [(costs.trips(*own), costs.trips(*around)) for around, own in hidden_contractions(costs, free)]
    if not (rows and counts) or any(min(results, terms // results) > _DEEPEST * side for results, terms in counts):
        give_up("its rows share no matrices, or their products are large enough to have launches of their own")
    row = max(reversed(rows), key=costs.trips).name
    schedule.reorder([*(batch := [name for name in free if name != row]), row])
    if schedule.carried(schedule.loop(row)):
        give_up("its rows accumulate into the same elements")
    _without_long_rows(costs, row)
    heights = [height for height in (2 * side, side, side // 2) if height < 2 * costs.trips(schedule.loop(row))]
    heights = [each for each in heights if costs.trips(*loops) >= each * gpu.multiprocessors] or heights[-1:]
    first = schedule.choices.size(f"rows in a tile of {row}", heights[0], 2 * side)
    for height in (first, *(each for each in heights if each < first)):
        with schedule.attempt():
            tiles, inside = whole_tiles(costs, row, height)
            for piece in schedule.distribute(inside):
                _in_tiles(costs, piece)
            plan_tile_program(costs, [*batch, tiles])
            return
    give_up("no tile of rows fits")


def _align_slices(costs: GpuCosts, free: list[str]) -> None:
    """The loops over `k[i - w : i]` count from its start. Counted from the matrix's edge, each row has the same."""
    schedule = costs.schedule
    inner, rows = loops_in(schedule.loop(free[-1]).body), {ir.Var(name) for name in free}
    for loop in (each for each in inner if loops_in(each.body)):
        loads = (load for load in find(loop, ir.Load) if variables(load) & vars_of(loops_in(loop.body)))
        offsets = (linear.sub(index, loop.var) for load in loads for index in load.indices)
        by = next((each for each in offsets if is_arithmetic(each) and set() < variables(each) <= rows), None)
        if by and _is_long(costs, loop):
            for name in (name for name in free if ir.Var(name) in variables(by)):
                schedule.tries(EliminateGuards(name))  # the clamps of the slice's length
            for alike in (each for each in inner if (each.start, each.stop) == (loop.start, loop.stop)):
                schedule.apply(Shift(alike.name, by))
            return


def _is_long(costs: GpuCosts, loop: ir.For) -> bool:
    return costs.trips(loop) > 2 * usual_side(costs.target) or not nests.is_constant(loop)


def _without_long_rows(costs: GpuCosts, row: str) -> None:
    """Every pass over a long row is a loop of the row's body. They are fused where they can be, and keep no tensor."""
    schedule = costs.schedule

    def passes() -> list[ir.For]:
        return [loop for loop in loops_at(schedule.loop(row).body) if _is_long(costs, loop)]

    for step in rescaling_once(schedule.program, repairs=True, within=schedule.loop(row).body):
        schedule.apply(step)
    work = costs.work(usual_work(schedule.loop(row)).body)
    long = [loop for loop in loops_in(schedule.loop(row).body) if _is_long(costs, loop)]
    for buffer in results_of(long):
        is_short = variables([index for use in accesses(long, buffer) for index in use.indices]).isdisjoint(
            vars_of(long)
        )
        if is_short and costs.is_far(buffer):
            nests.stage_slice(schedule, row, buffer, nests.swept_axes(schedule.loop(row).body, buffer))
    for loop in loops_at(schedule.loop(row).body):
        for inner in loops_at(loop.body) if not _is_long(costs, loop) else ():
            if _is_long(costs, inner):
                schedule.reorder(schedule.perfect([loop.name, inner.name])[::-1])
    for earlier, later in pairwise(passes()):
        schedule.tries(Fuse(later.name, earlier.name))
    for name in nests.names_of(passes()):
        for buffer in own_tensors(schedule.loop(row).body):
            if buffer in written((schedule.loop(name),)) and not schedule.tries(Shrink(name, buffer.name)):
                schedule.tries(Rematerialise(name, buffer.name))
    if costs.work(usual_work(schedule.loop(row)).body) > _MOST_WORK * work:
        give_up("too much would be computed again")


def _in_tiles(costs: GpuCosts, rows: str) -> None:
    """A pass over a long row takes a tile at a time. Each thing that it accumulates gets a nest of its own."""
    schedule, loops = costs.schedule, costs.schedule.band(rows)
    if len(loops) < 2:
        return
    columns = loops[1].name
    if is_ragged(loops[0]):
        schedule.apply(Rectify(rows))
    if _is_long(costs, schedule.loop(columns)):
        tiles, inside = schedule.fresh(f"{columns}_tile"), schedule.fresh(f"{columns}_in")
        schedule.apply(Split(columns, usual_side(costs.target), tiles, columns := inside, tail=Tail.CLAMP))
        schedule.reorder([tiles, rows])
    for mask in (stmt for stmt in schedule.loop(columns).body if isinstance(stmt, ir.If)):
        if is_arithmetic(mask.condition) and (masked := loops_at(mask.then + mask.otherwise)):
            schedule.apply(Sink(masked[0].name))
    schedule.tries(Unguard(columns))
    sums = {each.buffer for loop in (columns, rows) for each in schedule.carried(schedule.loop(loop))}
    schedule.distribute_nest([rows, columns], lambda before, after: bool(sums & touched((before, after))))
