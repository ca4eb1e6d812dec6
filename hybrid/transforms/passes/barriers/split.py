"""Gives thread-bound loops and barriers their GPU meaning in plain loops, which may run in order.

A launch becomes loops over its blocks. Inside, control flow that holds a barrier runs once for the block, and each
stretch between barriers is a *phase*, with its own loops over the threads. A private buffer that several phases use
gets an axis for each thread axis along which it differs. What every thread would do alike is done once.

No Barrier remains. Loops that a schedule has fixed are left alone: their bindings are only hints.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hybrid.analysis.places import Place, loops_on, map_nested, nested
from hybrid.errors import CompileError
from hybrid.ir import build, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, map_blocks, map_operands, redirect, replace_each, substitute, transform
from hybrid.ir.traversal import Tree, accesses, blocks, calls_out, find, jumps, loops_in, statements, touched, written
from hybrid.transforms.passes.barriers.launch import (
    SPLIT,
    Launch,
    counts_threads,
    is_bound,
    is_shared,
    lift_shared,
    move_into_launches,
    private_buffers,
    read_launch,
)
from hybrid.transforms.passes.simplify import simplify_expr

_MOST_THREADS = 1024  # along an axis whose extent has no bound; no GPU allows more
Axes = frozenset[ir.Var]


def split_at_barriers(program: ir.Program) -> ir.Program:
    if not any(is_bound(stmt) or isinstance(stmt, ir.Barrier) for stmt in statements(program.body)):
        return program
    names = Names(program)

    def visit(block: ir.Block, place: Place) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            if is_bound(stmt):
                result += _Splitter(read_launch(stmt), place, names).run()
            elif not isinstance(stmt, ir.Barrier):
                result.append(map_nested(stmt, place, visit))
            elif any(map(counts_threads, loops_on(place.path))):
                problem = "a barrier cannot stand in a loop that a schedule binds to threads"
                raise CompileError(problem, stmt.span, "Bind the threads in the builder, with `thread_extent`.")
        return tuple(result)

    return replace(program, body=visit(move_into_launches(program, names).body, Place(program)))


@dataclass
class _Phase:
    axes: Axes
    body: list[ir.Stmt]


class _Splitter:
    def __init__(self, launch: Launch, place: Place, names: Names) -> None:
        self._launch, self._names, self._host = launch, names, place.ranges
        self._ranges = place.ranges.within(*launch.blocks, *launch.threads, *loops_in(launch.body))
        self._body: ir.Block = replace_each(launch.body, ir.If, self._fold_guard)
        private = private_buffers(self._body)
        self._values = trace_values(replace(launch, body=self._body), private)
        # A statement runs whole, so a buffer can need an axis along which its values never differ.
        self._storage = Taint(launch, private)
        self._limits: dict[ir.Var, ir.Assert] = {}

    def run(self) -> ir.Block:
        work = list(self._work(self._body, frozenset()))
        while sum(self._storage.spread(stmt, self._axes_of(stmt, around)) for stmt, around in work):
            pass
        grid, threads = self._launch.blocks, self._launch.threads
        body = replace_each(self._split(self._body, frozenset()), ir.For, self._with_own_loop_var)
        # What is left outside the phases is the same for every thread, so the first one speaks for all.
        body = substitute(body, {axis.var: build.ZERO for axis in threads})
        nest = (*self._limits.values(), *nested([replace(axis, hint=SPLIT) for axis in grid], body))
        some = simplify_expr(build.all_of(build.op("gt", axis.stop, build.ZERO) for axis in threads), self._host)
        return nest if some == build.TRUE else (ir.If(some, nest),)

    def _fold_guard(self, branch: ir.If) -> ir.If:
        """A guard such as `thread < n` holds nobody back where the launch has only n threads."""
        return map_operands(branch, partial(simplify_expr, ranges=self._ranges)) if find(branch, ir.Barrier) else branch

    def _runs_once(self, stmt: ir.Stmt) -> bool:
        """Whether a statement is control flow that the block goes through as one."""
        inside = list(statements((stmt,)))
        barriers = [each for each in inside if isinstance(each, ir.Barrier)]
        if differs := self._values.of(steering(stmt)):
            if barriers:
                tags = " and ".join(axis.thread for axis in self._launch.threads if axis.var in differs)
                problem = f"not every thread of a block is sure to reach this barrier: the way here depends on {tags}"
                remedy = "Move the barrier out of that branch or loop, and guard only the work."
                raise CompileError(problem, barriers[0].span or stmt.span, remedy)
            return False
        collective = barriers or any(map(is_bound, inside)) or any(map(is_shared, traversal.allocated(inside)))
        return bool(jumps((stmt,)) or (blocks(stmt) and collective))

    def _steps(self, block: ir.Block, around: Axes) -> Iterator[tuple[ir.Stmt, Axes]]:
        """The statements of a block and of its thread loops, each with the axes of the loops around it."""
        for stmt in block:
            if is_bound(stmt):
                yield from self._steps(stmt.body, around | {stmt.var})
                yield ir.Barrier(), around
            elif self._runs_once(stmt):
                yield stmt, around
            else:
                shared, rest = lift_shared(stmt)
                yield from ((each, around) for each in (*shared, rest))

    def _work(self, block: ir.Block, around: Axes) -> Iterator[tuple[ir.Stmt, Axes]]:
        """The statements that phases are made of."""
        for stmt, axes in self._steps(block, around):
            if self._runs_once(stmt):
                yield from (step for inner in blocks(stmt) for step in self._work(inner, axes))
            else:
                yield stmt, axes

    def _axes_of(self, stmt: ir.Stmt, around: Axes) -> Axes:
        """The axes to run a statement along. It needs no others if doing it twice is the same as doing it once."""
        read = {access.buffer for access in accesses(stmt) if not isinstance(access, ir.Store)}
        if calls_out((stmt,)) or (read & written((stmt,))) - self._storage.buffers.keys():
            return self._storage.of(stmt) | around | {loop.var for loop in loops_in((stmt,)) if is_bound(loop)}
        return self._storage.of(stmt)

    def _split(self, block: ir.Block, around: Axes) -> ir.Block:
        buffers: list[ir.Buffer] = []
        parts: list[ir.Stmt | _Phase] = []
        for stmt, axes in self._steps(block, around):
            if isinstance(stmt, ir.Allocate):
                buffers.append(stmt.buffer)
            elif isinstance(stmt, ir.Barrier):
                parts.append(stmt)
            elif self._runs_once(stmt):
                parts.append(map_blocks(stmt, partial(self._split, around=axes)))
            else:
                work = transform((stmt,), lambda node: node.body if is_bound(node) else node)
                _schedule(parts, _Phase(self._axes_of(stmt, axes), list(work)))
        return self._with_buffers([part for part in parts if not isinstance(part, ir.Barrier)], buffers)

    def _with_buffers(self, parts: list[ir.Stmt | _Phase], buffers: list[ir.Buffer]) -> ir.Block:
        uses = [touched(part.body if isinstance(part, _Phase) else part) for part in parts]
        outliving = []
        for buffer in buffers:
            users = [part for part, used in zip(parts, uses, strict=True) if buffer in used]
            if buffer in self._storage.buffers and len(users) == 1 and isinstance(users[0], _Phase):
                users[0].body.insert(0, ir.Allocate(buffer))
            elif users:
                outliving.append(buffer)
        block: ir.Block = ()
        for part in parts:
            block += nested(self._loops(part.axes), part.body) if isinstance(part, _Phase) else (part,)
        for buffer in outliving:
            block = self._expanded(block, buffer)
        return block

    def _loops(self, axes: Axes) -> list[ir.For]:
        return [axis for axis in self._launch.threads if axis.var in axes]

    def _expanded(self, block: ir.Block, buffer: ir.Buffer) -> ir.Block:
        axes = self._loops(self._storage.buffers.get(buffer, frozenset()))
        if not axes:
            return ir.Allocate(buffer), *block
        wide = ir.Buffer(buffer.name, buffer.dtype, (*map(self._room_for, axes), *buffer.shape))
        return ir.Allocate(wide), *redirect(block, buffer, wide, lambda at: (*(axis.var for axis in axes), *at))

    def _room_for(self, axis: ir.For) -> ir.Expr:
        if (ceiling := self._host.ceiling(axis.stop)) is not None:
            return simplify_expr(build.op("max", ceiling, build.ZERO), self._host)
        most = ir.Const(_MOST_THREADS)
        fault = ir.Fault(ValueError, f"{axis.thread} has more than {_MOST_THREADS} threads", "Use more blocks.")
        self._limits[axis.var] = ir.Assert(build.op("le", axis.stop, most), fault, span=axis.span)
        return most

    def _with_own_loop_var(self, node: Any) -> Any:
        if not is_bound(node):
            return node
        loop_var = ir.Var(self._names.fresh(node.name))
        return replace(node, var=loop_var, body=substitute(node.body, {node.var: loop_var}), hint=SPLIT)


def _schedule(parts: list[ir.Stmt | _Phase], new: _Phase) -> None:
    """Adds to the last phase where it can. Ending one without need would hide a missing barrier, and cost memory."""
    last = parts[-1] if parts else None
    if not isinstance(last, _Phase):
        parts.append(new)
    elif last.axes == new.axes:
        last.body += new.body
    elif new.axes < last.axes and not (traversal.conflict(last.body, new.body) or calls_out(last.body + new.body)):
        parts.insert(-1, new)
    else:
        parts.append(new)


class Taint:
    """The thread axes along which each private buffer can differ. They only ever grow."""

    def __init__(self, launch: Launch, private: set[ir.Buffer]) -> None:
        self._loop_vars = frozenset(axis.var for axis in launch.threads)
        self.buffers: dict[ir.Buffer, Axes] = dict.fromkeys(private, frozenset())

    def of(self, tree: Tree) -> Axes:
        return (self._loop_vars & traversal.variables(tree)).union(
            *(self.buffers.get(buffer, ()) for buffer in touched(tree))
        )

    def spread(self, stmt: ir.Stmt, axes: Axes) -> bool:
        """Gives the axes to the private buffers that a statement writes, and says whether any were new."""
        grown = [buffer for buffer in written((stmt,)) if not axes <= self.buffers.get(buffer, axes)]
        for buffer in grown:
            self.buffers[buffer] |= axes
        return bool(grown)


def trace_values(launch: Launch, private: set[ir.Buffer]) -> Taint:
    """Follows the thread loop variables through assignments, and through the control flow around them."""
    taint = Taint(launch, private)

    def visit(block: ir.Block, control: Axes, around: Axes) -> Iterator[bool]:
        for stmt in block:
            axes = control | taint.of(steering(stmt))
            if isinstance(stmt, ir.Call):
                yield taint.spread(stmt, axes | around)  # each thread makes its own call
            elif isinstance(stmt, ir.Store | ir.Update):
                yield taint.spread(stmt, axes)
            for inner in blocks(stmt):
                yield from visit(inner, axes, around | {stmt.var} if is_bound(stmt) else around)

    while sum(visit(launch.body, frozenset(), frozenset())):
        pass
    return taint


def steering(stmt: ir.Stmt) -> list[ir.Expr]:
    """The expressions that decide what a statement does. For a loop they include the conditions of its jumps."""
    return traversal.operands(stmt) + (_jump_conditions(stmt.body) if isinstance(stmt, ir.For | ir.While) else [])


def _jump_conditions(block: ir.Block) -> list[ir.Expr]:
    branches = [stmt for stmt in block if isinstance(stmt, ir.If) and jumps((stmt,))]
    return [test for each in branches for test in (each.condition, *_jump_conditions(each.then + each.otherwise))]
