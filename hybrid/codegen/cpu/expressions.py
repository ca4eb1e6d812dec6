"""Expressions, loads and stores, for one iteration or for a vector of them.

An expression that is the same in every lane stays a scalar. The intrinsics broadcast it where it meets a vector.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from hybrid.analysis.lockstep import SHUFFLED_STRIDE, Varying
from hybrid.analysis.ranges import Ranges
from hybrid.codegen import syntax
from hybrid.codegen.cpu.function import FunctionBuilder
from hybrid.codegen.cpu.idioms import (
    FEWEST_COLUMNS,
    MOST_IN_32_BITS,
    column_runs,
    field_of,
    fits_32_bits,
    in_32_bit_lanes,
    strided_loads,
    threshold,
    upcoming,
    word_in_memory,
)
from hybrid.codegen.forms import ARITHMETIC, COMPARISONS, factors, is_product, unconditional_loads
from hybrid.codegen.syntax import Operand
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT32, INT64
from hybrid.ir.operators import DOT_PRODUCTS
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import Access, find, is_arithmetic, may_fault, touched

_WIDEST_TRANSPOSE = 16
_RARE_BITS = 4  # that are seldom all zero


@dataclass(frozen=True)
class Lanes:
    """Which iterations of a vector loop the code at hand stands for."""

    varying: Varying
    width: int
    first: ir.Var  # the induction variable's value in lane 0
    mask: ast.expr | None = None  # the lanes that are active, unless all are
    is_tail: bool = False  # some lanes may be past the loop's end
    filled: int = 0  # in a tail, the most lanes that are active
    is_exact: bool = False  # the mask is of just the first `filled`
    diverged: bool = False  # a branch has turned lanes off that will be wanted again
    may_be_empty: bool = False
    running: str = ""  # the lanes that have not left the innermost loop that has a break
    accumulators: dict[ir.Buffer, str] = field(default_factory=dict)  # each lane's part of an outer scalar
    narrowed: Collection[ir.Buffer] = ()  # the int64 scalars whose parts are int32

    def where(self, code: FunctionBuilder, condition: ast.expr) -> Lanes:
        """Only those for which a varying condition holds."""
        if self.mask is not None:
            condition = code.op("and", self.mask, condition)
        return replace(self, mask=code.named(condition, "mask"), is_exact=False, diverged=True, may_be_empty=True)


@dataclass(frozen=True)
class Address:
    """One offset; or lane 0's offset and the step to the next lane's; or, with no step, a vector of offsets."""

    offset: ast.expr
    step: ir.Expr | None
    scalar: bool = False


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
        return replace(self, lanes=self.lanes.where(self.code, condition))

    def any_active(self) -> tuple[ast.expr, Expressions]:
        """The test that some lane is active, and this with the knowledge that it has passed."""
        assert self.lanes and self.lanes.mask
        return self.code.call("any", (), self.lanes.mask), replace(self, lanes=replace(self.lanes, may_be_empty=False))

    def _needs_lane(self, expr: ir.Expr) -> bool:
        return may_fault(expr) or not all(map(self._is_in_range, find(expr, ir.Load)))

    def _is_in_range(self, load: ir.Load) -> bool:
        """Whatever the tests around it say."""
        ends = zip(map(self.ranges.interval, load.indices), map(self.ranges.interval, load.buffer.shape), strict=True)
        return all(low >= 0 and high < extent for (low, high), (extent, _) in ends)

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
        if lanes and lanes.may_be_empty and not self.varies(expr) and self._needs_lane(expr):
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
                address = self.address(expr)
                if lanes and address.step == build.ONE and (later := upcoming(self.program, expr, lanes.varying)):
                    self.prefetch(later)
                return self.load(expr, address)
            case ir.Cast(value, dtype):
                width = lanes.width if lanes and self.varies(value) else 1
                if value.dtype is dtype:
                    return self.value(value)
                if width > 1 and dtype.size >= INT32.size and (wide := in_32_bit_lanes(value)):
                    return self.value(build.cast(wide, dtype))
                narrowed = self._in_32_bits(value) if dtype.is_float else None
                return code.convert(narrowed[0] if narrowed else self.value(value), dtype, width)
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
        if _is_periodic(expr) and not self.varies(expr):
            return self.code.op("invert", self.code.call("likely", (), self.value(build.op("ne", *args))))
        if args[0].dtype is INT64 and (name in ARITHMETIC or name in COMPARISONS) and not self.varies(expr):
            a, b = map(self.value, args)
            if name in COMPARISONS:
                return syntax.compare(a, COMPARISONS[name](), b)
            # numba's own arithmetic assumes that there is no overflow.
            return self.code.op(name, a, b) if self.ranges.may_wrap(expr) else syntax.binary(a, ARITHMETIC[name](), b)
        match name, args:
            case "floordiv" | "mod", (whole, ir.Const(int(by), dtype)) if (
                dtype.is_integer and by > 0 and by.bit_count() == 1
            ):
                bitwise, operand = ("rshift", by.bit_length() - 1) if name == "floordiv" else ("and", by - 1)
                return self.code.op(bitwise, self.value(whole), self.code.constant(build.const(operand, dtype)))
        if special := self._leading_lanes(expr) or self._wrapped_index(expr) or self._words(expr):
            return special
        if name in COMPARISONS and (narrowed := self._in_32_bits(*args)):
            return self.code.op(name, *narrowed)
        if name in ("add", "sub") and self.multipliers_idle and expr.dtype.is_float and self.varies(expr):
            addend = args[1] if name == "add" else build.op("neg", args[1])
            return self.code.op("add_by_multiplier", self.value(addend), self.value(args[0]))
        return self.code.op(name, *map(self.value, args))

    def _in_32_bits(self, *exprs: ir.Expr) -> list[ast.expr] | None:
        """Indices to convert or compare, as int32. A vector holds twice as many, and AVX2 can convert only those."""
        varying = [expr for expr in exprs if self.varies(expr)]
        if not varying or not all(fits_32_bits(expr, self.ranges) for expr in varying):
            return None
        least, most = ir.Const(-MOST_IN_32_BITS), ir.Const(MOST_IN_32_BITS)
        clamped = (e if e in varying else build.op("min", build.op("max", e, least), most) for e in exprs)
        return list(map(self.low_half, clamped))

    def low_half(self, expr: ir.Expr) -> ast.expr:
        code = self.code
        match expr:
            case _ if not self.varies(expr):
                return code.convert(self.value(expr), INT32)
            case ir.Op("add" | "sub" | "mul" | "neg" as name, args):
                return code.op(name, *map(self.low_half, args))
            case ir.Select(condition, then, otherwise) if is_arithmetic((then, otherwise)):
                return code.op("select", self.value(condition), self.low_half(then), self.low_half(otherwise))
        assert self.lanes
        if expr == self.lanes.varying.var:
            return code.call("count", (self.lanes.width,), self.low_half(self.lanes.first))
        return code.convert(self.value(expr), INT32, self.lanes.width)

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
        """An int32 that is put together from its parts, if each lane's lies just after the one before."""
        if not (self.lanes and expr.name == "or" and self.varies(expr) and (lowest := word_in_memory(expr))):
            return None
        address, pointer = self.address(lowest), self.code.identifier(lowest.buffer.name)
        if address.step != ir.Const(INT32.size // lowest.dtype.size):
            return None
        return self._masked("load_words", (self.lanes.width,), pointer, address.offset)

    def accumulate(self, op: str, so_far: ast.expr, term: ir.Expr) -> ast.expr:
        """`op(so_far, term)`, as one multiply-add where that is allowed."""
        if op == "add" and isinstance(term, ir.Op) and term.name in DOT_PRODUCTS:
            return self.code.op(f"add_{term.name}", *map(self.value, term.args), so_far)
        # A lone scalar sum waits for each addition, which on most processors is quicker than a multiply-add.
        is_chain = self.lanes is None and isinstance(so_far, ast.Name)
        if op != "add" or self.program.strict or is_chain or not is_product(term):
            is_idle = self.lanes and term.dtype.is_float and not any(map(is_product, find(term, ir.Op)))
            value = (replace(self, multipliers_idle=True) if is_idle else self).value(term)
            # An extremum tests its first operand for NaN, which for the term need not wait for the terms before.
            is_extremum = op in ("min", "max") and not self.program.strict
            return self.code.op(op, value, so_far) if is_extremum else self.code.op(op, so_far, value)
        negated, a, b = factors(term, self.code, self.value)
        # Negating a vector folds into the multiply-add. A scalar would be negated, and then broadcast from a register.
        product = next(op for op in find(term, ir.Op) if op.name != "neg")
        a, b = (b, a) if negated and self.varies(product.args[-1]) else (a, b)
        return self.code.op("fma", self.code.op("neg", a) if negated else a, b, so_far)

    def _select(self, expr: ir.Select) -> ast.expr:
        code, arms = self.code, (expr.then, expr.otherwise)
        condition = self.value(expr.condition)
        guarded = [self._needs_guard(arm) for arm in arms]
        if not any(guarded):
            # LLVM would turn `x ^ p if f(x) else x` into `x ^ (p if f(x) else 0)`, whose steps all wait in one chain.
            hidden = [not self.lanes and _adjusts(*pair, expr.condition) for pair in (arms, arms[::-1])]
            values = [
                code.op("hidden", self.value(arm)) if hide else self.value(arm)
                for arm, hide in zip(arms, hidden, strict=True)
            ]
            return code.op("select", condition, *values)
        if self.varies(expr.condition):
            condition = code.named(condition, "taken")
            tests = (condition, code.op("invert", condition))
            values = [
                (self.where(test) if guard else self).value(arm)
                for arm, test, guard in zip(arms, tests, guarded, strict=True)
            ]
            return code.op("select", condition, *values)
        name = code.fresh("chosen")
        for arm in code.arms(condition, *arms):
            code.assign(name, self.like(expr, arm))
        return syntax.node(name)

    def _needs_guard(self, arm: ir.Expr) -> bool:
        unloaded = [load for load in find(arm, ir.Load) if load not in self.loaded]
        return may_fault(arm) or any(not ir.in_register(self.program, load.buffer) for load in unloaded)

    def like(self, model: ir.Expr, expr: ir.Expr) -> ast.expr:
        """The value of `expr`, as a vector if `model` is one."""
        if self.lanes and self.varies(model) and not self.varies(expr):
            return self.code.convert(self.value(expr), expr.dtype, self.lanes.width)
        return self.value(expr)

    # Loads and stores. How the elements of neighbouring lanes lie in memory decides which intrinsic makes each.

    def address(self, access: Access) -> Address:
        offset, lanes = linear.offset(access.buffer, access.indices), self.lanes
        if lanes is None or (isinstance(access, ir.Load) and not lanes.varying.affects(access.indices)):
            return Address(self.value(offset), None, scalar=True)
        step = None if lanes.varying.affects_by_data(offset) else linear.slope(offset, lanes.varying.var)
        if step is None:
            return Address(self.value(offset), None)
        return Address(self.value(substitute(offset, {lanes.varying.var: lanes.first})), step)

    def load(self, access: Access, address: Address) -> ast.expr:
        code, pointer = self.code, self.code.identifier(access.buffer.name)
        if address.scalar or self.lanes is None:
            return code.load(pointer, address.offset)
        if self._is_whole(access, address):
            return self._unmasked().load(access, address)
        width, step = self.lanes.width, address.step
        if isinstance(step, ir.Const) and (place := field_of(access, step)) is not None:
            name = f"load{width}_field{place}_of{abs(step.value)}" + "_reversed" * (step.value < 0)
            return self._masked("load_field", (width, int(step.value), place), pointer, address.offset, name=name)
        if isinstance(step, ir.Const) and (step.value == -1 or 1 <= step.value <= SHUFFLED_STRIDE):
            spacing = {1: "", -1: "_reversed"}.get(int(step.value), f"_by{step.value}")
            return self._masked("load", (width, int(step.value)), pointer, address.offset, name=f"load{width}{spacing}")
        if step is not None and not self.lanes.mask:
            return code.call("load_strided", (width,), pointer, address.offset, self.value(step))
        return self._masked("gather", (), pointer, self.each_lane(address))

    def _is_whole(self, access: Access, address: Address) -> bool:
        """Whether the lanes that a branch has turned off have elements too, so that their vector needs no mask."""
        if not (self.lanes and self.lanes.mask) or self.lanes.is_tail or address.step != build.ONE:
            return False
        spare = (linear.sub(extent, index) for index, extent in zip(access.indices, access.buffer.shape, strict=True))
        is_above_zero = is_arithmetic(access.indices) and all(self.ranges.interval(at)[0] >= 0 for at in access.indices)
        return is_above_zero and all(self.ranges.interval(each)[0] > 0 for each in spare)

    def _unmasked(self) -> Expressions:
        assert self.lanes
        return replace(self, lanes=replace(self.lanes, mask=None))

    def prefetch(self, element: ir.Load) -> None:
        assert self.lanes
        code, count = self.code, self.lanes.filled or self.lanes.width
        code.add(code.call("prefetch", (count,), code.identifier(element.buffer.name), self.address(element).offset))

    def store(self, access: Access, address: Address, value: ast.expr) -> None:
        code, pointer = self.code, self.code.identifier(access.buffer.name)
        if address.scalar or self.lanes is None:
            code.add(code.call("store", (), pointer, address.offset, value))
        elif self.lanes.mask and access.buffer in code.private and self._is_whole(access, address):
            address = replace(address, offset=code.named(address.offset, "at"))
            blended = code.op("select", self.lanes.mask, value, self.load(access, address))
            self._unmasked().store(access, address, blended)
        elif address.step == build.ONE and self.lanes.is_exact:
            code.add(code.call("store_first", (self.lanes.filled,), pointer, address.offset, value))
        elif address.step == build.ONE:
            bypasses = isinstance(access, ir.Store) and access.streaming and not self.lanes.mask
            code.add(self._masked("store_non_temporal" if bypasses else "store", (), pointer, address.offset, value))
        elif address.step == ir.Const(-1) and not self.lanes.mask:
            width, value = self.lanes.width, code.named(value)
            backwards = code.call("shuffle", tuple(reversed(range(width))), value, value, name="backwards")
            code.add(code.call("store", (), pointer, syntax.plus(address.offset, 1 - width), backwards))
        elif address.step is not None and not self.lanes.mask:
            code.add(code.call("store_strided", (), pointer, address.offset, value, self.value(address.step)))
        else:
            code.add(self._masked("scatter", (), pointer, self.each_lane(address), value))

    def store_interleaved(self, first: ir.Store | ir.Update, fields: list[ast.expr]) -> None:
        code, address = self.code, self.address(first)
        assert isinstance(address.step, ir.Const)
        operands = code.identifier(first.buffer.name), address.offset, ast.Tuple(fields, ast.Load())
        code.add(self._masked("store_interleaved", (int(address.step.value),), *operands))

    def _masked(self, family: str, parameters: tuple[int, ...], *operands: Operand, name: str = "") -> ast.expr:
        """A call of the intrinsic, in its masked form unless every lane is active."""
        assert self.lanes
        if not (mask := self.lanes.mask):
            return self.code.call(family, parameters, *operands, name=name)
        return self.code.call(f"{family}_masked", parameters, *operands, mask, name=name and f"{name}_masked")

    def each_lane(self, address: Address) -> ast.expr:
        assert self.lanes
        if address.step is None:
            return address.offset
        steps = self.code.op("mul", self.code.call("count", (self.lanes.width,), 0), self.value(address.step))
        return self.code.op("add", address.offset, steps)


def _is_periodic(test: ir.Op) -> bool:
    """Whether it picks one of many turns, as `n & 63 == 0` does. Its branch is best kept out of the loop's way."""
    match test:
        case ir.Op("eq", (ir.Op("and", (_, ir.Const(int(mask)))), ir.Const(0))):
            return mask.bit_count() >= _RARE_BITS
    return False


def _adjusts(arm: ir.Expr, other: ir.Expr, condition: ir.Expr) -> bool:
    """Whether one arm is a step away from the other, an integer that comes from the scalars which the choice tests."""
    is_step = isinstance(arm, ir.Op) and arm.name in ("add", "sub", "xor", "or") and other in arm.args
    return is_step and arm.dtype.is_integer and not find(arm, ir.Select) and bool(touched(other) & touched(condition))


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
