"""What every target asks of an expression or a loop before it writes it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hybrid.analysis.places import band
from hybrid.codegen.function import Writer
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import blocks, operands, touched, variables

# The operators that generated source spells as Python does, on indices.
ARITHMETIC = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult}
COMPARISONS = {"lt": ast.Lt, "le": ast.LtE, "gt": ast.Gt, "ge": ast.GtE, "eq": ast.Eq, "ne": ast.NotEq}


def unconditional_loads(expr: ir.Expr) -> list[ir.Load]:
    inner = [expr.condition] if isinstance(expr, ir.Select) else operands(expr)
    below = [load for part in inner for load in unconditional_loads(part)]
    return [expr, *below] if isinstance(expr, ir.Load) else below


def is_product(expr: ir.Expr) -> bool:
    """Whether a sum with it can be one multiply-add, unless the program is strict."""
    if not isinstance(expr, ir.Op) or not expr.dtype.is_float:
        return False
    return expr.name in ("mul", "square") or (expr.name == "neg" and is_product(expr.args[0]))


def factors(product: ir.Expr, code: Writer, value: Callable[[ir.Expr], ast.expr]) -> tuple[bool, ast.expr, ast.expr]:
    """Whether a product is negated, and its two factors."""
    assert isinstance(product, ir.Op)
    if product.name == "neg":
        negated, a, b = factors(product.args[0], code, value)
        return not negated, a, b
    a, b = [code.named(value(product.args[0]))] * 2 if product.name == "square" else map(value, product.args)
    return False, a, b


def outermost_loops(block: Sequence[ir.Stmt], kind: ir.LoopKind) -> Iterator[ir.For]:
    for stmt in block:
        if isinstance(stmt, ir.For) and stmt.kind is kind:
            yield stmt
        else:
            for inner in blocks(stmt):
                yield from outermost_loops(inner, kind)


def trip_count(loop: ir.For) -> ir.Expr:
    return linear.sub(build.op("max", loop.start, loop.stop), loop.start)


@dataclass(frozen=True)
class Band:
    """Directly nested loops that make a rectangle, so that one number can count through them all."""

    loops: tuple[ir.For, ...]

    @staticmethod
    def at(outermost: ir.For) -> Band:
        loops = [outermost]
        for loop in band(outermost)[1:]:
            bounds = loop.start, loop.stop
            if loop.kind is not outermost.kind or touched(bounds) or variables(bounds) & {o.var for o in loops}:
                break
            loops.append(loop)
        return Band(tuple(loops))

    @property
    def body(self) -> ir.Block:
        return self.loops[-1].body

    @property
    def induction_vars(self) -> tuple[ir.Var, ...]:
        return tuple(loop.var for loop in self.loops)

    @property
    def trips(self) -> ir.Expr:
        return linear.product(map(trip_count, self.loops))

    def positions(self, number: ir.Expr) -> dict[ir.Var, ir.Expr]:
        """The induction variables in the iteration that has this number. The innermost is the fastest."""
        found = {}
        for loop in reversed(self.loops[1:]):
            trips = build.op("max", trip_count(loop), build.ONE)
            found[loop.var] = linear.add(loop.start, build.op("mod", number, trips))
            number = build.op("floordiv", number, trips)
        return {self.loops[0].var: linear.add(self.loops[0].start, number)} | found
