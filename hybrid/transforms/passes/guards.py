"""Guards: those that keep a nest rectangular while it is rewritten, their return to loop bounds, and their removal."""

from collections.abc import Callable, Collection
from dataclasses import replace

from hybrid.analysis.places import Place, loops_on, map_nested
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.rebuilding import map_operands
from hybrid.ir.traversal import bounds_of, conjuncts, is_arithmetic, loops_in, may_fault, touched, variables

_FAR = 2**61  # sums of two numbers within this cannot overflow
Less = Callable[[ir.Expr, ir.Expr], bool | None]  # whether one index is below another, or None if that varies


def guarded(block: ir.Block, condition: ir.Expr) -> ir.Block:
    """The block, run only where the condition holds. The test stands inside its loops, so perfect nests stay so."""

    def guard(stmt: ir.Stmt) -> ir.Stmt:
        match stmt:
            case ir.Allocate():
                return stmt
            case ir.For(_, start, stop, body) if not touched((start, stop)):
                return replace(stmt, body=guarded(body, condition))
            case ir.If(own, _, ()) if is_arithmetic(own):
                return replace(stmt, condition=build.op("and", own, condition))
        return ir.If(condition, (stmt,))

    if condition == build.TRUE:
        return block
    # No loop can leave a block that works out its bounds, so there the test need not stand between any loops.
    bounds = bounds_of(loops_in(block))
    if any(isinstance(stmt, ir.Allocate) and stmt.buffer in touched(bounds) for stmt in block):
        return (ir.If(condition, block),)
    return tuple(map(guard, block))


def tighten_guards(
    program: ir.Program, wanted: Callable[[ir.For], bool] = lambda _: True, lanes: Collection[ir.Var] = ()
) -> ir.Program:
    """A test that guards a wanted loop's whole body moves out of the loop, or becomes one of its bounds.

    `lanes` are the loop variables of loops that will be vectors, besides those that the user marked.
    """

    def visit(block: ir.Block, place: Place) -> ir.Block:
        inner = (map_nested(stmt, place, visit) for stmt in block)
        return tuple(_tightened(s, place, lanes) if isinstance(s, ir.For) and wanted(s) else s for s in inner)

    return replace(program, body=visit(program.body, Place(program)))


def _tests(stmt: ir.Stmt) -> list[ir.Expr]:
    if isinstance(stmt, ir.If) and not stmt.otherwise and not may_fault(stmt.condition):
        return list(filter(is_arithmetic, conjuncts(stmt.condition)))
    return []


def _under(tests: list[ir.Expr], block: ir.Block) -> ir.Block:
    return (ir.If(build.all_of(tests), block),) if tests else block


def _bounded(loop: ir.For, test: ir.Expr, ranges: Ranges) -> ir.For | None:
    """With only the iterations that pass the test, if a bound can say so without overflowing."""
    excess = linear.as_negative(test)
    slope = linear.slope(excess, loop.var) if excess and not ranges.overflows(test) else None
    if not (excess and isinstance(slope, ir.Const) and slope.value):
        return None
    rest, step = linear.sub(excess, linear.mul(slope, loop.var)), int(slope.value)
    bound = linear.ceil_div(linear.sub(0, rest) if step > 0 else linear.add(rest, 1), abs(step))
    if ranges.overflows(bound):
        return None
    if step > 0:
        return replace(loop, stop=build.op("min", loop.stop, bound))
    return replace(loop, start=build.op("max", loop.start, bound))


def _clamped(test: ir.Expr, loop_var: ir.Var, ranges: Ranges) -> ir.Expr:
    """The same comparison, with the side that the loop variable leaves alone held to just beyond the other's range."""
    if not (isinstance(test, ir.Op) and linear.as_negative(test)):
        return test
    still, moving = sorted(test.args, key=lambda side: loop_var in variables(side))
    low, high = ranges.interval(moving)
    if max(-low, high) > _FAR:
        return test
    near = build.op("min", build.op("max", still, ir.Const(low - 1)), ir.Const(high + 1))
    return replace(test, args=tuple(near if side is still else side for side in test.args))


def _tightened(loop: ir.For, place: Place, vectors: Collection[ir.Var]) -> ir.Stmt:
    tests = [_tests(stmt) for stmt in loop.body if not isinstance(stmt, ir.Allocate)]
    common = [test for test in dict.fromkeys(tests[0] if tests else ()) if all(test in own for own in tests)]
    if not common:
        return loop
    body: ir.Block = ()
    for stmt in loop.body:
        if isinstance(stmt, ir.If):
            body += _under([test for test in conjuncts(stmt.condition) if test not in common], stmt.then)
        else:
            body += (stmt,)
    # The lanes of a vector must agree on the length of the loops inside it.
    lanes = {*vectors, *(outer.var for outer in loops_on(place.path) if outer.hint == "vectorize")}
    ranges = place.ranges.within(loop)
    outside, inside = [], []
    for test in common:
        spellings = () if variables(test) & lanes else (test, _clamped(test, loop.var, ranges))
        if loop.var not in variables(test):
            outside.append(test)
        elif bounded := next(filter(None, (_bounded(loop, each, ranges) for each in spellings)), None):
            loop = bounded
        else:
            inside.append(test)
    return _under(outside, (replace(loop, body=_under(inside, body)),))[0]


def without_decided(expr: ir.Expr, loop_var: ir.Var, less: Less) -> ir.Expr:
    """Without the clamps, wraps and tests of the loop variable whose outcome is known, as it is away from an edge."""
    expr = map_operands(expr, lambda operand: without_decided(operand, loop_var, less))
    match expr:
        case ir.Select(condition, then, otherwise):
            return build.select(condition, then, otherwise)
        case ir.Op(name, args) if args[0].dtype is BOOL:
            return build.op(name, *args, span=expr.span)
        case ir.Op(_, args) if args[0].dtype is INT64 and loop_var in variables(expr):
            return (is_arithmetic(expr) and _chosen(expr, less)) or expr
    return expr


def _chosen(op: ir.Op, less: Less) -> ir.Expr | None:
    def either(a: ir.Expr, b: ir.Expr, if_less: ir.Expr, otherwise: ir.Expr) -> ir.Expr | None:
        return {True: if_less, False: otherwise, None: None}[less(a, b)]

    match op.name, op.args:
        case ("lt", (a, b)) | ("gt", (b, a)):
            return either(a, b, build.TRUE, build.FALSE)
        case ("ge", (a, b)) | ("le", (b, a)):
            return either(a, b, build.FALSE, build.TRUE)
        case "eq" | "ne", (a, b) if less(a, b) or less(b, a):
            return build.const(op.name == "ne", BOOL)
        case "min", (a, b):
            return either(a, b, a, b)
        case "max", (a, b):
            return either(a, b, b, a)
        case "abs", (a,):
            return either(a, build.ZERO, build.op("neg", a), a)
        case "wrap", (a, extent):
            return either(a, build.ZERO, build.op("add", a, extent), a)
        case "mod", (a, period):
            for turns in (0, 1, -1):
                low, high = (ir.Op("mul", (ir.Const(count), period), INT64) for count in (turns, turns + 1))
                if less(a, low) is False and less(a, high):
                    return linear.sub(a, low)
    return None
