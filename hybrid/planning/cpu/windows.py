"""Finds reductions over sliding windows, such as a maximum filter or a box sum, and lets them share partial results.

A window of several axes is taken one axis at a time. A long axis is taken in runs: each run of five is reduced once,
and a window of fifteen is three of them. Fusion then tiles the passes, so that what they hand on stays in the cache.
"""

from collections.abc import Iterator
from functools import cache

from hybrid.analysis.contractions import free_loops, has_contraction
from hybrid.analysis.places import loops_on, statement_paths
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.traversal import find, is_arithmetic, loops_in, operands, variables, vars_of
from hybrid.planning.costs import CpuCosts
from hybrid.planning.schedule import Schedule, give_up, is_scheduled, outermost_loops
from hybrid.transforms.rewrites import Simplify
from hybrid.transforms.rewrites.reindexing import Stride
from hybrid.transforms.rewrites.windows import ShareWindows

_PASS = 4  # additions that take as long as starting a partial result and storing it
_KEEPING_NAN = 3  # additions that take as long as a float's minimum or maximum
_CLEARLY = 0.75  # of the terms, that a pass must leave at most
_LONGEST_RUN = 16
_STRIP = 32  # positions, for which a table is made where one for all of them would be too large


def share_windows(schedule: Schedule, costs: CpuCosts) -> None:
    for nest in outermost_loops(schedule.program.body):
        if not is_scheduled(nest) and not has_contraction(nest):
            with schedule.optional(f"shared windows in {nest.name}"):
                _share_in(schedule, costs, nest.name)


def _share_in(schedule: Schedule, costs: CpuCosts, nest: str) -> None:
    for position, taps in dict.fromkeys(_windows(costs, schedule.loop(nest))):
        with schedule.attempt():
            _share(schedule, costs, position, taps)


def _windows(costs: CpuCosts, nest: ir.For) -> Iterator[tuple[str, str]]:
    """For each reduction, a loop of its results and a loop of its terms that slide along one axis of every operand."""
    for stmt, path in statement_paths((nest,)):
        loops = loops_on(path)
        if not isinstance(stmt, ir.Update) or costs.trips(*loops) < costs.target.launch_cycles:
            continue
        free = free_loops(stmt, path)
        terms = [loop for loop in loops if loop.var not in vars_of(free)]
        if _CLEARLY * costs.trips(*terms) > 2 * _PASS:
            pairs = ((position, taps) for taps in terms for position in free if _keys(position, taps, stmt))
            yield from [(position.name, taps.name) for position, taps in pairs][:1]


def _keys(position: ir.For, taps: ir.For, work: ir.Stmt) -> list[ir.Expr]:
    """The indices that move with both loops, unless some operand, such as a weight, has only one of them."""
    loads = find(work, ir.Load)
    indices = [index for load in loads for index in load.indices if variables(index) & {position.var, taps.var}]
    moving = variables((taps.start, taps.stop))
    slides = all(taps.var in variables(index) and position.var in variables(index) | moving for index in indices)
    return list(dict.fromkeys(indices)) if slides and is_arithmetic(indices) else []


def _share(schedule: Schedule, costs: CpuCosts, position: str, taps: str) -> None:
    """Gives up unless at least one pass pays."""
    for loop in reversed(loops_in((schedule.loop(taps),))):
        with schedule.attempt():
            _count_from_window(schedule, costs, schedule.loop(loop.name))
    if any(loop.name == position for loop in loops_in(schedule.loop(taps).body)):
        loops = schedule.band(taps)
        free = variables([index for update in find(loops[-1], ir.Update) for index in update.indices])
        schedule.reorder([loop.name for loop in sorted(loops, key=lambda loop: loop.var not in free)])
    steps = len(schedule.steps)
    for strip in (0, _STRIP) if loops_in(schedule.loop(taps).body) else ():
        with schedule.attempt():
            within = schedule.split(position, strip, "strip")[1] if strip else position
            _share_in(schedule, costs, _tabulate(schedule, costs, within, taps))
            position = within
            break
    with schedule.attempt():
        _in_runs(schedule, costs, position, taps)
    if len(schedule.steps) == steps:
        give_up("no pass pays")


def _count_from_window(schedule: Schedule, costs: CpuCosts, loop: ir.For) -> None:
    """A loop over a window that the edges clip gets a fixed length, and tests."""
    around = [
        each for each in schedule.find(loop.name)[1].ranges.loops.values() if each.var in variables(operands(loop))
    ]
    indices = (index for load in find(loop.body, ir.Load) for index in load.indices)
    if around and (index := next((each for each in indices if linear.slope(each, loop.var) == build.ONE), None)):
        base = linear.sub(index, loop.var)
        first = max(linear.arguments("max", linear.add(base, loop.start)), key=lambda each: len(variables(each)))
        schedule.apply(Stride(loop.name, 1, linear.sub(first, base)))
        if 2 * costs.trips(schedule.loop(loop.name)) > costs.trips(*around):
            give_up("its length has no small limit")


def _tabulate(schedule: Schedule, costs: CpuCosts, position: str, taps: str) -> str:
    """Gives the nest that fills the table."""
    loop, rows = schedule.loop(taps), schedule.fresh(f"{position}_rows")
    before = _terms(costs, schedule.loop(position))
    keys = _keys(schedule.loop(position), loop, loop)
    both, forms = (ir.Var(position), loop.var), (Linear.of(op).terms for op in find(keys, ir.Op))
    sums = [Linear({var: steps[var] for var in both}).expr() for steps in forms if all(var in steps for var in both)]
    if not any(schedule.tries(ShareWindows(position, taps, key, rows)) for key in dict.fromkeys(keys + sums)):
        give_up("its terms do not slide")
    if _terms(costs, schedule.loop(position)) + _terms(costs, schedule.loop(rows), _PASS) > _CLEARLY * before:
        give_up("its windows overlap too little")
    return rows


def _terms(costs: CpuCosts, nest: ir.For, each_store: int = 0) -> int:
    writes = ((stmt, path) for stmt, path in statement_paths((nest,)) if isinstance(stmt, ir.Store | ir.Update))
    return sum(
        costs.trips(*loops_on(path))
        * (_weight(stmt) if isinstance(stmt, ir.Update) else each_store * bool(stmt.indices))
        for stmt, path in writes
    )


def _in_runs(schedule: Schedule, costs: CpuCosts, position: str, taps: str) -> None:
    loop = schedule.loop(taps)
    length = linear.extent(loop)
    if loops_in(loop.body) or not isinstance(length, ir.Const):
        give_up("it is not a row of known length")
    if not (run := _first_run(int(length.value), max(map(_weight, find(loop, ir.Update))))[1]):
        give_up("it is too short")
    if left_over := int(length.value) % run:
        schedule.cut(taps, linear.sub(loop.stop, left_over))
    runs, _ = schedule.split(taps, run, "run")
    schedule.apply(Simplify(runs))
    _tabulate(schedule, costs, position, runs)
    with schedule.attempt():
        _in_runs(schedule, costs, position, runs)


def _weight(update: ir.Update) -> int:
    return _KEEPING_NAN if update.op in ("min", "max") and update.buffer.dtype.is_float else 1


@cache
def _first_run(taps: int, weight: int) -> tuple[int, int]:
    """The least that a window can cost for each result, and the length of its shortest runs, if it has any."""
    runs = range(2, min(taps, _LONGEST_RUN))
    ways = (((run + taps % run) * weight + _PASS + _first_run(taps // run, weight)[0], run) for run in runs)
    best = min(ways, default=(taps * weight, 0))
    return best if best[0] <= _CLEARLY * taps * weight else (taps * weight, 0)
