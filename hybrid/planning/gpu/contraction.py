"""Tiles a contraction for blocks, shared memory and registers.

    blocks:  the batch loops, a tile of rows, a tile of columns
        each thread starts its accumulators
        a few terms at a time:
            the threads copy those terms' operands to shared memory, and start fetching the next
            each thread takes every term into its register tile, or each warp gives them to its tensor cores
        each thread finishes its results

Tiles at an edge are whole, and repeat their last rows or columns, so that only the final stores need a test.
"""

import math
from collections.abc import Sequence

from hybrid.analysis.contractions import is_reduction
from hybrid.analysis.places import Guard
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import allocated, find, loops_in, variables, written
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import in_two_stages
from hybrid.planning.gpu.nests import (
    Kinds,
    collapsed_if_constant,
    fixed_bytes,
    in_registers,
    launch,
    loops_at,
    names_of,
    stage_slice,
    stage_totals,
)
from hybrid.planning.gpu.tiles import Operands, Side, Tile, best_product, best_tile
from hybrid.planning.schedule import give_up
from hybrid.planning.targets import VECTOR_BYTES, WIDEST_VECTOR
from hybrid.transforms.rewrites import PredicateLoads, Relayout, Rename, SetKind, Sink, Split, Tail, ZeroPad
from hybrid.transforms.rewrites.kinds import MATRIX, runs_on_host

_PARTS = "worker", "repeat", "element", "run"
_FEWEST_TERMS = 16  # tiles of terms, in one part of a reduction that is split


def split_terms(costs: GpuCosts, free: list[str]) -> list[str]:
    """A product with few results and many terms runs as a batch of shorter ones. Gives the nests that it becomes."""
    product, gpu = best_product(costs, free), costs.target
    side = 4 * math.isqrt(gpu.block_threads)
    tiles = math.prod(math.ceil(costs.trips(*loops) / side) for loops in (product.rows, product.columns))
    blocks, terms = costs.trips(*product.batch) * tiles, 2 * MATRIX[2]
    parts = min(2 * gpu.multiprocessors // blocks, costs.work(product.reductions[:1]) // (_FEWEST_TERMS * terms))
    if parts < 4:
        give_up("it has tiles enough, or few terms")
    return in_two_stages(costs, free, product.reductions[0].name, parts, terms)


def plan_contraction(costs: GpuCosts, free: list[str]) -> None:
    _sink_tests(costs, free[-1])
    schedule, product = costs.schedule, best_product(costs, free)
    schedule.reorder(names_of([*product.batch, *product.rows, *product.columns]))
    _stage_results(costs, product.columns[-1].name)
    *above, row = collapsed_if_constant(schedule, names_of(product.rows))
    *beside, column = collapsed_if_constant(schedule, names_of(product.columns))
    batch = [*names_of(product.batch), *above, *beside]
    counts = costs.trips(*map(schedule.loop, batch)), *(costs.trips(schedule.loop(name)) for name in (row, column))
    tile = best_tile(costs, (counts[0], counts[1], counts[2]), schedule.loop(column).body)
    across, columns = _whole_tiles(costs, column, tile.columns.length)
    down, rows = _whole_tiles(costs, row, tile.rows.length)
    schedule.reorder([*batch, down, across, rows, columns])
    launch(schedule, [*batch, down, across], _Block(costs, tile, across).plan(rows, columns))


def _sink_tests(costs: GpuCosts, name: str) -> None:
    """A test between the loops of a reduction, as for the border of an image, moves inside them all."""
    schedule = costs.schedule
    for reduction in loops_at(schedule.loop(name).body):
        for loop in loops_in(reduction.body):
            while isinstance(frame := schedule.find(loop.name)[1].path[-1], Guard) and runs_on_host(frame):
                schedule.apply(Sink(loop.name))


def _stage_results(costs: GpuCosts, name: str) -> None:
    """Every result is worked on in a scalar, and stored once."""
    schedule = costs.schedule
    body = schedule.loop(name).body
    for buffer in sorted({store.buffer for store in find(body, ir.Store)} - allocated(body), key=lambda b: b.name):
        uses = [stmt for stmt in body if buffer in written((stmt,))]
        copy = stage_slice(schedule, name, buffer, ()) if len(uses) > 1 else None
        if copy and buffer not in written(loops_at(body)):
            schedule.tries(Rename(name, copy, schedule.fresh(copy)))
    for loop in loops_at(schedule.loop(name).body):
        stage_totals(costs, loop.name)


def _whole_tiles(costs: GpuCosts, name: str, length: int) -> tuple[str, str]:
    """Where it can, an edge repeats whole vectors, which keeps them aligned."""
    schedule = costs.schedule
    trips = linear.extent(schedule.loop(name))
    granule = math.gcd(int(trips.value), length, WIDEST_VECTOR) if isinstance(trips, ir.Const) else 1
    widest = max(VECTOR_BYTES // use.buffer.dtype.size for use, _ in costs.sites((schedule.loop(name),)))
    tiles, inside = schedule.fresh(f"{name}_tile"), schedule.fresh(f"{name}_in")
    schedule.apply(Split(name, length, tiles, inside, tail=Tail.CLAMP, granule=math.gcd(granule, widest)))
    return tiles, inside


class _Block:
    def __init__(self, costs: GpuCosts, tile: Tile, name: str) -> None:
        self._costs, self._schedule, self._tile, self._name = costs, costs.schedule, tile, name
        self._room = costs.target.shared_bytes

    def plan(self, rows: str, columns: str) -> Kinds:
        """The statements around the reductions get nests of their own, and what passes between them becomes a tile."""
        schedule, kinds = self._schedule, []
        nests = schedule.distribute_nest([rows, columns])
        lasting = [stmt.buffer.name for stmt in schedule.loop(self._name).body if isinstance(stmt, ir.Allocate)]
        for nest in nests:
            loops = schedule.band(nest)
            if len(loops) > 2 and is_reduction(loops[2]):
                kinds += self._reduce(loops[0].name, loops[1].name, names_of(loops[2:]))
            else:
                kinds += self._each_element(loops[0].name, loops[1].name)
        self._to_registers(lasting, {step.loop for step in kinds if step.kind is LoopKind.THREAD})
        return kinds

    def _parts(self, name: str, side: Side, role: str) -> tuple[str, str, str]:
        """The loops over a side's workers, their repeats, and the elements of a run.

        The runs of neighbouring threads lie side by side, so that they read shared memory from different banks.
        """
        worker, repeat, element, run = (self._schedule.fresh(f"{role}_{part}") for part in _PARTS)
        self._schedule.apply(Split(name, side.workers * side.elements, repeat, run))
        self._schedule.apply(Split(run, side.elements, worker, element))
        return worker, repeat, element

    def _to_registers(self, buffers: Sequence[str], threads: set[str]) -> None:
        rows, columns = self._tile.rows, self._tile.columns
        digits = tuple(count for side in (rows, columns) for count in (side.repeats, side.workers, side.elements))
        for name in buffers:
            self._schedule.apply(Relayout(self._name, name, digits, (1, 4, 0, 3, 2, 5)))
        body = self._schedule.loop(self._name).body
        if not all(in_registers(body, each, threads) for each in allocated(body) if each.name in buffers):
            give_up("its results would not stay in registers")

    def _spread(
        self, rows: str, columns: str, terms: Sequence[str] = (), last: Sequence[str] = ()
    ) -> tuple[Kinds, list[str]]:
        """Gives the kinds for the threads, and each thread's own loops: two of repeats, and two of elements."""
        down, across = self._parts(rows, self._tile.rows, "row"), self._parts(columns, self._tile.columns, "column")
        workers, repeats, elements = zip(down, across, strict=True)
        self._schedule.reorder([*workers, *terms, *repeats, *elements, *last])
        return [SetKind(name, LoopKind.THREAD, self._tile.threads) for name in workers], [*repeats, *elements]

    def _unrolled(self, names: Sequence[str]) -> Kinds:
        counts = {name: self._costs.trips(self._schedule.loop(name)) for name in names}
        return [SetKind(name, LoopKind.UNROLL, count) for name, count in counts.items() if count > 1]

    def _written_out(self, names: Sequence[str]) -> Kinds:
        *outer, last = names
        width = self._costs.trips(self._schedule.loop(last))
        return self._unrolled(outer) + [SetKind(last, LoopKind.VECTOR, width)] * (width > 1)

    def _each_element(self, rows: str, columns: str) -> Kinds:
        kinds, own = self._spread(rows, columns)
        if self._tile.on_tensor_cores:
            return [*kinds, *self._unrolled(own[:2]), SetKind(own[2], LoopKind.MATRIX)]
        body = self._schedule.loop(own[-1]).body
        if loops_in(body):
            return kinds
        # NVVM unrolls these loops too, and gets through their branches many times faster than numba would.
        return kinds + self._written_out(own[-1:] if find(body, ir.If) else own)

    def _reduce(self, rows: str, columns: str, reduction: list[str]) -> Kinds:
        schedule, tile = self._schedule, self._tile
        *outer, name = collapsed_if_constant(schedule, reduction)
        loop, place = schedule.find(name)
        if tile.on_tensor_cores and place.ranges.tails(loop, tile.terms) != set():
            schedule.apply(ZeroPad(name, tile.terms))
        if find(loop, ir.If):
            schedule.apply(PredicateLoads(name))
        steps, terms = schedule.split(name, tile.terms, "step", "term")
        schedule.reorder([*outer, steps, rows, columns, terms])
        operands = Operands(self._costs, tile, steps, self._room)
        copies = operands.stage(rows, columns, terms)
        self._room -= int(fixed_bytes(allocated(schedule.loop(steps).body)))
        if tile.on_tensor_cores:
            groups, terms = schedule.split(terms, MATRIX[2], "group", "term")
            kinds, own = self._spread(rows, columns, [groups], [terms])
            kinds += [*self._unrolled([groups, *own[:2]]), SetKind(own[2], LoopKind.MATRIX)]
        else:
            kinds, own = self._spread(rows, columns, [terms])
            kinds += self._fragments(own, operands.tiles) + self._unrolled(own)
        return copies + operands.prefetch(copies) + kinds

    def _fragments(self, own: list[str], tiles: set[str]) -> Kinds:
        """For each term, a thread first reads its runs of the operands, as vectors."""
        schedule, kinds = self._schedule, []
        for load in dict.fromkeys(each for each in find(schedule.loop(own[0]), ir.Load) if each.buffer.name in tiles):
            axes = tuple(name for name in own if ir.Var(name) in variables(load))
            with schedule.attempt():
                schedule.apply(step := schedule.pack(own[0], load, axes, f"{load.buffer.name}_run"))
                kinds += self._written_out([step.twin(name) for name in axes])
        return kinds
