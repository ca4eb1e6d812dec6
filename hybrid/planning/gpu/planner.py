"""Chooses a schedule for the GPU. It only lists steps; each step checks itself.

The result is in block form: all work is inside BLOCK loops, and what is outside them the host can steer.
The rules of `ordered.py` come first, for nests that wait. In any other, the free loops, whose iterations can all run at
once, go outermost. Then the first rule that suits it decides:

    tile program  small contractions pass tensors to one another, as in attention: one block keeps those on the chip
    contraction   two free loops each reread what the other steps through: tiles in shared memory and registers
    scans         a block scans each row, or each chunk of a long one. Other recurrences get a thread for each row
    distribution  it hides a contraction, or has too few free iterations: several nests, each planned in turn
    rows          the loops inside go along memory: a block, or part of a warp, shares them
    columns       a reduction with few results, side by side: each block takes some, in slices
    partial sums  its iterations all accumulate into one tensor: each block or thread has a copy, and takes several
    maps          each free iteration gets a thread
    fallback      anything else runs in a single block
"""

from collections.abc import Iterator
from functools import partial

from hybrid.analysis.places import Guard
from hybrid.errors import DeviceError
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.traversal import accesses, blocks, loops_in, statements, touched, variables
from hybrid.planning.arrange import arrange
from hybrid.planning.fusion.driver import fuse
from hybrid.planning.gpu.contraction import (
    narrow_factors,
    plan_contraction,
    plan_groups,
    plan_triangle,
    split_terms,
    store_computed_operand,
)
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.directed import follow, follow_threads, has_grid, is_directed, release, untile
from hybrid.planning.gpu.distribution import bring_out_contraction, in_two_stages
from hybrid.planning.gpu.free_nests import STEP_LAUNCHES, plan_free_nest, widest_step
from hybrid.planning.gpu.maps import plan_map
from hybrid.planning.gpu.nests import evict, free_outermost, launch, locate, locate_scattered, loops_at, names_of
from hybrid.planning.gpu.ordered import plan_ordered
from hybrid.planning.gpu.phases import phases
from hybrid.planning.gpu.recurrences import plan_rows_in_tiles
from hybrid.planning.gpu.reductions import row_length, shuffle_bytes
from hybrid.planning.gpu.row_tiles import plan_chains, plan_row_tiles
from hybrid.planning.gpu.scans import chunk_length, in_chunks, plan_scans, plan_scans_in_blocks
from hybrid.planning.gpu.tile_programs import plan_tile_program
from hybrid.planning.reindexing import gather_scatters, split_phases
from hybrid.planning.schedule import Schedule, give_up
from hybrid.planning.targets import Gpu
from hybrid.transforms.rewrites import Enclose, Sink
from hybrid.transforms.rewrites.kinds import runs_on_host

_FEWEST_PARTS = 4  # of a reduction, that pay for a second launch


def plan(program: ir.Program, gpu: Gpu) -> Schedule:
    for stmt in statements(program.body):
        if isinstance(stmt, ir.Call):
            problem = f"the kernel calls the Python function `{stmt.function}`, which cannot run on a GPU"
            raise DeviceError(problem, stmt.span, "Run this kernel on the CPU, or write the function as a kernel.")
    schedule = Schedule(program, gpu.answers)
    costs = GpuCosts(schedule, schedule.choices.assumed(gpu))
    release(schedule)
    untile(schedule)
    gather_scatters(schedule, costs)
    locate_scattered(costs)
    arrange(schedule)
    with schedule.optional("fusion"):
        fuse(schedule, costs.target)
    untile(schedule)  # fusion makes perfect nests of tiles that were started, accumulated and stored by separate loops
    split_phases(schedule, costs)
    narrow_factors(schedule)
    plan_chains(costs)
    _plan_nests(costs, schedule.program.body)
    plan_single_blocks(costs)
    return schedule


def _plan_nests(costs: GpuCosts, block: ir.Block) -> None:
    """The last goes first: to copy a tile is to prove it written, which is hard once its writer is tiled too."""
    for stmt in reversed(block):
        if isinstance(stmt, ir.For) and stmt.kind is not LoopKind.BLOCK:
            _plan_nest(costs, stmt.name)
        elif isinstance(stmt, ir.If) and runs_on_host(Guard(stmt.condition)):
            _plan_nests(costs, stmt.then + stmt.otherwise)
        elif isinstance(stmt, ir.If) and costs.work((stmt,)) > STEP_LAUNCHES * costs.target.launch_work:
            # The host cannot see which way it goes, so it launches both arms, and their threads make the test.
            nests = loops_at(stmt.then + stmt.otherwise)
            if nests and costs.schedule.tries(Sink(nests[0].name)):
                _plan_all(costs, names_of(nests))


def _plan_nest(costs: GpuCosts, name: str) -> None:
    """Makes launches of a nest. One that is small, or that no rule suits, is left to run in a single block."""
    schedule, gpu = costs.schedule, costs.target
    loop = schedule.loop(name)
    if is_directed(loop):
        if not has_grid(loop):
            return None
        with schedule.attempt():
            return follow(costs, name)
        if not loop.thread and runs_on_host(loop):
            return _plan_nests(costs, loop.body)
    if touched((loop.start, loop.stop)):
        with schedule.attempt():
            return _plan_free(costs, [_grid_stride(costs, loop)])
        return None
    if costs.work((loop,)) <= gpu.launch_work:
        return None
    with schedule.attempt():
        return plan_ordered(costs, name, partial(_plan_all, costs))
    for uncover in (plan_groups, plan_triangle, store_computed_operand):
        with schedule.attempt():
            return _plan_all(costs, uncover(costs, name))
    with schedule.attempt():
        if not (free := free_outermost(costs, name, gpu.busy_threads)):
            give_up("it has no free loop")
        return _plan_free(costs, free)
    with schedule.attempt():
        if reductions := locate(costs, name):
            return _plan_all(costs, reductions)
    with schedule.attempt():
        return in_chunks(costs, [], name, chunk_length(costs, costs.trips(loop)), partial(_plan_all, costs))
    if costs.work((loop,)) > _FEWEST_PARTS * gpu.launch_work:
        with schedule.attempt():
            parts = min(2 * gpu.busy_blocks, costs.work((loop,)) // gpu.launch_work + 1)
            return _plan_all(costs, in_two_stages(costs, [], name, parts, 4 * gpu.block_threads))
    if runs_on_host(loop) and widest_step(costs, loop.body) > STEP_LAUNCHES * gpu.launch_work:
        _plan_nests(costs, loop.body)
    return None


def _plan_all(costs: GpuCosts, names: list[str]) -> None:
    for name in reversed(names):
        _plan_nest(costs, name)


def _grid_stride(costs: GpuCosts, loop: ir.For) -> str:
    """The host cannot size a grid by what a tensor holds, so a grid of a fixed size goes through the loop in turns."""
    schedule, gpu = costs.schedule, costs.target
    axes = (axis for use in accesses(loop.body) for axis in zip(use.indices, use.buffer.shape, strict=True))
    most = min((costs.typical(extent) for index, extent in axes if loop.var in variables(index)), default=1)
    if most * max(1, costs.work(loop.body)) <= gpu.launch_work or not (costs.is_loose(loop) and costs.scatters(loop)):
        give_up("it is short, or its iterations are not free")
    ways = min(most, gpu.busy_threads)
    return schedule.split_cyclically(loop.name, ways, f"{loop.name}_share", f"{loop.name}_turn").outer


def _plan_free(costs: GpuCosts, free: list[str]) -> None:
    schedule = costs.schedule
    if not loops_in(schedule.loop(free[-1]).body):
        return plan_map(costs, free)
    for on_chip in (plan_tile_program, plan_row_tiles):
        with schedule.attempt():
            return on_chip(costs, free)
    for divide in (split_terms, bring_out_contraction):
        with schedule.attempt():
            return _plan_all(costs, divide(costs, free))
    with schedule.attempt():
        return _plan_all(costs, plan_contraction(costs, free))
    with schedule.attempt():
        return plan_scans(costs, free, partial(_plan_all, costs))
    with schedule.attempt():
        return plan_rows_in_tiles(costs, free)
    return plan_free_nest(costs, free, partial(_plan_all, costs))


def plan_single_blocks(costs: GpuCosts) -> None:
    """Whatever no grid has taken runs in a single block: scalars, small nests, and control that depends on data.

    Neighbouring statements share that block, since a barrier between them costs far less than a launch.
    """
    while run := next(_unlaunched(costs.schedule.program.body), None):
        _plan_one_block(costs, *run)


def _unlaunched(block: ir.Block, number: int = 0) -> Iterator[tuple[int, int]]:
    """The runs of statements that are neither launches nor the host's: the number of the first, and how many."""
    first = length = 0
    for stmt in block:
        holds_launch = any(loop.kind is LoopKind.BLOCK for loop in loops_in((stmt,)))
        on_host = isinstance(stmt, ir.Allocate) or (isinstance(stmt, ir.Assert) and runs_on_host(Guard(stmt.condition)))
        if holds_launch and length:
            break
        if holds_launch and not (isinstance(stmt, ir.For) and stmt.kind is LoopKind.BLOCK):
            inner_number = number + 1
            for inner in blocks(stmt):
                yield from _unlaunched(inner, inner_number)
                inner_number += len(list(statements(inner)))
        elif not holds_launch and (length or not on_host):
            first, length = first if length else number, length + 1
        number += len(list(statements((stmt,))))
    if length:
        yield first, length


def _plan_one_block(costs: GpuCosts, first: int, length: int) -> None:
    """Its threads share what they can. Failing that, one thread does everything."""
    schedule, gpu = costs.schedule, costs.target
    name = schedule.fresh("block")
    schedule.apply(Enclose(name, first, length))
    if is_directed(schedule.loop(name)):
        with schedule.attempt():
            return follow_threads(costs, [name])
    with schedule.attempt():
        return plan_scans_in_blocks(costs, [name])
    with schedule.attempt():
        grid = evict(costs, [name], gpu.shared_bytes - shuffle_bytes(costs, name), interleaved=False)
        threads = min(gpu.widest_block, power_of_two_above(row_length(costs, schedule.loop(grid[0]).body)))
        return launch(schedule, grid, phases(costs, grid[0], threads) if threads > 1 else [])
    return launch(schedule, evict(costs, [name], 0, interleaved=False), [])
