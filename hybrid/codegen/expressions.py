"""What every target asks of an expression before it writes it."""

import ast
from collections.abc import Callable

from hybrid.codegen.function import Writer
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import operands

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
