"""Rewrites a function's body so that it has one exit, and no augmented assignment to a name."""

import ast
import copy
from typing import TypeVar

RESULT = "return value"  # not an identifier, so it cannot clash with the user's names
_RETURNED = "has returned"
N = TypeVar("N", bound=ast.AST)


def desugar(function: ast.FunctionDef) -> tuple[list[ast.stmt], ast.expr]:
    """The body with no `return` in it, and the expression to give afterwards."""
    body: list[ast.stmt] = [_PlainAssignments().visit(stmt) for stmt in copy.deepcopy(function.body)]
    returns = [node for stmt in body for node in ast.walk(stmt) if isinstance(node, ast.Return)]
    if not returns or returns == [body[-1]]:
        value = returns[0].value if returns else None
        return body[: len(body) - len(returns)], value or _at(ast.Constant(None), body[-1])
    # Tuples of one length are returned item by item, because only scalars can differ between paths.
    lengths = {len(node.value.elts) if isinstance(node.value, ast.Tuple) else None for node in returns}
    length = lengths.pop() if len(lengths) == 1 else None
    exits = _SingleExit(length, flagged=not _only_in_tails(body))
    start = [_assign(_RETURNED, ast.Constant(False), function)] if exits.flagged else []
    if _falls_through(body):
        body.append(_at(ast.Return(), body[-1]))
    return start + exits.block(body, in_loop=False), _at(exits.result(ast.Load()), returns[-1])


def _at(node: N, place: ast.AST) -> N:
    return ast.fix_missing_locations(ast.copy_location(node, place))


def _assign(name: str, value: ast.expr, place: ast.AST) -> ast.stmt:
    return _at(ast.Assign([ast.Name(name, ast.Store())], value, lineno=0), place)


class _PlainAssignments(ast.NodeTransformer):
    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        if not isinstance(node.target, ast.Name):
            return node
        old = _at(ast.Name(node.target.id, ast.Load()), node.target)
        return _assign(node.target.id, _at(ast.BinOp(old, node.op, node.value), node), node)


def _has_return(stmt: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(stmt))


def _falls_through(block: list[ast.stmt]) -> bool:
    return not any(
        isinstance(stmt, ast.Return)
        or (isinstance(stmt, ast.If) and not (_falls_through(stmt.body) or _falls_through(stmt.orelse)))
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
    def __init__(self, length: int | None, flagged: bool) -> None:
        self._length, self.flagged = length, flagged

    def result(self, context: ast.expr_context) -> ast.expr:
        if self._length is None:
            return ast.Name(RESULT, context)
        return ast.Tuple([ast.Name(f"{RESULT} {item}", context) for item in range(self._length)], context)

    def block(self, block: list[ast.stmt], in_loop: bool) -> list[ast.stmt]:
        position = next((at for at, stmt in enumerate(block) if _has_return(stmt)), None)
        if position is None:
            return block
        stmt, rest = block[position], block[position + 1 :]
        return block[:position] + self._leave(stmt, rest, in_loop)

    def _leave(self, stmt: ast.stmt, rest: list[ast.stmt], in_loop: bool) -> list[ast.stmt]:
        if isinstance(stmt, ast.Return):
            kept = _at(ast.Assign([self.result(ast.Store())], stmt.value or ast.Constant(None), lineno=0), stmt)
            flag = [_assign(_RETURNED, ast.Constant(True), stmt)] if self.flagged else []
            return [kept, *flag, *([_at(ast.Break(), stmt)] if in_loop else [])]
        if isinstance(stmt, ast.If):
            arms = [stmt.body, stmt.orelse]
            one_way_on = sum(map(_falls_through, arms)) < 2
            stmt.body, stmt.orelse = (self.block(arm + rest if one_way_on else arm, in_loop) for arm in arms)
            if one_way_on or in_loop:
                return [stmt] if one_way_on else [stmt, *self.block(rest, in_loop)]
        elif isinstance(stmt, ast.For | ast.While | ast.With):
            stmt.body = self.block(stmt.body, in_loop or not isinstance(stmt, ast.With))
        returned = ast.Name(_RETURNED, ast.Load())
        return [stmt, _at(ast.If(returned, [ast.Break()] if in_loop else [], self.block(rest, in_loop)), stmt)]
