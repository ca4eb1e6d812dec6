"""Where a node stands: the loops and conditions around it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from hybrid.analysis.ranges import Ranges
from hybrid.ir.nodes import (
    Allocate,
    Block,
    Break,
    Buffer,
    Continue,
    Expr,
    For,
    If,
    Program,
    Select,
    Stmt,
    Store,
    While,
    remembered,
)
from hybrid.ir.rebuilding import map_blocks
from hybrid.ir.traversal import Access, buffers_in, conjuncts, is_arithmetic, jumps, loops_in, operands


@dataclass(frozen=True, eq=False)
class Guard:
    """Control gets here only if `condition` has the value `holds`. None stands for a condition that is not known."""

    condition: Expr | None = None
    holds: bool = True
    repeated: Block | None = None  # where it stands for a `while` loop, the body of that
    is_fallback: bool = False  # it is the other arm of a likely branch


Path = tuple[For | Guard, ...]
_MAY_JUMP = (If, Break, Continue)


def loops_on(path: Path) -> list[For]:
    return [frame for frame in path if isinstance(frame, For)]


def is_seldom_taken(path: Path) -> bool:
    return any(isinstance(frame, Guard) and frame.is_fallback for frame in path)


@dataclass(frozen=True)
class Place:
    program: Program
    path: Path = ()

    def within(self, *frames: For | Guard) -> Place:
        return Place(self.program, self.path + frames)

    @cached_property
    def ranges(self) -> Ranges:
        """Places in the same loops share them, and so what they have worked out."""
        ranges, inner = _ranges_of(self.program)
        for loop in loops_on(self.path):
            if id(loop) not in inner:
                inner[id(loop)] = loop, ranges.within(loop), {}
            _, ranges, inner = inner[id(loop)]
        return ranges

    @cached_property
    def memo(self) -> dict[object, Any]:
        """What analyses have worked out about it."""
        return {}


@remembered
def _ranges_of(program: Program) -> tuple[Ranges, dict[int, Any]]:
    """The root of a tree, whose branches are loops."""
    return Ranges.of(program), {}


def statement_paths(block: Sequence[Stmt], path: Path = (), using: Buffer | None = None) -> Iterator[tuple[Stmt, Path]]:
    """Every statement in program order, or those that use a buffer, with its path from the start of the block."""
    for stmt in block:
        if using is None or using in buffers_in(stmt):
            yield stmt, path
            for inner, frame in nested_blocks(stmt):
                yield from statement_paths(inner, (*path, frame), using)
        if isinstance(stmt, _MAY_JUMP) and jumps((stmt,)):
            path = (*path, Guard())


def nested_blocks(stmt: Stmt) -> list[tuple[Block, For | Guard]]:
    match stmt:
        case For():
            return [(stmt.body, stmt)]
        case While():
            return [(stmt.body, Guard(repeated=stmt.body))]
        case If(condition, then, otherwise):
            return [(then, Guard(condition)), (otherwise, Guard(condition, False, is_fallback=stmt.is_likely))]
    return []


def operand_paths(node: Expr | Stmt, path: Path = ()) -> Iterator[tuple[Expr, Path]]:
    """Every expression under a node, in the order of evaluation. The arms of a Select are guarded."""
    return ((operand, path + guards) for operand, guards in _guarded_operands(node))


@remembered
def _guarded_operands(root: Expr | Stmt) -> list[tuple[Expr, Path]]:
    found: list[tuple[Expr, Path]] = []
    _add_operands(root, (), found)
    return found


def _add_operands(node: Expr | Stmt, path: Path, found: list[tuple[Expr, Path]]) -> None:
    for position, operand in enumerate(operands(node)):
        inner = (*path, Guard(node.condition, holds=position == 1)) if isinstance(node, Select) and position else path
        _add_operands(operand, inner, found)
        found.append((operand, inner))


@remembered
def _guarded_accesses(stmt: Stmt) -> list[tuple[Access, Path]]:
    return [(node, guards) for node, guards in _guarded_operands(stmt) if isinstance(node, Access)]


def node_paths(block: Sequence[Stmt]) -> Iterator[tuple[Expr | Stmt, Path]]:
    """Every node, in the order that a first iteration reaches it."""
    for stmt, path in statement_paths(block):
        yield from operand_paths(stmt, path)
        yield stmt, path


def access_paths(block: Sequence[Stmt], buffer: Buffer | None = None) -> list[tuple[Access, Path]]:
    found: list[tuple[Access, Path]] = []
    for stmt, path in statement_paths(block, using=buffer):
        found += [(access, path + guards) for access, guards in _guarded_accesses(stmt)]
        if isinstance(stmt, Access):
            found.append((stmt, path))
    return found if buffer is None else [site for site in found if site[0].buffer == buffer]


def locate(program: Program, name: str) -> tuple[For, Place] | None:
    return _locate(program.body, name, Place(program))


def _locate(block: Block, name: str, place: Place) -> tuple[For, Place] | None:
    for stmt in block:
        if isinstance(stmt, For) and stmt.name == name:
            return stmt, place
        for inner, frame in nested_blocks(stmt) if name in loop_names(stmt) else ():
            if found := _locate(inner, name, place.within(frame)):
                return found
        if isinstance(stmt, _MAY_JUMP) and jumps((stmt,)):
            place = place.within(Guard())
    return None


@remembered
def loop_names(stmt: Stmt) -> set[str]:
    return {loop.name for loop in loops_in((stmt,))}


def scope_of(program: Program, buffer: Buffer) -> tuple[Block, Place]:
    """The block that a buffer lives for. That of an argument is the whole program."""
    for stmt, path in statement_paths(program.body):
        for block, frame in nested_blocks(stmt):
            if any(isinstance(each, Allocate) and each.buffer == buffer for each in block):
                return block, Place(program, (*path, frame))
    return program.body, Place(program)


def band(loop: For) -> list[For]:
    """The loop, and the loops inside it for as long as each is the whole body of the one before."""
    loops = [loop]
    while len(loops[-1].body) == 1 and isinstance(inner := loops[-1].body[0], For):
        loops.append(inner)
    return loops


def innermost(stmt: Stmt) -> Block:
    """The body of a perfect nest. Any other statement is a nest of no loops."""
    return band(stmt)[-1].body if isinstance(stmt, For) else (stmt,)


def lone_store(stmt: Stmt) -> Store | None:
    """The store that is all that a perfect nest does, if it is."""
    body = innermost(stmt)
    return body[0] if len(body) == 1 and isinstance(body[0], Store) else None


def map_nested(stmt: Stmt, place: Place, change: Callable[[Block, Place], Sequence[Stmt]]) -> Stmt:
    """The statement with each of its blocks changed, for passes that need to know where they are."""
    frames = iter(frame for _, frame in nested_blocks(stmt))
    return map_blocks(stmt, lambda block: change(block, place.within(next(frames))))


def map_statements(block: Block, place: Place, change: Callable[[Stmt, Place], Stmt]) -> Block:
    """With every statement changed, before those that are nested in it."""
    return tuple(map_nested(change(stmt, place), place, partial(map_statements, change=change)) for stmt in block)


def nested(path: Sequence[For | Guard], block: Sequence[Stmt]) -> Block:
    """The block, in these loops and under these conditions. The loops' own bodies are dropped."""
    result = tuple(block)
    for frame in reversed(path):
        if isinstance(frame, For):
            result = (replace(frame, body=result),)
        else:
            assert frame.condition
            result = (If(frame.condition, result) if frame.holds else If(frame.condition, (), result),)
    return result


def tests_on(path: Path) -> list[Expr]:
    """The tests of loop variables that hold at the end of a path."""
    guards = (frame for frame in path if isinstance(frame, Guard) and frame.holds)
    return [test for g in guards if g.condition and is_arithmetic(g.condition) for test in conjuncts(g.condition)]


def leaves(block: Block, path: Path = ()) -> Iterator[tuple[Stmt, Path]]:
    """The statements that move whole: all but loops, allocations, and index tests that have loops in them."""
    for stmt in block:
        if is_frame(stmt):
            for inner, frame in nested_blocks(stmt):
                yield from leaves(inner, (*path, frame))
        elif not isinstance(stmt, Allocate):
            yield stmt, path


def is_frame(stmt: Stmt) -> bool:
    if isinstance(stmt, If):
        return bool(loops_in((stmt,))) and is_arithmetic(stmt.condition)
    return isinstance(stmt, For)
