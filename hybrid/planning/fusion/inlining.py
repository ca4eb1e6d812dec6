"""Computes a map's cells where they are read. This is what fuses reshapes, transposes, slices and prologues."""

from collections import Counter
from dataclasses import dataclass

from hybrid.analysis.contractions import tiled_reductions
from hybrid.analysis.places import band, loops_on, node_paths
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, may_fault, node_count, statements, touched, written
from hybrid.planning.costs import is_reread
from hybrid.planning.fusion.nests import count_by_cells, is_fill, is_map, is_scheduled, open_blocks
from hybrid.planning.fusion.profitability import Profitability
from hybrid.planning.schedule import give_up
from hybrid.transforms.rewrites import Inline, Simplify

_LARGEST = 120  # nodes that one inlining may add; past that, merged loops name the value instead
# In cycles for each vector:
_FREE = 1.5  # work that hides behind a reader's own loads
_PACKED = 4  # work that a contraction can do while it packs an operand
_CACHED = 4  # what a cell costs that is kept in a tile instead
_JAMMED = 12  # work that jammed rows may repeat at their edges, to save a tile's separate pass
_MOST_REUSE = 256  # past this a contraction gains less from a prologue than it loses by having to pack one more operand


@dataclass(frozen=True)
class _Read:
    load: ir.Load
    statement: ir.Stmt
    loops: list[ir.For]


def inline_maps(profit: Profitability, may_recompute: bool) -> None:
    """In the order of the text, so that each map is priced with all that has been inlined into it."""
    for name in [nest.name for block in open_blocks(profit.schedule.program.body) for nest in _candidates(block)]:
        with profit.schedule.attempt():  # simplifying after one map may have shown that another never runs
            _consider(profit, profit.schedule.loop(name), may_recompute)


def _consider(profit: Profitability, nest: ir.For, may_recompute: bool) -> None:
    (store,) = band(nest)[-1].body
    assert isinstance(store, ir.Store)
    _, later = profit.schedule.neighbours(nest.name)
    readers = [stmt for stmt in later if store.buffer in touched(stmt)]
    reads = [
        _Read(node, reader, loops_on(path))
        for reader in readers
        for node, path in node_paths((reader,))
        if isinstance(node, ir.Load) and node.buffer == store.buffer
    ]
    is_read_once = len(reads) == 1 and profit.costs.trips(*reads[0].loops) <= profit.costs.trips(*band(nest))
    if reads and (may_recompute or is_read_once):
        with profit.attempt([store.buffer] if may_recompute else []):
            _inline(profit, nest, store, readers, reads)


def _candidates(block: ir.Block) -> list[ir.For]:
    """The nests that are all that writes one of the block's temporaries."""
    temporaries = {stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer.shape}
    writes = Counter(stmt.buffer for stmt in statements(block) if isinstance(stmt, ir.Store | ir.Update))
    found = []
    for stmt in block:
        match band(stmt)[-1].body if isinstance(stmt, ir.For) and not is_scheduled(stmt) else ():
            case (ir.Store(buffer),) if buffer in temporaries and writes[buffer] == 1:
                found += [stmt] if isinstance(stmt, ir.For) else []
    return found


def _inline(profit: Profitability, nest: ir.For, store: ir.Store, readers: list[ir.Stmt], reads: list[_Read]) -> None:
    schedule = profit.schedule
    if any(map(is_scheduled, readers)):
        give_up("its reader has a schedule of its own")
    if may_fault(store):
        give_up("every cell has to be checked, whether or not it is read")
    if node_count(store.value) * len(reads) > _LARGEST or not (is_fill(nest) or _is_cheap(profit, nest, store, reads)):
        give_up("computing it again for each use would cost more")
    nests = [reader for reader in readers if isinstance(reader, ir.For)]
    before = profit.scattered([nest, *nests])
    count_by_cells(schedule, nest.name)
    schedule.apply(Inline(nest.name))
    # The indices of one reshape inside another only show how simple they are in their normal form.
    if nests and any(op.name in ("floordiv", "mod") for op in find((store, *(read.load for read in reads)), ir.Op)):
        schedule.apply(Simplify(nests[0].name))
    profit.require_contiguous([schedule.loop(reader.name) for reader in nests], before)


def _is_shared_by_rows(profit: Profitability, store: ir.Store, reads: list[_Read]) -> bool:
    """Whether the reads are a few neighbours down one column, so that jammed rows compute most of them only once."""
    costs, loops = profit.costs, reads[0].loops
    if len(loops) < 2 or any(read.loops != loops for read in reads) or not is_map(loops[0]):
        return False
    *_, rows, axis = loops
    cells = list({read.load: None for read in reads})
    tops = [cell for cell in cells if not is_reread(cell, rows, cells)]
    is_from_inputs = not touched(store.value) & written(profit.schedule.program.body)
    is_large = costs.bytes(store.buffer) > costs.target.cache_bytes
    is_column = len(tops) == 1 < len(cells) <= costs.target.jammed_rows + 1 and costs.stride(tops[0], axis.var) == 1
    return is_column and is_from_inputs and is_large and costs.own(store.value) <= _JAMMED


def _is_cheap(profit: Profitability, nest: ir.For, store: ir.Store, reads: list[_Read]) -> bool:
    costs = profit.costs
    work = max(0.0, costs.own(store.value) - costs.own(ir.Load(store.buffer, store.indices)))
    if work <= _FREE and len(reads) == 1:
        return True
    if _is_shared_by_rows(profit, store, reads):
        return True
    lanes = costs.lanes((store,))
    vectors = costs.trips(*band(nest)) / lanes
    cycles = 0.0
    for read in {(read.load, *(loop.name for loop in read.loops)): read for read in reads}.values():
        names = {loop.name for loop in read.loops}
        is_worth_packing = not work or (work <= _PACKED and costs.trips(*read.loops) <= _MOST_REUSE * vectors * lanes)
        if is_worth_packing and any(loop.name in names for loop in tiled_reductions(read.statement)):
            cycles += work * vectors
        else:
            in_lanes = any(costs.vectorisable(loop) or costs.searchable(loop) for loop in read.loops[-1:])
            cycles += work * costs.trips(*read.loops) / (lanes if in_lanes else 1)
    return cycles <= (work + _CACHED) * vectors + profit.boundary_cycles
