"""Sets of integers over named parameters, and questions about them with a cap on the work.

Passes and planners ask the same things again and again, so each operation is remembered by its operands' identity.
The cap is on each operation too, which keeps an answer from depending on what was asked before.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cache, lru_cache, reduce
from typing import Any, TypeVar

import islpy as isl

Set = Any
Affine = Any
T = TypeVar("T")

WORK_LIMIT = 2_000_000  # isl's own count of steps, for one operation
_SMALL = (1, 2, 4, 8, 64)


class _Value:
    """A set or an affine function, with those of isl's methods that are listed below."""

    __slots__ = ("raw",)

    def __init__(self, raw: Any) -> None:
        self.raw = raw


@cache
def _context() -> Any:
    return isl.Context()


@lru_cache(maxsize=16384)
def _outcome(limit: int, function: Callable[..., Any], *operands: Any) -> Any:
    _context().set_max_operations(limit)
    _context().reset_operations()
    try:
        result = function(*[each.raw if isinstance(each, _Value) else each for each in operands])
    except isl.Error:
        return None
    return _Value(result) if isinstance(result, (isl.Set, isl.PwAff)) else result


def _operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of isl's own objects."""

    def apply(*operands: Any) -> Any:
        if (result := _outcome(WORK_LIMIT, function, *operands)) is None:
            raise isl.Error("too much work")
        return result

    return apply


_SET_METHODS = "intersect union subtract complement coalesce is_empty n_basic_set"
_AFFINE_METHODS = "add sub mul div neg floor min max n_piece intersect_params union_add"
_COMPARISONS = " eq_set ne_set lt_set le_set gt_set ge_set"
for _kind, _names in ((isl.Set, _SET_METHODS), (isl.PwAff, _AFFINE_METHODS + _COMPARISONS)):
    for _name in _names.split():
        setattr(_Value, _name, _operation(getattr(_kind, _name)))


def decide(question: Callable[[], T], unknown: T) -> T:
    """The answer, or `unknown` if isl runs out of its allowance."""
    try:
        return question()
    except isl.Error:
        return unknown


_parsed = _operation(lambda text: isl.PwAff(text, context=_context()))


@lru_cache(maxsize=4096)
def parameter(name: str) -> Affine:
    return _parsed(f"[{name}] -> {{ [({name})] }}")


@lru_cache(maxsize=4096)
def number(value: int) -> Affine:
    return _parsed(f"{{ [({value})] }}")


@cache
def _whether(holds: bool) -> Set:
    return number(0).eq_set(number(0 if holds else 1))


def all_of(sets: Iterable[Set]) -> Set:
    return reduce(lambda a, b: a.intersect(b), sets, _whether(True))


def any_of(sets: Iterable[Set]) -> Set:
    return reduce(lambda a, b: a.union(b), sets, _whether(False))


def precedes(pairs: Iterable[tuple[Affine, Affine]], or_equal: bool = False) -> Set:
    """Where the first members of the pairs come before the second, in dictionary order."""
    earlier, equal = any_of(()), all_of(())
    for first, second in pairs:
        earlier = earlier.union(equal.intersect(first.lt_set(second)))
        equal = equal.intersect(first.eq_set(second))
    return earlier.union(equal) if or_equal else earlier


def forget(solutions: Set, names: Collection[str]) -> Set:
    """The values of the other parameters for which some value of these solves the set."""
    return _projected(solutions, frozenset(names), False) if names else solutions


def keep(solutions: Set, names: Collection[str]) -> Set:
    """Forgets every parameter but these."""
    return _projected(solutions, frozenset(names), True)


@_operation
def _projected(solutions: Any, names: frozenset[str], are_kept: bool) -> Any:
    for position in reversed(range(solutions.dim(isl.dim_type.param))):
        if (solutions.get_dim_name(isl.dim_type.param, position) in names) != are_kept:
            solutions = solutions.project_out(isl.dim_type.param, position, 1)
    return solutions


def hull(solutions: Set) -> list[tuple[dict[str, int], int]]:
    """Sums that are not negative for any solution. Each has a factor for some parameters, and a constant."""
    return [(dict(factors), constant) for factors, constant in _hull(solutions)]


@_operation
def _hull(solutions: Any) -> list[tuple[dict[str, int], int]]:
    found = []
    for constraint in solutions.coalesce().remove_divs().simple_hull().remove_divs().get_constraints():
        factors = {name: value.to_python() for name, value in constraint.get_coefficients_by_name().items()}
        constant = factors.pop(1, 0)
        for sign in (1, -1) if constraint.is_equality() else (1,):
            found.append(({name: sign * factor for name, factor in factors.items()}, sign * constant))
    return found


def example(solutions: Set, names: Iterable[str]) -> tuple[int, ...]:
    """Values of the named parameters in one solution: small ones, if there are any."""
    names = list(names)
    values = [parameter(name) for name in names]
    boxes = (all_of(v.ge_set(number(0)).intersect(v.le_set(number(most))) for v in values) for most in _SMALL)
    small = next((small for box in boxes if not (small := solutions.intersect(box)).is_empty()), solutions)
    return tuple(_sample(small, *names))


@_operation
def _sample(solutions: Any, *names: str) -> tuple[int, ...]:
    point = solutions.sample_point()
    positions = [point.get_space().find_dim_by_name(isl.dim_type.param, name) for name in names]
    return tuple(point.get_coordinate_val(isl.dim_type.param, position).to_python() for position in positions)


def choose(taken: Set, then: Affine, otherwise: Affine) -> Affine:
    return then.intersect_params(taken).union_add(otherwise.intersect_params(taken.complement()))
