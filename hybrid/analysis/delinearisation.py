"""Which loop variables can be read back from the element that an access touches.

This needs no isl, and it sees through what isl cannot: `i * n + j`, and `f // n` beside `f % n`, for any `n`.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from hybrid.analysis.bounds import proves_less
from hybrid.analysis.places import Guard, Path, Place, loops_on
from hybrid.ir import build, linear
from hybrid.ir.dtypes import INT64
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Block, Check, Const, Expr, For, Op, Var
from hybrid.ir.rebuilding import transform
from hybrid.ir.traversal import Access, conjuncts, reach, touched, variables

_PARTNERS = {"floordiv": "mod", "mod": "floordiv"}


def delinearised_vars(place: Place, loops: Sequence[For], sites: Sequence[tuple[Access, Path]]) -> set[Var]:
    """The loop variables of `loops` that must be equal whenever two of these accesses touch one element."""
    distinct = {(reach(access), *map(id, path)): (reach(access), path) for access, path in sites}
    common: set[tuple[Var, Hashable]] | None = None
    for indices, path in distinct.values():
        known = _Delineariser(place, (*loops, *path))
        for axis, index in enumerate(indices):
            known.learn(index, axis)
        found = {(loop.var, recipe) for loop in loops for recipe in known.recipes.get(loop.var, ())}
        common = found if common is None else common & found
        if not common:
            break
    return {loop_var for loop_var, _ in common or ()}


def with_unit_step(place: Place, loop: For) -> For | None:
    """For `range(a, b, step)` with a run-time step: a loop that goes through every offset from `a` that it could.

    A frontend counts `n` up to `-((a - b) // step)`, and uses `a + n * step`. A step of zero gives no iterations, so
    each has an offset `n * step` of its own. Hence they are independent if those of the new loop are.
    """
    form = Linear.of(loop.stop)
    match loop.start, form.constant, list(form.terms.items()):
        case Const(0), 0, [(Op("floordiv", (gap, step)), -1)] if max(map(abs, place.ranges.interval(gap))) < 2**62:
            pass
        case _:
            return None
    products = {Op("mul", args, INT64) for args in ((loop.var, step), (step, loop.var))}

    def with_offset(offset: Expr) -> Block:
        return transform(loop.body, lambda node: offset if isinstance(node, Op) and node in products else node)

    if loop.var in variables(with_offset(build.ZERO)):
        return None
    start, stop = build.op("min", linear.sub(1, gap), build.ZERO), build.op("max", linear.sub(0, gap), build.ONE)
    return replace(loop, start=start, stop=stop, body=with_offset(loop.var))


class _Delineariser:
    """A recipe stands for a function of the element. Equal recipes give equal values."""

    def __init__(self, place: Place, path: Path) -> None:
        self._place, self._path = place, path
        self._moving = {loop.var for loop in loops_on(path)}
        self.recipes: dict[Expr, list[Hashable]] = {}

    def _is_still(self, expr: Expr) -> bool:
        return not (touched(expr) or variables(expr) & self._moving)

    def learn(self, value: Expr, recipe: Hashable) -> None:
        form = Linear.of(value)
        moving = {term: factor for term, factor in form.terms.items() if factor and not self._is_still(term)}
        recipe = recipe, form.constant, frozenset(item for item in form.terms.items() if item[0] not in moving)
        if all(map(touched, moving)):
            return
        (term, factor), *others = moving.items()
        if not others and abs(factor) == 1:
            self._learn_term(term, (recipe, factor))
            if not self._scaled(term):
                return
        if self._place.ranges.within(*loops_on(self._path)).overflows(Linear(moving).expr()):
            return
        for radix, high, low in self._digits(moving):
            if radix != build.ONE and self._is_below(low, radix):
                self.learn(high, (recipe, "//", radix))
                self.learn(low, (recipe, "%", radix))
                return

    def _learn_term(self, term: Expr, recipe: Hashable) -> None:
        self.recipes.setdefault(term, []).append(recipe)
        match term:
            case Check(value):
                self.learn(value, recipe)
            case Op("floordiv" | "mod" as name, (value, divisor), dtype) if self._is_still(divisor):
                for other in self.recipes.get(Op(_PARTNERS[name], term.args, dtype), ()):
                    self.learn(value, (*((recipe, other) if name == "mod" else (other, recipe)), divisor))

    def _digits(self, terms: dict[Expr, int]) -> Iterator[tuple[Expr, Expr, Expr]]:
        """The ways to write the sum as `radix * high + low`."""
        scaled = {term: self._scaled(term) for term in terms}
        for scale in dict.fromkeys(pair[0] for pair in scaled.values() if pair):
            high = {term: pair[1] for term, pair in scaled.items() if pair and pair[0] == scale}
            unit = min(abs(terms[term]) for term in high)
            if all(terms[term] % unit == 0 for term in high):
                count = linear.add(*(linear.mul(value, terms[term] // unit) for term, value in high.items()))
                yield linear.mul(scale, unit), count, Linear({t: k for t, k in terms.items() if t not in high}).expr()
        for unit in sorted({abs(factor) for factor in terms.values()}, reverse=True):
            count = Linear({term: factor // unit for term, factor in terms.items() if factor % unit == 0}).expr()
            yield Const(unit), count, Linear({term: factor for term, factor in terms.items() if factor % unit}).expr()

    def _scaled(self, term: Expr) -> tuple[Expr, Expr] | None:
        if isinstance(term, Op) and term.name == "mul":
            value, scale = sorted(term.args, key=self._is_still)
            return (scale, value) if self._is_still(scale) else None
        return None

    def _is_below(self, value: Expr, limit: Expr) -> bool:
        """Whether `0 <= value < limit`."""
        ranges = self._place.ranges.within(*loops_on(self._path))
        if not ranges.is_natural(value):
            return False
        if ranges.interval(value)[1] < ranges.interval(limit)[0]:
            return True
        match value:
            case Op("mod", (_, divisor)) if divisor == limit:
                return True
            case Op("floordiv", (whole, divisor)):
                counts = (limit, build.op("max", limit, build.ZERO))
                if any(self._is_below(whole, linear.mul(count, divisor)) for count in counts):
                    return True
        if touched(value):  # data may have changed since it was tested
            return False
        excess = linear.sub(value, limit)
        gaps = (linear.sub(excess, known) for known in self._negatives() if not ranges.overflows(known))
        if any(isinstance(gap, Const) and gap.value <= 0 for gap in gaps):
            return True
        return not isinstance(limit, Const) and proves_less(self._place.within(*self._path), value, limit)

    def _negatives(self) -> Iterator[Expr]:
        """Values that are below zero on this path."""
        tests: list[Expr] = []
        for frame in self._path:
            if isinstance(frame, Guard) and frame.condition and frame.holds:
                tests += conjuncts(frame.condition)
        yield from filter(None, map(linear.as_negative, tests))
        # A whole tile's loop stops at a constant, under the test that its old stop has that value.
        equals = [test.args for test in tests if isinstance(test, Op) and test.name == "eq"]
        for loop in loops_on(self._path):
            for stop in (loop.stop, *(a for a, b in equals if b == loop.stop)):
                yield from (linear.sub(loop.var, limit) for limit in linear.minimands(stop))
