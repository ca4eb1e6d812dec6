"""Turns each store that folds a value into its own cell into an Update, however it was spelled.

Taken in program order, the Updates give the same bits as the stores did.
"""

from dataclasses import dataclass, replace
from typing import TypeGuard

from hybrid.analysis.dependence import backward, carried, sole_reducer
from hybrid.analysis.places import Place, map_nested
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64, DType
from hybrid.ir.operators import MIRRORED, OPERATORS
from hybrid.ir.traversal import accesses, allocated, map_blocks, operands, touched, transform, variables

_WRAPPING = ("add", "mul", "and", "or", "xor")  # give the same low bits at any width


@dataclass(frozen=True)
class Fold:
    """A value of the form `op(op(cell, terms[0]), terms[1])`, and so on."""

    op: str
    terms: tuple[ir.Expr, ...]
    check: ir.Check | None = None  # that an integer result fits the cell

    @property
    def dtype(self) -> DType:
        return self.terms[0].dtype

    def is_exact_in(self, dtype: DType) -> bool:
        """Whether casting the terms to the cell's dtype gives the same as casting the result."""
        wraps = self.dtype.is_integer and dtype.is_integer and self.dtype.size >= dtype.size
        return self.dtype is dtype or (wraps and self.op in _WRAPPING and not self.check)

    def updates(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], like: ir.Stmt) -> ir.Block:
        return tuple(
            ir.Update(buffer, indices, build.cast(term, buffer.dtype), self.op, span=like.span) for term in self.terms
        )


def recognise_reductions(program: ir.Program) -> ir.Program:
    return replace(program, body=_block(program.body, frozenset()))


def round_lone_products(program: ir.Program) -> ir.Program:
    """A float `+=` that is no reduction, as in `x[i] -= rate * g[i]` or `x += dt * f(x)`, becomes a store again.

    A back end fuses the multiply of every Update, and other arithmetic must keep NumPy's bits.
    """

    def visit(block: ir.Block, place: Place) -> ir.Block:
        return tuple(stored(s, place) if isinstance(s, ir.Update) else map_nested(s, place, visit) for s in block)

    def stored(update: ir.Update, place: Place) -> ir.Stmt:
        if update.op != "add" or not update.buffer.dtype.is_float or update.atomic or _accumulates(update, place):
            return update
        cell, term = ir.Load(update.buffer, update.indices), update.value
        is_negated = isinstance(term, ir.Op) and term.name == "neg"
        value = build.op("sub", cell, operands(term)[0]) if is_negated else build.op("add", cell, term)
        return ir.Store(update.buffer, update.indices, value, span=update.span)

    return program if program.strict else replace(program, body=visit(program.body, Place(program)))


def _accumulates(update: ir.Update, place: Place) -> bool:
    """Whether some loop around it adds to a cell again and again, and only then does anything else with that cell."""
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
        adds, others = _parted(body, buffer)
        comes_back = any(each.buffer == buffer for each in carried(outside, replace(frame, body=adds)))
        if comes_back and all(each.buffer != buffer for each in backward(outside, frame, adds, others)):
            return True
    return False


def _parted(block: ir.Block, buffer: ir.Buffer) -> tuple[ir.Block, ir.Block]:
    """Two skeletons of the block: where it adds to the buffer, and where it does anything else with it."""
    elsewhere = ir.Buffer("", buffer.dtype)

    def is_add(node: ir.Expr | ir.Stmt) -> TypeGuard[ir.Update]:
        return isinstance(node, ir.Update) and node.buffer == buffer and node.op == "add"

    def adds(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        if isinstance(node, ir.Load) and node.buffer == buffer:
            return ir.Load(elsewhere)
        return node if is_add(node) or not isinstance(node, ir.Store | ir.Update) else ()

    def others(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt:
        return replace(node, buffer=elsewhere, indices=()) if is_add(node) else node

    return transform(block, adds), transform(block, others)


def fold_of(store: ir.Store) -> Fold | None:
    """The store as a fold of its own cell. The terms have the dtype of the arithmetic, which may be wider."""
    fold = _fold(store.value, ir.Load(store.buffer, store.indices))
    # Once the first term is in, the later ones would see the buffer changed.
    return None if fold is None or store.buffer in touched(fold.terms[1:] + store.indices) else fold


def _fold(value: ir.Expr, load: ir.Load) -> Fold | None:
    if isinstance(value, ir.Cast) and value.dtype is load.dtype:
        value = value.value  # the store's own cast
        if isinstance(value, ir.Check) and value.dtype.is_integer:
            return (fold := _fold(value.value, load)) and replace(fold, check=value)
    cell = build.cast(load, value.dtype)
    return _chain(value, cell) or _extremum(value, cell) or _choice(value, load)


def _choice(value: ir.Expr, load: ir.Load) -> Fold | None:
    """A choice between two folds is a fold of the chosen term. An arm that keeps the cell folds in the identity."""
    if not isinstance(value, ir.Select) or load.buffer in touched(value.condition):
        return None
    arms, cell = (value.then, value.otherwise), build.cast(load, value.dtype)
    folds = {arm: fold for arm in arms if (fold := _fold(arm, load)) and len(fold.terms) == 1 and not fold.check}
    ops, dtypes = {fold.op for fold in folds.values()}, {fold.dtype for fold in folds.values()}
    if len(ops) != 1 or any(arm != cell and arm not in folds for arm in arms):
        return None
    if len(dtypes) > 1 and not (load.dtype.is_half and dtypes == {FLOAT32, FLOAT64}):
        return None
    op, dtype = ops.pop(), max(dtypes, key=lambda each: each.size)
    terms = (folds[arm].terms[0] if arm in folds else build.identity(op, dtype) for arm in arms)
    then, otherwise = (build.cast(term, dtype) for term in terms)
    return Fold(op, (replace(value, then=then, otherwise=otherwise),))


def _chain(value: ir.Expr, cell: ir.Expr) -> Fold | None:
    if not isinstance(value, ir.Op) or not (value.name == "sub" or OPERATORS[value.name].identity):
        return None
    left, right = value.args
    op, splits = value.name, [(left, right), (right, left)]
    if op == "sub":
        op, splits = "add", [(left, build.op("neg", right))]
    elif op in ("lesser", "greater"):  # a NaN on the left stays, and one on the right is skipped
        splits = [(left, right)]
    for rest, term in splits:
        inner = Fold(op, ()) if rest == cell else _chain(rest, cell)
        if inner and inner.op == op:
            return Fold(op, (*inner.terms, term))
    return None


def _extremum(value: ir.Expr, cell: ir.Expr) -> Fold | None:
    match value:
        case ir.Select(ir.Op(name, (a, b)), then, otherwise) if name in MIRRORED and cell in (a, b):
            name, term = (name, a) if b == cell else (MIRRORED[name], b)
            rises = name in ("gt", "ge")
            if not value.dtype.is_float and {then, otherwise} == {term, cell}:
                return Fold("max" if rises == (then == term) else "min", (term,))
            if name in ("gt", "lt") and (then, otherwise) == (term, cell):
                return Fold("greater" if rises else "lesser", (term,))
    return None


def _block(block: ir.Block, counters: frozenset[ir.Var]) -> ir.Block:
    return tuple(new for stmt in block for new in _stmt(stmt, counters))


def _stmt(stmt: ir.Stmt, counters: frozenset[ir.Var]) -> ir.Block:
    match stmt:
        case ir.If(condition, (ir.Store(buffer, indices, value) as store,), ()):
            cell = ir.Load(buffer, indices)
            if fold := _extremum(ir.Select(condition, value, cell), cell):
                return fold.updates(buffer, indices, store)
        case ir.Store(buffer, (), ir.Select(condition, then, otherwise)) if otherwise == ir.Load(buffer):
            if fold_of(taken := replace(stmt, value=then)):
                return (ir.If(condition, _stmt(taken, counters), span=stmt.span),)
            if (fold := fold_of(stmt)) and fold.is_exact_in(buffer.dtype):
                return fold.updates(buffer, (), stmt)
        case ir.Store(buffer, indices) if fold := fold_of(stmt):
            # Several terms become several stores, which only pays if the loops come back to the cell.
            revisited = not counters <= {index for index in indices if isinstance(index, ir.Var)}
            if fold.is_exact_in(buffer.dtype) and (revisited or len(fold.terms) == 1):
                return fold.updates(buffer, indices, stmt)
    inner = counters | {stmt.var} if isinstance(stmt, ir.For) else counters
    return (map_blocks(stmt, lambda block: _block(block, inner)),)
