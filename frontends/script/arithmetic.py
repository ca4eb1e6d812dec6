"""Python's operators on numbers: first on those of one type, and then on those whose type depends on the path taken."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

from hybrid.errors import Span
from hybrid.frontends.checks import operate
from hybrid.frontends.script import promotion, unions
from hybrid.frontends.script.integers import (
    GROWN,
    Integers,
    checked_sum,
    fitted,
    provided,
    result_bounds,
    with_low_bits,
    within_int64,
)
from hybrid.frontends.script.promotion import MOST_CONSTANTS, PYTHON_INT, Scalar, ScalarType, common_type, holder, union
from hybrid.frontends.script.values import Refusal
from hybrid.ir import build
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from hybrid.ir.nodes import Cast, Const, Expr, Fault, Op
from hybrid.ir.operators import OPERATORS, Rule
from hybrid.ir.traversal import may_fault, touched

_ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and"}
ZERO_OR_NAN = frozenset(Const(value, FLOAT64) for value in (0.0, math.nan))


class Monomorphic:
    """Promotion, explicit casts and their checks, for numbers that have one type each.

    With `ufunc`, an operator is one of NumPy's functions, which give NumPy's numbers even for Python's.
    """

    def __init__(self, strict: bool, integers: Integers) -> None:
        self._strict, self._integers = strict, integers

    def cast(self, number: Scalar, dtype: DType, span: Span | None, is_checked: bool = False) -> Expr:
        """One of Python's numbers must fit an integer dtype. With `is_checked`, any number must."""
        must_fit = dtype.is_integer and (number.weak or is_checked)
        return fitted(self._integers.bounded(number), dtype, span) if must_fit else number.to(dtype)

    def apply(self, name: str, operands: Sequence[Scalar], span: Span | None, ufunc: bool = False) -> Scalar:
        type_ = self.working_type(name, operands, ufunc)
        if compares_integers(name, operands):
            return Scalar(_compare_integers(name, *operands), type_.weak)
        if (decided := _compared_with_infinity(name, operands)) is not None:
            return Scalar(decided, type_.weak)
        if type_ == PYTHON_INT:
            return self._integers.apply(name, operands, span)
        if type_.dtype is BOOL and name in ("floor", "ceil", "trunc"):
            return Scalar(operands[0].expr)
        if type_.dtype is BOOL:
            name = _ON_BOOLS.get(name, name)
        # In a strict kernel a weak operand first rounds to 16 bits, as it does in NumPy.
        working = FLOAT32 if type_.dtype.is_half else type_.dtype
        args = [build.cast(self.cast(each, type_.dtype, span), working) for each in operands]
        result = operate(name, with_low_bits(name, args, [each.type for each in operands]), span)
        if result.dtype is BOOL or not type_.weak or isinstance(result, Const):
            return Scalar(result if result.dtype is BOOL else build.cast(result, type_.dtype), type_.weak)
        return Scalar.typed(result, replace(type_, constants=_float_results(name, operands)))

    def working_type(self, name: str, operands: Sequence[Scalar], ufunc: bool) -> ScalarType:
        type_ = common_type(*(operand.type for operand in operands))
        row, dtype = OPERATORS[name], type_.dtype
        type_, spelling = ScalarType(dtype) if ufunc else type_, f"`{row.symbol or name}`"
        if row.rule is Rule.COMPARE:
            return type_
        if row.rule is Rule.BITS and dtype.is_float:
            raise Refusal(f"{spelling} needs integers, not {dtype}", "Cast the operands to one integer dtype.")
        negative_power = name == "pow" and type_.weak and (operands[1].constant or 0) < 0
        if (name == "div" or negative_power) and not dtype.is_float:
            return ScalarType(FLOAT64, type_.weak)
        if (row.rule in (Rule.FLOAT, Rule.CLASSIFY) or (ufunc and name == "round")) and not dtype.is_float:
            type_ = promotion.float_type(type_)
            return ScalarType(FLOAT32) if type_.dtype.is_half and not self._strict else type_
        if dtype is BOOL and name not in ("and", "or", "xor", "min", "max"):
            if type_.weak:
                return PYTHON_INT
            if name in ("sub", "neg", "sign"):
                raise Refusal(f"NumPy does not define {spelling} on bools", "Cast an operand with int(...).")
            if name not in ("add", "mul", "invert", "abs", "floor", "ceil", "trunc"):
                return ScalarType(DType.INT8)
        return type_


def _float_results(name: str, operands: Sequence[Scalar]) -> frozenset[Const] | None:
    """The few values that an operator on Python floats can give, where that is known."""
    choices = [operand.type.constants for operand in operands]
    if all(choices) and len(every := list(product(*(each or () for each in choices)))) <= MOST_CONSTANTS:
        results = [operate(name, [build.const(each.value, FLOAT64) for each in choice], None) for choice in every]
        return frozenset(result for result in results if isinstance(result, Const))
    factors = {"mul": choices, "div": choices[:1]}.get(name, ())
    is_zero = any(each and all(c.value == 0 or c.value != c.value for c in each) for each in factors)
    return ZERO_OR_NAN if is_zero else None


def _compared_with_infinity(name: str, operands: Sequence[Scalar]) -> Expr | None:
    """Every integer is less than `math.inf`, so `min(math.inf, x[i])` is an integer."""
    if OPERATORS[name].rule is not Rule.COMPARE:
        return None
    for integer, other in (operands, operands[::-1]):
        if not integer.dtype.is_float and other.constant is not None and math.isinf(other.constant):
            values = (0 if each is integer else other.constant for each in operands)
            return _decided(bool(OPERATORS[name].function(*values)), integer)
    return None


def _decided(outcome: bool, operand: Scalar) -> Expr:
    evaluated = build.op("eq", operand.expr, operand.expr) if may_fault(operand.expr) else build.TRUE
    return evaluated if outcome else build.op("invert", evaluated)


def compares_integers(name: str, operands: Sequence[Scalar]) -> bool:
    return OPERATORS[name].rule is Rule.COMPARE and not any(each.dtype.is_float for each in operands)


def _compare_integers(name: str, a: Scalar, b: Scalar) -> Expr:
    """Exact, whatever the widths and signs."""
    if a.constant is not None and b.constant is not None:
        return Const(bool(OPERATORS[name].function(a.constant, b.constant)), BOOL)
    ends = [end for each in (a, b) for end in (each.dtype.limits if each.constant is None else (each.constant,))]
    for dtype in (a.dtype, b.dtype, DType.INT32, INT64, DType.UINT64):
        if all(map(dtype.holds, ends)):
            return build.op(name, a.to(dtype), b.to(dtype))
    # No dtype holds both, so one side is a negative number or a huge constant for which the outcome is known.
    for operand, other, sign in ((a, b, 1), (b, a, -1)):
        if operand.constant is not None:
            return _decided(bool(OPERATORS[name].function(sign * operand.constant, 0)), other)
    signed, sign = (a, 1) if a.dtype.is_signed else (b, -1)
    negative = build.op("lt", signed.expr, build.const(0, signed.dtype))
    unsigned = build.op(name, a.to(DType.UINT64), b.to(DType.UINT64))
    if OPERATORS[name].function(-sign, 0):
        return build.op("or", negative, unsigned)
    return build.op("and", build.op("invert", negative), unsigned)


_NEVER_ROUND = ("min", "max", "neg", "abs", "sign", "floor", "ceil", "trunc", "round")
_ZEROS = [Scalar.of(zero).type.constants for zero in (0, 0.0, False)]


class Arithmetic:
    def __init__(self, strict: bool, integers: Integers) -> None:
        self.strict, self.integers = strict, integers
        self._single = Monomorphic(strict, integers)

    def value(self, expr: Expr, weak: bool = False) -> Scalar:
        """Unless the kernel is strict, a 16-bit float is float32 from the moment that it is read."""
        return Scalar(build.cast(expr, FLOAT32) if expr.dtype.is_half and not self.strict else expr, weak)

    def cast(self, operand: Scalar, dtype: DType, span: Span | None, is_checked: bool = False) -> Expr:
        """One of Python's numbers must fit an integer dtype. With `is_checked`, any number must."""
        checked = partial(self._single.cast, dtype=dtype, span=span, is_checked=is_checked)
        return unions.converted(operand, dtype, checked)

    def convert(self, operand: Scalar, dtype: DType, span: Span | None, weak: bool = False) -> Scalar:
        """A call of a scalar type. With `weak` that is `bool`, `int` or `float`."""
        operand = self.integers.bounded(operand)
        expr = self.cast(operand, dtype, span, is_checked=weak)
        is_product = isinstance(expr, Op) and dtype.is_float and expr.name in ("mul", "square")
        if is_product or (operand.dtype is FLOAT64 and dtype is FLOAT32 and operand.constant is None):
            # An explicit cast rounds, so it must not vanish into a multiply-add or a wide accumulator.
            expr = Cast(expr, dtype)
        is_same = weak and not operand.cases and operand.type.kind == ScalarType(dtype, weak).kind
        if is_same or (weak and dtype is INT64 and isinstance(operand.constant, int) and operand.dtype is not BOOL):
            return replace(operand, expr=expr) if operand.constant is None else Scalar.of(operand.constant)
        if weak and dtype is INT64 and operand.dtype.is_float and not isinstance(expr, Const):
            return Scalar.typed(expr, replace(PYTHON_INT, bounds=self.integers.interval(expr), came_from=operand.dtype))
        return self.value(expr, weak)

    def exactly(self, value: Scalar, span: Span | None) -> Expr:
        """In the one dtype that a kernel returns it in. An integer that this would change is a fault."""
        dtype = value.dtype

        def checked(number: Scalar) -> Expr:
            if number.dtype.is_float or number.type.is_exact_in(dtype):
                return number.to(dtype)
            if dtype.is_integer:
                return fitted(number, dtype, span, "Return a float, or cast it with np.uint64(...).")
            problem = f"an integer cannot be returned exactly in {dtype}, which the kernel's other paths return"
            fault = Fault(OverflowError, problem, "Return int(...) or float(...) of it.")
            back = Scalar(number.to(dtype)).to(number.dtype)
            is_exact = self._single.apply("eq", [number, Scalar(back)], span).expr
            if number.dtype.is_integer:  # the cast back saturates, which hides a rounding up past the greatest
                end = build.const(2.0 ** (8 * number.dtype.size - number.dtype.holds(-1)), FLOAT64)
                is_exact = build.op("and", is_exact, build.op("lt", build.cast(number.to(dtype), FLOAT64), end))
            return provided(is_exact, number.to(dtype), fault, span)

        return unions.converted(value, dtype, checked)

    def truth(self, operand: Scalar) -> Expr:
        is_plain = operand.constant is not None or operand.dtype is BOOL
        return operand.to(BOOL) if is_plain else self.apply("ne", [operand, Scalar.of(0)]).expr

    def choose(self, condition: Expr, then: Scalar, otherwise: Scalar) -> Scalar:
        if isinstance(condition, Const):
            return then if condition.value else otherwise
        return unions.choose(condition, self.integers.bounded(then), self.integers.bounded(otherwise))

    def extremum(self, name: str, first: Scalar, second: Scalar, span: Span | None) -> Scalar:
        """Python's `min` or `max`, which gives one of its operands as it is: the first, unless the second beats it."""
        first, second = self.integers.bounded(first), self.integers.bounded(second)
        members: list[unions.Member] = []
        for when, (a, b) in unions.pairings([first, second]):
            if a.type.kind == b.type.kind:
                members.append((when, self._single.apply(name, [a, b], span)))
                continue
            beats = self._single.apply("lt" if name == "min" else "gt", [b, a], span).expr
            if b.dtype.is_float:
                beats = build.op("or", beats, self._single.apply("isnan", [b], span).expr)
            members.append((unions.both(when, beats), _clamped(name, b, a)))
            members.append((unions.both(when, build.op("invert", beats)), _clamped(name, a, b)))
        if len(taken := [number for when, number in members if when != build.FALSE]) == 1:
            return taken[0]

        def held(dtype: DType) -> Expr:
            # Which is the greater changes only if a cast wraps, or keeps the digits that Python's comparison drops.
            is_rounded = ScalarType(FLOAT32) in types and not all(t.is_exact_in(FLOAT32) for t in types if t.weak)
            for wide in () if is_rounded and dtype is holder(types) is FLOAT64 else (dtype, holder(types)):
                if all(wide.is_float or each.dtype.is_float or each.is_exact_in(wide) for each in types):
                    return self._single.apply(name, [Scalar(first.to(wide)), Scalar(second.to(wide))], span).to(dtype)
            return unions.among([(when, number.to(dtype)) for when, number in members])

        types = union(first.types + second.types)
        return unions.united(members, held)

    def apply(self, name: str, operands: Sequence[Scalar], span: Span | None = None, ufunc: bool = False) -> Scalar:
        operands = [self.integers.bounded(operand) for operand in operands]
        plain = partial(self._single.apply, name, span=span, ufunc=ufunc)
        if not any(operand.cases for operand in operands):
            return plain(operands)
        if name == "sub" and self._is_fraction(operands):
            return plain([*map(unions.collapsed, operands)])
        if ufunc and not self.strict and any(each.types[-1] == ScalarType(FLOAT32) for each in operands):
            # `np.log(max(x, 1e-7))` is a Python float on one path, not a float64 that would widen all that follows.
            ufunc = not all(t.weak or t.dtype is FLOAT32 for each in operands for t in each.types)
            plain = partial(plain, ufunc=ufunc)
        pairings = unions.pairings(operands)
        types = {self._single.working_type(name, members, ufunc) for _, members in pairings}
        is_exact = any(compares_integers(name, members) for _, members in pairings)
        if len(types) == 1 and not (type_ := types.pop()).weak and not is_exact:
            return plain([Scalar(self.cast(each, type_.dtype, span)) if each.cases else each for each in operands])
        results = [(when, members, within_int64(plain(members), span)) for when, members in pairings]

        def held(dtype: DType) -> Expr:
            shared, others = None, results
            with suppress(Refusal):  # the holder of two integers may be a float
                shared = plain([*map(unions.collapsed, operands)]).to(dtype)
                others = [each for each in results if not self._agrees(name, operands, *each[1:], dtype, ufunc)]
            arms = [(when, result.to(dtype)) for when, _, result in others]
            return unions.among(arms, shared if len(others) < len(results) else None)

        return unions.united([(when, result) for when, _, result in results], held)

    def _is_fraction(self, operands: Sequence[Scalar]) -> bool:
        """For `y - int(y)` after `y = max(y, 0)`, which goes on in the dtype of `y` where that was clamped too.

        It has the same value there. To follow it as a Python number would double every operator after this one.
        """
        number, whole = sorted(operands, key=lambda each: not each.cases)
        *constants, own = number.types
        is_clamped = own == ScalarType(number.dtype) and all(t.weak and t.is_exact_in(number.dtype) for t in constants)
        return is_clamped and whole.type.came_from is number.dtype and not self.strict

    def _agrees(
        self,
        name: str,
        operands: Sequence[Scalar],
        members: Sequence[Scalar],
        result: Scalar,
        dtype: DType,
        ufunc: bool,
    ) -> bool:
        """Whether the operator gives the same in a dtype for these members as it does for the operands' holders."""
        holders, types = [*map(unions.collapsed, operands)], [member.type for member in members]
        own, shared = (self._single.working_type(name, each, ufunc).dtype for each in (members, holders))
        if all(each.constants for each in types):  # few enough values to try them all
            for choice in product(*(each.constants or () for each in types)):
                exact = [Scalar(constant, weak=True) for constant in choice]
                cast = [
                    Scalar(a.to(b.dtype), b.weak) if b.constant is None else a
                    for a, b in zip(exact, holders, strict=True)
                ]
                wanted, found = (self._single.apply(name, each, None, ufunc) for each in (exact, cast))
                if wanted.constant is None or wanted.to(dtype) != found.to(dtype):
                    return False
            return True
        if result.weak and result.type.constants == ZERO_OR_NAN:  # zero times data may overflow float32 to NaN
            return shared.is_float and not any(
                m.dtype.is_float and touched(m.expr) for m in members if not m.type.constants
            )
        held = [(each, operand.dtype) for each, operand in zip(types, operands, strict=True) if operand.cases]
        is_held = all(each.is_exact_in(holder) for each, holder in held)
        if compares_integers(name, members) and compares_integers(name, holders):
            return is_held
        # The same operator in the same dtype, on the same values. Only a Python int's result would be checked.
        if own is shared and own.is_float:
            return all(each.is_exact_in(holder) or holder is own for each, holder in held)
        if own is shared and not result.weak:
            return is_held and all(each.is_exact_in(own) for each, _ in held)
        # Two dtypes agree if both hold the operands, and neither rounds or wraps the result.
        if not (is_held and all(each.is_exact_in(own) and each.is_exact_in(shared) for each in types)):
            return False
        if OPERATORS[name].rule in (Rule.COMPARE, Rule.CLASSIFY) or (own.is_float and name in _NEVER_ROUND):
            return True
        if not own.is_integer or (shared.is_float and name not in ("add", "sub", "mul", *_NEVER_ROUND)):
            return own is shared
        bounds = result.type.bounds if result.weak else result_bounds(name, [each.interval for each in types])
        whole = replace(PYTHON_INT, bounds=bounds)
        is_unchecked = bounds is not None and max(-bounds[0], bounds[1]) <= GROWN
        return is_unchecked and whole.is_exact_in(own) and whole.is_exact_in(shared)

    def add_up(self, name: str, total: Scalar, term: Scalar, is_recurrence: bool, span: Span | None) -> Scalar | None:
        """A step of `total += term` or `total -= term`, if the sum is one that is kept in 64 bits until it is used.

        NumPy gives a sum that starts from a Python int the dtype of its terms, in which bytes soon wrap. And a sum
        whose terms differ in type from one iteration to the next would be no reduction if it followed each.
        """
        total, term = self.integers.bounded(total), self.integers.bounded(term)
        pairings = unions.pairings([total, term])
        kinds = [common_type(a.type, b.type) for _, (a, b) in pairings]
        is_unfinished = any(each.is_total for each in total.types)
        stays_mixed = is_unfinished or any(each.weak and each.constants not in _ZEROS for each in term.types)
        if any(each.dtype.is_float for each in kinds):
            are_several = len({each for each in kinds if not each.weak}) > 1
            is_narrow = ScalarType(FLOAT32) in kinds and all(each.weak or each.dtype.is_float for each in kinds)
            if self.strict or not (is_recurrence and is_narrow and (stays_mixed or are_several) and len(kinds) > 1):
                return None
            wide = FLOAT64
        else:
            strong = {each.dtype for each in kinds if each != PYTHON_INT}
            is_open = is_unfinished or any(each.is_python_int for each in total.types)
            is_large = any(each.weak and max(map(abs, each.interval)) > GROWN for each in total.types + term.types)
            is_small = all(each.is_integer and each.size <= (4 if stays_mixed else 2) for each in strong)
            if is_large or not (is_open and is_small and len(strong) == 1):
                return None
            wide = INT64
        result = build.op(name, total.to(wide), term.to(wide), span=span)

        def member(kind: ScalarType, operands: Sequence[Scalar]) -> Scalar:
            if kind == PYTHON_INT and wide is INT64:
                return self._single.apply(name, operands, span)
            kind = ScalarType(FLOAT64, weak=True) if kind.weak else replace(kind, is_total=kind.dtype is not wide)
            return Scalar.typed(result, kind)

        members = [(when, member(kind, operands)) for kind, (when, operands) in zip(kinds, pairings, strict=True)]
        return unions.united(members, lambda _: result)

    def finished(self, value: Scalar, span: Span | None) -> Scalar:
        """With any sum from `add_up` checked, and in its own dtype."""
        if not any(each.is_total for each in value.types):
            return value

        def finish(number: Scalar, dtype: DType) -> Scalar:
            wide = number.to(FLOAT64 if dtype.is_float else INT64)
            return Scalar(build.cast(wide, dtype) if dtype.is_float else checked_sum(wide, dtype, span))

        members = [
            (when, finish(each, each.type.dtype) if each.type.is_total else each) for when, each in value.members
        ]
        own = next(each.dtype for each in value.types if each.is_total)
        if all((each.is_total and each.dtype is own) or each.is_exact_in(own) for each in value.types):
            return unions.united(members, finish(unions.collapsed(value), own).to)
        return unions.united(members, lambda dtype: unions.among([(when, each.to(dtype)) for when, each in members]))


def _clamped(name: str, winner: Scalar, loser: Scalar) -> Scalar:
    """A Python int that `min` or `max` chooses is bounded by the operand that it beat."""
    if not winner.type.is_python_int or winner.constant is not None or loser.dtype.is_float:
        return winner
    (low, high), (least, most) = winner.type.interval, loser.type.interval
    bounds = (low, max(low, min(high, most))) if name == "min" else (min(high, max(low, least)), high)
    return replace(winner, known=replace(winner.type, bounds=bounds))
