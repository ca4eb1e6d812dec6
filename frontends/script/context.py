"""The state that one translation shares between statements, expressions and calls, and its basic conversions."""

import ast
import builtins
import difflib
import math
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeGuard, cast

import numpy as np

from hybrid.analysis.ranges import LARGEST_SIZE, Ranges
from hybrid.errors import CompileError, HybridError, OutOfRoom, ShapeError, Span
from hybrid.frontends.element_types import ComplexType, ElementType, element_type
from hybrid.frontends.guards.guard_set import MISSING, GuardSet, copied
from hybrid.frontends.limits import LONGEST_TUPLE, MOST_TRANSLATED, MOST_UNROLLED_UNASKED
from hybrid.frontends.script import unions
from hybrid.frontends.script.arithmetic import Arithmetic
from hybrid.frontends.script.callees import Callee
from hybrid.frontends.script.frame import Closure, Frame, Function
from hybrid.frontends.script.integers import Integers
from hybrid.frontends.script.intrinsics import SUPPLIED
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.sharing import Sharing
from hybrid.frontends.script.source import Source, read_source
from hybrid.frontends.script.storage import Storage, Way
from hybrid.frontends.script.values import (
    Choice,
    Complex,
    Growing,
    Indices,
    Items,
    Numeric,
    Refusal,
    Static,
    Value,
    View,
    current,
    describe,
    places,
    within_limit,
)
from hybrid.frontends.script.writer import Writer
from hybrid.frontends.signature import NeedsImplicit, NeedsValue
from hybrid.frontends.supplied import SUPPLIED_MODULES
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, DType
from hybrid.ir.traversal import is_arithmetic, may_fault, touched, variables
from hybrid.transforms.passes.simplify import simplify_expr

_MOST_SPARE = 256  # a length that is known to be no more than this gets that much room
_MOST_ROOM = 2**29  # elements, of which few may be used
_MOST_SLICES = 16
_MOST_STAGES = 24
_TYPICAL_CAPACITY = 1024


class Context:
    inline: Callable[[Callable[..., Any], list[Value]], Value]  # calls one of the library's functions

    def __init__(self, strict: bool, storage: Storage, functions: dict[object, Function]) -> None:
        self.storage, self._functions = storage, functions
        self.ranges = Ranges({}, {})  # of the sizes
        self.integers = Integers(self.ranges)
        self.arithmetic, self.writer = Arithmetic(strict, self.integers), Writer(self.integers)
        self.writer.flat_room = self.flat_room
        self.guards, self.sharing = GuardSet(copied), Sharing(self.writer.tensors)
        self.frames: list[Frame] = []
        self.span: Span | None = None  # of the syntax that is being translated
        self.tensor_name = "tensor"  # for the next tensor that is made
        self._tensor_names: dict[ast.AST, str] = {}
        self.counts = Counter[str]()
        self.loops: dict[ir.Var, tuple[ast.For, ir.For]] = {}  # those of one axis, each with its statement
        self.is_deferred = False  # see `back_at`
        self.implicit: dict[Hashable, Value] = {}
        self.of_lists: dict[ir.Buffer, tuple[View, ElementType]] = {}  # see `empty_lists`
        self.positions: dict[
            View, tuple[View, object, ir.Stmt]
        ] = {}  # of masks, with their regions and last statements
        self.capacities: list[tuple[ir.Var, int]] = []  # each with a typical value
        # The calls and loops that this point is inside. Each comes with its function's tree, and a loop also with what
        # gives the number of its iteration.
        self.trail: list[tuple[ast.FunctionDef, ast.AST, Callable[[], ir.Expr] | None]] = []

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def outer_variable(self, name: str) -> Value:
        """One from the function's closure or globals, or else one that every kernel has."""
        function = self.frame.function.source.function
        value = self._watching().variable(function, name)
        if value is MISSING and name not in function.__code__.co_freevars:
            value = getattr(builtins, name, None) or SUPPLIED.get(name) or SUPPLIED_MODULES.get(name) or MISSING
        if value is MISSING:
            known = {*self.frame.function.local_names, *SUPPLIED, *function.__globals__} - {name}
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            remedy = f"Did you mean `{close[0]}`?" if close else "Assign it first, or pass it as an argument."
            raise Refusal(f"unknown name `{name}`", remedy)
        return self.from_python(value)

    def implicit_argument(self, key: Hashable, value: object) -> Value:
        if key not in self.implicit:
            raise NeedsImplicit(key, value)
        return self.implicit[key]

    @contextmanager
    def inside(self, node: ast.AST, iteration: Callable[[], ir.Expr] | None = None) -> Iterator[None]:
        self.trail.append((self.frame.function.source.tree, node, iteration))
        try:
            yield
        finally:
            self.trail.pop()

    @contextmanager
    def new_region(self) -> Iterator[None]:
        """What is checked of a length in it is not known after it."""
        outer, rooms, self.writer.region = self.writer.region, self.writer.rooms.copy(), object()
        try:
            yield
        finally:
            self.writer.region, self.writer.rooms = outer, rooms

    @contextmanager
    def back_at(self, span: Span | None) -> Iterator[None]:
        """For an element that is translated later than the expression that it is of."""
        outer, self.span, self.is_deferred = (self.span, self.is_deferred), span, True
        try:
            yield
        finally:
            self.span, self.is_deferred = outer

    def watch(self, form: str, *operands: object, key: Hashable = None) -> object:
        """What the form gives now. The translation is good for as long as it gives the same."""
        try:
            return self._watching().watch(form, *operands, key=key)
        except Exception as error:
            raise Refusal(f"reading this raised {error!r}", "Correct that, or pass the value as an argument.") from None

    def _watching(self) -> GuardSet:
        """What our own functions read never changes, so it is not checked on each call."""
        return GuardSet() if self.frames and self.frame.function.is_ours else self.guards

    def require_shapes(self, condition: ir.Expr, problem: str, remedy: str = "") -> None:
        """Checked as the kernel runs. One of our own raises the same error then as it would while compiling."""
        fault = ir.Fault(ShapeError if self.frames[0].function.is_ours else ValueError, problem, remedy)
        self.writer.emit(ir.Assert(condition, fault, span=self.span))

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        outer, self.span = self.span, self.frame.span(node)
        self.tensor_name = self._tensor_names.get(node, self.tensor_name)
        try:
            yield
        except Refusal as refusal:
            raise CompileError(refusal.problem, self.span, refusal.remedy) from None
        except HybridError as error:  # the library's plain Python does not know the place
            raise error if error.span else type(error)(error.problem, self.span, error.remedy) from None
        finally:
            self.span = outer

    def name_tensors(self, target: ast.expr, value: ast.expr) -> None:
        """The tensors that a value makes take the names that the user gives them, not those of our own functions."""
        match target, value:
            case ast.Tuple(names), ast.Tuple(items) if len(names) == len(items):
                for pair in zip(names, items, strict=True):
                    self.name_tensors(*pair)
            case _ if not self.frame.is_hidden:
                self._tensor_names[value] = target.id if isinstance(target, ast.Name) else "tensor"

    def other_values(self, name: str) -> Iterator[object]:
        """All that the variables hold, in this call and its callers, but for the one of this name."""
        bindings = ((frame, *item) for frame in self.frames for item in frame.bindings.items())
        values = (binding.value for frame, other, binding in bindings if frame is not self.frame or other != name)
        pending = [*values]
        for value in pending:
            closure = getattr(value, "value", None)
            if isinstance(value, tuple):
                pending += cast(Items, current(value))
            pending += value.options if isinstance(value, Choice) else ()
            pending += closure.defaults.values() if isinstance(closure, Closure) else ()
        return iter(pending)

    def count(self, what: str) -> None:
        """One more of the things that `limits.MOST_TRANSLATED` lists."""
        self.counts[what] += 1
        if self.counts[what] > (most := MOST_TRANSLATED[what]):
            problem = f"the kernel has over {most} {what}, once its loops are unrolled and its calls inlined"
            raise Refusal(problem, "Use `range` in place of `const_range`, or split the kernel.")

    def function(self, callee: Callee) -> Function:
        if callee.function not in self._functions:
            self._functions[callee.function] = (_prepared_once if callee.is_ours else _prepared)(callee.function)
        return self._functions[callee.function]

    def from_python(self, value: object) -> Value:
        if isinstance(value, Scalar | Complex | View | Items | Static):  # an item of a dict or a slice
            return value
        if isinstance(value, slice):
            return Static(
                slice(
                    *(
                        each if each is None else self.from_python(each)
                        for each in (value.start, value.stop, value.step)
                    )
                )
            )
        if isinstance(value, complex | np.complex64):
            return Complex(Scalar.of(value.real), Scalar.of(value.imag))
        if isinstance(value, np.generic) and not isinstance(value, str):
            self.dtype(Static(value.dtype))
            return self.arithmetic.value(Scalar.of(value).expr)
        if isinstance(value, bool | int | float):
            if isinstance(value, int) and abs(value) > sys.float_info.max:
                raise Refusal("this integer is too large for any dtype", "Use math.inf, or a smaller number.")
            return Scalar.of(value)
        if isinstance(value, tuple | list | range):
            kind = list if isinstance(value, list) else type(value) if hasattr(value, "_fields") else tuple
            return within_limit(Items.of(kind, map(self.from_python, value[: LONGEST_TUPLE + 1]), is_captured=True))
        if type(value) is np.ndarray:
            return self.implicit_argument(id(value), value)
        if hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__"):
            raise Refusal(f"a kernel cannot capture a {type(value).__name__}", "Pass it as an argument.")
        return Static(value)

    def scalar(self, value: Value) -> Scalar:
        if isinstance(number := self.number(value), Complex):
            raise Refusal("expected a real number, not a complex one", "Take `z.real`, `z.imag` or `abs(z)`.")
        return number

    def load(self, view: View, indices: Indices) -> Numeric:
        """The element that the view's buffer has at these indices."""
        loads = (ir.Load(view.buffer, at, span=self.span) for at in places(indices, view.is_complex))
        parts = [self.arithmetic.value(load) for load in loads]
        return Complex(*parts) if view.is_complex else parts[0]

    def number(self, value: Value) -> Numeric:
        if isinstance(value, View) and not value.shape:
            return self.load(value, value.indices(()))
        if not isinstance(value, Scalar | Complex):
            indexable = hasattr(value, "shape")
            remedy = "Index every axis, or pass an argument of the rank that the kernel expects."
            raise Refusal(f"expected a number, not {describe(value)}", remedy if indexable else "Use a number here.")
        return value

    def kept(self, value: Value) -> Scalar:
        """The number that it is now, whatever is stored later."""
        return self.writer.freeze_number(self.scalar(value))

    def kept_number(self, value: Value) -> Numeric:
        number = self.number(value)
        return number.map(self.kept) if isinstance(number, Complex) else self.kept(number)

    def truth(self, value: Value) -> ir.Expr:
        if isinstance(value, Static):
            is_fixed = value.value is None or isinstance(value.value, str | Closure)
            return ir.Const(bool(value.value if is_fixed else self.watch("bool({0})", value.value)), BOOL)
        if isinstance(value, tuple):
            return ir.Const(bool(value), BOOL)
        if isinstance(value, Growing):
            return build.op("ne", self.writer.keep(ir.Load(value.length)), build.ZERO)
        if isinstance(number := self.number(value), Complex):
            return build.op("or", *map(self.arithmetic.truth, number.parts))
        return self.arithmetic.truth(number)

    def integer(self, value: Value, role: str) -> ir.Expr:
        number = self.scalar(value)
        if not all(t.dtype.is_integer or (t.dtype is BOOL and (t.weak or number.cases)) for t in number.types):
            remedy = "Divide with //, cast it with int(...), or pass integers."
            raise Refusal(f"{role} must be an integer, not {number.dtype}", remedy)
        lowest, highest = INT64.limits
        if number.constant is not None:
            return ir.Const(int(min(max(number.constant, lowest), highest)))
        if number.dtype is DType.UINT64 or not all(each.is_exact_in(INT64) for each in number.types):
            if number.cases:
                return unions.among([(when, self.integer(member, role)) for when, member in number.members])
            return build.cast(build.op("min", number.expr, build.const(highest, DType.UINT64)), INT64)
        return number.to(INT64)

    def is_size(self, expr: ir.Expr) -> bool:
        return is_arithmetic(expr) and variables(expr) <= self.ranges.intervals.keys()

    def shape(self, value: Value) -> Indices:
        return tuple(map(self._extent, value if isinstance(value, tuple) else (value,)))

    def _extent(self, value: Value) -> ir.Expr:
        expr = simplify_expr(self.integer(value, "a shape"), self.ranges)
        self.prefer_values(expr)
        if may_fault(expr) and not touched(expr) and not variables(expr):
            raise ShapeError("a shape divides by zero, or has a negative power", self.span, "Check the arguments.")
        return expr if self.writer.is_of_lengths(expr) else self.writer.keep(expr)

    def room_for(self, extent: ir.Expr) -> ir.Expr:
        """A bound that can be allocated. Where none is known it is a capacity, which the caller raises if need be."""
        if self.is_size(extent):
            return extent
        low, high = self.integers.interval(extent)
        if low < 0:
            self.require_shapes(build.op("ge", extent, build.ZERO), "a shape has a negative extent")
        if known := self._bound(extent) or (high <= _MOST_SPARE and ir.Const(max(high, 0))):
            return simplify_expr(build.op("max", known, build.ZERO), self.ranges)
        return self._capacity_for(extent)

    def _bound(self, extent: ir.Expr) -> ir.Expr | None:
        """In the sizes alone, for a formula that grows with lengths whose room is known."""
        if self.is_size(extent):
            return extent
        match extent:
            case _ if room := self.writer.room_of(extent):
                return room
            case ir.Var() if extent in self.loops:
                return self._bound(linear.sub(self.loops[extent][1].stop, 1))
            case ir.Op("min", (a, b)):
                return self._bound(a) or self._bound(b)
            case ir.Op("add" | "max" as name, (a, b)) if (first := self._bound(a)) and (second := self._bound(b)):
                return build.op(name, first, second)
            case ir.Op("mul" | "floordiv" as name, (a, ir.Const(by) as b)) | ir.Op(
                "mul" as name, (ir.Const(by) as b, a)
            ):
                return build.op(name, first, b) if by > 0 and (first := self._bound(a)) else None
            case ir.Op("sub", (a, b)) if self.integers.interval(b)[0] >= 0:
                return self._bound(a)
        return None

    def affordable(self, shape: Indices, room: Indices) -> Indices:
        """The room, unless it may be vast, as that for all pairs in a short slice of a long tensor is."""
        typical = Ranges({var: (n, n) for var, n in (*self.integers.typical.items(), *self.capacities)}, {})
        is_small = math.prod(typical.interval(each)[1] for each in room) <= _MOST_ROOM
        if shape == room or (is_small and not self._is_open(shape, room)):
            return room
        axes = zip(shape, room, strict=True)
        return tuple(
            n if self.is_size(n) else most if self.is_capacity(most) else self._capacity_for(n) for n, most in axes
        )

    def _is_open(self, shape: Indices, room: Indices) -> bool:
        """Whether several of its lengths vary, and one of them has no known bound."""
        varying = [most for extent, most in zip(shape, room, strict=True) if not self.is_size(extent)]
        return len(varying) > 1 and any(map(self.is_capacity, variables(varying)))

    def flat_room(self, shape: Indices, room: Indices) -> Indices | None:
        """That of a vector for its elements, where a loop may make it long on one axis now, and on another later."""
        if not (self.integers.depth and self._is_open(shape, room)):
            return None
        if self.integers.depth == 1 and not any(map(self.writer.depends_on_data, shape)):
            self._prefer_unrolled()
        count: ir.Expr = build.ONE
        for extent in shape:  # it stops growing once it is hopeless, so it cannot overflow
            most = build.op("floordiv", ir.Const(2 * LARGEST_SIZE), build.op("max", extent, build.ONE))
            count = self.writer.keep(build.op("mul", build.op("min", count, most), extent))
        return (self._capacity_for(count),)

    def _prefer_unrolled(self) -> None:
        """The open loop, if it is short, as one over the stages of an FFT is. The shapes of each are then constants."""
        around = [node for _, node, _ in self.trail]
        for stmt, loop in self.loops.values():
            if stmt in around:
                self.prefer_values(count := linear.extent(loop))
                if isinstance(count, ir.Const) and count.value <= _MOST_STAGES:
                    self.storage.require(stmt, Way.UNROLLED)

    def _capacity_for(self, extent: ir.Expr) -> ir.Var:
        self.require_room(extent, capacity := self.new_capacity())
        return capacity

    def new_capacity(self) -> ir.Var:
        capacity = ir.Var(self.writer.names.fresh("capacity"))
        self.capacities.append((capacity, _TYPICAL_CAPACITY))
        self.ranges.intervals[capacity] = ir.SMALLEST_SIZE, LARGEST_SIZE
        return capacity

    def is_capacity(self, room: ir.Expr) -> TypeGuard[ir.Var]:
        return any(room == capacity for capacity, _ in self.capacities)

    def require_room(self, extent: ir.Expr, capacity: ir.Var) -> None:
        fault = ir.Fault(OutOfRoom, capacity.name)
        self.writer.keep(ir.Check(extent, (build.ZERO, linear.add(capacity, 1)), fault, span=self.span))

    def constant(self, value: Value, role: str) -> int:
        expr = simplify_expr(self.integer(value, role), self.ranges)
        self.require_constant(expr)
        if not isinstance(expr, ir.Const):
            raise Refusal(f"{role} must be known while compiling", "Use a constant, or loop with `const_range`.")
        return int(expr.value)

    def require_values(self, expr: ir.Expr) -> None:
        """Starts again with the values of the scalar arguments behind this expression, if there are any."""
        if positions := self.writer.arguments_behind(expr):
            raise NeedsValue(set(positions))

    def require_constant(self, expr: ir.Expr) -> None:
        """Starts again with whatever could make it one: those values, or a short loop unrolled."""
        for stmt, loop in (self.loops[var] for var in self.loops if var in variables(expr)):
            self.prefer_values(count := linear.extent(loop))
            if self.integers.interval(count)[1] <= MOST_UNROLLED_UNASKED:
                self.storage.require(stmt, Way.UNROLLED)
        self.require_values(expr)

    def prefer_values(self, extent: ir.Expr) -> None:
        """The same, unless the extent depends on data too, so that those values would not decide it."""
        if not self.writer.depends_on_data(extent):
            self.require_values(extent)

    def note_length(self, stop: ir.Expr) -> None:
        """An argument that ends many slices is a size in all but name, and far cheaper to compile as a constant."""
        if self.writer.arguments_behind(stop) and not self.writer.depends_on_data(stop):
            self.counts["slices"] += 1
            if self.counts["slices"] > _MOST_SLICES:
                self.require_values(stop)

    def dtype(self, value: Value) -> ElementType:
        try:
            return element_type(value.value if isinstance(value, Static) else None)
        except (TypeError, ValueError, SyntaxError, DeprecationWarning):
            label = repr(value.value) if isinstance(value, Static) else describe(value)
            remedy = f"Use one of {', '.join(map(str, (*DType, *ComplexType)))}."
            if isinstance(value, Scalar):
                remedy = "Put the extents of a shape in one tuple, and give the dtype after it."
            raise Refusal(f"{label} is not a supported dtype", remedy) from None


def _prepared(callee: Any) -> Function:
    return Function(callee if isinstance(callee, Source) else read_source(callee))


_prepared_once = cache(_prepared)
