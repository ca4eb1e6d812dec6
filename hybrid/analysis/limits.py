"""How far indices reach over the executions of a nest, in terms of the sizes and the counters around it."""

from collections.abc import Sequence

from hybrid.analysis import solver
from hybrid.analysis.affine import Instance, Question
from hybrid.analysis.bounds import greatest, least
from hybrid.analysis.places import Path, Place
from hybrid.ir import linear
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Expr, Op
from hybrid.ir.traversal import find

Site = tuple[Expr, Path]  # an index, and the way to it from a place


def limits(place: Place, sites: Sequence[Site]) -> tuple[list[Expr], list[Expr]]:
    """Starts and stops, of which any pair makes a range that holds every value of the indices. There may be none."""
    question = Question(place)
    target = question.name("limited")

    def values(index: Expr, path: Path) -> solver.Set:
        instance = Instance(question, path, "site")
        reached = instance.domain(path).intersect(solver.parameter(target).eq_set(instance.value(index)))
        return solver.forget(reached.intersect(question.context()), [*instance.counters.values(), *instance.unknowns])

    hull = solver.decide(lambda: solver.hull(solver.any_of(values(*site) for site in sites)), unknown=None)
    starts: list[Expr] = []
    stops: list[Expr] = []
    known = {question.name(var): var for var in place.ranges.intervals}
    for factors, constant in hull or ():
        own = factors.pop(target, 0)
        if own and factors.keys() <= known.keys() and abs(constant) < 2**62:
            rest = Linear({known[name]: factor for name, factor in factors.items()}, constant)
            limit = linear.ceil_div(linear.sub(0, rest.expr()) if own > 0 else linear.add(rest.expr(), 1), abs(own))
            if not any(map(place.ranges.may_wrap, find(limit, Op))):
                (starts if own > 0 else stops).append(limit)
    return starts, stops


def tightest_range(place: Place, sites: Sequence[Site]) -> tuple[Expr, Expr] | None:
    starts, stops = limits(place, sites)
    return (greatest(place, *starts), least(place, *stops)) if starts and stops else None
