"""Leaves one kind of loop: a For whose only jump is a break at the very end, which records how far it got."""

from dataclasses import replace

from hybrid.analysis.ranges import LARGEST_SIZE
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.traversal import Names, jumps, map_blocks, transform

_ENDLESS = ir.Const(LARGEST_SIZE)


def with_single_exits(program: ir.Program) -> ir.Program:
    names = Names(program)

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if isinstance(node, ir.While):
            body = (ir.If(node.condition, node.body, (ir.Break(),)),)
            node = ir.For(ir.Var(names.fresh("turn")), build.ZERO, _ENDLESS, body, span=node.span)
        return _with_single_exit(node, names) if isinstance(node, ir.For) and jumps(node.body) else node

    return replace(program, body=transform(program.body, change))


def as_run(loop: ir.For) -> ir.For:
    """The loop without its break, over the iterations that it turned out to have. It stands after the loop itself."""
    match loop.body:
        case (*body, ir.If(_, (ir.Store(end), ir.Break()))):
            stop = ir.Load(end) if loop.stop == _ENDLESS else build.op("min", loop.stop, ir.Load(end))
            return replace(loop, stop=stop, body=tuple(body))
    return loop


def _with_single_exit(loop: ir.For, names: Names) -> ir.Block:
    going, leaving = ir.Buffer(names.fresh("going"), BOOL), ir.Buffer(names.fresh("leaving"), BOOL)

    def flagged(block: ir.Block) -> ir.Block:
        for position, stmt in enumerate(block):
            if isinstance(stmt, ir.Break | ir.Continue):
                flags = (ir.Store(leaving, (), build.TRUE),) if isinstance(stmt, ir.Break) else ()
                return (*block[:position], ir.Store(going, (), build.FALSE), *flags)
            if jumps((stmt,)):
                return (
                    *block[:position],
                    map_blocks(stmt, flagged),
                    ir.If(ir.Load(going), flagged(block[position + 1 :])),
                )
        return block

    body = (ir.Allocate(going), ir.Store(going, (), build.TRUE), *flagged(loop.body))
    if not any(isinstance(jump, ir.Break) for jump in jumps(loop.body)):
        return (replace(loop, body=body),)
    end = ir.Buffer(names.fresh(f"{loop.name}_end"), INT64)
    leave = ir.If(ir.Load(leaving), (ir.Store(end, (), linear.add(loop.var, 1)), ir.Break()))
    body = (ir.Allocate(leaving), ir.Store(leaving, (), build.FALSE), *body, leave)
    return ir.Allocate(end), ir.Store(end, (), loop.stop), replace(loop, body=body)
