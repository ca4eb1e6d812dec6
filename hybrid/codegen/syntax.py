"""Builds Python syntax trees, and prints one as source. No other module handles generated code as text."""

import ast
import copy
import warnings
from collections.abc import Sequence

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


def assignment(target: str | Sequence[str], value: Operand) -> ast.stmt:
    names = [ast.Name(name, ast.Store()) for name in ([target] if isinstance(target, str) else target)]
    left = names[0] if isinstance(target, str) else ast.Tuple(list(names), ast.Store())
    return ast.Assign([left], node(value), lineno=0)


def function_source(name: str, parameters: Sequence[str], body: list[ast.stmt]) -> str:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import astor  # it looks up node classes that Python 3.12 deprecated. A warm start never loads it

    arguments = ast.arguments([], [ast.arg(parameter) for parameter in parameters], None, [], [], None, [])
    definition = copy.deepcopy(_EMPTY_FUNCTION)
    assert isinstance(definition, ast.FunctionDef)
    definition.name = name
    definition.args, definition.body = arguments, body
    return str(astor.to_source(definition))
