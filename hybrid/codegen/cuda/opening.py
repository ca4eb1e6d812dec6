"""A kernel's parameters, and its first lines, which give a name to everything that the thread's program uses."""

import ast

from hybrid.codegen import syntax
from hybrid.codegen.cuda import abi
from hybrid.codegen.cuda.bands import Band
from hybrid.codegen.cuda.collectives import waits
from hybrid.codegen.cuda.expressions import Expressions
from hybrid.codegen.cuda.shared_memory import Layout, cells, total_bytes
from hybrid.codegen.function import short_name
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64, INT64
from hybrid.ir.traversal import loops_in, variables, written
from hybrid.transforms.passes.simplify import simplify_expr

Parameters = dict[str, ir.Buffer | ir.Expr]  # by their names in the source


def take_buffers(buffers: list[ir.Buffer], thread: ir.For, here: Expressions) -> Parameters:
    code, changed = here.code, written(thread.body) | {abi.STATUS}
    parameters: Parameters = {}
    for buffer in buffers:
        parameters[address := code.fresh(f"{buffer.name}_address")] = buffer
        family = "pointer" if buffer in changed else "input"
        code.assign(code.identifier(buffer.name), code.call(family, (buffer.dtype,), address))
    return parameters


def numbers_used(grid: Band, thread: ir.For, buffers: list[ir.Buffer]) -> list[ir.Var]:
    """Every size that decides a buffer's extent is among them, so a launch says all that it may touch."""
    extents = [extent for buffer in buffers for extent in (*buffer.shape, *(buffer.strides or ()))]
    used = variables([thread, *extents, *(bound for loop in grid.loops for bound in (loop.start, loop.stop))])
    return sorted(used - {*grid.counters, *(loop.var for loop in loops_in((thread,)))}, key=lambda var: var.name)


def take_numbers(values: dict[ir.Var, ir.Expr], here: Expressions) -> Parameters:
    code = here.code
    parameters: Parameters = {}
    for var, value in values.items():
        passed = var.dtype if var.dtype is FLOAT64 else FLOAT32 if var.dtype.is_float else INT64
        parameters[given := code.fresh(f"{var.name}_given")] = build.cast(value, passed)
        number = here.converted(syntax.node(given), passed, var.dtype)
        is_narrow = var.dtype is INT64 and here.fits(var)
        code.assign(code.identifier(var.name), code.call("narrow", (), number) if is_narrow else number)
    return parameters


def leave_after_fault(thread: ir.For, here: Expressions) -> None:
    """What an earlier launch left half done is not safe to go on with."""
    code = here.code
    failed = code.call("has_fault", (), code.identifier(abi.STATUS.name))
    with code.when(here.vote(None, failed) if waits(thread.body) else failed):
        code.add(ast.Return(None))


def name_indices(grid: Band, thread: ir.For, here: Expressions) -> None:
    code, block = here.code, ir.Var("block number")  # the space keeps it apart from every name in the program
    code.assign(code.identifier(thread.name), code.call("thread_index", (thread.width,), name="thread_index"))
    code.assign(code.identifier(block.name), code.call("block_index", ()))
    inside = here.nested(ir.For(block, build.ZERO, ir.Const(abi.MOST_BLOCKS), ()))
    for counter, position in grid.positions(block).items():
        code.assign(code.identifier(counter.name), inside.value(simplify_expr(position, inside.ranges)))


def name_shared_buffers(layout: Layout, here: Expressions) -> None:
    for buffer, place in layout.items():
        where = buffer.dtype, place.start, cells(buffer), total_bytes(layout)
        pointer = here.code.call("shared", where, name=f"shared_{short_name(buffer.dtype)}")
        here.code.assign(here.code.identifier(buffer.name), pointer)
