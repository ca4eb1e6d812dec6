"""Indexing by masks and by arrays of integers. As in NumPy, a read is a copy, and the last write to an element wins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hybrid.frontends.arrays import selection
from hybrid.frontends.arrays.axes import are_adjacent
from hybrid.frontends.script import empty_lists, lists, tensors, views
from hybrid.frontends.script.compaction import Source
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import (
    Counted,
    Elementwise,
    Growing,
    Indices,
    Numeric,
    Refusal,
    Static,
    Value,
    View,
    buffers_read,
)
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.printer import show
from hybrid.ir.traversal import written
from hybrid.transforms.passes.simplify import simplify_expr

Array = View | Elementwise
Keys = Sequence[Value | slice]


@dataclass(frozen=True)
class Masked:
    """The elements of a view at which a mask of its leading axes holds."""

    view: View
    mask: Array


@dataclass(frozen=True)
class Picked:
    """The elements of a view that some index arrays name."""

    view: View
    shape: Indices
    room: Indices
    at: Callable[[Indices], View]
    arrays: Sequence[Array]


Place = View | Masked | Picked


def place_of(context: Context, view: View, keys: Keys, is_written: bool = False) -> Place:
    """What `view[keys]` stands for, on either side of an assignment."""
    keys = [_as_key(context, key) for key in keys]
    if not any(map(tensors.is_array, keys)):
        return tensors.index(context, view, keys)
    view = context.writer.freeze_view(view)
    rest = [key for key in keys[1:] if key not in (slice(None), Static(...))]
    if isinstance(mask := keys[0], Array) and is_mask(context, mask) and not rest:
        tensors.for_every_axis(view, [*[slice(None)] * len(mask.shape), *keys[1:]])
        _require_shape(context, mask, view.shape[: len(mask.shape)])
        return Masked(view, context.writer.freeze_view(mask) if isinstance(mask, View) else mask)
    if is_written:
        keys = [_apart(context, key, view) if isinstance(key, Array) and key.shape else key for key in keys]
    return _picked(context, view, keys)


def _as_key(context: Context, key: Value | slice) -> Value | slice:
    if isinstance(key, Static) and isinstance(key.value, slice):
        return key.value
    if isinstance(key, Growing):
        key = lists.as_array(context, key, INT64)
    if isinstance(key, View):
        empty_lists.require_items(context, key)
    return tensors.from_items(context, key, None if key else INT64) if isinstance(key, tuple | Counted) else key


def is_mask(context: Context, key: Value | slice) -> bool:
    return isinstance(key, Array) and bool(key.shape) and tensors.dtype_of(context, key) is BOOL


def _require_shape(context: Context, mask: Array, shape: Indices) -> None:
    for own, wanted in zip(mask.shape, shape, strict=True):
        if not context.writer.are_equal(own, wanted):
            if (same := simplify_expr(build.op("eq", own, wanted), context.ranges)) == build.FALSE:
                problem = f"a mask of length {show(own)} indexes an axis of length {show(wanted)}"
                raise Refusal(problem, "Give the mask the shape of the axes that it indexes.")
            fault = ir.Fault(IndexError, "a mask differs in length from the axis that it indexes")
            context.writer.emit(ir.Assert(same, fault, span=context.span))


def _picked(context: Context, view: View, keys: Keys) -> Picked:
    spelled: list[Value | slice] = []
    masks: dict[int, Array] = {}  # by the number of the first index array that each became
    for key in keys:
        if isinstance(key, Array) and is_mask(context, key):
            masks[sum(map(tensors.is_array, spelled))] = key
            positions = context.inline(selection.nonzero, [key]) if key.shape[1:] else (_positions(context, key),)
            assert isinstance(positions, tuple)
            spelled += positions
        else:
            spelled.append(key)
    items = tensors.for_every_axis(view, spelled)
    base = tensors.index(context, view, [slice(None) if tensors.is_array(item) else item for item in items])
    base = context.writer.freeze_view(base)
    kept = [item for item in items if isinstance(item, slice | Static) or tensors.is_array(item)]
    arrays = {axis: item for axis, item in enumerate(kept) if isinstance(item, Array)}
    for number, mask in masks.items():
        _require_shape(context, mask, tuple(base.shape[axis] for axis in [*arrays][number:][: len(mask.shape)]))
    if not all(tensors.dtype_of(context, array).is_integer for array in arrays.values()):
        raise Refusal("an array that is an index must hold integers or bools", "Convert it with `astype`.")
    together = tensors.elementwise(context, lambda *numbers: numbers[0], [*arrays.values()])
    readers = {axis: tensors.reader(context, array, together.shape) for axis, array in arrays.items()}
    places = [place for place, key in enumerate(spelled) if not isinstance(key, slice | Static)]
    first = min(arrays) if are_adjacent(places) else 0
    others, last = [axis for axis in range(len(kept)) if axis not in arrays], first + len(together.shape)
    span = context.span

    def arranged(own: Indices, theirs: Indices) -> Indices:
        return *(own[axis] for axis in others[:first]), *theirs, *(own[axis] for axis in others[first:])

    def element(at: Indices) -> View:
        plain = (Scalar(position) for position in at[:first] + at[last:])
        with context.back_at(span):
            index = [readers[axis](at[first:last]) if axis in arrays else next(plain) for axis in range(len(kept))]
            return tensors.index(context, base, index)

    room = arranged(tensors.room_of(context, base), together.room)
    return Picked(base, arranged(base.shape, together.shape), room, element, [*arrays.values()])


def _positions(context: Context, mask: Array) -> View:
    """Those in its flat form. A mask that picks from several tensors is searched once, and gives them one length."""
    if isinstance(mask, View) and mask in context.positions and not context.is_deferred:
        positions, region, mark = context.positions[mask]
        since = context.writer.since(mark)
        if region is context.writer.region and since is not None and mask.buffer not in written(since):
            return positions
    with context.writer.compactions.droppable():
        positions = tensors.as_view(context, context.inline(selection.flatnonzero, [mask]))
    if isinstance(mask, View):
        context.positions[mask] = positions, context.writer.region, context.writer.block[-1]
    return positions


def _gathered(context: Context, view: View, positions: View) -> Elementwise:
    """`view[positions]`, for a vector of them that are in range."""
    shape = *positions.shape, *view.shape[1:]
    room = *tensors.room_of(context, positions), *tensors.room_of(context, view)[1:]
    position, element = (tensors.reader(context, each, each.shape) for each in (positions, view))

    def at(index: Indices) -> Numeric:
        return element((context.scalar(position(index[:1])).expr, *index[1:]))

    return Elementwise(shape, at, room, buffers_read([view, positions]), context.span)


def read(context: Context, place: Place) -> Value:
    """A copy. An array of rank 0 indexes as a number does, but NumPy copies what it picks."""
    if isinstance(place, Masked):
        rank, view, mask = len(place.mask.shape), place.view, place.mask
        if isinstance(mask, Elementwise) and context.writer.can_fault(mask):
            mask = context.writer.evaluate(mask)  # its search may be dropped, but not its faults
        if rank > 1:
            shape = (linear.product(view.shape[:rank]), *view.shape[rank:])
            view = views.reshaped(context, view, shape, is_view=True)
        picked = _gathered(context, context.writer.freeze_view(view), _positions(context, mask))
        if len(picked.shape) == 1:
            context.writer.compactions.note(picked, Source(place.view, mask))
        return picked
    if isinstance(place, View):
        return tensors.copy(context, place, place.dtype)
    reads = buffers_read([place.view, *place.arrays])
    return Elementwise(place.shape, lambda at: context.number(place.at(at)), place.room, reads, context.span)


def store(context: Context, place: Place, value: Value) -> None:
    if isinstance(place, View):
        tensors.store(context, place, value)
        return
    value = tensors.from_items(context, value) if isinstance(value, tuple | Counted) else value
    if isinstance(value, Scalar) and not place.view.is_complex:  # one of Python's has to fit
        value = Scalar(context.arithmetic.cast(value, place.view.buffer.dtype, context.span))
    value = _apart(context, value, place.view)
    if isinstance(place, Masked):
        if not isinstance(value, Array) or len(value.shape) <= len(place.view.shape) - len(place.mask.shape):
            store_where(context, place, value)
            return
        place = _picked(context, place.view, [place.mask])
    picked, read = place, tensors.reader(context, value, place.shape)
    trips = tuple(map(context.writer.trips, picked.shape, picked.room))
    tensors.for_each(context, trips, lambda at: tensors.store(context, picked.at(at), read(at), is_array=True))


def _apart(context: Context, value: Value, target: View) -> Value:
    """NumPy finishes reading before it writes."""
    if not (isinstance(value, Array) and value.shape):
        return context.kept_number(value)
    if target.buffer not in buffers_read([value]):
        return value
    return tensors.copy(context, value, tensors.dtype_of(context, value))


def store_where(context: Context, place: Masked, value: Value) -> bool:
    """From a value that broadcasts to the whole view, and is read only where the mask holds.

    It does nothing, and gives False, if the value reads elements that other places overwrite.
    """
    view, rank = place.view, len(place.mask.shape)

    def attempt(mask: Array) -> bool:
        order = (*range(rank), *[None] * (len(view.shape) - rank))
        return tensors.store_in_one_pass(context, view, value, views.rearranged(context, mask, order))

    may_overlap = view.buffer in buffers_read([place.mask])
    if is_done := attempt(place.mask) or (may_overlap and attempt(tensors.copy(context, place.mask, BOOL))):
        tensors.note_write(context, view)
    return is_done
