"""Turns indices and conditions into isl constraints.

Every counter, size and unknown value is a named isl parameter, so sets from different statements combine by name.
Whatever is not affine becomes a fresh unknown. That can only add solutions, and it clears `exact`.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cache, lru_cache, reduce
from itertools import count
from typing import Any, TypeVar

import islpy as isl

from hybrid.analysis.places import Guard, Path, Place
from hybrid.analysis.ranges import LARGEST_SIZE, SMALLEST_SIZE
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.nodes import Break, Cast, Check, Const, Expr, For, Op, Select, Var
from hybrid.ir.traversal import jumps, touched, variables

Set = Any
Affine = Any
T = TypeVar("T")

_WORK_LIMIT = 2_000_000  # isl's own count of operations, for one question
_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


@cache
def _context() -> Any:
    context = isl.Context()
    context.set_max_operations(_WORK_LIMIT)
    return context


def decide(question: Callable[[], T], unknown: T) -> T:
    """The answer, or `unknown` if isl runs out of its allowance."""
    _context().reset_operations()
    try:
        return question()
    except isl.Error:
        return unknown


@lru_cache(maxsize=4096)
def parameter(name: str) -> Affine:
    return isl.PwAff(f"[{name}] -> {{ [({name})] }}", context=_context())


@lru_cache(maxsize=4096)
def number(value: int) -> Affine:
    return isl.PwAff(f"{{ [({value})] }}", context=_context())


def all_of(sets: Iterable[Set]) -> Set:
    return reduce(isl.Set.intersect, sets, number(0).eq_set(number(0)))


def any_of(sets: Iterable[Set]) -> Set:
    return reduce(isl.Set.union, sets, number(0).ne_set(number(0)))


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


def example(solutions: Set, names: Iterable[str]) -> tuple[int, ...]:
    """Values of the named parameters in one solution."""
    point = solutions.sample_point()
    positions = [solutions.find_dim_by_name(isl.dim_type.param, name) for name in names]
    return tuple(point.get_coordinate_val(isl.dim_type.param, position).to_python() for position in positions)


class Question:
    """Names the parameters of one question about code at `place`, whose own loops are held fixed."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._names: dict[object, str] = {}
        self._unknowns = count()

    def name(self, key: object) -> str:
        return self._names.setdefault(key, f"p{len(self._names)}")

    def unknown(self) -> str:
        return f"u{next(self._unknowns)}"

    def context(self) -> Set:
        sizes = [parameter(self.name(size)) for size, _ in self.place.program.sizes]
        limits = [size.ge_set(number(SMALLEST_SIZE)).intersect(size.le_set(number(LARGEST_SIZE))) for size in sizes]
        return all_of([*limits, Instance(self, (), "").domain(self.place.path)])

    def cell(self, rank: int) -> list[Affine]:
        return [parameter(self.name(("cell", axis))) for axis in range(rank)]


class Instance:
    """One execution of a node at the end of `path`. Instances with the same label share their counters."""

    def __init__(self, question: Question, path: Path, label: str) -> None:
        self._question = question
        loops = [frame for frame in path if isinstance(frame, For)]
        self._ranges = question.place.ranges.within(*loops)
        self.counters = {loop.var: question.name((loop.var, label)) for loop in loops}
        self.unknowns: list[str] = []
        self.exact = True

    def counter(self, loop: For) -> Affine:
        return self.value(loop.var)

    def domain(self, path: Path) -> Set:
        return all_of(map(self.frame, path))

    def frame(self, frame: For | Guard) -> Set:
        if isinstance(frame, Guard):
            return self.truth(frame.condition, frame.holds)
        if any(isinstance(jump, Break) for jump in jumps(frame.body)):
            self.exact = False
        counter = self.counter(frame)
        return self._compare("ge", counter, frame.start).intersect(self._compare("lt", counter, frame.stop))

    def touches(self, indices: tuple[Expr, ...]) -> Set:
        """Where the indices name the question's cell."""
        cell = self._question.cell(len(indices))
        return all_of(axis.eq_set(self.value(index)) for axis, index in zip(cell, indices, strict=True))

    def _compare(self, name: str, left: Affine, right: Expr) -> Set:
        # One convex set for the usual `counter < min(a, b)`, where isl's own min would split it in two.
        if isinstance(right, Op) and (name, right.name) in (("lt", "min"), ("ge", "max")):
            return all_of(self._compare(name, left, arg) for arg in right.args)
        return getattr(left, f"{name}_set")(self.value(right))

    def truth(self, condition: Expr | None, holds: bool = True) -> Set:
        match condition:
            case Const(value):
                return all_of(()) if value == holds else any_of(())
            case Op("invert", (inner,)):
                return self.truth(inner, not holds)
            case Op("and" | "or" as name, args):
                combine = all_of if holds == (name == "and") else any_of
                return combine(self.truth(arg, holds) for arg in args)
            case Select(test, then, otherwise):
                arms = ((True, then), (False, otherwise))
                return any_of(self.truth(test, taken).intersect(self.truth(arm, holds)) for taken, arm in arms)
            case Op(name, (a, b)) if name in _OPPOSITE and a.dtype is INT64:
                return self._compare(name if holds else _OPPOSITE[name], self.value(a), b)
        self.exact = False
        return all_of(())

    def value(self, expr: Expr) -> Affine:
        match expr:
            case Const(value):
                return number(int(value))
            case Var():
                return parameter(self.counters.get(expr) or self._question.name(expr))
            case Check(value):
                return self.value(value)
            case Op(name, args) if not self._ranges.may_wrap(expr):
                if (result := self._arithmetic(name, args)) is not None:
                    return result
            case Select(condition, then, otherwise):
                was_exact, self.exact = self.exact, True
                taken = self.truth(condition)
                decidable, self.exact = self.exact, was_exact
                if decidable:
                    return self._choose(taken, self.value(then), self.value(otherwise))
            case Cast(value) if value.dtype is BOOL:
                return self.value(Select(value, Const(1), Const(0)))
        if not touched(expr) and not variables(expr) & self.counters.keys():
            return parameter(self._question.name(expr))  # unknown, but the same for every instance
        self.exact = False
        self.unknowns.append(self._question.unknown())
        return parameter(self.unknowns[-1])

    def _arithmetic(self, name: str, args: tuple[Expr, ...]) -> Affine | None:
        match name, args:
            case "add" | "sub" | "min" | "max", (a, b):
                return getattr(self.value(a), name)(self.value(b))
            case "mul", (a, b) if isinstance(a, Const) or isinstance(b, Const):
                return self.value(a).mul(self.value(b))
            case "floordiv", (a, Const(divisor) as b) if divisor:
                return self.value(a).div(self.value(b)).floor()
            case "mod", (a, Const(divisor) as b) if divisor:
                whole, by = self.value(a), self.value(b)
                return whole.sub(whole.div(by).floor().mul(by))
            case "neg", (a,):
                return self.value(a).neg()
            case "abs", (a,):
                inner = self.value(a)
                return inner.max(inner.neg())
            case "wrap", (a, b):
                index = self.value(a)
                return self._choose(index.lt_set(number(0)), index.add(self.value(b)), index)
        return None

    @staticmethod
    def _choose(taken: Set, then: Affine, otherwise: Affine) -> Affine:
        return then.intersect_params(taken).union_add(otherwise.intersect_params(taken.complement()))
