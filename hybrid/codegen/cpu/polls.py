"""Lets Ctrl-C into a loop that may run for long.

Such a loop subtracts the cost of each iteration from a budget, and asks the runtime whether to stop only when
that is spent. Short loops get no poll. Nor does an innermost loop that steps through a tensor: memory bounds its time.
"""

import ast
import math
from dataclasses import replace

from hybrid.analysis.ranges import Ranges
from hybrid.codegen import syntax
from hybrid.codegen.cpu.abi import INTERRUPTED
from hybrid.codegen.cpu.function import FunctionBuilder
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import accesses, blocks, jumps, operands, statements, walk

# Costs count the nodes that are evaluated, which is a few for each instruction.
_BUDGET = 2**20
_LONG = 2**24
_UNKNOWN_TRIPS = 256  # what to charge for a loop that neither polls nor shows its length
_LEFT = "budget left"  # the space keeps it apart from every name in the program


def with_polls(program: ir.Program) -> ir.Program:
    return replace(program, body=_block(program.body, Ranges.typical(program))[0])


def _block(block: ir.Block, ranges: Ranges) -> tuple[ir.Block, float, int]:
    """With its whole cost, which may be infinite, and the part of that which no poll inside it accounts for."""
    done = [_statement(stmt, ranges) for stmt in block]
    return tuple(each[0] for each in done), sum(each[1] for each in done), sum(each[2] for each in done)


def _statement(stmt: ir.Stmt, ranges: Ranges, sharers: float = 1) -> tuple[ir.Stmt, float, int]:
    """`sharers` counts the iterations of the parallel loops directly around it."""
    own = 1 + sum(1 for _ in walk(operands(stmt)))
    if isinstance(stmt, ir.If):
        then, otherwise = (_block(arm, ranges) for arm in blocks(stmt))
        branch = replace(stmt, then=then[0], otherwise=otherwise[0])
        return branch, own + then[1] + otherwise[1], own + then[2] + otherwise[2]
    if not isinstance(stmt, ir.For | ir.While):
        return stmt, own, own
    trips, inside = sharers * _trips(stmt, ranges), ranges.within(stmt) if isinstance(stmt, ir.For) else ranges
    if _is_parallel(stmt) and len(stmt.body) == 1 and _is_parallel(stmt.body[0]):
        inner, cost, unaccounted = _statement(stmt.body[0], inside, trips)  # they must stay directly nested
        return replace(stmt, body=(inner,)), cost, unaccounted
    body, whole, unaccounted = _block(stmt.body, inside)
    cost, each = trips * (own + whole), own + unaccounted
    if cost < _LONG or _is_bounded_by_memory(stmt):
        return replace(stmt, body=body), cost, each * (_UNKNOWN_TRIPS if trips == math.inf else int(trips))
    check = (ir.Poll(min(each, _BUDGET)),)
    polled = check + body if any(isinstance(jump, ir.Continue) for jump in jumps(body)) else body + check
    # A task has a budget of its own, which tells the function that launches it nothing.
    return replace(stmt, body=polled), cost, _BUDGET if _is_parallel(stmt) else own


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


def _is_bounded_by_memory(loop: ir.For | ir.While) -> bool:
    if isinstance(loop, ir.While) or any(isinstance(stmt, ir.For | ir.While) for stmt in statements(loop.body)):
        return False
    certain = accesses([stmt.condition if isinstance(stmt, ir.If) else stmt for stmt in loop.body])
    slopes = (linear.slope(_unchecked(index), loop.var) for access in certain for index in access.indices)
    return any(isinstance(slope, ir.Const) and slope != build.ZERO for slope in slopes)


def _unchecked(index: ir.Expr) -> ir.Expr:
    match index:
        case ir.Check(value) | ir.Op("wrap", (value, _)):
            return _unchecked(value)
    return index


def start_budget(body: ir.Block, code: FunctionBuilder) -> None:
    if any(isinstance(stmt, ir.Poll) for stmt in statements(body)):
        code.assign(code.identifier(_LEFT), _BUDGET)


def poll(stmt: ir.Poll, code: FunctionBuilder) -> None:
    left = code.identifier(_LEFT)
    code.assign(left, syntax.binary(left, ast.Sub(), stmt.cost))
    with code.when(syntax.compare(left, ast.Lt(), 0)):
        code.assign(left, _BUDGET)
        with code.when(code.call("interrupted", (), "frame")):
            code.add(ast.Return(syntax.node(INTERRUPTED)))
