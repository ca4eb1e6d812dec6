"""Python's syntax trees: parsing and copying them, the names that they bind, and the syntax that the language lacks."""

import __future__

import ast
import importlib.util
import os
import pkgutil
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeVar

from hybrid.frontends.script.values import Refusal
from hybrid.ir.operators import OPERATORS, Operator

N = TypeVar("N", bound=ast.AST)
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag

# Python 3.11 keeps one count of depth for all threads, and raises SystemError if two of them parse at once.
_PARSING = threading.RLock()
os.register_at_fork(before=_PARSING.acquire, after_in_parent=_PARSING.release, after_in_child=_PARSING.release)


def _parsed(text: str, file: str) -> ast.Module:
    with _PARSING, warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(text, file)
        except SystemError:  # the other thread was not in our code
            return ast.parse(text, file)


def parse(text: str, file: str) -> list[ast.stmt]:
    """Under a header, indented source parses with its columns and its multi-line strings intact."""
    code = (line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#"))
    indented = next(code, "x")[0].isspace()
    try:
        module = _parsed("if 1:\n" * indented + text, file)
    except SyntaxError as error:
        error.lineno = (error.lineno or 1) - indented
        raise
    header = module.body[0] if indented else None
    if not isinstance(header, ast.If):
        return module.body
    ast.increment_lineno(module, -1)
    return header.body + module.body[1:]


def compile_function(tree: ast.FunctionDef | ast.Lambda, free: Collection[str], like: CodeType) -> CodeType:
    """The function's code, with the names in `free` taken from a closure. Nothing is run."""
    module = _parsed(f"def _hybrid_scope({', '.join(free)}): pass", like.co_filename)
    scope = module.body[0]
    assert isinstance(scope, ast.FunctionDef)
    if isinstance(tree, ast.Lambda):
        scope.body = [ast.copy_location(ast.Expr(tree), tree)]
    else:
        scope.body = [tree] if tree.name in free else [ast.copy_location(ast.Global([tree.name]), tree), tree]
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(module, like.co_filename, "exec", like.co_flags & _LAZY_ANNOTATIONS, dont_inherit=True)
    while code.co_name != (tree.name if isinstance(tree, ast.FunctionDef) else "<lambda>"):
        code = [inner for inner in code.co_consts if isinstance(inner, CodeType)][-1]
    return code


def copied(tree: N) -> N:
    """A deep copy that needs far less stack than `copy.deepcopy`."""
    copy = type(tree).__new__(type(tree))
    for name, value in vars(tree).items():
        if isinstance(value, list):
            setattr(copy, name, [copied(item) if isinstance(item, ast.AST) else item for item in value])
        else:
            setattr(copy, name, copied(value) if isinstance(value, ast.AST) else value)
    return copy


def located(node: N, place: ast.AST) -> N:
    return ast.fix_missing_locations(ast.copy_location(node, place))


def assignments(roots: Iterable[ast.AST]) -> list[ast.Name]:
    everything = (node for root in roots for node in ast.walk(root))
    stored = (node for node in everything if isinstance(getattr(node, "ctx", None), ast.Store))
    named = (node.value if isinstance(node, ast.Attribute) and node.attr == "shape" else node for node in stored)
    return [node for node in named if isinstance(node, ast.Name)]


def reads(name: str, roots: Iterable[ast.AST]) -> int:
    everything = (node for root in roots for node in ast.walk(root))
    return sum(isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load) for node in everything)


def assigns_first(name: str, block: list[ast.stmt]) -> bool:
    """Whether a block is sure to assign a variable before it reads it."""
    for stmt in block:
        is_assigned = any(target.id == name for target in assignments([stmt]))
        if isinstance(stmt, ast.If) and is_assigned:
            arms = stmt.body, stmt.orelse
            return not reads(name, [stmt.test]) and all(assigns_first(name, arm) for arm in arms)
        if is_assigned or reads(name, [stmt]):
            return isinstance(stmt, ast.Assign) and not reads(name, [stmt])
    return False


@dataclass(eq=False)
class Definition(ast.expr):
    """A nested `def` or a lambda. Only its defaults are evaluated where it stands, so a walk sees nothing else."""

    _fields = ("defaults",)
    tree: ast.FunctionDef
    defaults: list[ast.expr]
    renamed: dict[str, str] = field(default_factory=dict)  # the variables of comprehensions around it


def with_definitions(function: ast.FunctionDef) -> ast.FunctionDef:
    """The same tree, with a Definition in place of each function inside it."""
    function.body = [_Definitions().visit(stmt) for stmt in function.body]
    return function


class _Definitions(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        if node.decorator_list:
            return node
        return located(ast.Assign([ast.Name(node.name, ast.Store())], self._definition(node), lineno=0), node)

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        return self._definition(as_def(node))

    def _definition(self, tree: ast.FunctionDef) -> ast.expr:
        defaults = [self.visit(copied(each)) for each in (*tree.args.defaults, *tree.args.kw_defaults) if each]
        return ast.copy_location(Definition(tree, defaults), tree)


def as_def(node: ast.Lambda) -> ast.FunctionDef:
    body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node.body)]
    return ast.copy_location(ast.FunctionDef("<lambda>", node.args, body, [], lineno=0), node)


def literal_number(node: ast.expr) -> int | float | None:
    """The exact value of arithmetic on literals alone, such as `2**64 - 1`, which 64-bit arithmetic would wrap."""
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), operand) if (inner := literal_number(operand)) is not None:
            return -inner
        case ast.BinOp(left, op, right) if isinstance(b := literal_number(right), int):
            if not isinstance(a := literal_number(left), int) or a.bit_length() > 1024:
                return None
            match op:
                case ast.Add() | ast.Sub():
                    return a + b if isinstance(op, ast.Add) else a - b
                case ast.Mult():
                    return a * b
                case ast.Pow() | ast.LShift() if 0 <= b <= 1024:
                    return int(a**b) if isinstance(op, ast.Pow) else a << b
    return None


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


def parameters_of(node: _Function) -> list[ast.arg]:
    args = node.args
    return [arg for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if arg]


def own_nodes(function: ast.FunctionDef | ast.Module) -> Iterator[ast.AST]:
    """Everything in a function's body, but for what is inside the functions and classes that it defines."""
    pending: list[ast.AST] = [*function.body]
    while pending:
        yield (node := pending.pop())
        pending += () if isinstance(node, _Function | ast.ClassDef) else ast.iter_child_nodes(node)


def _token(row: Operator) -> type:
    node: Any = ast.parse(f"a {row.symbol} b" if row.arity == 2 else f"{row.symbol}a", mode="eval").body
    return type(node.ops[0] if isinstance(node, ast.Compare) else node.op)


OPERATOR_NAMES = {_token(row): row.name for row in OPERATORS.values() if row.symbol}  # such as ast.Add: "add"

_UNSUPPORTED: tuple[tuple[tuple[type, ...], str, str], ...] = (
    ((ast.GeneratorExp,), "this use of a generator", "Make it the only argument of sum, min, max, any, all or tuple."),
    ((ast.MatMult,), "`@=`", "Assign the product with `=`."),
    ((ast.FunctionDef,), "a decorator on a nested function", "Remove it: the function is inlined."),
    ((ast.AsyncFunctionDef, ast.ClassDef), "a class or coroutine", "Define it outside the kernel."),
    ((ast.Try, ast.TryStar), "`try`", "Test for the case with `if`."),
    ((ast.Raise,), "this form of `raise`", "Raise ValueError('message')."),
    ((ast.Global, ast.Nonlocal), "assigning an outer variable", "Return the value, or store it in a tensor argument."),
    ((ast.Dict, ast.Set, ast.DictComp, ast.SetComp), "a dict or set", "Use a tuple or a tensor."),
    ((ast.NamedExpr,), "`:=`", "Assign the name in a statement of its own."),
    ((ast.Match,), "`match`", "Use `if` and `elif`."),
    ((ast.Delete,), "`del` of an item", "Use `pop` on a list, or `np.delete` on a tensor."),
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
