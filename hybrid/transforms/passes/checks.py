"""Removes the checks that are proved to pass, and the wrap-around of indices that are proved not to be negative.

A frontend checks every index. So an access is unchecked only if this pass has a proof for it. Values in memory get
names, so that a proof can use what a test or a clamp has shown about an index.

A nest whose safety depends only on run-time scalars and sizes, as with `x[i + k]`, is versioned: written out twice,
under one test ahead of it. The test is a guess from interval arithmetic; the proofs are the usual ones.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import TypeGuard

from hybrid.analysis.bounds import is_always_reached, proves, proves_between, proves_less
from hybrid.analysis.places import Guard, Place, loops_on, map_nested, map_statements, nested_blocks, node_paths
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, DType
from hybrid.ir.operators import OPERATORS, Rule
from hybrid.ir.rebuilding import Names, clone, map_blocks, map_operands, replace_each
from hybrid.ir.traversal import accesses, blocks, find, node_count, statements, touched, unstable, variables
from hybrid.transforms.passes.simplify import simplify_expr

_EXACT = ("min", "max", "floor", "ceil", "trunc", "round")  # a math function may differ between vectors and scalars
_LARGEST = 60  # nodes in a formula that is worth remembering


def remove_proved_checks(program: ir.Program) -> ir.Program:
    return replace(program, body=without_proved_checks(program.body, Place(program)))


def without_proved_checks(block: ir.Block, place: Place) -> ir.Block:
    return _block(block, place, Values.behind_checks(block))


def _block(block: ir.Block, place: Place, values: Values) -> ir.Block:
    """The conditions and bounds of `place` are written in the names that `values` gives."""
    result = []
    for stmt in block:
        changing = unstable((stmt,)) if values.followed else ()
        values = values.without(changing) if isinstance(stmt, ir.While) else values
        stmt = map_operands(stmt, lambda operand: _expr(operand, place, values))  # noqa: B023
        frames = [_named(frame, values) for _, frame in nested_blocks(stmt)]
        inside = values.without(changing if isinstance(stmt, ir.For) else ())
        changed = (_block(b, place.within(f), inside.without(())) for b, f in zip(blocks(stmt), frames, strict=True))
        result.append(map_blocks(stmt, lambda _: next(changed)))  # noqa: B023
        match stmt:
            case ir.If(_, (*_, ir.Break() | ir.Continue())):
                place = place.within(frames[1])
        values = values.after(stmt) if isinstance(stmt, ir.Store) else values.without(changing)
    return tuple(result)


def _named(frame: ir.For | Guard, values: Values) -> ir.For | Guard:
    if isinstance(frame, ir.For):
        return map_operands(frame, values.of)
    return frame if frame.condition is None else Guard(values.of(frame.condition), frame.holds)


def _expr(expr: ir.Expr, place: Place, values: Values) -> ir.Expr:
    if isinstance(expr, ir.Select):
        condition = _expr(expr.condition, place, values)
        test = values.of(condition)
        then = _expr(expr.then, place.within(Guard(test)), values)
        otherwise = _expr(expr.otherwise, place.within(Guard(test, holds=False)), values)
        return replace(expr, condition=condition, then=then, otherwise=otherwise)
    expr = map_operands(expr, lambda operand: _expr(operand, place, values))
    match expr:
        case ir.Op("wrap", (index, extent)):
            if proves_less(place, build.ZERO, values.of(index), or_equal=True):
                return index
            if proves_less(place, values.of(index), build.ZERO):
                return build.op("add", index, extent)
        case ir.Check(value, (low, high)):
            # For an index, 0 is as good a bound, and it cannot wrap as the negative of a length that is data might.
            lows = (build.ZERO, low) if touched(high) and high.dtype is INT64 and low == linear.sub(0, high) else (low,)
            if any(proves_between(place, *map(values.of, (each, value, high))) for each in lows):
                return value
        case ir.Check(value, ()) if proves(place, values.of(build.passes(expr))):
            return value
    return expr


@dataclass(frozen=True)
class Values:
    """What is known at one point of a program. Equal formulas from `of` have equal values, wherever they were made."""

    followed: frozenset[ir.Buffer]
    _elements: dict[ir.Load, ir.Expr] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=count)

    @staticmethod
    def behind_checks(block: ir.Block) -> Values:
        """Follows only the buffers on which a check may depend, and the variables that hold tests of them."""
        followed = touched(find(block, ir.Check))
        stores = [stmt for stmt in statements(block) if isinstance(stmt, ir.Store) and not stmt.indices]
        while more := touched([store.value for store in stores if store.buffer in followed]) - followed:
            followed |= more
        tests = {store.buffer for store in stores if store.buffer.dtype is BOOL and touched(store.value) & followed}
        return Values(frozenset(followed | tests))

    def of(self, expr: ir.Expr) -> ir.Expr:
        """A formula that loads from no followed buffer."""
        if not self.followed:
            return expr
        match expr := map_operands(expr, self.of):
            case ir.Load(buffer, indices) if buffer in self.followed:
                return self._unknown(expr) if touched(indices) else self._elements.setdefault(expr, self._unknown(expr))
            case ir.Op(name) if expr.dtype.is_float and name not in _EXACT:
                return self._unknown(expr)
            case ir.Op(name, args) if OPERATORS[name].rule is Rule.COMPARE and _is_narrow(args[0].dtype):
                return replace(expr, args=tuple(build.cast(arg, INT64) for arg in args))
        return expr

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

    def _unknown(self, expr: ir.Expr) -> ir.Expr:
        return ir.Var(f"value {next(self._numbers)}?", expr.dtype)


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_integer and dtype.size < INT64.size


def hoist_checks(program: ir.Program) -> ir.Program:
    if not (program.scalars or program.sizes):
        return program
    names = Names(program)

    def visit(block: ir.Block, place: Place) -> ir.Block:
        result = list[ir.Stmt]()
        for stmt in block:
            if isinstance(stmt, ir.For | ir.While):
                *ahead, nest = _with_conversions_ahead(stmt, place, names)
                result += *ahead, versioned(nest, place)
            else:
                result.append(map_nested(stmt, place, visit))
        return tuple(result)

    def versioned(nest: ir.Stmt, place: Place) -> ir.Stmt:
        test = _all_in_range(program, nest)
        if isinstance(test, ir.Const):
            return nest
        passed = place.within(Guard(test))
        fast = without_proved_checks((nest,), passed)
        if len(find(fast, ir.Check)) == len(find(nest, ir.Check)):
            return nest
        slow = replace_each(clone((nest,), names), ir.For, lambda loop: replace(loop, hint=""))
        return ir.If(test, map_statements(fast, passed, _with_known_limits), slow, span=nest.span)

    return replace(program, body=visit(program.body, Place(program)))


def _is_conversion(node: ir.Node) -> TypeGuard[ir.Check]:
    return isinstance(node, ir.Check) and node.fault.error is OverflowError


def _with_conversions_ahead(nest: ir.Stmt, place: Place, names: Names) -> ir.Block:
    """Whether a scalar argument fits a dtype, as in `x[i] + k`, is checked once if the nest is sure to ask."""
    parameters = {*place.program.scalars, *(size for size, _ in place.program.sizes)}
    results: dict[ir.Check, ir.Buffer] = {}
    for node, path in node_paths((nest,)):
        is_fixed = _is_conversion(node) and not touched(node) and variables(node) <= parameters
        if isinstance(node, ir.Check) and is_fixed and node not in results and is_always_reached(place, path):
            results[node] = ir.Buffer(names.fresh("checked"), node.dtype)
    ahead = (stmt for check, result in results.items() for stmt in (ir.Allocate(result), ir.Store(result, (), check)))
    return *ahead, replace_each(nest, ir.Check, lambda check: check.value if check in results else check)


def _all_in_range(program: ir.Program, nest: ir.Stmt) -> ir.Expr:
    """A condition on the parameters, under which the nest's unguarded indices neither wrap nor fault."""
    known = Ranges.of(program).with_parameters(program.scalars)
    conditions: dict[ir.Expr, None] = {}
    for node, path in node_paths((nest,)):
        low: ir.Expr
        match node:
            case ir.Op("wrap", (ir.Check(value), high)):
                low = build.ZERO
            case ir.Check(value, (low, high)) if value.dtype is INT64:
                pass
            case _:
                continue
        is_guarded = any(isinstance(frame, Guard) and frame.condition is not None for frame in path)
        if is_guarded and not _is_conversion(node):  # which a guard seldom protects
            continue
        ranges = known.within(*loops_on(path))
        for name, end, limit in (("ge", ranges.floor(value), low), ("lt", ranges.ceiling(value), high)):
            if end is not None and ranges.floor(limit) == limit:
                condition = simplify_expr(build.op(name, end, limit), known)
                conditions |= {} if isinstance(condition, ir.Const) else {condition: None}
    return build.all_of(conditions)


def _with_known_limits(loop: ir.Stmt, place: Place) -> ir.Stmt:
    """Writes `range(n)` over `x[i]` as `range(min(n, len(x)))`, so that the planner knows how long it may be."""
    if not (isinstance(loop, ir.For) and variables((loop.start, loop.stop)) & set(place.program.scalars)):
        return loop
    at_most = partial(proves_less, place, or_equal=True)
    for access in accesses(loop.body):
        for index, extent in zip(access.indices, access.buffer.shape, strict=True):
            first = linear.sub(loop.var, index)  # the loop variable's value at the axis's first element
            end = linear.add(first, extent)
            if isinstance(first, ir.Const) and at_most(first, loop.start) and at_most(loop.stop, end):
                return replace(loop, start=build.op("max", loop.start, first), stop=build.op("min", loop.stop, end))
    return loop
