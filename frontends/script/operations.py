"""Python's operators, indexing and attributes, on values of every kind."""

import ast
from collections.abc import Hashable, Iterable, Mapping, Sequence

from hybrid.frontends.arrays.axes import exchange, permutation
from hybrid.frontends.arrays.catalogue import DEFINITIONS, METHODS
from hybrid.frontends.arrays.lists import LIST_METHODS, contains, sliced
from hybrid.frontends.guards.guard_set import MISSING
from hybrid.frontends.limits import LONGEST_TUPLE
from hybrid.frontends.script import (
    complexes,
    empty_lists,
    generators,
    lists,
    selection,
    tensors,
    unboxing,
    values,
    views,
)
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.trees import OPERATOR_NAMES
from hybrid.frontends.script.values import (
    Complex,
    Counted,
    Elementwise,
    Grid,
    Growing,
    Numeric,
    Refusal,
    Static,
    Value,
    View,
    kind_of,
    like,
)
from hybrid.frontends.signature import RandomKey
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.operators import OPERATORS, Rule

_LONGEST_SEARCH = 64  # items, among which an index that is data picks by comparisons


def operate(context: Context, name: str, operands: Sequence[Value], ufunc: bool = False) -> Value:
    span = context.span

    def apply(*numbers: Numeric) -> Numeric:
        if len(scalars := [each for each in numbers if isinstance(each, Scalar)]) < len(numbers):
            return complexes.apply(context, name, numbers, ufunc)
        return context.writer.bounded(context.arithmetic.apply(name, scalars, span, ufunc))

    if OPERATORS[name].rule is Rule.COMPARE:
        operands = [_as_compared_with(context, *pair) for pair in (operands, operands[::-1])]
    if ufunc or any(map(tensors.is_array, operands)):
        operands = [lists.for_numpy(context, each) for each in operands]
        empty_lists.require_items(context, *operands)
        return tensors.apply(context, apply, operands)
    match name, operands:
        case "add", [tuple() as first, tuple() as second]:
            return values.within_limit(like(first, first + second))
        case "mul", [tuple() as items, Scalar() as count] | [Scalar() as count, tuple() as items]:
            times = min(context.constant(count, "a tuple's repeat count"), LONGEST_TUPLE + 1)
            return values.within_limit(like(items, items * times))
        case "eq" | "ne", [a, b] if not all(isinstance(each, Scalar | Complex | View) for each in (a, b)):
            same = _equal(context, a, b)
            return Scalar(same if name == "eq" else build.op("invert", same), weak=True)
    return apply(*map(context.number, operands))


def _as_compared_with(context: Context, value: Value, other: Value) -> Value:
    """A tensor of 16-bit floats is read as float32, where its 0.1 would not equal Python's unless that is rounded."""
    is_float = isinstance(value, Scalar) and value.weak and value.dtype.is_float
    if is_float and isinstance(other, View) and other.buffer.dtype.is_half:
        return context.arithmetic.convert(context.scalar(value), other.buffer.dtype, context.span)
    return value


def _all(context: Context, conditions: Iterable[Value]) -> ir.Expr:
    holds: ir.Expr = build.TRUE
    for condition in conditions:
        holds = context.writer.bounded(Scalar(build.op("and", holds, context.truth(condition)))).expr
    return holds


def _equal(context: Context, a: Value, b: Value) -> ir.Expr:
    if isinstance(a, Counted | Grid) or isinstance(b, Counted | Grid):
        raise Refusal("ranges cannot be compared", "Compare their bounds.")
    if any(isinstance(one, tuple) and isinstance(other, Scalar | View) for one, other in ((a, b), (b, a))):
        raise Refusal("a number cannot be compared with a tuple", "Use `in`, or compare it with one item.")
    if isinstance(a, tuple) and isinstance(b, tuple):
        if len(a) != len(b) or (kind_of(a) is list) != (kind_of(b) is list):
            return build.FALSE
        return _all(context, (operate(context, "eq", pair) for pair in zip(a, b, strict=True)))
    return build.TRUE if isinstance(a, Static) and isinstance(b, Static) and a.value == b.value else build.FALSE


def compare(context: Context, op: ast.cmpop, left: Value, right: Value) -> Value:
    has_identity = Static(None) in (left, right) or all(map(_has_identity, (left, right)))
    if isinstance(op, ast.Is | ast.IsNot) and has_identity:
        return Scalar.of((left == right) == isinstance(op, ast.Is))
    if isinstance(op, ast.In | ast.NotIn) and isinstance(right, tuple):
        left = context.writer.freeze(left) if len(right) != 1 else left
        absent = _all(context, (operate(context, "ne", [left, item]) for item in right))
        return Scalar(absent if isinstance(op, ast.NotIn) else build.op("invert", absent), weak=True)
    if isinstance(op, ast.In | ast.NotIn) and (isinstance(right, Growing | Counted) or tensors.is_array(right)):
        if tensors.is_array(right):
            found = context.truth(context.inline(METHODS["any"], [operate(context, "eq", [right, left])]))
        else:
            found = context.truth(context.inline(contains, [right, left]))
        return Scalar(found if isinstance(op, ast.In) else build.op("invert", found), weak=True)
    if type(op) not in OPERATOR_NAMES:
        raise Refusal("`is` does not work on numbers or tensors, and `in` needs a sequence", "Compare them with `==`.")
    return operate(context, OPERATOR_NAMES[type(op)], [left, right])


def _has_identity(value: Value) -> bool:
    return isinstance(value, Static) or value in (Scalar.of(True), Scalar.of(False))


def unpack(context: Context, value: Value) -> list[Value]:
    """The items of a tuple, or of a short range or tensor."""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, Counted):
        count = context.constant(Scalar(linear.sub(value.stop, value.start)), "the length of a range that is unpacked")
        if count <= LONGEST_TUPLE:
            return [value.item(linear.add(value.start, position)) for position in range(count)]
    if isinstance(value, Growing):
        count = context.constant(Scalar(lists.length_of(context, value)), "the length of a list that is unpacked")
        return [lists.item(context, value, Scalar.of(position)) for position in range(count)]
    if tensors.is_array(value):
        view = tensors.as_view(context, value)
        count = context.constant(Scalar(view.shape[0]), "the length of a tensor that is unpacked")
        if count <= LONGEST_TUPLE:
            return [select(context, view, [Scalar.of(position)]) for position in range(count)]
    raise Refusal(
        f"cannot unpack {values.describe(value)}", "Index it, or pass an argument of the rank that is expected."
    )


def attribute(context: Context, owner: Value, name: str) -> Value:
    if isinstance(owner, View) and name != "size" and (name != "shape" or empty_lists.has_rows(context, owner)):
        empty_lists.require_items(context, owner)
    match owner, name:
        case View() | Elementwise(), "shape":
            return tensors.shape_of(context, owner)
        case View() | Elementwise() | Scalar() | Complex(), "ndim":
            return Scalar.of(0 if isinstance(owner, Scalar | Complex) else len(owner.shape))
        case View() | Elementwise(), "size":
            return Scalar(linear.product([each.expr for each in tensors.shape_of(context, owner)]), weak=True)
        case Scalar(weak=False) | Complex(weak=False), "shape" | "size":
            return () if name == "shape" else Scalar.of(1)
        case View() | Elementwise() | Scalar(weak=False) | Complex(weak=False), "dtype":
            return Static(tensors.dtype_of(context, owner).numpy)
        case View() | Elementwise() | Scalar(weak=False) | Complex(weak=False), "itemsize":
            return Scalar.of(tensors.dtype_of(context, owner).size)
        case View(is_complex=True), "real" | "imag":
            return owner.part(name == "imag")
        case View() | Scalar(), "real":
            return owner
        case View() | Elementwise() | Scalar() | Complex(), "real" | "imag":
            return tensors.apply(context, lambda z: complexes.as_complex(z).parts[name == "imag"], [owner])
        case View() | Elementwise(), "T" | "mT":
            rank = len(owner.shape)
            return views.rearranged(context, owner, permutation(None, rank) if name == "T" else exchange(-1, -2, rank))
        case View(), _ if generators.is_raw_key(owner.dtype, owner.shape, name):
            return Static(generators.method_of(RandomKey(owner), name))
        case Static(RandomKey() as key), _:
            return Static(generators.method_of(key, name))
        case View(), "strides":
            return tuple(
                Scalar(linear.mul(each, owner.dtype.size), weak=True) for each in views.strides(context, owner)
            )
        case View() | Elementwise(), "nbytes":
            return Scalar(linear.mul(linear.product(owner.shape), tensors.dtype_of(context, owner).size), weak=True)
        case View() | Elementwise(), "flat":
            return views.reshaped(context, owner, (ir.Const(-1),), is_view=True)
        case Static(slice() as inner), "start" | "stop" | "step":
            return context.from_python(getattr(inner, name))
        case Static(inner), _:
            if (value := context.watch("getattr({0}, {1}, {2})", inner, name, MISSING)) is not MISSING:
                return context.from_python(value)
            if inner is None:
                raise Refusal(f"None has no attribute `{name}`", "Pass an array, or test for None first.")
            label = getattr(inner, "__name__", type(inner).__name__)
            raise Refusal(f"{label} has no attribute `{name}`", "Check the spelling.")
        case tuple(), _ if name in (fields := getattr(kind_of(owner), "_fields", ())):
            return owner[fields.index(name)]
    raise Refusal(f"{values.describe(owner)} has no attribute `{name}` in a kernel", _instead_of_attribute(owner, name))


def _instead_of_attribute(owner: Value, name: str) -> str:
    if values.is_list(owner) and hasattr(list, name):
        return f"A list has the methods {', '.join(LIST_METHODS)}. For others, take `np.array(...)` of it."
    if isinstance(owner, tuple | Scalar) and name in ("shape", "size", "dtype", "ndim"):
        return "Pass an array: np.asarray(...) makes one of a list or a number."
    methods = ", ".join(METHODS)
    return f"Tensors have .shape, .dtype, .ndim, .size and .T, and can call {methods}. Write the rest as loops."


def select(context: Context, owner: Value, keys: Sequence[Value | slice]) -> Value:
    """What `owner[keys]` reads."""
    match owner, keys:
        case View() | Elementwise(), _:
            place = selection.place_of(context, tensors.as_view(context, owner), keys)
            if isinstance(place, View) and not (place.shape or Static(...) in keys):
                return context.number(place)
            if isinstance(place, View) and not any(isinstance(key, View) for key in keys):
                unboxing.box(context.storage, unboxing.calls_behind(*keys))
                return place
            empty_lists.require_items(context, owner)
            return selection.read(context, place)
        case Growing(), [slice() as key]:
            return context.inline(sliced, [owner, tensors.positions(context, lists.length_of(context, owner), key)])
        case Growing(), [key]:
            return lists.item(context, owner, key)
        case Static(maker), _ if isinstance(maker, Hashable) and (maker, "getitem") in DEFINITIONS:
            given = [Static(key) if isinstance(key, slice) else key for key in keys]
            return context.inline(DEFINITIONS[maker, "getitem"], [given[0] if len(given) == 1 else tuple(given)])
        case tuple(), [Static(slice() as key)]:
            return select(context, owner, [key])
        case tuple(), [slice() as key] if not values.is_iterator(owner):
            parts = (key.start, key.stop, key.step)
            bounds = [None if part is None else context.constant(part, "a tuple's slice") for part in parts]
            if bounds[2] == 0:
                raise Refusal("a slice's step cannot be zero", "Use another step.")
            return like(owner, owner[slice(*bounds)]) if kind_of(owner) is list else owner[slice(*bounds)]
        case tuple(), [Scalar() | View() as key] if not values.is_iterator(owner):
            return _item(context, owner, key)
        case tuple(), [Scalar() as key, _, *_] if all(isinstance(row, tuple) for row in owner):  # as in TVM
            return select(context, select(context, owner, [key]), keys[1:])
        case Static(Mapping() as table), [Static() | Scalar() as key]:
            plain = key.value if isinstance(key, Static) else context.constant(key, "the key of a dict")
            return context.from_python(context.watch("{0}[{1}]", table, plain, key=(id(table), "item", repr(plain))))
    raise Refusal(
        f"{values.describe(owner)} cannot be indexed like this",
        "Index a tensor or a tuple, and pass arguments of the rank that the kernel expects.",
    )


def _item(context: Context, items: tuple[Value, ...], key: Value) -> Value:
    if items and context.scalar(key).constant is None and all(isinstance(item, Scalar) for item in items):
        if values.is_list(items) and len(items) > _LONGEST_SEARCH and getattr(items, "identity", None):
            lists.require_growing(context, items)
        return _look_up(context, [context.scalar(item) for item in items], key)
    position = context.constant(key, "the index of a tuple")
    if not -len(items) <= position < len(items):
        raise Refusal(
            f"there is no item {position}: the tuple or shape has {len(items)}",
            "Check the index, or pass an argument of the rank that the kernel expects.",
        )
    return items[position]


def position_in(context: Context, items: Sequence[Value], key: Value) -> ir.Expr:
    fault = ir.Fault(IndexError, "index {0} is out of range for a tuple of length {1}")
    return tensors.checked_index(context, key, ir.Const(len(items)), fault)


def _look_up(context: Context, numbers: list[Scalar], key: Value) -> Scalar:
    position = context.writer.keep(position_in(context, numbers, key))

    def between(low: int, high: int) -> Scalar:
        middle = (low + high) // 2
        if high - low == 1:
            return numbers[low]
        is_before = build.op("lt", position, ir.Const(middle))
        return context.arithmetic.choose(is_before, between(low, middle), between(middle, high))

    return between(0, len(numbers))
