"""Recognises a stencil that steps through time: a loop in which each row of a grid needs only the rows near it.

A *sweep* is a statement of one time step that writes tensors: a loop over rows, or the update of one row, as at a
boundary. The step's other statements are its *clock*. They work on scalars, such as the time or which of two buffers
is current, and read nothing that a sweep writes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from hybrid.analysis.places import Path, Place, access_paths, nested_blocks
from hybrid.analysis.regions import tightest_range
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, jumps, loops_in, may_fault, results_of, touched, variables, vars_of

_FURTHEST = 16  # rows
Sweep = tuple[ir.Stmt, Path]
_Reach = dict[tuple[ir.Buffer, bool], tuple[int, int]]  # the rows that a sweep reads or writes, counted from its own


@dataclass(frozen=True)
class Skew:
    """Sweep `k` of step `t` happens at time `period * t + lags[k]`. No effect crosses more than a row in unit time."""

    rows: tuple[ir.Expr, ...]  # that each sweep is at
    lags: tuple[int, ...]
    period: int


def sweeps_of(loop: ir.For) -> list[Sweep] | None:
    """In the order of the text. None unless the rest of the body is a clock."""
    grids = {buffer for stmt, _ in _parts(loop.body, set()) for buffer in results_of((stmt,)) if buffer.shape}
    sweeps = []
    for stmt, path in _parts(loop.body, grids):
        results = set(results_of((stmt,)))
        if results and results <= grids:
            sweeps.append((stmt, path))
        elif touched(stmt) & grids or loops_in((stmt,)):
            return None
    return None if may_fault(loop) or jumps(loop.body) or not sweeps else sweeps


def _parts(block: ir.Block, grids: set[ir.Buffer], path: Path = ()) -> Iterator[Sweep]:
    for stmt in block:
        if isinstance(stmt, ir.If) and not touched(stmt.condition) & grids:
            for arm, guard in nested_blocks(stmt):
                yield from _parts(arm, grids, (*path, guard))
        elif not isinstance(stmt, ir.Allocate):
            yield stmt, path


def skew_of(place: Place, loop: ir.For, sweeps: list[Sweep]) -> Skew | None:
    """The least skew that the indices suggest. It is a proposal: only a dependence test can prove it."""
    axes = row_axes(sweeps)
    rows: list[ir.Expr] = []
    lags: list[int] = []
    reaches: list[_Reach] = []
    for stmt, _ in sweeps:
        if not set(grids := results_of((stmt,))) <= axes.keys():
            return None
        row = next(use for use in accesses(stmt, grids[0]) if not isinstance(use, ir.Load)).indices[axes[grids[0]]]
        if not steps_by_rows(stmt, row) or (reach := _reach(place.within(loop), stmt, row, axes)) is None:
            return None
        # It stands in the middle of the rows that it waits for, so that it waits as little on one side as on the other.
        gaps = [(lag, gap) for lag, other in zip(lags, reaches, strict=True) for gap in _gaps(other, reach)]
        shift = (max(lag + gap for lag, gap in gaps) - max(lag - gap for lag, gap in gaps)) // 2 if gaps else 0
        rows.append(linear.add(row, shift))
        lags.append(max((lag + abs(gap - shift) for lag, gap in gaps), default=0))
        reaches.append({key: (low - shift, high - shift) for key, (low, high) in reach.items()})
    pairs = product(zip(lags, reaches, strict=True), repeat=2)
    period = max(a - b + abs(gap) for (a, first), (b, second) in pairs for gap in _gaps(first, second))
    return Skew(tuple(rows), tuple(lags), period)


def row_axes(sweeps: list[Sweep]) -> dict[ir.Buffer, int]:
    """For each grid, the axis along which the first sweep that writes it in a loop goes."""
    axes: dict[ir.Buffer, int] = {}
    for nest in sorted((s for s, _ in sweeps if isinstance(s, ir.For)), key=lambda nest: -len(loops_in((nest,)))):
        grids = results_of((nest,))
        for store in (use for use in accesses(nest) if not isinstance(use, ir.Load) and use.buffer in grids):
            for axis in (axis for axis, index in enumerate(store.indices) if nest.var in variables(index)):
                axes.setdefault(store.buffer, axis)
    return axes


def steps_by_rows(sweep: ir.Stmt, row: ir.Expr) -> bool:
    """Whether the row is fixed, or goes up by one in each iteration of the sweep's outermost loop."""
    if isinstance(sweep, ir.For) and sweep.var in variables(row):
        row = linear.sub(row, sweep.var)
    return not (touched(row) or variables(row) & vars_of(loops_in((sweep,))))


def _reach(place: Place, sweep: ir.Stmt, row: ir.Expr, axes: dict[ir.Buffer, int]) -> _Reach | None:
    reach: _Reach = {}
    for use, path in access_paths((sweep,)):
        if use.buffer in axes:
            if (ends := _ends(place, linear.sub(use.indices[axes[use.buffer]], row), path)) is None:
                return None
            low, high = reach.get(key := (use.buffer, not isinstance(use, ir.Load)), ends)
            reach[key] = min(low, ends[0]), max(high, ends[1])
    return reach


def _ends(place: Place, offset: ir.Expr, path: Path) -> tuple[int, int] | None:
    inner = place.within(*path)
    low, high = inner.ranges.interval(offset)
    if max(-low, high) > _FURTHEST and not touched(offset) and (found := tightest_range(inner, [(offset, ())])):
        low, high = inner.ranges.interval(found[0])[0], inner.ranges.interval(found[1])[1] - 1
    return (low, high) if max(-low, high) <= _FURTHEST else None


def _gaps(first: _Reach, second: _Reach) -> Iterator[int]:
    """The extremes of the first sweep's row less the second's, where one writes what the other uses."""
    for ((buffer, writes), (low, high)), ((other, also), (least, most)) in product(first.items(), second.items()):
        if buffer == other and (writes or also):
            yield from (least - high, most - low)
