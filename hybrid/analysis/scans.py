"""Recognises scans, for both planners: loops that carry a scalar to the next iteration, and use it on the way.

A *link* is what one iteration does to the scalar. Links can be regrouped if two of them make another of their form:

    h = op(h, term)         a running sum or extremum
    h = scale * h + term    a linear recurrence, or with no term a running product
    h = term                a delay
"""

from collections.abc import Callable
from dataclasses import dataclass

from hybrid.analysis.dependence import sole_reducer
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64, DType
from hybrid.ir.operators import OPERATORS, may_reorder
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import (
    accesses,
    allocated,
    find,
    is_arithmetic,
    loops_in,
    may_fault,
    results_of,
    touched,
    variables,
    vars_of,
    walk,
    written,
)

LINEAR, DELAY = "linear", "delay"
_FARTHEST = 4  # iterations back, that an element may be carried for
_Parts = tuple[ir.Expr | None, ir.Expr | None]  # a scale and a term, where None is none at all


@dataclass(frozen=True)
class Link:
    op: str  # a reducer, LINEAR or DELAY
    term: ir.Expr | None
    scale: ir.Expr | None = None  # a float's is a float64, as a scale near one loses much by being rounded


@dataclass(frozen=True)
class Scan:
    """A scalar that a loop assigns in one statement, from values that are ready before anything uses the scalar."""

    store: ir.Store
    first: int  # the position in the loop's body of the first statement that uses the scalar
    last: int  # and that of the store
    link: Link | None  # if it can be regrouped

    @property
    def state(self) -> ir.Load:
        return ir.Load(self.store.buffer)


def carried_scalars(program: ir.Program, loop: ir.For) -> list[ir.Buffer]:
    """Those that outlive an iteration, and are more than the results of reductions."""
    scalars = (each for each in results_of(loop.body) if ir.in_register(program, each))
    uses = ((each, accesses(loop.body, each)) for each in scalars)
    return [each for each, own in uses if not (sole_reducer(own) and may_reorder(each.dtype, program.strict))]


def scans_of(program: ir.Program, loop: ir.For) -> list[Scan] | None:
    """One for each scalar that the loop carries, if all have that form. `Isolate` gives it to them."""
    scans = []
    for scalar in carried_scalars(program, loop):
        users = [at for at, stmt in enumerate(loop.body) if scalar in touched(stmt)]
        writers = [at for at in users if scalar in written(loop.body[at : at + 1])]
        store = loop.body[writers[0]]
        if len(writers) > 1 or not isinstance(store, ir.Store) or may_fault(store):
            return None
        operands = touched(store.value) - {scalar}
        if operands & written(loop.body[users[0] : writers[0]]) or loop.var in find(store.value, ir.Var):
            return None
        if not all(ir.in_register(program, each) for each in operands):
            return None
        scans.append(Scan(store, users[0], writers[0], link_of(store.value, ir.Load(scalar), program.strict)))
    return sorted(scans, key=lambda scan: scan.last)


def previous_element(loop: ir.For, buffer: str) -> ir.Load | None:
    """A load of an element that the iteration before has used, as `y[i - 1]` is after `y[i]`: the farthest back."""
    inner, private = vars_of(loops_in(loop.body)), allocated(loop.body)
    uses = [use for use in accesses(loop.body) if use.buffer.name == buffer and use.buffer not in private]
    uses = [use for use in uses if is_arithmetic(use.indices) and not variables(use.indices) & inner]

    def is_same(first: ir.Indices, second: ir.Indices) -> bool:
        return all(linear.sub(a, b) == build.ZERO for a, b in zip(first, second, strict=True))

    found = None
    loads = [use for use in uses if isinstance(use, ir.Load) and loop.var in variables(use.indices)]
    for write in (use for use in uses if isinstance(use, ir.Store | ir.Update)):
        for back in range(1, _FARTHEST + 1):
            before = substitute(write.indices, {loop.var: linear.sub(loop.var, back)})
            if not (load := next((each for each in loads if is_same(each.indices, before)), None)):
                break
            found = load
    return found


def link_of(value: ir.Expr, state: ir.Load, strict: bool) -> Link | None:
    dtype = state.dtype
    if not _uses(value, state):
        return Link(DELAY, value)
    if dtype.is_half or not may_reorder(dtype, strict):
        return None
    for op in dict.fromkeys(each.name for each in find(value, ir.Op) if OPERATORS[each.name].identity):
        if not (op == "mul" and dtype.is_float) and (term := _term(value, state, op)):
            return Link(op, term)
    parts, exact = (as_linear(value, state, each) for each in (dtype, FLOAT64 if dtype.is_float else dtype))
    return Link(LINEAR, parts[1], exact[0]) if parts and exact else None


def _uses(expr: ir.Expr, state: ir.Load) -> bool:
    return any(node == state for node in walk(expr) if isinstance(node, ir.Load))


def _term(value: ir.Expr, state: ir.Load, op: str) -> ir.Expr | None:
    """For `op(state, term)`, the term. `lesser` and `greater` skip a NaN on their right, so theirs is never one."""
    nothing = build.identity(op, state.dtype)
    match value:
        case _ if value == state:
            return nothing
        case ir.Select(test, then, otherwise) if not _uses(test, state):
            one, other = _term(then, state, op), _term(otherwise, state, op)
            return one and other and ir.Select(test, one, other)
        case ir.Op("sub", (left, right)) if op == "add":
            return _term(build.op("add", left, build.op("neg", right)), state, op)
        case ir.Op(name, (left, right)) if name == op:
            skips = op in ("lesser", "greater")
            left, right = (left, right) if skips or _uses(left, state) else (right, left)
            if not _uses(right, state) and (inner := _term(left, state, op)):
                return right if inner == nothing and not skips else build.op(op, inner, right)
    return None


def as_linear(value: ir.Expr, state: ir.Load, dtype: DType) -> _Parts | None:
    """For `scale * state + term`, however it is spelled: the two, worked out in this dtype."""
    one, zero = build.const(1, dtype), build.identity("add", dtype)

    def each(parts: _Parts | None, change: Callable[[ir.Expr], ir.Expr]) -> _Parts | None:
        return parts and (parts[0] and change(parts[0]), parts[1] and change(parts[1]))

    def split(expr: ir.Expr) -> _Parts | None:
        if not _uses(expr, state):
            return None, build.cast(expr, dtype)
        # Integers wrap, so any that are as wide as the state have the same low bits.
        is_wide = expr.dtype.is_integer and dtype.is_integer and expr.dtype.size >= dtype.size
        match expr:
            case _ if not (is_wide or (expr.dtype.is_float and dtype.is_float and not expr.dtype.is_half)):
                return None
            case ir.Load():
                return (one, None) if expr == state else None
            case ir.Cast(inner):
                return split(inner)
            case ir.Op("neg", (inner,)):
                return each(split(inner), lambda part: build.op("neg", part))
            case ir.Op("sub", (left, right)):
                return split(build.op("add", left, build.op("neg", right)))
            case ir.Op("add", (left, right)) if (a := split(left)) and (b := split(right)):
                scale, term = (build.op("add", x, y) if x and y else x or y for x, y in zip(a, b, strict=True))
                return scale, term
            case ir.Op("mul", (left, right)) if not (_uses(left, state) and _uses(right, state)):
                inner, by = (left, right) if _uses(left, state) else (right, left)
                factor = build.cast(by, dtype)
                return each(split(inner), lambda part: factor if part == one else build.op("mul", part, factor))
            case ir.Op("div", (inner, by)) if not _uses(by, state):
                return each(split(inner), lambda part: build.op("div", part, build.cast(by, dtype)))
            case ir.Select(test, left, right) if not _uses(test, state) and (a := split(left)) and (b := split(right)):
                scale, term = ((x or y) and ir.Select(test, x or zero, y or zero) for x, y in zip(a, b, strict=True))
                return scale, term
        return None

    return split(value)
