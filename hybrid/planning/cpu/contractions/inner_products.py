"""Tiles a contraction with few rows whose operands run along its terms, as in `x[i, k] * w[j, k]`.

Packing the weights would cost as much as the arithmetic. So the terms fill the lanes, and a small tile of results
shares each vector of them, which is decoded once, in registers. The price is a sum across the lanes for every result.
The tile may have one side only: the results of `x[n, i] * a[i, j] * x[n, j]` share `a`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from hybrid.analysis.contractions import is_reduction, shared_operands
from hybrid.analysis.places import band
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.traversal import find, loops_in, may_fault, touched, value_operands, variables
from hybrid.planning.costs import CpuCosts, instructions
from hybrid.planning.cpu.contractions.microkernel import FUSED, LATENCY, elements_of
from hybrid.planning.cpu.contractions.panels import pack
from hybrid.planning.cpu.contractions.terms import weights_of
from hybrid.planning.cpu.streaming import Streaming
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.schedule import Schedule, give_up, outermost_loops
from hybrid.transforms.rewrites import SetKind
from hybrid.transforms.rewrites.guards import is_ragged

_MOST_SHORT, _MOST_LONG = 6, 4  # results along the two sides of a tile
_ACROSS_LANES = 6  # cycles for each result
_LOAD = 0.65  # cycles for a vector, since rows start anywhere
_LOAD_FROM_L2 = 1.3
_REUSE_WORTH_PACKING = 16
_MOST_FIELDS = 8  # in a word, that are written out
_MOST_INSTRUCTIONS = 256  # in a tile that is written out
_LONG_SUM = 256  # terms


@dataclass(frozen=True)
class InnerProducts:
    free: list[ir.For]
    reduction: list[ir.For]  # the last fills the lanes
    sides: list[tuple[ir.For, int]]  # the last is the longer, and its operand is read only once
    width: int
    packed: list[ir.Expr]  # the short side's operands that are not yet plain vectors
    cycles: float


def outgrows_a_stream(costs: CpuCosts, nest: ir.For) -> bool:
    """Whether it is one long sum of several loops for each result. A stream would sum across lanes in the innermost."""
    sums = [loop for loop in loops_in(nest.body) if len(band(loop)) > 1 and is_reduction(loop)]
    is_long = any(costs.trips(*band(loop)) >= _LONG_SUM for loop in sums)
    return is_long and costs.trips(*loops_in((nest,))) >= costs.target.launch_cycles


def inner_products(
    costs: CpuCosts, free: list[ir.For], reduction: list[ir.For], sides: Sequence[ir.For]
) -> InnerProducts | None:
    """The best tile over these one or two free loops, if they can have one."""
    sides, terms = sorted(sides, key=costs.trips), reduction[-1]
    shared = shared_operands(free[0], terms.body, terms.var, sides[-1].var)
    others = sum(costs.trips(*loops_in((loop,))) for loop in outermost_loops(free[-1].body) if loop is not reduction[0])
    if is_ragged(free[0]) or not shared or others > costs.trips(*reduction) // 2:
        return None
    packed = [operand for operand in shared if _pays_to_pack(costs, operand, free, reduction)]
    nodes = set(_vector_nodes(terms.body, terms.var, packed))
    loads = {node for node in nodes if isinstance(node, ir.Load) or node in packed}
    if any(costs.stride(load, terms.var) != 1 for load in loads if isinstance(load, ir.Load) and load not in packed):
        return None
    updates = find(terms, ir.Update)
    fused = {each.value for each in updates if isinstance(each.value, ir.Op) and each.value.name in FUSED}
    work = nodes - loads - fused
    lanes, fields = costs.lanes(terms.body), costs.trips(*_fields(costs, reduction))
    rereads = sum(elements_of(costs, each, [*sides, *reduction]) * each.dtype.size for each in shared)
    load_cycles = dict.fromkeys(loads, _LOAD)
    load_cycles |= {each: _LOAD_FROM_L2 for each in shared if each in loads and rereads > costs.target.l1_bytes}
    broadcast = {each for node in nodes - loads for each in value_operands(node) if each not in nodes}
    finishing = sum(costs.own(stmt) for stmt in free[-1].body if not loops_in((stmt,)))  # one result at a time
    spare = costs.target.vector_registers - 1 - bool(work)

    def tiles() -> Iterator[InnerProducts]:
        heights = [_even_heights(costs.trips(loop)) for loop in sides[:-1]]
        for *sizes, vectors in product(*heights, range(1, _MOST_LONG + 1), (1, 2)):
            tile, results = list(zip(sides, sizes, strict=True)), math.prod(sizes)

            def copies(node: ir.Expr, tile: list[tuple[ir.For, int]] = tile) -> int:
                return math.prod(size for loop, size in tile if loop.var in variables(node))

            each = results * len(updates) + sum(instructions(node) * copies(node) for node in work)
            held = vectors * (results * len(updates) + min(sizes) * len(shared) if sizes[1:] else results + 1)
            held += sum(map(copies, broadcast)) // 2  # the rest can be operands in memory
            width = min(vectors * lanes, power_of_two_below(costs.trips(terms)))
            if held > spare or each * fields > _MOST_INSTRUCTIONS or results < 2 or (vectors > 1 and width <= lanes):
                continue
            loading = sum(cycles * copies(load) for load, cycles in load_cycles.items())
            # The tile's own arithmetic is counted as a panel's is. Decoding can use the units that it leaves idle.
            own = results * len(updates) + sum(instructions(node) * results for node in work if copies(node) == results)
            step = max(vectors * max(own / 2, each / 3, loading), LATENCY) + vectors * loading / 4
            passes = 1 if _goes_outside(costs, reduction, width) else costs.trips(*reduction[:-1])
            steps = costs.trips(*reduction[:-1]) * math.ceil(costs.trips(terms) / width)
            cycles = steps * step / results + _ACROSS_LANES * len(updates) * passes + finishing
            yield InnerProducts(free, reduction, tile, width, packed, costs.trips(*free) * cycles)

    ranked = {f"{[size for _, size in each.sides]} by {each.width}": each for each in sorted(tiles(), key=_cycles)}
    return costs.schedule.choices.one_of(f"inner products of {terms.name}", ranked) if ranked else None


def _cycles(products: InnerProducts) -> float:
    return products.cycles


def _even_heights(rows: int) -> list[int]:
    return sorted({math.ceil(rows / math.ceil(rows / most)) for most in range(2, _MOST_SHORT + 1)})


def _pays_to_pack(costs: CpuCosts, operand: ir.Expr, free: list[ir.For], reduction: list[ir.For]) -> bool:
    is_plain = isinstance(operand, ir.Load) and costs.stride(operand, reduction[-1].var) == 1
    elements = elements_of(costs, operand, free + reduction)
    is_reused = costs.trips(*free, *reduction) >= _REUSE_WORTH_PACKING * elements
    return not (is_plain or may_fault(operand)) and is_reused and elements * operand.dtype.size <= costs.target.l2_bytes


def _vector_nodes(nodes: Sequence[ir.Expr | ir.Stmt], lane: ir.Var, packed: list[ir.Expr]) -> Iterator[ir.Expr]:
    """The values that differ from lane to lane."""
    for node in nodes:
        for operand in (each for each in value_operands(node) if lane in variables(each)):
            yield operand
            yield from () if operand in packed else _vector_nodes([operand], lane, packed)


def _fields(costs: CpuCosts, reduction: list[ir.For]) -> list[ir.For]:
    """The loop, if there is one, that takes the parts of each word of the weights."""
    used = variables(weights_of(costs, reduction[-1].body))
    short = (loop for loop in reduction[-2:-1] if isinstance(loop.stop, ir.Const) and loop.stop.value <= _MOST_FIELDS)
    return [loop for loop in short if loop.var not in used]


def _goes_outside(costs: CpuCosts, reduction: list[ir.For], width: int) -> bool:
    """Whether the lanes can be the outermost of several loops of terms, and so be summed across only once."""
    terms = reduction[-1]
    is_whole = costs.schedule.find(terms.name)[1].ranges.tails(terms, width) == set()
    return len(reduction) > 1 and is_whole and not touched((terms.start, terms.stop))


def lay_out_inner_products(
    schedule: Schedule, costs: CpuCosts, streaming: Streaming, products: InnerProducts, threads: bool
) -> None:
    free, reduction, width = products.free, products.reduction, products.width
    fields, goes_outside = _fields(costs, reduction), _goes_outside(costs, reduction, width)
    copies = []
    for operand in products.packed:
        layout = [loop.name for loop in free + reduction]
        copies += pack(schedule, free[0].name, operand, layout) or give_up("an operand cannot be packed")
    tiles, within = zip(*(schedule.split(loop.name, size, "tile") for loop, size in products.sides), strict=True)
    tasks = [*(loop.name for loop in free if loop not in dict(products.sides)), tiles[-1]]
    schedule.reorder([*tasks, *tiles[:-1], *within])
    lanes = reduction[-1].name
    if goes_outside:
        vectors, lanes = schedule.split(lanes, width, "vector", "lane")
        outer = [loop.name for loop in reduction[:-1] if loop not in fields]
        schedule.reorder([lanes, *outer, vectors, *(loop.name for loop in fields)])
    schedule.replace_scalars_in(schedule.loop(within[-1]).body)
    schedule.apply(SetKind(lanes, LoopKind.VECTOR, width))
    for loop in fields:
        schedule.mark(loop.name, LoopKind.UNROLL, costs.trips(loop))
    for name, (_, size) in zip(within, products.sides, strict=True):
        schedule.apply(SetKind(name, LoopKind.JAM, size))
    for name in copies:
        streaming.plan(name, threads=False)
    mark_shared(schedule, costs, tasks if threads and pays(costs, products.cycles) else [], products.cycles)
