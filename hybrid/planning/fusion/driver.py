"""Fuses nests that step through a tensor together, one level of loops at a time, and shrinks the tensor as it goes.

This fuses chains with several uses or results, reductions with what feeds and follows them, epilogues, and siblings.
`fuse` tries it among the other kinds of fusion: first those that add no work.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from hybrid.analysis.places import band
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, loops_in, node_count, touched, written
from hybrid.planning.arrange import arrange
from hybrid.planning.fusion.producers import inline_maps, tile_stencils
from hybrid.planning.fusion.profitability import LARGEST_NEST, Profitability, Unfused, is_map, open_blocks
from hybrid.planning.schedule import Schedule, give_up, is_scheduled
from hybrid.planning.targets import Machine, Target
from hybrid.transforms.rewrites import Fuse, Shift, Shrink, Widen

_MOST_SIBLINGS = 4  # that are looked at for each nest
_MOST_REFUSALS = 6  # after which a nest is left as it is


@dataclass(frozen=True)
class _Twins:
    """A loop of each nest. They use the same slice of what they share when `second` counts `lead` higher."""

    first: ir.For
    second: ir.For
    lead: int


def fuse_nests(profit: Profitability) -> None:
    fuser = _Fuser(profit)
    done: set[str] = set()
    # Fusion rebuilds the blocks, so they are found again after each.
    while names := next(_waiting(profit.schedule.program.body, done), None):
        done.update(names)
        done.update(fuser.among(names, names))


def _waiting(body: ir.Block, done: set[str]) -> Iterator[list[str]]:
    for block in open_blocks(body):
        names = [stmt.name for stmt in block if isinstance(stmt, ir.For) and not is_scheduled(stmt)]
        if len(names) > 1 and not done.issuperset(names):
            yield names


class _Fuser:
    def __init__(self, profit: Profitability) -> None:
        self._profit, self._schedule, self._costs = profit, profit.schedule, profit.costs

    def among(self, earlier: Collection[str], later: Collection[str]) -> list[str]:
        """Each of the later loops takes in what it can of the earlier ones. Gives the names that the results have."""
        available, results = set(earlier), []
        for name in later:
            refused: set[str] = set()
            while len(refused) < _MOST_REFUSALS and (other := self._partner(name, available - refused)):
                refused.add(other.name)
                with self._profit.attempt(written(other.body) & touched(self._schedule.loop(name))):
                    fused = self._fuse_by_rows(other, name) or self._fuse(other, self._schedule.loop(name))
                    available = available - {other.name, name} | {fused}
                    refused.remove(other.name)
                    name = fused
            results.append(name)
        return results

    def _partner(self, name: str, allowed: set[str]) -> ir.For | None:
        """The nearest producer of what the loop uses; failing that, the nearest reader of the same."""
        uses = {buffer for buffer in touched(self._schedule.loop(name)) if buffer.shape}
        loops = [stmt for stmt in reversed(self._schedule.neighbours(name)[0]) if isinstance(stmt, ir.For)]
        producers = (loop for loop in loops if loop.name in allowed and written(loop.body) & uses)
        readers = (loop for loop in loops if touched(loop) & uses)
        siblings = (loop for _, loop in zip(range(_MOST_SIBLINGS), readers, strict=False) if loop.name in allowed)
        return next(producers, None) or next(siblings, None)

    def _fuse_by_rows(self, earlier: ir.For, name: str) -> str | None:
        """Where one nest goes along the rows of a large tensor and the other sums its columns, one pass serves both."""
        schedule, target, nests = self._schedule, self._costs.target, [earlier, self._schedule.loop(name)]
        shared = touched(earlier) & touched(nests[1]) if isinstance(target, Machine) else set()
        if is_map(earlier):  # what it makes can go altogether, in whichever order its reader takes it
            shared -= written(earlier.body) & allocated(schedule.program.body)
        large = [buffer for buffer in shared if self._costs.bytes(buffer) > target.cache_bytes * target.cores]
        terms = [self._down_columns(nest, large) for nest in nests]
        if terms.count(None) == 1:
            with schedule.attempt():
                for at, rows in enumerate(terms):
                    if rows:
                        schedule.reorder(schedule.perfect([nests[at].name, rows.name])[::-1])
                        nests[at] = rows
                return self._fuse(*(schedule.loop(nest.name) for nest in nests))
        return None

    def _down_columns(self, nest: ir.For, tensors: list[ir.Buffer]) -> ir.For | None:
        """The reduction in a nest that has one, if it takes a term from each row of one of the tensors."""
        match loops_in(nest.body) if tensors else []:
            case [rows] if rows in nest.body and self._schedule.carried(rows) and not self._schedule.is_ordered(rows):
                uses = [use for tensor in tensors for use in accesses(rows, tensor)]
                if uses and all(self._costs.stride(use, nest.var) == 1 for use in uses):
                    return rows
        return None

    def _fuse(self, earlier: ir.For, later: ir.For) -> str:
        twins = _twins(earlier, later)
        if any(map(self._schedule.is_ordered, (twins.first, twins.second))):
            give_up("one of the loops carries a dependence, so it has to run in order")
        if node_count(earlier) + node_count(later) > LARGEST_NEST:
            give_up("the fused nest would be too large to compile quickly")
        unfused = Unfused(self._profit, (earlier, later), (twins.first, twins.second))
        name = self._join(earlier, later, twins, may_widen=not unfused.tiles)
        gone = self._shrink(name)
        nested = [stmt.name for stmt in self._schedule.loop(name).body if isinstance(stmt, ir.For)]
        sides = ({loop.name for loop in loops_in((nest,))} for nest in (earlier, later))
        self.among(*([each for each in nested if each in side] for side in sides))
        unfused.require_no_worse(self._schedule.loop(name), gone)
        return name

    def _join(self, earlier: ir.For, later: ir.For, twins: _Twins, may_widen: bool) -> str:
        """Makes the twins the outermost loops, with the same bounds and nothing in the way, and fuses them."""
        schedule, first, second = self._schedule, twins.first.name, twins.second.name
        for nest, twin in ((earlier, first), (later, second)):
            schedule.reorder([twin, *(loop.name for loop in band(nest) if loop.name != twin)])
        if twins.lead:
            schedule.apply(Shift(second, -twins.lead))
        short, long = sorted(map(schedule.loop, (first, second)), key=self._costs.trips)
        if (short.start, short.stop) != (long.start, long.stop):
            is_border = 2 * self._costs.trips(short) >= self._costs.trips(long) and loops_in(short.body)
            if not (may_widen and is_border and written(short.body) & written(long.body)):
                give_up("the producer's and the reader's loops have different bounds")
            schedule.apply(Widen(short.name, long.name))
        before, _ = schedule.neighbours(second)
        start = next(at for at, stmt in enumerate(before) if stmt is schedule.loop(first))
        waiting = [start + 1 + at for at in _waiting_for(before[start], before[start + 1 :])]
        if not schedule.postpone(second, waiting):
            give_up("another statement has to run between the producer and the reader")
        schedule.apply(Fuse(second, first))
        return second

    def _shrink(self, name: str) -> list[ir.Buffer]:
        uses = touched(self._schedule.loop(name))
        before, _ = self._schedule.neighbours(name)
        temporaries = [stmt.buffer for stmt in before if isinstance(stmt, ir.Allocate) and stmt.buffer in uses]
        return [buffer for buffer in temporaries if buffer.shape and self._schedule.tries(Shrink(name, buffer.name))]


def _twins(earlier: ir.For, later: ir.For) -> _Twins:
    """The outermost loops, if they will do. Otherwise a map offers each of its loops, since their order is free."""
    passed = written(earlier.body) & touched(later) | touched(earlier) & written(later.body)
    pairs = [(earlier, later)]
    if passed and is_map(earlier):
        pairs += [(loop, later) for loop in band(earlier)[1:]]
    if passed and is_map(later):
        pairs += [(earlier, loop) for loop in band(later)[1:]]
    for first, second in pairs:
        shared = passed or (touched(earlier) & touched(later)) - allocated((earlier, later))
        leads = [_leads(buffer, earlier, first.var, later, second.var) for buffer in shared]
        common = set.intersection(*leads) if passed else set.union(*leads) & {0}
        if common:
            return _Twins(first, second, min(common, key=abs))
    return give_up("its reader does not use the elements in the order that they are produced")


def _leads(buffer: ir.Buffer, earlier: ir.For, first: ir.Var, later: ir.For, second: ir.Var) -> set[int]:
    """For each axis that both loops step along, how far the second must count ahead to reach the same slice."""
    leads = set()
    sides = [(accesses(earlier, buffer), first), (accesses(later, buffer), second)]
    for axis in range(len(buffer.shape)):
        match [[*{linear.sub(access.indices[axis], loop_var) for access in uses}] for uses, loop_var in sides]:
            case [[ir.Const(int(a))], [ir.Const(int(b))]]:
                leads.add(a - b)
    return leads


def _waiting_for(first: ir.Stmt, block: ir.Block) -> list[int]:
    """The positions of the statements that cannot move ahead of `first`, or of one another."""
    changed, used = written((first,)), touched(first)
    positions = []
    for position, stmt in enumerate(block):
        changes, uses = written((stmt,)), touched(stmt)
        if changed & uses or used & changes:
            positions.append(position)
            changed, used = changed | changes, used | uses
    return positions


def fuse(schedule: Schedule, target: Target, boundary_cycles: int = 0, whole: Iterable[str] = ()) -> dict[str, str]:
    """Gives the reasons why tensors stayed, by their names.

    `boundary_cycles` is what it costs to leave even the smallest tensor between two nests. The loops that are
    named in `whole` are not cut into tiles.
    """
    profit = Profitability(schedule, target, boundary_cycles)
    inline_maps(profit, may_recompute=False)
    fuse_nests(profit)
    fused = schedule.program
    inline_maps(profit, may_recompute=True)
    if schedule.program is not fused:
        fuse_nests(profit)
    tile_stencils(profit, whole)
    return {name: "; ".join(reasons) for name, reasons in profit.reasons.items()}


def fuse_loops(schedule: Schedule, target: Target) -> None:
    """Only the fusion that recomputes nothing and cuts no tiles, so that more can follow in a larger program."""
    arrange(schedule)
    fuse_nests(Profitability(schedule, target, boundary_cycles=0))
