"""Chooses a schedule for the CPU. It only lists steps; each step checks itself.

A nest that the user scheduled keeps its order and its hints. What is left to choose there is the width of each vector,
how much to unroll, and whether to vectorise an innermost loop that has no hint.
"""

import math
from collections.abc import Collection, Mapping
from functools import partial
from itertools import takewhile

from hybrid.analysis.places import band, loops_on
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind, Program
from hybrid.ir.powers_of_two import power_of_two_above
from hybrid.ir.traversal import accesses, blocks, find, loops_in, variables
from hybrid.planning.arrange import arrange
from hybrid.planning.costs import Costs, CpuCosts
from hybrid.planning.cpu import precomputation
from hybrid.planning.cpu.bounds import version_on_bounds
from hybrid.planning.cpu.contractions.driver import Contractions
from hybrid.planning.cpu.contractions.grouping import group_rows
from hybrid.planning.cpu.convolutions import turn_images
from hybrid.planning.cpu.distribution import distribute_ordered_loop
from hybrid.planning.cpu.estimates import Estimate
from hybrid.planning.cpu.exits import prepare_exits
from hybrid.planning.cpu.factorisations import plan_factorisation
from hybrid.planning.cpu.lanes import plan_shared_sums
from hybrid.planning.cpu.locality import prefetch_next_rows, write_past_caches
from hybrid.planning.cpu.precomputation import precompute_sums, store_operands, tabulate, turn_columns
from hybrid.planning.cpu.recurrences import Scans, rescale_once
from hybrid.planning.cpu.scatters import partition_scatters
from hybrid.planning.cpu.streaming import Streaming
from hybrid.planning.cpu.sweeps import join_sweeps
from hybrid.planning.cpu.threads import TASKS_PER_THREAD, pays
from hybrid.planning.cpu.time_tiles import plan_time_steps, stepped_loops
from hybrid.planning.cpu.vector_axes import limit_lengths, prepare_vector_axes, sink_row_sums
from hybrid.planning.cpu.wavefronts import peel_lone_iteration, plan_wavefronts
from hybrid.planning.cpu.windows import share_windows
from hybrid.planning.fusion.driver import fuse
from hybrid.planning.reindexing import gather_scatters, split_phases
from hybrid.planning.schedule import PlanNest, Schedule, give_up, is_scheduled, outermost_loops
from hybrid.planning.scratch import Budget
from hybrid.planning.targets import Machine
from hybrid.transforms.rewrites import Simplify, Specialise
from hybrid.transforms.rewrites.kinds import WIDEST_VECTOR

_MOST_STATEMENTS = 128  # that unrolling may make of one loop; compiling takes time in proportion
_OPERATORS_PER_STATEMENT = 16
_MOST_REGISTERS = 8  # in one vector


def plan(program: Program, machine: Machine) -> Schedule:
    schedule = Schedule(program, machine.answers, Budget(program, machine.threads))
    costs = Costs(schedule, schedule.choices.assumed(machine))
    _prepare(schedule, costs)
    nests = _Nests(schedule, costs)
    for loop in outermost_loops(schedule.program.body):
        if is_scheduled(loop):
            follow(schedule, costs, loop.name)
        else:
            nests.plan(loop.name, threads=schedule.choices.whether(f"threads for {loop.name}"))
    write_past_caches(schedule, costs)
    with schedule.optional("fetching the next row"):
        prefetch_next_rows(schedule, costs)
    return schedule


def _prepare(schedule: Schedule, costs: CpuCosts) -> None:
    """Each nest is brought to its usual form before fusion, and what fusion leaves is made fit for vectors."""
    limit_lengths(schedule)
    rescale_once(schedule)
    gather_scatters(schedule, costs)
    share_windows(schedule, costs)
    precompute_sums(schedule, costs)
    precomputation.align_triangles(schedule, costs)
    group_rows(schedule, costs)
    store_operands(schedule, costs)
    turn_columns(schedule, costs)
    arrange(schedule)
    sink_row_sums(schedule, costs)
    with schedule.optional("fusion"):
        fuse(schedule, costs.target, whole=stepped_loops(schedule))
    split_phases(schedule, costs)
    prepare_exits(schedule)
    join_sweeps(schedule, costs)
    tabulate(schedule, costs)
    precomputation.put_channels_last(schedule, costs)
    turn_images(schedule, costs)
    prepare_vector_axes(schedule, costs)
    partition_scatters(schedule, costs)
    version_on_bounds(schedule, costs)


class _Nests:
    """A rule gives up on a nest that it does not suit. It hands the nests that it cuts out back to `plan`."""

    def __init__(self, schedule: Schedule, costs: CpuCosts) -> None:
        self._schedule, self._costs = schedule, costs
        self._streaming = Streaming(schedule, costs, self.plan)
        self._scans = Scans(schedule, costs, self.plan)
        self._contractions = Contractions(schedule, costs, self._streaming)

    def plan(self, name: str, threads: bool) -> None:
        """The estimate cannot see the caches. So the rules that block for them weigh their own plans, and go first."""
        schedule, costs = self._schedule, self._costs
        blocking: dict[str, PlanNest] = {
            "a contraction": self._contractions.lay_out,
            "blocks of pivots": partial(plan_factorisation, schedule, costs, self.plan),
            "blocks of rows": self._contractions.in_row_blocks,
            "tiles in time": partial(plan_time_steps, schedule, costs, self.plan),
        }
        others: dict[str, PlanNest] = {
            "a lone iteration": self._lone_iteration,
            "rows side by side": self._scans.plan,
            "distribution": partial(distribute_ordered_loop, schedule, costs, self.plan),
            "wavefronts": partial(plan_wavefronts, schedule, costs, self.plan),
            "shared sums": partial(plan_shared_sums, schedule, costs, self.plan),
            "streaming": self._streaming.plan,
        }
        with schedule.attempt():
            return self._cheapest(f"blocking of {name}", blocking, name, threads)
        return self._cheapest(f"plan for {name}", others, name, threads)

    def _cheapest(self, question: str, rules: Mapping[str, PlanNest], name: str, threads: bool) -> None:
        plans = {kind: partial(rule, name, threads) for kind, rule in rules.items()}
        self._schedule.cheapest(question, plans, Estimate(self._costs, name).cycles)

    def _lone_iteration(self, name: str, threads: bool) -> None:
        for piece in peel_lone_iteration(self._schedule, self._costs, name, threads):
            self._streaming.plan(piece, threads)


def follow(schedule: Schedule, costs: CpuCosts, name: str) -> None:
    short_tiles = _separate_whole_tiles(schedule, name)
    tiles: dict[str, list[str]] = {}
    for lanes in [loop.name for loop in loops_in((schedule.loop(name),)) if loop.hint == "vectorize"]:
        with schedule.attempt():
            tiles[lanes], name = _around_reduction(schedule, costs, lanes, name)
    name = _uncollapse(schedule, name)
    schedule.replace_scalars_in((schedule.loop(name),))
    jammed = {row for rows in tiles.values() for row in rows}
    threaded = _threaded((schedule.loop(name),), costs)
    unrolled = [loop.name for loop in loops_in((schedule.loop(name),)) if loop.hint == "unroll"]
    blocks_of = _vectorise(schedule, costs, name, threaded, tiles.keys())
    for each in reversed(unrolled):
        if each in jammed:
            schedule.mark(each, LoopKind.JAM, costs.trips(schedule.loop(each)))
        elif each not in short_tiles:
            _unroll(schedule, costs, schedule.loop(each))
    for each in threaded:
        schedule.mark(blocks_of.get(each, each), LoopKind.PARALLEL)


def _threaded(block: ir.Block, costs: CpuCosts) -> list[str]:
    """The outermost loops that ask for threads, with any that do so directly inside them."""

    def wants_threads(loop: ir.For) -> bool:
        return loop.hint == "parallel" or (loop.thread.startswith("blockIdx") and pays(costs, costs.best((loop,))))

    names = []
    for loop in outermost_loops(block):
        shared = list(takewhile(wants_threads, band(loop)))
        if len(shared) > 1 and not loops_in(shared[-1].body):
            shared.pop()  # it serves better as a vector axis
        names += [each.name for each in shared] or _threaded(loop.body, costs)
    return names


def _separate_whole_tiles(schedule: Schedule, name: str) -> set[str]:
    """Constant lengths let a tile live in registers. Gives the loops of the copy that runs the short tiles."""
    best: Specialise | None = None
    for loop in loops_in((schedule.loop(name),)):
        inner = loops_in(loop.body)
        loop_vars = {each.var for each in inner}
        tiles = [each for each in inner if each.hint in ("vectorize", "unroll") and linear.whole_length(each)]
        known = tuple(each.name for each in tiles if not variables(each.stop) & loop_vars)
        if loop.hint not in ("vectorize", "unroll") and len(known) > (len(best.whole) if best else 0):
            best = Specialise(loop.name, known)
    if best is None or not schedule.tries(best):
        return set()
    return {loop.name for loop in loops_in(blocks(schedule.loop(best.loop).body[0])[1])}


def _around_reduction(schedule: Schedule, costs: CpuCosts, lanes: str, nest: str) -> tuple[list[str], str]:
    """Moves a tile of unrolled rows and one vector outside the reduction loops around it, so that it can be registers.

    Its loops will run in lock-step, so the work keeps its order. Gives the rows, and the nest's outermost loop.
    """
    vector, place = schedule.find(lanes)
    updates = [stmt for stmt in vector.body if isinstance(stmt, ir.Update)]
    elements = variables([index for update in updates for index in update.indices])
    perfect = [loop for loop in reversed(loops_on(place.path)) if band(loop)[-1] is vector]
    rows = list(takewhile(lambda loop: loop.hint == "unroll" and loop.var in elements, perfect))[::-1]
    terms = list(takewhile(lambda loop: loop.var not in elements, perfect[len(rows) :]))[::-1]
    width = power_of_two_above(costs.trips(vector))
    registers = costs.trips(*rows) * len(updates) * math.ceil(width / costs.lanes(vector.body))
    is_whole = all(isinstance(linear.extent(loop), ir.Const) for loop in rows)
    is_short = place.ranges.interval(linear.extent(vector))[1] <= width <= WIDEST_VECTOR
    if not (terms and vector.var in elements and is_whole and is_short and registers < costs.target.vector_registers):
        give_up("it is not a tile of accumulators that fits in registers")
    order = [loop.name for loop in (*rows, vector, *terms)]
    schedule.reorder(order)
    return order[: len(rows)], order[0] if nest in order else nest


def _uncollapse(schedule: Schedule, nest: str) -> str:
    """Splits an unmarked innermost loop at the rows that it was fused from, where its accesses need their indices."""
    for loop in loops_in((schedule.loop(nest),)):
        offsets = [linear.offset(access.buffer, access.indices) for access in accesses(loop.body)]
        wraps = [op.args[1] for op in find(offsets, ir.Op) if op.name == "mod" and op.args[0] == loop.var]
        if wraps and isinstance(wraps[0], ir.Const) and not loops_in(loop.body) and loop.hint in ("", "parallel"):
            with schedule.attempt():
                outer, _ = schedule.split(loop.name, int(wraps[0].value), "row", "column")
                schedule.apply(Simplify(outer))
                nest = outer if nest == loop.name else nest
    return nest


def _vectorise(
    schedule: Schedule, costs: CpuCosts, name: str, threaded: list[str], tiles: Collection[str]
) -> dict[str, str]:
    """Gives, for each threaded loop that became a vector axis too, the loop over its blocks."""
    for loop in reversed(loops_in((schedule.loop(name),))):
        if loop.hint == "vectorize":
            width = max(2, power_of_two_above(costs.trips(loop))) if loop.name in tiles else _width(costs, loop)
            schedule.mark(loop.name, LoopKind.VECTOR, width)
    blocks_of = {}
    streaming = Streaming(schedule, costs, lambda name, threads: None)
    for loop in loops_in((schedule.loop(name),)):
        around = [*loops_on(schedule.find(loop.name)[1].path), loop]
        if loops_in(loop.body) or loop.hint == "unroll" or any(each.kind is LoopKind.VECTOR for each in around):
            continue
        axis, lanes = loop.name, costs.lanes(loop.body)
        if loop.name in threaded:
            if costs.trips(loop) <= lanes:
                continue
            size = lanes * math.ceil(costs.trips(loop) / lanes / costs.target.threads / TASKS_PER_THREAD)
            with schedule.attempt():
                blocks_of[loop.name], axis = schedule.split(loop.name, size)
        if axis not in threaded:
            streaming.plan(axis, threads=False)
    return blocks_of


def _width(costs: CpuCosts, loop: ir.For) -> int:
    """All of a short loop's iterations at once, or else as many as go evenly into them."""
    trips, lanes = costs.trips(loop), costs.lanes(loop.body)
    if trips > _MOST_REGISTERS * lanes:
        return min(2 * lanes, WIDEST_VECTOR)
    even = trips & -trips
    return min(even if even >= lanes else min(max(2, power_of_two_above(trips)), 2 * lanes), WIDEST_VECTOR)


def _unroll(schedule: Schedule, costs: CpuCosts, loop: ir.For) -> None:
    affordable, trips = _MOST_STATEMENTS // _written_out(loop.body), costs.trips(loop)
    if isinstance(linear.extent(loop), ir.Const):
        width = max((n for n in range(1, min(affordable, trips) + 1) if trips % n == 0), default=1)
    else:
        width = min(affordable, trips, _MOST_REGISTERS)
    if width > 1:
        schedule.mark(loop.name, LoopKind.UNROLL, width)


def _written_out(block: ir.Block) -> int:
    """How many statements the block will become. A long one counts as several."""
    total = 0
    for stmt in block:
        copies = stmt.width if isinstance(stmt, ir.For) and stmt.kind is LoopKind.UNROLL else 1
        own = 1 if blocks(stmt) else len(find(stmt, ir.Op)) // _OPERATORS_PER_STATEMENT
        total += copies * max(1, own, sum(map(_written_out, blocks(stmt))))
    return total
