"""Tiles a contraction with few rows whose weights run along its columns, as in `x[i, k] * w[k, j]`.

Packing the weights would cost as much as the arithmetic, and a tile that went down their columns would wait for every
cache line. So they are read once, a few rows at a time from left to right, and the results wait in the cache.

    tasks:  the batch loops, and a wide strip of columns or else a part of the terms
        a few terms
            each panel of the strip
                rows, a register tile at a time
                    those terms, on a tile of accumulators
"""

import math
from dataclasses import dataclass

from hybrid.analysis.contractions import shared_operands
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find, results_of, touched, variables
from hybrid.planning.costs import CpuCosts, share_of
from hybrid.planning.cpu.contractions.blocking import evenly
from hybrid.planning.cpu.contractions.microkernel import Tile
from hybrid.planning.cpu.contractions.panels import pack
from hybrid.planning.cpu.contractions.terms import weights_of
from hybrid.planning.cpu.streaming import Streaming
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import PAGE
from hybrid.transforms.passes.summation.chains import LIMITS
from hybrid.transforms.rewrites import Prefetch, SetKind, Stage
from hybrid.transforms.rewrites.guards import is_ragged

_MOST_ROWS = 32  # beyond which packing is a small part of the work
_CHAIN = LIMITS.usual.longest // 4  # additions into an element, which count again in the code for each tail
_TERMS = 16  # at a time
_WAYS = 8  # or this many, where their lines all fall in one set of L1
_AHEAD = 384  # bytes along each row
_TEMPORARIES = 4  # registers


@dataclass(frozen=True)
class OuterProducts:
    free: list[ir.For]
    terms: ir.For
    row: ir.For
    lane: ir.For
    rows: int
    width: int
    depth: int  # terms at a time
    cycles: float


def outer_products(costs: CpuCosts, tile: Tile) -> OuterProducts | None:
    """The other way to tile this contraction, if it has few rows and weights that do not stay in the cache."""
    (row, _), (lane, weights) = sorted(
        ((tile.row, tile.row_operands), (tile.lane, tile.lane_operands)), key=lambda side: costs.trips(side[0])
    )
    terms, machine = tile.reduction[-1], costs.target
    lanes, updates = costs.lanes(terms.body), find(terms, ir.Update)
    rereading = costs.trips(*(loop for loop in tile.free if loop.var not in variables(weights)))
    is_contiguous = all(costs.stride(load, lane.var) in (0, 1) for load in find(weights, ir.Load))
    is_far = sum(map(costs.bytes, touched(weights))) > machine.l2_bytes
    is_wide = costs.trips(lane) * machine.vector_bytes // lanes >= PAGE // 4 and costs.trips(terms) > 4 * _TERMS
    if not (is_contiguous and is_far and is_wide and rereading == costs.trips(row) <= _MOST_ROWS):
        return None
    if len(tile.reduction) > 1 or is_ragged(tile.free[0]):
        return None
    accumulators = (machine.vector_registers - _TEMPORARIES) // len(updates)
    rows = evenly(costs.trips(row), accumulators if costs.trips(row) <= accumulators else accumulators // 2)
    vectors = max(count for count in (1, 2, 4) if count == 1 or count * rows <= accumulators)
    row_bytes = (costs.stride(load := weights_of(costs, terms.body), terms.var) or 1) * load.dtype.size
    depth = _TERMS if row_bytes % (PAGE // 2) else _WAYS
    return OuterProducts(tile.free, terms, row, lane, rows, vectors * lanes, depth, tile.cycles)


def lay_out_outer_products(
    schedule: Schedule, costs: CpuCosts, streaming: Streaming, products: OuterProducts, threads: bool
) -> None:
    terms, row, lane = products.terms, products.row, products.lane
    batch = [loop for loop in products.free if loop not in (row, lane)]
    threads = threads and pays(costs, products.cycles)
    columns, stretch, shares_terms = _blocks(costs, products, batch, threads)
    strip, across = schedule.split(lane.name, columns, "strip")
    outside = [] if shares_terms else [*(loop.name for loop in batch), strip]
    inside = [strip, row.name, across] if shares_terms else [row.name, across]
    schedule.reorder([*outside, *inside])
    nests = schedule.distribute_nest(inside)
    main = schedule.holding(nests, terms.name)
    *strip_loop, rows, across = (loop.name for loop in schedule.band(main)[: len(inside)])
    others = [name for name in nests if name != main]
    parts, part = schedule.split(terms.name, stretch, "part")
    schedule.reorder([parts, *strip_loop, rows, across, part])
    for result in results_of(schedule.loop(parts).body):
        if shares_terms:
            others.append(schedule.factor(parts, result)[1])
        elif stretch < costs.trips(terms) and result.dtype.is_float:
            axes, copy = tuple(range(len(result.shape))), schedule.fresh(f"{result.name}_part")
            schedule.apply(Stage(parts, result.name, copy, axes, tight=True, each_iteration=True, partial=True))
    others += [loop.name for loop in schedule.nests_in(parts) if loop.name not in (*strip_loop, rows)]
    # The rows of the small operand would otherwise compete with the weights for the sets of L1.
    first = (*strip_loop, rows)[0]
    for operand in shared_operands(schedule.loop(first), schedule.loop(part).body, ir.Var(rows), ir.Var(across)):
        others += pack(schedule, first, operand, (part, rows))
    blocks, block = schedule.split(part, products.depth)
    panels, lanes = schedule.split(across, products.width, "panel", "lane")
    tiles, rows = schedule.split(rows, products.rows, "tile", "row")
    schedule.reorder([blocks, panels, tiles, rows, lanes, block])
    schedule.replace_scalars(block)
    schedule.apply(SetKind(lanes, LoopKind.VECTOR, products.width))
    schedule.apply(SetKind(rows, LoopKind.JAM, products.rows))
    if isinstance(row.stop, ir.Const) and costs.trips(row) % products.rows:
        schedule.mark(tiles, LoopKind.UNROLL, costs.trips(schedule.loop(tiles)))
    weights = weights_of(costs, terms.body).buffer
    schedule.apply(Prefetch(block, weights.name, _AHEAD // weights.dtype.size))
    for name in others:
        streaming.plan(name, threads=False)
    if threads:
        mark_shared(schedule, costs, [parts] if shares_terms else outside, products.cycles)


def _blocks(costs: CpuCosts, products: OuterProducts, batch: list[ir.For], threads: bool) -> tuple[int, int, bool]:
    """The columns in a strip, the terms in a part, and whether the tasks are parts, since strips would be narrow."""
    machine, columns, depth = costs.target, costs.trips(products.lane), costs.trips(products.terms)
    size = machine.vector_bytes // costs.lanes(products.terms.body)
    tasks = math.ceil(machine.threads / costs.trips(*batch)) if threads else 1
    shares_terms = columns * size < tasks * 2 * PAGE and tasks > 1 and not batch

    def block(total: int, most: int, multiple: int, granule: int) -> int:
        return share_of(total, multiple * math.ceil(total / most / multiple), granule)

    widest = max(machine.l2_bytes // 2 // (costs.trips(products.row) * size), products.width)
    strip = block(columns, widest, 1 if shares_terms else tasks, products.width)
    # A longer chain of additions into one element would be compensated, at more than the cost of its terms.
    return strip, block(depth, _CHAIN * products.depth, tasks if shares_terms else 1, products.depth), shares_terms
