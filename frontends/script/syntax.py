"""Python's operator tokens, and what to tell someone who uses syntax that the language lacks."""

import ast
from typing import Any

from hybrid.frontends.script.values import Refusal
from hybrid.ir.operators import OPERATORS, Operator


def _token(row: Operator) -> type:
    node: Any = ast.parse(f"a {row.symbol} b" if row.arity == 2 else f"{row.symbol}a", mode="eval").body
    return type(node.ops[0] if isinstance(node, ast.Compare) else node.op)


OPERATOR_NAMES = {_token(row): row.name for row in OPERATORS.values() if row.symbol}  # such as ast.Add: "add"

_OUTSIDE = "Move it outside the kernel."
_UNSUPPORTED: tuple[tuple[tuple[type, ...], str, str], ...] = (
    ((ast.GeneratorExp,), "this use of a generator", "Make it the only argument of sum, min, max, any, all or tuple."),
    ((ast.MatMult,), "`@=`", "Assign the product with `=`."),
    ((ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), "a nested definition", _OUTSIDE),
    ((ast.Try, ast.TryStar), "`try`", "Test for the case with `if`."),
    ((ast.Raise,), "this form of `raise`", "Raise ValueError('message')."),
    ((ast.Global, ast.Nonlocal), "assigning an outer variable", "Return the value, or store it in a tensor argument."),
    ((ast.Dict, ast.Set, ast.DictComp, ast.SetComp), "a dict or set", "Use a tuple or a tensor."),
    ((ast.NamedExpr,), "`:=`", "Assign the name in a statement of its own."),
    ((ast.Match,), "`match`", "Use `if` and `elif`."),
    ((ast.Delete,), "`del`", "Remove it: storage is freed for you."),
    ((ast.Yield, ast.YieldFrom, ast.Await), "a generator or coroutine", "Store the values in an output tensor."),
    ((ast.JoinedStr,), "an f-string", "Use a plain string."),
    ((ast.AST,), "this syntax", "Use loops, conditions, assignments and arithmetic."),
)


def operator_name(op: ast.AST) -> str:
    if type(op) not in OPERATOR_NAMES:
        raise unsupported(op)
    return OPERATOR_NAMES[type(op)]


def unsupported(node: ast.AST) -> Refusal:
    what, remedy = next((what, remedy) for kinds, what, remedy in _UNSUPPORTED if isinstance(node, kinds))
    return Refusal(f"{what} is not supported in a kernel", remedy)
