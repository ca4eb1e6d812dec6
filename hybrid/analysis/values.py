"""Value numbering: names for the values in memory, so that a proof can use what a test or a store has shown of them.

A scalar may also have a range that it never leaves. An unknown value of such a scalar is like the variable of a loop
over that range, and that is how a proof is told of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

from hybrid.analysis.places import Guard, Place, nested_blocks
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, DType
from hybrid.ir.operators import OPERATORS, Rule
from hybrid.ir.rebuilding import map_blocks, map_operands
from hybrid.ir.traversal import blocks, bounds_of, find, loops_in, node_count, statements, touched, unstable, variables

_EXACT = ("min", "max", "floor", "ceil", "trunc", "round")  # a math function may differ between vectors and scalars
_LARGEST = 60  # nodes in a formula that is worth remembering
_LONGEST_STEP = 2**32


@dataclass(frozen=True)
class Range:
    """A value is at least each of the lows, and at most each of the highs."""

    lows: tuple[ir.Expr, ...]
    highs: tuple[ir.Expr, ...]


def behind_checks(block: ir.Block) -> frozenset[ir.Buffer]:
    """The buffers on which a check may depend, and the variables that hold tests of them."""
    checks = find(block, ir.Check)
    indexing = variables(checks)
    buffers = touched([*checks, *bounds_of(loop for loop in loops_in(block) if loop.var in indexing)])
    stores = [stmt for stmt in statements(block) if isinstance(stmt, ir.Store) and not stmt.indices]
    while more := touched([store.value for store in stores if store.buffer in buffers]) - buffers:
        buffers = buffers | more
    tests = {store.buffer for store in stores if store.buffer.dtype is BOOL and touched(store.value) & buffers}
    return frozenset(buffers | tests)


@dataclass(frozen=True)
class Values:
    """What is known at one point of a program. Equal formulas from `of` have equal values, wherever they were made."""

    followed: frozenset[ir.Buffer]
    ranges: Mapping[ir.Buffer, Range] = field(default_factory=dict)  # of followed scalars, far from overflowing
    _elements: dict[ir.Load, ir.Expr] = field(default_factory=dict)
    _bounded: dict[ir.Var, Range] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=count)

    def of(self, expr: ir.Expr) -> ir.Expr:
        """A formula that loads from no followed buffer."""
        if not self.followed:
            return expr
        match expr := map_operands(expr, self.of):
            case ir.Load(buffer, indices) if buffer in self.followed:
                if touched(indices):
                    return self._unknown(expr)
                if expr not in self._elements:
                    self._elements[expr] = self._unknown(expr, self.ranges.get(buffer))
                return self._elements[expr]
            case ir.Op(name) if expr.dtype.is_float and name not in _EXACT:
                return self._unknown(expr)
            case ir.Op("eq" | "ne" as name, (a, b)) if a.dtype is BOOL:
                opposite = build.op("invert", b)
                return ir.Select(a, b, opposite) if name == "eq" else ir.Select(a, opposite, b)
            case ir.Op(name, args) if OPERATORS[name].rule is Rule.COMPARE and _is_narrow(args[0].dtype):
                return replace(expr, args=tuple(build.cast(arg, INT64) for arg in args))
        return expr

    def knowing(self, place: Place, *formulas: ir.Expr) -> Place:
        """The place, with the ranges of the unknowns in these formulas."""
        for unknown in find(formulas, ir.Var) if self._bounded else ():
            if (known := self._bounded.get(unknown)) and unknown not in place.ranges.loops:
                place = self.knowing(place, *known.lows, *known.highs)
                ends: list[ir.Expr] = [ir.Op("add", (high, build.ONE), INT64) for high in known.highs]
                lows, stops = ([e for e in side if not place.ranges.may_wrap(e)] for side in (known.lows, ends))
                place = place.within(ir.For(unknown, linear.extreme("max", lows), linear.extreme("min", stops), ()))
        return place

    def within(self, place: Place, frame: ir.For | Guard) -> Place:
        """Inside a loop or a branch that is written in formulas."""
        if isinstance(frame, ir.For):
            return self.knowing(place, frame.start, frame.stop).within(frame)
        return (self.knowing(place, frame.condition) if frame.condition else place).within(frame)

    def without(self, buffers: Collection[ir.Buffer]) -> Values:
        """A copy, for after these may have been written."""
        return replace(self, _elements={at: value for at, value in self._elements.items() if at.buffer not in buffers})

    def after(self, store: ir.Store) -> Values:
        if store.buffer not in self.followed:
            return self
        value, later = self.of(store.value), self.without([store.buffer])
        if not store.indices and not touched(value) and node_count(value) <= _LARGEST:
            later._elements[ir.Load(store.buffer)] = value
        return later

    def across(self, block: ir.Block, changing: set[ir.Buffer], times: ir.Expr | None = build.ONE) -> Values:
        """After the block has run this often, or any number of times. A scalar that only steps cannot have gone far."""
        later = self.without(changing)
        for scalar in (scalar for scalar in self.ranges if scalar in changing):
            before, always = self.of(ir.Load(scalar)), self.ranges[scalar]
            lows, highs = (_furthest(before, sign * _drift(block, scalar, sign), times) for sign in (-1, 1))
            known = Range(always.lows + lows, always.highs + highs)
            later._elements[ir.Load(scalar)] = self._unknown(before, known)
        return later

    def _unknown(self, expr: ir.Expr, known: Range | None = None) -> ir.Expr:
        unknown = ir.Var(f"value {next(self._numbers)}?", expr.dtype)
        if known:
            self._bounded[unknown] = known
        return unknown


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_integer and dtype.size < INT64.size


def _furthest(start: ir.Expr, step: float, times: ir.Expr | None) -> tuple[ir.Expr, ...]:
    """It is not folded, because constants wrap unseen."""
    if not step:
        return (start,)
    if math.isinf(step) or times is None:
        return ()
    return (ir.Op("add", (start, ir.Op("mul", (times, ir.Const(int(step))), INT64)), INT64),)


def step_of(write: ir.Store | ir.Update) -> tuple[float, float]:
    """The least and the most that it adds to an int64 scalar."""

    def added(value: ir.Expr) -> list[ir.Expr]:
        if isinstance(value, ir.Select):
            return added(value.then) + added(value.otherwise)
        return [value if isinstance(write, ir.Update) else linear.sub(value, ir.Load(write.buffer))]

    if isinstance(write, ir.Update) and write.op != "add":
        return -math.inf, math.inf
    ends = [end for step in added(write.value) for end in Ranges({}, {}).interval(step)]
    return min(ends), max(ends)


def _drift(block: ir.Block, scalar: ir.Buffer, sign: int) -> float:
    """The furthest that the block, or any part of it, can move a scalar in one direction."""
    total = 0.0
    for stmt in block:
        inside = max((_drift(inner, scalar, sign) for inner in blocks(stmt)), default=0)
        match stmt:
            case ir.Store(buffer) | ir.Update(buffer) if buffer == scalar:
                total += max(0, *(sign * end for end in step_of(stmt)))
            case ir.Allocate(buffer) if buffer == scalar:
                return math.inf
            case ir.For(_, ir.Const(start), ir.Const(stop)) if inside:
                total += inside * max(1, stop - start)
            case ir.For() | ir.While() if inside:
                return math.inf
            case _:
                total += inside
    return total if total <= _LONGEST_STEP else math.inf


Change = Callable[[ir.Stmt, Place, Values], ir.Stmt]


def map_knowing(block: ir.Block, place: Place, values: Values, change: Change) -> ir.Block:
    """With each statement's own operands changed. The frames of the place that `change` is given are in formulas."""
    result = []
    for stmt in block:
        changing = unstable((stmt,)) if values.followed else set()
        values = values.across((stmt,), changing) if isinstance(stmt, ir.While) else values
        stmt = change(stmt, place, values)
        frames = [_named(frame, values) for _, frame in nested_blocks(stmt)]
        inside, count = values, None
        if frames and isinstance(loop := frames[0], ir.For):
            count = build.op("max", linear.extent(loop), build.ZERO) if values.ranges else None
            if count and (touched(count) or not values.knowing(place, loop.start, loop.stop).ranges.can_count(loop)):
                count = None
            inside = values.across(loop.body, changing, count and linear.sub(loop.var, loop.start))
        pairs = zip(blocks(stmt), frames, strict=True)
        changed = (map_knowing(inner, values.within(place, f), inside.without(()), change) for inner, f in pairs)
        result.append(map_blocks(stmt, lambda _: next(changed)))  # noqa: B023
        match stmt:
            case ir.If(_, (*_, ir.Break() | ir.Continue())):
                place, values = values.within(place, frames[1]), values.across(stmt.otherwise, unstable(stmt.otherwise))
            case ir.Store():
                values = values.after(stmt)
            case ir.For():
                values = values.across(stmt.body, changing, count)
            case _:
                values = values.across((stmt,), changing)
    return tuple(result)


def _named(frame: ir.For | Guard, values: Values) -> ir.For | Guard:
    if isinstance(frame, ir.For):
        return map_operands(frame, values.of)
    return frame if frame.condition is None else Guard(values.of(frame.condition), frame.holds)
