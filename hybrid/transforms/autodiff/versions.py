"""Starts a new buffer wherever a block replaces all of one of its own, so that the old values stay at hand."""

from dataclasses import replace

from hybrid.analysis.places import band, nested
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, accesses, jumps, map_blocks, touched, transform, written
from hybrid.transforms.autodiff.maps import as_map


def split_versions(program: ir.Program) -> ir.Program:
    names = Names(program)

    def visit(block: ir.Block) -> ir.Block:
        latest = {stmt.buffer: stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)}
        used: set[ir.Buffer] = set()
        result: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.Update) and stmt.buffer in latest and not stmt.indices:
                stmt = as_store(stmt)
            target, mentioned = _replaced(stmt), touched(stmt)
            stmt = renamed(stmt, latest) if mentioned & latest.keys() else stmt
            if target in latest and target in used:
                old, latest[target] = latest[target], build.twin(target, "", names)
                result.append(ir.Allocate(latest[target]))
                stmt = _stored_in(stmt, old, latest[target])
            used |= mentioned
            result.append(map_blocks(stmt, visit))
        return tuple(result)

    return replace(program, body=visit(program.body))


def as_store(update: ir.Update) -> ir.Store:
    value = build.op(update.op, ir.Load(update.buffer, update.indices), update.value, span=update.span)
    return ir.Store(update.buffer, update.indices, value, span=update.span)


def renamed(stmt: ir.Stmt, buffers: dict[ir.Buffer, ir.Buffer]) -> ir.Stmt:
    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        if isinstance(node, ir.Load | ir.Store | ir.Update) and node.buffer in buffers:
            return replace(node, buffer=buffers[node.buffer])
        return node

    return transform(stmt, change)


def _replaced(stmt: ir.Stmt) -> ir.Buffer | None:
    """The buffer of which the statement writes every cell once, as the last thing that it does with that cell."""
    loops = band(stmt) if isinstance(stmt, ir.For) else []
    *work, last = (loops[-1].body if loops else ()) or (stmt,)
    whole = as_map(nested(loops, [last])[0])
    if whole is None or whole.buffer in written(work) or jumps(work):
        return None
    return whole.buffer if len({access.indices for access in accesses(stmt, whole.buffer)}) == 1 else None


def _stored_in(stmt: ir.Stmt, old: ir.Buffer, new: ir.Buffer) -> ir.Stmt:
    return transform(stmt, lambda n: replace(n, buffer=new) if isinstance(n, ir.Store) and n.buffer == old else n)
