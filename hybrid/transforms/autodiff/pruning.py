"""Takes out of a backward pass the work that nothing wanted depends on, and needless zeros and copies.

The checks of dead work go too: the forward pass has passed them.
"""

from collections.abc import Collection
from dataclasses import replace

from hybrid.analysis.regions import Map, as_map
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, map_blocks, transform
from hybrid.ir.traversal import operands, touched, written
from hybrid.transforms.autodiff.layout import Layout, Point


def prune(program: ir.Program) -> ir.Program:
    return replace(program, body=pruned(program.body, program.outputs))


def pruned(block: ir.Block, needed: Collection[ir.Buffer]) -> ir.Block:
    """What it takes to get the final values of the needed buffers. A loop's only jump must be at its end."""
    return _pruned(block, set(needed))


def _pruned(block: ir.Block, live: set[ir.Buffer]) -> ir.Block:
    """Changes `live` from what is needed after the block to what is needed before it."""
    kept: list[ir.Stmt] = []
    used: set[ir.Buffer] = set()
    for stmt in reversed(block):
        if isinstance(stmt, ir.Allocate):
            live.discard(stmt.buffer)
            kept += (stmt,) if stmt.buffer in used else ()
        elif new := _statement(stmt, live):
            live |= _read_by(new)
            used |= touched(new)
            kept.append(new)
    return tuple(reversed(kept))


def _read_by(stmt: ir.Stmt) -> set[ir.Buffer]:
    """Apart from the blocks in it that have been pruned in their turn."""
    return touched(whole.value if (whole := as_map(stmt)) else operands(stmt))


def _statement(stmt: ir.Stmt, live: set[ir.Buffer]) -> ir.Stmt | None:
    match stmt:
        case ir.Store(buffer, ()) if buffer in live:
            live.remove(buffer)
            return stmt
        case ir.If(_, then, otherwise):
            in_other_arm = set(live)
            then, otherwise = _pruned(then, live), _pruned(otherwise, in_other_arm)
            live |= in_other_arm
            return replace(stmt, then=then, otherwise=otherwise) if then or otherwise else None
        case ir.For() if (whole := as_map(stmt)) and whole.buffer in live:
            live.remove(whole.buffer)
            return stmt
        case ir.For(body=body) if (changing := written(body)) & live:
            while True:
                on_entry = set(live)
                kept = _pruned(body, on_entry)
                is_settled = not (on_entry - live) & changing
                live |= on_entry
                if is_settled:
                    return replace(stmt, body=kept)
    return stmt if isinstance(stmt, ir.Break) or written((stmt,)) & live else None


def store_first_terms(program: ir.Program) -> ir.Program:
    """A term that is added to an element which can only hold zero is stored instead. That may leave the fill dead."""
    layout = Layout(program)
    changed: dict[Point, ir.Stmt | None] = {}
    for buffer, (first, *writes) in layout.writes.items():
        fill = as_map(first.point.chain[layout.depth(buffer)].stmt)
        if not (fill and isinstance(fill.value, ir.Const) and fill.value.value == 0):
            continue
        for write in writes:
            match write.access:
                case ir.Update(_, indices, value, "add") if not any(layout.may_precede(w, write) for w in writes):
                    changed[write.point] = ir.Store(buffer, indices, value, span=write.access.span)
    return layout.edited(changed)


def merge_terms(program: ir.Program) -> ir.Program:
    """Terms that one block adds to the same element are summed first, so that memory is updated once.

    A loop's only jump is at its end.
    """
    names = Names(program)

    def merged(block: ir.Block) -> ir.Block:
        result: list[ir.Block] = []
        pending: dict[ir.Load, tuple[int, ir.Update]] = {}
        for stmt in (map_blocks(each, merged) for each in block):
            term = stmt if isinstance(stmt, ir.Update) and stmt.op == "add" and stmt.indices else None
            used, changed = touched(operands(stmt) if term else stmt), written((stmt,))
            pending = {c: at for c, at in pending.items() if not (c.buffer in used or touched(c.indices) & changed)}
            if term and term.buffer not in used:
                if (element := ir.Load(term.buffer, term.indices)) in pending:
                    position, earlier = pending[element]
                    part = ir.Buffer(names.fresh("term"), earlier.value.dtype)
                    result[position] = ir.Allocate(part), ir.Store(part, (), earlier.value, span=earlier.span)
                    stmt = term = replace(term, value=build.op("add", ir.Load(part), term.value))
                pending[element] = len(result), term
            result.append((stmt,))
        return tuple(stmt for some in result for stmt in some)

    return replace(program, body=merged(program.body))


def merge_clearing(program: ir.Program) -> ir.Program:
    """`x[i] = 0` and a later `x[i] += v` in the same block become `x[i] = v`."""

    def merged(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        cleared: dict[ir.Buffer, ir.Store] = {}
        for stmt in block:
            stmt = map_blocks(stmt, merged)
            match stmt:
                case ir.Update(buffer, indices, value, "add") if buffer in cleared.keys() - touched(value):
                    if cleared[buffer].indices == indices:
                        result = [each for each in result if each is not cleared[buffer]]
                        stmt = ir.Store(buffer, indices, value, span=stmt.span)
            used, changed = touched(stmt), written((stmt,))
            cleared = {b: s for b, s in cleared.items() if b not in used and not touched(s.indices) & changed}
            match stmt:
                case ir.Store(buffer, _, ir.Const(0)):
                    cleared[buffer] = stmt
            result.append(stmt)
        return tuple(result)

    return replace(program, body=merged(program.body))


def forward_copies(program: ir.Program) -> ir.Program:
    """A temporary that is only ever a copy of part of an input, or a constant, is replaced by that."""
    layout = Layout(program)
    copies: dict[ir.Buffer, Map] = {}

    def forwarded(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return copies[node.buffer].at(node.indices) if isinstance(node, ir.Load) and node.buffer in copies else node

    for buffer, writes in layout.writes.items():
        whole = as_map(writes[-1].point.chain[layout.depth(buffer)].stmt)
        if whole and buffer.shape and len(writes) == 1:
            value = transform(whole.value, forwarded)
            source = value.value if isinstance(value, ir.Cast) else value
            if isinstance(source, ir.Load | ir.Const) and touched(source) <= set(program.inputs):
                copies[buffer] = replace(whole, value=value)
    return prune(replace(program, body=transform(program.body, forwarded)))
