"""Turns a loop over the flat index of a strided view into a nest, in the same order, so that it divides no more.

    for f in range(n * m):                for f in range(n):
        y[f] = x[f % m, f // m]               for f_in in range(m):
                                                  y[f * m + f_in] = x[f_in, f]

A dense tensor's digits need none of this: `linear.offset` puts them together again.
"""

from dataclasses import replace

from hybrid.analysis.places import Place, map_statements
from hybrid.analysis.ranges import Ranges
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, substitute, transform
from hybrid.ir.traversal import accesses, find, is_arithmetic, jumps


def unflatten_loops(program: ir.Program) -> ir.Program:
    names = Names(program)

    def change(stmt: ir.Stmt, place: Place) -> ir.Stmt:
        while isinstance(stmt, ir.For) and (length := _row_length(stmt, place.ranges)):
            stmt = _unflattened(stmt, length, ir.Var(names.fresh(f"{stmt.name}_in")), place.ranges)
        return stmt

    return replace(program, body=map_statements(program.body, Place(program), change))


def _row_length(loop: ir.For, ranges: Ranges) -> ir.Expr | None:
    """What an address takes the loop variable's remainder by, if the loop covers a whole number of such rows."""
    is_plain = not (loop.hint or loop.thread or loop.fixed or jumps(loop.body)) and loop.kind is ir.LoopKind.SERIAL
    if not is_plain or loop.start != build.ZERO or not is_arithmetic(loop.stop) or ranges.may_wrap(loop.stop):
        return None
    for access in accesses(loop.body):
        if not any(op.name == "mod" for op in find(access.indices, ir.Op)):
            continue
        for op in find(linear.offset(access.buffer, access.indices), ir.Op):
            is_digit = op.name == "mod" and op.args[0] == loop.var and ranges.interval(op.args[1])[0] > 0
            if is_digit and op.args[1] != build.ONE and _quotient(loop.stop, op.args[1]) not in (None, build.ONE):
                return op.args[1]
    return None


def _quotient(product: ir.Expr, divisor: ir.Expr) -> ir.Expr | None:
    """Where the one's factors are among the other's."""
    (constant, factors), (scale, wanted) = linear.monomial(product), linear.monomial(divisor)
    if scale <= 0 or constant % scale or not wanted <= factors:
        return None
    return linear.product([constant // scale, *(factors - wanted).elements()])


def _unflattened(loop: ir.For, length: ir.Expr, column: ir.Var, ranges: Ranges) -> ir.For:
    row = ir.Var("the row")

    def digit(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        match node:
            case ir.Op("mod", (whole, divisor)) if whole == loop.var and _quotient(divisor, length) == build.ONE:
                return column
            case ir.Op("floordiv", (whole, divisor)) if whole == loop.var and (rest := _quotient(divisor, length)):
                if ranges.interval(divisor)[0] > 0:
                    return row if rest == build.ONE else build.op("floordiv", row, rest)
        return node

    body = substitute(transform(loop.body, digit), {loop.var: linear.add(linear.mul(row, length), column)})
    inner = ir.For(column, build.ZERO, length, substitute(body, {row: loop.var}), span=loop.span, numbering=None)
    rows = _quotient(loop.stop, length)
    assert rows
    return replace(loop, stop=rows, body=(inner,), numbering=None)
