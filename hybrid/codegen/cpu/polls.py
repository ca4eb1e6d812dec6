"""Lets Ctrl-C into a loop that may run for long.

Such a loop subtracts the cost of each iteration from a budget, and asks the runtime whether to stop only when
that is spent. Short loops get no poll. Nor does an innermost loop that steps through a tensor: memory bounds its time.
"""

import ast
import math
from collections import Counter
from dataclasses import replace

from hybrid.analysis.ranges import Ranges
from hybrid.analysis.values import step_of
from hybrid.codegen import syntax
from hybrid.codegen.cpu.abi import INTERRUPTED
from hybrid.codegen.cpu.function import FunctionBuilder
from hybrid.codegen.cpu.idioms import unchecked
from hybrid.codegen.forms import unconditional_loads
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import Access, accesses, blocks, jumps, may_fault, operands, statements, touched, walk

# Costs count the nodes that are evaluated, which is a few for each instruction.
_BUDGET = 2**20
_LONG = 2**24
_UNKNOWN_TRIPS = 256  # what to charge for a loop that neither polls nor shows its length
_UNKNOWN_STEPS = 4096  # and for a search, which may cross a whole tensor
_LEFT = "budget left"  # the space keeps it apart from every name in the program


def with_polls(program: ir.Program) -> ir.Program:
    ranges = Ranges.typical(program).with_parameters(var for var in program.scalars if var.dtype.is_integer)
    return replace(program, body=_block(program.body, ranges)[0])


def _block(block: ir.Block, ranges: Ranges) -> tuple[ir.Block, float, ir.Expr]:
    """With its whole cost, which may be infinite, and the part of that which no poll inside it accounts for."""
    done = [_statement(stmt, ranges) for stmt in block]
    return tuple(each[0] for each in done), sum(each[1] for each in done), linear.add(*(each[2] for each in done))


def _statement(stmt: ir.Stmt, ranges: Ranges, sharers: float = 1) -> tuple[ir.Stmt, float, ir.Expr]:
    """`sharers` counts the iterations of the parallel loops directly around it."""
    own = 1 + sum(1 for _ in walk(operands(stmt)))
    if isinstance(stmt, ir.If):
        then, otherwise = (_block(arm, ranges) for arm in blocks(stmt))
        branch = replace(stmt, then=then[0], otherwise=otherwise[0])
        return branch, own + then[1] + otherwise[1], linear.add(own, then[2], otherwise[2])
    if not isinstance(stmt, ir.For | ir.While):
        return stmt, own, ir.Const(own)
    trips, inside = sharers * _trips(stmt, ranges), ranges.within(stmt) if isinstance(stmt, ir.For) else ranges
    if _is_parallel(stmt) and len(stmt.body) == 1 and _is_parallel(stmt.body[0]):
        inner, cost, unaccounted = _statement(stmt.body[0], inside, trips)  # they must stay directly nested
        return replace(stmt, body=(inner,)), cost, unaccounted
    body, whole, unaccounted = _block(stmt.body, inside)
    cost, each = trips * (own + whole), linear.add(own, unaccounted)
    if cost < _LONG:
        return replace(stmt, body=body), cost, linear.mul(each, int(trips))
    if isinstance(stmt, ir.For) and _is_bounded_by_memory(stmt):
        charged = _trips_at_run_time(stmt, ranges) or (_UNKNOWN_TRIPS if trips == math.inf else int(trips))
        return replace(stmt, body=body), cost, linear.mul(each, charged)
    if isinstance(stmt, ir.While) and _steps_through_memory(stmt):
        return replace(stmt, body=body), cost, linear.mul(each, _UNKNOWN_STEPS)
    check = (ir.Poll(each),)
    polled = check + body if any(isinstance(jump, ir.Continue) for jump in jumps(body)) else body + check
    # A task has a budget of its own, which tells the function that launches it nothing.
    return replace(stmt, body=polled), cost, ir.Const(_BUDGET if _is_parallel(stmt) else own)


def _is_parallel(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and stmt.kind is LoopKind.PARALLEL


def _trips(loop: ir.For | ir.While, ranges: Ranges) -> float:
    """The most times that its body can run, at the sizes that were planned for."""
    if isinstance(loop, ir.While):
        return math.inf
    extent = linear.extent(loop)
    most = min(ranges.interval(each)[1] for each in (extent, ranges.ceiling(extent) or extent))
    if most >= 2**31 - 1 or not ranges.can_count(loop):
        return math.inf
    return max(1, -(-most // loop.width) if loop.kind is LoopKind.VECTOR else most)


def _trips_at_run_time(loop: ir.For, ranges: Ranges) -> ir.Expr | None:
    """Where a call's sizes and scalars tell. Past the budget, more makes no difference."""
    most = ranges.ceiling(linear.extent(loop))
    if most is None or may_fault(most):
        return None
    width = loop.width if loop.kind is LoopKind.VECTOR else 1
    return linear.ceil_div(build.op("min", build.op("max", most, build.ZERO), ir.Const(_BUDGET * width)), width)


def _is_bounded_by_memory(loop: ir.For) -> bool:
    if any(isinstance(stmt, ir.For | ir.While) for stmt in statements(loop.body)):
        return False
    certain = accesses([stmt.condition if isinstance(stmt, ir.If) else stmt for stmt in loop.body])
    slopes = (linear.slope(unchecked(index), loop.var) for access in certain for index in access.indices)
    return any(isinstance(slope, ir.Const) and slope != build.ZERO for slope in slopes)


def _steps_through_memory(loop: ir.While) -> bool:
    """Whether every iteration moves a scalar the same way, and uses the element that it then stands at."""
    inside = list(statements(loop.body))
    if any(isinstance(stmt, ir.For | ir.While | ir.Continue) for stmt in inside):
        return False
    writes = Counter(stmt.buffer for stmt in inside if isinstance(stmt, ir.Allocate | ir.Store | ir.Update))
    certain: list[Access] = []
    stepping = set()
    for stmt in loop.body:
        match stmt:
            case ir.If(ir.Op("invert", (ir.Select(_, test, ir.Const(False)),)), (ir.Break(),)) | ir.If(test):
                certain += unconditional_loads(test)
            case ir.Store(buffer, _, value) | ir.Update(buffer, _, value):
                certain += stmt, *unconditional_loads(value)
                if buffer.dtype is INT64 and not buffer.shape and writes[buffer] == 1 and math.prod(step_of(stmt)) > 0:
                    stepping.add(ir.Load(buffer))
    forms = (Linear.of(unchecked(index)).terms for access in certain for index in access.indices)
    return any([term for term in form if touched(term)] == [scalar] for form in forms for scalar in stepping)


def start_budget(body: ir.Block, code: FunctionBuilder) -> None:
    if any(isinstance(stmt, ir.Poll) for stmt in statements(body)):
        code.assign(code.identifier(_LEFT), _BUDGET)


def poll(cost: ast.expr, code: FunctionBuilder) -> None:
    left = code.identifier(_LEFT)
    code.assign(left, syntax.binary(left, ast.Sub(), cost))
    with code.when(syntax.compare(left, ast.Lt(), 0)):
        code.assign(left, _BUDGET)
        with code.when(code.call("interrupted", (), "frame")):
            code.add(ast.Return(syntax.node(INTERRUPTED)))
