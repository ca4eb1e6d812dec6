"""Sees through the decorators that cannot change a function's answer, such as those that log or time it."""

import ast
import functools
import inspect
from types import FunctionType
from typing import Any

from hybrid.errors import CompileError
from hybrid.frontends.script.locate import Definition, locate

_CACHED = type(functools.cache(len))
_MUTATORS = ("update", "setdefault", "pop", "clear", "fill", "sort", "put", "resize", "copyto")


def unwrapped(function: Any) -> Any:
    """What is left under those decorators. Any other wrapper is part of the function's meaning, and stays."""
    return inspect.unwrap(function, stop=lambda wrapper: not _is_transparent(wrapper))


def _is_transparent(wrapper: Any) -> bool:
    if not isinstance(wrapper, FunctionType):
        return isinstance(wrapper, staticmethod | _CACHED) or hasattr(wrapper, "py_func")  # numba's dispatcher
    inner = inspect.getattr_static(wrapper, "__wrapped__")
    try:
        names = {name for name, value in inspect.getclosurevars(wrapper).nonlocals.items() if value is inner}
        return _only_forwards(locate(wrapper)[0], names)
    except (CompileError, ValueError):
        return False


def _only_forwards(tree: Definition, inner_names: set[str]) -> bool:
    """Whether the wrapper makes one call, with its own arguments, and returns that call's result untouched."""
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in inner_names]
    if len(calls) != 1 or any(isinstance(node, ast.For | ast.While) for node in nodes) or tree.args.defaults:
        return False
    (call,) = calls
    if ", ".join(map(ast.unparse, (*call.args, *call.keywords))) != _forwarded(tree.args):
        return False
    kept = [node.targets[0] for node in nodes if isinstance(node, ast.Assign) and node.value is call]
    results = {target.id for target in kept if isinstance(target, ast.Name)}
    guarded = results | {node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
    targets = [node for node in nodes if _may_be_changed(node) and node not in kept]
    if any(isinstance(part, ast.Name) and part.id in guarded for target in targets for part in ast.walk(target)):
        return False
    returned = [tree.body] if isinstance(tree, ast.Lambda) else [n.value for n in nodes if isinstance(n, ast.Return)]
    return bool(returned) and all(value is call or getattr(value, "id", None) in results for value in returned)


def _may_be_changed(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, method)) if method in _MUTATORS:
            return True
        case ast.keyword("out"):
            return True
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def _forwarded(args: ast.arguments) -> str:
    plain = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    packed = [stars + arg.arg for stars, arg in (("*", args.vararg), ("**", args.kwarg)) if arg]
    return ", ".join(plain + packed)
