"""Makes one assignment of an index and the branches that correct it, as in `k = j - 1` and then `if k < 0: k = 0`.

The index can then be inlined, and so proved to be in range.
"""

from dataclasses import replace

from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.traversal import (
    jumps,
    map_blocks,
    may_fault,
    node_count,
    replace_expr,
    touched,
    written,
)

_LARGEST = 60  # nodes


def fold_corrections(program: ir.Program) -> ir.Program:
    return replace(program, body=_block(program.body))


def _block(block: ir.Block) -> ir.Block:
    result: list[ir.Stmt] = []
    for stmt in block:
        if not (isinstance(stmt, ir.If) and _absorbs(result, stmt)):
            result.append(map_blocks(stmt, _block))
    return tuple(result)


def _absorbs(before: list[ir.Stmt], branch: ir.If) -> bool:
    """Changes the assignment among the statements before the branch, if it can do the branch's work."""
    match list(written((branch,))):
        case [ir.Buffer(dtype=dtype, shape=()) as scalar] if dtype is INT64:
            for at in reversed(range(len(before))):
                if scalar in touched(first := before[at]) or jumps((first,)):
                    if (
                        isinstance(first, ir.Store)
                        and first.buffer == scalar
                        and (value := _value_after((branch,), first))
                    ):
                        before[at] = replace(first, value=value)
                        return True
                    break
    return False


def _value_after(block: ir.Block, definition: ir.Store) -> ir.Expr | None:
    """What the block leaves in the scalar, if it does nothing but choose that from counters and sizes."""

    def current(expr: ir.Expr) -> ir.Expr:
        return replace_expr(expr, ir.Load(definition.buffer), definition.value)

    for stmt in block:
        match stmt:
            case ir.Store():
                value = current(stmt.value)
            case ir.If(condition, then, otherwise):
                chosen, other = _value_after(then, definition), _value_after(otherwise, definition)
                if chosen is None or other is None:
                    return None
                value = ir.Select(current(condition), chosen, other)
            case _:
                return None
        if touched((value, definition.value)) or may_fault((value, definition.value)) or node_count(value) > _LARGEST:
            return None
        definition = replace(definition, value=value)
    return definition.value
