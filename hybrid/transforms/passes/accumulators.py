"""Gives a wide accumulator to each reduction into a narrow cell. It is rounded, or checked to fit, once it ends.

This is part of what a kernel means, so it happens before any schedule and holds for every loop order.
"""

from dataclasses import replace

from hybrid.analysis.dependence import can_hold, carried
from hybrid.analysis.places import Place, map_nested
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import Names, accesses, find, transform
from hybrid.transforms.passes.reductions import Fold, fold_of

_Folds = dict[ir.Store, Fold]


def widen_accumulators(program: ir.Program) -> ir.Program:
    names = Names(program)

    def visit(block: ir.Block, place: Place) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            after: list[ir.Stmt] = []
            if isinstance(stmt, ir.For | ir.While):
                for folds in _narrow_folds(stmt, program.strict):
                    if (fixed := _fixed_axes(place, stmt, folds)) is not None:
                        copy_in, stmt, copy_out = _widen(stmt, folds, fixed, names)
                        result += copy_in
                        after += copy_out
            result += (map_nested(stmt, place, visit), *after)
        return tuple(result)

    return replace(program, body=visit(program.body, Place(program)))


def _narrow_folds(loop: ir.Stmt, strict: bool) -> list[_Folds]:
    by_buffer: dict[ir.Buffer, _Folds] = {}
    private = {stmt.buffer for stmt in find(loop, ir.Allocate)}
    for store in find(loop, ir.Store):
        fold = fold_of(store) if store.buffer not in private else None
        if (
            fold
            and fold.dtype.size > store.buffer.dtype.size
            and (fold.check or (store.buffer.dtype.is_float and fold.dtype.is_float and not strict))
        ):
            by_buffer.setdefault(store.buffer, {})[store] = fold
    return [folds for folds in by_buffer.values() if len({each.dtype for each in folds.values() if each.check}) < 2]


def _fixed_axes(place: Place, loop: ir.Stmt, folds: _Folds) -> dict[int, ir.Expr] | None:
    """The indices that stay the same throughout, or None if the loop is not a reduction into this buffer."""
    first = next(iter(folds))
    buffer = first.buffer
    others = accesses(transform(loop, lambda node: _terms_only(node, folds)), buffer)
    one_cell = all(s.indices == first.indices for s in folds) and all(o.indices != first.indices for o in others)
    if one_cell and can_hold(place, (loop,), ir.Load(buffer, first.indices)):
        return dict(enumerate(first.indices))
    if others or (isinstance(loop, ir.For) and all(d.buffer != buffer for d in carried(place, loop))):
        return None
    return {
        axis: index
        for axis, index in enumerate(first.indices)
        if all(store.indices[axis] == index for store in folds)
        and can_hold(place, (loop,), ir.Load(ir.Buffer("", buffer.dtype, (buffer.shape[axis],)), (index,)))
    }


def _terms_only(node: ir.Expr | ir.Stmt, folds: _Folds) -> ir.Expr | ir.Stmt | ir.Block:
    if isinstance(node, ir.Store) and node in folds:
        return folds[node].updates(ir.Buffer("", node.buffer.dtype), (), node)
    return node


def _widen(loop: ir.Stmt, folds: _Folds, fixed: dict[int, ir.Expr], names: Names) -> tuple[ir.Block, ir.Stmt, ir.Block]:
    store, fold = max(folds.items(), key=lambda item: item[1].dtype.size)
    narrow = store.buffer
    kept = [axis for axis in range(len(narrow.shape)) if axis not in fixed]
    wide = ir.Buffer(names.fresh(f"{narrow.name}_wide"), fold.dtype, tuple(narrow.shape[a] for a in kept))

    def copy(inward: bool) -> ir.Block:
        counters = build.counters_for(wide, names)
        at = fixed | dict(zip(kept, counters, strict=True))
        cells = [ir.Load(narrow, tuple(at[axis] for axis in sorted(at))), ir.Load(wide, counters)]
        source, target = cells if inward else reversed(cells)
        value = replace(fold.check, value=source) if fold.check and not inward else source
        move = ir.Store(target.buffer, target.indices, build.cast(value, target.dtype), span=store.span)
        return build.nest(counters, wide.shape, [move])

    def accumulate(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if isinstance(node, ir.Store) and node in folds:
            return folds[node].updates(wide, tuple(node.indices[axis] for axis in kept), node)
        return node

    return (ir.Allocate(wide), *copy(inward=True)), transform(loop, accumulate), copy(inward=False)
