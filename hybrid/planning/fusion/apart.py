"""What two nests have going for them while they are apart, and whether merging them has lost any of it."""

from collections.abc import Sequence

from hybrid.analysis.places import band, loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import loops_in
from hybrid.planning.fusion.judge import Judge
from hybrid.planning.fusion.nests import LOSES_TILE, is_fill, is_map, tiled_reductions
from hybrid.planning.schedule import give_up, outermost_loops

_BATCHES_PER_THREAD = 2
_SHORT_ROW = 64  # below this, the loop over the rows may make the better vector axis


class Apart:
    def __init__(self, judge: Judge, nests: tuple[ir.For, ir.For], twins: tuple[ir.For, ir.For]) -> None:
        """`twins` are the loops that will merge. Gives up at once where the end is plain."""
        self._judge, self._nests, costs = judge, nests, judge.costs
        self.tiles = sum(len(tiled_reductions(nest)) for nest in nests)
        if not any(map(is_map, nests)) and _tiles_inside(nests) < self.tiles:
            give_up(LOSES_TILE)
        self._reordered = [nest for nest, twin in zip(nests, twins, strict=True) if twin is not nest]
        self._scattered = judge.scattered(nests)
        self._axes = [loop for loop in twins if costs.vectorisable(loop)]
        innermost = (inner for loop in self._axes for inner in loops_in(loop.body) if not loops_in(inner.body))
        needs_outer_axis = any(costs.trips(loop) < _SHORT_ROW or not costs.vectorisable(loop) for loop in innermost)
        self._cycles = costs.best(nests) if needs_outer_axis else None

    def require_no_worse(self, merged: ir.For, gone: Sequence[ir.Buffer]) -> None:
        judge, costs = self._judge, self._judge.costs
        if len(tiled_reductions(merged)) < self.tiles:
            give_up(LOSES_TILE)
        if is_fill(self._nests[0]):
            return
        if self.tiles and len(outermost_loops(band(merged)[-1].body)) > 1:
            self._require_batches(merged, gone)
        levels = len(loops_in(self._nests)) - len(loops_in((merged,)))
        if any(levels < len(band(nest)) for nest in self._reordered):
            give_up("they go through it in different orders")
        judge.require_contiguous((merged,), self._scattered)
        if self._axes and not costs.vectorisable(merged):
            if not loops_in(merged.body):
                give_up("one of the loops would lose its vectors")
            if self._cycles is not None and costs.best((merged,)) > self._cycles + judge.gain(gone):
                give_up("its rows are too short to be worth taking one at a time")

    def _require_batches(self, merged: ir.For, gone: Sequence[ir.Buffer]) -> None:
        """Threads will take whole batches, where before they could share one contraction."""
        costs = self._judge.costs
        batches = costs.trips(*loops_on(self._judge.schedule.find(merged.name)[1].path), *band(merged))
        is_large = sum(map(costs.bytes, gone)) > costs.machine.l2_bytes
        if is_large and batches < _BATCHES_PER_THREAD * costs.machine.threads:
            give_up("it has too few batches to keep every thread busy")


def _tiles_inside(nests: Sequence[ir.For]) -> int:
    return sum(len(tiled_reductions(stmt)) for nest in nests for stmt in nest.body)
