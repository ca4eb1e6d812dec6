"""Brings a sum of products to the one form that a register tile, or a tensor core, takes without a test."""

import math
from dataclasses import dataclass, replace
from functools import partial

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.contractions import Term
from hybrid.analysis.places import Place, band, loops_on, nested
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, INT32, DType
from hybrid.ir.operators import may_reorder
from hybrid.ir.rebuilding import Names, clone, replace_each
from hybrid.ir.traversal import bounds_of, is_arithmetic, may_fault, statements, variables, vars_of
from hybrid.transforms.rewrites.step import Step, replace_loop


@dataclass(frozen=True)
class PlainSum(Step):
    """A perfect nest adds its products to `part`, from zero. A term that fails its tests has a zero for one factor.

        for k in range(n):                  part = 0
            if k <= i:                      for k in range(n): part += (a[i, k] if k <= i else 0) * b[k, j]
                s -= a[i, k] * b[k, j]      if isnan(part): part = the sum as it was written
                                            s -= part

    Zero times an infinity is NaN, which no later term undoes. So a part that is not NaN is right.
    With `for_tensor_cores`, the factors and the part take those dtypes of `matrix_factors` that give the same sum.
    """

    part: str
    for_tensor_cores: bool = False
    summary = "add up the products of {loop} in {part}, with zeros for those that are skipped"

    def rewrite(self, program: ir.Program, nest: ir.For, place: Place) -> ir.Program:
        names, loops = self.require_new(program, self.part), band(nest)
        term = Term.of(loops[-1].body)
        if not term or variables(term.update.indices) & vars_of(loops) or not is_arithmetic(term.update.indices):
            raise self.refusal("it is not a sum of products in one element", nest)
        if may_fault(nest):
            raise self.refusal("it can fault", nest)
        if not may_reorder(term.update.buffer.dtype, program.strict):
            raise self.refusal("strict=True keeps the order of its terms", nest)
        if not is_arithmetic(bounds_of(loops)):
            raise self.refusal("data decides its length", nest)
        of_terms = [test for test in term.tests if variables(test) & vars_of(loops)]
        is_wanted = build.all_of(test for test in term.tests if test not in of_terms)
        value = self._product(term, _masked(term.factors, of_terms, [*loops_on(place.path), *loops]), loops, place)
        part = ir.Buffer(self.part, value.dtype)
        plain = nested(loops, (ir.Update(part, (), value, "add", span=term.update.span),))
        result, checking = part, ir.Block()
        if of_terms and part.dtype.is_float:
            careful = replace(term.update, value=self._product(term, term.factors, loops, place))
            result, checking = _recomputed(part, nested(loops, (ir.If(build.all_of(of_terms), (careful,)),)), names)
        total = build.cast(ir.Load(result), term.update.buffer.dtype)
        finish = replace(term.update, value=build.op("neg", total) if term.is_negated else total)
        ending = (finish,) if is_wanted == build.TRUE else (ir.If(is_wanted, (finish,)),)
        summed = replace_loop(program, self.loop, *_started(part), *plain, *checking, *ending)
        exposed = (*(plain if term.tests else ()), *(ending if finish.indices else ()))
        if not stays_in_range(place, exposed):
            raise self.refusal("its accesses are only safe under its tests", nest)
        self.require_written(summed, list(statements(exposed)), nest)
        return summed

    def _product(self, term: Term, factors: list[ir.Expr], loops: list[ir.For], place: Place) -> ir.Expr:
        if not self.for_tensor_cores:
            product = build.op("mul", *(build.cast(factor, term.product.dtype) for factor in factors))
            return build.cast(product, term.update.buffer.dtype)
        if not (dtypes := term.matrix_dtypes(most_terms(loops, place))):
            raise self.refusal("tensor cores would not give the same sum", loops[0])
        total: DType = FLOAT32 if dtypes[0].is_float else INT32
        return build.op("mul", *(ir.Cast(build.cast(*pair), total) for pair in zip(factors, dtypes, strict=True)))


def most_terms(loops: list[ir.For], place: Place) -> float:
    ranges = place.ranges.within(*loops)
    if not all(map(ranges.can_count, loops)):
        return math.inf
    return math.prod(max(0, ranges.interval(linear.extent(loop))[1]) for loop in loops)


def _masked(factors: list[ir.Expr], tests: list[ir.Expr], around: list[ir.For]) -> list[ir.Expr]:
    """Each test goes to the factor that has its variables, those of the inner loops above all."""

    def lacks(test: ir.Expr, at: int) -> list[bool]:
        return [loop.var in variables(test) - variables(factors[at]) for loop in reversed(around)]

    owners = [min(range(len(factors)), key=partial(lacks, test)) for test in tests]
    own = ([test for test, owner in zip(tests, owners, strict=True) if owner == at] for at in range(len(factors)))
    return [
        build.select(build.all_of(mask), each, build.const(0, each.dtype))
        for each, mask in zip(factors, own, strict=True)
    ]


def _started(scalar: ir.Buffer) -> ir.Block:
    return ir.Allocate(scalar), ir.Store(scalar, (), build.identity("add", scalar.dtype))


def _recomputed(part: ir.Buffer, careful: ir.Block, names: Names) -> tuple[ir.Buffer, ir.Block]:
    """A scalar that holds the part, or where that is NaN what the careful nest adds up, and the statements for that."""
    result = replace(part, name=names.fresh(f"{part.name}_checked"))
    allocation, start = _started(result)
    again = clone(replace_each(careful, ir.Update, lambda update: replace(update, buffer=result, indices=())), names)
    is_number = build.op("invert", build.op("isnan", ir.Load(result)))
    return result, (
        allocation,
        ir.Store(result, (), ir.Load(part)),
        ir.If(is_number, (), (start, *again), is_likely=True),
    )
