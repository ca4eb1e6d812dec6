"""A function's syntax tree, with the positions that it has in the user's file."""

import ast
import hashlib
import linecache
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from types import FunctionType
from typing import Any

import numpy as np

from hybrid.errors import CompileError, Span
from hybrid.frontends.guards.allowed import package
from hybrid.frontends.limits import DEEPEST_SYNTAX, LONGEST_SOURCE
from hybrid.frontends.script.locate import first_line_of, locate, unwrapped
from hybrid.frontends.script.signatures import signatures_of, with_conversions
from hybrid.frontends.script.trees import as_def, parse
from hybrid.frontends.supplied import SUPPLIED_MODULES

_TOO_DEEP = f"the source nests over {DEEPEST_SYNTAX} deep, counting each operator in a chain"
_SPLIT_UP = "Compute long expressions in steps."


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
        if not text.isascii():  # the tree counts bytes
            start, end = (len(text.encode()[:offset].decode()) for offset in (start, end))
        return Span(self.file, line, start, end or len(text), text)

    def error(self, node: ast.AST, problem: str, remedy: str) -> CompileError:
        return CompileError(problem, self.span(node), remedy)


def read_source(function: Callable[..., Any]) -> Source:
    plain = unwrapped(function) if callable(function) else function
    if signatures_of(plain):
        return _with_signatures(plain)
    if not isinstance(plain, FunctionType):
        remedy = "Pass a function written with `def`, or its source as a string."
        raise CompileError(f"a kernel cannot be made from a {type(plain).__name__}", remedy=remedy)
    try:
        tree, lines = locate(plain)
    except RecursionError:
        raise CompileError(_TOO_DEEP, remedy=_SPLIT_UP) from None
    tree = as_def(tree) if isinstance(tree, ast.Lambda) else tree
    first_line = first_line_of(tree)
    own_lines = lines[first_line - 1 : tree.end_lineno]
    _check_length(sum(map(len, own_lines)))
    return _check_depth(Source(plain, tree, first_line, tuple(line.rstrip() for line in own_lines)))


@lru_cache(maxsize=256)
def _with_signatures(dispatcher: Any) -> Source:
    source = read_source(dispatcher.py_func)
    return replace(source, tree=with_conversions(source.tree, signatures_of(dispatcher)))


def package_of(function: FunctionType) -> str:
    return package(function.__globals__.get("__name__"))


def _check_length(length: int) -> None:
    if length > LONGEST_SOURCE:
        raise CompileError(f"the source is over {LONGEST_SOURCE} characters long", remedy="Split it into kernels.")


def _check_depth(source: Source) -> Source:
    level: list[ast.AST] = [source.tree]
    for _ in range(DEEPEST_SYNTAX):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    for node in level:
        if isinstance(node, ast.expr | ast.stmt):
            raise source.error(node, _TOO_DEEP, _SPLIT_UP)
    return source


def parse_text(text: str) -> tuple[list[ast.stmt], ast.FunctionDef]:
    """The text's statements, and its last `def`, which is the kernel. The rest is there for that to use."""
    text, file = _normalised(text)
    with _reporting_errors(text, file):
        _check_length(len(text))
        statements = parse(text, file)
    tree = next((stmt for stmt in reversed(statements) if isinstance(stmt, ast.FunctionDef)), None)
    if tree is None:
        raise CompileError("the source text defines no function", remedy="Write the kernel with `def`.")
    tree.decorator_list = []
    return statements, tree


def source_from_text(text: str) -> Source:
    """Runs the text as a module of its own."""
    statements, tree = parse_text(text)
    text, file = _normalised(text)
    lines = [f"{line}\n" for line in text.split("\n")]
    namespace: dict[str, Any] = {"__name__": "hybrid_source", "math": math, "np": np, "hybrid": sys.modules["hybrid"]}
    namespace |= SUPPLIED_MODULES
    linecache.cache[file] = len(text), None, lines, file  # for the helpers that it defines, and for tracebacks
    with _reporting_errors(text, file), warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        exec(compile(ast.Module(statements, []), file, "exec", dont_inherit=True), namespace)
    function = namespace.get(tree.name)
    if not isinstance(function, FunctionType) or function.__code__.co_firstlineno != tree.lineno:
        raise CompileError(f"the source text rebinds {tree.name}", remedy="End the text with the kernel's `def`.")
    return _check_depth(Source(function, tree, 1, tuple(line.rstrip() for line in lines)))


def _normalised(text: str) -> tuple[str, str]:
    """The text with plain line ends, and a file name for it."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")
    return text, f"<kernel {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}>"


@contextmanager
def _reporting_errors(text: str, file: str) -> Iterator[None]:
    try:
        yield
    except CompileError:
        raise
    except (RecursionError, MemoryError):
        raise CompileError(_TOO_DEEP, remedy=_SPLIT_UP) from None
    except SyntaxError as error:
        lines = text.split("\n")
        line = min(max(error.lineno or 1, 1), len(lines))
        column = max((error.offset or 1) - 1, 0)
        span = Span(file, line, column, column, lines[line - 1].rstrip())
        raise CompileError(error.msg, span, "Correct the syntax.") from None
    except Exception as error:
        problem = f"running the source text raised {error!r}"
        raise CompileError(problem, remedy="Correct the text around the `def`.") from None
