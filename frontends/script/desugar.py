"""Rewrites a function's body to have one exit, and no import, `else` on a loop or augmented assignment to a name."""

import ast
from dataclasses import dataclass

from hybrid.frontends.script.comprehensions import with_comprehensions
from hybrid.frontends.script.trees import Imported, copied, imports_of, located, with_definitions

RESULT = "return value"  # not an identifier, so it cannot clash with the user's names
_RETURNED = "has returned"


class Augmented(ast.Assign):
    """`x = x + y` that was written `x += y`, and so changes `x` in place if it is a tensor."""


class Conditional(ast.Assign):
    """`x = a if c else b`, with the `if` statement that means the same."""

    branch: ast.If


@dataclass(eq=False)
class Import(ast.expr):
    """What an import statement gives to one name."""

    imported: Imported


def desugar(function: ast.FunctionDef) -> tuple[list[ast.stmt], ast.expr]:
    """The body with no `return` in it, and the expression to give afterwards."""
    body = _simplified(with_comprehensions(with_definitions(copied(function))).body)
    if _falls_through(body):
        body.append(located(ast.Return(), function))
    returns = [node for stmt in body for node in ast.walk(stmt) if isinstance(node, ast.Return)]
    if not returns:
        return body, located(ast.Constant(None), function)
    if returns == [body[-1]]:
        return body[:-1], _value(returns[0])
    exits = _SingleExit([_value(stmt) for stmt in returns], flagged=not _only_in_tails(body))
    start = [_assign(_RETURNED, ast.Constant(False), function)] if exits.flagged else []
    return start + exits.block(body, in_loop=False), exits.result(returns[0])


def _value(stmt: ast.Return) -> ast.expr:
    return stmt.value or located(ast.Constant(None), stmt)


def _assign(name: str, value: ast.expr, place: ast.AST) -> ast.stmt:
    return located(ast.Assign([ast.Name(name, ast.Store())], value, lineno=0), place)


def _simplified(block: list[ast.stmt], broke: str | None = None) -> list[ast.stmt]:
    """`broke` names the flag that a break has to set, in a loop that has an `else`."""
    result: list[ast.stmt] = []
    for stmt in block:
        match stmt:
            case ast.AugAssign(ast.Name(name) as target, op, term):
                old = located(ast.Name(name, ast.Load()), target)
                value = ast.copy_location(ast.BinOp(old, op, term), stmt)
                result.append(ast.copy_location(Augmented([target], value, lineno=0), stmt))
            case ast.Assign(_, ast.IfExp()):
                result.append(_conditional(stmt))
            case ast.Import() | ast.ImportFrom():
                result += [_assign(name, Import(imported), stmt) for name, imported in imports_of(stmt).items()]
            case ast.Break() if broke:
                result += [_assign(broke, ast.Constant(True), stmt), stmt]
            case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
                flag = f"left line {stmt.lineno}"
                unless = located(ast.If(ast.Name(flag, ast.Load()), [], _simplified(stmt.orelse, broke)), stmt)
                stmt.body, stmt.orelse = _simplified(stmt.body, flag), []
                result += [_assign(flag, ast.Constant(False), stmt), stmt, unless]
            case ast.For() | ast.While() | ast.With():
                stmt.body = _simplified(stmt.body, broke if isinstance(stmt, ast.With) else None)
                result.append(stmt)
            case ast.If():
                stmt.body, stmt.orelse = _simplified(stmt.body, broke), _simplified(stmt.orelse, broke)
                result.append(stmt)
            case _:
                result.append(stmt)
        if isinstance(stmt, ast.Return | ast.Raise):
            break
    return result


def _conditional(stmt: ast.Assign) -> ast.Assign:
    if not isinstance(value := stmt.value, ast.IfExp):
        return stmt
    arms = (
        located(ast.Assign([*map(copied, stmt.targets)], arm, lineno=0), stmt) for arm in (value.body, value.orelse)
    )
    result = located(Conditional(stmt.targets, value, lineno=0), stmt)
    result.branch = located(ast.If(value.test, [_conditional(next(arms))], [_conditional(next(arms))]), stmt)
    return result


def _has_return(stmt: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(stmt))


def _falls_through(block: list[ast.stmt]) -> bool:
    for stmt in block:
        match stmt:
            case ast.Return() | ast.Raise():
                return False
            case ast.If(_, then, otherwise) if not (_falls_through(then) or _falls_through(otherwise)):
                return False
            case ast.With(_, body) if not _falls_through(body):
                return False
            case ast.While(ast.Constant(test), body) if test and not _breaks(body):
                return False
    return True


def _breaks(block: list[ast.stmt]) -> bool:
    return any(
        isinstance(stmt, ast.Break)
        or (isinstance(stmt, ast.If) and _breaks(stmt.body + stmt.orelse))
        or (isinstance(stmt, ast.With) and _breaks(stmt.body))
        for stmt in block
    )


def _only_in_tails(block: list[ast.stmt]) -> bool:
    """Whether what follows each return can move into the other arm of its branch."""
    return all(
        isinstance(stmt, ast.Return)
        or (
            isinstance(stmt, ast.If)
            and not (_falls_through(stmt.body) and _falls_through(stmt.orelse))
            and _only_in_tails(stmt.body)
            and _only_in_tails(stmt.orelse)
        )
        for stmt in block
        if _has_return(stmt)
    )


class _SingleExit:
    """Only a number can differ between paths. So tuples of one length are returned item by item, and an item that is
    the same name at every return, as a tensor's will be, is simply read at the end."""

    def __init__(self, values: list[ast.expr], flagged: bool) -> None:
        self.flagged = flagged
        self._by_item = len(set(map(_length, values))) == 1 and _length(values[0]) is not None
        self._common = [_common_item(column) for column in zip(*map(self._items, values), strict=True)]

    def _items(self, value: ast.expr) -> list[ast.expr]:
        return value.elts if self._by_item and isinstance(value, ast.Tuple) else [value]

    def result(self, place: ast.AST) -> ast.expr:
        items = [common or ast.Name(f"{RESULT} {number}", ast.Load()) for number, common in enumerate(self._common)]
        return located(ast.Tuple(items, ast.Load()), place) if self._by_item else located(items[0], place)

    def block(self, block: list[ast.stmt], in_loop: bool) -> list[ast.stmt]:
        for at, stmt in enumerate(block):
            if _has_return(stmt):
                return block[:at] + self._leave(stmt, block[at + 1 :], in_loop)
        return block

    def _leave(self, stmt: ast.stmt, rest: list[ast.stmt], in_loop: bool) -> list[ast.stmt]:
        if isinstance(stmt, ast.Return):
            items = enumerate(self._items(_value(stmt)))
            kept = [_assign(f"{RESULT} {number}", item, stmt) for number, item in items if not self._common[number]]
            flag = [_assign(_RETURNED, ast.Constant(True), stmt)] if self.flagged else []
            return [*kept, *flag, *([located(ast.Break(), stmt)] if in_loop else [])]
        if isinstance(stmt, ast.If):
            arms = [stmt.body, stmt.orelse]
            one_way_on = sum(map(_falls_through, arms)) < 2
            arms = [arm + rest if one_way_on and _falls_through(arm) else arm for arm in arms]
            stmt.body, stmt.orelse = (self.block(arm, in_loop) for arm in arms)
            if one_way_on or in_loop:
                return [stmt] if one_way_on else [stmt, *self.block(rest, in_loop)]
        elif isinstance(stmt, ast.For | ast.While | ast.With):
            stmt.body = self.block(stmt.body, in_loop or not isinstance(stmt, ast.With))
        unless = ast.If(ast.Name(_RETURNED, ast.Load()), [ast.Break()] if in_loop else [], [])
        located(unless, stmt).orelse = self.block(rest, in_loop)
        return [stmt, unless]


def _length(value: ast.expr) -> int | None:
    if isinstance(value, ast.Tuple) and not any(isinstance(item, ast.Starred) for item in value.elts):
        return len(value.elts)
    return None


def _common_item(items: tuple[ast.expr, ...]) -> ast.expr | None:
    is_common = isinstance(items[0], ast.Name | ast.Constant) and len(set(map(ast.dump, items))) == 1
    return items[0] if is_common else None
