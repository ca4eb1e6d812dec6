"""Replaces a scalar that only names a value by that value, and removes buffers that nothing reads.

Afterwards `row = i + r; x[row]` is an affine access, and `t = c[i] + x; c[i] = t` looks like the reduction it is.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import islice

from hybrid.analysis.effects import Effects, is_known
from hybrid.analysis.places import access_paths, loops_on
from hybrid.ir import nodes as ir
from hybrid.ir import traversal
from hybrid.ir.dtypes import INT64
from hybrid.ir.operators import OPERATORS
from hybrid.ir.rebuilding import map_blocks, replace_expr, without_buffers
from hybrid.ir.traversal import find, jumps, loops_in, may_fault, operands, statements, touched, walk, written

_SMALL = 12  # nodes in a value that is cheap enough to repeat
_LARGE = 60  # nodes past which inlining would only make deep trees


def inline_scalars(program: ir.Program) -> ir.Program:
    body = inline_definitions(program.body, lambda store, stretch: store.value if _pays(store, stretch) else None)
    return remove_unread(replace(program, body=body))


def inline_definitions(body: ir.Block, value_for: Callable[[ir.Store, list[ir.Stmt]], ir.Expr | None]) -> ir.Block:
    """Replaces the reads of scalars that are stored once. The stores stay.

    `value_for` is given such a store, and the statements from there to its last use. None leaves the reads alone.
    """
    stores = Counter(stmt.buffer for stmt in statements(body) if isinstance(stmt, ir.Store | ir.Update))

    def visit(block: ir.Block) -> ir.Block:
        local = {stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and not stmt.buffer.shape}
        pending = list(block)
        uses = defaultdict[ir.Buffer, set[int]](set)
        for position, stmt in enumerate(block) if local else ():
            for buffer in touched(stmt) & local:
                uses[buffer].add(position)
        for position, stmt in enumerate(pending):
            if isinstance(stmt, ir.Store) and stmt.buffer in local and stores[stmt.buffer] == 1:
                users = sorted(at for at in uses[stmt.buffer] if at > position)
                if users and (value := value_for(stmt, pending[position + 1 : users[-1] + 1])):
                    for at in users:
                        pending[at] = replace_expr(pending[at], ir.Load(stmt.buffer), value)
                    for buffer in touched(stmt) & local:
                        uses[buffer].update(users)
        return tuple(map_blocks(stmt, visit) for stmt in pending)

    return visit(body)


def is_stable(definition: ir.Store, stretch: list[ir.Stmt]) -> bool:
    """Whether its value may be computed anywhere in the stretch instead."""
    # A plain store writes only after it has read its operands.
    in_between = stretch[:-1] if isinstance(stretch[-1], ir.Store | ir.Update) else stretch
    return not (may_fault(definition.value) or touched(definition.value) & written(in_between))


def _pays(definition: ir.Store, stretch: list[ir.Stmt]) -> bool:
    if not is_stable(definition, stretch):
        return False
    nodes, uses = list(walk(definition.value)), access_paths(stretch, definition.buffer)
    is_index = definition.value.dtype is INT64 and not touched(definition.value)
    if is_index or (len(uses) == 1 and not loops_on(uses[0][1]) and not find(stretch, ir.While)):
        return len(nodes) <= _LARGE
    operators = [node for node in nodes if isinstance(node, ir.Op) and node.dtype is not INT64]
    cheap = len(nodes) <= _SMALL and sum(OPERATORS[node.name].cost for node in operators) <= 1
    return cheap and definition.buffer not in touched(traversal.bounds_of(loops_in(stretch)))


def remove_unread(program: ir.Program) -> ir.Program:
    return replace(program, body=without_unread(program.body, traversal.allocated(program.body)))


def without_unread(block: ir.Block, among: set[ir.Buffer], faults_elsewhere: Collection[ir.Buffer] = ()) -> ir.Block:
    """A backward slice: drops what only feeds these buffers, which nothing reads after the block.

    A store that can fault stays, with its buffer.
    """
    needed, kept = set[ir.Buffer](), list[ir.Stmt]()
    for whole in reversed(block):
        sources: dict[ir.Buffer, set[ir.Buffer]] = defaultdict(set)
        for stmt in statements((whole,)):  # in no order, as they may repeat
            if isinstance(stmt, ir.Store | ir.Update) and stmt.buffer in among:
                sources[stmt.buffer] |= touched(operands(stmt))
                needed |= {stmt.buffer} if stmt.buffer not in faults_elsewhere and may_fault(stmt) else set()
            else:
                needed |= touched(operands(stmt))
        pending = list(sources.keys() & needed)
        while pending:
            pending += (more := sources[pending.pop()] - needed)
            needed |= more
        unread = (traversal.unstable((whole,)) & among) - needed
        kept += without_buffers((whole,), unread) if unread else (whole,)
    return tuple(reversed(kept))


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
            users = (at for at in reversed(range(len(before))) if scalar in touched(before[at]) or jumps([before[at]]))
            for at in islice(users, 1):
                first = before[at]
                if isinstance(first, ir.Store) and first.buffer == scalar and (value := _value_after(first, branch)):
                    before[at] = replace(first, value=value)
                    return True
    return False


def _value_after(definition: ir.Store, branch: ir.If) -> ir.Expr | None:
    """What the two leave in the scalar, if they do nothing but choose that from loop variables and sizes."""
    both = definition, branch
    if may_fault(both) or not all(isinstance(stmt, ir.Store | ir.If) for stmt in statements(both)):
        return None
    value = Effects().after(both).values[definition.buffer]
    return value if is_known(value) and not touched(value) and traversal.node_count(value) <= _LARGE else None
