"""Which of the three kinds a function is, from its syntax tree and what its names resolve to."""

import ast
import gc
import inspect
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Literal, get_args

from hybrid.errors import CompileError
from hybrid.frontends.guards.allowed import is_library
from hybrid.frontends.guards.guard_set import MISSING, GuardSet
from hybrid.frontends.guards.spelling import global_names
from hybrid.frontends.script.callees import callee_of
from hybrid.frontends.script.source import Source, parse_text, read_source
from hybrid.frontends.script.trees import Imported, assignments, imports_of, own_nodes, parameters_of

Kind = Literal["hybrid", "ir_builder", "tvm_compute"]
KINDS: tuple[Kind, ...] = get_args(Kind)

# What each name may stand for, whatever the order of statements: objects, imports, or syntax that has not been run.
_Scope = defaultdict[str, list[object]]

_LEGACY = ("tvm", "akg", "topi")  # which need not be installed
_UNBOUND = {name: Imported((name,)) for name in (*_LEGACY, "hybrid")}
_UNBOUND |= {name: Imported(("tvm", name)) for name in ("te", "tir", "output_tensor")}
# A function that has both builder code and tensor expressions is of the first kind. Scalar math says nothing.
_BUILDER_NAMES = frozenset({"builder", "ir_builder", "extern"})
_COMPUTE_NAMES = frozenset({"compute", "scan", "placeholder", "reduce_axis", "create_schedule", "topi"})
_DECORATORS = frozenset({"script", "kernel"})  # which only a function that is run, not translated, can apply


def classify(function: Callable[..., Any] | str) -> Kind:
    """Gives "hybrid", "ir_builder" or "tvm_compute" for a function, a kernel, or source text, which is not run."""
    if isinstance(function, str):
        return _kind_of_text(*parse_text(function))
    if hasattr(function, "hybrid_source") and hasattr(function, "func_type"):
        return checked_kind(function.func_type)
    callee = callee_of(function) if callable(function) else None
    return kind_of(callee.source(), callee.args) if callee and callee.function else kind_of(read_source(function))


def kind_of(source: Source, bound: Sequence[object] = ()) -> Kind:
    search = _Search()
    search.function(source, bound)
    return search.kind(source.tree)


def checked_kind(name: object) -> Kind:
    for kind in KINDS:
        if name == kind:
            return kind
    raise CompileError(
        f"func_type {name!r} is not supported", remedy=f"Use one of {', '.join(KINDS)}, or leave it out."
    )


def _kind_of_text(statements: list[ast.stmt], tree: ast.FunctionDef) -> Kind:
    module, search = ast.Module(statements, []), _Search()
    scope = _aliases(module)
    own, local = _assigned(tree) | {parameter.arg for parameter in parameters_of(tree)}, _aliases(tree)
    scope |= {name: local[name] for name in own}
    for stmt in own_nodes(module):
        if isinstance(stmt, ast.FunctionDef | ast.ClassDef):  # without its decorators
            scope[stmt.name] += [*stmt.body, *([stmt.args] if isinstance(stmt, ast.FunctionDef) else stmt.bases)]
        for name in _assigned(stmt) - own if isinstance(stmt, ast.Assign | ast.AnnAssign) else ():
            scope[name].append(stmt)
    with suppress(SyntaxError):  # running the text will report it
        for name in global_names(compile(module, "<text>", "exec", dont_inherit=True)) - scope.keys():
            starred = [Imported((*home.path[:-1], name)) for home in scope["*"] if isinstance(home, Imported)]
            scope[name] = [_UNBOUND[name]] if name in _UNBOUND else [*starred]
    search.visit(tree.body, scope)
    return search.kind(tree)


def _assigned(tree: ast.AST) -> set[str]:
    return {target.id for target in assignments([tree])}


def _aliases(tree: ast.AST, package: str | None = None) -> _Scope:
    """The names that are imported, or assigned a plain name such as `te.compute`."""
    scope: _Scope = defaultdict(list, __package__=[package])
    pairs: list[tuple[ast.expr, ast.expr | None]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, imported in imports_of(node).items():
                scope[name].append(imported)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            pairs += [(each, node.value) for each in (node.targets if isinstance(node, ast.Assign) else [node.target])]
    for target, value in pairs:
        if isinstance(target, ast.Name) and isinstance(value, ast.Name | ast.Attribute):
            scope[target.id].append(value)
        elif isinstance(target, ast.Tuple | ast.List) and isinstance(value, ast.Tuple | ast.List):
            pairs += zip(target.elts, value.elts, strict=False)
    return scope


class _Search:
    """Finds the libraries' names that a function and its helpers use."""

    def __init__(self) -> None:
        self._paths: set[tuple[str, ...]] = set()
        self._seen: dict[Hashable, object] = {}  # holding an object keeps its id in use

    def kind(self, tree: ast.FunctionDef) -> Kind:
        paths = [path for path in self._paths if path[0] in ("hybrid", *_LEGACY)]
        last, words = {path[-1] for path in paths}, {word for path in paths for word in path}
        if "output_tensor" in last & {node.id for node in own_nodes(tree) if isinstance(node, ast.Name)}:
            return "hybrid"
        if words & _BUILDER_NAMES:
            return "ir_builder"
        return "tvm_compute" if words & _COMPUTE_NAMES or last & _DECORATORS else "hybrid"

    def function(self, source: Source, bound: Sequence[object]) -> None:
        """`bound` are its first arguments."""
        function, code = source.function, source.function.__code__
        if not self._is_new((function, *map(id, bound)), bound):
            return
        scope = _aliases(source.tree, function.__globals__.get("__package__"))
        for name in (*global_names(code), *code.co_freevars):
            value = GuardSet().variable(function, name)
            scope[name].append(_UNBOUND.get(name) if value is MISSING else value)
        for place, (name, parameter) in enumerate(inspect.signature(function, follow_wrapped=False).parameters.items()):
            scope[name] += [parameter.default, *bound[place : place + 1]]
        self.visit(source.tree.body, scope)

    def visit(self, nodes: Iterable[ast.AST], scope: _Scope) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            for meaning in _meanings(node, scope, ()):
                if not isinstance(meaning, ast.AST):
                    self._value(meaning)
                elif self._is_new(id(meaning), meaning):
                    pending += ast.iter_child_nodes(meaning)

    def _value(self, value: Any) -> None:
        """An object that may be used in any way."""
        if (
            isinstance(value, int | float | str)
            or hasattr(type(value), "__array__")
            or not self._is_new(id(value), value)
        ):
            return
        callee = callee_of(value) if callable(value) else None
        parts = gc.get_referents(value)
        if isinstance(value, Imported | ModuleType):
            self._paths.add(_path(value))
            parts = []
        elif callee and (isinstance(callee.function, Source) or _is_users_function(callee.function)):
            with suppress(CompileError):  # a helper need not have any source
                self.function(callee.source(), callee.args)
            parts = [*callee.keywords.values(), *(arg for arg in callee.args if not _is_users(arg))]
        elif not _is_users(value) and not _is_container(value):
            is_function = callee is not None and isinstance(callee.function, FunctionType)
            self._paths.add(_path(callee.function if callee and is_function else value))
            parts = [*callee.keywords.values(), *callee.args, *_functions_in(value)] if callee and is_function else []
        for part in parts:
            self._value(part)

    def _is_new(self, key: Hashable, keep: object) -> bool:
        is_new = key not in self._seen
        self._seen.setdefault(key, keep)
        return is_new


def _meanings(origin: object, scope: _Scope, resolving: tuple[str, ...]) -> list[object]:
    """What a name, or an attribute of one, may stand for. Anything else stands for itself."""
    match origin:
        case Imported(path) if path[0] not in _LEGACY or origin.level:
            with suppress(Exception):  # running the function will report it
                return [origin.load(str(scope["__package__"][0]))]
            return []
        case ast.Name(name, ast.Load()):
            origins = scope[name] if name not in resolving else []
            return [meaning for each in origins for meaning in _meanings(each, scope, (*resolving, name))]
        case ast.Attribute(owner, name, ast.Load()) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
            return [_attribute(each, name) for each in _meanings(owner, scope, resolving)]
    return [origin]


def _attribute(owner: Any, name: str) -> object:
    if isinstance(owner, Imported) or (isinstance(owner, ModuleType) and _path(owner)[0] in _LEGACY):
        return Imported((*_path(owner), name))
    if isinstance(owner, ast.AST | Mapping | list | tuple | set) or hasattr(type(owner), "__array__"):
        return owner
    with suppress(Exception):
        return getattr(owner, name)
    return None


def _path(value: object) -> tuple[str, ...]:
    """Where a module, function or class is defined. For any other object, where its class is."""
    if isinstance(value, Imported | ModuleType):
        return value.path if isinstance(value, Imported) else tuple(value.__name__.split("."))
    if isinstance(value, FunctionType):
        return (*str(value.__globals__.get("__name__")).split("."), value.__name__)
    kind = value if isinstance(value, type) else type(value)
    return (*str(kind.__module__).split("."), kind.__name__)


def _is_users(value: object) -> bool:
    """The operator library counts: it is written as a user would write it."""
    path = _path(value)
    return not (is_library(path[0]) or path[0] in _LEGACY) or path[:2] == ("hybrid", "library")


def _is_users_function(value: object) -> bool:
    return isinstance(value, FunctionType) and _is_users(value)


def _is_container(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple | set | property | SimpleNamespace | Namespace | BuiltinMethodType)


def _functions_in(value: object) -> list[object]:
    """The user's, inside a library's callable such as a decorator's wrapper, a reducer or a primitive."""
    cells = getattr(value, "__closure__", None) or ()
    held = [*getattr(value, "__dict__", {}).values(), *gc.get_referents(value, *cells)]
    return [part for part in held if _is_users_function(part) or hasattr(type(part), "interpret")]
