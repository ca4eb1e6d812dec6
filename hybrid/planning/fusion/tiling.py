"""Fuses stencil chains: the reader takes a tile at a time, and its producers first compute what that tile reads.

Neighbouring tiles each compute the cells along their common edge, so no tile waits for another.
"""

import math

from hybrid.analysis.contractions import tiled_reductions
from hybrid.analysis.places import band
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, loops_in, node_count, touched, variables, written
from hybrid.planning.fusion.nests import LARGEST_NEST, LOSES_TILE, count_by_cells, is_scheduled, open_blocks
from hybrid.planning.fusion.profitability import Profitability
from hybrid.planning.schedule import give_up, outermost_loops
from hybrid.transforms.rewrites import ComputeAt, Simplify

_SHARE_OF_L2 = 8  # tiles that fit in it
_FEWEST_ROWS = 16  # in a tile, so that its edges add little
_TILES_PER_THREAD = 4


def tile_stencils(profit: Profitability) -> None:
    """From the last reader back, so that one loop over tiles collects a whole chain."""
    tried: set[str] = set()
    while found := _next_reader(profit.schedule.program.body, tried):
        reader, producers = found
        tried.add(reader.name)
        made = [buffer for producer in producers for buffer in _results(producer)]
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


def _results(nest: ir.For) -> set[ir.Buffer]:
    return written(nest.body) - allocated(nest.body)


def _producers(block: ir.Block, reader: ir.For) -> list[ir.For]:
    """The nests, last first, that only fill temporaries, which nothing but the reader uses."""
    temporaries = {stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer.shape}
    read = temporaries and temporaries & touched(reader) - written(reader.body)
    nests = [stmt for stmt in reversed(block) if isinstance(stmt, ir.For) and not is_scheduled(stmt)] if read else []
    return [
        nest
        for nest in nests
        if (made := _results(nest))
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
    tiles = _split(profit, reader, [buffer for buffer in made if _is_swept(buffer, reader)])
    fused, tried = False, set()
    while producer := next((each for each in _feeding(profit, tiles[0]) if each.name not in tried), None):
        tried.add(producer.name)
        with profit.attempt(_results(producer)):
            _compute_at(profit, producer, tiles)
            fused = True
    if not fused:
        give_up("tiles of its reader would gain nothing")
    profit.require_contiguous(outermost_loops(schedule.loop(tiles[-1]).body), scattered)
    loops = loops_in((schedule.loop(tiles[0]),))
    schedule.apply(Simplify(tiles[0]))
    return loops


def _is_swept(buffer: ir.Buffer, reader: ir.For) -> bool:
    """Whether the reader's outermost loop moves every read along one axis, so that a tile needs only part of it."""
    columns = zip(*(access.indices for access in accesses(reader, buffer)), strict=True)
    return any(all(reader.var in variables(index) and not touched(index) for index in column) for column in columns)


def _split(profit: Profitability, reader: ir.For, swept: list[ir.Buffer]) -> list[str]:
    """Gives the loops over tiles. A second axis is cut only if a few rows of the first are too many for the cache."""
    schedule, costs = profit.schedule, profit.costs
    loops = schedule.leading_parallel(band(reader)[:2])
    if not swept or not loops:
        give_up("its reader does not step through it together with its producer")
    height = costs.trips(reader)
    row_bytes = max(map(costs.bytes, swept)) / height
    for_threads = height // (costs.target.cores * _TILES_PER_THREAD)
    fewest = _FEWEST_ROWS * (1 if loops_in(reader.body) else 4 * costs.lanes(reader.body))
    rows = min(max(fewest, min(int(_budget(profit) / row_bytes), for_threads)), math.ceil(height / 2))
    tiles, inside = map(list, zip(schedule.split(reader.name, rows, "tile"), strict=True))
    if len(loops) > 1 and (pieces := round(rows * row_bytes / _budget(profit))) > 2:
        granule = _FEWEST_ROWS if loops_in(loops[1].body) else 4 * costs.lanes(reader.body)
        outer, inner = schedule.split(
            loops[1].name, granule * math.ceil(costs.trips(loops[1]) / pieces / granule), "tile"
        )
        tiles.append(outer)
        schedule.reorder([*tiles, *inside, inner])
    return tiles


def _feeding(profit: Profitability, name: str) -> list[ir.For]:
    before, after = profit.schedule.neighbours(name)
    return _producers(before + after, profit.schedule.loop(name))


def _compute_at(profit: Profitability, producer: ir.For, tiles: list[str]) -> None:
    schedule, costs = profit.schedule, profit.costs
    if tiled_reductions(producer):
        give_up(LOSES_TILE)
    made, cycles = _results(producer), costs.best((producer,))
    cells = sum(map(costs.bytes, made))
    count_by_cells(schedule, producer.name)
    schedule.apply(ComputeAt(producer.name, tiles[-1]))
    if node_count(schedule.loop(tiles[0])) > LARGEST_NEST:
        give_up("the group is as large as one may be")
    names = {buffer.name for buffer in made}
    kept = sum(costs.bytes(buffer) for buffer in allocated(schedule.loop(tiles[-1]).body) if buffer.name in names)
    repeats = kept * costs.trips(*map(schedule.loop, tiles)) / max(cells, 1)
    if (repeats - 1) * cycles > profit.gain(made):
        give_up("computing it again for each use would cost more")
