"""Gives each block of a launch one tile of a contraction's results: the batch loops, a tile of rows, a tile of columns.

Tiles at an edge are whole, and repeat their last rows or columns, so that only the final stores need a test.
"""

import math

from hybrid.analysis.contractions import Term, has_contraction
from hybrid.analysis.places import Guard, band
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, DType
from hybrid.ir.traversal import allocated, bounds_of, find, loops_in, touched, variables, vars_of, written
from hybrid.planning.arrange import arrange_within
from hybrid.planning.gpu.block_products import BlockProduct
from hybrid.planning.gpu.costs import GpuCosts
from hybrid.planning.gpu.distribution import bring_out_contraction, in_two_stages
from hybrid.planning.gpu.layouts import Layout
from hybrid.planning.gpu.nests import (
    collapsed_if_constant,
    free_outermost,
    launch,
    loops_at,
    names_of,
    stage_slice,
    stage_totals,
)
from hybrid.planning.gpu.tiles import Product, best_product, best_tile, factor_dtype, separable_term, term_counts
from hybrid.planning.reindexing import split_groups
from hybrid.planning.schedule import Schedule, give_up
from hybrid.planning.targets import VECTOR_BYTES
from hybrid.transforms.rewrites import Pad, PlainSum, Rectify, Rename, Sink, Split, StoreNarrow, Tail
from hybrid.transforms.rewrites.kinds import runs_on_host

_FEWEST_TERMS = 512  # in one part of a reduction that is split
_MANY_TERMS = 1024  # in a part, beside which its results cost so little that large tiles beat many small ones
_FEWEST_PARTS = 4


def narrow_factors(schedule: Schedule) -> None:
    """Tensor cores can then take the factors that a gather or a backward pass has left in float32."""
    for loop in loops_in(schedule.program.body):
        term = Term.of(loop.body)
        for load in find(term.factors, ir.Load) if term else ():
            if load.indices and load.dtype is FLOAT32 and ir.Allocate(load.buffer) in schedule.program.body:
                schedule.tries(StoreNarrow(loop.name, load.buffer.name))


def split_terms(costs: GpuCosts, free: list[str]) -> list[str]:
    """A product with few results and many terms runs as a batch of shorter ones. Gives the nests that it becomes."""
    product, gpu = best_product(costs, free), costs.target

    def parts_to_fill(side: int) -> int:
        tiles = math.prod(math.ceil(costs.trips(*loops) / side) for loops in (product.rows, product.columns))
        return 2 * gpu.multiprocessors // (costs.trips(*product.batch) * tiles)

    largest = 8 * math.isqrt(gpu.block_threads)  # side of a tile
    terms = costs.work(product.reductions[:1])
    parts = min(parts_to_fill(largest), terms // _FEWEST_TERMS)
    if parts < _FEWEST_PARTS or (parts_to_fill(largest // 2) < _FEWEST_PARTS and terms < parts * _MANY_TERMS):
        give_up("it has tiles enough, or few terms")
    granule = term_counts(factor_dtype(costs, costs.schedule.loop(free[-1]).body))[0]
    return in_two_stages(costs, free, product.reductions[0].name, parts, granule)


def plan_triangle(costs: GpuCosts, name: str) -> list[str]:
    """Results that make a triangle are tiled as the rectangle around it. Gives what `plan_contraction` does."""
    loops = costs.schedule.band(name)
    around = loops if loops_in(loops[-1].body) else loops[:-1]
    if not (variables(bounds_of(around)) & vars_of(around) and has_contraction(loops[0])):
        give_up("it is no contraction whose results make a triangle")
    costs.schedule.apply(Rectify(name))
    return plan_contraction(costs, free_outermost(costs, name, 0) or give_up("it has no free loop"))


def plan_groups(costs: GpuCosts, name: str) -> list[str]:
    """Each group of a grouped convolution is a contraction. Gives what `plan_contraction` does."""
    schedule, count = costs.schedule, len(costs.schedule.steps)
    name = split_groups(schedule, costs, name)
    if len(schedule.steps) == count:
        give_up("it has no groups")
    return plan_contraction(costs, free_outermost(costs, name, 0) or give_up("it has no free loop"))


def store_computed_operand(costs: GpuCosts, name: str) -> list[str]:
    """An operand that statements compute for each term, as a deformable convolution samples one, gets its own nest.

    Gives that nest and the contraction's.
    """
    schedule, nest = costs.schedule, costs.schedule.loop(name)
    scalars = {buffer for buffer in allocated(nest.body) if not buffer.shape}
    for loop in loops_in(nest.body) if len(allocated(nest.body)) == len(scalars) else ():
        term, is_long = Term.of(loop.body), costs.trips(loop) >= costs.target.warp
        if term and is_long and loop.var in variables(term.update.indices) and touched(term.product) & scalars:
            free = names_of(schedule.leading_parallel(band(nest))) or give_up("it has no free loop")
            arrange_within(schedule, free[-1])
            return bring_out_contraction(costs, free)
    return give_up("no loop of results shares a computed operand")


def plan_contraction(costs: GpuCosts, free: list[str]) -> list[str]:
    """Gives the nests that it gains, which copy operands ahead of it and have yet to be planned."""
    _sink_tests(costs, free[-1])
    schedule, product = costs.schedule, best_product(costs, free)
    if any(len(band(loop)) > 1 and _is_ragged(loop, product) for loop in product.reductions):
        schedule.apply(Rectify(free[0]))
        product = best_product(costs, free)
    order = names_of([*product.batch, *product.rows, *product.columns])
    schedule.reorder(order)
    if not all(_stage_under_test(schedule, loop) for loop in product.reductions):
        stage_results(costs, order[-1])
    before = set(names_of(loops_in(schedule.program.body)))
    dtype = factor_dtype(costs, schedule.loop(order[-1]).body)
    for factors in dict.fromkeys((dtype, None)):
        with schedule.attempt():
            first = _tile(costs, product, factors)
            return [loop.name for loop in loops_at(schedule.neighbours(first)[0]) if loop.name not in before]
    return give_up("no tile suits it")


def _stage_under_test(schedule: Schedule, reduction: ir.For) -> bool:
    """Whether its results stand under a test, and its total is now a scalar that is only stored under that.

    Another copy would be stored by every tile, so that none could be skipped.
    """
    term = Term.of(band(reduction)[-1].body)
    if not term or not term.tests or variables(term.tests) & vars_of(band(reduction)):
        return False
    part = schedule.fresh(f"{term.update.buffer.name}_scalar")
    return not term.update.indices or schedule.tries(PlainSum(reduction.name, part))


def _is_ragged(reduction: ir.For, product: Product) -> bool:
    return bool(variables(bounds_of(loops_in((reduction,)))) & vars_of(product.rows + product.columns))


def _tile(costs: GpuCosts, product: Product, dtype: DType | None) -> str:
    """With the tensor cores, if it is given the dtype of their factors. Gives the launch's outermost loop."""
    schedule, is_wide = costs.schedule, True
    layout = Layout(costs, names_of(product.batch), [names_of(product.rows), names_of(product.columns)], dtype)
    for loop in loops_at(schedule.loop(product.columns[-1].name).body):
        term = separable_term(loop, vars_of(product.rows), vars_of(product.columns))
        if dtype and not term:
            give_up("a factor varies with both the rows and the columns")
        is_arranged = term and not _is_ragged(loop, product) and layout.arrange(names_of(band(loop)))
        is_wide = is_wide and bool(term and is_arranged and _are_copied(term, dtype))
    *above, row = collapsed_if_constant(schedule, layout.sides[0])
    *beside, column = collapsed_if_constant(schedule, layout.sides[1])
    batch = [*names_of(product.batch), *above, *beside]
    counts = (
        costs.trips(*map(schedule.loop, batch)),
        costs.trips(schedule.loop(row)),
        costs.trips(schedule.loop(column)),
    )
    tile = best_tile(costs, counts, schedule.loop(column).body, dtype, is_wide)
    loads = find(loops_at(schedule.loop(column).body), ir.Load)
    along = {name for name in (row, column) if dtype and any(costs.step(load, ir.Var(name)) == 1 for load in loads)}
    across, columns = whole_tiles(costs, column, tile.columns.length, column in along)
    down, rows = whole_tiles(costs, row, tile.rows.length, row in along)
    schedule.reorder([*batch, down, across, rows, columns])
    kinds = BlockProduct(costs, tile, across, costs.target.shared_bytes, is_alone=True).plan(rows, columns)
    grid = [*batch, *_in_bands(costs, down, across)]
    launch(schedule, grid, kinds)
    return grid[0]


def _are_copied(term: Term, dtype: DType | None) -> bool:
    return dtype is not None and all(factor.dtype.size == dtype.size for factor in term.factors)


def _in_bands(costs: GpuCosts, down: str, across: str) -> list[str]:
    """The blocks that run together make a square of tiles, and not a few long rows, so that L2 holds their operands."""
    schedule, side = costs.schedule, math.isqrt(2 * costs.target.multiprocessors)
    height, length = (costs.trips(schedule.loop(name)) for name in (down, across))
    with schedule.attempt():
        if side < 2 or height < 2 or not schedule.choices.whether(f"bands of {down}", length > 2 * side):
            give_up("a wave of blocks has rows enough")
        schedule.reorder([across, down])
        if height <= side:
            return [across, down]
        bands, inside = schedule.split(down, math.ceil(height / math.ceil(height / side)), "band")
        schedule.apply(Pad(inside))
        schedule.reorder([bands, across, inside])
        return [bands, across, inside]
    return [down, across]


def _sink_tests(costs: GpuCosts, name: str) -> None:
    """A test between the loops of a reduction, as for the border of an image, moves inside them all."""
    schedule = costs.schedule
    for reduction in loops_at(schedule.loop(name).body):
        # A test has to stay around a loop whose length is data.
        for loop in (each for each in loops_in(reduction.body) if not touched((each.start, each.stop))):
            while isinstance(frame := schedule.find(loop.name)[1].path[-1], Guard) and runs_on_host(frame):
                schedule.apply(Sink(loop.name))


def stage_results(costs: GpuCosts, name: str) -> None:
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


def whole_tiles(costs: GpuCosts, name: str, length: int, in_vectors: bool = False) -> tuple[str, str]:
    """Where it can, an edge repeats whole vectors, which keeps them aligned.

    One that is not known until the call cannot. If an operand has to be copied `in_vectors`, that edge has zeros.
    """
    schedule = costs.schedule
    trips = linear.extent(schedule.loop(name))
    granule = math.gcd(int(trips.value), length, VECTOR_BYTES) if isinstance(trips, ir.Const) else 1
    widest = max(VECTOR_BYTES // use.buffer.dtype.size for use, _ in costs.sites((schedule.loop(name),)))
    tiles, inside = schedule.fresh(f"{name}_tile"), schedule.fresh(f"{name}_in")
    has_zeros = in_vectors and not isinstance(trips, ir.Const)
    if not (has_zeros and schedule.tries(Split(name, length, tiles, inside, tail=Tail.MASK))):
        schedule.apply(Split(name, length, tiles, inside, tail=Tail.CLAMP, granule=math.gcd(granule, widest)))
    return tiles, inside
