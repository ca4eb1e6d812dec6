"""Expressions and memory accesses, for one iteration or for a vector of them.

An expression that is the same in every lane stays a scalar. The intrinsics broadcast it where it meets a vector.
"""

from __future__ import annotations

import ast
from collections import Counter
from dataclasses import dataclass, field, replace

from hybrid.analysis.lockstep import SHUFFLED_STRIDE, Varying
from hybrid.analysis.ranges import Ranges
from hybrid.codegen import syntax
from hybrid.codegen.cpu.function import FunctionBuilder
from hybrid.codegen.cpu.lookahead import upcoming
from hybrid.codegen.cpu.thresholds import threshold
from hybrid.codegen.cpu.words import word_in_memory
from hybrid.codegen.operands import factors, is_product, unconditional_loads
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.operators import DOT_PRODUCTS
from hybrid.ir.traversal import Access, find, may_fault, substitute, touched

_ARITHMETIC = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult}
_COMPARISONS = {"lt": ast.Lt, "le": ast.LtE, "gt": ast.Gt, "ge": ast.GtE, "eq": ast.Eq, "ne": ast.NotEq}


@dataclass(frozen=True)
class Lanes:
    """The iterations of a vector loop that are running together."""

    varying: Varying
    width: int
    first: ir.Var  # the counter's value in lane 0
    mask: ast.expr | None = None  # the lanes that are active, unless all are
    filled: int = 0  # in a tail, the most lanes that are active
    diverged: bool = False  # a branch has turned lanes off that will be wanted again
    may_be_empty: bool = False
    running: str = ""  # the lanes that have not left the innermost loop that has a break
    accumulators: dict[ir.Buffer, str] = field(default_factory=dict)  # each lane's part of an outer scalar


@dataclass(frozen=True)
class Expressions:
    code: FunctionBuilder
    program: ir.Program
    ranges: Ranges
    lanes: Lanes | None = None
    loaded: dict[ir.Expr, ast.expr] = field(default_factory=dict)  # values that already have a name
    multipliers_idle: bool = False  # this is the term of a reduction, and it has no product

    def varies(self, expr: ir.Expr | tuple[ir.Expr, ...]) -> bool:
        return self.lanes is not None and self.lanes.varying.affects(expr)

    def where(self, condition: ast.expr) -> Expressions:
        """With only the lanes for which a varying condition holds."""
        assert self.lanes
        if self.lanes.mask is not None:
            condition = self.code.op("and", self.lanes.mask, condition)
        mask = self.code.named(condition, "mask")
        return replace(self, lanes=replace(self.lanes, mask=mask, diverged=True, may_be_empty=True))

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
            case ir.Var() if lanes and expr == lanes.varying.counter:
                return code.call("count", (lanes.width,), self.value(lanes.first))
            case ir.Var(name):
                return syntax.node(code.identifier(name))
            case ir.Load(buffer) if ir.in_register(self.program, buffer):
                return syntax.node(code.identifier(buffer.name))
            case ir.Load():
                address = self.address(expr)
                if lanes and address.step == build.ONE and (later := upcoming(self.program, expr, lanes.varying)):
                    self.prefetch(later)
                return self.load(expr, address)
            case ir.Cast(value, dtype):
                width = lanes.width if lanes and self.varies(value) else 1
                return self.value(value) if value.dtype is dtype else code.convert(self.value(value), dtype, width)
            case ir.Op(name, args):
                return self._operation(expr, name, args)
            case ir.Select():
                return self._select(expr)
            case ir.Check():
                return self._check(expr)
        raise AssertionError(expr)  # the verifier lets a window or a text stand only in a call

    def _operation(self, expr: ir.Op, name: str, args: tuple[ir.Expr, ...]) -> ast.expr:
        if args[0].dtype is INT64 and (name in _ARITHMETIC or name in _COMPARISONS) and not self.varies(expr):
            a, b = map(self.value, args)
            if name in _COMPARISONS:
                return syntax.compare(a, _COMPARISONS[name](), b)
            # numba's own arithmetic assumes that there is no overflow.
            return self.code.op(name, a, b) if self.ranges.may_wrap(expr) else syntax.binary(a, _ARITHMETIC[name](), b)
        if name in _COMPARISONS and (mask := self._leading_lanes(expr)):
            return mask
        if name == "wrap" and isinstance(check := args[0], ir.Check) and self._is_index(check, args[1]):
            return self._checked_index(check)
        if name == "or" and (word := self._word(expr)):
            return word
        if name in ("add", "sub"):
            left, right = args
            if self._is_product(right):
                return self.accumulate("add", self.value(left), right if name == "add" else build.op("neg", right))
            if self._is_product(left):
                return self.accumulate("add", self.value(right if name == "add" else build.op("neg", right)), left)
            if self.multipliers_idle and expr.dtype.is_float and self.varies(expr):
                addend = right if name == "add" else build.op("neg", right)
                return self.code.op("add_by_multiplier", self.value(addend), self.value(left))
        return self.code.op(name, *map(self.value, args))

    def _leading_lanes(self, test: ir.Op) -> ast.expr | None:
        lanes = self.lanes
        if lanes is None or not (found := threshold(test, lanes.varying.counter, lanes.first, self.ranges)):
            return None
        count = build.op("min", build.op("max", found[0], build.ZERO), ir.Const(lanes.width))
        mask = self.code.call("first", (lanes.width,), self.value(count))
        return mask if found[1] else self.code.op("invert", mask)

    def _is_index(self, check: ir.Check, extent: ir.Expr) -> bool:
        """Whether this is a check of one index, which every value from 0 up to the extent passes."""
        if check.dtype is not INT64 or check.bounds[1:] != (extent,) or self.varies(check):
            return False
        return self.ranges.interval(check.bounds[0])[1] <= 0 <= self.ranges.interval(extent)[0]

    def _checked_index(self, check: ir.Check) -> ast.expr:
        """One comparison lets through the usual index, which neither wraps nor faults."""
        code, index = self.code, self.code.fresh("index")
        code.assign(index, self.value(check.value))
        low, extent = (code.named(self.value(bound)) for bound in check.bounds)
        with code.when(code.call("outside", (), index, extent)):
            self._test(check, syntax.node(index), low, extent)
            code.assign(index, code.op("add", index, extent))
        return syntax.node(index)

    def _word(self, expr: ir.Op) -> ast.expr | None:
        """One load, for words that lie one after another in memory."""
        lowest = word_in_memory(expr)
        if not (lowest and self.lanes and self.varies(expr)):
            return None
        address, masks = self.address(lowest), self._masks()
        if address.step != ir.Const(expr.dtype.size // lowest.dtype.size):
            return None
        pointer = self.code.identifier(lowest.buffer.name)
        return self.code.call(
            "load_words" + "_masked" * len(masks), (self.lanes.width,), pointer, address.offset, *masks
        )

    def _is_product(self, expr: ir.Expr) -> bool:
        return not self.program.strict and is_product(expr)

    def accumulate(self, op: str, so_far: ast.expr, term: ir.Expr) -> ast.expr:
        """`op(so_far, term)`, as one multiply-add where that is allowed."""
        if op == "add" and isinstance(term, ir.Op) and term.name in DOT_PRODUCTS:
            return self.code.op(f"add_{term.name}", *map(self.value, term.args), so_far)
        if op != "add" or not self._is_product(term):
            is_idle = self.lanes and term.dtype.is_float and not any(map(is_product, find(term, ir.Op)))
            value = (replace(self, multipliers_idle=True) if is_idle else self).value(term)
            # An extremum tests its first operand for NaN, which for the term need not wait for the terms before.
            is_extremum = op in ("min", "max") and not self.program.strict
            return self.code.op(op, value, so_far) if is_extremum else self.code.op(op, so_far, value)
        negated, parts = factors(term)
        a, b = map(self.value, parts) if len(parts) == 2 else [self.code.named(self.value(parts[0]))] * 2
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

    def _check(self, check: ir.Check) -> ast.expr:
        code = self.code
        value, *bounds = (code.named(self.like(check, part)) for part in (check.value, *check.bounds))
        self._test(check, value, *bounds)
        return value

    def _test(self, check: ir.Check, value: ast.expr, *bounds: ast.expr) -> None:
        code = self.code
        if bounds:
            failing = code.op("or", code.op("lt", value, bounds[0]), code.op("ge", value, bounds[1]))
        else:
            failing = code.op("eq", value, code.constant(build.const(0, check.dtype)))
        self.fail_where(failing, check, self.varies(check), *([value, bounds[1]] if bounds else []))

    def fail_where(self, failing: ast.expr, node: ir.Check | ir.Assert, varies: bool, *numbers: ast.expr) -> None:
        code = self.code
        if varies or (self.lanes and self.lanes.may_be_empty):
            failed = self.where(failing)
            assert failed.lanes and failed.lanes.mask
            failing = failed.any_active()[0]
            numbers = tuple(code.call("first_where", (), failed.lanes.mask, number) for number in numbers)
        with code.when(failing):
            code.fail(node.fault, node.span, *numbers)

    def address(self, access: Access) -> Address:
        offset, lanes = linear.offset(access.buffer, access.indices), self.lanes
        if lanes is None or (isinstance(access, ir.Load) and not self.varies(access.indices)):
            return Address(self.value(offset), None, scalar=True)
        step = None if lanes.varying.affects_by_data(offset) else linear.slope(offset, lanes.varying.counter)
        if step is None:
            return Address(self.value(offset), None)
        return Address(self.value(substitute(offset, {lanes.varying.counter: lanes.first})), step)

    def _masks(self) -> tuple[ast.expr, ...]:
        return (self.lanes.mask,) if self.lanes and self.lanes.mask else ()

    def _each_lane(self, address: Address) -> ast.expr:
        assert self.lanes
        if address.step is None:
            return address.offset
        steps = self.code.op("mul", self.code.call("count", (self.lanes.width,), 0), self.value(address.step))
        return self.code.op("add", address.offset, steps)

    def load(self, access: Access, address: Address) -> ast.expr:
        code, pointer, masks = self.code, self.code.identifier(access.buffer.name), self._masks()
        if address.scalar or self.lanes is None:
            return code.call("load", (1,), pointer, address.offset, name="load")
        width, step, suffix = self.lanes.width, address.step, "_masked" * len(masks)
        if isinstance(step, ir.Const) and (step.value == -1 or 1 <= step.value <= SHUFFLED_STRIDE):
            spacing = {1: "", -1: "_reversed"}.get(int(step.value), f"_by{step.value}")
            name = f"load{width}{spacing}{suffix}"
            return code.call(f"load{suffix}", (width, int(step.value)), pointer, address.offset, *masks, name=name)
        if step is not None and not masks:
            return code.call("load_strided", (width,), pointer, address.offset, self.value(step))
        return code.call(f"gather{suffix}", (), pointer, self._each_lane(address), *masks)

    def prefetch(self, cell: ir.Load) -> None:
        assert self.lanes
        code, count = self.code, self.lanes.filled or self.lanes.width
        code.add(code.call("prefetch", (count,), code.identifier(cell.buffer.name), self.address(cell).offset))

    def store(self, access: Access, address: Address, value: ast.expr) -> None:
        code, pointer, masks = self.code, self.code.identifier(access.buffer.name), self._masks()
        suffix = "_masked" * len(masks)
        if address.scalar:
            code.add(code.call("store", (), pointer, address.offset, value))
        elif address.step == build.ONE and not masks and isinstance(access, ir.Store) and access.streaming:
            code.add(code.call("stream", (), pointer, address.offset, value))
        elif address.step == build.ONE:
            code.add(code.call(f"store{suffix}", (), pointer, address.offset, value, *masks))
        elif address.step is not None and not masks:
            code.add(code.call("store_strided", (), pointer, address.offset, value, self.value(address.step)))
        else:
            code.add(code.call(f"scatter{suffix}", (), pointer, self._each_lane(address), value, *masks))

    def store_interleaved(self, first: ir.Store, fields: list[ast.expr]) -> None:
        code, masks, address = self.code, self._masks(), self.address(first)
        assert isinstance(address.step, ir.Const)
        operands = code.identifier(first.buffer.name), address.offset, ast.Tuple(fields, ast.Load())
        family = "store_interleaved" + "_masked" * len(masks)
        code.add(code.call(family, (int(address.step.value),), *operands, *masks))


@dataclass(frozen=True)
class Address:
    """One offset; or lane 0's offset and the step to the next lane's; or, with no step, a vector of offsets."""

    offset: ast.expr
    step: ir.Expr | None
    scalar: bool = False
