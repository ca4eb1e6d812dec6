"""Plans tables whose elements wait for one another, by finding an order in which many of them do not."""

from collections.abc import Sequence

from hybrid.analysis.bounds import greatest, least
from hybrid.analysis.places import Guard
from hybrid.analysis.regions import Site, limits
from hybrid.analysis.wavefronts import least_slant, skewed_columns
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.operators import OPERATORS
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import bounds_of, find, loops_in, touched, variables
from hybrid.planning.costs import CpuCosts
from hybrid.planning.cpu.recurrences import HEAVY_STEP
from hybrid.planning.cpu.threads import mark_shared, pays
from hybrid.planning.scans import is_recurrence
from hybrid.planning.schedule import PlanNest, Schedule, give_up
from hybrid.planning.wavefronts import cut_out_lone_iteration, everywhere, in_diagonals, in_waves
from hybrid.transforms.rewrites import SetKind
from hybrid.transforms.rewrites.if_conversion import ConvertIfs
from hybrid.transforms.rewrites.regrouping import Narrow

_STRIP_ROWS = 8
_WIDEST_TILE = 512
_LAUNCHES_PER_TILE = 6  # a tile with less work loses more by moving between the cores' caches than it gains
_FEWEST_VECTORS = 2


def plan_wavefronts(schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, name: str, threads: bool) -> None:
    """Plans a table whose elements wait for their neighbours on the left and above, as in a dynamic programme.

        a diagonal of tiles
            a tile, on threads
                a strip of rows
                    a wavefront, in which each row is a little behind the one above
                        the strip's rows, which are independent there

    A small table has no tiles. One whose elements hold loops of different lengths has no strips.
    """
    loops = [loop for loop in schedule.band(name) if loops_in(loop.body)]
    depth = next((at for at in reversed(range(len(loops))) if _sweeps(schedule, costs, loops[at])), None)
    if depth is None:
        give_up("it is not a table")
    cycles, batch = costs.best(loops[:1]), schedule.leading_parallel(loops[:depth])
    by_batch = threads and pays(costs, cycles) and costs.trips(*batch) >= costs.target.threads
    _Table(schedule, costs, plan_any, loops[depth]).plan(threads and not by_batch)
    mark_shared(schedule, costs, [loop.name for loop in batch] if by_batch else [], cycles)


def _sweeps(schedule: Schedule, costs: CpuCosts, rows: ir.For) -> list[ir.For]:
    """The loops along a row, if the last is a chain that the others can join while it waits."""
    sweeps = [stmt for stmt in rows.body if isinstance(stmt, ir.For)]
    if not sweeps or not (is_recurrence(schedule, sweeps[-1]) and is_recurrence(schedule, rows)):
        return []
    *others, chain = sweeps
    if any(loops_in(other.body) or costs.trips(other) < costs.trips(chain) // 2 for other in others):
        return []
    return sweeps if sum(costs.best(other.body) for other in others) <= _latency(chain.body) else []


def _latency(block: ir.Block) -> int:
    """Cycles, if each slow operation waits for the one before. Most of those on integers are too quick to count."""
    costs = ((OPERATORS[op.name].cost, op.dtype.is_float) for op in find(block, ir.Op) if touched(op))
    return sum(2 + cost * 3 // 2 for cost, is_float in costs if is_float or cost > 2)


class _Table:
    def __init__(self, schedule: Schedule, costs: CpuCosts, plan_any: PlanNest, rows: ir.For) -> None:
        self._schedule, self._costs, self._plan_any, self._rows = schedule, costs, plan_any, rows
        sweeps = _sweeps(schedule, costs, rows)
        self._chain, self._sweeps = sweeps[-1], [sweep.name for sweep in sweeps]
        self._is_heavy = costs.best(self._chain.body) > HEAVY_STEP
        self._is_ragged = bool(variables(bounds_of(loops_in(self._chain.body))) & {rows.var, self._chain.var})
        self._height = max(_STRIP_ROWS, costs.lanes(self._chain.body)) if self._is_heavy else _STRIP_ROWS

    def plan(self, threads: bool) -> None:
        schedule, costs, rows, chain = self._schedule, self._costs, self._rows, self._chain
        if costs.trips(rows) < self._height or costs.trips(chain) < 4 * self._height:
            give_up("it is small")
        if (slant := least_slant(schedule.find(rows.name)[1], rows, self._sweeps)) is None:
            give_up("a row needs too much of the one above")
        tile = self._tile() if threads else None
        if not self._is_ragged:
            return self._in_strips(slant + 1, tile)
        if not (tiles := tile and self._tiled(rows.name, skewed_columns(rows, self._sweeps, slant), *tile)):
            give_up("it is best as it is")
        for nest in schedule.nests_in(rows.name):
            self._plan_any(nest.name, False)
        return schedule.apply(SetKind(tiles, LoopKind.PARALLEL))

    def _tile(self) -> tuple[int, int] | None:
        """Its rows and columns, such that a diagonal has a few tiles for each thread. None if those do not pay."""
        costs, rows, chain, unit = self._costs, self._rows, self._chain, self._height
        share = min(_WIDEST_TILE, costs.trips(chain) // (2 * costs.target.threads))
        height = unit * max(1, min(share // 4, costs.trips(rows) // (4 * costs.target.threads)) // unit)
        question = f"columns in a tile of {rows.name}"
        width = self._schedule.choices.size(question, max(unit, share - height), 4 * _WIDEST_TILE)
        cycles = height * width * costs.best((rows,)) / costs.trips(rows, chain)
        is_worth_threads = pays(costs, cycles / _LAUNCHES_PER_TILE) and costs.trips(rows) >= 2 * height
        return (height, width) if is_worth_threads else None

    def _in_strips(self, lag: int, tile: tuple[int, int] | None) -> None:
        schedule, rows, height = self._schedule, self._rows, self._height
        if not self._is_heavy:
            schedule.tries(ConvertIfs(self._chain.name))
        if not self._is_heavy and schedule.find(rows.name)[1].ranges.tails(rows, height) != set():
            whole = linear.mul(build.op("floordiv", linear.extent(rows), ir.Const(height)), height)
            schedule.cut(rows.name, linear.add(rows.start, whole))
        strips, members = schedule.split(rows.name, height, "strip", "row")
        waves = in_waves(schedule, members, self._sweeps, lag, self._chain.name)
        column = linear.add(linear.mul(ir.Var(strips), height * lag), waves.corner)
        tiles = tile and self._tiled(strips, everywhere(schedule, strips, column), tile[0] // height, tile[1])
        if not tiles and rows.var in variables((self._chain.start, self._chain.stop)):
            schedule.apply(Narrow(waves.outer))
        schedule.replace_scalars(waves.outer)
        if self._is_heavy:
            self._plan_any(members, False)
        else:
            schedule.mark(self._steady(waves.outer), LoopKind.UNROLL, height)
        if tiles:
            schedule.apply(SetKind(tiles, LoopKind.PARALLEL))

    def _steady(self, name: str) -> str:
        """Cuts out the wavefronts that have every row at work, and so need no tests. Gives their loop over rows."""
        schedule = self._schedule
        waves, place = schedule.find(name)
        (members,) = schedule.nests_in(name)
        first, last = build.ZERO, ir.Const(self._height - 1)
        tests = [build.op("le", members.start, first), build.op("lt", last, members.stop)]
        for sweep in (stmt for stmt in members.body if isinstance(stmt, ir.For)):
            tests += (substitute(build.op("lt", sweep.start, sweep.stop), {members.var: row}) for row in (first, last))
        starts, stops = limits(place, [(waves.var, (waves, Guard(build.all_of(tests))))])
        with schedule.attempt():
            steady = schedule.cut(name, greatest(place, waves.start, *starts), "steady")
            schedule.cut(steady, least(place, waves.stop, *stops), "last")
            schedule.apply(Narrow(steady))
            return (schedule.nests_in(steady) or give_up("it has one row"))[0].name
        return members.name

    def _tiled(self, name: str, columns: Sequence[Site], height: int, width: int) -> str | None:
        """Runs the nest by diagonals of tiles, if it can. Gives the loop over the tiles of one."""
        schedule = self._schedule
        with schedule.attempt():
            _, tiles = in_diagonals(schedule, name, columns, (height, width), self._chain.name)
            for dependence in schedule.carried(schedule.loop(tiles)):
                schedule.factor(tiles, dependence.buffer)
            return tiles
        return None


def peel_lone_iteration(schedule: Schedule, costs: CpuCosts, name: str, threads: bool) -> list[str]:
    """Cuts it out of one loop of the perfect nest. Gives the nests that then stand in this one's place."""
    for loop in schedule.band(name):
        if loops_in(loop.body):
            is_wanted = threads and pays(costs, costs.best((loop,)) / costs.lanes(loop.body))
        else:
            is_wanted = costs.trips(loop) >= _FEWEST_VECTORS * costs.lanes(loop.body)
        if is_wanted:
            with schedule.attempt():
                pieces = cut_out_lone_iteration(schedule, loop.name)
                return pieces if loop.name == name else [name]
    return give_up("no one iteration ties a loop together")
