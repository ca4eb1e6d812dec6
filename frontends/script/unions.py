"""Numbers whose type depends on the path taken, as that of `x[i] if x[i] > 0 else 200` does.

Python applies an operator in whichever type the number has. So does this: it is worked out for each case, and once
more on the cases' common holder. Only a case that could tell the two apart is tested for as the kernel runs, so
`total = 0.0` before a loop over float32 costs nothing.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

from hybrid.frontends.script.promotion import Case, Scalar, ScalarType, holder, union
from hybrid.ir import build
from hybrid.ir.dtypes import INT64, DType
from hybrid.ir.nodes import Expr

Member = tuple[Expr, Scalar]  # a condition, and a number of one type


@dataclass(frozen=True)
class Flag:
    """Whether a number is of this kind."""

    kind: Hashable


Form = DType | Flag  # what one buffer holds of a number: its value cast to a dtype, or a flag


def in_form(value: Scalar, form: Form) -> Expr:
    if isinstance(form, Flag):
        return next((when for when, member in value.members if member.type.kind == form.kind), build.FALSE)
    return value.to(form)


def from_parts(types: Sequence[ScalarType], load: Callable[[Form, bool], Expr]) -> Scalar:
    """The number that has been stored in several forms. `load` is also told whether a form is the main one."""
    dtype = holder(types)
    expr = load(dtype, True)
    if len(types) == 1:
        is_huge = not types[0].is_exact_in(dtype)
        return Scalar.typed(types[0].constant if types[0].constant and is_huge else expr, types[0])
    flags = [load(Flag(each.kind), False) for each in types[:-1]]
    flags.append(build.all_of(build.op("invert", flag) for flag in flags))
    inexact = [each for each in types if not (each.constant or each.is_exact_in(dtype))]
    wanted = (holder([each]) for each in types if each in inexact or not each.weak)
    casts = {each: load(each, False) for each in dict.fromkeys(wanted) if each is not dtype}
    cases = (
        Case(flag, each, casts.get(holder([each])) if each in inexact else None)
        for flag, each in zip(flags, types, strict=True)
    )
    return Scalar(expr, all(each.weak for each in types), cases=tuple(cases), casts=tuple(casts.values()))


def both(first: Expr, second: Expr) -> Expr:
    """The second is evaluated only if the first holds."""
    return (
        first if second == build.TRUE else second if second == build.FALSE else build.select(first, second, build.FALSE)
    )


def _either(first: Expr, second: Expr) -> Expr:
    return build.select(first, build.TRUE, second)


def pairings(operands: Sequence[Scalar]) -> list[tuple[Expr, list[Scalar]]]:
    """Each choice of a member for every operand, after its condition."""
    choices = product(*(operand.members for operand in operands))
    return [(reduce(both, (when for when, _ in choice)), [member for _, member in choice]) for choice in choices]


def among(options: Sequence[tuple[Expr, Expr]], otherwise: Expr | None = None) -> Expr:
    """The value whose condition holds. Unless there is an `otherwise`, one of them is sure to."""
    result = otherwise or options[-1][1]
    for when, value in reversed(options if otherwise else options[:-1]):
        result = result if value == result else build.select(when, value, result)
    return result


def united(members: Sequence[Member], held: Callable[[DType], Expr]) -> Scalar:
    """The number that is one of these. `held` gives it in a dtype."""
    members = [member for member in members if member[0] != build.FALSE]
    types = union(number.type for _, number in members)
    expr = held(holder(types))
    if len(types) == 1:
        return Scalar.typed(expr, types[0])
    cases = []
    for type_ in types:
        own = [(when, number.expr) for when, number in members if number.type.kind == type_.kind]
        is_plain = type_.constant or type_.is_exact_in(expr.dtype)
        cases.append(Case(reduce(_either, (when for when, _ in own)), type_, None if is_plain else among(own)))
    return Scalar(expr, all(each.weak for each in types), cases=tuple(cases))


def choose(condition: Expr, then: Scalar, otherwise: Scalar) -> Scalar:
    arms = (condition, then), (build.op("invert", condition), otherwise)
    members = [(both(taken, when), member) for taken, arm in arms for when, member in arm.members]
    return united(members, lambda dtype: build.select(condition, then.to(dtype), otherwise.to(dtype)))


def collapsed(value: Scalar) -> Scalar:
    """As one of its holder's type."""
    if not value.cases:
        return value
    is_weak = value.weak and value.dtype is not DType.UINT64
    ends = [end for each in value.types for end in each.interval] if is_weak and value.dtype is INT64 else []
    return Scalar.typed(value.expr, ScalarType(value.dtype, is_weak, bounds=(min(ends), max(ends)) if ends else None))


def converted(value: Scalar, dtype: DType, checked: Callable[[Scalar], Expr]) -> Expr:
    """Cast. `checked` casts a number of one type, with any check that this type needs."""
    if not value.cases:
        return checked(value)
    members = [(when, checked(member), member) for when, member in value.members]
    special = [(when, expr) for when, expr, member in members if expr != member.to(dtype)]
    if not special:
        return value.to(dtype)
    is_held = all(each.is_exact_in(value.dtype) for each in value.types)
    if is_held and all(expr != member.to(dtype) or member.type.is_exact_in(dtype) for _, expr, member in members):
        return checked(Scalar(value.expr, weak=True))  # one check serves all, with no test of the case
    return among(special, None if len(special) == len(members) else value.to(dtype))
