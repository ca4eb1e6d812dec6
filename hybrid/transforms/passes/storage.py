"""Gives each buffer the shortest life that it needs: no fill that nothing sees, and the innermost scope.

A buffer that is allocated inside a loop is private to each iteration, so it no longer ties them together.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import add

from hybrid.analysis.bounds import is_in_range
from hybrid.analysis.dependence import carried
from hybrid.analysis.liveness import overwrites, reads_old_contents
from hybrid.analysis.places import Place, band, lone_store, loops_on, map_nested, nested, nested_blocks
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, clone, map_blocks, redirect, replace_expr, substitute
from hybrid.ir.traversal import (
    accesses,
    blocks,
    bounds_of,
    buffers_in,
    find,
    is_arithmetic,
    jumps,
    loops_in,
    may_fault,
    operands,
    touched,
    variables,
    written,
)


def remove_dead_fills(program: ir.Program) -> ir.Program:
    def visit(block: ir.Block, place: Place) -> ir.Block:
        local = {stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)}
        outputs = () if place.path else program.outputs

        def is_dead(position: int) -> bool:
            fill, rest = lone_store(block[position]), block[position + 1 :]
            if not (fill and isinstance(fill.value, ir.Const)) or may_fault(fill.indices):
                return False
            if (buffer := fill.buffer) not in local and buffer not in outputs:
                return False
            return not reads_old_contents(place, rest, buffer) and (buffer in local or overwrites(place, rest, buffer))

        return tuple(map_nested(stmt, place, visit) for position, stmt in enumerate(block) if not is_dead(position))

    return replace(program, body=visit(program.body, Place(program)))


def privatise(program: ir.Program) -> ir.Program:
    return replace(program, body=_Privatiser(Names(program)).visit(program.body, Place(program)))


class _Privatiser:
    def __init__(self, names: Names) -> None:
        self._names = names

    def visit(self, block: ir.Block, place: Place) -> ir.Block:
        stmts: list[ir.Stmt] = [stmt for stmt in block if not isinstance(stmt, ir.Allocate)]
        users = _positions(stmts)
        allocations: list[list[ir.Stmt]] = [[] for _ in stmts]
        sunk: list[list[ir.Stmt]] = [[] for _ in stmts]  # for the start of each loop's body
        for declared in (stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)):
            lives = _lives(place, stmts, declared, users.get(declared, []))
            for life in lives:
                buffer = declared if life is lives[-1] else replace(declared, name=self._names.fresh(declared.name))
                kept = _needed_axes([stmts[at] for at in life], declared)
                buffer = replace(buffer, shape=tuple(declared.shape[axis] for axis in kept))
                for at in life if buffer != declared else ():
                    stmts[at] = redirect(stmts[at], declared, buffer, lambda old: tuple(old[a] for a in kept))  # noqa: B023
                user = stmts[life[0]]
                is_inner = len(life) == 1 and bool(blocks(user)) and buffer not in touched(operands(user))
                if is_inner and isinstance(user, ir.If):
                    stmts[life[0]] = self._in_each_arm(user, buffer)
                elif is_inner and _can_own(place, user, buffer):
                    sunk[life[0]].append(ir.Allocate(buffer))
                else:
                    allocations[life[0]].append(ir.Allocate(buffer))
        result: list[ir.Stmt] = []
        for before, own, stmt in zip(allocations, sunk, stmts, strict=True):
            result += *before, map_nested(map_blocks(stmt, partial(add, tuple(own[::-1]))), place, self.visit)
        return tuple(result)

    def _in_each_arm(self, stmt: ir.If, buffer: ir.Buffer) -> ir.Stmt:
        copies = [buffer]

        def declare(block: ir.Block) -> ir.Block:
            if not any(buffer in buffers_in(each) for each in block):
                return block
            own = copies.pop() if copies else replace(buffer, name=self._names.fresh(buffer.name))
            return (ir.Allocate(own), *(block if own is buffer else redirect(block, buffer, own)))

        return map_blocks(stmt, declare)


def _can_own(place: Place, loop: ir.Stmt, buffer: ir.Buffer) -> bool:
    ((_, frame),), (uses,) = nested_blocks(loop), blocks(_concerning(loop, buffer))
    return not reads_old_contents(place.within(frame), uses, buffer) and _gains(place, loop, buffer)


def _concerning(stmt: ir.Stmt, buffer: ir.Buffer) -> ir.Stmt:
    """With only the statements in it that use the buffer or jump. A long block has many buffers that ask."""
    tables = iter(_users(stmt))

    def kept(block: ir.Block) -> list[ir.Stmt]:
        users = next(tables)
        return [_concerning(block[at], buffer) for at in sorted({*users.get(buffer, ()), *users.get(None, ())})]

    return map_blocks(stmt, kept)


@ir.remembered
def _users(stmt: ir.Stmt) -> list[dict[ir.Buffer | None, list[int]]]:
    """For each of its blocks, the positions of each buffer's users, and under None those of the jumps."""
    return [_positions(block) for block in blocks(stmt)]


def _positions(block: Sequence[ir.Stmt]) -> dict[ir.Buffer | None, list[int]]:
    found: dict[ir.Buffer | None, list[int]] = {}
    for position, stmt in enumerate(block):
        for key in (*buffers_in(stmt), *([None] if jumps((stmt,)) else [])):
            found.setdefault(key, []).append(position)
    return found


def _lives(place: Place, stmts: list[ir.Stmt], buffer: ir.Buffer, users: list[int]) -> list[list[int]]:
    """The statements that use a buffer, in groups between which no value passes."""
    lives: list[list[int]] = []
    for number, position in enumerate(users):
        may_begin = buffer.shape and any(isinstance(use, ir.Store) for use in accesses(stmts[position], buffer))
        if not lives or (may_begin and not reads_old_contents(place, [stmts[at] for at in users[number:]], buffer)):
            lives.append([])
        lives[-1].append(position)
    return lives


def _needed_axes(block: list[ir.Stmt] | ir.Block, buffer: ir.Buffer) -> list[int]:
    """An axis is not needed if the block only ever uses one position on it."""
    if not buffer.shape:
        return []
    loop_vars, uses = {loop.var for loop in loops_in(block)}, accesses(block, buffer)
    if any(isinstance(use, ir.Window) for use in uses):
        return list(range(len(buffer.shape)))
    axes = enumerate(zip(*(use.indices for use in uses), strict=True))
    return [axis for axis, at in axes if len(set(at)) > 1 or not is_arithmetic(at) or variables(at) & loop_vars]


def _gains(place: Place, loop: ir.Stmt, buffer: ir.Buffer) -> bool:
    """A private copy of a whole tensor is only worth having if it is smaller, or frees the loop."""
    if not buffer.shape or not isinstance(loop, ir.For) or len(_needed_axes(loop.body, buffer)) < len(buffer.shape):
        return True
    return any(dependence.buffer == buffer for dependence in carried(place, loop))


def forward_temporaries(program: ir.Program) -> ir.Program:
    """Stores a slice's new values straight into it, where none of them reads an element that another one replaces.

    `x[i] -= f * x[k]` arrives as two nests, the first of which fills a temporary, in case the two rows are one. Where
    only a broadcast operand overlaps, as in `x -= x[k]`, that operand is copied instead of the result.
    """
    uses, names = Counter(access.buffer for access in accesses(program.body)), Names(program)

    def visit(block: ir.Block, place: Place) -> ir.Block:
        kept: list[ir.Stmt] = []
        for stmt in (map_nested(stmt, place, visit) for stmt in block):
            match kept[-2:], stmt:
                case [ir.Allocate(temporary), ir.For() as fill], ir.For() as copy if uses[temporary] == 2:
                    if nest := _forwarded(place, temporary, band(fill), band(copy)):
                        kept[-2:] = [nest]
                        continue
                    copies, fills = _with_broadcasts_copied(place, band(fill), written((copy,)), names)
                    if copies and (nest := _forwarded(place, temporary, fills, band(copy))):
                        kept[-2:] = [*copies, nest]
                        continue
            kept.append(stmt)
        return tuple(kept)

    return replace(program, body=visit(program.body, Place(program, ())))


def _with_broadcasts_copied(
    place: Place, loops: list[ir.For], among: set[ir.Buffer], names: Names
) -> tuple[ir.Block, list[ir.For]]:
    """Copies of what a perfect nest reads of these buffers with only some of its loops, and the nest that uses them."""
    nest, copies = loops[0], list[ir.Stmt]()
    for load in dict.fromkeys(load for load in find(loops[-1].body, ir.Load) if load.buffer in among):
        own = [loop for loop in loops if loop.var in variables(load)]
        shape = tuple(loop.stop for loop in own)
        is_sized = all(each.start == build.ZERO and place.ranges.ceiling(each.stop) == each.stop for each in own)
        if len(own) == len(loops) or not is_sized or not is_arithmetic(load.indices) or not lone_store(nest):
            continue
        if all(place.ranges.interval(extent)[0] >= 0 for extent in shape) and is_in_range(place.within(*own), load):
            old, at = build.twin(load.buffer, "_old", names, shape), tuple(loop.var for loop in own)
            copies += ir.Allocate(old), *clone(nested(own, [ir.Store(old, at, load, span=nest.span)]), names)
            nest = replace_expr(nest, load, ir.Load(old, at))
    return tuple(copies), band(nest)


def _forwarded(place: Place, temporary: ir.Buffer, fills: list[ir.For], copies: list[ir.For]) -> ir.For | None:
    """One nest that does the work of both, if the second only copies what the first stores."""
    first, second = lone_store(fills[0]), lone_store(copies[0])
    own, loop_vars = (tuple(loop.var for loop in loops) for loops in (fills, copies))
    is_scheduled = any(loop.fixed or loop.hint for loop in fills + copies)
    if not (first and second) or is_scheduled or bounds_of(fills) != bounds_of(copies):
        return None
    if (first.buffer, first.indices, second.value) != (temporary, own, ir.Load(temporary, loop_vars)):
        return None
    if second.buffer in touched([*second.indices, *bounds_of(copies)]) or may_fault(second.indices):
        return None
    body: ir.Block = (replace(second, value=substitute(first.value, dict(zip(own, loop_vars, strict=True)))),)
    for depth in reversed(range(len(copies))):
        nest = replace(copies[depth], body=body)
        if carried(place.within(*copies[:depth]), nest):
            return None
        body = (nest := _counting_elements(place, nest, second.indices),)
    return nest


def _counting_elements(place: Place, loop: ir.For, indices: tuple[ir.Expr, ...]) -> ir.For:
    """Where the slice's start moves with outer loop variables, as in `a[i, k + 1:]`, the loop starts there too."""
    outer = {each.var for each in loops_on(place.path)}
    for shift in (linear.sub(index, loop.var) for index in indices if loop.var in variables(index)):
        start, stop = linear.add(loop.start, shift), linear.add(loop.stop, shift)
        is_moving = set() < variables(shift) <= outer and not touched(shift)
        if is_moving and not any(map(place.ranges.may_wrap, find([loop.start, loop.stop, start, stop], ir.Op))):
            body = substitute(loop.body, {loop.var: linear.sub(loop.var, shift)})
            return replace(loop, start=start, stop=stop, body=body)
    return loop
