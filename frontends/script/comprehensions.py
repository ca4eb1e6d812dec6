"""A comprehension as loops: those that build a list, or those of the function that consumes a generator."""

import ast
import math
from dataclasses import dataclass, field
from typing import Any

from hybrid.frontends.script.trees import Definition, assignments, copied, located, parse

# Not identifiers, so they cannot clash with the user's names.
COLLECTED = "items so far"
TOTAL = "result so far"
_STARTED = "has items"

# What comes before the loops, what each ITEM does, and what follows.
_EXTREMUM = (
    "SO_FAR = STARTED = False",
    "SO_FAR = CONSUMER(SO_FAR, ITEM) if STARTED else ITEM\nSTARTED = True",
    "if not STARTED: raise ValueError('an empty sequence has no least or greatest item')",
)
_COLLECTION = "SO_FAR = []", "SO_FAR.append(ITEM)", ""
_LOOPS: dict[object, tuple[str, str, str]] = {
    list: _COLLECTION,
    tuple: _COLLECTION,
    sum: ("SO_FAR = 0", "SO_FAR = SO_FAR + ITEM", ""),
    math.prod: ("SO_FAR = 1", "SO_FAR = SO_FAR * ITEM", ""),
    min: _EXTREMUM,
    max: _EXTREMUM,
    any: ("SO_FAR = False", "if ITEM:\n SO_FAR = True\n break", ""),
    all: ("SO_FAR = True", "if not ITEM:\n SO_FAR = False\n break", ""),
}


def unrolled_if_short(items: Any) -> Any:
    return items


@dataclass(eq=False)
class Comprehension(ast.expr):
    """A list comprehension or generator whose variables have names of their own, so they can be the function's."""

    _fields = ("original", "collected", "total", "started")
    original: ast.ListComp | ast.GeneratorExp
    collected: ast.Name
    total: ast.Name
    started: ast.Name
    is_lazy: bool
    _loops: dict[object, list[ast.stmt]] = field(default_factory=dict)  # made once, as nodes serve as keys

    @property
    def consumers(self) -> list[object]:
        """A list is complete before `any` or `all` sees it."""
        return [each for each in _LOOPS if self.is_lazy or each not in (any, all)]

    def as_loops(self, consumer: object) -> tuple[list[ast.stmt], ast.expr]:
        """Statements, and the expression that is the consumer's result after them."""
        if consumer not in self._loops:
            before, body, after = (self._statements(text, consumer) for text in _LOOPS[consumer])
            whole: Any = tuple if consumer is tuple else unrolled_if_short
            for clause in reversed(self.original.generators):
                for condition in reversed(clause.ifs):
                    body = [ast.If(condition, body, [])]
                items = ast.Call(ast.Constant(whole), [clause.iter], []) if consumer in (list, tuple) else clause.iter
                body = [ast.For(clause.target, ast.copy_location(items, clause.iter), body, [])]
                if consumer in (any, all) and clause is not self.original.generators[0]:
                    body += self._statements(f"if SO_FAR == {consumer is any}: break", consumer)
            self._loops[consumer] = [located(stmt, self) for stmt in (*before, *body, *after)]
        return self._loops[consumer], located(ast.Name(self._so_far(consumer), ast.Load()), self)

    def _so_far(self, consumer: object) -> str:
        return (self.collected if consumer in (list, tuple) else self.total).id

    def _statements(self, text: str, consumer: Any) -> list[ast.stmt]:
        module = ast.Module(parse(text, "<comprehension>"), [])
        for node in ast.walk(module):
            ast.copy_location(node, self)
        names = {"SO_FAR": self._so_far(consumer), "STARTED": self.started.id}
        _Renamer(names, {"ITEM": self.original.elt, "CONSUMER": ast.Constant(consumer)}).visit(module)
        return module.body


def with_comprehensions(function: ast.FunctionDef) -> ast.FunctionDef:
    """The same tree, with a Comprehension in place of each list comprehension and generator."""
    if any(isinstance(node, ast.ListComp | ast.GeneratorExp) for node in ast.walk(function)):
        _Finder().visit(function)
    return function


class _Renamer(ast.NodeTransformer):
    def __init__(self, names: dict[str, str], replacements: dict[str, ast.expr] | None = None) -> None:
        self._names, self._replacements = names, replacements or {}

    def visit_Definition(self, node: Definition) -> ast.AST:
        inner = {name: self._names.get(new, new) for name, new in node.renamed.items()}
        node.renamed = self._names | inner
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._replacements:
            return self._replacements[node.id]
        node.id = self._names.get(node.id, node.id)
        return node


class _Finder(ast.NodeTransformer):
    _count = 0

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Comprehension:
        self.generic_visit(node)
        self._count += 1
        mark = "'" * self._count
        own = {target.id: target.id + mark for target in assignments(each.target for each in node.generators)}
        outermost = copied(node.generators[0].iter)  # which alone is evaluated outside the comprehension's scope
        _Renamer(own).visit(node)
        node.generators[0].iter = outermost
        collected, total, started = (ast.Name(name + mark, ast.Store()) for name in (COLLECTED, TOTAL, _STARTED))
        return located(Comprehension(node, collected, total, started, isinstance(node, ast.GeneratorExp)), node)

    visit_GeneratorExp = visit_ListComp

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if getattr(node.func, "attr", "") == "extend" and node.args and isinstance(node.args[0], Comprehension):
            node.args[0].is_lazy = False
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        self.generic_visit(node)
        if isinstance(node.value, Comprehension) and [type(target) for target in node.targets] == [ast.Tuple]:
            node.value.is_lazy = False  # unpacking uses it up at once
        return node
