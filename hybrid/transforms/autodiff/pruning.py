"""Removes the work that nothing wanted depends on. Its checks go too: the forward pass has passed them."""

from collections.abc import Collection
from dataclasses import replace

from hybrid.ir import nodes as ir
from hybrid.ir.traversal import operands, touched, transform, written


def prune(program: ir.Program) -> ir.Program:
    return replace(program, body=pruned(program.body, program.outputs))


def writing_only(block: ir.Block, buffers: Collection[ir.Buffer]) -> ir.Block:
    """Without its writes to any other buffer."""
    return transform(block, lambda n: () if isinstance(n, ir.Store | ir.Update) and n.buffer not in buffers else n)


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
            live |= touched(operands(new))
            used |= touched(new)
            kept.append(new)
    return tuple(reversed(kept))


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
        case ir.For(body=body) if (changing := written(body)) & live:
            while True:
                on_entry = set(live)
                kept = _pruned(body, on_entry)
                is_settled = not (on_entry - live) & changing
                live |= on_entry
                if is_settled:
                    return replace(stmt, body=kept)
    return stmt if isinstance(stmt, ir.Break) or written((stmt,)) & live else None
