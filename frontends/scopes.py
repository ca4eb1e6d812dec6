"""The names that imports and parameters bind in a syntax tree, and the nodes that lie in a function's own scope."""

import ast
import importlib.util
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@dataclass(frozen=True)
class Imported:
    path: tuple[str, ...]
    level: int = 0  # the dots before a relative import

    def load(self, package: str | None) -> object:
        return pkgutil.resolve_name(importlib.util.resolve_name("." * self.level + ".".join(self.path), package))


def imports_of(node: ast.Import | ast.ImportFrom) -> dict[str, Imported]:
    """What each name is bound to."""
    if isinstance(node, ast.ImportFrom):
        home = tuple(node.module.split(".")) if node.module else ()
        return {alias.asname or alias.name: Imported((*home, alias.name), node.level) for alias in node.names}
    paths = [(alias.asname, tuple(alias.name.split("."))) for alias in node.names]
    return {name or path[0]: Imported(path if name else path[:1]) for name, path in paths}


def parameters_of(node: Definition) -> list[ast.arg]:
    args = node.args
    return [arg for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if arg]


def own_nodes(function: ast.FunctionDef | ast.Module) -> Iterator[ast.AST]:
    """Everything in a function's body, but for what is inside the functions and classes that it defines."""
    pending: list[ast.AST] = [*function.body]
    while pending:
        yield (node := pending.pop())
        pending += () if isinstance(node, Definition | ast.ClassDef) else ast.iter_child_nodes(node)
