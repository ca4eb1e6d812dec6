"""Index arithmetic in a normal form: a constant, plus a multiple of each term that is not itself a sum."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial, reduce

from hybrid.ir import build
from hybrid.ir.dtypes import INT64
from hybrid.ir.nodes import Buffer, Const, Expr, For, Op, Var, remembered
from hybrid.ir.traversal import may_fault, touched, variables


@dataclass(slots=True)
class Linear:
    terms: dict[Expr, int]
    constant: int = 0

    @staticmethod
    def of(expr: Expr | int) -> Linear:
        terms: dict[Expr, int] = {}
        return Linear(terms, _collect(expr, 1, terms))

    def __add__(self, other: Linear) -> Linear:
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Linear(terms, self.constant + other.constant)._pruned()

    def scaled(self, by: int) -> Linear:
        return Linear({term: factor * by for term, factor in self.terms.items()}, self.constant * by)._pruned()

    def _pruned(self) -> Linear:
        return Linear({term: k for term, k in self.terms.items() if k or may_fault(term)}, self.constant)

    def recombined(self) -> Linear:
        """With `n * (x // n) + x % n` put back together as `x`."""
        for term, factor in self.terms.items():
            match term:
                case Op("mod", (whole, Const(int(n)) as divisor)) if n > 0 and factor:
                    quotient = Op("floordiv", (whole, divisor), INT64)
                    if self.terms.get(quotient) == n * factor:
                        rest = {t: k for t, k in self.terms.items() if t not in (term, quotient)}
                        return (Linear(rest, self.constant) + Linear.of(whole).scaled(factor)).recombined()
        return self

    def expr(self) -> Expr:
        total: Expr | None = None
        for term, factor in sorted(self.terms.items(), key=lambda item: item[1] < 0):
            subtracts = total is not None and factor < 0
            size = -factor if subtracts else factor
            part = term if size == 1 else Op("mul", (build.const(size), term), INT64)
            total = part if total is None else Op("sub" if subtracts else "add", (total, part), INT64)
        if total is None:
            return build.const(self.constant)
        if self.constant:
            return Op("add" if self.constant > 0 else "sub", (total, build.const(abs(self.constant))), INT64)
        return total


def _collect(expr: Expr | int, factor: int, terms: dict[Expr, int]) -> int:
    """Adds a multiple of an expression's terms to these, and gives that multiple of its constant."""
    if isinstance(expr, int):
        return factor * expr
    if isinstance(expr, Const):
        return factor * int(expr.value)
    if isinstance(expr, Op) and expr.name in ("add", "sub", "neg", "mul"):
        first, last = expr.args[0], expr.args[-1]
        if expr.name == "neg":
            return _collect(first, -factor, terms)
        if expr.name != "mul":
            return _collect(first, factor, terms) + _collect(last, factor if expr.name == "add" else -factor, terms)
        for scale, scaled in ((first, last), (last, first)):
            if not (form := Linear.of(scale)).terms:
                return _collect(scaled, factor * form.constant, terms)
    total = terms[expr] = terms.get(expr, 0) + factor
    if not (total or may_fault(expr)):  # a term that cancels must still be evaluated if it can fault
        del terms[expr]
    return 0


def add(*parts: Expr | int) -> Expr:
    terms: dict[Expr, int] = {}
    return Linear(terms, sum(_collect(part, 1, terms) for part in parts)).recombined().expr()


def sub(a: Expr | int, b: Expr | int) -> Expr:
    terms: dict[Expr, int] = {}
    return Linear(terms, _collect(a, 1, terms) + _collect(b, -1, terms)).expr()


def mul(a: Expr | int, b: Expr | int) -> Expr:
    return Linear.of(Op("mul", (add(a), add(b)), INT64)).expr()


def product(factors: Iterable[Expr | int]) -> Expr:
    return reduce(mul, factors, add(1))


def ceil_div(a: Expr, divisor: Expr | int) -> Expr:
    """For a divisor that is positive."""
    return a if (by := add(divisor)) == build.ONE else build.op("floordiv", add(a, by, -1), by)


@remembered
def extent(loop: For) -> Expr:
    """The number of iterations, or something negative where there are none."""
    return sub(loop.stop, loop.start)


def distance(start: Expr, stop: Expr) -> Expr:
    """`stop - start`, taken inside a minimum so that common terms cancel. Neither may be near to overflowing."""
    return reduce(partial(build.op, "min"), (sub(limit, start) for limit in minimands(stop)))


def minimands(expr: Expr) -> list[Expr]:
    """The values of which this is the least."""
    return arguments("min", expr)


def whole_length(loop: For) -> Const | None:
    """For a loop that stops at `min(constant, ...)`, the constant."""
    limits = minimands(loop.stop)
    constants = [limit for limit in limits if isinstance(limit, Const)]
    return constants[0] if len(constants) == 1 < len(limits) and not touched(loop.stop) else None


def arguments(name: str, expr: Expr) -> list[Expr]:
    """The values that an associative operator combines into this."""
    if isinstance(expr, Op) and expr.name == name:
        return [part for arg in expr.args for part in arguments(name, arg)]
    return [expr]


def as_negative(test: Expr) -> Expr | None:
    """A value that is below zero exactly where an ordering of two indices holds, unless it overflows."""
    match test:
        case Op("lt" | "le" as name, (a, b)) | Op("gt" | "ge" as name, (b, a)) if a.dtype is INT64:
            return add(sub(a, b), -1 if name in ("le", "ge") else 0)
    return None


def strides(buffer: Buffer) -> tuple[Expr, ...]:
    if buffer.strides is not None:
        return buffer.strides
    return _dense_strides(buffer.shape)


@lru_cache(maxsize=256)
def _dense_strides(shape: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def plainly_differ(first: Iterable[Expr], second: Iterable[Expr]) -> bool:
    """Whether two accesses have different constants on some axis. Unrolled loops make many such pairs."""
    pairs = zip(first, second, strict=False)
    return any(isinstance(a, Const) and isinstance(b, Const) and a.value != b.value for a, b in pairs)


def monomial(expr: Expr) -> tuple[int, Counter[Expr]]:
    """A product's constant and its other factors, which are the same however it is bracketed."""
    factors = arguments("mul", expr)
    constant = math.prod(int(each.value) for each in factors if isinstance(each, Const))
    return constant, Counter(each for each in factors if not isinstance(each, Const))


def offset(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    """Where an element lies, in elements from the buffer's first."""
    # Equal nodes may stand for different lines, which matters only to one that can fault.
    return _offset(buffer, indices) if may_fault(indices) else _known_offset(buffer, tuple(indices))


def _offset(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    axes = list(zip(indices, buffer.shape, strides(buffer), strict=True))
    for axis in reversed(range(1, len(axes))) if buffer.strides is None else ():
        (row, rows, _), (column, length, stride) = axes[axis - 1 : axis + 1]
        if flat := _unravelled(row, rows, column, length):
            axes[axis - 1 : axis + 1] = [(flat, mul(rows, length), stride)]
    return add(*(mul(index, stride) for index, _, stride in axes))


_known_offset = lru_cache(maxsize=1024)(_offset)


def _unravelled(row: Expr, rows: Expr, column: Expr, length: Expr) -> Expr | None:
    """The one index that two are the digits of: `x[f // n, f % n]` steps through memory as `f` does."""

    def is_quotient(part: Expr, whole: Expr) -> bool:
        match part:
            case Op("floordiv", (dividend, divisor)):
                return dividend == whole and monomial(divisor) == monomial(length)
        return False

    match row, column:
        case _, Op("mod", (whole, n)) if monomial(n) != monomial(length) or may_fault(whole):
            return None
        case _, Op("mod", (whole, _)) if is_quotient(row, whole):
            return whole
        case Op("mod", (part, n)), Op("mod", (whole, _)) if is_quotient(part, whole) and monomial(n) == monomial(rows):
            return Op("mod", (whole, mul(rows, length)), INT64)
    return None


def slope(expr: Expr, var: Var) -> Expr | None:
    """By how much an index grows when `var` grows by one, if that is the same for every value of `var`."""
    parts: list[Expr | int] = []
    for term, factor in Linear.of(expr).terms.items():
        if term == var:
            parts.append(factor)
        elif var in variables(term):
            if not (isinstance(term, Op) and term.name == "mul"):
                return None
            varying, fixed = sorted(term.args, key=lambda arg: var not in variables(arg))
            inner = None if var in variables(fixed) else slope(varying, var)
            if inner is None:
                return None
            parts.append(mul(mul(inner, fixed), factor))
    return add(*parts)


def solved(index: Expr, var: Var, target: Expr) -> tuple[Expr, Expr] | None:
    """The value of `var` for which the index is the target, and a remainder that must be zero for there to be one."""
    match step := slope(index, var):
        case Const(-1 | 1):
            return mul(sub(target, sub(index, mul(var, step))), step), build.ZERO
        case Const(n) if n > 1:
            multiple = sub(target, sub(index, mul(var, step)))
            return build.op("floordiv", multiple, step), build.op("mod", multiple, step)
    return None


def extreme(name: str, values: Iterable[Expr]) -> Expr:
    """Their min or max, with each part once."""
    return reduce(partial(build.op, name), dict.fromkeys(part for each in values for part in arguments(name, each)))
