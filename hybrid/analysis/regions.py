"""Bound inference: the part of an axis that an index sweeps, in terms of the loops around a place.

`stretch_of` works on the form of the index, and also bounds the length. `limits` asks isl, and so sees guards too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from hybrid.analysis import solver
from hybrid.analysis.affine import Instance, Question
from hybrid.analysis.bounds import greatest, least, proves_less
from hybrid.analysis.places import Path, Place, lone_store
from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.ir import build, linear
from hybrid.ir.dtypes import INT32, INT64
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Buffer, Check, Const, Expr, For, Indices, Load, Op, Select, Stmt, Var
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import find, is_arithmetic, loops_in, variables

_WIDEST_SLACK = 64  # elements between stretches that do not keep a fixed distance, as at a clamped edge
_NEAR_LARGEST_SIZE = LARGEST_SIZE >> 12  # a limit past this only says that sizes have one
Site = tuple[Expr, Path]  # an index, and the way to it from a place


@dataclass(frozen=True)
class Stretch:
    low: Expr
    high: Expr  # inclusive
    length: Expr  # at least `high - low + 1`, in terms of the program's sizes alone


def stretch_of(place: Place, index: Expr, loops: Sequence[For]) -> Stretch | None:
    """What the index can be while `loops` run, inside the place. None means that it could be anything."""
    if place.ranges.within(*loops).overflows(index):
        return None
    return _Sweep(place, loops).of(index)


def hull(place: Place, stretches: Sequence[Stretch | None]) -> Stretch | None:
    """One stretch that holds them all."""
    known = [stretch for stretch in dict.fromkeys(stretches) if stretch]
    if None in stretches or not known:
        return None
    lows, highs = _distinct("min", [each.low for each in known]), _distinct("max", [each.high for each in known])
    # Ends that are proved never to decide go, or a chain of stencils would pile them up. A lone one keeps its form.
    low, high = least(place, *lows) if lows[1:] else lows[0], greatest(place, *highs) if highs[1:] else highs[0]
    gaps = [linear.sub(each.low, low) for each in known]
    if all(isinstance(gap, Const) for gap in gaps):
        lengths = [linear.add(gap, each.length) for gap, each in zip(gaps, known, strict=True)]
        return Stretch(low, high, _extreme("max", lengths))
    longest, slack = _extreme("max", [each.length for each in known]), 1
    while slack <= _WIDEST_SLACK:
        if proves_less(place, high, linear.add(low, longest, slack)):
            return Stretch(low, high, linear.add(longest, slack))
        slack *= 2
    return None


def capped(stretch: Stretch, end: Expr, place: Place) -> Stretch:
    """With a length that is never negative, and that does not outgrow an axis which stops at `end`."""
    ranges, length, form = place.ranges, stretch.length, Linear.of(stretch.low)
    rises = all(factor > 0 and ranges.is_natural(term) for term, factor in form.terms.items())
    lowest = form.constant if rises else ranges.interval(stretch.low)[0]
    if not isinstance(length, Const) and abs(lowest) <= LARGEST_SIZE and ranges.ceiling(end) == end:
        length = build.op("min", length, linear.sub(end, lowest))
    return replace(stretch, length=length if ranges.is_natural(length) else build.op("max", length, build.ZERO))


def _extreme(name: str, values: Sequence[Expr]) -> Expr:
    return reduce(partial(build.op, name), _distinct(name, values))


def _distinct(name: str, values: Sequence[Expr]) -> list[Expr]:
    """Of the values that differ by a constant, only the min or max."""
    best: dict[Expr, int] = {}
    for form in map(Linear.of, values):
        varying = Linear(dict(sorted(form.terms.items(), key=repr))).expr()
        best[varying] = (min if name == "min" else max)(form.constant, best.get(varying, form.constant))
    return [linear.add(*parts) for parts in best.items()]


class _Sweep:
    def __init__(self, place: Place, loops: Sequence[For]) -> None:
        self._place, self._ranges = place, place.ranges
        self._loops = {loop.var: loop for loop in loops}

    def _is_still(self, expr: Expr) -> bool:
        return is_arithmetic(expr) and not variables(expr) & self._loops.keys()

    def _limit(self, expr: Expr) -> Expr | None:
        """A ceiling in terms of the sizes, for a value that is still and never negative."""
        return self._ranges.ceiling(expr) if self._is_still(expr) and self._ranges.interval(expr)[0] >= 0 else None

    def of(self, index: Expr) -> Stretch | None:
        form = Linear.of(index)
        total = Stretch(Const(form.constant), Const(form.constant), build.ONE)
        for term, factor in form.terms.items():
            part = Stretch(term, term, build.ONE) if self._is_still(term) else self._term(term)
            if part is None:
                return None
            first, last = (part.low, part.high) if factor > 0 else (part.high, part.low)
            total = Stretch(
                linear.add(total.low, linear.mul(first, factor)),
                linear.add(total.high, linear.mul(last, factor)),
                linear.add(total.length, linear.mul(linear.sub(part.length, 1), abs(factor))),
            )
        return total

    def _term(self, term: Expr) -> Stretch | None:
        match term:
            case Var():
                return self._loop_var(self._loops[term])
            case Check(value):
                return self.of(value)
            case Select(_, then, otherwise):
                return hull(self._place, [self.of(then), self.of(otherwise)])
            case Op("min" | "max" as name, (a, b)) if (first := self.of(a)) and (second := self.of(b)):
                low, high = _extreme(name, [first.low, second.low]), _extreme(name, [first.high, second.high])
                return Stretch(low, high, _extreme("max", [first.length, second.length]))
            case Op("mod", (_, divisor)) if limit := self._limit(divisor):
                return Stretch(build.ZERO, linear.sub(divisor, 1), limit)
            case Op("floordiv", (value, divisor)) if self._limit(divisor) and (part := self.of(value)):
                low, high = (build.op("floordiv", end, divisor) for end in (part.low, part.high))
                by = int(divisor.value) if isinstance(divisor, Const) and divisor.value else 1
                return Stretch(low, high, linear.add(linear.ceil_div(linear.sub(part.length, 1), by), 1))
            case Op("mul", args):
                value, scale = sorted(args, key=self._is_still)
                if (limit := self._limit(scale)) and (part := self.of(value)):
                    length = linear.add(linear.mul(linear.sub(part.length, 1), limit), 1)
                    return Stretch(linear.mul(part.low, scale), linear.mul(part.high, scale), length)
        return None

    def _loop_var(self, loop: For) -> Stretch | None:
        first, last = self.of(loop.start), self.of(linear.sub(loop.stop, 1))
        if first is None or last is None:
            return None
        trips = linear.add(linear.sub(last.high, first.low), 1)
        length = self._ranges.ceiling(trips)
        return None if length is None else Stretch(first.low, last.high, length)


@dataclass(frozen=True)
class Slab:
    """The elements of a buffer that have given indices on some of its axes."""

    whole: Buffer
    fixed: Mapping[int, Expr]

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.inside(self.whole.shape)

    def inside(self, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The slab's indices for an element of the buffer."""
        return tuple(index for axis, index in enumerate(indices) if axis not in self.fixed)

    def outside(self, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The buffer's indices for an element of the slab."""
        rest = iter(indices)
        return tuple(self.fixed[axis] if axis in self.fixed else next(rest) for axis in range(len(self.whole.shape)))

    def load(self, indices: tuple[Expr, ...]) -> Load:
        return Load(self.whole, self.outside(indices))


def limits(place: Place, sites: Sequence[Site]) -> tuple[list[Expr], list[Expr]]:
    """Starts and stops, of which any pair makes a range that holds every value of the indices. There may be none."""
    question = Question(place)
    target = question.name("limited")

    def values(index: Expr, path: Path) -> solver.Set:
        instance = Instance(question, path, "site")
        reached = instance.domain(path).intersect(solver.parameter(target).eq_set(instance.value(index)))
        return solver.forget(reached.intersect(question.context()), [*instance.loop_vars.values(), *instance.unknowns])

    hull = solver.decide(lambda: solver.hull(solver.any_of(values(*site) for site in sites)), unknown=None)
    starts: list[Expr] = []
    stops: list[Expr] = []
    narrow = [build.cast(var, INT64) for var in place.program.scalars if var.dtype is INT32]  # they cannot overflow
    known = {question.name(value): value for value in (*place.ranges.intervals, *narrow)}
    farthest = _NEAR_LARGEST_SIZE if place.program.sizes else 2**62
    for factors, constant in hull or ():
        own = factors.pop(target, 0)
        if own and factors.keys() <= known.keys() and abs(constant) < farthest:
            rest = Linear({known[name]: factor for name, factor in factors.items()}, constant)
            limit = linear.ceil_div(linear.sub(0, rest.expr()) if own > 0 else linear.add(rest.expr(), 1), abs(own))
            if not any(map(place.ranges.may_wrap, find(limit, Op))):
                (starts if own > 0 else stops).append(limit)
    return starts, stops


def tightest_range(place: Place, sites: Sequence[Site]) -> tuple[Expr, Expr] | None:
    starts, stops = limits(place, sites)
    return (greatest(place, *starts), least(place, *stops)) if starts and stops else None


@dataclass(frozen=True)
class Map:
    """Every element of a buffer, as a formula of its indices."""

    buffer: Buffer
    loop_vars: tuple[Var, ...]
    value: Expr

    def at(self, indices: Indices) -> Expr:
        return substitute(self.value, dict(zip(self.loop_vars, indices, strict=True)))


def as_map(stmt: Stmt) -> Map | None:
    """Recognises a nest that has one loop for each axis of a buffer, and only stores to it."""
    if not (store := lone_store(stmt)):
        return None
    # An axis of one element has lost its loop.
    axes = [axis for axis in zip(store.indices, store.buffer.shape, strict=True) if axis != (build.ZERO, build.ONE)]
    loops = loops_in((stmt,))
    whole = {(loop.var, loop.stop) for loop in loops if loop.start == build.ZERO}
    loop_vars = tuple(index if isinstance(index, Var) else Var("") for index in store.indices)
    is_map = len(axes) == len(loops) == len(whole) and whole == set(axes)
    return Map(store.buffer, loop_vars, store.value) if is_map else None
