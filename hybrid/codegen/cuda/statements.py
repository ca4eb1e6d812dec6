"""A thread's statements."""

import ast
from dataclasses import replace
from itertools import product, takewhile

from hybrid.analysis.contractions import masked_load
from hybrid.codegen import syntax
from hybrid.codegen.cuda.barriers import Combine, Sync, is_matrix_nest
from hybrid.codegen.cuda.expressions import Expressions
from hybrid.codegen.cuda.pipelines import Commit, Wait
from hybrid.codegen.cuda.storage import elements, moves
from hybrid.codegen.cuda.tensor_cores import matrix_nests, multiply
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.generations import NARROWEST_ASYNC_COPY
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import may_fault, touched

_SHORT_LOOP = 32  # iterations: LLVM will write it out, so the width of its induction variable is of no account


def write_block(block: ir.Block, here: Expressions) -> None:
    for position, stmt in enumerate(block):
        if is_matrix_nest(stmt):
            if not (position and is_matrix_nest(block[position - 1])):
                multiply(matrix_nests(tuple(takewhile(is_matrix_nest, block[position:]))), here)
        elif isinstance(stmt, ir.Allocate) and stmt.buffer in here.storage.variables:
            _declare(stmt.buffer, block[position + 1 :], here)
        else:
            _stmt(stmt, here)


def _stmt(stmt: ir.Stmt, here: Expressions) -> None:
    code = here.code
    match stmt:
        case ir.Allocate(buffer):
            code.assign(code.identifier(buffer.name), code.call("local", (buffer.dtype, elements(buffer))))
        case ir.Store() | ir.Update():
            _write(stmt, here)
        case ir.For(kind=LoopKind.THREAD):
            meetings = (stmt.width,) if stmt.width > 1 and may_fault(stmt) else ()
            write_block(stmt.body, replace(here, meetings=meetings + here.meetings))
        case ir.For(kind=LoopKind.VECTOR):
            _wide_copy(stmt, here)
        case ir.For():
            _loop(stmt, here)
        case ir.While(condition, body):
            leave = () if condition == build.TRUE else (ir.If(build.op("invert", condition), (ir.Break(),)),)
            with code.repeating():
                write_block((*leave, *body), here.nested())
        case ir.If(condition, then, otherwise):
            for arm in code.arms(here.value(condition), then, otherwise):
                write_block(arm, here.nested())
        case ir.Assert(condition):
            here.fail_if(here.op("invert", BOOL, here.value(condition)), stmt)
        case ir.Break():
            code.add(ast.Break())
        case ir.Continue():
            code.add(ast.Continue())
        case Sync(lanes):
            _meet(lanes, here)
        case Commit():
            code.add(code.call("commit_copies", ()))
        case Wait(pending):
            code.add(code.call("wait_for_copies", (pending,)))
        case Combine(scalar, op, lanes):
            name = code.identifier(scalar.name)
            for step in range(1, lanes.bit_length()):
                other = code.call("shuffle", (lanes,), name, lanes >> step)
                code.assign(name, here.combination(op, scalar.dtype, syntax.node(name), other))
        case _:
            raise AssertionError(stmt)  # calls are refused, and a user's barriers split, before this


def _write(stmt: ir.Store | ir.Update, here: Expressions) -> None:
    code = here.code
    if isinstance(stmt, ir.Store) and _copy_asynchronously(stmt, 1, here):
        return
    if stmt.buffer in here.storage.variables:
        name = here.variable(stmt)
        if isinstance(stmt, ir.Store):
            code.assign(name, here.value(stmt.value))
        else:
            code.assign(name, here.accumulate(stmt.op, syntax.node(name), stmt.value))
    elif isinstance(stmt, ir.Store) or (stmt.atomic and stmt.buffer in here.storage.memory):
        value = here.value(stmt.value)
        family, parameters = ("store", ()) if isinstance(stmt, ir.Store) else ("atomic", (stmt.op,))
        code.add(code.call(family, parameters, *here.address(stmt), value))
    else:
        # The term's checks come before those of the indices.
        with code.into(addressing := list[ast.stmt]()):
            pointer, offset = here.nested().address(stmt)
            offset = code.named(offset, "at")
        total = here.accumulate(stmt.op, code.call("load", (), pointer, offset), stmt.value)
        code.block += addressing
        code.add(code.call("store", (), pointer, offset, total))


def _copy_asynchronously(store: ir.Store, count: int, here: Expressions) -> bool:
    """With `cp.async`, if that can copy these `count` elements. Where a test fails, it only writes zeros."""
    storage, copy = here.storage, store.asynchronous and masked_load(store.value)
    if not copy or store.buffer not in storage.shared or count * store.buffer.dtype.size < NARROWEST_ASYNC_COPY:
        return False
    source, tests = copy
    if source.buffer not in storage.memory:
        return False
    mask = [here.value(build.all_of(tests))] if tests else []
    here.code.add(here.code.call("copy_async", (count,), *here.address(store), *here.address(source), *mask))
    return True


def _loop(loop: ir.For, here: Expressions) -> None:
    code, induction_var = here.code, here.code.identifier(loop.name)
    start, stop = here.value(loop.start), here.value(loop.stop)
    match loop.start, loop.stop:
        case ir.Const(first), ir.Const(end) if 0 <= end - first <= _SHORT_LOOP:
            with code.loop(induction_var, syntax.call("range", start, stop)):
                write_block(loop.body, here.nested(loop))
            return
    # numba's `range` always counts in 64 bits, and lets the difference of its bounds wrap.
    stop, inside = code.named(stop, f"{loop.name}_stop"), here.nested(loop)
    code.assign(following := code.fresh(f"{loop.name}_next"), start)
    with code.repeating(syntax.compare(following, ast.Lt(), stop)):
        code.assign(induction_var, following)
        code.assign(following, inside.value(linear.add(loop.var, 1)))
        write_block(loop.body, inside)


def _meet(lanes: int | None, here: Expressions) -> None:
    code = here.code
    if lanes not in here.meetings:
        code.add(code.call("sync_team", (lanes,)) if lanes else code.call("sync_block", ()))
        return
    with code.when(here.vote(lanes, False)):
        replace(here, meetings=here.meetings[here.meetings.index(lanes) + 1 :]).give_up()


def _declare(buffer: ir.Buffer, rest: ir.Block, here: Expressions) -> None:
    """Zeroes the variables that are not assigned straight away: a `select` reads both of its arms."""
    places = product(*(range(int(extent.value)) for extent in buffer.shape if isinstance(extent, ir.Const)))
    count = here.storage.packed.get(buffer)
    held = (ir.Load(buffer, tuple(map(ir.Const, place))) for place in places if not count or place[-1] % count == 0)
    unset = dict.fromkeys(map(here.variable, held))
    for stmt in (move for whole in rest for move in moves(whole) or (whole,)):
        if isinstance(stmt, ir.Store) and stmt.buffer == buffer and buffer not in touched(stmt.value):
            unset.pop(here.variable(stmt), None)
        elif not unset or buffer in touched(stmt):
            break
    for name in unset:
        zero = here.code.call("blank", (buffer.dtype, count)) if count else here.constant(build.const(0, buffer.dtype))
        here.code.assign(name, zero)


def _wide_copy(loop: ir.For, here: Expressions) -> None:
    code, stores, count = here.code, moves(loop), loop.width
    first, source = stores[0], stores[0].value
    if _copy_asynchronously(first, count, here):
        return
    assert isinstance(source, ir.Load)
    if first.buffer in here.storage.packed:
        code.assign(here.variable(first), code.call("load_packed", (count,), *here.address(source)))
    elif source.buffer in here.storage.packed:
        code.add(code.call("store_packed", (count,), *here.address(first), here.value(source)))
    elif source.buffer in here.storage.memory:
        here.unpack(stores, code.call("load_wide", (count,), *here.address(source), name=f"load{count}"))
    else:
        values = [here.value(store.value) for store in stores]
        code.add(code.call("store_wide", (count,), *here.address(first), *values, name=f"store{count}"))
