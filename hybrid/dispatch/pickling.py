"""A kernel as plain data: its source, and that of its helpers, with the values that they captured.

No bytecode is stored, so the data opens under any Python, and without the module or notebook that defined the kernel.
"""

import ast
import copy
import importlib
import inspect
from collections.abc import Callable
from functools import partial, reduce
from types import FunctionType, ModuleType
from typing import Any

from hybrid.errors import CompileError, HybridError
from hybrid.frontends.guards.spelling import global_names
from hybrid.frontends.script.callees import callee_of
from hybrid.frontends.script.intrinsics import SUPPLIED
from hybrid.frontends.script.locate import unwrapped
from hybrid.frontends.script.signatures import signatures_of
from hybrid.frontends.script.source import Source, read_source, source_from_text
from hybrid.frontends.supplied import SUPPLIED_MODULES, Namespace

FORMAT_VERSION = 1

# A value is its kind, which names one of the readers in `from_data`, and what that reader takes.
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
            entry["captured"] = stored_by_name(_captured(source))
            entry["defaults"] = [stored(value) for value in plain.__defaults__ or ()]
            entry["keyword_defaults"] = stored_by_name(plain.__kwdefaults__ or {})
        return places[plain]

    def stored(value: Any) -> _Stored:
        if path := _public_path(value):
            return "public", path
        if isinstance(value, ModuleType):
            return "module", value.__name__
        if name := next((name for name, intrinsic in SUPPLIED.items() if intrinsic is value), None):
            return "intrinsic", name
        if type(value) in (tuple, list):
            return type(value).__name__, [stored(item) for item in value]
        if type(value) is dict:
            return "dict", stored_by_name(value)
        if isinstance(value, partial):
            return "partial", (stored(value.func), stored(value.args), stored_by_name(value.keywords))
        is_function = isinstance(value, FunctionType) or isinstance(getattr(value, "py_func", None), FunctionType)
        callee = callee_of(value) if is_function else None
        is_text = callee and isinstance(callee.function, FunctionType) and callee.is_in_the_language
        if is_text or signatures_of(unwrapped(value) if is_function else None):
            return "function", function(read_source(value))
        if callee and isinstance(callee.function, Source):
            return "value", unwrapped(value)
        return "value", value

    def stored_by_name(values: dict[str, Any]) -> dict[str, _Stored]:
        return {name: stored(value) for name, value in values.items()}

    function(source)
    return {"version": FORMAT_VERSION, "functions": table}


def from_data(data: dict[str, Any]) -> Source:
    if data.get("version") != FORMAT_VERSION:
        problem = f"this kernel was pickled in format {data.get('version')}, and this hybrid reads {FORMAT_VERSION}"
        raise HybridError(problem, remedy="Upgrade hybrid.")
    sources = [source_from_text(entry["text"]) for entry in data["functions"]]
    readers: dict[str, Callable[[Any], Any]] = {
        "module": importlib.import_module,
        "public": lambda path: reduce(getattr, path[1:], SUPPLIED_MODULES[path[0]]),
        "intrinsic": SUPPLIED.__getitem__,
        "function": lambda place: sources[place].function,
        "tuple": lambda items: tuple(map(read, items)),
        "list": lambda items: list(map(read, items)),
        "dict": lambda items: read_by_name(items),
        "partial": lambda parts: partial(read(parts[0]), *read(parts[1]), **read_by_name(parts[2])),
        "value": lambda value: value,
    }

    def read(value: _Stored) -> Any:
        return readers[value[0]](value[1])

    def read_by_name(values: dict[str, _Stored]) -> dict[str, Any]:
        return {name: read(value) for name, value in values.items()}

    for source, entry in zip(sources, data["functions"], strict=True):
        function = source.function
        # The function's own name may be that of an intrinsic which it calls.
        function.__globals__.pop(source.tree.name)
        function.__globals__.update(read_by_name(entry["captured"]))
        function.__defaults__ = tuple(map(read, entry["defaults"])) or None
        function.__kwdefaults__ = read_by_name(entry["keyword_defaults"]) or None
    return sources[0]


def _public_path(value: Any) -> tuple[str, ...] | None:
    """How to reach one of TVM's modules or functions from `tvm`. Where we define it may change."""
    if isinstance(value, Namespace) and value.__name__.partition(".")[0] in SUPPLIED_MODULES:
        return tuple(value.__name__.split("."))
    if not str(getattr(value, "__module__", "")).startswith(("hybrid.frontends.t", "hybrid.frontends.builder")):
        return None
    homes = ((home, getattr(SUPPLIED_MODULES["tvm"], home)) for home in ("te", "tir", "ir_builder"))
    return next(
        (("tvm", home, name) for home, face in homes for name in dir(face) if getattr(face, name) is value), None
    )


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
    free = sorted(global_names(function.__code__))
    return {name: function.__globals__[name] for name in free if name in function.__globals__} | dict(outer)
