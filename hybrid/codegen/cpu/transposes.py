"""Finds strided vector loads that together cover a block of memory, and reads it by rows and turns it in registers."""

import ast
from collections import defaultdict
from dataclasses import replace

from hybrid.codegen import syntax
from hybrid.codegen.cpu.expressions import Expressions, unconditional_loads
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.linear import Linear
from hybrid.ir.traversal import may_fault, substitute, touched, written

_WIDEST = 16
_FEWEST = 4


def with_transposed_loads(expressions: Expressions, block: ir.Block) -> Expressions:
    lanes, code = expressions.lanes, expressions.code
    if lanes is None or lanes.mask or not _FEWEST <= lanes.width <= _WIDEST:
        return expressions
    changing, counter = written(block), lanes.varying.counter
    groups: dict[tuple[ir.Buffer, ir.Expr, ir.Expr], dict[int, list[ir.Load]]] = defaultdict(lambda: defaultdict(list))
    for stmt in block:
        if may_fault(stmt):
            break  # an access after a check may rely on it
        for load in unconditional_loads(stmt.value) if isinstance(stmt, ir.Store | ir.Update) else ():
            offset = Linear.of(linear.offset(load.buffer, load.indices))
            start = Linear(offset.terms).expr()
            step = linear.slope(start, counter)
            far = step is not None and not (isinstance(step, ir.Const) and abs(step.value) < _FEWEST)
            if step and far and load.buffer not in changing and not touched(load.indices):
                groups[load.buffer, start, step][offset.constant].append(load)
    loaded: dict[ir.Expr, ast.expr] = dict(expressions.loaded)
    for (buffer, start, step), columns in groups.items():
        while columns:
            first = min(columns)
            run = next(
                length for length in range(lanes.width + 1) if length == lanes.width or first + length not in columns
            )
            count = 1 << run.bit_length() - 1
            taken = [columns.pop(first + column) for column in range(count)]
            if count >= _FEWEST:
                names = [code.fresh(f"{buffer.name}_column") for _ in taken]
                corner = expressions.value(linear.add(substitute(start, {counter: lanes.first}), first))
                pointer = code.identifier(buffer.name)
                code.assign(
                    names, code.call("load_columns", (lanes.width, count), pointer, corner, expressions.value(step))
                )
                loaded |= {load: syntax.node(name) for loads, name in zip(taken, names, strict=True) for load in loads}
    return replace(expressions, loaded=loaded)
