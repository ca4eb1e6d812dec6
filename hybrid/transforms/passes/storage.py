"""Gives each buffer the shortest life that it needs: no fill that nothing sees, and the innermost scope.

A buffer that is allocated inside a loop is private to each iteration, so it no longer ties them together.
"""

from dataclasses import replace

from hybrid.analysis.dependence import carried
from hybrid.analysis.liveness import overwrites, reads_old_contents
from hybrid.analysis.places import Place, band, map_nested, nested_blocks
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    Names,
    accesses,
    is_arithmetic,
    loops_in,
    map_blocks,
    may_fault,
    operands,
    redirect,
    touched,
    variables,
)


def remove_dead_fills(program: ir.Program) -> ir.Program:
    def visit(block: ir.Block, place: Place) -> ir.Block:
        local = {stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)}
        outputs = () if place.path else program.outputs

        def is_dead(position: int) -> bool:
            buffer, rest = _filled(block[position]), block[position + 1 :]
            if buffer is None or not (buffer in local or buffer in outputs):
                return False
            return not reads_old_contents(place, rest, buffer) and (buffer in local or overwrites(place, rest, buffer))

        return tuple(map_nested(stmt, place, visit) for position, stmt in enumerate(block) if not is_dead(position))

    return replace(program, body=visit(program.body, Place(program)))


def _filled(stmt: ir.Stmt) -> ir.Buffer | None:
    match band(stmt)[-1].body if isinstance(stmt, ir.For) else (stmt,):
        case (ir.Store(buffer, indices, ir.Const()),) if not may_fault(indices):
            return buffer
    return None


def privatise(program: ir.Program) -> ir.Program:
    return replace(program, body=_Privatiser(Names(program)).visit(program.body, Place(program)))


class _Privatiser:
    def __init__(self, names: Names) -> None:
        self._names = names

    def visit(self, block: ir.Block, place: Place) -> ir.Block:
        stmts: list[ir.Stmt] = [stmt for stmt in block if not isinstance(stmt, ir.Allocate)]
        users: dict[ir.Buffer, list[int]] = {}
        for position, stmt in enumerate(stmts):
            for buffer in touched(stmt):
                users.setdefault(buffer, []).append(position)
        allocations: list[list[ir.Stmt]] = [[] for _ in stmts]
        for declared in (stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)):
            lives = _lives(place, stmts, declared, users.get(declared, []))
            for life in lives:
                buffer = declared if life is lives[-1] else replace(declared, name=self._names.fresh(declared.name))
                kept = _needed_axes([stmts[at] for at in life], declared)
                buffer = replace(buffer, shape=tuple(declared.shape[axis] for axis in kept))
                for at in life if buffer != declared else ():
                    stmts[at] = _moved(stmts[at], declared, buffer, kept)
                if len(life) == 1 and (sunk := self._sink(place, stmts[life[0]], buffer)):
                    stmts[life[0]] = sunk
                else:
                    allocations[life[0]].append(ir.Allocate(buffer))
        pairs = zip(allocations, stmts, strict=True)
        return tuple(new for before, stmt in pairs for new in (*before, map_nested(stmt, place, self.visit)))

    def _sink(self, place: Place, stmt: ir.Stmt, buffer: ir.Buffer) -> ir.Stmt | None:
        if not nested_blocks(stmt) or buffer in touched(operands(stmt)):
            return None
        if not isinstance(stmt, ir.If):
            body, frame = nested_blocks(stmt)[0]
            if reads_old_contents(place.within(frame), body, buffer) or not _gains(place, stmt, buffer):
                return None
        copies = [buffer]

        def declare(block: ir.Block) -> ir.Block:
            if buffer not in touched(block):
                return block
            own = copies.pop() if copies else replace(buffer, name=self._names.fresh(buffer.name))
            return (ir.Allocate(own), *(block if own is buffer else redirect(block, buffer, own, tuple)))

        return map_blocks(stmt, declare)


def _lives(place: Place, stmts: list[ir.Stmt], buffer: ir.Buffer, users: list[int]) -> list[list[int]]:
    """The statements that use a buffer, in groups between which no value passes."""
    lives: list[list[int]] = []
    for number, position in enumerate(users):
        if not lives or (buffer.shape and not reads_old_contents(place, [stmts[at] for at in users[number:]], buffer)):
            lives.append([])
        lives[-1].append(position)
    return lives


def _needed_axes(block: list[ir.Stmt] | ir.Block, buffer: ir.Buffer) -> list[int]:
    """An axis is not needed if the block only ever uses one position on it."""
    if not buffer.shape:
        return []
    counters, uses = {loop.var for loop in loops_in(block)}, accesses(block, buffer)
    if any(isinstance(use, ir.Window) for use in uses):
        return list(range(len(buffer.shape)))
    axes = zip(*(use.indices for use in uses), strict=True)
    return [
        axis
        for axis, indices in enumerate(axes)
        if len(set(indices)) > 1 or not is_arithmetic(indices) or variables(indices) & counters
    ]


def _moved(stmt: ir.Stmt, old: ir.Buffer, new: ir.Buffer, kept: list[int]) -> ir.Stmt:
    return redirect(stmt, old, new, lambda indices: tuple(indices[axis] for axis in kept))


def _gains(place: Place, loop: ir.Stmt, buffer: ir.Buffer) -> bool:
    """A private copy of a whole tensor is only worth having if it is smaller, or frees the loop."""
    if not buffer.shape or not isinstance(loop, ir.For) or len(_needed_axes(loop.body, buffer)) < len(buffer.shape):
        return True
    return any(dependence.buffer == buffer for dependence in carried(place, loop))
