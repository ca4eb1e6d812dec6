"""Lets plain Python make the draws that compiled code makes, by keeping track of its calls and iterations.

    for x in xs:                    trail = entered()
        total += f(x)       ->      for count_0, x in enumerate(xs):
                                        total += f(x, **entering(trail, 0, count_0))

`entering` is evaluated after the other arguments, and gives no keywords. So the callee finds its trail at once, and no
frame of ours stands between the two.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hybrid.frontends.script import generators
from hybrid.frontends.signature import RandomKey
from hybrid.ir import build
from hybrid.ir.dtypes import DType
from hybrid.ir.interpreter import evaluate


class _Trail(NamedTuple):
    places: tuple[int, ...] = ()
    iterations: tuple[int, ...] = ()


class Draws:
    """For one run of a function."""

    def __init__(self, key_of: Callable[[object], RandomKey] | None) -> None:
        self._key_of, self._trail = key_of, _Trail()
        self.support = {"entering": self._entering, "entered": lambda: self._trail, "enumerate": enumerate}
        self.support["owner"] = _with_method

    def _entering(self, caller: _Trail, place: int, *iterations: int) -> dict[str, Any]:
        self._trail = _Trail((*caller.places, place), caller.iterations + iterations)
        return {}

    def draw(self, stream: generators.Stream) -> Any:
        key, (places, iterations) = stream.origin, self._trail
        if not isinstance(key, RandomKey):
            assert self._key_of, "the caller has no keys for the generators that are captured"
            key = self._key_of(key)
        words = (build.const(word, DType.UINT32) for word in key.words)
        return DType.UINT64.convert(evaluate(generators.drawn(words, places, map(build.const, iterations)), {}))


def _with_method(owner: Any, name: str) -> Any:
    """What to read an attribute from. A key has no methods of its own."""
    is_words = isinstance(owner, np.ndarray) and owner.dtype == np.uint32
    if is_words and generators.is_raw_key(DType.UINT32, tuple(map(build.const, owner.shape)), name):
        owner = RandomKey(owner)
    return SimpleNamespace(**{name: generators.method_of(owner, name)}) if isinstance(owner, RandomKey) else owner


def support_call(name: str, place: ast.AST, *args: ast.expr) -> ast.expr:
    """A call of one of the functions that a rewritten tree is given."""
    function = ast.copy_location(_variable(name), place)
    return ast.copy_location(ast.Call(function, list(args), []), place)


def with_trails(tree: ast.FunctionDef, original: ast.FunctionDef) -> ast.FunctionDef:
    """Changes the tree, which is a copy of the original."""
    return _Tracker(original).visit_FunctionDef(tree)


def _variable(name: str, is_stored: bool = False) -> ast.Name:
    return ast.Name(f"_hybrid_{name}", ast.Store() if is_stored else ast.Load())


def _assignment(name: str, value: ast.expr, place: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([_variable(name, True)], value, lineno=0), place)


class _Tracker(ast.NodeTransformer):
    def __init__(self, original: ast.FunctionDef) -> None:
        self._original = original
        self._counts: list[str] = []  # the variables that count the loops around this point

    @contextmanager
    def _scope(self, counts: list[str]) -> Iterator[None]:
        outer, self._counts = self._counts, counts
        yield
        self._counts = outer

    def _new_count(self) -> str:
        self._counts.append(f"count_{len(self._counts)}")
        return self._counts[-1]

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(block, [])
        self.generic_visit(module)
        return module.body

    def _enumerated(self, loop: ast.For | ast.comprehension) -> None:
        loop.iter = support_call("enumerate", loop.iter, self.visit(loop.iter))
        pair = ast.Tuple([_variable(self._new_count(), True), self.visit(loop.target)], ast.Store())
        loop.target = ast.copy_location(pair, loop.target)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        first = node.body[0]
        with self._scope([]):
            node.body = [_assignment("trail", support_call("entered", first), first), *self._block(node.body)]
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        with self._scope([]):
            inner = ast.Lambda(
                ast.arguments([], [ast.arg("_hybrid_trail")], None, [], [], None, []), self.visit(node.body)
            )
        node.body = ast.copy_location(ast.Call(inner, [support_call("entered", node)], []), node)
        return node

    def visit_For(self, node: ast.For) -> ast.stmt:
        with self._scope([*self._counts]):
            self._enumerated(node)
            node.body = self._block(node.body)
        node.orelse = self._block(node.orelse)
        return node

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        with self._scope([*self._counts]):
            count = self._new_count()
            step = ast.NamedExpr(_variable(count, True), ast.BinOp(_variable(count), ast.Add(), ast.Constant(1)))
            both = ast.Tuple([step, self.visit(node.test)], ast.Load())
            node.test = ast.copy_location(ast.Subscript(both, ast.Constant(1), ast.Load()), node.test)
            node.body = self._block(node.body)
        node.orelse = self._block(node.orelse)
        return [_assignment(count, ast.Constant(-1), node), node]

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr:
        with self._scope([*self._counts]):
            for clause in node.generators:
                self._enumerated(clause)
                clause.ifs = [self.visit(test) for test in clause.ifs]
            node.elt = self.visit(node.elt)
        return node

    visit_GeneratorExp = visit_ListComp

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = support_call("owner", node.value, node.value, ast.Constant(node.attr))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        place = ast.Constant(generators.place_of(node, self._original))
        self.generic_visit(node)
        entering = support_call("entering", node, _variable("trail"), place, *map(_variable, self._counts))
        node.keywords.append(ast.copy_location(ast.keyword(None, entering), node))
        return node
