"""Python's operator tokens, and what to tell someone who uses syntax that the language lacks."""

import ast

from hybrid.frontends.script.values import Refusal

OPERATOR_NAMES: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.USub: "neg",
    ast.Invert: "invert",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}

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
)


def operator_name(op: ast.AST) -> str:
    if type(op) not in OPERATOR_NAMES:
        raise unsupported(op)
    return OPERATOR_NAMES[type(op)]


def unsupported(node: ast.AST) -> Refusal:
    what, remedy = next(
        ((what, remedy) for kinds, what, remedy in _UNSUPPORTED if isinstance(node, kinds)),
        ("this syntax", "Use loops, conditions, assignments and arithmetic."),
    )
    return Refusal(f"{what} is not supported in a kernel", remedy)
