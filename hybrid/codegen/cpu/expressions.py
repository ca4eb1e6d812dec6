"""Expressions, for one iteration or for a vector of them.

An expression that is the same in every lane stays a scalar. The intrinsics broadcast it where it meets a vector.
"""

from __future__ import annotations

import ast
from collections import Counter
from dataclasses import dataclass, field, replace

from hybrid.analysis.ranges import Ranges
from hybrid.codegen import syntax
from hybrid.codegen.cpu.function import FunctionBuilder
from hybrid.codegen.cpu.idioms import FEWEST_COLUMNS, column_runs, strided_loads, threshold, upcoming, word_in_memory
from hybrid.codegen.cpu.lanes import Accesses, Lanes
from hybrid.codegen.forms import ARITHMETIC, COMPARISONS, factors, is_product, unconditional_loads
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.operators import DOT_PRODUCTS
from hybrid.ir.traversal import find, may_fault, substitute, touched

_WIDEST_TRANSPOSE = 16


@dataclass(frozen=True)
class Expressions:
    code: FunctionBuilder
    program: ir.Program
    ranges: Ranges
    lanes: Lanes | None = None
    loaded: dict[ir.Expr, ast.expr] = field(default_factory=dict)  # values that already have a name
    multipliers_idle: bool = False  # this is the term of a reduction, and it has no product

    @property
    def accesses(self) -> Accesses:
        return Accesses(self.code, self.lanes, self.value)

    def varies(self, expr: ir.Expr | tuple[ir.Expr, ...]) -> bool:
        return self.lanes is not None and self.lanes.varying.affects(expr)

    def where(self, condition: ast.expr) -> Expressions:
        """With only the lanes for which a varying condition holds."""
        assert self.lanes
        return replace(self, lanes=self.lanes.where(self.code, condition))

    def any_active(self) -> tuple[ast.expr, Expressions]:
        """The test that some lane is active, and this with the knowledge that it has passed."""
        assert self.lanes and self.lanes.mask
        return self.code.call("any", (), self.lanes.mask), replace(self, lanes=replace(self.lanes, may_be_empty=False))

    def reads_memory(self, expr: ir.Expr) -> bool:
        return any(not ir.in_register(self.program, buffer) for buffer in touched(expr))

    def sharing_loads(self, expr: ir.Expr) -> Expressions:
        """Names the loads that `expr` always makes more than once."""
        always, counts = unconditional_loads(expr), Counter(find(expr, ir.Load))
        shared = replace(self, loaded=dict(self.loaded))
        for load in reversed(always):
            if load.indices and load not in shared.loaded and counts[load] > 1:
                shared.loaded[load] = self.code.named(shared.value(load), f"{load.buffer.name}_value")
        return shared

    def value(self, expr: ir.Expr) -> ast.expr:
        code, lanes = self.code, self.lanes
        if isinstance(expr, ir.Load) and expr in self.loaded:
            return self.loaded[expr]
        if lanes and lanes.may_be_empty and not self.varies(expr) and (self.reads_memory(expr) or may_fault(expr)):
            # This is only known to be safe if some iteration gets here.
            code.assign(name := code.fresh("t"), code.constant(build.const(0, expr.dtype)))
            test, certain = self.any_active()
            with code.when(test):
                code.assign(name, certain.value(expr))
            return syntax.node(name)
        match expr:
            case ir.Const():
                return code.constant(expr)
            case ir.Var() if lanes and expr == lanes.varying.var:
                return code.call("count", (lanes.width,), self.value(lanes.first))
            case ir.Var(name):
                return syntax.node(code.identifier(name))
            case ir.Load(buffer) if ir.in_register(self.program, buffer):
                return syntax.node(code.identifier(buffer.name))
            case ir.Load():
                address = self.accesses.address(expr)
                if lanes and address.step == build.ONE and (later := upcoming(self.program, expr, lanes.varying)):
                    self.accesses.prefetch(later)
                return self.accesses.load(expr, address)
            case ir.Cast(value, dtype):
                width = lanes.width if lanes and self.varies(value) else 1
                return self.value(value) if value.dtype is dtype else code.convert(self.value(value), dtype, width)
            case ir.Op(name, args):
                return self._operation(expr, name, args)
            case ir.Select():
                return self._select(expr)
            case ir.Check():
                checked, *bounds = self._checked_parts(expr)
                self._check(expr, checked, *bounds)
                return checked
        raise AssertionError(expr)  # the verifier lets a window or a text stand only in a call

    def _operation(self, expr: ir.Op, name: str, args: tuple[ir.Expr, ...]) -> ast.expr:
        if args[0].dtype is INT64 and (name in ARITHMETIC or name in COMPARISONS) and not self.varies(expr):
            a, b = map(self.value, args)
            if name in COMPARISONS:
                return syntax.compare(a, COMPARISONS[name](), b)
            # numba's own arithmetic assumes that there is no overflow.
            return self.code.op(name, a, b) if self.ranges.may_wrap(expr) else syntax.binary(a, ARITHMETIC[name](), b)
        if special := self._leading_lanes(expr) or self._wrapped_index(expr) or self._words(expr):
            return special
        if name in ("add", "sub") and self.multipliers_idle and expr.dtype.is_float and self.varies(expr):
            addend = args[1] if name == "add" else build.op("neg", args[1])
            return self.code.op("add_by_multiplier", self.value(addend), self.value(args[0]))
        return self.code.op(name, *map(self.value, args))

    def _leading_lanes(self, test: ir.Op) -> ast.expr | None:
        if (lanes := self.lanes) is None or test.name not in COMPARISONS:
            return None
        if not (found := threshold(test, lanes.varying.var, lanes.first, self.ranges)):
            return None
        count = build.op("min", build.op("max", found[0], build.ZERO), ir.Const(lanes.width))
        mask = self.code.call("first", (lanes.width,), self.value(count))
        return mask if found[1] else self.code.op("invert", mask)

    def _checked_parts(self, check: ir.Check) -> list[ast.expr]:
        return [self.code.named(self.like(check, part)) for part in (check.value, *check.bounds)]

    def _wrapped_index(self, expr: ir.Op) -> ast.expr | None:
        """One comparison lets through the usual index, which neither wraps nor faults. All lanes must share it."""
        check, extent = expr.args[0], expr.args[-1]
        if expr.name != "wrap" or not isinstance(check, ir.Check) or check.bounds[1:] != (extent,):
            return None
        if self.varies(check) or not self.ranges.interval(check.bounds[0])[1] <= 0 <= self.ranges.interval(extent)[0]:
            return None
        code, (value, low, high) = self.code, self._checked_parts(check)
        code.assign(index := code.fresh("index"), value)
        with code.when(code.call("outside", (), index, high)):
            self._check(check, syntax.node(index), low, high)
            code.assign(index, code.op("add", index, high))
        return syntax.node(index)

    def _check(self, check: ir.Check, value: ast.expr, *bounds: ast.expr) -> None:
        code = self.code
        if bounds and check.dtype.is_float:  # NaN fails too
            inside = code.op("and", code.op("ge", value, bounds[0]), code.op("lt", value, bounds[1]))
            failing = code.op("invert", inside)
        elif bounds:
            failing = code.op("or", code.op("lt", value, bounds[0]), code.op("ge", value, bounds[1]))
        else:
            failing = code.op("eq", value, code.constant(build.const(0, check.dtype)))
        self.fail_where(failing, check, *([value, bounds[1]] if bounds else []))

    def fail_where(self, failing: ast.expr, node: ir.Check | ir.Assert, *numbers: ast.expr) -> None:
        """Ends the kernel with a fault. In a vector, the first active lane that fails gives the numbers."""
        code, lanes = self.code, self.lanes
        if lanes and (lanes.may_be_empty or lanes.varying.affects(node)):
            failed = lanes.where(code, failing).mask
            assert failed
            failing = code.call("any", (), failed)
            numbers = tuple(code.call("first_where", (), failed, number) for number in numbers)
        with code.when(failing):
            code.fail(node.fault, node.span, *numbers)

    def _words(self, expr: ir.Op) -> ast.expr | None:
        lowest = word_in_memory(expr) if expr.name == "or" and self.varies(expr) else None
        return self.accesses.load_words(lowest) if lowest else None

    def accumulate(self, op: str, so_far: ast.expr, term: ir.Expr) -> ast.expr:
        """`op(so_far, term)`, as one multiply-add where that is allowed."""
        if op == "add" and isinstance(term, ir.Op) and term.name in DOT_PRODUCTS:
            return self.code.op(f"add_{term.name}", *map(self.value, term.args), so_far)
        if op != "add" or self.program.strict or not is_product(term):
            is_idle = self.lanes and term.dtype.is_float and not any(map(is_product, find(term, ir.Op)))
            value = (replace(self, multipliers_idle=True) if is_idle else self).value(term)
            # An extremum tests its first operand for NaN, which for the term need not wait for the terms before.
            is_extremum = op in ("min", "max") and not self.program.strict
            return self.code.op(op, value, so_far) if is_extremum else self.code.op(op, so_far, value)
        negated, a, b = factors(term, self.code, self.value)
        return self.code.op("fma", self.code.op("neg", a) if negated else a, b, so_far)

    def _select(self, expr: ir.Select) -> ast.expr:
        code, arms = self.code, (expr.then, expr.otherwise)
        condition = self.value(expr.condition)
        guarded = [self._needs_guard(arm) for arm in arms]
        if not any(guarded):
            return code.op("select", condition, *map(self.value, arms))
        if self.varies(expr.condition):
            condition = code.named(condition, "taken")
            tests = (condition, code.op("invert", condition))
            values = [
                (self.where(test) if guard else self).value(arm)
                for arm, test, guard in zip(arms, tests, guarded, strict=True)
            ]
            return code.op("select", condition, *values)
        name = code.fresh("chosen")
        with code.when(condition) as otherwise:
            code.assign(name, self.like(expr, expr.then))
        with code.into(otherwise):
            code.assign(name, self.like(expr, expr.otherwise))
        return syntax.node(name)

    def _needs_guard(self, arm: ir.Expr) -> bool:
        unloaded = [load for load in find(arm, ir.Load) if load not in self.loaded]
        return may_fault(arm) or any(not ir.in_register(self.program, load.buffer) for load in unloaded)

    def like(self, model: ir.Expr, expr: ir.Expr) -> ast.expr:
        """The value of `expr`, as a vector if `model` is one."""
        if self.lanes and self.varies(model) and not self.varies(expr):
            return self.code.convert(self.value(expr), expr.dtype, self.lanes.width)
        return self.value(expr)


def with_transposed_loads(expressions: Expressions, block: ir.Block) -> Expressions:
    """Where strided loads together cover a block of memory, reads it by rows and turns it in registers."""
    lanes, code = expressions.lanes, expressions.code
    if lanes is None or lanes.mask or not FEWEST_COLUMNS <= lanes.width <= _WIDEST_TRANSPOSE:
        return expressions
    induction_var = lanes.varying.var
    loaded: dict[ir.Expr, ast.expr] = dict(expressions.loaded)
    for (buffer, start, step), columns in strided_loads(block, induction_var).items():
        for run in column_runs(columns, lanes.width):
            names = [code.fresh(f"{buffer.name}_column") for _ in run]
            corner = linear.add(substitute(start, {induction_var: lanes.first}), run.start)
            operands = code.identifier(buffer.name), expressions.value(corner), expressions.value(step)
            code.assign(names, code.call("load_columns", (lanes.width, len(run)), *operands))
            for column, name in zip(run, names, strict=True):
                loaded |= dict.fromkeys(columns[column], syntax.node(name))
    return replace(expressions, loaded=loaded)
