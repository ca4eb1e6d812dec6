"""Making, indexing and assigning tensors. Every index is checked here; a later pass removes the checks it can prove."""

from collections.abc import Sequence

from hybrid.analysis.ranges import LARGEST_TENSOR
from hybrid.errors import ShapeError
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import Elementwise, Refusal, Static, Stretch, Value, View
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.printer import show
from hybrid.ir.traversal import accesses
from hybrid.passes.simplify import simplify_expr

_MOST_AXES = 32


def new_tensor(context: Context, name: str, shape: Value, dtype: DType) -> View:
    extents = tuple(context.size(item, "a shape") for item in (shape if isinstance(shape, tuple) else (shape,)))
    size = dtype.size
    for extent in extents:
        least = context.ranges.interval(extent)[0]
        if isinstance(extent, ir.Const) and least < 0:
            problem = f"the shape ({', '.join(map(show, extents))}) has a negative extent"
            raise ShapeError(problem, context.span, "Check the shapes of the arguments.")
        size *= max(least, 1)
    if size > LARGEST_TENSOR or len(extents) > _MOST_AXES:
        raise ShapeError(
            f"the shape ({', '.join(map(show, extents))}) is too large", context.span, "Use a smaller one."
        )
    buffer = ir.Buffer(context.writer.names.fresh(name), dtype, extents)
    zeros = build.fill(buffer, build.const(0, dtype), context.writer.names)
    context.writer.emit(ir.Allocate(buffer, span=context.span), *zeros)
    return View.whole(buffer)


def index(context: Context, view: View, items: Sequence[Value | slice]) -> View:
    rank, name = len(view.shape), view.buffer.name
    ellipses = [position for position, item in enumerate(items) if item == Static(...)]
    given = len(items) - len(ellipses)
    if given > rank or len(ellipses) > 1:
        raise Refusal(
            f"`{name}` has rank {rank} here, but is given {given} {'index' if given == 1 else 'indices'}",
            "Use one index for each axis, or pass an argument of the rank that the kernel expects.",
        )
    split = ellipses[0] if ellipses else len(items)
    remaining = iter([*items[:split], *[slice(None)] * (rank - given), *items[split + 1 :]])
    axes: list[ir.Expr | Stretch] = []
    for number, axis in enumerate(view.axes):
        if not isinstance(axis, Stretch):
            axes.append(axis)
        elif isinstance(item := next(remaining), slice):
            axes.append(_sliced(context, axis, item))
        else:
            fault = ir.Fault(IndexError, f"index {{0}} is out of range for axis {number} of `{name}`, of length {{1}}")
            axes.append(axis.at(checked_index(context, item, axis.extent, fault)))
    return View(view.buffer, tuple(axes))


def checked_index(context: Context, item: Value, extent: ir.Expr, fault: ir.Fault) -> ir.Expr:
    position = ir.Check(context.integer(item, "an index"), (linear.sub(0, extent), extent), fault, span=context.span)
    return build.op("wrap", position, extent)


def _sliced(context: Context, axis: Stretch, part: slice) -> Stretch:
    if part == slice(None):
        return axis
    step = 1 if part.step is None else context.constant(part.step, "a slice's step")
    if step == 0:
        raise Refusal("a slice's step cannot be zero", "Use another step.")
    first, last = (build.ZERO, axis.extent) if step > 0 else (linear.sub(axis.extent, 1), ir.Const(-1))
    low, high = (first, last) if step > 0 else (last, first)

    def bound(item: Value | None, default: ir.Expr) -> ir.Expr:
        if item is None or item == Static(None):
            return default
        wrapped = build.op("wrap", context.writer.keep(context.integer(item, "a slice's bound")), axis.extent)
        return build.op("min", build.op("max", wrapped, low), high)

    start, stop = bound(part.start, first), bound(part.stop, last)
    length = linear.ceil_div(linear.sub(stop, start) if step > 0 else linear.sub(start, stop), abs(step))
    extent = simplify_expr(build.op("max", length, build.ZERO), context.ranges)
    return Stretch(axis.at(start), axis.step * step, extent)


def is_array(value: Value) -> bool:
    return isinstance(value, View | Elementwise) and bool(value.shape)


def broadcast(context: Context, values: Sequence[Value], shape: tuple[ir.Expr, ...] | None = None) -> list[Elementwise]:
    """The values as arrays of one shape: the one given, or the one that they broadcast to."""
    shapes = [value.shape for value in values if isinstance(value, View | Elementwise)]
    if shape is None:
        columns = [[each[axis] for each in shapes if len(each) >= -axis] for axis in range(-max(map(len, shapes)), 0)]
        shape = tuple(next((extent for extent in column if extent != build.ONE), build.ONE) for column in columns)
    return [_stretched(context, value, shape) for value in values]


def _stretched(context: Context, value: Value, shape: tuple[ir.Expr, ...]) -> Elementwise:
    if not isinstance(value, View | Elementwise):
        number = context.scalar(context.writer.freeze(value))
        return Elementwise(shape, lambda _: number)
    array = context.writer.freeze(value)
    assert isinstance(array, View | Elementwise)
    problem = f"the shape ({', '.join(map(show, value.shape))}) does not broadcast to ({', '.join(map(show, shape))})"
    if len(array.shape) > len(shape):
        raise ShapeError(problem, context.span, "Index the extra axes.")
    repeats = []
    for own, wanted in zip(array.shape, shape[len(shape) - len(array.shape) :], strict=True):
        repeat = build.FALSE if own == wanted else simplify_expr(build.op("eq", own, build.ONE), context.ranges)
        fits = simplify_expr(build.op("or", build.op("eq", own, wanted), repeat), context.ranges)
        if fits == build.FALSE:
            raise ShapeError(problem, context.span, "Make the slices the same length.")
        context.writer.emit(ir.Assert(fits, ir.Fault(ValueError, "the shapes do not broadcast"), span=context.span))
        repeats.append(repeat)

    def at(positions: tuple[ir.Expr, ...]) -> Scalar:
        own = positions[len(positions) - len(repeats) :]
        kept = tuple(build.select(repeat, build.ZERO, p) for repeat, p in zip(repeats, own, strict=True))
        if isinstance(array, Elementwise):
            return array.at(kept)
        # The Assert above makes these safe, but only a Check is trusted.
        fault = ir.Fault(IndexError, f"index {{0}} is out of range for `{array.buffer.name}`")
        cell = zip(array.cell(kept), array.buffer.shape, strict=True)
        return context.load(
            array.buffer, tuple(ir.Check(i, (build.ZERO, n), fault, span=context.span) for i, n in cell)
        )

    return Elementwise(shape, at)


def store(context: Context, target: View, value: Value) -> None:
    buffer, writer = target.buffer, context.writer
    if not target.shape:
        writer.emit(ir.Store(buffer, target.cell(()), context.scalar(value).to(buffer.dtype), span=context.span))
        return
    frozen = writer.freeze(target)
    assert isinstance(frozen, View)
    (source,) = broadcast(context, [value], frozen.shape)
    counters = tuple(ir.Var(writer.names.fresh(f"{buffer.name}_{axis}")) for axis in range(len(frozen.shape)))
    cell, element = frozen.cell(counters), source.at(counters).to(buffer.dtype)
    copy = build.nest(counters, frozen.shape, [ir.Store(buffer, cell, element, span=context.span)], context.span)
    same_cell = all(tuple(map(_unchecked, load.indices)) == cell for load in accesses(element, buffer))
    if same_cell:
        writer.emit(*copy)
        return
    # NumPy finishes reading the right side before it writes.
    before = ir.Buffer(writer.names.fresh(f"{buffer.name}_new"), buffer.dtype, buffer.shape)
    again = tuple(ir.Var(writer.names.fresh(counter.name)) for counter in counters)
    moved = ir.Store(buffer, frozen.cell(again), ir.Load(before, frozen.cell(again)), span=context.span)
    writer.emit(
        ir.Allocate(before), *build.nest(counters, frozen.shape, [ir.Store(before, cell, element)], context.span)
    )
    writer.emit(*build.nest(again, frozen.shape, [moved], context.span))


def _unchecked(position: ir.Expr) -> ir.Expr:
    return position.value if isinstance(position, ir.Check) else position
