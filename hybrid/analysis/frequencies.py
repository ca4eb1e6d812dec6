"""How often each statement runs, for given sizes and scalars. Where inner loops vary, samples stand for them all."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import product

from hybrid.analysis.places import Path, nested_blocks
from hybrid.analysis.ranges import Ranges
from hybrid.ir import linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import Number
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import may_fault, touched, variables

Values = Mapping[str, Number]  # of a call's sizes and scalars

_Site = tuple[int | str, ...]
_UNLIMITED = 2**30
_MOST_SAMPLES = 16  # of an induction variable on which an inner loop's length depends


class Frequencies:
    """Both arms of a branch on data are counted, and a loop whose length has no known limit runs `open_trips` times."""

    def __init__(self, block: ir.Block, values: Values, samples: int = 2048, open_trips: int = 1) -> None:
        self._runs: dict[_Site, float] = defaultdict(float)
        self._entries, self._iterations = defaultdict[str, float](float), defaultdict[str, float](float)  # by loop
        self._open_trips = open_trips
        self.is_most = False  # whether a branch may skip some of it
        self.open_loop: ir.Stmt | None = None  # the first whose length depends on the data
        self._count(block, (), values, 1, samples)

    def runs(self, stmt: ir.Stmt, path: Path) -> float:
        return self._runs[_site(stmt, path)]

    def trips(self, loop: ir.For) -> float:
        """The mean."""
        return self._iterations[loop.name] / (self._entries[loop.name] or 1)

    def _count(self, block: ir.Block, path: Path, values: Values, times: float, samples: int) -> None:
        for stmt in block:
            self._runs[_site(stmt, path)] += times
            inner, each = nested_blocks(stmt), times
            if isinstance(stmt, ir.For):
                self._entries[stmt.name] += times
                start, stop = known(stmt.start, values), known(stmt.stop, values)
                if start is not None and stop is not None:
                    self._iterations[stmt.name] += times * max(stop - start, 0)
                    picks = _picks(stmt, range(start, stop), samples)
                    for pick in picks:
                        share = times * (stop - start) / len(picks)
                        self._count(stmt.body, (*path, stmt), {**values, **pick}, share, samples // len(picks))
                    continue
                most = most_trips(stmt, _exactly(values))
                self.is_most, self.open_loop = True, self.open_loop or (None if most else stmt)
                each *= most or self._open_trips
                self._iterations[stmt.name] += each
            elif isinstance(stmt, ir.While):
                self.open_loop, each = self.open_loop or stmt, each * self._open_trips
            elif isinstance(stmt, ir.If) and (holds := known(stmt.condition, values)) is not None:
                inner = [inner[not holds]]
            elif isinstance(stmt, ir.If):
                self.is_most = True
            for nested, frame in inner:
                self._count(nested, (*path, frame), values, each, samples)


def _site(stmt: ir.Stmt, path: Path) -> _Site:
    """Two versions of a loop may share a statement, so its identity alone does not say where it stands."""
    known_frames = (frame for frame in path if isinstance(frame, ir.For) or frame.condition)
    return id(stmt), *(frame.name if isinstance(frame, ir.For) else frame.holds for frame in known_frames)


def known(expr: ir.Expr, values: Values) -> int | None:
    if touched(expr) or may_fault(expr) or any(var.name not in values for var in variables(expr)):
        return None
    return int(evaluate(expr, values))


def most_trips(loop: ir.For, ranges: Ranges) -> int | None:
    """At least 1. None where only a dtype limits the loop's length."""
    ends = product(_candidates("max", loop.start), _candidates("min", loop.stop))
    most = min(ranges.interval(linear.sub(stop, start))[1] for start, stop in ends)
    return max(most, 1) if most < _UNLIMITED else None


def _candidates(extreme: str, bound: ir.Expr) -> list[ir.Expr]:
    """The values that the bound is the "min" or "max" of."""
    match bound:
        case ir.Op("add", (inner, ir.Const() as shift)):
            return [linear.add(each, shift) for each in _candidates(extreme, inner)]
        case ir.Op(name, args) if name == extreme:
            return [each for arg in args for each in _candidates(extreme, arg)]
    return [bound]


def _exactly(values: Values) -> Ranges:
    return Ranges({ir.Var(name): (value, value) for name, value in values.items() if isinstance(value, int)}, {})


def _picks(loop: ir.For, counts: range, samples: int) -> list[dict[str, int]]:
    """Samples of the induction variable, which stand for all. It needs none unless an inner loop depends on it."""
    bounds = [bound for inner in traversal.loops_in(loop.body) for bound in (inner.start, inner.stop)]
    if loop.var not in variables(bounds):
        return [{}] if counts else []
    trips = counts.stop - counts.start
    number = min(trips, _MOST_SAMPLES, samples)
    return [{loop.name: counts.start + (2 * each + 1) * trips // (2 * number)} for each in range(number)]
