"""Plans a block whose nests include small contractions, with the tensors that pass between them kept on the chip.

Each contraction gets a register tile, or the tensor cores. An elementwise nest of the same shape is shared among the
threads in the same way, so a tensor that only such nests use stays in registers. Any other is in shared memory.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from hybrid.analysis.contractions import has_contraction
from hybrid.analysis.places import band, loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_above, power_of_two_below
from hybrid.ir.rebuilding import replace_each
from hybrid.ir.traversal import accesses, allocated, blocks, find, loops_in, own_tensors, touched, variables, vars_of
from hybrid.planning.gpu import nests
from hybrid.planning.gpu.block_products import BlockProduct
from hybrid.planning.gpu.contraction import stage_results, whole_tiles
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.nests import Kinds
from hybrid.planning.gpu.phases import phases, share
from hybrid.planning.gpu.tiles import Tile, best_product, exact_tile
from hybrid.planning.schedule import give_up
from hybrid.planning.targets import VECTOR_BYTES, Gpu
from hybrid.transforms.rewrites import Relayout, SetKind

_Shape = tuple[int, ...]


def usual_side(gpu: Gpu) -> int:
    """Of a square tile that gives each thread 16 results."""
    return 4 * math.isqrt(gpu.block_threads)


def plan_tile_program(costs: GpuCosts, free: list[str]) -> None:
    """Each iteration of the free loops gets a block."""
    schedule, gpu = costs.schedule, costs.target
    body = schedule.loop(free[-1]).body
    chosen = [branch for branch in find(body, ir.If) if touched(branch.condition)]
    if not any(map(has_contraction, loops_in(body if any(each.shape for each in allocated(body)) else chosen))):
        give_up("no tensor passes between contractions, and no data choose among them")
    if 2 * costs.trips(*map(schedule.loop, free)) < gpu.multiprocessors or _peak_bytes(body) > 4 * gpu.shared_bytes:
        give_up("it makes too few blocks, or has too much to hold")
    nests.launch(schedule, free, _Block(costs, free[-1]).plan())


class _Block:
    def __init__(self, costs: GpuCosts, name: str) -> None:
        self._costs, self._schedule, self._name = costs, costs.schedule, name
        self._threads = costs.target.block_threads
        self._products: dict[str, Tile] = {}  # by their loops over rows
        self._layouts: dict[_Shape, Tile] = {}

    def plan(self) -> Kinds:
        schedule, costs = self._schedule, self._costs
        self._find_products(self._name)
        if min((costs.work((schedule.loop(name),)) for name in self._products), default=0) < costs.target.launch_work:
            give_up("its contractions are too small for tiles")
        tensors = sorted((each for each in allocated(schedule.loop(self._name).body) if len(each.shape) == 2), key=repr)
        kinds = list(self._phases(self._name))
        for tensor in tensors:
            self._place(tensor, kinds)
        body, threads = schedule.loop(self._name).body, {step.loop for step in kinds if step.kind is LoopKind.THREAD}
        private = allocated([loop for loop in loops_in(body) if loop.name in threads])
        tiles = {each for each in allocated(body) if each.shape and nests.in_registers(body, each, threads)}
        if _peak_bytes(body, frozenset(private | tiles)) > costs.target.shared_bytes:
            give_up("shared memory is full")
        return kinds + self._written_out(tiles, kinds)

    def _written_out(self, tiles: set[ir.Buffer], kinds: Kinds) -> Kinds:
        """Registers cannot be indexed, and NVVM unrolls no loop over them that has a long loop inside it."""
        body = self._schedule.loop(self._name).body
        indexing = variables([index for use in accesses(body) if use.buffer in tiles for index in use.indices])
        marked = {step.loop for step in kinds}
        marked |= {self._schedule.band(step.loop)[1].name for step in kinds if step.kind is LoopKind.MATRIX}
        left = (loop for loop in loops_in(body) if loop.var in indexing and loop.name not in marked)
        around_others = (loop for loop in left if not vars_of(loops_in(loop.body)) <= indexing)
        return [SetKind(loop.name, LoopKind.UNROLL, self._costs.trips(loop)) for loop in around_others]

    def _find_products(self, holder: str) -> None:
        """All of them get tiles, so two that compute the same values add their terms in the same order."""
        for loop in self._schedule.nests_in(holder):
            if _multiplies(loop) and not self._schedule.is_seldom_run(loop.name) and not self._tiled(loop.name):
                if not any(map(_multiplies, self._schedule.nests_in(loop.name))):
                    give_up("no tile suits one of its contractions")
                self._find_products(loop.name)

    def _tiled(self, name: str) -> bool:
        """Brings a contraction to a nest of one tile's rows and columns, inside loops over any further tiles."""
        schedule, costs = self._schedule, self._costs
        with schedule.attempt():
            product = best_product(costs, nests.free_outermost(costs, name, 0) or give_up("it has no free loop"))
            schedule.reorder(order := nests.names_of([*product.batch, *product.rows, *product.columns]))
            stage_results(costs, order[-1])
            outer, sides = nests.names_of(product.batch), []
            for loops in (product.rows, product.columns):
                side = nests.collapsed(schedule, nests.names_of(loops))
                trips, usual = costs.trips(schedule.loop(side)), usual_side(costs.target)
                length = power_of_two_above(trips) if trips <= 2 * usual else usual
                if trips != length or not nests.is_constant(schedule.loop(side)):
                    tiles, side = whole_tiles(costs, side, length)
                    outer.append(tiles)
                sides.append(side)
            schedule.reorder([*outer, *sides])
            height, length = (costs.trips(schedule.loop(side)) for side in sides)
            tile = exact_tile(costs, height, length, schedule.loop(sides[1]).body, self._threads)
            self._products[sides[0]] = self._layouts[height, length] = tile
            self._hoist_operands(sides, tile)
            return True
        return False

    def _hoist_operands(self, sides: list[str], tile: Tile) -> None:
        """An operand that is the same in each turn of the loop around, as the queries are, is fetched once."""
        schedule, around = self._schedule, loops_on(self._schedule.find(sides[0])[1].path)[-1]
        for reduction in nests.loops_at(schedule.loop(sides[1]).body) if around.name != self._name else ():
            for load in dict.fromkeys(find(reduction, ir.Load)):
                side = [name for name in sides if ir.Var(name) in variables(load)]
                if len(side) == 1 and self._costs.is_far(load.buffer) and around.var not in variables(load):
                    axes = (*side, reduction.name) if tile.on_tensor_cores else (reduction.name, *side)
                    size = self._costs.trips(*map(schedule.loop, axes)) * load.dtype.size
                    if nests.is_constant(reduction) and size <= self._costs.target.shared_bytes // 3:
                        schedule.tries(schedule.pack(around.name, load, axes, f"{load.buffer.name}_rows"))

    def _phases(self, holder: str) -> Iterator[SetKind]:
        schedule, costs = self._schedule, self._costs
        for loop in schedule.nests_in(holder):
            loops = band(loop)
            if tile := self._products.get(loop.name):
                yield from self._on(tile, holder).plan(loop.name, loops[1].name)
            elif any(inner.name in self._products for inner in loops_in(loop.body)):
                yield from self._phases(loop.name)
            elif tile := self._elementwise(loops):
                yield from self._on(tile, holder).each_element(loop.name, loops[1].name)
            else:
                yield from self._by_teams(loop) or share(costs, loop.name, self._threads)

    def _on(self, tile: Tile, holder: str) -> BlockProduct:
        return BlockProduct(self._costs, tile, holder, self._costs.target.shared_bytes // 3)

    def _elementwise(self, loops: list[ir.For]) -> Tile | None:
        """The tile of a contraction that has this nest's shape, if the nest goes through the block's tensors alike."""
        body, own = loops[-1].body, allocated(self._schedule.loop(self._name).body)
        if len(loops) != 2 or loops_in(body) or not all(map(nests.is_constant, loops)):
            return None
        uses = {use.indices for use in accesses(body) if use.buffer in own and len(use.indices) == 2}
        is_alike = uses == {(loops[0].var, loops[1].var)} and not any(map(self._schedule.carried, loops))
        return self._layouts.get(tuple(map(self._costs.trips, loops))) if is_alike else None

    def _by_teams(self, rows: ir.For) -> Kinds:
        """Where the rows are fewer than the threads, a few threads share the reductions along each."""
        costs, lanes = self._costs, self._threads // self._costs.trips(rows)
        inner = self._schedule.nests_in(rows.name)
        are_reductions = inner and all(costs.totals(loop) and costs.can_spread(loop) for loop in inner)
        if lanes < 2 or not are_reductions or self._schedule.carried(rows) or own_tensors(rows.body):
            return []
        kinds = phases(costs, rows.name, min(costs.target.warp, power_of_two_below(lanes)))
        return [SetKind(rows.name, LoopKind.THREAD, self._threads), *kinds]

    def _place(self, tensor: ir.Buffer, kinds: Kinds) -> None:
        """In shared memory, its rows are padded so that they start in different banks."""
        shape = tuple(map(self._costs.typical, tensor.shape))
        with self._schedule.attempt():
            tile = self._layouts.get(shape) or give_up("no tile has its shape")
            return self._on(tile, self._name).to_registers([tensor.name], kinds)
        self._schedule.tries(Relayout(self._name, tensor.name, shape, (0, 1), VECTOR_BYTES // tensor.dtype.size))
        return None


def usual_work(loop: ir.For) -> ir.For:
    """Without the arms that are seldom taken."""
    return replace_each(loop, ir.If, lambda branch: replace(branch, otherwise=()) if branch.is_likely else branch)


def _multiplies(loop: ir.For) -> bool:
    return has_contraction(usual_work(loop))


def _peak_bytes(block: ir.Block, elsewhere: frozenset[ir.Buffer] = frozenset()) -> float:
    """The most that its tensors take at once, each from its first use to its last."""
    own, most = set(own_tensors(block)) - elsewhere, 0.0
    for at, stmt in enumerate(block):
        live = nests.fixed_bytes(own & touched(block[: at + 1]) & touched(block[at:]))
        most = max(most, live + max((_peak_bytes(inner, elsewhere) for inner in blocks(stmt)), default=0))
    return most
