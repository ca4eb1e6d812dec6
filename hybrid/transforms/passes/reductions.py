"""Turns each store that folds a value into its own element into an Update, however it was spelled.

Taken in program order, the Updates give the same bits as the stores did.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeGuard

from hybrid.analysis.dependence import backward, can_be_scalar, carried, sole_reducer
from hybrid.analysis.places import Place, map_nested, map_statements
from hybrid.analysis.regions import Slab
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from hybrid.ir.nodes import Indices
from hybrid.ir.operators import MIRRORED, OPERATORS
from hybrid.ir.rebuilding import Names, map_accesses, map_blocks, replace_each, substitute, transform
from hybrid.ir.traversal import accesses, allocated, find, may_fault, operands, touched, variables

_WRAPPING = ("add", "mul", "and", "or", "xor")  # give the same low bits at any width
_Folds = dict[ir.Store, "Fold"]


@dataclass(frozen=True)
class Fold:
    """A value of the form `op(op(element, terms[0]), terms[1])`, and so on."""

    op: str
    terms: tuple[ir.Expr, ...]
    check: ir.Check | None = None  # that an integer result fits the element

    @property
    def dtype(self) -> DType:
        return self.terms[0].dtype

    def is_exact_in(self, dtype: DType) -> bool:
        """Whether casting the terms to the element's dtype gives the same as casting the result."""
        wraps = self.dtype.is_integer and dtype.is_integer and self.dtype.size >= dtype.size
        return self.dtype is dtype or (wraps and self.op in _WRAPPING and not self.check)

    def updates(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], like: ir.Stmt) -> ir.Block:
        terms = (build.cast(term, buffer.dtype) for term in self.terms)
        return tuple(ir.Update(buffer, indices, term, self.op, span=like.span) for term in terms)


def recognise_reductions(program: ir.Program) -> ir.Program:
    return replace(program, body=_block(program.body, frozenset()))


def round_lone_products(program: ir.Program) -> ir.Program:
    """A float `+=` that is no reduction, as in `x[i] -= rate * g[i]` or `x += dt * f(x)`, becomes a store again.

    A back end fuses the multiply of every Update, and other arithmetic must keep NumPy's bits.
    """

    known: dict[tuple[ir.Var, ir.Buffer], bool] = {}

    def stored(update: ir.Stmt, place: Place) -> ir.Stmt:
        if not isinstance(update, ir.Update):
            return update
        is_sum = update.op == "add" and update.buffer.dtype.is_float and not update.atomic
        if not is_sum or _accumulates(update, place, known):
            return update
        element, term = ir.Load(update.buffer, update.indices), update.value
        is_negated = isinstance(term, ir.Op) and term.name == "neg"
        value = build.op("sub", element, operands(term)[0]) if is_negated else build.op("add", element, term)
        return ir.Store(update.buffer, update.indices, value, span=update.span)

    return program if program.strict else replace(program, body=map_statements(program.body, Place(program), stored))


def _accumulates(update: ir.Update, place: Place, known: dict[tuple[ir.Var, ir.Buffer], bool]) -> bool:
    """Whether some loop around it adds to an element again and again, and only then does anything else with it."""
    buffer = update.buffer
    for depth, frame in reversed(list(enumerate(place.path))):
        if (body := frame.body if isinstance(frame, ir.For) else frame.repeated) is None:
            continue
        if buffer in allocated(body):
            break
        outside, uses = Place(place.program, place.path[:depth]), accesses(body, buffer)
        is_pure = sole_reducer(uses) is not None
        if not isinstance(frame, ir.For) or not (frame.var in variables(update.indices) or touched(update.indices)):
            if is_pure or not buffer.shape or not isinstance(frame, ir.For):
                return is_pure
        elif all(use.indices == update.indices for use in uses) and frame.var in update.indices:
            continue
        if (key := (frame.var, buffer)) not in known:  # each of the buffer's updates asks
            known[key] = _comes_back(outside, frame, buffer)
        if known[key]:
            return True
    return False


def _comes_back(place: Place, loop: ir.For, buffer: ir.Buffer) -> bool:
    adds, others = _parted(loop.body, buffer)
    comes_back = any(each.buffer == buffer for each in carried(place, replace(loop, body=adds)))
    return comes_back and all(each.buffer != buffer for each in backward(place, loop, adds, others))


def _parted(block: ir.Block, buffer: ir.Buffer) -> tuple[ir.Block, ir.Block]:
    """Two skeletons of the block: where it adds to the buffer, and where it does anything else with it."""
    elsewhere = ir.Buffer("", buffer.dtype)

    def is_add(node: ir.Expr | ir.Stmt) -> TypeGuard[ir.Update]:
        return isinstance(node, ir.Update) and node.buffer == buffer and node.op == "add"

    def adds(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if isinstance(node, ir.Load) and node.buffer == buffer:
            return ir.Load(elsewhere)
        return node if is_add(node) or not isinstance(node, ir.Store | ir.Update) else ()

    others = map_accesses(block, buffer, lambda use: replace(use, buffer=elsewhere, indices=()) if is_add(use) else use)
    return transform(block, adds), others


def fold_of(store: ir.Store) -> Fold | None:
    """The store as a fold of its own element. The terms have the dtype of the arithmetic, which may be wider."""
    fold = _fold(store.value, ir.Load(store.buffer, store.indices))
    # Once the first term is in, the later ones would see the buffer changed.
    return None if fold is None or store.buffer in touched(fold.terms[1:] + store.indices) else fold


def _fold(value: ir.Expr, load: ir.Load) -> Fold | None:
    if isinstance(value, ir.Cast) and value.dtype is load.dtype:
        value = value.value  # the store's own cast
        if isinstance(value, ir.Check) and value.dtype.is_integer:
            return (fold := _fold(value.value, load)) and replace(fold, check=value)
    element = build.cast(load, value.dtype)
    return _chain(value, element) or _extremum(value, element) or _choice(value, load) or _flag(value, load)


def _flag(value: ir.Expr, load: ir.Load) -> Fold | None:
    """`ok = ok and test` and `seen = seen or test`, for a test that can be made whatever the flag says."""
    match value:
        case ir.Select(flag, test, ir.Const(False as kept)) | ir.Select(flag, ir.Const(True as kept), test):
            is_safe = not may_fault(test) and not any(touched(use.indices) for use in accesses(test))
            if flag == load and value.dtype is BOOL and is_safe and load.buffer not in touched(test):
                return Fold("or" if kept else "and", (test,))
    return None


def _choice(value: ir.Expr, load: ir.Load) -> Fold | None:
    """A choice between two folds is a fold of the chosen term. An arm that keeps the element folds in the identity."""
    if not isinstance(value, ir.Select) or load.buffer in touched(value.condition):
        return None
    arms, element = (value.then, value.otherwise), build.cast(load, value.dtype)
    folds = {arm: fold for arm in arms if (fold := _fold(arm, load)) and len(fold.terms) == 1 and not fold.check}
    ops, dtypes = {fold.op for fold in folds.values()}, {fold.dtype for fold in folds.values()}
    if len(ops) != 1 or any(arm != element and arm not in folds for arm in arms):
        return None
    if len(dtypes) > 1 and not (load.dtype.is_half and dtypes == {FLOAT32, FLOAT64}):
        return None
    op, dtype = ops.pop(), max(dtypes, key=lambda each: each.size)
    terms = (folds[arm].terms[0] if arm in folds else build.identity(op, dtype) for arm in arms)
    then, otherwise = (build.cast(term, dtype) for term in terms)
    return Fold(op, (replace(value, then=then, otherwise=otherwise),))


def _chain(value: ir.Expr, element: ir.Expr) -> Fold | None:
    if not isinstance(value, ir.Op) or not (value.name == "sub" or OPERATORS[value.name].identity):
        return None
    left, right = value.args
    op, splits = value.name, [(left, right), (right, left)]
    if op == "sub":
        op, splits = "add", [(left, build.op("neg", right))]
    elif op in ("lesser", "greater"):  # a NaN on the left stays, and one on the right is skipped
        splits = [(left, right)]
    for rest, term in splits:
        inner = Fold(op, ()) if rest == element else _chain(rest, element)
        if inner and inner.op == op:
            return Fold(op, (*inner.terms, term))
    return None


def _extremum(value: ir.Expr, element: ir.Expr) -> Fold | None:
    match value:
        case ir.Select(ir.Op(name, (a, b)), then, otherwise) if name in MIRRORED and element in (a, b):
            name, term = (name, a) if b == element else (MIRRORED[name], b)
            rises = name in ("gt", "ge")
            if not value.dtype.is_float and {then, otherwise} == {term, element}:
                return Fold("max" if rises == (then == term) else "min", (term,))
            if name in ("gt", "lt") and (then, otherwise) == (term, element):
                return Fold("greater" if rises else "lesser", (term,))
    return None


def _block(block: ir.Block, loop_vars: frozenset[ir.Var]) -> ir.Block:
    return tuple(new for stmt in block for new in _stmt(stmt, loop_vars))


def _stmt(stmt: ir.Stmt, loop_vars: frozenset[ir.Var]) -> ir.Block:
    match stmt:
        case ir.If(condition, (ir.Store(buffer, indices, value) as store,), ()):
            element = ir.Load(buffer, indices)
            if fold := _extremum(ir.Select(condition, value, element), element):
                return fold.updates(buffer, indices, store)
        case ir.Store(buffer, (), ir.Select(condition, then, otherwise)) if otherwise == ir.Load(buffer):
            if fold_of(taken := replace(stmt, value=then)):
                return (ir.If(condition, _stmt(taken, loop_vars), span=stmt.span),)
            if (fold := fold_of(stmt)) and fold.is_exact_in(buffer.dtype):
                return fold.updates(buffer, (), stmt)
        case ir.Store(buffer, indices) if fold := fold_of(stmt):
            # Several terms become several stores, which only pays if the loops come back to the element.
            revisited = not loop_vars <= {index for index in indices if isinstance(index, ir.Var)}
            if fold.is_exact_in(buffer.dtype) and (revisited or len(fold.terms) == 1):
                return fold.updates(buffer, indices, stmt)
    inner = loop_vars | {stmt.var} if isinstance(stmt, ir.For) else loop_vars
    return (map_blocks(stmt, lambda block: _block(block, inner)),)


def widen_accumulators(program: ir.Program) -> ir.Program:
    """A reduction into a narrow element gets a wide accumulator, which is rounded, or checked to fit, once it ends.

    This is part of what a kernel means, so it happens before any schedule and holds for every loop order.
    """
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
    private = allocated((loop,))
    for store in find(loop, ir.Store):
        fold = fold_of(store) if store.buffer not in private else None
        is_rounded = fold and store.buffer.dtype.is_float and fold.dtype.is_float and not strict
        if fold and fold.dtype.size > store.buffer.dtype.size and (fold.check or is_rounded):
            by_buffer.setdefault(store.buffer, {})[store] = fold
    return [folds for folds in by_buffer.values() if len({each.dtype for each in folds.values() if each.check}) < 2]


def _fixed_axes(place: Place, loop: ir.Stmt, folds: _Folds) -> dict[int, ir.Expr] | None:
    """The indices that stay the same throughout, or None if the loop is not a reduction into this buffer."""
    first = next(iter(folds))
    buffer = first.buffer
    others = accesses(_with_updates(loop, folds, ir.Buffer("", buffer.dtype), lambda _: ()), buffer)
    one_element = all(s.indices == first.indices for s in folds) and all(o.indices != first.indices for o in others)
    if one_element and can_be_scalar(place, (loop,), ir.Load(buffer, first.indices)):
        return dict(enumerate(first.indices))
    if others or (isinstance(loop, ir.For) and all(d.buffer != buffer for d in carried(place, loop))):
        return None
    return {
        axis: index
        for axis, index in enumerate(first.indices)
        if all(store.indices[axis] == index for store in folds)
        and can_be_scalar(place, (loop,), ir.Load(ir.Buffer("", buffer.dtype, (buffer.shape[axis],)), (index,)))
    }


def _with_updates(loop: ir.Stmt, folds: _Folds, buffer: ir.Buffer, at: Callable[[Indices], Indices]) -> ir.Stmt:
    return replace_each(loop, ir.Store, lambda s: folds[s].updates(buffer, at(s.indices), s) if s in folds else s)


def _widen(loop: ir.Stmt, folds: _Folds, fixed: dict[int, ir.Expr], names: Names) -> tuple[ir.Block, ir.Stmt, ir.Block]:
    store, fold = max(folds.items(), key=lambda item: item[1].dtype.size)
    slab = Slab(store.buffer, fixed)
    wide = ir.Buffer(names.fresh(f"{store.buffer.name}_wide"), fold.dtype, slab.shape)

    def copy_out(at: Indices) -> ir.Store:
        value = replace(fold.check, value=ir.Load(wide, at)) if fold.check else ir.Load(wide, at)
        return ir.Store(slab.whole, slab.outside(at), build.cast(value, slab.whole.dtype), span=store.span)

    copy_in = ir.Allocate(wide), *build.define(wide, slab.load, names, store.span)
    return copy_in, _with_updates(loop, folds, wide, slab.inside), build.for_each(wide, names, copy_out)


def remember_best_scores(program: ir.Program) -> ir.Program:
    """`if x[i] > x[at]: at = i` gets a scalar for its best score too, which is how planners know an argmax."""
    names = Names(program)
    return replace(program, body=replace_each(program.body, ir.For, lambda loop: _with_best(loop, names) or loop))


def _with_best(loop: ir.For, names: Names) -> ir.Stmt | None:
    match loop.body:
        case (ir.If(ir.Op("lt" | "le" | "gt" | "ge") as test, (ir.Store() as keep,), ()),):
            at = ir.Load(keep.buffer, keep.indices)
        case _:
            return None
    # An int32 position is the loop variable only if the loop variable is sure to fit.
    fits = all(isinstance(end, ir.Const) and at.dtype.holds(end.value) for end in (loop.start, loop.stop))
    if not (at.dtype is INT64 or (at.dtype.is_integer and fits)) or keep.value != build.cast(loop.var, at.dtype):
        return None
    if loop.var in variables(at) or touched(at.indices) or may_fault(at):
        return None
    for score, remembered in (test.args, test.args[::-1]):
        if keep.buffer in touched(score) or may_fault(score):
            continue
        if _unchecked(remembered) == substitute(score, {loop.var: build.cast(at, INT64)}):
            best = ir.Buffer(names.fresh("best"), score.dtype)
            compared = replace(test, args=tuple(score if arg is score else ir.Load(best) for arg in test.args))
            search = replace(loop, body=(ir.If(compared, (ir.Store(best, (), score), keep)),))
            runs = build.op("lt", loop.start, loop.stop)
            return ir.If(runs, (ir.Allocate(best), ir.Store(best, (), remembered), search), span=loop.span)
    return None


def _unchecked(expr: ir.Expr) -> ir.Expr:
    """What the expression is wherever its indices are in range and not negative."""

    def plain(index: ir.Expr, extent: ir.Expr) -> ir.Expr:
        match index:
            case ir.Op("wrap", (ir.Check(value) | value, length)) if length == extent:  # a shorter view keeps its check
                return value
        return index

    return replace_each(expr, ir.Load, lambda x: replace(x, indices=tuple(map(plain, x.indices, x.buffer.shape))))
