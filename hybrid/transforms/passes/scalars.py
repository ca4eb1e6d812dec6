"""Replaces a scalar that only names a value by that value, and removes buffers that nothing reads.

Afterwards `row = i + r; x[row]` is an affine access, and `t = c[i] + x; c[i] = t` looks like the reduction it is.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

from hybrid.analysis.places import loops_on, node_paths
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.operators import OPERATORS
from hybrid.ir.traversal import (
    allocated,
    find,
    jumps,
    map_blocks,
    may_fault,
    node_count,
    operands,
    replace_expr,
    statements,
    touched,
    walk,
    written,
)

_SMALL = 12  # nodes in a value that is cheap enough to repeat
_LARGE = 60  # nodes past which inlining would only make deep trees


def inline_scalars(program: ir.Program) -> ir.Program:
    stores = Counter(stmt.buffer for stmt in statements(program.body) if isinstance(stmt, ir.Store | ir.Update))

    def visit(block: ir.Block) -> ir.Block:
        local = {stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and not stmt.buffer.shape}
        pending = list(block)
        reads = [touched(stmt) for stmt in block]
        for position, stmt in enumerate(pending):
            if isinstance(stmt, ir.Store) and stmt.buffer in local and stores[stmt.buffer] == 1:
                users = [at for at in range(position + 1, len(pending)) if stmt.buffer in reads[at]]
                if users and _can_inline(stmt, pending[position + 1 : users[-1] + 1]):
                    for at in users:
                        pending[at] = replace_expr(pending[at], ir.Load(stmt.buffer), stmt.value)
                        reads[at] |= reads[position]
        return tuple(map_blocks(stmt, visit) for stmt in pending)

    return remove_unread(replace(program, body=visit(program.body)))


def _can_inline(definition: ir.Store, stretch: list[ir.Stmt]) -> bool:
    """`stretch` runs from after the definition to its last use."""
    value = definition.value
    # A plain store writes only after it has read its operands.
    in_between = stretch[:-1] if isinstance(stretch[-1], ir.Store | ir.Update) else stretch
    if may_fault(value) or touched(value) & written(in_between):
        return False
    nodes = list(walk(value))
    if value.dtype is INT64 and not touched(value):
        return len(nodes) <= _LARGE
    uses = [
        path for node, path in node_paths(stretch) if isinstance(node, ir.Load) and node.buffer == definition.buffer
    ]
    if len(uses) == 1 and not loops_on(uses[0]) and not find(stretch, ir.While):
        return len(nodes) <= _LARGE
    operators = [node for node in nodes if isinstance(node, ir.Op) and node.dtype is not INT64]
    cheap = len(nodes) <= _SMALL and sum(OPERATORS[node.name].cost for node in operators) <= 1
    return cheap and not any(definition.buffer in touched((loop.start, loop.stop)) for loop in find(stretch, ir.For))


def remove_unread(program: ir.Program) -> ir.Program:
    return replace(program, body=without_unread(program.body, allocated(program.body)))


def without_unread(block: ir.Block, among: set[ir.Buffer], faults_elsewhere: Collection[ir.Buffer] = ()) -> ir.Block:
    """Drops those of the buffers that only feed one another. A store that can fault stays, with its buffer."""
    sources: dict[ir.Buffer, set[ir.Buffer]] = defaultdict(set)
    needed: set[ir.Buffer] = set()
    for stmt in statements(block):
        if isinstance(stmt, ir.Store | ir.Update) and stmt.buffer in among:
            sources[stmt.buffer] |= touched(operands(stmt))
            needed |= {stmt.buffer} if stmt.buffer not in faults_elsewhere and may_fault(stmt) else set()
        else:
            needed |= touched(operands(stmt))
    pending = list(needed)
    while pending:
        pending += (more := sources[pending.pop()] - needed)
        needed |= more
    return _without(block, among - needed) if among - needed else block


def _without(block: ir.Block, dead: set[ir.Buffer]) -> ir.Block:
    live = (
        stmt for stmt in block if not (isinstance(stmt, ir.Allocate | ir.Store | ir.Update) and stmt.buffer in dead)
    )
    return tuple(map_blocks(stmt, lambda inner: _without(inner, dead)) for stmt in live)


def convert_ifs(program: ir.Program) -> ir.Program:
    """If-conversion: `k = j - 1` and then `if k < 0: k = 0` become one assignment, which can be inlined and proved."""
    return replace(program, body=_converted(program.body))


def _converted(block: ir.Block) -> ir.Block:
    result: list[ir.Stmt] = []
    for stmt in block:
        if not (isinstance(stmt, ir.If) and _absorbs(result, stmt)):
            result.append(map_blocks(stmt, _converted))
    return tuple(result)


def _absorbs(before: list[ir.Stmt], branch: ir.If) -> bool:
    """Changes the assignment among the statements before the branch, if it can do the branch's work."""
    match list(written((branch,))):
        case [ir.Buffer(dtype=dtype, shape=()) as scalar] if dtype is INT64:
            for at in reversed(range(len(before))):
                if scalar in touched(first := before[at]) or jumps((first,)):
                    if (
                        isinstance(first, ir.Store)
                        and first.buffer == scalar
                        and (value := _value_after((branch,), first))
                    ):
                        before[at] = replace(first, value=value)
                        return True
                    break
    return False


def _value_after(block: ir.Block, definition: ir.Store) -> ir.Expr | None:
    """What the block leaves in the scalar, if it does nothing but choose that from loop variables and sizes."""

    def current(expr: ir.Expr) -> ir.Expr:
        return replace_expr(expr, ir.Load(definition.buffer), definition.value)

    for stmt in block:
        match stmt:
            case ir.Store():
                value = current(stmt.value)
            case ir.If(condition, then, otherwise):
                chosen, other = _value_after(then, definition), _value_after(otherwise, definition)
                if chosen is None or other is None:
                    return None
                value = ir.Select(current(condition), chosen, other)
            case _:
                return None
        if touched((value, definition.value)) or may_fault((value, definition.value)) or node_count(value) > _LARGE:
            return None
        definition = replace(definition, value=value)
    return definition.value
