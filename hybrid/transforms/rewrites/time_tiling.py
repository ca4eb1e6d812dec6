"""Diamond tiling: several time steps of a stencil run on one part of the grid before the next part has begun."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from hybrid.analysis.dependence import overtaken
from hybrid.analysis.places import Place
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.analysis.regions import tightest_range
from hybrid.analysis.stencils import Skew, Sweep, steps_by_rows, sweeps_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.rebuilding import Names, clone, map_blocks, renamed, substitute
from hybrid.ir.traversal import jumps, results_of, statements, variables
from hybrid.transforms.rewrites.step import Step, replace_loop

_LATEST = 2**16  # every phase up to the latest time is gone through, however few steps there really are


@dataclass(frozen=True)
class TileInTime(Step):
    """Cuts a few time steps along both diagonals, into tiles of `strips` strips of `strip` rows.

    for t in range(8):            for phase in range(2):
        for i in range(n):            for tile in range(...):  # independent
            f(t, i)                       for wave in range(strips):
                                              for t in range(8):
                                                  for i in ...:  # i + t is in the strip, and i - t in the phase
                                                      f(t, i)

    The tiles of the first phase narrow as time goes on, and those of the second fill the gaps. Nothing is computed
    twice. Each wave runs the clock for itself, and the step's own tensors are shared by all.
    """

    skew: Skew
    strip: int
    strips: int
    phase: str
    tile: str
    wave: str

    def describe(self) -> str:
        return f"tile the steps of {self.loop} in time, {self.strip * self.strips} rows to each {self.tile}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names = self.require_new(program, self.phase, self.tile, self.wave)
        if (sweeps := sweeps_of(loop)) is None:
            raise self.refusal("it may fault, or carries a scalar that depends on its tensors", loop)
        skew, height = self.skew, self.strip * self.strips
        steps = place.ranges.interval(linear.extent(loop))[1]
        if not len(sweeps) == len(skew.rows) == len(skew.lags) or min(skew.period, *skew.lags) < 0:
            raise self.refusal(f"it has {len(sweeps)} sweeps, and each needs a row and a lag", loop)
        latest = skew.period * max(steps - 1, 0) + max(skew.lags)
        if min(self.strip, self.strips) < 1 or height > LARGEST_SIZE or latest > _LATEST:
            raise self.refusal("its tiles are empty or too large, or it has too many steps", loop)
        for (sweep, _), row in zip(sweeps, skew.rows, strict=True):
            self._require_row(place.within(loop), sweep, row)
        self.require_index(place, loop.start)
        times = [linear.add(linear.mul(linear.sub(loop.var, loop.start), skew.period), lag) for lag in skew.lags]
        tensors = _own_tensors(loop.body, sweeps)
        self._require_order(
            place, replace(loop, body=_rebuilt(loop.body, sweeps, [s for s, _ in sweeps])), sweeps, times
        )
        sites = [(row, (loop, *_rows_loop(sweep, row))) for (sweep, _), row in zip(sweeps, skew.rows, strict=True)]
        if not (reach := tightest_range(place, sites)):
            raise self.refusal("its rows have no known limits", loop)
        self.require_index(place, *reach)

        phase, tile, wave = map(ir.Var, (self.phase, self.tile, self.wave))
        corner = linear.add(reach[0], linear.mul(tile, height), linear.mul(wave, self.strip))
        edge = linear.add(reach[0], linear.mul(linear.sub(tile, phase), height))
        parts = [
            self._part(sweep, row, linear.sub(corner, time), linear.add(edge, time))
            for (sweep, _), row, time in zip(sweeps, skew.rows, times, strict=True)
        ]
        clock = [buffer for buffer in results_of(loop.body) if not buffer.shape]
        copies = {buffer: build.twin(buffer, "_in_tile", names) for buffer in clock}
        starts = [s for old, new in copies.items() for s in (ir.Allocate(new), ir.Store(new, (), ir.Load(old)))]
        body = (*starts, renamed(replace(loop, body=_rebuilt(loop.body, sweeps, parts)), copies))
        tiles = linear.ceil_div(linear.add(linear.distance(*reach), latest), height)
        counts = ir.Const(-(-2 * latest // height) + 1), tiles, ir.Const(self.strips)
        nest = build.nest((phase, tile, wave), counts, body, loop.span)
        return replace_loop(program, self.loop, *tensors, *nest, *(_clock(loop, sweeps, names) if clock else ()))

    def _require_row(self, place: Place, sweep: ir.Stmt, row: ir.Expr) -> None:
        if row.dtype is not INT64 or not steps_by_rows(sweep, row):
            raise self.refusal("a sweep neither keeps to one row nor goes from each to the next")
        for rows in _rows_loop(sweep, row):
            self.require_index(place, rows.start, rows.stop)
            if jumps(rows.body):
                raise self.refusal(f"a break or continue leaves {rows.name}", rows)
        self.require_index(place.within(*_rows_loop(sweep, row)), row)

    def _require_order(self, place: Place, loop: ir.For, sweeps: list[Sweep], times: list[ir.Expr]) -> None:
        """Where no dependence runs against either diagonal, any tiling by the two is legal."""
        executions = [
            (ir.If(build.TRUE, sweep.body), (loop, *path, sweep))
            if isinstance(sweep, ir.For) and _rows_loop(sweep, row)
            else (sweep, (loop, *path))
            for (sweep, path), row in zip(sweeps, self.skew.rows, strict=True)
        ]
        for diagonal in (linear.add, linear.sub):
            ranked = list(zip(executions, map(diagonal, times, self.skew.rows), strict=True))
            if buffer := overtaken(place, loop, ranked):
                raise self.refusal(f"that would change the order in which an element of {buffer.name} is used", loop)

    def _part(self, sweep: ir.Stmt, row: ir.Expr, corner: ir.Expr, edge: ir.Expr) -> ir.Stmt:
        """The part of a sweep whose rows are in the strip from `corner`, and in a tile's height from `edge`."""
        starts = [build.ZERO, linear.sub(edge, corner)]
        stops = [ir.Const(self.strip), linear.add(starts[1], self.strip * self.strips)]
        if not (isinstance(sweep, ir.For) and _rows_loop(sweep, row)):
            at = linear.sub(row, corner)
            tests = [*(build.op("le", start, at) for start in starts), *(build.op("lt", at, stop) for stop in stops)]
            return ir.If(build.all_of(tests), (sweep,))
        # It counts from the corner, so that interval arithmetic can see how short it is.
        first = linear.sub(corner, linear.sub(row, sweep.var))
        start = reduce(partial(build.op, "max"), [*starts, linear.sub(sweep.start, first)])
        stop = reduce(partial(build.op, "min"), [*stops, linear.sub(sweep.stop, first)])
        body = substitute(sweep.body, {sweep.var: linear.add(first, sweep.var)})
        return replace(sweep, start=start, stop=stop, body=body)


def _rows_loop(sweep: ir.Stmt, row: ir.Expr) -> tuple[ir.For, ...]:
    return (sweep,) if isinstance(sweep, ir.For) and sweep.var in variables(row) else ()


def _is_tensor(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Allocate) and bool(stmt.buffer.shape)


def _own_tensors(body: ir.Block, sweeps: list[Sweep]) -> list[ir.Stmt]:
    inside = list(statements([sweep for sweep, _ in sweeps]))
    return [stmt for stmt in statements(body) if _is_tensor(stmt) and stmt not in inside]


def _rebuilt(body: ir.Block, sweeps: list[Sweep], parts: Sequence[ir.Stmt | None]) -> ir.Block:
    """With something else, or nothing, in the place of each sweep, and without the step's own tensors."""
    originals, remaining = {id(sweep) for sweep, _ in sweeps}, iter(parts)

    def visit(block: ir.Block) -> list[ir.Stmt]:
        kept = (next(remaining) if id(stmt) in originals else map_blocks(stmt, visit) for stmt in block)
        return [stmt for stmt in kept if stmt and not _is_tensor(stmt)]

    return tuple(visit(body))


def _clock(loop: ir.For, sweeps: list[Sweep], names: Names) -> ir.Block:
    """Brings the scalars that outlive the loop up to its end."""
    return clone((replace(loop, body=_rebuilt(loop.body, sweeps, [None] * len(sweeps))),), names)
