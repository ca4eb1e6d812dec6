"""Finds the contraction in a nest, makes its terms cheaper where it can, and chooses among the ways to tile it.

Some have to be brought to light. In attention, one row's scores are a matrix-vector product, and only a loop of
their own over a block of rows makes them a matrix product.
"""

import math

from hybrid.analysis.contractions import has_contraction, rereads_matrix, tiled_reductions
from hybrid.analysis.places import band, loops_on, statement_paths
from hybrid.errors import ScheduleError
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import allocated, loops_in, touched, variables, written
from hybrid.planning.arrange import arrange_within
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.contractions.blocking import evenly
from hybrid.planning.cpu.contractions.inner_products import inner_products, lay_out_inner_products, outgrows_a_stream
from hybrid.planning.cpu.contractions.microkernel import Tile, free_and_summed, tiles_of
from hybrid.planning.cpu.contractions.outer_products import lay_out_outer_products, outer_products
from hybrid.planning.cpu.contractions.panels import Panels
from hybrid.planning.cpu.contractions.terms import split_packed_terms
from hybrid.planning.cpu.streaming import Streaming
from hybrid.planning.cpu.threads import TASKS_PER_THREAD, mark_shared, pays
from hybrid.planning.reindexing import split_groups
from hybrid.planning.schedule import Schedule, around_loops, give_up, has_loops, outermost_loops
from hybrid.transforms.rewrites import (
    GroupTerms,
    Move,
    Rectify,
    Unfold,
    VersionOnNan,
)
from hybrid.transforms.rewrites.dot_products import PairTerms, bfloat_factors, small_factors
from hybrid.transforms.rewrites.guards import is_ragged
from hybrid.transforms.rewrites.versioning import extrema_of

_LONG_SUM = 16  # terms
_SMALL_SHARE = 1 / 16  # of the work, that looking through the operands may add
_WORTH_TWO_VERSIONS = 20  # times the work that is worth threads
_FEWEST_ROWS, _MOST_ROWS = 24, 256  # in a block
_MANY_LAUNCHES = 16  # times the work that is worth threads
_UNCACHED_ROWS = 64
_USUAL_TILE_ROWS = 6
_USUAL_TILE_VECTORS = 4
_CLEARLY = 0.8  # of the usual layout's cycles, that the other must beat
_SURELY = 0.9  # the same for inner products, whose estimate leaves more out


class Contractions:
    def __init__(self, schedule: Schedule, costs: CpuCosts, streaming: Streaming) -> None:
        self._schedule, self._costs, self._streaming = schedule, costs, streaming
        self._panels = Panels(schedule, costs, streaming, self._plan_part)

    def plan(self, name: str, threads: bool) -> None:
        """As a contraction if it is one, and otherwise as a stream."""
        with self._schedule.attempt():
            return self.lay_out(name, threads)
        return self._streaming.plan(name, threads)

    def lay_out(self, name: str, threads: bool) -> None:
        """Gives up unless the nest is a contraction."""
        if self._schedule.is_seldom_run(name):
            give_up("it is a fallback, for which a tile is not worth compiling")
        name = split_groups(self._schedule, self._costs, name)
        split_packed_terms(self._schedule, self._costs, name)
        if not has_contraction(self._schedule.loop(name)):
            return self._with_one_side(name, threads)
        for approach in (
            self._sum_by_sum,
            self._with_cheaper_terms,
            self._as_it_is,
            self._further_in,
            self._group_by_group,
        ):
            with self._schedule.attempt():
                return approach(name, threads)
        raise ScheduleError("no tile pays")

    def cycles(self, name: str) -> float | None:
        """What the nest would take, if it is a contraction."""
        schedule, found = self._schedule, None
        if has_contraction(schedule.loop(name)):
            with schedule.attempt():
                found = self._tile_for(name, self._untiled(name)).cycles
                give_up("it was only a question")
        return found

    def _untiled(self, name: str) -> float:
        return self._costs.best((self._schedule.loop(name),))

    def _tile_for(self, name: str, untiled: float, lane: str = "") -> Tile:
        """Gives up unless there is a tile that beats the nest as it was. One along `lane` is preferred."""
        if is_ragged(self._schedule.loop(name)):
            self._schedule.apply(Rectify(name))
        tiles = sorted(tiles_of(self._schedule, self._costs, name), key=lambda tile: tile.lane.name != lane)
        ranked = {tile.describe(): tile for tile in tiles}
        tile = self._schedule.choices.one_of(f"register tile of {name}", ranked) if ranked else None
        if tile is None or tile.cycles >= untiled:
            give_up("no tile pays")
        return tile

    def _plan_part(self, name: str, may_cut: bool, lane: str) -> None:
        self._panels.lay_out(self._tile_for(name, self._untiled(name), lane), threads=False, may_cut=may_cut)

    def _as_it_is(self, name: str, threads: bool) -> None:
        schedule, costs = self._schedule, self._costs
        tile = self._tile_for(name, self._untiled(name))
        inner = inner_products(costs, tile.free, tile.reduction, (tile.row, tile.lane))
        if inner and schedule.choices.whether(f"inner products for {name}", inner.cycles < _SURELY * tile.cycles):
            with schedule.attempt():
                return lay_out_inner_products(schedule, costs, self._streaming, inner, threads)
        outer = outer_products(costs, tile)
        if outer and schedule.choices.whether(f"outer products for {name}"):
            with schedule.attempt():
                return lay_out_outer_products(schedule, costs, self._streaming, outer, threads)
        if copies := self._panels.transpose_rows_once(tile) if threads else []:  # tasks would each have a copy
            tile = self._tile_for(name, math.inf, tile.lane.name)
        self._panels.lay_out(tile, threads, may_cut=True)
        for copy in copies:
            self._streaming.plan(copy, threads)
        return None

    def _with_one_side(self, name: str, threads: bool) -> None:
        """A single free loop rereads an operand, as in a product with a vector or a quadratic form."""
        schedule, costs = self._schedule, self._costs
        if not outgrows_a_stream(costs, schedule.loop(name)):
            give_up("no two loops reread each other's operands")
        free, reduction = free_and_summed(schedule, costs, name)
        sides = (inner_products(costs, free, reduction, (loop,)) for loop in free)
        best = min(filter(None, sides), key=lambda products: products.cycles, default=None)
        if not (best and schedule.choices.whether(f"inner products for {name}", best.cycles < self._untiled(name))):
            give_up("no tile pays")
        lay_out_inner_products(schedule, costs, self._streaming, best, threads)

    def _with_cheaper_terms(self, name: str, threads: bool) -> None:
        untiled, steps = self._untiled(name), len(self._schedule.steps)
        before = {loop.name for loop in loops_in(self._schedule.program.body)}
        _version_on_nan(self._schedule, self._costs, name)
        _group(self._schedule, self._costs, name)
        careful = _pair(self._schedule, self._costs, name)
        others = _new_nests(self._schedule.program.body, before)
        if len(self._schedule.steps) == steps:
            give_up("its terms are as cheap as they get")
        self._panels.lay_out(self._tile_for(name, untiled), threads, may_cut=True)
        for other in others:
            (self._as_it_is if other.name == careful else self._streaming.plan)(other.name, threads)

    def _sum_by_sum(self, name: str, threads: bool) -> None:
        """Several long sums for each result, as in an LSTM cell, are a contraction each."""
        schedule, costs = self._schedule, self._costs
        free = schedule.leading_parallel(schedule.band(name))
        inside = outermost_loops(free[-1].body) if len(free) > 1 else []
        if sum(costs.trips(*loops_in((loop,))) >= _LONG_SUM for loop in inside) < 2:
            give_up("it has only one long sum")
        pieces = schedule.distribute_nest([loop.name for loop in free])
        if sum(self.cycles(piece) is not None for piece in pieces) < 2:
            give_up("its sums are no contractions apart")
        for piece in pieces:
            self.plan(piece, threads)

    def _further_in(self, name: str, threads: bool) -> None:
        """The loops around a contraction, such as one over time, stay as they are."""
        schedule, costs = self._schedule, self._costs
        outer, *inner = schedule.band(name)
        if len(inner) < 2:
            give_up("there is no room for a contraction")
        may_share = threads and costs.trips(outer) >= 2 * costs.target.threads and schedule.is_parallel(outer)
        cycles = costs.trips(outer) * (self.cycles(inner[0].name) or self._untiled(inner[0].name)) if may_share else 0
        shares = may_share and pays(costs, cycles)
        self.lay_out(inner[0].name, threads and not shares)
        mark_shared(schedule, costs, [name] if shares else [], cycles)

    def _group_by_group(self, name: str, threads: bool) -> None:
        """Where data decides how much work each iteration has, the threads share each of the large products inside."""
        schedule, costs, nest = self._schedule, self._costs, self._schedule.loop(name)
        counted = [loop for loop in loops_in(nest.body) if touched((loop.start, loop.stop))]
        nests = [loop.name for loop in outermost_loops(counted[-1].body)] if counted and threads else []
        if not nests or len(loops_in(nest.body)) > len(counted) + len(loops_in(counted[-1].body)):
            give_up("its work does not come in groups")
        if costs.trips(nest) >= TASKS_PER_THREAD * costs.target.threads and schedule.is_parallel(nest):
            give_up("it has tasks enough")
        if not any(pays(costs, (self.cycles(each) or 0) / _MANY_LAUNCHES) for each in nests):
            give_up("its products are small")
        for each in nests:
            self.plan(each, threads)

    def in_row_blocks(self, name: str, threads: bool) -> None:
        """Gives each nest inside a loop over rows its own loop over a block of them, if that makes a contraction."""
        schedule, costs = self._schedule, self._costs
        loops = schedule.band(name)
        if tiled_reductions(loops[0]):
            give_up("its contractions already have loops of their own")
        free = schedule.leading_parallel(loops) if any(map(rereads_matrix, loops)) else []
        if not free or not rereads_matrix(free[-1]):
            give_up("no independent loop rereads an operand")
        cycles = costs.best(loops[:1])
        threads = threads and pays(costs, cycles)
        *outer, row = (loop.name for loop in free)
        _free_rescaled_sums(schedule, row)
        arrange_within(schedule, row)
        most = costs.trips(*free) // (2 * costs.target.threads) if threads else _MOST_ROWS
        if (usual := self._blocked_cycles(row, most, rows_last=False)) == math.inf:
            give_up("no contraction came to light")
        blocks, pieces = self._block(row, most, self._blocked_cycles(row, most, rows_last=True) < _CLEARLY * usual)
        for piece in pieces:
            self.plan(piece, threads=False)
        mark_shared(schedule, costs, [*outer, blocks] if threads else [], cycles)

    def _block(self, name: str, most_rows: int, rows_last: bool) -> tuple[str, list[str]]:
        """Gives the loop over blocks, and the nests in it.

        `rows_last` lays each temporary out for work that can only be vectorised across the rows.
        """
        schedule, costs, row = self._schedule, self._costs, self._schedule.loop(name)
        # A scalar that crosses a cut inside an inner loop will need an element for each of that loop's iterations.
        longest = max(costs.trips(loop) for loop in loops_in(row.body))
        row_bytes = max(4 * longest, sum(map(costs.bytes, allocated(row.body))))
        cached = costs.target.l2_bytes // 2 // row_bytes
        granule = _USUAL_TILE_VECTORS * costs.target.vector_bytes // 4 if rows_last else _USUAL_TILE_ROWS
        if cached < _USUAL_TILE_ROWS * 2:  # no useful block stays in L2, so take rows enough to fill the lanes
            cached, granule = _UNCACHED_ROWS, costs.target.vector_bytes // 2
        most = min(_MOST_ROWS, most_rows, cached)
        blocks, rows = schedule.split(name, evenly(costs.trips(row), max(most, _FEWEST_ROWS), granule))
        pieces = schedule.distribute(rows, lambda before, after: _is_deep(before) or _is_deep(after), rows_last)
        return blocks, [part for piece in pieces for part in self._separated(piece, rows_last)]

    def _blocked_cycles(self, row: str, most_rows: int, rows_last: bool) -> float:
        """Infinite unless some nest is a contraction."""
        total = math.inf
        with self._schedule.attempt():
            blocks, pieces = self._block(row, most_rows, rows_last)
            tiled = {piece: self.cycles(piece) for piece in pieces}
            if any(tiled.values()):
                each = sum(cycles or self._untiled(piece) for piece, cycles in tiled.items())
                total = self._costs.trips(self._schedule.loop(blocks)) * each
            give_up("it was only a question")
        return total

    def _separated(self, name: str, rows_last: bool) -> list[str]:
        """Parts a contraction from what consumes its results in order, such as a running maximum."""
        schedule, loops = self._schedule, self._schedule.band(name)
        if len(loops) > 1 and loops_in(loops[-1].body) and not all(map(schedule.is_parallel, loops)):
            with schedule.attempt():
                pieces = schedule.distribute(loops[-1].name, _borders_a_sum)
                for loop in reversed(loops[:-1]):
                    pieces = schedule.distribute(loop.name, around_loops, rows_last)
                if not any(map(self.cycles, pieces)):
                    give_up("no contraction came to light")
                return pieces
        return [name]


def _new_nests(block: ir.Block, before: set[str]) -> list[ir.For]:
    nests = outermost_loops(block)
    return [new for nest in nests for new in (_new_nests(nest.body, before) if nest.name in before else [nest])]


def _version_on_nan(schedule: Schedule, costs: CpuCosts, name: str) -> None:
    """A minimum that keeps NaN takes three instructions, and one that need not takes one."""
    nest = schedule.loop(name)
    if updates := extrema_of(nest):
        cycles, machine = costs.best((nest,)), costs.target
        looking = sum(map(costs.bytes, touched([update.value for update in updates]))) / machine.vector_bytes
        if looking < cycles * _SMALL_SHARE and cycles > _WORTH_TWO_VERSIONS * machine.launch_cycles:
            schedule.tries(VersionOnNan(name, schedule.fresh(f"{name}_careful")))


def _group(schedule: Schedule, costs: CpuCosts, name: str) -> None:
    """Small integers go through dot-product instructions, along the longest loop of their sum that allows it."""
    for stmt, path in statement_paths((schedule.loop(name),)):
        if not isinstance(stmt, ir.Update) or not (around := loops_on(path)):
            continue
        # The reduction is the longest perfect nest around the update that leaves its element where it is.
        nests = (loops for loop in around[1:] if (loops := band(loop))[-1] is around[-1])
        loops = next((loops for loops in nests if not variables(stmt.indices) & {loop.var for loop in loops}), [])
        if loops and small_factors(stmt, {loop.var for loop in loops}):
            along = max(loops, key=costs.trips)
            sizes, operators = (size for size in (4, 2) if size <= costs.trips(along)), costs.target.dot_products
            any(schedule.tries(GroupTerms(name, loops[0].name, along.name, size, operators)) for size in sizes)


def _pair(schedule: Schedule, costs: CpuCosts, name: str) -> str | None:
    """Products of bfloat16 numbers go through dot-product instructions. Gives the nest for operands that cannot."""
    nest, machine = schedule.loop(name), costs.target
    for loop in loops_in(nest.body) if "dot_bfloats" in machine.dot_products else ():
        if (factors := bfloat_factors(loop)) and costs.trips(loop) >= _LONG_SUM:
            cycles, looking = costs.best((nest,)), 16 * sum(map(costs.bytes, touched(factors))) / machine.vector_bytes
            if looking < cycles * _SMALL_SHARE and cycles > _WORTH_TWO_VERSIONS * machine.launch_cycles:
                step = PairTerms(name, schedule.fresh(f"{name}_careful"), loop.name)
                return step.careful if schedule.tries(step) else None
    return None


def _free_rescaled_sums(schedule: Schedule, row: str) -> None:
    """An online softmax rescales its sums at each term. With the scales worked out first, they still make a tile."""
    for terms in loops_in(schedule.loop(row).body):
        for lanes in (stmt for stmt in terms.body if isinstance(stmt, ir.For) and not loops_in(stmt.body)):
            results = [stmt for stmt in lanes.body if isinstance(stmt, ir.Store | ir.Update) and stmt.indices]
            if results and terms.var not in variables([index for result in results for index in result.indices]):
                schedule.tries(Unfold(lanes.name))
                if lanes is not terms.body[-1]:
                    before, after = map(len, schedule.neighbours(lanes.name))
                    schedule.tries(Move(lanes.name, (*range(before), *range(before + 1, before + 1 + after), before)))


def _borders_a_sum(before: ir.Stmt, after: ir.Stmt) -> bool:
    """What a loop starts from stays with it."""
    return has_loops(before) or (has_loops(after) and written((before,)).isdisjoint(touched(after)))


def _is_deep(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and bool(loops_in(stmt.body))
