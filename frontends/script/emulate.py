"""Runs a kernel's own function as plain Python, with the language's operators and intrinsics supplied.

The function is recompiled under its own file name and line numbers, so tracebacks, `print` and `pdb` all work.
Its globals are used as they are, and never changed.
"""

import ast
import builtins
import inspect
from collections.abc import Callable
from functools import partial, partialmethod
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from hybrid.errors import CompileError
from hybrid.frontends.arrays import primitives
from hybrid.frontends.arrays.distributions import draw
from hybrid.frontends.element_types import element_type
from hybrid.frontends.script import intrinsics, scalar_rules, unboxing
from hybrid.frontends.script.callees import callee_of, intrinsic_for
from hybrid.frontends.script.source import Source, package_of, read_source
from hybrid.frontends.script.trails import Draws, support_call, with_trails
from hybrid.frontends.script.trees import OPERATOR_NAMES, compile_function, copied, literal_number
from hybrid.frontends.signature import RandomKey
from hybrid.frontends.supplied import SUPPLIED_MODULES


def as_plain_python(source: Source, key_of: Callable[[object], RandomKey] | None = None) -> Callable[..., Any]:
    """`key_of` gives this call's key for a generator that the function captures, or for `np.random` or `random`."""
    return _Callees(Draws(key_of)).recompiled(source)


class _Callees:
    """Gives each function that is called the language's rules too."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self._known: dict[object, Callable[..., Any] | None] = {}
        self._rewritten: set[CodeType] = set()  # also that of the functions which are defined inside these

    def recompiled(self, source: Source) -> Callable[..., Any]:
        original = source.function
        tree = with_trails(copied(source.tree), source.tree)
        tree.body = [_Rewriter().visit(stmt) for stmt in tree.body]
        offered = {**intrinsics.SUPPLIED, **SUPPLIED_MODULES}
        supplied = {name: offered[name] for name in offered.keys() - {*original.__globals__, *vars(builtins)}}
        callee = self.resolve if package_of(original) == "hybrid" else self._resolve_for_user
        support = _SUPPORT | self._draws.support | {"callee": callee, "matmul": partial(self.resolve, np.matmul)}
        supplied |= {f"_hybrid_{name}": value for name, value in support.items()}
        cells = {name: CellType(value) for name, value in supplied.items()}
        cells |= zip(original.__code__.co_freevars, original.__closure__ or (), strict=True)
        code = compile_function(ast.fix_missing_locations(tree), cells, original.__code__)
        self._note(code)
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
        function.__kwdefaults__ = original.__kwdefaults__
        return function

    def _note(self, code: CodeType) -> None:
        self._rewritten.add(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._note(constant)

    def resolve(self, target: Any) -> Any:
        if not callable(target) or (isinstance(target, FunctionType) and target.__code__ in self._rewritten):
            return target
        callee = callee_of(target)
        key = callee.function
        if key not in self._known:
            self._known[key] = self._from_text(key) if callee.is_in_the_language else intrinsics.emulated(key)
        function = self._known[key]
        if key in primitives.PRIMITIVES:
            function = {primitives.elementwise: self._elementwise, draw: self._draws.draw}.get(key, key)
        if function is None:
            return intrinsic_for(target) or target
        if callee.args or callee.keywords:
            function = partial(function, *callee.args, **callee.keywords)
        is_numpys = callee.is_ours and not isinstance(target, FunctionType)
        return partial(_ours_or_numpys, function, target) if is_numpys else function

    def _resolve_for_user(self, target: Any) -> Any:
        function = self.resolve(target)
        return partial(_boxed, function) if callable(target) and target in unboxing.MAKERS else function

    def _elementwise(self, formula: Any, /, *operands: Any) -> Any:
        return primitives.elementwise(self.resolve(formula), *operands)

    def _from_text(self, function: Any) -> Callable[..., Any] | None:
        try:
            return self.recompiled(function if isinstance(function, Source) else read_source(function))
        except CompileError:
            return None  # it may only be there for debugging


def _boxed(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    result = function(*args, **keywords)
    return np.asarray(result) if isinstance(result, np.generic) else result


def _ours_or_numpys(ours: Callable[..., Any], numpys: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """The forms that a kernel lacks, such as `out`, are still of use in a `print`."""
    try:
        inspect.signature(ours).bind(*args, **keywords)
    except TypeError:
        return numpys(*args, **keywords)
    try:
        return ours(*args, **keywords)
    except primitives.Unsupported:
        return numpys(*args, **keywords)


class _Stored:
    """Stands for the target of a store, and casts the value as the language does."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(self._target, np.ndarray):
            dtype = element_type(self._target.dtype)
            value = scalar_rules.convert(value, dtype, is_checked=dtype.is_signed)
        self._target[index] = value


class _Updated:
    """`x[i] += y` is run as `_Updated("add", x)[i](y)`, which evaluates each part once and in Python's order."""

    def __init__(self, operator: str, target: Any) -> None:
        self._operator, self._target = operator, target

    def __getitem__(self, index: Any) -> Callable[[Any], Any]:
        return partial(self._update, index, self._target[index])

    def _update(self, index: Any, old: Any, term: Any) -> None:
        new = _in_place(self._operator, old, term)
        if new is not old or not isinstance(self._target, tuple):  # a mask or an index array has picked a copy
            _Stored(self._target)[index] = new


def _in_place(operator: str, old: Any, term: Any) -> Any:
    new = scalar_rules.operate(operator, old, term)
    if isinstance(old, list):
        old[:] = new
    elif isinstance(old, np.ndarray):
        primitives.require_same_kind(new.dtype, old.dtype)
        _Stored(old)[...] = np.asarray(new)
    else:
        return new
    return old


class _Compared:
    """Stands for each operand of a comparison, so that Python still does the chaining."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _compare(self, operator: str, other: "_Compared") -> Any:
        return scalar_rules.operate(operator, self.value, other.value)

    __lt__, __le__ = partialmethod(_compare, "lt"), partialmethod(_compare, "le")
    __gt__, __ge__ = partialmethod(_compare, "gt"), partialmethod(_compare, "ge")
    __eq__, __ne__ = partialmethod(_compare, "eq"), partialmethod(_compare, "ne")


_SUPPORT: dict[str, Any] = {
    "operate": scalar_rules.operate,
    "in_place": _in_place,
    "stored": _Stored,
    "updated": _Updated,
    "compared": _Compared,
}


def _named(op: ast.AST) -> ast.expr:
    return ast.Constant(OPERATOR_NAMES[type(op)])


class _Rewriter(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp | ast.UnaryOp) -> ast.expr:
        if literal_number(node) is not None:
            return node
        self.generic_visit(node)
        operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
        if isinstance(node.op, ast.MatMult):
            return ast.copy_location(ast.Call(support_call("matmul", node), operands, []), node)
        return support_call("operate", node, _named(node.op), *operands) if type(node.op) in OPERATOR_NAMES else node

    visit_UnaryOp = visit_BinOp

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if all(type(op) in OPERATOR_NAMES for op in node.ops):
            node.left, *node.comparators = (
                support_call("compared", each, each) for each in (node.left, *node.comparators)
            )
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if not getattr(node.func, "id", "").startswith("_hybrid_"):
            node.func = support_call("callee", node.func, node.func)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        target = node.target
        if type(node.op) not in OPERATOR_NAMES or isinstance(target, ast.Attribute):
            return node
        term = self.visit(node.value)
        if isinstance(target, ast.Name):
            value = support_call("in_place", node, _named(node.op), ast.Name(target.id, ast.Load()), term)
            return ast.copy_location(ast.Assign([target], value, lineno=0), node)
        updated = support_call("updated", target, _named(node.op), self.visit(target.value))
        element = ast.copy_location(ast.Subscript(updated, self.visit(target.slice), ast.Load()), target)
        return ast.copy_location(ast.Expr(ast.Call(element, [term], [])), node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            node.value = support_call("stored", node.value, node.value)
        return node
