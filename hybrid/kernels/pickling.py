"""A kernel as plain data: its source, and that of its helpers, with the values that they captured.

No bytecode is stored, so the data opens under any Python, and without the module or notebook that defined the kernel.
"""

import ast
import copy
import importlib
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from hybrid.errors import CompileError, HybridError
from hybrid.frontends.script.intrinsics import SUPPLIED
from hybrid.frontends.script.source import Source, read_source, source_from_text

FORMAT_VERSION = 1
_BY_REFERENCE = (*sys.stdlib_module_names, "numpy", "hybrid")

# A value is ("function", its place in the table), ("module" | "intrinsic", name), or ("value", itself).
_Stored = tuple[str, Any]


def to_data(source: Source) -> dict[str, Any]:
    table: list[dict[str, Any]] = []
    places: dict[FunctionType, int] = {}

    def function(source: Source) -> int:
        plain = source.function
        if plain not in places:
            places[plain] = len(table)
            entry: dict[str, Any] = {"text": _bare_text(source.tree)}
            table.append(entry)
            entry["captured"] = {name: stored(value) for name, value in _captured(source).items()}
            entry["defaults"] = [stored(value) for value in plain.__defaults__ or ()]
            entry["keyword_defaults"] = {name: stored(value) for name, value in (plain.__kwdefaults__ or {}).items()}
        return places[plain]

    def stored(value: Any) -> _Stored:
        if isinstance(value, ModuleType):
            return "module", value.__name__
        if name := next((name for name, intrinsic in SUPPLIED.items() if intrinsic is value), None):
            return "intrinsic", name
        if isinstance(inner := getattr(value, "hybrid_source", None), Source):
            return "function", function(inner)
        if isinstance(value, FunctionType) and (value.__module__ or "").partition(".")[0] not in _BY_REFERENCE:
            return "function", function(read_source(value))
        return "value", value

    function(source)
    return {"version": FORMAT_VERSION, "functions": table}


def from_data(data: dict[str, Any]) -> Source:
    if data.get("version") != FORMAT_VERSION:
        problem = f"this kernel was pickled in format {data.get('version')}, and this hybrid reads {FORMAT_VERSION}"
        raise HybridError(problem, remedy="Upgrade hybrid.")
    sources = [source_from_text(entry["text"]) for entry in data["functions"]]
    readers: dict[str, Callable[[Any], Any]] = {
        "module": importlib.import_module,
        "intrinsic": SUPPLIED.__getitem__,
        "function": lambda place: sources[place].function,
        "value": lambda value: value,
    }

    def read(value: _Stored) -> Any:
        return readers[value[0]](value[1])

    for source, entry in zip(sources, data["functions"], strict=True):
        function = source.function
        # The function's own name may be that of an intrinsic which it calls.
        function.__globals__.pop(source.tree.name)
        function.__globals__.update({name: read(value) for name, value in entry["captured"].items()})
        function.__defaults__ = tuple(map(read, entry["defaults"])) or None
        function.__kwdefaults__ = {name: read(value) for name, value in entry["keyword_defaults"].items()} or None
    return sources[0]


def _bare_text(tree: ast.FunctionDef) -> str:
    """Without what Python would evaluate at the `def`: those names may not exist where this is loaded."""
    bare = copy.deepcopy(tree)
    bare.name = bare.name if bare.name.isidentifier() else "helper"
    bare.decorator_list, bare.returns = [], None
    bare.args.defaults, bare.args.kw_defaults = [], [None] * len(bare.args.kwonlyargs)
    for node in ast.walk(bare.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(bare)


def _captured(source: Source) -> dict[str, Any]:
    function = source.function
    try:
        outer = inspect.getclosurevars(function).nonlocals
    except ValueError:
        raise CompileError(
            "a captured variable has no value yet", source.span(source.tree), "Assign it first."
        ) from None
    used = {node.id for stmt in source.tree.body for node in ast.walk(stmt) if isinstance(node, ast.Name)}
    free = sorted(used - {*function.__code__.co_varnames, *function.__code__.co_cellvars})
    return {name: function.__globals__[name] for name in free if name in function.__globals__} | dict(outer)
