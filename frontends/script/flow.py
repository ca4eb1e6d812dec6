"""Reaching definitions: for each read of a local name, the assignments whose value it may see."""

import ast
from collections.abc import Iterable, Sequence

Definition = ast.Name | ast.arg
_State = dict[str, frozenset[Definition]]


def assigned_names(nodes: Iterable[ast.AST]) -> set[str]:
    everything = (node for root in nodes for node in ast.walk(root))
    return {node.id for node in everything if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def reaching_definitions(
    parameters: Sequence[ast.arg], body: Sequence[ast.stmt], result: ast.expr
) -> dict[ast.Name, frozenset[Definition]]:
    flow = _Flow()
    while flow.changed:
        flow.changed = False
        flow.visit(result, flow.block(body, {parameter.arg: frozenset([parameter]) for parameter in parameters}))
    return flow.reaching


def _merged(*states: _State) -> _State:
    result: _State = {}
    for state in states:
        for name, definitions in state.items():
            result[name] = result.get(name, definitions) | definitions
    return result


class _Flow:
    def __init__(self) -> None:
        self.reaching: dict[ast.Name, frozenset[Definition]] = {}
        self.changed = True
        self._back_edges: dict[ast.stmt, _State] = {}
        self._jumps: list[tuple[ast.stmt, _State]] = []

    def visit(self, node: ast.AST, state: _State) -> None:
        """Records the reads under a node, and then makes its assignments."""
        names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
        for name in names:
            if isinstance(name.ctx, ast.Load):
                self.reaching[name] = state.get(name.id, frozenset())
        for name in names:
            if isinstance(name.ctx, ast.Store):
                state[name.id] = frozenset([name])

    def block(self, block: Sequence[ast.stmt], before: _State) -> _State:
        state = dict(before)
        for stmt in block:
            match stmt:
                case ast.If(test, body, orelse):
                    self.visit(test, state)
                    state = _merged(self.block(body, state), self.block(orelse, state))
                case ast.For() | ast.While():
                    state = self._loop(stmt, state)
                case ast.With(items, body):
                    for item in items:
                        self.visit(item, state)
                    state = self.block(body, state)
                case ast.Break() | ast.Continue():
                    self._jumps.append((stmt, state))
                    return {}
                case ast.Assign(targets, value):
                    for part in (value, *(leaf for target in targets for leaf in _leaves(target))):
                        self.visit(part, state)
                case ast.AnnAssign(value=None):
                    pass
                case _:
                    self.visit(stmt, state)
        return state

    def _loop(self, loop: ast.For | ast.While, before: _State) -> _State:
        if isinstance(loop, ast.For):
            self.visit(loop.iter, before)
        head = _merged(before, self._back_edges.get(loop, {}))
        inside = dict(head)
        self.visit(loop.target if isinstance(loop, ast.For) else loop.test, inside)
        outer_jumps, self._jumps = self._jumps, []
        end = self.block(loop.body, inside)
        jumps, self._jumps = self._jumps, outer_jumps
        back_edge = _merged(end, *(state for jump, state in jumps if isinstance(jump, ast.Continue)))
        self.changed |= back_edge != self._back_edges.get(loop)
        self._back_edges[loop] = back_edge
        return _merged(head, *(state for jump, state in jumps if isinstance(jump, ast.Break)))


def _leaves(target: ast.expr) -> list[ast.expr]:
    return (
        [leaf for item in target.elts for leaf in _leaves(item)]
        if isinstance(target, ast.Tuple | ast.List)
        else [target]
    )
