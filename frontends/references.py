"""The libraries' names that a function and its helpers use, resolved in their syntax trees without running them."""

import argparse
import ast
import builtins
import contextlib
import inspect
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import BuiltinMethodType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from hybrid.errors import CompileError
from hybrid.frontends import scopes
from hybrid.frontends.guards.guard_set import MISSING, GuardSet
from hybrid.frontends.scopes import Imported, Known, Scope
from hybrid.frontends.script.callees import callee_of
from hybrid.frontends.script.source import Source

Path = tuple[str, ...]
_Meaning = Imported | Known  # the first is a name in TVM or AKG, which need not be installed

_LEGACY = ("tvm", "akg", "topi")
_NOT_THE_USERS = frozenset({*sys.stdlib_module_names, *_LEGACY, "hybrid", "jax", "numba", "numpy", "scipy", "torch"})
_PREFIXES = {name: (name,) for name in (*_LEGACY, "hybrid")} | {"te": ("tvm", "te"), "tir": ("tvm", "tir")}
_CONTAINERS = (Mapping, list, tuple, set)


class References:
    def __init__(self) -> None:
        self.paths: set[Path] = set()  # of what is used from libraries
        self.unbound: set[str] = set()
        self._visited: dict[Hashable, object] = {}  # holding an object keeps its id in use
        self._owners: dict[Scope, FunctionType] = {}  # whose closure and globals lie around an outermost scope
        self._resolving: set[tuple[Scope, str]] = set()

    def add_function(self, source: Source, bound: Sequence[object] = ()) -> None:
        """`bound` are its first arguments."""
        function, scope = source.function, Scope.of(source.tree)
        if not self._is_new((function, *map(id, bound)), bound):
            return
        self._owners[scope] = function
        parameters = inspect.signature(function, follow_wrapped=False).parameters
        defaults = [(name, each.default) for name, each in parameters.items() if each.default is not each.empty]
        for name, value in (*defaults, *zip(parameters, bound, strict=False)):
            scope.origins.setdefault(name, []).append(Known(value))
        self._visit(source.tree.body, scope)

    def add_text(self, module: ast.Module, function: ast.FunctionDef) -> None:
        """One function of a module that has not been run."""
        self._visit(function.body, Scope.of(function, Scope.of(module)))

    def add_value(self, value: Any) -> None:
        """An object that may be used in any way."""
        if (
            isinstance(value, int | float | str)
            or hasattr(type(value), "__array__")
            or not self._is_new(id(value), value)
        ):
            return
        parts: Iterable[object] = ()
        callee = callee_of(value) if callable(value) else None
        if isinstance(value, _CONTAINERS):
            parts = _items(value)
        elif isinstance(value, BuiltinMethodType | property):
            parts = [value.fget if isinstance(value, property) else value.__self__]
        elif callee and (isinstance(callee.function, Source) or _is_users_function(callee.function)):
            with contextlib.suppress(CompileError):  # a helper need not have any source
                self.add_function(callee.source(), callee.args)
            parts = [*callee.keywords.values(), *(arg for arg in callee.args if not _is_users(arg))]
        elif _is_users(value) or isinstance(value, SimpleNamespace | argparse.Namespace):
            if not isinstance(value, ModuleType):
                parts = [*_state(value), *(value.__bases__ if isinstance(value, type) else [type(value)])]
        elif callee and isinstance(callee.function, FunctionType):
            self.paths.add(_path(callee.function))
            parts = [*callee.keywords.values(), *callee.args, *_functions_held_by(value)]
        else:
            self.paths.add(_path(value))
        for part in parts:
            self.add_value(part)

    def _is_new(self, key: Hashable, keep: object = None) -> bool:
        is_new = key not in self._visited
        self._visited.setdefault(key, keep)
        return is_new

    def _visit(self, nodes: Iterable[ast.AST], scope: Scope) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if scopes.opens_scope(node):
                pending += scopes.outside(node)
                self._enter(node, scope)
            elif _is_reference(node):
                for meaning in self._meanings(node, scope):
                    if isinstance(meaning, Imported):
                        self.paths.add(meaning.path)
                    else:
                        self.add_value(meaning.value)
            else:
                pending += ast.iter_child_nodes(node)

    def _enter(self, node: ast.AST, scope: Scope) -> None:
        if self._is_new((node, scope)):
            self._visit(scopes.inside(node), Scope.of(node, scope))

    def _meanings(self, origin: scopes.Origin, scope: Scope) -> list[_Meaning]:
        """What an expression may stand for. One that is no name or attribute stands for nothing, and is visited."""
        match origin:
            case Known() | Imported(path=("tvm" | "akg" | "topi", *_), level=0):
                return [origin]
            case Imported():
                with contextlib.suppress(Exception):  # running the function will report it
                    return [Known(origin.load(self._package(scope)))]
            case ast.Name(name):
                return self._name(name, scope)
            case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
                return [self._attribute(each, name) for each in self._meanings(owner, scope)]
            case _ if scopes.opens_scope(origin):
                self._enter(origin, scope)
            case _ if self._is_new(("value", origin, scope)):
                self._visit([origin], scope)
        return []

    def _name(self, name: str, scope: Scope) -> list[_Meaning]:
        if name in scope.origins:
            if (scope, name) in self._resolving:
                return []
            self._resolving.add((scope, name))
            meanings = [meaning for origin in scope.origins[name] for meaning in self._meanings(origin, scope)]
            self._resolving.remove((scope, name))
            return meanings
        if scope.outer:
            return self._name(name, scope.outer)
        if scope in self._owners and (value := GuardSet().variable(self._owners[scope], name)) is not MISSING:
            return [Known(value)]
        if hasattr(builtins, name):
            return []
        self.unbound.add(name)
        paths = [_PREFIXES[name]] if name in _PREFIXES else [(*home.path, name) for home in scope.starred]
        return [meaning for path in paths for meaning in self._meanings(Imported(path), scope)]

    def _package(self, scope: Scope) -> str | None:
        if scope.outer:
            return self._package(scope.outer)
        return self._owners[scope].__globals__.get("__package__") if scope in self._owners else None

    def _attribute(self, owner: _Meaning, name: str) -> _Meaning:
        if isinstance(owner, Imported):
            return Imported((*owner.path, name))
        holder = owner.value
        if isinstance(holder, ModuleType) and _path(holder)[0] in _LEGACY:
            return Imported((*_path(holder), name))
        if isinstance(holder, _CONTAINERS) or hasattr(type(holder), "__array__"):
            return owner
        return Known(_attribute_if_any(holder, name))


def _is_reference(node: ast.AST) -> bool:
    match node:
        case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
            return True
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str())]):
            return True
    return False


def _path(value: object) -> Path:
    """Where a module, function or class is defined. For any other object, where its class is."""
    if isinstance(value, ModuleType):
        return tuple(value.__name__.split("."))
    if isinstance(value, FunctionType):
        return (*str(value.__globals__.get("__name__")).split("."), value.__name__)
    kind = value if isinstance(value, type) else type(value)
    return (*str(kind.__module__).split("."), kind.__name__)


def _is_users(value: object) -> bool:
    """The operator library counts: it is written as a user would write it."""
    path = _path(value)
    return path[0] not in _NOT_THE_USERS or path[:2] == ("hybrid", "library")


def _is_users_function(value: object) -> bool:
    return isinstance(value, FunctionType) and _is_users(value)


def _functions_held_by(value: object) -> list[object]:
    """The user's functions inside a library's callable, such as a decorator's wrapper, a reducer or a primitive."""
    closure = (
        [GuardSet().variable(value, name) for name in value.__code__.co_freevars]
        if isinstance(value, FunctionType)
        else []
    )
    return [part for part in (*_state(value), *closure) if _is_users_function(part) or hasattr(part, "hybrid_source")]


def _attribute_if_any(owner: object, name: str) -> object:
    try:
        return getattr(owner, name)
    except Exception:
        return None


def _items(container: Any) -> tuple[object, ...]:
    return (*container, *container.values()) if isinstance(container, Mapping) else tuple(container or ())


def _state(value: object) -> tuple[object, ...]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    own = [item for name, item in getattr(value, "__dict__", {}).items() if name != "__slotnames__"]
    return (*own, *(_attribute_if_any(value, name) for name in slots))
