"""Runs a kernel's own function as plain Python, with the language's operators and intrinsics supplied.

The function is recompiled under its own file name and line numbers, so tracebacks, `print` and `pdb` all work.
Its globals are used as they are, and never changed.
"""

import ast
import copy
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from hybrid.errors import CompileError
from hybrid.frontends.script import intrinsics, scalar_rules
from hybrid.frontends.script.source import Source, literal_number, read_source
from hybrid.frontends.script.syntax import OPERATOR_NAMES
from hybrid.ir.dtypes import DType

_OPERATE, _CALLEE, _STORE = "_hybrid_operate", "_hybrid_callee", "_hybrid_store"


def as_plain_python(source: Source) -> Callable[..., Any]:
    original = source.function
    tree = copy.deepcopy(source.tree)
    tree.decorator_list, tree.returns, tree.body = [], None, [_Rewriter().visit(stmt) for stmt in tree.body]
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    supplied = {name: value for name, value in intrinsics.SUPPLIED.items() if name not in original.__globals__}
    supplied |= {_OPERATE: scalar_rules.operate, _CALLEE: _Callees().resolve, _STORE: _Casting}
    cells = {name: CellType(value) for name, value in supplied.items()} | cells

    # Defined inside a function whose parameters are those names, it finds them in its closure.
    module = ast.parse(f"def _hybrid_scope({', '.join(cells)}): pass")
    scope = module.body[0]
    assert isinstance(scope, ast.FunctionDef)
    scope.body = [tree] if tree.name in cells else [ast.Global([tree.name]), tree]
    code = _inner_code(
        _inner_code(compile(ast.fix_missing_locations(module), source.file, "exec"), scope.name), tree.name
    )
    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    return function


def _inner_code(code: CodeType, name: str) -> CodeType:
    return next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name)


class _Casting:
    """Stands for the target of a store, and casts the value as the language does."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(self._target, np.ndarray):
            value = scalar_rules.convert(value, DType.of(self._target.dtype))
        self._target[index] = value


class _Callees:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Any]] = {}

    def resolve(self, function: Any) -> Any:
        if id(function) not in self._known:
            self._known[id(function)] = function, _emulated(function)
        return self._known[id(function)][1]


def _emulated(function: Any) -> Any:
    if getattr(function, "__hash__", None) is None:
        return function
    function = intrinsics.DEFINED_AS.get(function, function)
    if (supplied := intrinsics.emulated(function)) is not None:
        return supplied
    if isinstance(source := getattr(function, "hybrid_source", None), Source):
        return as_plain_python(source)
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    is_intrinsic = function in intrinsics.SUPPLIED.values() and function is not intrinsics.ceil_div
    if not isinstance(function, FunctionType) or is_intrinsic or package in (*sys.stdlib_module_names, "numpy"):
        return function
    try:
        return as_plain_python(read_source(function))
    except CompileError:
        return function


def _call(name: str, like: ast.AST, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.copy_location(ast.Name(name, ast.Load()), like), list(args), []), like)


class _Rewriter(ast.NodeTransformer):
    def _operate(self, op: ast.AST, like: ast.expr | ast.stmt, *operands: ast.expr) -> ast.expr:
        return _call(_OPERATE, like, ast.Constant(OPERATOR_NAMES[type(op)]), *operands)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if literal_number(node) is not None:
            return node
        self.generic_visit(node)
        return self._operate(node.op, node, node.left, node.right) if type(node.op) in OPERATOR_NAMES else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if literal_number(node) is not None:
            return node
        self.generic_visit(node)
        return self._operate(node.op, node, node.operand) if type(node.op) in OPERATOR_NAMES else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = _call(_CALLEE, node.func, node.func)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        old = copy.deepcopy(node.target)
        old.ctx = ast.Load()
        value = ast.copy_location(ast.BinOp(old, node.op, node.value), node)
        return self.generic_visit(ast.copy_location(ast.Assign([node.target], value, lineno=0), node))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            node.value = _call(_STORE, node.value, node.value)
        return node
