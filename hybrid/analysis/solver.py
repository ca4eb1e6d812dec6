"""Sets of integers over named parameters, and questions about them with a cap on the work."""

from collections.abc import Callable, Collection, Iterable
from functools import cache, lru_cache, reduce
from typing import Any, TypeVar

import islpy as isl

Set = Any
Affine = Any
T = TypeVar("T")

WORK_LIMIT = 2_000_000  # isl's own count of operations, for one question
_SMALL = (1, 2, 4, 8, 64)


@cache
def _context() -> Any:
    return isl.Context()


def decide(question: Callable[[], T], unknown: T) -> T:
    """The answer, or `unknown` if isl runs out of its allowance."""
    _context().set_max_operations(WORK_LIMIT)
    _context().reset_operations()
    try:
        return question()
    except isl.Error:
        return unknown
    finally:
        _context().reset_operations()  # once the allowance is spent, every call of isl fails


@lru_cache(maxsize=4096)
def parameter(name: str) -> Affine:
    return isl.PwAff(f"[{name}] -> {{ [({name})] }}", context=_context())


@lru_cache(maxsize=4096)
def number(value: int) -> Affine:
    return isl.PwAff(f"{{ [({value})] }}", context=_context())


@cache
def _whether(holds: bool) -> Set:
    return number(0).eq_set(number(0 if holds else 1))


def all_of(sets: Iterable[Set]) -> Set:
    return reduce(isl.Set.intersect, sets, _whether(True))


def any_of(sets: Iterable[Set]) -> Set:
    return reduce(isl.Set.union, sets, _whether(False))


def precedes(pairs: Iterable[tuple[Affine, Affine]], or_equal: bool = False) -> Set:
    """Where the first members of the pairs come before the second, in dictionary order."""
    earlier, equal = any_of(()), all_of(())
    for first, second in pairs:
        earlier = earlier.union(equal.intersect(first.lt_set(second)))
        equal = equal.intersect(first.eq_set(second))
    return earlier.union(equal) if or_equal else earlier


def forget(solutions: Set, names: Collection[str]) -> Set:
    """The values of the other parameters for which some value of these solves the set."""
    for position in reversed(range(solutions.dim(isl.dim_type.param))):
        if solutions.get_dim_name(isl.dim_type.param, position) in names:
            solutions = solutions.project_out(isl.dim_type.param, position, 1)
    return solutions


def keep(solutions: Set, names: Collection[str]) -> Set:
    """Forgets every parameter but these."""
    return forget(solutions, set(solutions.get_var_names(isl.dim_type.param)) - set(names))


def hull(solutions: Set) -> list[tuple[dict[str, int], int]]:
    """Sums that are not negative for any solution. Each has a factor for some parameters, and a constant."""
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
    point = next(
        (small for box in boxes if not (small := solutions.intersect(box)).is_empty()), solutions
    ).sample_point()
    positions = [point.get_space().find_dim_by_name(isl.dim_type.param, name) for name in names]
    return tuple(point.get_coordinate_val(isl.dim_type.param, position).to_python() for position in positions)


def choose(taken: Set, then: Affine, otherwise: Affine) -> Affine:
    return then.intersect_params(taken).union_add(otherwise.intersect_params(taken.complement()))
