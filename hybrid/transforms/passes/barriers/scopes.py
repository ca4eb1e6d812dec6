"""Who owns a buffer in a launch: a "shared" one is its block's and a "local" one its thread's, wherever it was made."""

from collections.abc import Iterator
from dataclasses import replace

from hybrid.analysis.places import band, loops_on, statement_paths
from hybrid.errors import CompileError
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, accesses, blocks, map_blocks, operands, redirect, written
from hybrid.transforms.passes.barriers.launch import is_bound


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
    """The constant that the statement stores to every cell of the buffer, if that is all it does."""
    loops = band(stmt) if isinstance(stmt, ir.For) else []
    match loops[-1].body if loops else (stmt,):
        case (ir.Store(target, indices, ir.Const() as value),) if target == buffer:
            whole = [(loop.start, loop.stop) for loop in loops] == [(build.ZERO, n) for n in buffer.shape]
            return value if whole and indices == tuple(loop.var for loop in loops) else None
    return None


def move_into_launches(program: ir.Program, names: Names) -> ir.Program:
    """Gives each launch its own copy of the shared and local buffers that it writes but does not allocate."""
    outside = {stmt.buffer for stmt in _host_statements(program.body) if isinstance(stmt, ir.Allocate)}
    in_launches = written(list(filter(is_bound, _host_statements(program.body))))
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
    writers = [stmt for stmt in host if is_bound(stmt) and buffer in written((stmt,))]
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
                counters = build.counters_for(own, names)
                first = fill if only_filled else ir.Load(buffer, counters)
                start = build.nest(counters, own.shape, [ir.Store(own, counters, first)]) if first else ()
                result.append(replace(stmt, body=(ir.Allocate(own), *start, *redirect(stmt.body, buffer, own, tuple))))
            elif is_bound(stmt):
                result.append(stmt)
            elif not (only_filled and isinstance(stmt, ir.Allocate | ir.Store) and stmt.buffer == buffer):
                result.append(map_blocks(stmt, visit))
        return tuple(result)

    return visit(body)


def _uses(stmt: ir.Stmt, buffer: ir.Buffer) -> list[ir.Load | ir.Store | ir.Update | ir.Window]:
    """A launch's accesses, or those of another statement without the ones nested in it."""
    return accesses(operands(stmt) if blocks(stmt) and not is_bound(stmt) else stmt, buffer)
