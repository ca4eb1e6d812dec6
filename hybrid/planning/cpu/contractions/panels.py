"""Tiles a contraction for threads, cache and registers.

    tasks:  the batch loops, a block of lanes, a block of rows
        pack the lane operands of the block, which stay in L2
        rows, a register tile at a time: these row operands stay in L1
            each packed panel
                the reduction, on a tile of accumulators

A reduction that is too long for that is first cut into blocks, with the results waiting in memory between them.

A contraction whose loops make a triangle, or whose terms are guarded, is tiled as the rectangle around it.
Tiles that are wholly outside are skipped. A test of results alone leaves the reduction and guards their stores.
A test of terms becomes the reduction's bounds, of which the rows of a tile share what they have in common.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from hybrid.analysis.contractions import shared_operands
from hybrid.analysis.places import loops_on, node_paths, tests_on
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find, results_of, touched, variables
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.contractions.blocking import Blocking, blockings, partition
from hybrid.planning.cpu.contractions.microkernel import Tile, elements_of
from hybrid.planning.cpu.streaming import Streaming
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.schedule import Schedule
from hybrid.transforms.rewrites import (
    SetKind,
    Skip,
    Speculate,
    Tighten,
)
from hybrid.transforms.rewrites.guards import index_tests

_TILES_PER_GROUP = 8  # so that a transposed row operand is read a few cache lines at a time
_MANY_BLOCKS = 8  # of lanes
_PlanPart = Callable[[str, bool, str], None]


class Panels:
    def __init__(self, schedule: Schedule, costs: CpuCosts, streaming: Streaming, plan_part: _PlanPart) -> None:
        """`plan_part` is for a part of the terms, and is told whether it may cut them further, and its lanes."""
        self._schedule, self._costs, self._streaming, self._plan_part = schedule, costs, streaming, plan_part

    def lay_out(self, tile: Tile, threads: bool, may_cut: bool) -> None:
        schedule, costs = self._schedule, self._costs
        threads = threads and pays(costs, tile.cycles)
        ranked = [each for each in blockings(costs, tile, threads) if may_cut or not each.divides_terms]
        blocking = schedule.choices.one_of(f"blocks of {tile.free[0].name}", {each.describe(): each for each in ranked})
        if blocking.divides_terms:
            with schedule.attempt():
                tasks = (self._share_terms if blocking.term_parts > 1 else self._cut_reduction)(tile, blocking)
                return mark_shared(schedule, costs, tasks if threads else [], tile.cycles)
            blocking = next(each for each in ranked if not each.divides_terms)
        tasks = self._tile_registers(tile, blocking)
        return mark_shared(schedule, costs, tasks if threads else [], tile.cycles)

    def transpose_rows_once(self, tile: Tile) -> list[str]:
        """A row operand that many blocks of lanes would each transpose is transposed ahead. Gives the new nests."""
        schedule, costs, copies = self._schedule, self._costs, []
        blocking = blockings(costs, tile, pays(costs, tile.cycles))[0]
        is_repeated = costs.trips(tile.panel_loop) >= _MANY_BLOCKS * blocking.panels_per_block * tile.panel_trips
        for operand in (tile.row_operands[number] for number in blocking.transposed_rows if is_repeated):
            loops = [*tile.free, *tile.reduction]
            size = elements_of(costs, operand, loops) * operand.dtype.size
            if costs.target.l2_bytes < size <= sum(map(costs.bytes, touched(operand))):
                copies += pack(schedule, loops[0].name, operand, [loop.name for loop in loops])
        return copies

    def _partition(self, names: list[str], pieces: int, granule: int = 1) -> tuple[list[str], list[str]]:
        """Outer loops that make about this many pieces of a nest, and the loops within a piece."""
        trips = [self._costs.trips(self._schedule.loop(name)) for name in names]
        depth, size = partition(trips, pieces, granule)
        if size >= trips[depth]:
            return names[:depth], names[depth:]
        block, inner = self._schedule.split(names[depth], size)
        return [*names[:depth], block], [inner, *names[depth + 1 :]]

    def _split_lanes(self, tile: Tile, trips: int, *suffixes: str) -> tuple[str, list[str]]:
        """The loop over blocks of the panel loop, and the one or two loops across a block."""
        blocks, inner = self._schedule.split(tile.panel_loop.name, trips, *suffixes)
        return blocks, [inner, tile.lane.name] if tile.outer_lane else [inner]

    def _cut_reduction(self, tile: Tile, blocking: Blocking) -> list[str]:
        """Gives the loops over tasks."""
        schedule = self._schedule
        lane_blocks, lanes = self._split_lanes(tile, blocking.panels_per_block * tile.panel_trips)
        row_blocks, rows = self._partition(blocking.row_loops, blocking.row_blocks, tile.rows)
        tasks = [*blocking.batch_loops, lane_blocks, *row_blocks]
        schedule.reorder([*tasks, *rows, *lanes])
        free, others = self._isolate(tile, [*rows, *lanes])
        blocks, terms = self._partition([loop.name for loop in tile.reduction], blocking.term_blocks)
        schedule.reorder([*blocks, *free, *terms])
        self._plan_part(free[0], False, free[-1])
        self._stream(others)
        return tasks

    def _share_terms(self, tile: Tile, blocking: Blocking) -> list[str]:
        """Where results are few and terms are many, each task takes some of the terms. Gives the loop over tasks."""
        schedule, first = self._schedule, tile.reduction[0]
        size = math.ceil(self._costs.trips(first) / blocking.term_parts)
        free, others = self._isolate(tile, [loop.name for loop in tile.free])
        parts, terms = schedule.split(first.name, size, "part")
        schedule.reorder([parts, *free, terms])
        body = schedule.loop(parts).body
        for result in results_of(body):
            others += schedule.factor(parts, result)[1], schedule.nests_in(parts)[0].name
        self._plan_part(free[0], True, "")
        self._stream(others)
        return [parts]

    def _isolate(self, tile: Tile, free: list[str]) -> tuple[list[str], list[str]]:
        """Gives the reduction a perfect nest of these loops. Gives their names there, and the other nests."""
        nests = self._schedule.distribute_nest(free)
        main = self._schedule.holding(nests, tile.reduction[0].name)
        return [loop.name for loop in self._schedule.band(main)[: len(free)]], [name for name in nests if name != main]

    def _stream(self, nests: list[str]) -> None:
        for name in nests:
            if index_tests(self._schedule.loop(name).body):  # a part of the rectangle that gets no tile
                self._schedule.apply(Tighten(name))
            self._streaming.plan(name, threads=False)

    def _tile_registers(self, tile: Tile, blocking: Blocking) -> list[str]:
        """Gives the loops over tasks."""
        schedule = self._schedule
        all_panels, across = self._split_lanes(tile, tile.panel_trips, "panel", "lane")
        lanes = across[-1]
        lane_blocks, panels = schedule.split(all_panels, blocking.panels_per_block)
        tiles, rows = schedule.split(tile.row.name, tile.rows, "tile", "row")
        row_blocks, within = self._partition([*blocking.row_loops[:-1], tiles], blocking.row_blocks)
        if blocking.transposed_rows:
            within[-1:] = schedule.split(within[-1], _TILES_PER_GROUP, "group")
        tasks = [*blocking.batch_loops, lane_blocks, *row_blocks]
        schedule.reorder([*tasks, *within, panels, rows, *across])

        for name in (within[0], rows):
            if index_tests(schedule.loop(name).body):
                schedule.tries(Skip(name))

        # The loops that are tested go outermost, so that the tests are made least often.
        terms = [loop.name for loop in tile.reduction]
        tested = variables(index_tests(schedule.loop(terms[-1]).body))
        # A test that no loop of the tile takes part in becomes a bound, and a short loop need not go inside it.
        untested = self._costs.trips(*(schedule.loop(name) for name in terms if ir.Var(name) not in tested))
        if not tested and self._costs.trips(tile.reduction[-1]) <= 2:  # written out, it would spill the tile
            terms = schedule.try_reorder(sorted(terms, key=lambda name: self._costs.trips(schedule.loop(name))), terms)
        elif tested & {ir.Var(rows), ir.Var(lanes)} or untested > self._costs.trips(tile.reduction[-1]):
            terms = schedule.try_reorder(sorted(terms, key=lambda name: ir.Var(name) not in tested), terms)
        copies = []
        for number in blocking.packed_lanes:
            copies += self._pack(within[0], [panels, *terms, *across], terms[-1], (lanes, rows), number)
        for number in blocking.packed_rows:
            by_group = number in blocking.transposed_rows
            before, layout = (within[-1], [within[-1], *terms, rows]) if by_group else (panels, [rows, *terms])
            copies += self._pack(before, layout, terms[-1], (rows, lanes), number)
        hoist_tests(schedule, [rows, *across])
        schedule.apply(SetKind(lanes, LoopKind.VECTOR, tile.width))
        if tile.outer_lane:
            schedule.apply(SetKind(across[0], LoopKind.JAM, tile.copies))
        schedule.apply(SetKind(rows, LoopKind.JAM, tile.rows))
        self._stream(copies)
        return tasks

    def _pack(self, before: str, layout: list[str], innermost: str, sides: tuple[str, str], number: int) -> list[str]:
        """Packs an operand that varies with the first of `sides` alone. Gives the nest that does it, if one can."""
        schedule = self._schedule
        nest = schedule.loop(before)
        # Each step rebuilds the body, so the operand is found again by its place in the list.
        for operand in shared_operands(nest, schedule.loop(innermost).body, *map(ir.Var, sides))[number : number + 1]:
            return pack(schedule, before, operand, layout)
        return []


def pack(schedule: Schedule, before: str, operand: ir.Expr, layout: Sequence[str]) -> list[str]:
    """With an axis for each loop of `layout` that it varies with. Gives the nest that does it, if one can."""
    axes = tuple(name for name in layout if ir.Var(name) in variables(operand))
    source = next((load.buffer.name for load in find(operand, ir.Load)), "operand")
    step = schedule.pack(before, operand, axes, f"{source}_packed")
    _, path = list(node_paths((schedule.loop(before),)))[int(step.value)]
    if schedule.tries(step) or (tests_on(path) and schedule.tries(replace(step, tested=True))):
        return [step.twin(loop.name) for loop in loops_on(path) if loop.name in step.axes][:1]
    return []


def hoist_tests(schedule: Schedule, tile: Sequence[str]) -> None:
    """Takes the tests out of the loops inside a register tile, and keeps the elements of those loops in registers."""
    inside = schedule.nests_in(tile[-1])
    tested = [loop.name for loop in inside if index_tests(loop.body)]
    if tested:
        schedule.apply(Tighten(tile[-1], lanes=True))
    schedule.replace_scalars_in(schedule.loop(tile[-1]).body)
    for name in tested:
        schedule.tries(Speculate(name, tuple(tile)))
