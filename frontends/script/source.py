"""A function's syntax tree, with the positions that it has in the user's file."""

import ast
import hashlib
import inspect
import linecache
import math
import sys
import tokenize
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from hybrid.errors import CompileError, Span

LONGEST_SOURCE = 1_000_000


@dataclass(frozen=True, eq=False)
class Source:
    function: FunctionType
    tree: ast.FunctionDef
    first_line: int
    lines: tuple[str, ...]
    text: str | None = None  # where the function was given as text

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
        remedy = "Pass a function written with `def`, or its source as a string."
        raise CompileError(f"a kernel cannot be made from a {type(function).__name__}", remedy=remedy)
    try:
        lines, first_line = inspect.getsourcelines(plain)
        statement = _parse("".join(lines), plain.__code__.co_filename, first_line)[0]
    except (OSError, IndexError, tokenize.TokenError, SyntaxError):
        statement = None
    if not isinstance(statement, ast.FunctionDef) or statement.name != plain.__code__.co_name:
        raise CompileError(
            f"Python has no `def` statement to show for {plain.__name__}",
            remedy="Write it with `def` in a file or a notebook cell, or pass its source to `kernel` as a string.",
        )
    return Source(plain, statement, first_line, tuple(lines))


def _parse(text: str, file: str, first_line: int = 1) -> list[ast.stmt]:
    """Under a header, indented source parses with its columns and its multi-line strings intact."""
    if len(text) > LONGEST_SOURCE:
        raise CompileError(f"the source is over {LONGEST_SOURCE} characters long", remedy="Split it into kernels.")
    code = (line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#"))
    indented = next(code, " ")[0].isspace()
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse("if 1:\n" * indented + text, file)
    except SyntaxError as error:
        error.lineno = (error.lineno or 1) - indented
        raise
    except (RecursionError, MemoryError):
        raise CompileError("the source nests too deeply", remedy="Split long expressions up.") from None
    ast.increment_lineno(module, first_line - 1 - indented)
    header = module.body[0] if indented else None
    return header.body + module.body[1:] if isinstance(header, ast.If) else module.body


def source_from_text(text: str) -> Source:
    """Runs the text as a module of its own. Its last `def` is the kernel, and the rest is there for that to use."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")
    file = f"<kernel {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}>"
    lines = [f"{line}\n" for line in text.split("\n")]
    namespace: dict[str, Any] = {"__name__": "hybrid_source", "math": math, "np": np, "hybrid": sys.modules["hybrid"]}
    try:
        statements = _parse(text, file)
        tree = next((stmt for stmt in reversed(statements) if isinstance(stmt, ast.FunctionDef)), None)
        if tree is None:
            raise CompileError("the source text defines no function", remedy="Write the kernel with `def`.")
        tree.decorator_list = []
        linecache.cache[file] = len(text), None, lines, file  # for the helpers that it defines, and for tracebacks
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            exec(compile(ast.Module(statements, []), file, "exec"), namespace)
    except CompileError:
        raise
    except SyntaxError as error:
        line = min(max(error.lineno or 1, 1), len(lines))
        column = max((error.offset or 1) - 1, 0)
        raise CompileError(
            error.msg, Span(file, line, column, column, lines[line - 1].rstrip()), "Correct the syntax."
        ) from None
    except Exception as error:
        raise CompileError(
            f"running the source text raised {error!r}", remedy="Correct the text around the `def`."
        ) from None
    function = namespace.get(tree.name)
    if not isinstance(function, FunctionType) or function.__code__.co_firstlineno != tree.lineno:
        raise CompileError(f"the source text rebinds {tree.name}", remedy="End the text with the kernel's `def`.")
    return Source(function, tree, 1, tuple(lines), text)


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
