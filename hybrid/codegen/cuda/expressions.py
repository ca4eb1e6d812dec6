"""A thread's expressions and memory accesses.

Indices are numba's int64. One that is known to fit in 32 bits passes through `narrow`, which lets LLVM do the
arithmetic behind it in 32 bits.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hybrid.analysis.ranges import Ranges
from hybrid.codegen import syntax
from hybrid.codegen.cuda.abi import STATUS
from hybrid.codegen.cuda.assumptions import HEADROOM, Assumptions
from hybrid.codegen.cuda.storage import Storage
from hybrid.codegen.forms import ARITHMETIC, COMPARISONS, factors, is_product
from hybrid.codegen.function import Writer, short_name
from hybrid.codegen.syntax import Operand
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT64, INT64, DType
from hybrid.ir.generations import Generation
from hybrid.ir.linear import Linear
from hybrid.ir.traversal import Access, may_fault, touched
from hybrid.transforms.passes.simplify import simplify_expr

_ANY_ZERO = {"min": "least", "max": "greatest"}  # one instruction, which takes -0.0 to be less than 0.0


@dataclass(frozen=True)
class Expressions:
    code: Writer
    ranges: Ranges
    assumptions: Assumptions
    strict: bool
    storage: Storage
    generation: Generation
    lane: ir.Expr  # the thread's place in its warp
    meetings: tuple[int | None, ...] = ()  # the teams that a thread must tell of its fault, innermost first
    known: dict[ir.Expr, ast.expr] = field(default_factory=dict)  # values that have a name, and cannot change

    def nested(self, *loops: ir.For) -> Expressions:
        """For a suite, whose names do not outlive it."""
        return replace(self, ranges=self.ranges.within(*loops) if loops else self.ranges, known=dict(self.known))

    def op(self, name: str, dtype: DType, *args: ast.expr) -> ast.expr:
        return self.code.call("op", (name, dtype), *args, name=f"{name}_{short_name(dtype)}")

    def constant(self, constant: ir.Const) -> ast.expr:
        value, dtype = constant.value, constant.dtype
        if dtype.is_half or not math.isfinite(value) or (dtype.is_integer and abs(value) >= 2**63):
            name = f"{short_name(dtype)}_{value}".replace("-", "minus_")
            return self.code.call("constant", (dtype, repr(value)), name=name)
        literal = syntax.node(float(value) if dtype.is_float else value)
        is_native = dtype in (BOOL, INT64, FLOAT64)
        return literal if is_native else self.code.call("literal", (dtype,), literal, name=short_name(dtype))

    def converted(self, value: ast.expr, source: DType, target: DType) -> ast.expr:
        name = f"{short_name(source)}_to_{short_name(target)}"
        return value if source is target else self.code.call("convert", (source, target), value, name=name)

    def fits(self, index: ir.Expr) -> bool:
        low, high = self.ranges.interval(index)
        return low >= -(2**31) and high < 2**31

    def value(self, expr: ir.Expr) -> ast.expr:
        if self.known and expr in self.known:
            return self.known[expr]
        match expr:
            case ir.Const():
                return self.constant(expr)
            case ir.Var(name):
                return syntax.node(self.code.identifier(name))
            case ir.Load(buffer) if buffer in self.storage.variables:
                return syntax.node(self.variable(expr))
            case ir.Load():
                return self.code.call("load", (), *self.address(expr))
            case ir.Cast(value, dtype):
                return self.converted(self.value(value), value.dtype, dtype)
            case ir.Op(args=args) if args[0].dtype is INT64:
                return self._index(expr)
            case ir.Op(name, args):
                return self.op(name, args[0].dtype, *map(self.value, args))
            case ir.Select():
                return self._select(expr)
            case ir.Check():
                return self._check(expr)
        raise AssertionError(expr)  # the verifier lets a window or a text stand only in a call

    def _index(self, expr: ir.Op) -> ast.expr:
        name, args = expr.name, expr.args
        if name in COMPARISONS:
            return syntax.compare(self.value(args[0]), COMPARISONS[name](), self.value(args[1]))
        if name in ARITHMETIC:
            return self.code.call("narrow", (), self._sum(expr)) if self.fits(expr) else self._sum(expr)
        if name in ("floordiv", "mod") and all(self.ranges.interval(arg)[0] >= 0 for arg in args):
            unsigned = DType.UINT32 if all(map(self.fits, args)) else DType.UINT64
            operands, spelling = map(self.value, args), f"{name}_as_{short_name(unsigned)}"
            return self._remembered(expr, self.code.call("divide", (name, unsigned), *operands, name=spelling))
        return self._remembered(expr, self.op(name, INT64, *map(self.value, args)))

    def _sum(self, expr: ir.Expr) -> ast.expr:
        if not (isinstance(expr, ir.Op) and expr.name in ARITHMETIC) or expr in self.known:
            return self.value(expr)
        a, b = map(self._sum, expr.args)
        if self.ranges.may_wrap(expr):  # numba's own arithmetic assumes that there is no overflow
            return self.op(expr.name, INT64, a, b)
        return syntax.binary(a, ARITHMETIC[expr.name](), b)

    def _remembered(self, expr: ir.Expr, value: ast.expr, wanted: str = "index") -> ast.expr:
        if touched(expr):
            return value
        self.known[expr] = self.code.named(value, wanted)
        return self.known[expr]

    def accumulate(self, op: str, so_far: ast.expr, term: ir.Expr) -> ast.expr:
        """A step of a reduction, which has some freedom unless the program is strict."""
        dtype = term.dtype
        if self.strict or not dtype.is_float:
            return self.op(op, dtype, so_far, self.value(term))
        if op != "add" or not is_product(term):
            return self.op(_ANY_ZERO.get(op, op), dtype, so_far, self.value(term))
        negated, a, b = factors(term, self.code, self.value)
        return self.op("fma", dtype, self.op("neg", dtype, a) if negated else a, b, so_far)

    def combination(self, op: str, dtype: DType, first: ast.expr, second: ast.expr) -> ast.expr:
        """Of two parts of a reduction. It has the same bits in either order, so that two lanes agree on it."""
        # A part of `lesser` or `greater` is never NaN.
        symmetric = _ANY_ZERO | {"lesser": "least", "greater": "greatest"} if dtype.is_float else {}
        return self.op(symmetric.get(op, op), dtype, first, second)

    def _select(self, expr: ir.Select) -> ast.expr:
        code, arms, condition = self.code, (expr.then, expr.otherwise), self.value(expr.condition)
        if not may_fault(arms) and all(buffer in self.storage.variables for buffer in touched(arms)):
            return self.op("select", expr.dtype, condition, *map(self.value, arms))
        name = code.fresh("chosen")
        for arm in code.arms(condition, *arms):
            code.assign(name, self.nested().value(arm))
        return syntax.node(name)

    def _check(self, check: ir.Check) -> ast.expr:
        code, dtype = self.code, check.dtype
        value, *bounds = (code.named(self.value(part)) for part in (check.value, *check.bounds))
        if bounds:
            inside = self.op("ge", dtype, value, bounds[0]), self.op("lt", dtype, value, bounds[1])
            failing = self.op("invert", BOOL, self.op("and", BOOL, *inside))  # so that NaN fails
            self.fail_if(failing, check, self.converted(value, dtype, INT64), self.converted(bounds[1], dtype, INT64))
        else:
            self.fail_if(self.op("eq", dtype, value, self.constant(build.const(0, dtype))), check)
        return self._remembered(check, value)

    def fail_if(self, failing: ast.expr, node: ir.Check | ir.Assert, value: Operand = 0, bound: Operand = 0) -> None:
        code = self.code
        with code.when(failing):
            status, fault = code.identifier(STATUS.name), code.fault_code(node.fault, node.span)
            code.add(code.call("report", (), status, fault, value, bound))
            self.give_up()

    def give_up(self) -> None:
        for lanes in self.meetings:
            self.code.add(self.vote(lanes, True))
        self.code.add(ast.Return(None))

    def vote(self, lanes: int | None, failed: Operand) -> ast.expr:
        """Meets a team or the block, wherever its other threads vote next, and tells whether any has failed."""
        return self.code.call("any_in_team", (lanes,), failed) if lanes else self.code.call("any_in_block", (), failed)

    def variable(self, element: Access) -> str:
        places = (simplify_expr(index, self.ranges) for index in element.indices)
        numbers = (str(at.value) for at in places if isinstance(at, ir.Const))
        return self.code.identifier(" ".join([element.buffer.name, *numbers]))

    def unpack(self, elements: Sequence[Access], values: ast.expr) -> None:
        """Stores a tuple in elements of one of the thread's own buffers."""
        code, are_variables = self.code, elements[0].buffer in self.storage.variables
        names = [self.variable(element) if are_variables else code.fresh("part") for element in elements]
        code.assign(names, values)
        for element, name in () if are_variables else zip(elements, names, strict=True):
            code.add(code.call("store", (), *self.address(element), name))

    def address(self, access: Access) -> tuple[str, ast.expr]:
        """The pointer and the offset. Neighbours differ only by a constant, which an instruction can hold."""
        pointer = self.code.identifier(access.buffer.name)
        offset = Linear.of(linear.offset(access.buffer, access.indices))
        constant = offset.constant if abs(offset.constant) < HEADROOM else 0
        rest = Linear(offset.terms, offset.constant - constant).expr()
        if isinstance(rest, ir.Const):
            return pointer, syntax.node(offset.constant)
        if rest in self.known or not isinstance(rest, ir.Op) or rest.name not in ARITHMETIC:
            return pointer, syntax.plus(self.value(rest), constant)
        # The element is in range, so its offset is small if its buffer is, however large the terms may be.
        is_narrow = self.fits(rest) or self.assumptions.is_small(access.buffer)
        base = self.code.call("narrow", (), self._sum(rest)) if is_narrow else self._sum(rest)
        return pointer, syntax.plus(self._remembered(rest, base, "at"), constant)
