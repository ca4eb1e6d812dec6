"""Lists that change as the kernel runs. Each is a length, and a tensor for each column of its items."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, cast

from hybrid.frontends.element_types import ElementType, part_of, promoted
from hybrid.frontends.script import complexes, empty_lists, tensors, unions, views
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar, ScalarType, union
from hybrid.frontends.script.storage import Way
from hybrid.frontends.script.values import (
    Complex,
    Counted,
    Elementwise,
    Growing,
    Indices,
    Items,
    Refusal,
    Static,
    Value,
    View,
    current,
    describe,
    is_list,
    kind_of,
    like,
    nested,
    same,
    within_limit,
)
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT64, INT64, DType
from hybrid.transforms.passes.simplify import simplify_expr

_FAULT = ir.Fault(IndexError, "index {0} is out of range for a list of length {1}")
_NAME_IT = "Assign the list to a variable where it is made."
_INEXACT = ir.Fault(OverflowError, "an integer is too large to be kept in a list of floats", "Make it a float.")
_LONGEST = 2**48


@dataclass(frozen=True)
class _Column:
    """What has been put in one place of a list's items."""

    types: frozenset[tuple[ElementType, bool]]  # each with whether it is weak
    shape: Indices = ()

    @property
    def dtype(self) -> ElementType:
        return reduce(promoted, sorted((dtype for dtype, _ in self.types), key=lambda dtype: (-dtype.size, str(dtype))))

    @property
    def is_mixed(self) -> bool:
        return len(self.types) > 1 and not self.shape and isinstance(self.dtype, DType)

    @property
    def kinds(self) -> tuple[ScalarType, ...]:
        return union(ScalarType(part_of(dtype), weak) for dtype, weak in self.types)


@dataclass(frozen=True)
class Form:
    """What one round has learnt of a list, for the next to allocate."""

    columns: tuple[_Column, ...] = ()
    kind: type | None = None  # of the items, if they are sequences


def named(context: Context, place: Hashable, value: Value) -> Value:
    """A new list that is being given its first name, or put inside something, in the way that it has to be kept."""
    if not (isinstance(value, Items) and is_list(value) and value.identity and value.identity.site is None):
        return value
    site = context.frame.number(place)
    value.identity.site, value.identity.region = site, context.writer.region
    if not (value.identity.dtype or site in context.storage.ways):
        return value
    if any(getattr(each, "identity", None) is value.identity for each in context.other_values("")):
        raise Refusal("this list is changed as the kernel runs, but is also inside something else", _NAME_IT)
    return new_list(context, site, value, value.identity.dtype)


def require_growing(context: Context, items: Value) -> Growing:
    """One that was taken to be fixed is translated again."""
    if isinstance(items, Growing):
        return items
    if isinstance(items, Items) and items.identity and items.identity.site is not None:
        context.storage.require(items.identity.site, Way.GROWING)
    remedy = "Make a copy of it with `list(...)`, give that a name, and change it."
    raise Refusal(f"{describe(items)} cannot be changed, unless the kernel has made it and given it a name", remedy)


def changed_now(context: Context, items: Value, change: Callable[..., Any], *args: Any) -> Value | None:
    """Applies a method of Python's lists while compiling, if no run-time branch or loop has begun since its making."""
    if not (isinstance(items, Items) and items.identity and items.identity.region is context.writer.region):
        return None
    plain = list(cast(Items, current(items)))
    try:
        result = change(plain, *args)
    except (IndexError, ValueError):
        return None
    items.identity.latest = cast(Items, within_limit(same(items, plain)))
    return Static(None) if result is None else result


def new_list(context: Context, number: int, items: tuple[Value, ...], dtype: ElementType | None) -> Growing:
    writer, storage = context.writer, context.storage
    most, form = storage.learnt(("room", number)), storage.learnt(("form", number), Form())
    room = context.new_capacity() if most is None else simplify_expr(build.op("max", most, build.ONE), context.ranges)
    columns = _allocated(context, form, room)
    length = writer.scalar("length", INT64)
    writer.note_data(length)
    writer.emit(ir.Store(length, (), build.ZERO))
    storage.learn(("room", number), build.ZERO)
    storage.learn(("form", number), Form((_Column(frozenset([(dtype, False)])),) if dtype else ()))
    result = Growing(number, columns, length, room, context.integers.depth, dtype)
    for each in items:
        append(context, result, each)
    return result


def note_filled(context: Context, items: Growing) -> None:
    """Every iteration so far has appended an item. Unless it changes again, its length is then no matter of data."""
    count = context.storage.latest(("room", items.number))
    context.storage.learn(("length", items.number), count and simplify_expr(count, context.ranges))


def length_of(context: Context, items: Growing) -> ir.Expr:
    return context.storage.learnt(("length", items.number)) or _length_so_far(context, items)


def _length_so_far(context: Context, items: Growing) -> ir.Expr:
    context.integers.note(items.length, (0, _LONGEST), 0)
    length = context.writer.keep(ir.Load(items.length))
    context.writer.note_room([length], [items.room])
    return length


def append(context: Context, items: Growing, item: Value) -> Value:
    item, storage, key = context.writer.freeze(current(item)), context.storage, ("room", items.number)
    so_far, times = storage.latest(key), context.integers.iterations(items.depth)
    storage.learn(key, linear.add(so_far, times) if so_far and times else None)
    storage.learn(("length", items.number), None)
    position = _length_so_far(context, items)
    if context.is_capacity(items.room):
        context.require_room(linear.add(position, 1), items.room)
    _put(context, items, ir.Check(position, (build.ZERO, items.room), _FAULT, span=context.span), item)
    context.writer.emit(ir.Store(items.length, (), linear.add(position, 1), span=context.span))
    return Static(None)


def truncate(context: Context, items: Growing, length: Value) -> Value:
    context.storage.learn(("length", items.number), None)
    context.writer.emit(ir.Store(items.length, (), context.integer(length, "a length"), span=context.span))
    return Static(None)


def _position(context: Context, items: Growing, key: Value | slice) -> ir.Expr:
    if isinstance(key, slice):
        raise Refusal("a slice of a list cannot be assigned", "Assign its items in a loop.")
    position = tensors.checked_index(context, key, length_of(context, items), _FAULT)
    return context.writer.keep(ir.Check(position, (build.ZERO, items.room), _FAULT, span=context.span))


def assign(context: Context, items: Growing, key: Value | slice, item: Value) -> None:
    item = context.writer.freeze(item)
    _put(context, items, _position(context, items, key), item)


def _put(context: Context, items: Growing, position: ir.Expr, item: Value) -> None:
    if items.dtype:
        item = complexes.converted(context, context.number(item), items.dtype)
    if isinstance(item, Items) and item.identity:
        item.identity.region = None  # this is a copy, so a later change to the list must be refused
    parts, kind = (item, kind_of(item)) if isinstance(item, tuple) else ((item,), None)
    before: Form = context.storage.latest(("form", items.number)) or Form()
    found = [_column_for(context, part) for part in parts]
    if before.columns:
        if (before.kind, [each.shape for each in before.columns]) != (kind, [c.shape for c in found]):
            problem = "the items of a list that changes as the kernel runs must all have one shape"
            raise Refusal(problem, "Join them as you go with `extend`, or pad them to one length.")
        found = [replace(new, types=old.types | new.types) for old, new in zip(before.columns, found, strict=True)]
    context.storage.learn(("form", items.number), Form(tuple(found), kind))
    with context.sharing.unseen():
        for (column, values, kinds), part in zip(_columns(context, items), parts, strict=False):
            if not _column_for(context, part).types <= column.types or len(column.shape) != len(
                getattr(part, "shape", ())
            ):
                continue  # this round is not the last
            tensors.store(context, tensors.part_at(values, (position,)), part)
            if kinds and isinstance(part, Scalar):
                for when, each in part.members:
                    if column.dtype.is_float and not (each.dtype.is_float or each.type.is_exact_in(FLOAT64)):
                        is_small = build.op("lt", build.op("abs", each.to(FLOAT64)), ir.Const(2.0**53, FLOAT64))
                        context.writer.emit(
                            ir.Assert(build.select(when, is_small, build.TRUE), _INEXACT, span=context.span)
                        )
                numbers = [
                    (when, column.kinds.index(ScalarType(each.type.dtype, each.weak))) for when, each in part.members
                ]
                tag = unions.among([(when, build.const(number, DType.INT8)) for when, number in numbers])
                tensors.store(context, tensors.part_at(kinds, (position,)), Scalar(tag))
    for part in parts:
        if isinstance(part, View):
            context.sharing.copied_for_good(part.buffer)


def _columns(context: Context, items: Growing) -> Iterator[tuple[_Column, View, View | None]]:
    """Each with its values, and for numbers of several types, which each has."""
    columns = _form(context, items).columns
    kinds = iter(items.columns[len(columns) :])
    return (
        (each, values, next(kinds) if each.is_mixed else None)
        for each, values in zip(columns, items.columns, strict=False)
    )


def _column_for(context: Context, part: Value) -> _Column:
    if isinstance(part, View | Elementwise) and all(map(context.is_size, part.shape)):
        return _Column(frozenset([(tensors.dtype_of(context, part), False)]), part.shape)
    if isinstance(part, Complex):
        return _Column(frozenset([(part.dtype, part.weak)]))
    if isinstance(part, Scalar):
        return _Column(frozenset((each.dtype, each.weak) for each in part.types))
    problem = f"a list that changes as the kernel runs cannot hold {describe(part)}"
    problem += " whose length depends on data" * isinstance(part, View | Elementwise)
    raise Refusal(problem, "Keep numbers in it, or tuples of numbers, or tensors of one shape.")


def item(context: Context, items: Growing, key: Value | slice) -> Value:
    at, items = (_position(context, items, key),), _with_columns(context, items)
    parts = [
        _read(context, column, tensors.part_at(values, at), kinds and tensors.part_at(kinds, at))
        for column, values, kinds in _columns(context, items)
    ]
    context.storage.is_guessing |= not parts
    kind = _form(context, items).kind
    return Items.of(kind, parts, is_captured=True) if kind else parts[0] if parts else Scalar.of(False)


def _read(context: Context, column: _Column, place: View, kind: View | None) -> Value:
    if (
        len(column.types) > 1
        and kind is None
        and any(not weak and dtype is not column.dtype for dtype, weak in column.types)
    ):
        raise Refusal("the items of this list differ in dtype", "Cast them to one, or read `np.array(...)` of it.")
    if column.shape:
        return views.standing_for(context, tensors.copy(context, place, place.dtype), ())
    number = context.kept_number(place)
    if kind is None:
        is_weak = all(weak for _, weak in column.types)
        return complexes.converted(context, number, column.dtype, weak=True) if is_weak else number
    tag, kinds = context.kept(kind).expr, [each.kind for each in column.kinds]

    def load(form: unions.Form, _: bool) -> ir.Expr:
        if isinstance(form, unions.Flag):
            return build.op("eq", tag, build.const(kinds.index(form.kind), DType.INT8))
        return context.scalar(number).to(form)

    return unions.from_parts(column.kinds, load)


def _form(context: Context, items: Growing) -> Form:
    key = "form", items.number
    form: Form = context.storage.learnt(key) if items.columns else context.storage.latest(key)
    return form


def _with_columns(context: Context, items: Growing) -> Growing:
    """The first round has allocated none, and reads from stand-ins that have the form so far."""
    form = _form(context, items)
    if items.columns or not form.columns:
        return items
    context.storage.assume(("form", items.number), form)
    return replace(items, columns=_allocated(context, form, items.room))


def _allocated(context: Context, form: Form, room: ir.Expr) -> tuple[View, ...]:
    kinds: list[tuple[Indices, ElementType]] = [(each.shape, each.dtype) for each in form.columns]
    kinds += [((), DType.INT8) for each in form.columns if each.is_mixed]
    return tuple(tensors.uninitialised(context, (room, *shape), dtype) for shape, dtype in kinds)


def for_numpy(context: Context, value: Value) -> Value:
    """As an operand of one of NumPy's functions."""
    if isinstance(value, Counted) and not value.once:
        return tensors.from_range(context, value)
    if isinstance(value, tuple) and any(isinstance(each, Growing) for each in nested(value)):
        return like(value, (for_numpy(context, each) for each in value))
    return as_array(context, value) if isinstance(value, Growing) else value


def columns_of(context: Context, items: Growing) -> tuple[list[View], type | None]:
    """The part of each that is in use, and the kind of sequence that an item is, if any."""
    length, items = length_of(context, items), _with_columns(context, items)
    used = [
        View.corner(each.buffer, (length, *each.shape[1:]), each.is_complex) for _, each, _ in _columns(context, items)
    ]
    return used, _form(context, items).kind


def as_array(context: Context, items: Growing, if_empty: DType = FLOAT64) -> View:
    """A copy, as `np.array` makes."""
    used, kind = columns_of(context, items)
    if not used or used[0].shape[0] == build.ZERO:
        return tensors.new_tensor(context, (build.ZERO,), if_empty)
    length = used[0].shape[0]
    if not kind:
        return empty_lists.note(context, tensors.copy(context, used[0], used[0].dtype), if_empty)
    shape, dtype = (length, ir.Const(len(used)), *used[0].shape[1:]), reduce(promoted, (each.dtype for each in used))
    array = tensors.new_tensor(context, shape, dtype)
    for number, column in enumerate(used):
        tensors.store(context, tensors.index(context, array, [slice(None), Scalar.of(number)]), column)
    return empty_lists.note(context, array, if_empty)
