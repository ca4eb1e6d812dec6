"""Cuts the chains of sums that a GPU's threads share. Assumes the block form, with unrolled loops not yet written out.

A block's register tile is added up in parts. A float32 tensor that many blocks or launches add to gets a float64 twin,
since an atomic addition cannot be compensated.
"""

import math
from dataclasses import replace
from functools import partial

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.places import Place, loops_on, map_nested
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import Names, allocated, clone, loops_in, redirect, touched, transform, variables
from hybrid.passes.summation import chains
from hybrid.passes.summation.chains import Loop
from hybrid.passes.summation.memory import Sum

_AT_ONCE = 16  # terms, that tensor cores add
_THREADS = 256


def cut_shared_sums(program: ir.Program) -> ir.Program:
    names = Names(program)

    def visit(block: ir.Block, place: Place, done: frozenset[ir.Buffer] = frozenset()) -> ir.Block:
        return tuple(new for stmt in block for new in statement(stmt, place, done))

    def statement(stmt: ir.Stmt, place: Place, done: frozenset[ir.Buffer]) -> ir.Block:
        if not isinstance(stmt, Loop | ir.If) or not any(loop.kind in ir.GPU_KINDS for loop in loops_in((stmt,))):
            return (stmt,)
        if not any(outer.kind is LoopKind.BLOCK for outer in loops_on(place.path)) and isinstance(stmt, Loop):
            for buffer in (each for each in chains.sums_of(stmt) if each not in done):
                if new := _for_a_launch(Sum(stmt, place, buffer), names):
                    return visit(new, place, done | {buffer})
        return (map_nested(stmt, place, partial(visit, done=done)),)

    return (
        program
        if program.strict
        else replace(program, body=_with_tiles_in_parts(visit(program.body, Place(program)), Place(program), names))
    )


def _for_a_launch(total: Sum, names: Names) -> ir.Block | None:
    is_shared = any(update.atomic for update, _ in total.updates)
    is_launched_again = isinstance(total.loop, ir.For) and total.loop.kind is LoopKind.SERIAL and total.revisits
    if total.buffer.dtype is not FLOAT32 or not (is_shared or is_launched_again):
        return None
    return total.treated(partial(_widened, total, names), names)


def _widened(total: Sum, names: Names) -> ir.Block:
    narrow = total.buffer
    wide = ir.Buffer(names.fresh(f"{narrow.name}_wide"), FLOAT64, narrow.shape)

    def widen(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        is_term = isinstance(node, ir.Update) and node.buffer == narrow
        return (
            replace(node, buffer=wide, value=build.cast(node.value, FLOAT64))
            if isinstance(node, ir.Update) and is_term
            else node
        )

    def copy(source: ir.Buffer, target: ir.Buffer) -> ir.For:
        block, thread = (ir.Var(names.fresh(f"{wide.name}_{name}")) for name in ("block", "thread"))
        count, rest = linear.product(narrow.shape), (number := linear.add(linear.mul(block, _THREADS), thread))
        cell: tuple[ir.Expr, ...] = ()
        for extent in (build.op("max", each, build.ONE) for each in reversed(narrow.shape)):
            cell, rest = (build.op("mod", rest, extent), *cell), build.op("floordiv", rest, extent)
        move = ir.If(
            build.op("lt", number, count), (ir.Store(target, cell, build.cast(ir.Load(source, cell), target.dtype)),)
        )
        threads = ir.For(thread, build.ZERO, ir.Const(_THREADS), (move,), LoopKind.THREAD, _THREADS)
        return ir.For(block, build.ZERO, linear.ceil_div(count, _THREADS), (threads,), LoopKind.BLOCK)

    return ir.Allocate(wide), copy(narrow, wide), transform(total.loop, widen), copy(wide, narrow)


def _with_tiles_in_parts(block: ir.Block, place: Place, names: Names) -> ir.Block:
    result = list[ir.Stmt]()
    for stmt in block:
        if not (isinstance(stmt, ir.For) and stmt.kind is LoopKind.BLOCK):
            result.append(map_nested(stmt, place, partial(_with_tiles_in_parts, names=names)))
            continue
        # Each version is a launch of its own, so that the short one does not pay for the other's registers.
        tests = list[ir.Expr]()
        cut = map_nested(stmt, place, partial(_in_parts, names=names, tests=tests))
        is_short = build.all_of(tests)
        result.append(cut if not tests or is_short == build.FALSE else ir.If(is_short, clone((stmt,), names), (cut,)))
    return tuple(result)


def _in_parts(block: ir.Block, place: Place, names: Names, tests: list[ir.Expr]) -> ir.Block:
    """Adds to `tests` a condition on the sizes under which each tile that is cut did not have to be."""
    result = list[ir.Stmt]()
    for stmt in block:
        if isinstance(stmt, ir.For) and stmt.kind is LoopKind.THREAD:
            result.append(stmt)
            continue
        is_serial = isinstance(stmt, ir.For) and stmt.kind is LoopKind.SERIAL
        own = allocated([outer for outer in loops_on(place.path) if outer.kind is LoopKind.BLOCK])
        tiles = (
            [b for b in chains.sums_of(stmt) if b.shape and b in own] if isinstance(stmt, ir.For) and is_serial else []
        )
        new: ir.Block = (stmt,)
        for tile in tiles:
            at = next(
                n
                for n, each in enumerate(new)
                if isinstance(each, ir.For) and isinstance(stmt, ir.For) and each.var == stmt.var
            )
            loop = new[at]
            assert isinstance(loop, ir.For)
            new = (*new[:at], *_tile_in_parts(Sum(loop, place, tile), names, tests), *new[at + 1 :])
        result += new if len(new) > 1 else [map_nested(stmt, place, partial(_in_parts, names=names, tests=tests))]
    return tuple(result)


def _tile_in_parts(total: Sum, names: Names, tests: list[ir.Expr]) -> ir.Block:
    loop, tile, place = total.loop, total.buffer, total.place
    assert isinstance(loop, ir.For)
    update, around = total.updates[0]
    inner = [each for each in around[1:] if isinstance(each, ir.For)]
    cells = [each for each in inner if each.var in variables(update.indices)]
    ranges = place.ranges.within(loop, *inner)
    each_trip = math.prod(chains.most_trips(each, ranges) for each in inner if each not in cells)
    each_trip = max(1, each_trip / _AT_ONCE) if any(each.kind is LoopKind.MATRIX for each in inner) else each_trip
    is_alike = all(other.indices == update.indices and not other.atomic for other, _ in total.updates)
    bounds = [bound for each in cells for bound in (each.start, each.stop)]
    moves = variables([*update.indices, *bounds]) & {each.var for each in (loop, *inner) if each not in cells}
    if (
        not is_alike
        or moves
        or touched(update.indices)
        or each_trip * chains.most_trips(loop, ranges) <= chains.LIMITS.gpu_tile.longest
    ):
        return (loop,)
    part = replace(tile, name=names.fresh(f"{tile.name}_part"))
    cell = ir.Load(part, update.indices)

    def for_each_cell(*body: ir.Stmt) -> ir.Block:
        for each in reversed(cells):
            body = (replace(each, body=body),)
        return clone(body, names)

    add = replace(update, value=cell)
    if not stays_in_range(place, for_each_cell(add)):
        return (loop,)
    most = ranges.ceiling(linear.extent(loop))
    tests.append(
        build.op("le", most, ir.Const(int(chains.LIMITS.gpu_tile.longest / each_trip))) if most else build.FALSE
    )
    period = chains.power_of_two_within(chains.LIMITS.gpu_tile.part / each_trip)
    _, first = chains.periodically(loop, period, for_each_cell(add, chains.cleared(cell)), names)
    cut = replace(loop, body=first + redirect(loop.body, tile, part, tuple))
    return ir.Allocate(part), *for_each_cell(chains.cleared(cell)), cut, *for_each_cell(add)
