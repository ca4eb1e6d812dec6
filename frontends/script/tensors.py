"""Making, indexing and assigning tensors. Every index is checked here; a later pass removes the checks it can prove."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.errors import ShapeError
from hybrid.frontends.checks import index_fault
from hybrid.frontends.element_types import ComplexType, ElementType, part_of, promoted
from hybrid.frontends.limits import DEEPEST_LOOP
from hybrid.frontends.script import complexes, unboxing, values
from hybrid.frontends.script.compaction import Source
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import (
    PAIR,
    Complex,
    Counted,
    Elementwise,
    Indices,
    Numeric,
    Refusal,
    Static,
    Stretch,
    Value,
    View,
    describe,
)
from hybrid.frontends.script.writer import identifier
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT64, INT64
from hybrid.ir.printer import show
from hybrid.ir.traversal import accesses, touched
from hybrid.transforms.passes.simplify import simplify_expr

_NEW_AXIS = Static(None)


def new_tensor(context: Context, shape: Indices, dtype: ElementType, room: Indices | None = None) -> View:
    """Zeros."""
    tensor = unfilled(context, shape, dtype, room)
    if tensor.is_whole and not tensor.is_complex:
        context.writer.emit(*build.fill(tensor.buffer, build.const(0, tensor.buffer.dtype), context.writer.names))
    else:
        store(context, tensor, Scalar.of(0))
    return tensor


def unfilled(context: Context, shape: Indices, dtype: ElementType, room: Indices | None = None) -> View:
    """Where the shape depends on data, it is part of a tensor that has `room` for any."""
    writer = context.writer
    shape = shape if room is None or room == shape else tuple(map(writer.keep, shape))
    extents = tuple(map(context.room_for, context.shape(tuple(map(Scalar, room or shape)))))
    is_known = all(map(context.is_size, shape))
    extents = extents if is_known else context.affordable(shape, extents)
    flat = context.flat_room(shape, extents)
    whole = uninitialised(context, flat or extents, dtype)
    if is_known and shape in (room, whole.shape):
        return whole
    writer.note_room(shape := tuple(map(writer.keep, shape)), extents)
    if flat:
        return View.packed(whole.buffer, shape, extents, whole.is_complex)
    return View.corner(whole.buffer, shape, whole.is_complex)


def uninitialised(context: Context, extents: Indices, dtype: ElementType) -> View:
    require_shape(context, extents)
    if dtype.size * math.prod(max(context.ranges.interval(extent)[0], 1) for extent in extents) > LARGEST_TENSOR:
        raise ShapeError(f"the shape {spelled(extents)} is too large", context.span, "Use a smaller one.")
    name, is_complex = context.writer.names.fresh(identifier(context.tensor_name)), isinstance(dtype, ComplexType)
    buffer = ir.Buffer(name, part_of(dtype), extents + PAIR * is_complex)
    context.writer.allocate(buffer, context.span)
    return View.whole(buffer, is_complex)


def part_at(tensor: View, at: Indices) -> View:
    """Of a tensor that is no view, at leading indices that are known to be in range."""
    return replace(tensor, axes=(*at, *tensor.axes[len(at) :]), order=tensor.order[len(at) :])


def for_each(context: Context, shape: Indices, translate: Callable[[Indices], object], name: str = "at") -> None:
    """A loop nest around what `translate` emits."""
    context.writer.emit(*_nest(context, shape, translate, name))


def _nest(context: Context, shape: Indices, translate: Callable[[Indices], object], name: str) -> ir.Block:
    induction_vars = tuple(ir.Var(context.writer.names.fresh(f"{name}_{axis}")) for axis in range(len(shape)))
    with context.writer.nested() as body:
        translate(induction_vars)
    return build.nest(induction_vars, shape, body, context.span)


def require_shape(context: Context, extents: Indices) -> None:
    if len(extents) > DEEPEST_LOOP:
        raise ShapeError(f"a new tensor has over {DEEPEST_LOOP} axes", context.span, "Merge some of them.")
    if any(isinstance(extent, ir.Const) and extent.value < 0 for extent in extents):
        problem = f"the shape {spelled(extents)} has a negative extent"
        raise ShapeError(problem, context.span, "Check the shapes of the arguments.")


def from_items(context: Context, items: Value, dtype: ElementType | None = None) -> View:
    """A new tensor of a number, or of nested lists of numbers or of tensors."""
    if isinstance(items, Counted) and not items.once:
        return from_range(context, items)
    shape, leaves = list[int](), [items]
    while any(isinstance(leaf, tuple) for leaf in leaves):
        if not all(isinstance(leaf, tuple) for leaf in leaves):
            leaves = [from_items(context, leaf, dtype) if isinstance(leaf, tuple) else leaf for leaf in leaves]
            break
        rows = [leaf for leaf in leaves if isinstance(leaf, tuple)]
        if len({*map(len, rows)}) > 1:
            raise Refusal(
                "an array is made from lists of equal lengths", "Pad them, or join them with `np.concatenate`."
            )
        shape.append(len(rows[0]))
        leaves = [item for row in rows for item in row]
    if not all(isinstance(leaf, Scalar | Complex | View | Elementwise) for leaf in leaves):
        raise Refusal(f"an array cannot be made from {describe(items)}", "Give numbers or tensors, or lists of them.")
    parts = [context.writer.freeze(leaf, ()) if is_array(leaf) else context.kept_number(leaf) for leaf in leaves]
    shapes = [getattr(part, "shape", ()) for part in parts] or [()]
    for other in shapes[1:]:
        equal = (build.op("eq", *pair) for pair in zip(shapes[0], other, strict=False) if pair[0] != pair[1])
        if (same := build.all_of(equal)) == build.FALSE or len(other) != len(shapes[0]):
            raise ShapeError("an array is made from items of one shape", context.span, "Use `np.concatenate`.")
        if same != build.TRUE:
            context.require_shapes(same, "an array is made from items of one shape")
    kind = dtype or reduce(promoted, [dtype_of(context, part) for part in parts] or [FLOAT64])
    outer, first = tuple(map(ir.Const, shape)), parts[0] if parts else None
    room = room_of(context, first) if isinstance(first, View | Elementwise) else ()
    array = new_tensor(context, outer + shapes[0], kind, outer + room)
    for at, part in zip(np.ndindex(*shape), parts, strict=True):
        store(context, part_at(array, tuple(map(ir.Const, at))), part)
    return array


def from_range(context: Context, items: Counted) -> View:
    count = simplify_expr(build.op("max", linear.sub(items.stop, items.start), build.ZERO), context.ranges)
    array = new_tensor(context, context.shape(Scalar(count)), INT64)
    for_each(
        context, array.shape, lambda at: store(context, part_at(array, at), items.item(linear.add(items.start, at[0])))
    )
    return array


def index(context: Context, view: View, items: Sequence[Value | slice]) -> View:
    name, axes, order = view.buffer.name, list(view.axes), list[int | None]()
    remaining = zip(view.order, view.stretches, strict=True)
    for item in for_every_axis(view, items):
        if item == _NEW_AXIS:
            order.append(None)
            continue
        number, stretch = next(remaining)
        picked = _picked(context, stretch, item, index_fault(name, number or 0))
        order += [number] if isinstance(picked, Stretch) else []
        if number is not None:
            axes[number] = picked
        elif not isinstance(picked, Stretch):
            context.writer.keep(picked)  # for its fault
        elif picked != stretch:
            raise Refusal("an axis that `None` added cannot be sliced", "Slice the tensor first.")
    return replace(view, axes=tuple(axes), order=tuple(order))


def for_every_axis(view: View, items: Sequence[Value | slice]) -> list[Value | slice]:
    rank, ellipses = len(view.shape), [position for position, item in enumerate(items) if item == Static(...)]
    given = len(items) - len(ellipses) - items.count(_NEW_AXIS)
    if given > rank or len(ellipses) > 1:
        raise Refusal(
            f"`{view.buffer.name}` has rank {rank} here, but is given {given} {'index' if given == 1 else 'indices'}",
            "Use one index for each axis, or pass an argument of the rank that the kernel expects.",
        )
    split = ellipses[0] if ellipses else len(items)
    return [*items[:split], *[slice(None)] * (rank - given), *items[split + 1 :]]


def _picked(context: Context, axis: Stretch, item: Value | slice, fault: ir.Fault) -> ir.Expr | Stretch:
    if isinstance(item, slice):
        return _sliced(context, axis, item)
    if isinstance(item, Scalar) and item.dtype is BOOL and not context.storage.is_guessing:
        raise Refusal("a bool is not an index: NumPy takes it for a mask", "Cast it with int(...).")
    return axis.at(checked_index(context, item, axis.extent, fault))


def checked_index(context: Context, item: Value, extent: ir.Expr, fault: ir.Fault) -> ir.Expr:
    position = ir.Check(context.integer(item, "an index"), (linear.sub(0, extent), extent), fault, span=context.span)
    return build.op("wrap", position, extent)


def _sliced(context: Context, axis: Stretch, key: slice) -> Stretch:
    if key == slice(None):
        return axis
    step = 1 if key.step is None else context.constant(key.step, "a slice's step")
    if step == 0:
        raise Refusal("a slice's step cannot be zero", "Use another step.")
    first, last = (build.ZERO, axis.extent) if step > 0 else (linear.sub(axis.extent, 1), ir.Const(-1))
    low, high = (first, last) if step > 0 else (last, first)

    def bound(item: Value | None, default: ir.Expr) -> ir.Expr:
        if item is None or item == Static(None):
            return default
        wrapped = build.op("wrap", context.writer.keep(context.integer(item, "a slice's bound")), axis.extent)
        return build.op("min", build.op("max", wrapped, low), high)

    start, stop = bound(key.start, first), bound(key.stop, last)
    if not context.writer.arguments_behind(start):
        context.note_length(stop)
    length = linear.ceil_div(linear.sub(stop, start) if step > 0 else linear.sub(start, stop), abs(step))
    extent = simplify_expr(build.op("max", length, build.ZERO), context.ranges)
    context.writer.ragged |= {extent} if context.integers.depth and touched(extent) else set()
    return Stretch(axis.at(start), axis.step * step, extent)


def positions(context: Context, length: ir.Expr, key: slice) -> Counted:
    """Those that a slice picks."""
    stretch = _sliced(context, Stretch(build.ZERO, 1, length), key)
    return Counted(build.ZERO, context.writer.keep(stretch.extent), lambda n: Scalar(stretch.at(n), weak=True))


def is_array(value: object) -> bool:
    return isinstance(value, View | Elementwise) and bool(value.shape)


def as_array(context: Context, value: Value) -> View | Elementwise:
    if isinstance(value, View | Elementwise):
        return value
    array = from_items(context, value)
    context.sharing.unboxed[array.buffer] = unboxing.calls_behind(value)
    return array


def as_view(context: Context, value: Value) -> View:
    array = as_array(context, value)
    return array if isinstance(array, View) else context.writer.evaluate(array)


def dtype_of(context: Context, value: Value) -> ElementType:
    if not isinstance(value, Elementwise):
        return value.dtype if isinstance(value, View) else context.number(value).dtype
    with context.writer.nested():
        return value.at((build.ZERO,) * len(value.shape)).dtype


def copy(context: Context, array: Value, dtype: ElementType) -> View:
    if not isinstance(array, View | Elementwise):
        raise Refusal(f"cannot copy {describe(array)}", "Copy a tensor.")
    array = context.writer.freeze_view(array) if isinstance(array, View) else array
    target = unfilled(context, array.shape, dtype, room_of(context, array))
    store(context, target, as_truths(context, array) if dtype is BOOL else array)
    return target


def as_truths(context: Context, array: View | Elementwise) -> Value:
    is_complex = isinstance(dtype_of(context, array), ComplexType)
    return apply(context, lambda z: Scalar(context.truth(z)), [array]) if is_complex else array


def apply(context: Context, function: Callable[..., Numeric], operands: Sequence[Value]) -> Numeric | Elementwise:
    """A function of numbers, as a ufunc: lists are arrays, and it applies to each element of any array."""
    operands = [from_items(context, each) if isinstance(each, tuple) else each for each in operands]
    if any(map(is_array, operands)):
        return elementwise(context, function, operands)
    return function(*map(context.number, operands))


def elementwise(context: Context, function: Callable[..., Numeric], operands: Sequence[Value]) -> Elementwise:
    """A function of scalars, applied to operands that broadcast against one another."""
    operands = [context.writer.freeze(operand, before=()) for operand in operands]
    arrays = [operand for operand in operands if isinstance(operand, View | Elementwise)]
    axes = [list(zip(array.shape, room_of(context, array), strict=True)) for array in arrays]
    columns = [[each[axis] for each in axes if len(each) >= -axis] for axis in range(-max(map(len, axes)), 0)]
    shape, room = zip(*(_common_axis(context, column) for column in columns), strict=True)
    room = context.affordable(shape, room)
    readers = [reader(context, operand, shape) for operand in operands]
    reads = values.buffers_read(arrays)
    full = [array for array in arrays if len(array.shape) == len(shape) and build.ONE not in array.shape]
    layouts = {layout_of(context, array) for array in full}
    layout = layouts.pop() if len(layouts) == 1 else ()
    result = Elementwise(shape, lambda at: function(*(read(at) for read in readers)), room, reads, context.span, layout)
    compactions = context.writer.compactions
    sources = {array: compactions.source_of(array) for array in arrays if array.shape not in ((), (build.ONE,))}
    if len(masks := {source and source.mask for source in sources.values()}) == 1 and (mask := masks.pop()):
        wholes = {array: source.whole for array, source in sources.items() if source}
        operands = [wholes.get(each, each) if isinstance(each, View | Elementwise) else each for each in operands]
        compactions.note(result, Source(elementwise(context, function, operands), mask))
    return result


def _common_axis(context: Context, axes: Sequence[tuple[ir.Expr, ir.Expr]]) -> tuple[ir.Expr, ir.Expr]:
    """The extent that these broadcast to, and room for it. Any of them may turn out to be 1 as the kernel runs."""
    axes = [axis for axis in dict.fromkeys(axes) if axis[0] != build.ONE] or axes
    extent, room = axes[0]
    for other, other_room in axes[1:]:
        (low, high), (other_low, other_high) = map(context.integers.interval, (extent, other))
        if context.writer.are_equal(other, extent) or not low <= 1 <= high:
            continue
        if other_low > 1 or other_high < 1:
            extent, room = other, other_room
        elif other_high > 1 or other_low < 1:
            chosen = simplify_expr(build.select(build.op("eq", extent, build.ONE), other, extent), context.ranges)
            extent = context.writer.keep(chosen)
            either = build.op("max", room, other_room)
            room = extent if context.is_size(extent) else simplify_expr(either, context.ranges)
    return extent, room


def layout_of(context: Context, array: View | Elementwise) -> tuple[int, ...]:
    """Its axes as they lie in NumPy's memory, the outermost first."""
    if isinstance(array, Elementwise):
        return array.layout or tuple(range(len(array.shape)))
    if array.remap:
        return tuple(sorted(range(len(array.shape)), key=lambda axis: array.order[axis] or 0))
    buffer = array.buffer
    depths = [context.ranges.interval(build.op("abs", stride))[1] for stride in buffer.strides or ()]
    by_stride = sorted(range(len(buffer.shape)), key=lambda n: -depths[n] if depths else 0)
    order = context.writer.layouts.get(buffer) or by_stride
    return tuple(sorted(range(len(array.shape)), key=lambda axis: (None, *order).index(array.order[axis])))


def room_of(context: Context, array: View | Elementwise) -> tuple[ir.Expr, ...]:
    if isinstance(array, Elementwise):
        return array.room
    axes, whole = zip(array.order, array.shape, strict=True), array.remap.room if array.remap else array.buffer.shape
    return tuple(n if number is None or context.is_size(n) else whole[number] for number, n in axes)


def shape_of(context: Context, array: View | Elementwise) -> tuple[Scalar, ...]:
    """As a kernel sees it. A tensor that is made with one of these extents can have the same room."""
    if not all(map(context.is_size, shape := array.shape)):
        shape = tuple(map(context.writer.keep, shape))
        context.writer.note_room(shape, room_of(context, array))
    return tuple(Scalar(extent, weak=True) for extent in shape)


def reader(context: Context, value: Value, shape: Indices) -> Callable[[Indices], Numeric]:
    """What reads the value at each position in a shape."""
    array = context.writer.freeze(value, before=())
    if not isinstance(array, View | Elementwise) or not array.shape:
        number = context.kept_number(array)
        return lambda _: number
    span, own_positions = context.span, broadcasting(context, array.shape, shape)

    def read(positions: Indices) -> Numeric:
        if isinstance(array, Elementwise):
            return array.at(own_positions(positions))
        indices = array.indices(own_positions(positions))
        if array.remap is None:  # they are in range, but only a Check is trusted
            fault = out_of_range(array.buffer)
            indices = tuple(
                ir.Check(position, (build.ZERO, extent), fault, span=span) if isinstance(axis, Stretch) else position
                for axis, position, extent in zip(array.axes, indices, array.buffer.shape, strict=False)
            )
        return context.load(array, indices)

    return read


def out_of_range(buffer: ir.Buffer) -> ir.Fault:
    return ir.Fault(IndexError, f"index {{0}} is out of range for `{buffer.name}`", is_possible=False)


def broadcasting(context: Context, own_shape: Indices, shape: Indices) -> Callable[[Indices], Indices]:
    """What gives an array's own index for each position in a shape that it must broadcast to."""
    span = context.span
    problem = f"the shape {spelled(own_shape)} does not broadcast to {spelled(shape)}"
    if len(own_shape) > len(shape):
        raise ShapeError(problem, span, "Index the extra axes.")
    repeats = []
    for own, wanted in zip(own_shape, shape[len(shape) - len(own_shape) :], strict=True):
        same = build.TRUE if context.writer.are_equal(own, wanted) else build.op("eq", own, wanted)
        is_one = simplify_expr(build.op("eq", own, build.ONE), context.ranges)
        fits = simplify_expr(build.op("or", same, is_one), context.ranges)
        # Where it may be either, the test that a later pass can settle is the one for equal extents.
        repeat = is_one if isinstance(is_one, ir.Const) else simplify_expr(build.op("invert", same), context.ranges)
        repeat = build.FALSE if same == build.TRUE else repeat
        if fits == build.FALSE:
            raise ShapeError(problem, span, "Counting from the last axis, each extent must be the same or 1.")
        if fits != build.TRUE:
            context.require_shapes(fits, "the shapes do not broadcast")
        repeats.append(repeat)

    def own_positions(positions: Indices) -> Indices:
        own = positions[len(positions) - len(repeats) :]
        return tuple(build.select(repeat, build.ZERO, p) for repeat, p in zip(repeats, own, strict=True))

    return own_positions


def store(context: Context, target: View, value: Value, is_array: bool = False) -> None:
    """As in NumPy, an array is cast, and a number has to fit if it is one of Python's or the dtype is signed."""
    _store(context, target, value, is_array)
    note_write(context, target)


def note_write(context: Context, target: View) -> None:
    """It comes after the reads that the write's own value makes."""
    if target.remap and target.remap.read_only:
        raise target.remap.read_only
    unboxing.box(context.storage, context.sharing.unboxed.get(target.buffer, ()))
    context.sharing.writes.append((target.buffer, context.span))


def _store(context: Context, target: View, value: Value, is_array: bool) -> None:
    buffer, writer, span = target.buffer, context.writer, context.span
    if isinstance(value, Counted):
        value = from_range(context, value)
    if not (isinstance(value, tuple | View | Elementwise) or is_array or target.is_complex):
        stored = context.arithmetic.cast(context.scalar(value), buffer.dtype, span, is_checked=buffer.dtype.is_signed)
        value = Scalar(stored)
    if not target.shape:
        _store_element(context, target, target.indices(()), context.number(value))
        return
    target = writer.freeze_view(target)
    if isinstance(value, tuple) and len(target.shape) == 1 and target.shape[0] == ir.Const(len(value)):
        for position, item in enumerate([context.kept_number(item) for item in value]):
            store(context, target.element((ir.Const(position),)), item)
        return
    value = from_items(context, value, target.dtype) if isinstance(value, tuple) else value
    if not store_in_one_pass(context, target, value):  # NumPy finishes reading the right side before it writes
        read = reader(context, value, target.shape)
        whole = Elementwise(target.shape, read, room_of(context, target), frozenset([buffer]), span)
        store(context, target, writer.evaluate(whole))


def store_in_one_pass(context: Context, target: View, value: Value, mask: Value | None = None) -> bool:
    """Where any mask holds. It does nothing, and gives False, if an element is read that another place writes."""
    writer, own = context.writer, list[Indices]()
    read, is_chosen = reader(context, value, target.shape), mask and reader(context, mask, target.shape)

    def store_one(at: Indices) -> None:
        own.append(indices := target.indices(at))
        condition = context.truth(is_chosen(at)) if is_chosen else None
        with writer.nested() as body:
            _store_element(context, target, indices, read(at))
        writer.emit(*((ir.If(condition, tuple(body), span=context.span),) if condition else body))

    nest = _nest(
        context, tuple(map(writer.trips, target.shape, room_of(context, target))), store_one, target.buffer.name
    )
    place = tuple(map(_unchecked, own[0]))
    if any(tuple(map(_unchecked, each.indices[: len(place)])) != place for each in accesses(nest, target.buffer)):
        return False
    writer.emit(*nest)
    return True


def _store_element(context: Context, target: View, indices: Indices, number: Numeric) -> None:
    buffer, writer = target.buffer, context.writer
    if not target.is_complex:
        writer.emit(ir.Store(buffer, indices, context.scalar(number).to(buffer.dtype), span=context.span))
        return
    real, imag = (part.to(buffer.dtype) for part in complexes.as_complex(number).parts)
    indices = tuple(writer.keep(index) if accesses(index, buffer) else index for index in indices)
    # A sum of each part into itself is left as it is, and so is seen to be a reduction.
    if any(load.indices[-1] != build.ONE for load in accesses(imag, buffer)):
        real, imag = writer.keep(real), writer.keep(imag)
    for at, part in zip(values.places(indices, True), (real, imag), strict=True):
        writer.emit(ir.Store(buffer, at, part, span=context.span))


def _unchecked(position: ir.Expr) -> ir.Expr:
    return position.value if isinstance(position, ir.Check) else position


def spelled(shape: Indices) -> str:
    return f"({', '.join(map(show, shape))}{',' * (len(shape) == 1)})"
