"""Gives each thread a row of a recurrence that has to run in order, where the rows lie along memory.

Neighbouring threads would each touch a different line. So a block takes its rows a tile of steps at a time: all of its
threads copy the tile to shared memory, along the rows; each row's thread takes its steps there; and all copy it back.
"""

from hybrid.analysis.places import loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.powers_of_two import power_of_two_above, power_of_two_below
from hybrid.ir.traversal import allocated, loops_in
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import Kinds
from hybrid.planning.gpu.staging import stage_tiles
from hybrid.planning.scans import carry_elements, is_recurrence
from hybrid.planning.schedule import give_up, outermost_loops
from hybrid.transforms.rewrites import SetKind

_LONGEST_STEP = 8  # elements from one step's to the next's, as for the components of a vector
_LEAST_SHARE = 1 / 8  # of a row's work. A step in order takes far longer than a step that threads share
_MOST_ELEMENTS = 32  # of a tile, that a thread copies


def plan_rows_in_tiles(costs: GpuCosts, free: list[str]) -> None:
    schedule, gpu = costs.schedule, costs.target
    loops = [schedule.loop(name) for name in free]
    sweeps = _sweeps(costs, loops, loops[-1].body)
    chains = [each for each in sweeps if is_recurrence(schedule, each) and costs.breadth(each.body) <= gpu.warp // 4]
    inside = (costs.trips(*loops_on(schedule.find(each.name)[1].path)) * costs.work((each,)) for each in chains)
    if _LEAST_SHARE * costs.trips(*loops_on(schedule.find(free[0])[1].path)) * costs.work(loops[:1]) > sum(inside):
        give_up("little of its work is recurrences along its rows")
    for sweep in sweeps:
        carry_elements(schedule, sweep.name)
    nests.stage_inner_totals(costs, free[-1])
    rows = max(reversed(loops), key=costs.trips)
    schedule.reorder(free := [*(name for name in free if name != rows.name), rows.name])
    *outer, row = nests.evict(costs, free, 0, interleaved=True)

    threads, step_bytes = gpu.block_threads // 2, max(sum(each.values()) for each in sweeps.values())
    elements = min(gpu.shared_bytes // 3 // step_bytes, _MOST_ELEMENTS * threads)
    share = max(gpu.warp // 4, costs.trips(*loops) // (2 * gpu.multiprocessors))
    most = min(threads, costs.trips(rows), share, elements // gpu.warp)
    height = schedule.choices.size(f"rows in a tile of {row}", power_of_two_below(max(1, most)), threads)
    blocks, row = schedule.split(row, height, "tile", "row")
    crossed = {}
    for sweep, buffers in sweeps.items():
        length = min(power_of_two_below(max(1, elements // height)), power_of_two_above(costs.trips(sweep)))
        crossed[schedule.split(sweep.name, length, "tile", "step")[1]] = list(buffers)

    def sunk(name: str) -> Kinds:
        """Moves the loop over rows inside those over tiles."""
        kinds = []
        for piece in schedule.distribute(name):
            inner = schedule.nests_in(piece)
            if any(loop.name in crossed for nest in inner for loop in loops_in(nest.body)):
                schedule.reorder([inner[0].name, piece])
                kinds += sunk(piece)
                continue
            if buffers := [buffer for nest in inner for buffer in crossed.get(nest.name, ())]:
                kinds += stage_tiles(costs, piece, buffers, threads) or give_up("its rows cannot be copied ahead")
            kinds.append(SetKind(piece, ir.LoopKind.THREAD, threads))
        return kinds

    return nests.launch(schedule, [*outer, blocks], sunk(row))


def _sweeps(costs: GpuCosts, rows: list[ir.For], block: ir.Block) -> dict[ir.For, dict[ir.Buffer, int]]:
    """The loops that go along tensors which the rows cross, each with those tensors' bytes for a step."""
    found: dict[ir.For, dict[ir.Buffer, int]] = {}
    private = allocated(rows[-1].body)
    long = [row for row in rows if costs.trips(row) >= costs.target.warp // 4]
    for loop in outermost_loops(block):
        crossed = {
            use.buffer: step * use.buffer.dtype.size
            for use, _ in costs.sites(loop.body)
            if use.buffer not in private and 0 < (step := abs(costs.stride(use, loop.var) or 0)) <= _LONGEST_STEP
            if long and all(abs(costs.stride(use, row.var) or 0) > _LONGEST_STEP for row in long)
        }
        is_sweep = crossed and costs.trips(loop) >= costs.target.warp // 2
        found |= {loop: crossed} if is_sweep else _sweeps(costs, rows, loop.body)
    return found
