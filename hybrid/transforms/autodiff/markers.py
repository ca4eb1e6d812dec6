"""Two conditions that let one forward program say both how to get its values and how gradients flow through it.

`if REVERSING: a else: b` has two blocks with the same effect. Only `a` is differentiated, and only `b` is run.
`a if SAVED else b` has two equal values. The backward pass reads `a`, and the gradient flows through `b`.

Neither is left in a backward program.
"""

from collections.abc import Collection
from typing import TypeGuard

from hybrid.analysis.places import Guard
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.traversal import T, transform

REVERSING, SAVED = ir.Var("reversing?", BOOL), ir.Var("saved?", BOOL)


def value_only(*block: ir.Stmt) -> ir.If:
    return ir.If(REVERSING, (), block)


def gradient_only(*block: ir.Stmt) -> ir.If:
    return ir.If(REVERSING, block)


def is_arm(frame: ir.For | Guard, reversing: bool) -> bool:
    return isinstance(frame, Guard) and frame.condition == REVERSING and frame.holds == reversing


def saved(copy: ir.Load, original: ir.Expr) -> ir.Select:
    return ir.Select(SAVED, copy, original)


def is_saved(node: ir.Expr | ir.Stmt) -> TypeGuard[ir.Select]:
    return isinstance(node, ir.Select) and node.condition == SAVED


def resolved(tree: T, being_filled: Collection[ir.Buffer] = ()) -> T:
    """The code to run. It reads each saved copy, except those that it is itself making."""

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        match node:
            case ir.Select(condition, ir.Load(buffer) as copy, original) if condition == SAVED:
                return original if buffer in being_filled else copy
            case ir.If(condition, _, otherwise) if condition == REVERSING:
                return otherwise
        return node

    return transform(tree, change)
