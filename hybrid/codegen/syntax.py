"""Builds Python syntax trees, and prints one as source. No other module handles generated code as text."""

import ast
import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

Operand = ast.expr | str | int | float
_EMPTY_FUNCTION = ast.parse("def f(): pass").body[0]  # once, because Python 3.11 cannot parse on two threads


def node(operand: Operand) -> ast.expr:
    """A string is a name, and a number is itself."""
    if isinstance(operand, ast.expr):
        return operand
    if isinstance(operand, str):
        return ast.Name(operand, ast.Load())
    return ast.UnaryOp(ast.USub(), ast.Constant(-operand)) if str(operand).startswith("-") else ast.Constant(operand)


def call(function: str, *args: Operand) -> ast.expr:
    return ast.Call(node(function), [node(arg) for arg in args], [])


def binary(left: Operand, op: ast.operator, right: Operand) -> ast.expr:
    return ast.BinOp(node(left), op, node(right))


def plus(left: Operand, right: Operand) -> ast.expr:
    return node(left) if right == 0 else binary(left, ast.Add(), right)


def compare(left: Operand, op: ast.cmpop, right: Operand) -> ast.expr:
    return ast.Compare(node(left), [op], [node(right)])


def function_source(name: str, parameters: Sequence[str], body: list[ast.stmt]) -> str:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import astor  # it looks up node classes that Python 3.12 deprecated. A warm start never loads it

    arguments = ast.arguments([], [ast.arg(parameter) for parameter in parameters], None, [], [], None, [])
    definition = copy.deepcopy(_EMPTY_FUNCTION)
    assert isinstance(definition, ast.FunctionDef)
    definition.name = name
    definition.args, definition.body = arguments, body
    return str(astor.to_source(definition))


class Statements:
    """A block under construction."""

    def __init__(self) -> None:
        self.block: list[ast.stmt] = []

    def add(self, stmt: ast.stmt | ast.expr) -> None:
        self.block.append(ast.Expr(stmt) if isinstance(stmt, ast.expr) else stmt)

    def assign(self, target: str | Sequence[str], value: Operand) -> None:
        names = [ast.Name(name, ast.Store()) for name in ([target] if isinstance(target, str) else target)]
        left = names[0] if isinstance(target, str) else ast.Tuple(list(names), ast.Store())
        self.add(ast.Assign([left], node(value), lineno=0))

    @contextmanager
    def into(self, block: list[ast.stmt]) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextmanager
    def _suite(self, stmt: ast.If | ast.For | ast.While) -> Iterator[None]:
        self.add(stmt)
        with self.into(stmt.body):
            yield
        stmt.body = stmt.body or [ast.Pass()]

    @contextmanager
    def when(self, condition: Operand) -> Iterator[list[ast.stmt]]:
        """Gives the `else` block, to fill through `into`."""
        stmt = ast.If(node(condition), [], [])
        with self._suite(stmt):
            yield stmt.orelse

    @contextmanager
    def loop(self, induction_var: str, iterable: ast.expr) -> Iterator[None]:
        with self._suite(ast.For(ast.Name(induction_var, ast.Store()), iterable, [], [], lineno=0)):
            yield

    @contextmanager
    def repeating(self, condition: Operand = True) -> Iterator[None]:
        with self._suite(ast.While(node(condition), [], [])):
            yield
