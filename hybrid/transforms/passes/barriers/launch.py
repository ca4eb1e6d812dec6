"""Reads a nest of thread-bound loops as a GPU would: as one launch, with a grid of blocks and a block of threads.

A "shared" buffer is then its block's, and a "local" one its thread's, wherever it was allocated.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeGuard

from hybrid.analysis.places import loops_on, statement_paths
from hybrid.analysis.regions import as_map
from hybrid.errors import CompileError
from hybrid.ir import build, linear, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, map_blocks, redirect, substitute, transform, without_checks
from hybrid.ir.traversal import Access, blocks
from hybrid.transforms.passes.scalars import inline_definitions, without_unread

SPLIT = "split"  # the hint of a bound loop that has been split, and now means what any loop does
_LARGEST_INLINED = 60  # nodes


def is_bound(node: object) -> TypeGuard[ir.For]:
    return isinstance(node, ir.For) and bool(node.thread) and not node.fixed and node.hint != SPLIT


def counts_threads(loop: ir.For) -> bool:
    """Virtual threads count as threads: a barrier holds them too."""
    return bool(loop.thread) and not loop.thread.startswith("blockIdx")


@dataclass(frozen=True)
class Launch:
    """Each axis is a loop from 0 with no body. Its extent does not depend on anything in the launch."""

    blocks: tuple[ir.For, ...]
    threads: tuple[ir.For, ...]
    body: ir.Block  # one block's work. Its thread loops stand where they did, but share their axes' variables


def read_launch(nest: ir.For) -> Launch:
    inlined = _inline_indices(nest)
    users: dict[tuple[str, int], list[ir.For]] = {}
    for stmt, path in statement_paths((inlined,)):
        if is_bound(stmt):
            _require_launchable(stmt, inlined)
            depth = sum(outer.thread == stmt.thread for outer in loops_on(path))  # virtual threads share one tag
            users.setdefault((stmt.thread, depth), []).append(stmt)
    axes = [(_axis(loops), loops) for loops in users.values()]
    axis_of = {loop.var: axis for axis, loops in axes for loop in loops}

    def share_loop_var(node: Any) -> Any:
        if not is_bound(node):
            return node
        axis, extent = axis_of[node.var], linear.extent(node)
        body = substitute(node.body, {node.var: linear.add(node.start, axis.var)})
        if extent != axis.stop:
            body = (ir.If(build.op("lt", axis.var, extent), body, span=node.span),)
        return replace(axis, body=body) if counts_threads(axis) else body

    blocks = tuple(axis for axis, _ in axes if not counts_threads(axis))
    threads = tuple(axis for axis, _ in axes if counts_threads(axis))
    return Launch(blocks, threads, transform((inlined,), share_loop_var))


def _axis(loops: list[ir.For]) -> ir.For:
    extent = reduce(lambda a, b: a if a == b else build.op("max", a, b), map(linear.extent, loops))
    return replace(loops[0], start=build.ZERO, stop=extent, body=())


def _require_launchable(loop: ir.For, nest: ir.For) -> None:
    bounds = loop.start, loop.stop
    if traversal.variables(bounds) & {inner.var for inner in traversal.loops_in((nest,))} or traversal.touched(
        bounds
    ) & traversal.written((nest,)):
        problem = f"the extent of {loop.thread} depends on what its own launch computes"
        raise CompileError(problem, loop.span, "Bind the largest extent, and guard the work with an `if`.")
    if leaving := traversal.jumps(loop.body):
        problem = f"a break or continue cannot leave the loop that is bound to {loop.thread}"
        raise CompileError(problem, leaving[0].span or loop.span, "Guard the rest of the work with an `if`.")


def _inline_indices(nest: ir.For) -> ir.For:
    """Spells out the integers that only name a formula, so that an index is still affine after a barrier."""
    changing = traversal.unstable((nest,))

    def is_steady(load: ir.Load) -> bool:
        pairs = zip(load.indices, load.buffer.shape, strict=True)
        tests = (test for at, n in pairs for test in (build.op("ge", at, build.ZERO), build.op("lt", at, n)))
        return load.buffer not in changing and build.all_of(tests) == build.TRUE

    def formula(store: ir.Store, _: object) -> ir.Expr | None:
        value = without_checks(store.value)  # the store stays to make its checks
        is_small = traversal.node_count(value) <= _LARGEST_INLINED
        return (
            value
            if is_small and not value.dtype.is_float and all(map(is_steady, traversal.find(value, ir.Load)))
            else None
        )

    scalars = {buffer for buffer in traversal.allocated(nest.body) if not buffer.shape}
    return replace(nest, body=without_unread(inline_definitions(nest.body, formula), scalars))


def is_shared(buffer: ir.Buffer) -> bool:
    return buffer.scope.startswith("shared")


def _is_local(buffer: ir.Buffer) -> bool:
    return buffer.scope.startswith("local")


def private_buffers(body: ir.Block) -> set[ir.Buffer]:
    """Those of a launch that each thread has for itself. A tensor with neither scope is its innermost loop's."""
    return {
        stmt.buffer
        for stmt, path in statement_paths(body)
        if isinstance(stmt, ir.Allocate) and not is_shared(stmt.buffer)
        if _is_local(stmt.buffer) or not stmt.buffer.shape or any(map(is_bound, loops_on(path)))
    }


def lift_shared(stmt: ir.Stmt) -> tuple[ir.Block, ir.Stmt]:
    """The shared buffers that a statement allocates, each with its fill, and the statement without them."""
    lifted: list[ir.Stmt] = []

    def visit(block: ir.Block) -> Iterator[ir.Stmt]:
        for before, each in zip((None, *block), block, strict=False):
            fills = isinstance(before, ir.Allocate) and is_shared(before.buffer) and _fill_value(each, before.buffer)
            if fills or (isinstance(each, ir.Allocate) and is_shared(each.buffer)):
                lifted.append(each)
            else:
                yield map_blocks(each, lambda inner: tuple(visit(inner)))

    rest = map_blocks(stmt, lambda inner: tuple(visit(inner)))
    return tuple(lifted), rest


def _fill_value(stmt: ir.Stmt, buffer: ir.Buffer) -> ir.Const | None:
    """The constant that the statement stores to every element of the buffer, if that is all it does."""
    whole = as_map(stmt)
    return whole.value if whole and whole.buffer == buffer and isinstance(whole.value, ir.Const) else None


def move_into_launches(program: ir.Program, names: Names) -> ir.Program:
    """Gives each launch its own copy of the shared and local buffers that it writes but does not allocate."""
    outside = {stmt.buffer for stmt in _host_statements(program.body) if isinstance(stmt, ir.Allocate)}
    in_launches = traversal.written(list(filter(is_bound, _host_statements(program.body))))
    for buffer in sorted(outside & in_launches, key=lambda buffer: buffer.name):
        if is_shared(buffer) or _is_local(buffer):
            program = replace(program, body=_moved(program.body, buffer, names))
    return program


def _host_statements(block: ir.Block) -> Iterator[ir.Stmt]:
    """Like `statements`, without entering launches."""
    for stmt in block:
        yield stmt
        for inner in () if is_bound(stmt) else blocks(stmt):
            yield from _host_statements(inner)


def _moved(body: ir.Block, buffer: ir.Buffer, names: Names) -> ir.Block:
    host = list(_host_statements(body))
    writers = [stmt for stmt in host if is_bound(stmt) and buffer in traversal.written((stmt,))]
    others = [stmt for stmt in host if not any(stmt is writer for writer in writers)]
    for stmt in host[host.index(writers[0]) :]:
        if stmt in others and (reads := [use for use in _uses(stmt, buffer) if not isinstance(use, ir.Store)]):
            problem = f"`{buffer.name}` is {buffer.scope} memory, so what a launch writes to it ends with that launch"
            raise CompileError(problem, reads[0].span or stmt.span, 'Allocate it with scope="global" to keep it.')
    fill = _fill_value(host[host.index(ir.Allocate(buffer)) + 1], buffer)
    only_filled = sum(len(_uses(stmt, buffer)) for stmt in others) == (fill is not None)
    # The host's own copy goes if it is only filled. Otherwise each launch starts from what the host put there.
    copies = [buffer] if only_filled else []

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            if is_bound(stmt) and stmt in writers:
                own = copies.pop() if copies else replace(buffer, name=names.fresh(buffer.name))
                start = build.fill(own, fill, names) if fill and only_filled else ()
                start = start if only_filled else build.define(own, partial(ir.Load, buffer), names)
                result.append(replace(stmt, body=(ir.Allocate(own), *start, *redirect(stmt.body, buffer, own))))
            elif is_bound(stmt):
                result.append(stmt)
            elif not (only_filled and isinstance(stmt, ir.Allocate | ir.Store) and stmt.buffer == buffer):
                result.append(map_blocks(stmt, visit))
        return tuple(result)

    return visit(body)


def _uses(stmt: ir.Stmt, buffer: ir.Buffer) -> list[Access]:
    """A launch's accesses, or those of another statement without the ones nested in it."""
    return traversal.accesses(traversal.operands(stmt) if blocks(stmt) and not is_bound(stmt) else stmt, buffer)
