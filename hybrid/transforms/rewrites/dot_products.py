"""The rewrites that take a sum of products of narrow numbers several terms at a time, as dot-product instructions do.

One for integers wants its operands in particular ranges. A factor is moved into its range by a constant, and what
that, or the user's own zero point, adds to the result is a multiple of the other factor's plain sum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.contractions import half_factors
from hybrid.analysis.places import Place, band, loops_on, nested
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, INT32, INT64, DType
from hybrid.ir.operators import DOT_PRODUCTS
from hybrid.ir.rebuilding import Names, clone, substitute
from hybrid.ir.traversal import (
    bounds_of,
    find,
    is_arithmetic,
    loops_in,
    may_fault,
    statements,
    touched,
    unstable,
    variables,
    written,
)
from hybrid.transforms.rewrites.step import Step, replace_loop
from hybrid.transforms.rewrites.versioning import VersionOnOperands

_TERMS = {name: INT32.size // first.size for name, (first, _) in DOT_PRODUCTS.items() if first.is_integer}  # in a word


@dataclass(frozen=True)
class _Factor:
    """`raw + shift`, where `raw` has a small dtype and `shift` is the same in every term."""

    raw: ir.Expr
    shift: ir.Expr | None = None

    @property
    def largest(self) -> int:
        return int(max(map(abs, self.raw.dtype.limits)))

    def offset(self, wanted: DType) -> int:
        """What has to be taken from `raw` to bring it into a dtype's range."""
        (low, high), (lowest, highest) = self.raw.dtype.limits, wanted.limits
        return int(0 if lowest <= low and high <= highest else low - lowest)


def _factor(expr: ir.Expr, terms: set[ir.Var]) -> _Factor | None:
    match expr:
        case ir.Cast(raw, wide) if raw.dtype.is_integer and raw.dtype.size <= 2 and raw.dtype.size < wide.size:
            return _Factor(raw) if wide.is_signed else None
        case ir.Op("add" | "sub" as name, (left, right)) if not variables(right) & terms:
            factor, shift = _factor(left, terms), right if name == "add" else build.op("neg", right)
        case ir.Op("add", (shift, right)) if not variables(shift) & terms:
            factor = _factor(right, terms)
        case _:
            return None
    return replace(factor, shift=shift) if factor and factor.shift is None else None


def small_factors(update: ir.Update, terms: set[ir.Var]) -> tuple[_Factor, _Factor] | None:
    """For an update that adds the product of two small integers, those two."""
    total, product = update.buffer.dtype, update.value
    if isinstance(product, ir.Cast):
        product = product.value
    if not (update.op == "add" and total in (INT32, INT64) and isinstance(product, ir.Op) and product.name == "mul"):
        return None
    first, second = (_factor(arg, terms) for arg in product.args)
    if not (first and second and product.dtype.is_integer):
        return None
    # The sum wraps only at its own width, so a narrower product must be one that cannot.
    fits = not (first.shift or second.shift) and first.largest * second.largest <= product.dtype.limits[1]
    return (first, second) if fits or product.dtype.size >= total.size else None


@dataclass(frozen=True)
class GroupTerms(Step):
    """In this nest, the perfect nest at `reduction` takes `size` iterations of its loop `along` in one operation.

    With shifts s and t, and offsets o and p, a term is
        (a + s)(b + t) = (a - o)(b - p) + (t + p) a + (s + o) b + s t - o p
    of which the instruction sums the first part. The plain sums of a and b are made ahead of the nest.
    """

    reduction: str
    along: str
    size: int
    operators: tuple[str, ...] = tuple(_TERMS)  # to choose from: the one that needs the fewest offsets
    summary = "take the terms of {along} {size} at a time, as dot products"

    def rewrite(self, program: ir.Program, nest: ir.For, outside: Place) -> ir.Program:
        first, place = self.editable(program, self.reduction)
        loops, free = band(first), loops_on(place.path[len(outside.path) :])
        along = next((loop for loop in loops if loop.name == self.along), None)
        operators = [name for name in self.operators if _TERMS.get(name) == self.size]
        if along is None or free[:1] != [nest] or not operators:
            raise self.refusal("the nest has no such reduction", nest)
        update, test, factors = self._parts(nest, loops, along)
        self._require_room(place.within(*loops), loops, along, update.buffer.dtype, factors)

        orders = [(name, pair) for name in operators for pair in (factors, factors[::-1])]
        ways = [(name, pair, [*map(_Factor.offset, pair, DOT_PRODUCTS[name])]) for name, pair in orders]
        operator, factors, offsets = min(ways, key=lambda way: sum(map(bool, way[2])))
        names, total = Names(program), update.buffer.dtype
        dots = ir.Buffer(names.fresh(f"{update.buffer.name}_dots"), INT32)
        words = [_word_less(by, each.raw, self.size, along, place) for each, by in zip(factors, offsets, strict=True)]
        term = ir.Update(dots, (), build.op(operator, *words), "add", span=update.span)
        groups = replace(along, start=build.ZERO, stop=linear.ceil_div(linear.extent(along), self.size))
        body = (term if test is None else ir.If(test, (term,)),)
        reduction = nested([groups if loop is along else loop for loop in loops], body)

        shifts = [build.cast(factor.shift or build.ZERO, total) for factor in factors]
        zero, ahead, value = build.const(0, total), ir.Block(), build.cast(ir.Load(dots), total)
        for factor, other_shift, other_offset in zip(factors, shifts[::-1], offsets[::-1], strict=True):
            if (weight := build.op("add", other_shift, build.const(other_offset, total))) != zero:
                summing, plain_sum = self._sums(factor.raw, total, free, loops, outside, names)
                ahead, value = ahead + summing, build.op("add", value, build.op("mul", weight, plain_sum))
        count = linear.product(build.op("max", linear.extent(loop), build.ZERO) for loop in loops)
        if ahead and (test or variables(count) & {loop.var for loop in loops}):
            raise self.refusal("a factor has to be moved, and not every term is taken", nest)
        if (each := build.op("sub", build.op("mul", *shifts), build.const(math.prod(offsets), total))) != zero:
            value = build.op("add", value, build.op("mul", build.cast(count, total), each))

        # The result and the shifts are now reached even where there are no terms.
        exposed = [replace(update, value=shift) for shift in shifts]
        if not (stays_in_range(place, exposed) and stays_in_range(outside, ahead)):
            raise self.refusal("its accesses are only safe where they stand", nest)
        start, finish = ir.Store(dots, (), build.const(0, INT32)), replace(update, value=value)
        grouped = replace_loop(program, self.reduction, ir.Allocate(dots), start, *reduction, finish)
        grouped = replace_loop(grouped, self.loop, *ahead, self.find(grouped, self.loop)[0])
        self.require_written(grouped, [finish, *statements(ahead)], nest)
        return grouped

    def _require_room(
        self, inside: Place, loops: list[ir.For], along: ir.For, total: DType, factors: Sequence[_Factor]
    ) -> None:
        """Neither the count of groups may overflow, nor the 32-bit parts of a wider sum."""
        self.require_countable(along, inside, ir.Op("add", (along.stop, ir.Const(self.size)), INT64))
        most_terms = math.prod(max(0, inside.ranges.interval(linear.extent(loop))[1]) for loop in loops)
        if total is INT64 and most_terms * (2 * max(factor.largest for factor in factors)) ** 2 > INT32.limits[1]:
            raise self.refusal("the sum may not fit in 32 bits", along)

    def _parts(
        self, nest: ir.For, loops: list[ir.For], along: ir.For
    ) -> tuple[ir.Update, ir.Expr | None, tuple[_Factor, _Factor]]:
        """The reduction's one update, the test that it stands under, and its factors."""
        terms, test = {loop.var for loop in loops}, None
        body, bounds = loops[-1].body, bounds_of(loops)
        if len(body) == 1 and isinstance(body[0], ir.If) and not body[0].otherwise and is_arithmetic(body[0].condition):
            test, body = body[0].condition, body[0].then
        if len(body) != 1 or not isinstance(update := body[0], ir.Update) or variables(update.indices) & terms:
            raise self.refusal("it is not one sum into one element", nest)
        factors = small_factors(update, terms)
        if not factors or max(factor.raw.dtype.size for factor in factors) * self.size > INT32.size:
            raise self.refusal("its terms are not products of integers that are small enough", nest)
        if may_fault(update) or touched((update.value, *update.indices, *bounds)) & written((nest,)):
            raise self.refusal("it can fault, or the nest changes its operands", nest)
        if along.var in variables([*bounds, test or build.TRUE]):
            raise self.refusal(f"{along.name} decides which other terms are taken", nest)
        return update, test, factors

    def _sums(
        self, raw: ir.Expr, dtype: DType, free: list[ir.For], terms: list[ir.For], place: Place, names: Names
    ) -> tuple[ir.Block, ir.Expr]:
        """The nest that sums a factor ahead of time, and the element that has the sum for an iteration of `free`."""
        axes = [loop for loop in free if loop.var in variables(raw)]
        bounds = bounds_of(axes + terms)
        if variables(bounds) & {loop.var for loop in free} or touched(bounds):
            raise self.refusal("a factor has to be moved, and its loops are no rectangle", terms[0])
        shape = tuple(self.most_trips(axis, place) for axis in axes)
        name = "_".join([*(load.buffer.name for load in find(raw, ir.Load)[:1]), "sums"])
        sums = ir.Buffer(names.fresh(name), INT32, shape)
        element = ir.Load(sums, tuple(linear.sub(axis.var, axis.start) for axis in axes))
        summing = nested(terms, (ir.Update(sums, element.indices, ir.Cast(raw, INT32), "add"),))
        body = nested(axes, (ir.Store(sums, element.indices, build.const(0, INT32)), *summing))
        return (ir.Allocate(sums), *clone(body, names)), build.cast(element, dtype)


def _word(raw: ir.Expr, size: int, along: ir.For, place: Place, padding: int = 0) -> ir.Expr:
    """One group of a factor's values, side by side in 32 bits. Past the loop's end they are `padding`."""
    bits, parts, is_whole = 32 // size, [], place.ranges.tails(along, size) == set()
    for number in range(size):
        at = linear.add(along.start, linear.mul(along.var, size), number)
        part: ir.Expr = ir.Cast(substitute(raw, {along.var: at}), INT32)
        if number and not is_whole:
            part = ir.Select(build.op("lt", at, along.stop), part, build.const(padding, INT32))
        part = build.op("and", part, build.const(2**bits - 1, INT32))
        parts.append(build.op("lshift", part, build.const(bits * number, INT32)) if number else part)
    return reduce(partial(build.op, "or"), parts)


def _word_less(offset: int, raw: ir.Expr, size: int, along: ir.For, place: Place) -> ir.Expr:
    """An offset is half of the range, so taking it away turns the highest bit of each value over."""
    word, bits = _word(raw, size, along, place, offset), 32 // size
    highest_bits = sum(1 << (bits * number + bits - 1) for number in range(size))
    return build.op("xor", word, build.const(highest_bits, INT32)) if offset else word


def bfloat_factors(loop: ir.For) -> tuple[ir.Load, ir.Load] | None:
    """For a loop that only adds products of two bfloat16 tensors' elements to one float32, those two."""
    match half_factors(loop.body), loop.body:
        case (ir.Load() as a, ir.Load() as b), (ir.Update() as update,) if a.dtype is DType.BFLOAT16:
            return None if loop.var in variables(update.indices) or may_fault(update) else (a, b)
    return None


@dataclass(frozen=True)
class PairTerms(VersionOnOperands):
    """In the first copy of the nest, its loop `along` takes two products of bfloat16 numbers in one operation.

        for k in range(n):            dots = -0.0
            y += a[k] * b[k]          for k in range(ceil(n / 2)):
                                          dots += dot_bfloats(a[2 * k : 2 * k + 2], b[2 * k : 2 * k + 2])
                                      y += dots

    The instruction takes subnormal operands and sums for zero. But if no factor but zero is under 2**-56, each is a
    multiple of 2**-63. Every product and sum is then a multiple of 2**-126, and so is never subnormal.
    """

    along: str
    summary = "look for tiny numbers before {loop}, and take the terms of {along} in pairs, as dot products"

    def rewrite(self, program: ir.Program, nest: ir.For, outside: Place) -> ir.Program:
        names = self.require_new(program, self.careful)
        along, place = self.editable(program, self.along)
        factors, update = bfloat_factors(along), along.body[0]
        if not (factors and isinstance(update, ir.Update) and along in loops_in(nest.body)):
            raise self.refusal("the nest has no such sum of bfloat16 products", nest)
        if program.strict:
            raise self.refusal("strict=True keeps the order of its terms", nest)
        if touched(factors) & unstable((nest,)):
            raise self.refusal("the nest changes its operands", nest)
        self.require_countable(along, place, ir.Op("add", (along.stop, ir.Const(2)), INT64))
        dots = ir.Buffer(names.fresh(f"{update.buffer.name}_dots"), FLOAT32)
        paddings = zip(factors, (0, 1 << 15), strict=True)  # whose product is -0.0
        words = [_word(build.op("to_bits", factor), 2, along, place, padding) for factor, padding in paddings]
        term = ir.Update(dots, (), build.op("dot_bfloats", *words), "add", span=update.span)
        pairs = replace(along, start=build.ZERO, stop=linear.ceil_div(linear.extent(along), 2), body=(term,))
        start, finish = ir.Store(dots, (), build.identity("add", FLOAT32)), replace(update, value=ir.Load(dots))
        if not stays_in_range(place, [finish]):  # which is now reached even where there are no terms
            raise self.refusal("its accesses are only safe where they stand", nest)
        paired = replace_loop(program, self.along, ir.Allocate(dots), start, pairs, finish)
        self.require_written(paired, [finish], nest)
        tensors = {factor.buffer for factor in factors}
        return self._versioned(program, nest, self.find(paired, self.loop)[0], tensors, _is_tiny, names)


def _is_tiny(value: ir.Expr) -> ir.Expr:
    zero, least = (build.const(bound, FLOAT32) for bound in (0.0, 2.0**-56))
    return build.op("and", build.op("ne", value, zero), build.op("lt", build.op("abs", value), least))
