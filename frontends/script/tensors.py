"""Making, indexing and assigning tensors. Every index is checked here; a later pass removes the checks it can prove."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.errors import ShapeError
from hybrid.frontends.checks import index_fault
from hybrid.frontends.limits import DEEPEST_LOOP
from hybrid.frontends.script import values
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import Elementwise, Indices, Refusal, Static, Stretch, Value, View, describe
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, DType, promote
from hybrid.ir.printer import show
from hybrid.ir.traversal import accesses
from hybrid.transforms.passes.simplify import simplify_expr

_NEW_AXIS = Static(None)


def new_tensor(context: Context, shape: Indices, dtype: DType, room: Indices | None = None) -> View:
    """Zeros. Where the shape depends on data, they are a corner of a tensor that has `room` for any."""
    writer = context.writer
    extents = tuple(map(context.room_for, context.shape(tuple(map(Scalar, room or shape)))))
    require_shape(context, extents)
    if dtype.size * math.prod(max(context.ranges.interval(extent)[0], 1) for extent in extents) > LARGEST_TENSOR:
        raise ShapeError(f"the shape {spelled(extents)} is too large", context.span, "Use a smaller one.")
    buffer = ir.Buffer(writer.names.fresh(context.tensor_name.replace(" ", "_")), dtype, extents)
    writer.allocate(buffer, context.span)
    if shape in (room, extents) and all(map(context.is_size, shape)):
        writer.emit(*build.fill(buffer, build.const(0, dtype), writer.names))
        return View.whole(buffer)
    corner = View.corner(buffer, tuple(map(writer.keep, shape)))
    writer.note_room(corner.shape, extents)
    store(context, corner, Scalar.of(0))
    return corner


def require_shape(context: Context, extents: Indices) -> None:
    if len(extents) > DEEPEST_LOOP:
        raise ShapeError(f"a new tensor has over {DEEPEST_LOOP} axes", context.span, "Merge some of them.")
    if any(isinstance(extent, ir.Const) and extent.value < 0 for extent in extents):
        problem = f"the shape {spelled(extents)} has a negative extent"
        raise ShapeError(problem, context.span, "Check the shapes of the arguments.")


def from_items(context: Context, items: Value, dtype: DType | None = None) -> View:
    """A new tensor of a number, or of nested lists of them."""
    shape, leaves = list[int](), [items]
    while (rows := [leaf for leaf in leaves if isinstance(leaf, tuple)]) == leaves and len({*map(len, rows)}) == 1:
        shape.append(len(rows[0]))
        leaves = [item for row in rows for item in row]
    if not leaves or not all(isinstance(leaf, Scalar | View) and not is_array(leaf) for leaf in leaves):
        raise Refusal("an array is made from numbers, in lists of equal lengths", "Use `np.stack`, or store the parts.")
    numbers = [context.kept(leaf) for leaf in leaves]
    kind = dtype or reduce(promote, (number.dtype for number in numbers))
    array = new_tensor(context, tuple(map(ir.Const, shape)), kind)
    for at, number in zip(np.ndindex(*shape), numbers, strict=True):
        store(context, View(array.buffer, tuple(map(ir.Const, at)), ()), number)
    return array


def index(context: Context, view: View, items: Sequence[Value | slice]) -> View:
    name, axes, order = view.buffer.name, list(view.axes), list[int | None]()
    remaining = zip(view.order, view.stretches, strict=True)
    for item in _for_every_axis(view, items):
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


def _for_every_axis(view: View, items: Sequence[Value | slice]) -> list[Value | slice]:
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
    if is_array(item) and dtype_of(context, item) is BOOL:
        raise Refusal("a mask cannot index a tensor in a kernel", "Use `np.where`, or a loop with an `if`.")
    if isinstance(item, tuple) or is_array(item):
        raise Refusal(f"{describe(item)} cannot index one axis", "Loop over it, or give one tuple for all axes.")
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
    length = linear.ceil_div(linear.sub(stop, start) if step > 0 else linear.sub(start, stop), abs(step))
    extent = simplify_expr(build.op("max", length, build.ZERO), context.ranges)
    return Stretch(axis.at(start), axis.step * step, extent)


def is_array(value: Value) -> bool:
    return isinstance(value, View | Elementwise) and bool(value.shape)


def as_array(context: Context, value: Value) -> View | Elementwise:
    return value if isinstance(value, View | Elementwise) else from_items(context, value)


def as_view(context: Context, value: Value) -> View:
    array = as_array(context, value)
    return array if isinstance(array, View) else context.writer.evaluate(array)


def dtype_of(context: Context, value: Value) -> DType:
    if not isinstance(value, Elementwise):
        return value.buffer.dtype if isinstance(value, View) else context.scalar(value).dtype
    with context.writer.nested():
        return value.at((build.ZERO,) * len(value.shape)).dtype


def copy(context: Context, array: Value, dtype: DType) -> View:
    if not isinstance(array, View | Elementwise):
        raise Refusal(f"cannot copy {describe(array)}", "Copy a tensor.")
    array = context.writer.freeze_view(array) if isinstance(array, View) else array
    target = new_tensor(context, array.shape, dtype, room_of(context, array))
    store(context, target, array)
    return target


def apply(context: Context, function: Callable[..., Scalar], operands: Sequence[Value]) -> Scalar | Elementwise:
    """A function of numbers, as a ufunc: lists are arrays, and it applies to each element of any array."""
    operands = [from_items(context, each) if isinstance(each, tuple) else each for each in operands]
    if any(map(is_array, operands)):
        return elementwise(context, function, operands)
    return function(*map(context.scalar, operands))


def elementwise(context: Context, function: Callable[..., Scalar], operands: Sequence[Value]) -> Elementwise:
    """A function of scalars, applied to operands that broadcast against one another."""
    operands = [context.writer.freeze(operand, before=()) for operand in operands]
    arrays = [operand for operand in operands if isinstance(operand, View | Elementwise)]
    axes = [list(zip(array.shape, room_of(context, array), strict=True)) for array in arrays]
    columns = [[each[axis] for each in axes if len(each) >= -axis] for axis in range(-max(map(len, axes)), 0)]
    shape, room = zip(*(_common_axis(context, column) for column in columns), strict=True)
    readers = [_broadcast(context, operand, shape) for operand in operands]
    reads = values.buffers_read(arrays)
    full = [array for array in arrays if len(array.shape) == len(shape) and build.ONE not in array.shape]
    layouts = {layout_of(context, array) for array in full}
    layout = layouts.pop() if len(layouts) == 1 else ()
    return Elementwise(shape, lambda at: function(*(read(at) for read in readers)), room, reads, context.span, layout)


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


def _broadcast(context: Context, value: Value, shape: Indices) -> Callable[[Indices], Scalar]:
    """What reads the value at each position in a shape."""
    array = context.writer.freeze(value, before=())
    if not isinstance(array, View | Elementwise) or not array.shape:
        number = context.kept(array)
        return lambda _: number
    span, own_positions = context.span, broadcasting(context, array.shape, shape)

    def read(positions: Indices) -> Scalar:
        if isinstance(array, Elementwise):
            return array.at(own_positions(positions))
        indices = array.indices(own_positions(positions))
        if array.remap is None:  # they are in range, but only a Check is trusted
            fault = out_of_range(array.buffer)
            indices = tuple(
                ir.Check(position, (build.ZERO, extent), fault, span=span) if isinstance(axis, Stretch) else position
                for axis, position, extent in zip(array.axes, indices, array.buffer.shape, strict=True)
            )
        return context.arithmetic.value(ir.Load(array.buffer, indices, span=context.span))

    return read


def out_of_range(buffer: ir.Buffer) -> ir.Fault:
    return ir.Fault(IndexError, f"index {{0}} is out of range for `{buffer.name}`")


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
    if target.remap and target.remap.read_only:
        raise target.remap.read_only
    _store(context, target, value, is_array)
    context.sharing.writes.append((target.buffer, context.span))


def _store(context: Context, target: View, value: Value, is_array: bool) -> None:
    buffer, writer, span = target.buffer, context.writer, context.span
    if not isinstance(value, tuple | View | Elementwise) and not is_array:
        stored = context.arithmetic.cast(context.scalar(value), buffer.dtype, span, is_checked=buffer.dtype.is_signed)
        value = Scalar(stored)
    if not target.shape:
        writer.emit(ir.Store(buffer, target.indices(()), context.scalar(value).to(buffer.dtype), span=span))
        return
    target = writer.freeze_view(target)
    if isinstance(value, tuple) and len(target.shape) == 1 and target.shape[0] == ir.Const(len(value)):
        for position, item in enumerate([writer.freeze(context.scalar(item)) for item in value]):
            store(context, View(buffer, target.indices((ir.Const(position),)), ()), item)
        return
    read = _broadcast(context, value, target.shape)
    induction_vars = tuple(ir.Var(writer.names.fresh(f"{buffer.name}_{axis}")) for axis in range(len(target.shape)))
    indices = target.indices(induction_vars)
    with writer.nested() as steps:
        element = read(induction_vars).to(buffer.dtype)
    loads = accesses([*steps, element], buffer)
    if all(tuple(map(_unchecked, load.indices)) == tuple(map(_unchecked, indices)) for load in loads):
        writer.emit(
            *build.nest(induction_vars, target.shape, [*steps, ir.Store(buffer, indices, element, span=span)], span)
        )
        return
    # NumPy finishes reading the right side before it writes.
    whole = Elementwise(target.shape, read, room_of(context, target), frozenset([buffer]), span)
    store(context, target, writer.evaluate(whole))


def _unchecked(position: ir.Expr) -> ir.Expr:
    return position.value if isinstance(position, ir.Check) else position


def spelled(shape: Indices) -> str:
    return f"({', '.join(map(show, shape))}{',' * (len(shape) == 1)})"
