"""How large a kernel may be. Past these, the compiler would run out of stack or take minutes."""

from hybrid.errors import CompileError, Span
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import blocks, operands

LONGEST_SOURCE = 1_000_000  # characters
DEEPEST_SYNTAX = 200
MOST_UNROLLED = 1024
MOST_UNROLLED_UNASKED = 64  # a comprehension, or a loop whose counter has to be a constant
LONGEST_TUPLE = 4096  # counting the items of nested ones
DEEPEST_CALL = 16
MOST_CONFIGURATIONS = 16  # of the variables that name one tensor or another where paths meet

# These count what unrolling and inlining make.
MOST_TRANSLATED = {"statements and calls": 5000, "expressions": 100_000}
DEEPEST_LOOP = 12  # Python allows 20, and generated code adds up to 8
DEEPEST_BLOCK = 64

# Nodes of the IR. What goes past these is not refused, but computed in steps.
DEEPEST_EXPRESSION = 48
LARGEST_EXPRESSION = 1000


class ExpressionSizes:
    """Measures each shared part of an expression once."""

    def __init__(self) -> None:
        self._measured: dict[int, tuple[ir.Expr, int, int]] = {}  # holding the expression keeps its id in use

    def is_too_large(self, expr: ir.Expr) -> bool:
        depth, size = self._measure(expr)
        return depth > DEEPEST_EXPRESSION or size > LARGEST_EXPRESSION

    def size(self, expr: ir.Expr) -> int:
        return self._measure(expr)[1]

    def _measure(self, expr: ir.Expr) -> tuple[int, int]:
        if id(expr) not in self._measured:
            parts = [self._measure(operand) for operand in operands(expr)]
            depth, size = max((depth for depth, _ in parts), default=0), sum(size for _, size in parts)
            self._measured[id(expr)] = expr, depth + 1, size + 1
        return self._measured[id(expr)][1:]


def check_nesting(block: ir.Block, span: Span | None, loops: int = 0, depth: int = 0) -> None:
    if loops > DEEPEST_LOOP:
        problem = f"loops nest over {DEEPEST_LOOP} deep, counting each axis of a grid, slice or new tensor"
        raise CompileError(problem, span, "Merge axes with `reshape` before the call, or split the kernel.")
    if depth > DEEPEST_BLOCK:
        problem = f"branches and loops nest over {DEEPEST_BLOCK} deep, counting each `elif` and early `return`"
        raise CompileError(problem, span, "Look the cases up in a tuple, or test them in groups.")
    for stmt in block:
        for inner in blocks(stmt):
            check_nesting(inner, stmt.span or span, loops + (not isinstance(stmt, ir.If)), depth + 1)
