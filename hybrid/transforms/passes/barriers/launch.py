"""Reads a nest of thread-bound loops as a GPU would: as one launch, with a grid of blocks and a block of threads."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeGuard

from hybrid.analysis.places import loops_on, statement_paths
from hybrid.errors import CompileError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import (
    allocated,
    find,
    jumps,
    loops_in,
    map_blocks,
    may_fault,
    node_count,
    replace_expr,
    statements,
    substitute,
    touched,
    transform,
    variables,
    written,
)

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
    body: ir.Block  # one block's work. Its thread loops stand where they did, but share their axes' counters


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

    def share_counter(node: Any) -> Any:
        if not is_bound(node):
            return node
        axis, extent = axis_of[node.var], linear.extent(node)
        body = substitute(node.body, {node.var: linear.add(node.start, axis.var)})
        if extent != axis.stop:
            body = (ir.If(build.op("lt", axis.var, extent), body, span=node.span),)
        return replace(axis, body=body) if counts_threads(axis) else body

    blocks = tuple(axis for axis, _ in axes if not counts_threads(axis))
    threads = tuple(axis for axis, _ in axes if counts_threads(axis))
    return Launch(blocks, threads, transform((inlined,), share_counter))


def _axis(loops: list[ir.For]) -> ir.For:
    extent = reduce(lambda a, b: a if a == b else build.op("max", a, b), map(linear.extent, loops))
    return replace(loops[0], start=build.ZERO, stop=extent, body=())


def _require_launchable(loop: ir.For, nest: ir.For) -> None:
    bounds = loop.start, loop.stop
    if variables(bounds) & {inner.var for inner in loops_in((nest,))} or touched(bounds) & written((nest,)):
        problem = f"the extent of {loop.thread} depends on what its own launch computes"
        raise CompileError(problem, loop.span, "Bind the largest extent, and guard the work with an `if`.")
    if leaving := jumps(loop.body):
        problem = f"a break or continue cannot leave the loop that is bound to {loop.thread}"
        raise CompileError(problem, leaving[0].span or loop.span, "Guard the rest of the work with an `if`.")


def _inline_indices(nest: ir.For) -> ir.For:
    """Spells out the integers that only name a formula, so that an index is still affine after a barrier."""
    stores = Counter(stmt.buffer for stmt in statements((nest,)) if isinstance(stmt, ir.Store | ir.Update))
    changing = written((nest,)) | allocated((nest,))

    def visit(block: ir.Block) -> ir.Block:
        pending, local = list(block), {stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate)}
        for position, stmt in enumerate(pending):
            if not (isinstance(stmt, ir.Store) and stmt.buffer in local and stores[stmt.buffer] == 1):
                continue
            # The store stays to make its checks, so the copies need none.
            value = transform(stmt.value, lambda node: node.value if isinstance(node, ir.Check) else node)
            if not stmt.indices and _is_formula(value, changing):
                pending[position + 1 :] = replace_expr(pending[position + 1 :], ir.Load(stmt.buffer), value)
        read = {load.buffer for load in find(pending, ir.Load)}
        unused = {buffer for buffer in local - read if not buffer.shape and stores[buffer] == 1}
        kept = (s for s in pending if not (isinstance(s, ir.Store) and s.buffer in unused and not may_fault(s)))
        return tuple(map_blocks(stmt, visit) for stmt in kept)

    return map_blocks(nest, visit)


def _is_formula(value: ir.Expr, changing: set[ir.Buffer]) -> bool:
    def is_steady(load: ir.Load) -> bool:
        pairs = zip(load.indices, load.buffer.shape, strict=True)
        in_range = build.all_of(
            build.op("and", build.op("ge", at, build.ZERO), build.op("lt", at, n)) for at, n in pairs
        )
        return load.buffer not in changing and in_range == build.TRUE

    small = node_count(value) <= _LARGEST_INLINED
    return small and not value.dtype.is_float and all(map(is_steady, find(value, ir.Load)))
