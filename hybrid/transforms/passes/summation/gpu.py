"""Cuts the chains of sums that a GPU's threads share. Assumes the block form, with unrolled loops not yet written out.

A block's register tile is added up in parts. A float32 tensor that many blocks or launches add to gets a float64 twin,
since an atomic addition cannot be compensated.
"""

import math
from dataclasses import replace
from functools import partial

from hybrid.analysis.places import Place, loops_on, map_nested, nested
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64
from hybrid.ir.nodes import LoopKind
from hybrid.ir.powers_of_two import power_of_two_below
from hybrid.ir.traversal import Names, allocated, clone, loops_in, map_accesses, redirect, variables
from hybrid.transforms.passes.summation import chains
from hybrid.transforms.passes.summation.chains import Loop, Sum

_AT_ONCE = 16  # terms, that tensor cores add
_THREADS = 256


def cut_shared_sums(program: ir.Program) -> ir.Program:
    if program.strict or not _has_launch(program.body):
        return program
    return replace(program, body=_on_host(program.body, Place(program), Names(program), frozenset()))


def _has_launch(block: ir.Block) -> bool:
    return any(loop.kind is LoopKind.BLOCK for loop in loops_in(block))


def _on_host(block: ir.Block, place: Place, names: Names, done: frozenset[ir.Buffer]) -> ir.Block:
    def statement(stmt: ir.Stmt) -> ir.Block:
        if not _has_launch((stmt,)):
            return (stmt,)
        sums = [Sum(stmt, place, buffer) for buffer in chains.sums_of(stmt)] if isinstance(stmt, Loop) else []
        is_launch = isinstance(stmt, ir.For) and stmt.kind is LoopKind.BLOCK
        for total in (each for each in sums if each.buffer.dtype is FLOAT32 and each.buffer not in done):
            if (total.is_atomic or (total.revisits and not is_launch)) and (new := total.cut_by(_widened, names)):
                return _on_host(new, place, names, done | {total.buffer})
        if not is_launch:
            return (map_nested(stmt, place, partial(_on_host, names=names, done=done)),)
        # Each version is a launch of its own, so that the short one does not pay for the other's registers.
        tests = list[ir.Expr]()
        cut = map_nested(stmt, place, partial(_in_block, names=names, tests=tests))
        is_short = build.all_of(tests) if tests else build.FALSE
        return (cut if is_short == build.FALSE else ir.If(is_short, clone((stmt,), names), (cut,)),)

    return tuple(new for stmt in block for new in statement(stmt))


def _widened(total: Sum, names: Names) -> ir.Block:
    narrow = total.buffer
    wide = ir.Buffer(names.fresh(f"{narrow.name}_wide"), FLOAT64, narrow.shape)

    loop = map_accesses(total.loop, narrow, lambda u: replace(u, buffer=wide, value=build.cast(u.value, FLOAT64)))
    return ir.Allocate(wide), _copy(narrow, wide, names), loop, _copy(wide, narrow, names)


def _copy(source: ir.Buffer, target: ir.Buffer, names: Names) -> ir.For:
    block, thread = (ir.Var(names.fresh(f"{target.name}_{name}")) for name in ("block", "thread"))
    count, number = linear.product(source.shape), linear.add(linear.mul(block, _THREADS), thread)
    element: tuple[ir.Expr, ...] = ()
    rest = number
    for extent in (build.op("max", each, build.ONE) for each in reversed(source.shape)):
        element, rest = (build.op("mod", rest, extent), *element), build.op("floordiv", rest, extent)
    move = ir.Store(target, element, build.cast(ir.Load(source, element), target.dtype))
    body = (ir.If(build.op("lt", number, count), (move,)),)
    threads = ir.For(thread, build.ZERO, ir.Const(_THREADS), body, LoopKind.THREAD, _THREADS)
    return ir.For(block, build.ZERO, linear.ceil_div(count, _THREADS), (threads,), LoopKind.BLOCK)


def _in_block(block: ir.Block, place: Place, names: Names, tests: list[ir.Expr]) -> ir.Block:
    """Adds to `tests`, for each tile that it cuts, a condition on the sizes under which there was no need to."""
    own = allocated([outer for outer in loops_on(place.path) if outer.kind is LoopKind.BLOCK])

    def statement(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.For) and stmt.kind is LoopKind.THREAD:
            return (stmt,)
        before, after = list[ir.Stmt](), list[ir.Stmt]()
        for tile in chains.sums_of(stmt) if isinstance(stmt, ir.For) and stmt.kind is LoopKind.SERIAL else ():
            assert isinstance(stmt, ir.For)
            if tile.shape and tile in own and (cut := _tile_in_parts(stmt, Sum(stmt, place, tile), names, tests)):
                start, stmt, end = cut
                before += start
                after += end
        if before:
            return *before, stmt, *after
        return (map_nested(stmt, place, partial(_in_block, names=names, tests=tests)),)

    return tuple(new for stmt in block for new in statement(stmt))


def _tile_in_parts(
    loop: ir.For, total: Sum, names: Names, tests: list[ir.Expr]
) -> tuple[ir.Block, ir.For, ir.Block] | None:
    """What goes before the loop, the loop, and what goes after it. The same threads keep the same elements."""
    tile, limit, update = total.buffer, chains.LIMITS.gpu_tile, total.terms[0].update
    inner = total.terms[0].counted[1:]
    ranges = total.place.ranges.within(loop, *inner)
    each_trip = math.prod(chains.most_trips(o, ranges) for o in inner if o.var not in variables(update.indices))
    if any(each.kind is LoopKind.MATRIX for each in inner):
        each_trip = max(1, each_trip / _AT_ONCE)
    if each_trip * chains.most_trips(loop, ranges) <= limit.longest or (elements := total.element_loops()) is None:
        return None
    part = ir.Load(replace(tile, name=names.fresh(f"{tile.name}_part")), update.indices)
    add, clear = replace(update, value=part), chains.cleared(part)

    def for_each_element(*body: ir.Stmt) -> ir.Block:
        return clone(nested(elements, body), names)

    most = ranges.ceiling(linear.extent(loop))
    tests.append(build.op("le", most, ir.Const(int(limit.longest / each_trip))) if most else build.FALSE)
    period = power_of_two_below(limit.part / each_trip)
    _, first = chains.periodically(loop, period, for_each_element(add, clear), names)
    cut = replace(loop, body=first + redirect(loop.body, tile, part.buffer))
    return (ir.Allocate(part.buffer), *for_each_element(clear)), cut, for_each_element(add)
