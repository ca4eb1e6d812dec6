"""Views that rearrange, reshape or broadcast a tensor. None of them moves an element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hybrid.frontends.arrays import axes
from hybrid.frontends.script import tensors
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import Elementwise, Indices, Refusal, Remap, Stretch, Value, View, as_element
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.printer import show
from hybrid.ir.traversal import touched

_MAY_BE_A_COPY = Refusal(
    "this writes to a reshaped tensor, which NumPy makes a view or a copy, depending on how its source lies in memory",
    "Write to the source itself, or to a `.copy()` of the reshaped tensor.",
)
_READ_ONLY = Refusal("this view cannot be written in a kernel", "Write to its source, or to a `.copy()` of it.")
_BROADCAST = Refusal("a broadcast tensor cannot be written", "Write to a `.copy()` of it.")


@dataclass(frozen=True, repr=False)
class Symbol:
    """An integer that is known only as the kernel runs, as a `compile_time` function sees it."""

    expr: ir.Expr

    def __add__(self, other: Symbol | int) -> Symbol | int:
        return symbol_for(linear.add(self.expr, expr_of(other)))

    def __sub__(self, other: Symbol | int) -> Symbol | int:
        return symbol_for(linear.sub(self.expr, expr_of(other)))

    def __rsub__(self, other: int) -> Symbol | int:
        return Symbol(expr_of(other)) - self

    def __mul__(self, other: Symbol | int) -> Symbol | int:
        return symbol_for(linear.mul(self.expr, expr_of(other)))

    def __floordiv__(self, other: Symbol | int) -> Symbol | int:
        return self if other == 1 else symbol_for(build.op("floordiv", self.expr, expr_of(other)))

    def __mod__(self, other: Symbol | int) -> Symbol | int:
        return symbol_for(build.op("mod", self.expr, expr_of(other)))

    def __rfloordiv__(self, other: int) -> Symbol | int:
        return Symbol(expr_of(other)) // self

    def __rmod__(self, other: int) -> Symbol | int:
        return Symbol(expr_of(other)) % self

    def __repr__(self) -> str:
        return show(self.expr)

    __radd__, __rmul__ = __add__, __mul__


def symbol_for(expr: ir.Expr) -> Symbol | int:
    return int(expr.value) if isinstance(expr, ir.Const) else Symbol(expr)


def expr_of(number: Symbol | int) -> ir.Expr:
    return number.expr if isinstance(number, Symbol) else ir.Const(number)


def _on_symbols(function: Callable[..., Sequence[Any]], exprs: Indices, **settings: Any) -> Indices:
    return tuple(map(expr_of, function(tuple(map(symbol_for, exprs)), **settings)))


def rearranged(context: Context, array: View | Elementwise, order: axes.Order) -> View | Elementwise:
    rank = len(array.shape)
    if tuple(order) == tuple(range(rank)):
        return array
    if isinstance(array, Elementwise) and order:
        shape, room = (_on_symbols(axes.picked, each, order=order) for each in (array.shape, array.room))
        in_memory = (None, *tensors.layout_of(context, array))
        layout = tuple(sorted(range(len(order)), key=lambda axis: in_memory.index(order[axis])))
        read, unpicked = array.at, partial(_on_symbols, axes.unpicked, order=order, rank=rank)
        return replace(array, shape=shape, room=room, layout=layout, at=lambda at: read(unpicked(at)))
    view = tensors.as_view(context, array)
    dropped = {view.order[axis] for axis in range(rank) if axis not in order}
    own = (axis.start if isinstance(axis, Stretch) and n in dropped else axis for n, axis in enumerate(view.axes))
    return replace(view, axes=tuple(own), order=tuple(None if axis is None else view.order[axis] for axis in order))


def element(context: Context, array: Value, at: Indices) -> Value:
    """What some leading indices pick. They must be in range."""
    if isinstance(array, View) and len(at) == len(array.shape) and touched(array.shape):
        return tensors.reader(context, array, array.shape)(at)  # its room is an easier bound to prove
    if isinstance(array, View):
        view = tensors.index(context, array, [Scalar(position) for position in at])
        return view if view.shape else context.number(view)
    if not isinstance(array, Elementwise):
        return array
    read, count = array.at, len(at)
    if count == len(array.shape):
        return as_element(read(at))
    shape, room = array.shape[count:], array.room[count:]
    return replace(array, shape=shape, room=room, layout=(), at=lambda rest: read(at + rest))


def reshaped(
    context: Context, array: Value, shape: Indices, copies_if_strided: bool = False, is_view: bool = False
) -> View:
    """`np.reshape`, or with `copies_if_strided` `np.ravel`. Where NumPy may copy, what could tell is refused."""
    source = context.writer.freeze_view(tensors.as_view(context, array))
    under, own = (source.remap and source.remap.reshapes) or (source, None)
    is_whole_reshape = own is not None and replace(source, remap=None) == View.corner(
        source.buffer, own, source.is_complex
    )
    source = under if is_whole_reshape else source  # which spares dividing an index, and putting it together again
    old = tuple(map(symbol_for, source.shape))
    new = list(axes.completed_shape(old, tuple(map(symbol_for, shape))))
    if (size := math.prod(old)) != math.prod(new):
        context.require_shapes(build.op("eq", expr_of(size), expr_of(math.prod(new))), "the shapes differ in size")
    runs = axes.matching_runs(old, tuple(new))
    for before, after in runs if all(context.ranges.interval(extent)[0] > 0 for extent in source.shape) else ():
        if len(after) == 1:  # an extent that comes from the source lets the indices be proved in range for every size
            new[after[0]] = math.prod(axes.picked(old, before))
    is_dense = source.is_corner and source.shape[1:] == source.buffer.shape[1 : len(source.shape)]
    is_plain = is_dense and source.buffer in context.writer.row_major
    is_split = not copies_if_strided and all(len(before) < 2 for before, _ in runs)
    is_view |= is_plain or (is_split and not is_whole_reshape) or isinstance(array, Elementwise)
    note_read: Callable[[], None] = (lambda: None) if is_view else context.sharing.perhaps_copied(source.buffer)
    locate = axes.reshaping(old, tuple(new))

    def positions(at: Indices) -> Indices:
        note_read()
        return _on_symbols(locate, at)

    extents = tuple(map(expr_of, new))
    is_flat = len(extents) == 1 and not context.is_size(extents[0])
    room = (linear.product(tensors.room_of(context, source)),) if is_flat else extents
    view = _remapped(context, source, extents, room, positions, None if is_view else _MAY_BE_A_COPY)
    assert view.remap
    return replace(view, remap=replace(view.remap, reshapes=(source, extents))) if is_plain else view


def broadcast(context: Context, array: Value, shape: Indices) -> View:
    tensors.require_shape(context, shape)
    source = context.writer.freeze_view(tensors.as_view(context, array))
    return _remapped(context, source, shape, shape, tensors.broadcasting(context, source.shape, shape), _BROADCAST)


def remapped(context: Context, array: Value, shape: Indices, positions: Callable[[Indices], Indices]) -> View:
    source = context.writer.freeze_view(tensors.as_view(context, array))
    return _remapped(context, source, shape, shape, positions, _READ_ONLY)


def strides(context: Context, view: View) -> Indices:
    """In elements."""
    buffer, writer = view.buffer, context.writer
    if (
        view.remap
        or buffer.strides
        or (buffer in writer.tensors and not (buffer in writer.row_major and view.is_whole))
    ):
        raise Refusal("how this tensor lies in NumPy's memory is not known here", "Use `sliding_window_view`.")
    extents = buffer.shape[: len(view.axes)]
    dense = (build.ZERO if axis is None else linear.product(extents[axis + 1 :]) for axis in view.order)
    return tuple(linear.mul(step, stretch.step) for step, stretch in zip(dense, view.stretches, strict=True))


def strided(context: Context, array: Value, shape: Indices, in_bytes: Indices) -> View:
    """`as_strided`, as a read-only view. It may reach any of the tensor that its operand is a view of."""
    view = context.writer.freeze_view(tensors.as_view(context, array))
    strides(context, view)  # for its refusal
    whole, size = View.whole(view.buffer, view.is_complex), ir.Const(view.dtype.size)
    are_whole = build.all_of(build.op("eq", build.op("mod", each, size), build.ZERO) for each in in_bytes)
    context.require_shapes(are_whole, "a stride is not a whole number of elements")
    steps = [context.writer.keep(build.op("floordiv", each, size)) for each in in_bytes]
    firsts = zip(view.indices((build.ZERO,) * len(view.shape)), strides(context, whole), strict=True)
    start = linear.add(*(linear.mul(*pair) for pair in firsts), 0)
    flat = reshaped(context, whole, (ir.Const(-1),), is_view=True)
    return remapped(context, flat, shape, lambda at: (linear.add(start, *map(linear.mul, at, steps)),))


def standing_for(context: Context, copy: Value, original: Value) -> View:
    source = tensors.as_view(context, copy)
    note_read = context.sharing.perhaps_copied(original.buffer) if isinstance(original, View) else lambda: None

    def positions(at: Indices) -> Indices:
        note_read()
        return at

    return _remapped(context, source, source.shape, tensors.room_of(context, source), positions, _READ_ONLY)


def _remapped(
    context: Context,
    source: View,
    shape: Indices,
    room: Indices,
    positions: Callable[[Indices], Indices],
    read_only: Refusal | None,
) -> View:
    span, fault = context.span, tensors.out_of_range(source.buffer)

    def locate(at: Indices) -> Indices:
        own = zip(positions(at), source.shape, strict=True)
        return source.indices(tuple(ir.Check(p, (build.ZERO, extent), fault, span=span) for p, extent in own))

    remap = Remap(
        tuple(map(context.room_for, room)), locate, read_only or (source.remap.read_only if source.remap else None)
    )
    return replace(View.corner(source.buffer, shape, source.is_complex), remap=remap)
