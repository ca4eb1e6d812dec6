"""Fuses a producer into its reader, where it is computed as it is needed: an element, or a tile, at a time.

Inlining fuses reshapes, transposes, slices and prologues. Tiles fuse chains of stencils: neighbouring tiles each
compute the elements along their common edge, so no tile waits for another.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from hybrid.analysis.contractions import tiled_reductions
from hybrid.analysis.places import access_paths, band, lone_store, loops_on
from hybrid.analysis.regions import stretch_of
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, find, loops_in, may_fault, node_count, results_of, touched, written
from hybrid.planning.costs import is_reread, share_of
from hybrid.planning.fusion import profitability
from hybrid.planning.fusion.profitability import LARGEST_NEST, LOSES_TILE, Profitability, count_by_elements, open_blocks
from hybrid.planning.schedule import give_up, is_scheduled
from hybrid.transforms.rewrites import ComputeAt, Inline, Simplify

_LARGEST = 120  # nodes that one inlining may add; past that, fused loops name the value instead
# In cycles for each vector:
_FREE = 1.5  # work that hides behind a reader's own loads
_PACKED = 4  # work that a contraction can do while it packs an operand
_CACHED = 4  # what an element costs that is kept in a tile instead
_JAMMED = 12  # work that jammed rows may repeat at their edges, to save a tile's separate pass
_MOST_REUSE = 256  # past this a contraction gains less from a prologue than it loses by having to pack one more operand
_SHARE_OF_L2 = 8  # tiles that fit in it
_FEWEST_ROWS = 16  # in a tile, so that its edges add little
_ROWS_FOR_EACH_SHARED = 6  # in a tile, for each that the next one computes again
_TILES_PER_THREAD = 4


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
    store = lone_store(nest) or give_up("it is no longer a map")
    _, later = profit.schedule.neighbours(nest.name)
    readers = [stmt for stmt in later if store.buffer in touched(stmt)]
    uses = ((use, reader, path) for reader in readers for use, path in access_paths((reader,), store.buffer))
    reads = [_Read(use, reader, loops_on(path)) for use, reader, path in uses if isinstance(use, ir.Load)]
    is_read_once = len(reads) == 1 and profit.costs.trips(*reads[0].loops) <= profit.costs.trips(*band(nest))
    if reads and (may_recompute or is_read_once):
        with profit.attempt([store.buffer] if may_recompute else []):
            _inline(profit, nest, store, readers, reads)


def _candidates(block: ir.Block) -> list[ir.For]:
    """The nests that are all that writes one of the block's temporaries."""
    temporaries = {stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer.shape}
    writes = Counter(stmt.buffer for stmt in traversal.statements(block) if isinstance(stmt, ir.Store | ir.Update))
    nests = [stmt for stmt in block if isinstance(stmt, ir.For) and not is_scheduled(stmt)]
    return [nest for nest in nests if (s := lone_store(nest)) and s.buffer in temporaries and writes[s.buffer] == 1]


def _inline(profit: Profitability, nest: ir.For, store: ir.Store, readers: list[ir.Stmt], reads: list[_Read]) -> None:
    schedule = profit.schedule
    if any(map(is_scheduled, readers)):
        give_up("its reader has a schedule of its own")
    if may_fault(store):
        give_up("its indices are checked for every element, whether or not that is read")
    if node_count(store.value) * len(reads) > _LARGEST or not (
        profitability.is_fill(nest) or _is_cheap(profit, nest, store, reads)
    ):
        give_up("recomputing it for each use would cost more than storing it")
    nests = [reader for reader in readers if isinstance(reader, ir.For)]
    before = profit.scattered([nest, *nests])
    count_by_elements(schedule, nest.name)
    schedule.apply(Inline(nest.name))
    # The indices of one reshape inside another only show how simple they are in their normal form.
    if nests and any(op.name in ("floordiv", "mod") for op in find((store, *(read.load for read in reads)), ir.Op)):
        schedule.apply(Simplify(nests[0].name))
    profit.require_contiguous([schedule.loop(reader.name) for reader in nests], before)


def _is_shared_by_rows(profit: Profitability, store: ir.Store, reads: list[_Read]) -> bool:
    """Whether the reads are a few neighbours down one column, so that jammed rows compute most of them only once."""
    costs, loops = profit.costs, reads[0].loops
    if len(loops) < 2 or any(read.loops != loops for read in reads) or not profitability.is_map(loops[0]):
        return False
    *_, rows, axis = loops
    elements = list({read.load: None for read in reads})
    tops = [element for element in elements if not is_reread(element, rows, elements)]
    is_from_inputs = not touched(store.value) & written(profit.schedule.program.body)
    is_large = costs.bytes(store.buffer) > costs.target.cache_bytes
    is_column = len(tops) == 1 < len(elements) <= costs.target.jammed_rows + 1 and costs.stride(tops[0], axis.var) == 1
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


def tile_stencils(profit: Profitability, spared: Iterable[str] = ()) -> None:
    """From the last reader back, so that one loop over tiles collects a whole chain. `spared` readers stay whole."""
    tried = set(spared)
    while found := _next_reader(profit.schedule.program.body, tried):
        reader, producers = found
        tried.add(reader.name)
        made = [buffer for producer in producers for buffer in results_of(producer.body)]
        if profit.boundary_cycles or max(map(profit.costs.bytes, made)) > 2 * _budget(profit):
            with profit.schedule.attempt():
                tried.update(loop.name for loop in _tile(profit, reader, made))


def _next_reader(body: ir.Block, tried: set[str]) -> tuple[ir.For, list[ir.For]] | None:
    for block in open_blocks(body):
        for stmt in reversed(block):
            is_open = isinstance(stmt, ir.For) and stmt.name not in tried and not is_scheduled(stmt)
            if isinstance(stmt, ir.For) and is_open and (producers := _producers(block, stmt)):
                return stmt, producers
    return None


def _producers(block: ir.Block, reader: ir.For) -> list[ir.For]:
    """The nests, last first, that only fill temporaries, which nothing but the reader uses."""
    temporaries = {stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer.shape}
    read = temporaries and temporaries & touched(reader) - written(reader.body)
    nests = [stmt for stmt in reversed(block) if isinstance(stmt, ir.For) and not is_scheduled(stmt)] if read else []
    return [
        nest
        for nest in nests
        if (made := set(results_of(nest.body)))
        and made <= read
        and not made & touched([stmt for stmt in block if stmt is not nest and stmt is not reader])
    ]


def _budget(profit: Profitability) -> int:
    return profit.costs.target.cache_bytes // _SHARE_OF_L2


def _tile(profit: Profitability, reader: ir.For, made: list[ir.Buffer]) -> list[ir.For]:
    """Gives the loops of the fused nest."""
    schedule = profit.schedule
    if tiled_reductions(reader):
        give_up(LOSES_TILE)
    scattered = profit.scattered([reader, *_feeding(profit, reader.name)])
    tiles = _cut_tiles(profit, reader, [buffer for buffer in made if _is_swept(buffer, reader)])
    fused, tried = False, set()
    while producer := next((each for each in _feeding(profit, tiles[0]) if each.name not in tried), None):
        tried.add(producer.name)
        with profit.attempt(results_of(producer.body)):
            _compute_at(profit, producer, tiles)
            fused = True
    if not fused:
        give_up("tiling its reader would gain nothing")
    profit.require_contiguous(schedule.nests_in(tiles[-1]), scattered)
    loops = loops_in((schedule.loop(tiles[0]),))
    schedule.apply(Simplify(tiles[0]))
    return loops


def _is_swept(buffer: ir.Buffer, reader: ir.For) -> bool:
    """Whether the reader's outermost loop moves every read along one axis, so that a tile needs only part of it."""
    columns = zip(*(access.indices for access in accesses(reader, buffer)), strict=True)
    return any(
        all(reader.var in traversal.variables(index) and not touched(index) for index in column) for column in columns
    )


def _cut_tiles(profit: Profitability, reader: ir.For, swept: list[ir.Buffer]) -> list[str]:
    """Gives the loops over tiles. A second axis is cut only if a few rows of the first are too many for the cache."""
    schedule, costs = profit.schedule, profit.costs
    loops = schedule.leading_parallel(band(reader)[:2])
    if not swept or not loops:
        give_up("its reader does not use the elements in the order that they are produced")
    height = costs.trips(reader)
    row_bytes = max(map(costs.bytes, swept)) / height
    for_threads = height // (costs.target.cores * _TILES_PER_THREAD)
    fewest = _FEWEST_ROWS * (1 if loops_in(reader.body) else 4 * costs.lanes(reader.body))
    fewest = max(fewest, _ROWS_FOR_EACH_SHARED * _halo(profit, reader, swept))
    rows = min(max(fewest, min(int(_budget(profit) / row_bytes), for_threads)), math.ceil(height / 2))
    tiles, inside = map(list, zip(schedule.split(reader.name, rows, "tile"), strict=True))
    # A producer that works a row at a time would have to repeat the whole of it for each tile.
    earlier = [stmt for stmt in schedule.neighbours(tiles[0])[0] if isinstance(stmt, ir.For)]
    has_columns = len(loops) > 1 and not any(traversal.own_tensors(nest.body) for nest in earlier)
    if has_columns and (pieces := round(rows * row_bytes / _budget(profit))) > 2:
        granule = _FEWEST_ROWS if loops_in(loops[1].body) else 4 * costs.lanes(reader.body)
        outer, inner = schedule.split(loops[1].name, share_of(costs.trips(loops[1]), pieces, granule), "tile")
        tiles.append(outer)
        schedule.reorder([*tiles, *inside, inner])
    return tiles


def _halo(profit: Profitability, reader: ir.For, swept: list[ir.Buffer]) -> int:
    """How many of the rows that a window's loops go through a tile has in common with the next."""
    inside = profit.schedule.find(reader.name)[1].within(reader)
    stretches = (
        stretch_of(inside, index, loops_on(path))
        for use, path in access_paths(reader.body)
        for index in use.indices
        if use.buffer in swept and linear.slope(index, reader.var) == build.ONE
    )
    return max((profit.costs.typical(each.length) - 1 for each in stretches if each), default=0)


def _feeding(profit: Profitability, name: str) -> list[ir.For]:
    before, after = profit.schedule.neighbours(name)
    return _producers(before + after, profit.schedule.loop(name))


def _compute_at(profit: Profitability, producer: ir.For, tiles: list[str]) -> None:
    schedule, costs = profit.schedule, profit.costs
    if tiled_reductions(producer):
        give_up(LOSES_TILE)
    made, cycles = results_of(producer.body), costs.best((producer,))
    elements = sum(map(costs.bytes, made))
    count_by_elements(schedule, producer.name)
    schedule.apply(ComputeAt(producer.name, tiles[-1]))
    if node_count(schedule.loop(tiles[0])) > LARGEST_NEST:
        give_up("the fused nest would be too large to compile quickly")
    names = {buffer.name for buffer in made}
    kept = sum(costs.bytes(buffer) for buffer in allocated(schedule.loop(tiles[-1]).body) if buffer.name in names)
    repeats = kept * costs.trips(*map(schedule.loop, tiles)) / max(elements, 1)
    if (repeats - 1) * cycles > profit.gain(made):
        give_up("recomputing it for each use would cost more than storing it")
