"""Tries a fusion, keeps it only if it should be faster, and remembers why a tensor stayed in memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from hybrid.analysis.contractions import tiled_reductions
from hybrid.analysis.lockstep import SHUFFLED_STRIDE
from hybrid.analysis.places import band, loops_on, statement_paths
from hybrid.errors import ScheduleError
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    Access,
    accesses,
    allocated,
    blocks,
    find,
    loops_in,
    statements,
    touched,
    variables,
    written,
)
from hybrid.planning.costs import Costs
from hybrid.planning.schedule import Schedule, give_up, outermost_loops
from hybrid.planning.targets import Target
from hybrid.transforms.rewrites import Shift

LARGEST_NEST = 1500  # nodes that fusion may gather in one
LOSES_TILE = "the matrix product would lose its register tiling and run slower"
_CYCLES_PER_BYTE = 1 / 8  # to write a tensor that does not stay in cache, and to read it back
_MANY_ITERATIONS = 1 << 15  # with fewer, the order in which memory is read matters little
_BATCHES_PER_THREAD = 2
_SHORT_ROW = 64  # below this, the loop over the rows may make the better vector axis


def is_map(nest: ir.For) -> bool:
    """Whether it is a perfect nest around straight code that accumulates nothing, so that its loops are all alike."""
    body = band(nest)[-1].body
    own = allocated(body)
    return not loops_in(body) and all(
        stmt.buffer in own or (isinstance(stmt, ir.Store) and stmt.indices)
        for stmt in statements(body)
        if isinstance(stmt, ir.Store | ir.Update)
    )


def is_fill(nest: ir.For) -> bool:
    return all(isinstance(stmt, ir.Store) and isinstance(stmt.value, ir.Const) for stmt in band(nest)[-1].body)


def open_blocks(block: ir.Block) -> Iterator[ir.Block]:
    """The block and all of those inside it, outermost first, apart from what the user has scheduled."""
    yield block
    for stmt in block:
        if not (isinstance(stmt, ir.For) and stmt.fixed):
            for inner in blocks(stmt):
                yield from open_blocks(inner)


def count_by_elements(schedule: Schedule, name: str) -> None:
    """Shifts each loop of the nest's band until its loop variable is the index that it stores at, as in `y[i - 1]`."""
    for loop in schedule.band(name):
        own = allocated(loop.body)
        indices = [index for store in find(loop, ir.Store) if store.buffer not in own for index in store.indices]
        match [*{linear.sub(index, loop.var) for index in indices if loop.var in variables(index)}]:
            case [ir.Const(int(by))] if by:
                schedule.apply(Shift(loop.name, by))


class Profitability:
    def __init__(self, schedule: Schedule, target: Target, boundary_cycles: int) -> None:
        """`boundary_cycles` is what any tensor between two nests costs, however small it is."""
        self.schedule, self.costs, self.boundary_cycles = schedule, Costs(schedule, target), boundary_cycles
        self.reasons: dict[str, dict[str, None]] = defaultdict(dict)

    @contextmanager
    def attempt(self, buffers: Iterable[ir.Buffer]) -> Iterator[None]:
        """Like the schedule's. A refusal is noted against the buffers that were to go."""
        with self.schedule.attempt():
            try:
                yield
            except ScheduleError as error:
                for buffer in buffers:
                    self.reasons[buffer.name][error.problem] = None
                raise

    def gain(self, buffers: Iterable[ir.Buffer]) -> float:
        """The cycles saved if these tensors are gone."""
        return self.boundary_cycles + sum(map(self.costs.bytes, buffers)) * _CYCLES_PER_BYTE

    def scattered(self, nests: Sequence[ir.For]) -> int:
        """How many accesses in long loops the planner will have to make one element at a time."""
        return sum(map(self._scattered, nests))

    def require_contiguous(self, nests: Sequence[ir.For], before: int) -> None:
        if self.scattered(nests) > before:
            give_up("the fused loops would no longer access memory contiguously")

    def _scattered(self, nest: ir.For) -> int:
        costs = self.costs
        repeats = costs.trips(*loops_on(self.schedule.find(nest.name)[1].path))
        sites = [
            (access, loops[-1])
            for stmt, path in statement_paths((nest,))
            if not blocks(stmt) and repeats * costs.trips(*(loops := loops_on(path))) > _MANY_ITERATIONS
            for access in dict.fromkeys(accesses(stmt))
            if access.indices
        ]

        def jumping(axis: ir.For | None) -> list[Access]:
            strides = ((access, costs.stride(access, (axis or own).var)) for access, own in sites)
            return [access for access, stride in strides if stride is None or abs(stride) > SHUFFLED_STRIDE]

        if not (found := jumping(None)) or tiled_reductions(nest):
            return 0
        loops = band(nest)
        if costs.turns_loads(loops):
            found = [access for access in found if costs.stride(access, loops[-1].var) is None]
        movable = [loop for loop in loops if not any(buffer.shape for buffer in allocated(loop.body))]
        return min(map(len, [found, *map(jumping, movable)]))


class Unfused:
    """What two nests have going for them separately, to see whether fusing them has lost any of it."""

    def __init__(self, profit: Profitability, nests: tuple[ir.For, ir.For], twins: tuple[ir.For, ir.For]) -> None:
        """`twins` are the loops that will be fused. Gives up at once where the end is plain."""
        self._profit, self._nests, costs = profit, nests, profit.costs
        # A product that is too large to store joins its reader by rows, and gets its tile back for a block of those.
        budget, passed = profit.schedule.budget, written(nests[0].body) & touched(nests[1])
        self._is_forced = bool(budget and any(map(budget.is_oversized, passed)))
        self.tiles = 0 if self._is_forced else sum(len(tiled_reductions(nest)) for nest in nests)
        if not any(map(is_map, nests)) and _tiles_inside(nests) < self.tiles:
            give_up(LOSES_TILE)
        self._reordered = [nest for nest, twin in zip(nests, twins, strict=True) if twin is not nest]
        self._scattered = profit.scattered(nests)
        self._axes = [loop for loop in twins if costs.vectorisable(loop)]
        innermost = (inner for loop in self._axes for inner in loops_in(loop.body) if not loops_in(inner.body))
        needs_outer_axis = any(costs.trips(loop) < _SHORT_ROW or not costs.vectorisable(loop) for loop in innermost)
        self._cycles = costs.best(nests) if needs_outer_axis else None

    def require_no_worse(self, fused: ir.For, gone: Sequence[ir.Buffer]) -> None:
        profit, costs = self._profit, self._profit.costs
        if len(tiled_reductions(fused)) < self.tiles:
            give_up(LOSES_TILE)
        if is_fill(self._nests[0]) or self._is_forced:
            return
        if self.tiles and len(outermost_loops(band(fused)[-1].body)) > 1:
            self._require_batches(fused, gone)
        levels = len(loops_in(self._nests)) - len(loops_in((fused,)))
        if any(levels < len(band(nest)) for nest in self._reordered):
            give_up("the producer and the reader go through it in different orders")
        profit.require_contiguous((fused,), self._scattered)
        if self._axes and not costs.vectorisable(fused):
            if not loops_in(fused.body):
                give_up("one of the loops could no longer be vectorised")
            if self._cycles is not None and costs.best((fused,)) > self._cycles + profit.gain(gone):
                give_up("the rows are too short to vectorise, and fused loops could not be vectorised across them")

    def _require_batches(self, fused: ir.For, gone: Sequence[ir.Buffer]) -> None:
        """Threads will take whole batches, where before they could share one contraction."""
        costs = self._profit.costs
        batches = costs.trips(*loops_on(self._profit.schedule.find(fused.name)[1].path), *band(fused))
        is_large = sum(map(costs.bytes, gone)) > costs.target.cache_bytes
        if is_large and batches < _BATCHES_PER_THREAD * costs.target.cores:
            give_up("the fused loop would have too few iterations to keep every thread busy")


def _tiles_inside(nests: Sequence[ir.For]) -> int:
    return sum(len(tiled_reductions(stmt)) for nest in nests for stmt in nest.body)
