"""A function's syntax tree, with the positions that it has in the user's file."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from hybrid.errors import CompileError, Span


@dataclass(frozen=True, eq=False)
class Source:
    function: FunctionType
    tree: ast.FunctionDef
    first_line: int
    lines: tuple[str, ...]

    @property
    def file(self) -> str:
        return self.function.__code__.co_filename

    def span(self, node: ast.AST) -> Span:
        """The node's part of its first line."""
        line, start = getattr(node, "lineno", self.tree.lineno), getattr(node, "col_offset", 0)
        text = self.lines[line - self.first_line].rstrip()
        end = getattr(node, "end_col_offset", None) if getattr(node, "end_lineno", None) == line else None
        encoded = text.encode()  # the tree counts bytes
        return Span(self.file, line, len(encoded[:start].decode()), len(encoded[:end].decode()), text)

    def error(self, node: ast.AST, problem: str, remedy: str) -> CompileError:
        return CompileError(problem, self.span(node), remedy)


def read_source(function: Callable[..., Any]) -> Source:
    plain = inspect.unwrap(function) if callable(function) else function
    if not isinstance(plain, FunctionType):
        raise CompileError(f"a kernel is made from a Python function, not from {type(function).__name__}")
    try:
        lines, first_line = inspect.getsourcelines(plain)
        # Under a header, indented source parses with its columns and its multi-line strings intact.
        indented = lines[0][0].isspace()
        statement = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    except (OSError, SyntaxError, IndexError):
        statement = None
    if isinstance(statement, ast.If):
        statement = statement.body[0]
    if not isinstance(statement, ast.FunctionDef) or statement.name != plain.__code__.co_name:
        raise CompileError(
            f"cannot find a `def` statement for {plain.__name__}",
            remedy="Write it with `def`, in a file or a notebook cell.",
        )
    ast.increment_lineno(statement, first_line - 1 - indented)
    return Source(plain, statement, first_line, tuple(lines))


def literal_number(node: ast.expr) -> int | float | None:
    """The exact value of arithmetic on literals alone, such as `2**64 - 1`, which 64-bit arithmetic would wrap."""
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), operand) if (inner := literal_number(operand)) is not None:
            return -inner
        case ast.BinOp(left, op, right) if isinstance(b := literal_number(right), int):
            if not isinstance(a := literal_number(left), int) or a.bit_length() > 1000:
                return None
            match op:
                case ast.Add() | ast.Sub():
                    return a + b if isinstance(op, ast.Add) else a - b
                case ast.Mult():
                    return a * b
                case ast.Pow() | ast.LShift() if 0 <= b <= 1000:
                    return int(a**b) if isinstance(op, ast.Pow) else a << b
    return None
