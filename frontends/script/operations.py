"""Python's operators, indexing and attributes, on values of every kind."""

import ast
from collections.abc import Iterable, Mapping, Sequence

from hybrid.frontends.arrays.axes import exchange, permutation
from hybrid.frontends.arrays.catalogue import METHODS
from hybrid.frontends.guards.guard_set import MISSING
from hybrid.frontends.limits import LONGEST_TUPLE
from hybrid.frontends.script import generators, tensors, values, views
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.trees import OPERATOR_NAMES
from hybrid.frontends.script.values import Counted, Elementwise, Grid, Refusal, Static, Value, View, kind_of, like
from hybrid.frontends.signature import RandomKey
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.operators import OPERATORS, Rule


def operate(context: Context, name: str, operands: Sequence[Value], ufunc: bool = False) -> Value:
    span = context.span

    def apply(*scalars: Scalar) -> Scalar:
        return context.writer.bounded(context.arithmetic.apply(name, scalars, span, ufunc))

    if OPERATORS[name].rule is Rule.COMPARE:
        operands = [_as_compared_with(context, *pair) for pair in (operands, operands[::-1])]
    if ufunc or any(map(tensors.is_array, operands)):
        return tensors.apply(context, apply, operands)
    match name, operands:
        case "add", [tuple() as first, tuple() as second]:
            return values.within_limit(like(first, first + second))
        case "mul", [tuple() as items, Scalar() as count] | [Scalar() as count, tuple() as items]:
            times = min(context.constant(count, "a tuple's repeat count"), LONGEST_TUPLE + 1)
            return values.within_limit(like(items, items * times))
        case "eq" | "ne", [a, b] if not (isinstance(a, Scalar | View) and isinstance(b, Scalar | View)):
            same = _equal(context, a, b)
            return Scalar(same if name == "eq" else build.op("invert", same), weak=True)
    return apply(*map(context.scalar, operands))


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
    if type(op) not in OPERATOR_NAMES:
        raise Refusal("`is` does not work on numbers or tensors, and `in` works only on a tuple", "Compare them.")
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
    if tensors.is_array(value):
        view = tensors.as_view(context, value)
        count = context.constant(Scalar(view.shape[0]), "the length of a tensor that is unpacked")
        if count <= LONGEST_TUPLE:
            return [select(context, view, [Scalar.of(position)]) for position in range(count)]
    raise Refusal(
        f"cannot unpack {values.describe(value)}", "Index it, or pass an argument of the rank that is expected."
    )


def attribute(context: Context, owner: Value, name: str) -> Value:
    match owner, name:
        case View() | Elementwise(), "shape":
            return tuple(Scalar(extent, weak=True) for extent in owner.shape)
        case View() | Elementwise() | Scalar(), "ndim":
            return Scalar.of(0 if isinstance(owner, Scalar) else len(owner.shape))
        case View() | Elementwise(), "size":
            return Scalar(linear.product(owner.shape), weak=True)
        case Scalar(weak=False), "shape" | "size":
            return () if name == "shape" else Scalar.of(1)
        case View() | Elementwise() | Scalar(weak=False), "dtype":
            return Static(tensors.dtype_of(context, owner).numpy)
        case View() | Elementwise(), "T" | "mT":
            rank = len(owner.shape)
            return views.rearranged(context, owner, permutation(None, rank) if name == "T" else exchange(-1, -2, rank))
        case View(), _ if generators.is_raw_key(owner.dtype, owner.shape, name):
            return Static(generators.method_of(RandomKey(owner), name))
        case Static(RandomKey() as key), _:
            return Static(generators.method_of(key, name))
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
    if isinstance(owner, tuple) and hasattr(list, name):
        return "Lists are fixed while compiling. Allocate a tensor of the largest size, and keep a count."
    if isinstance(owner, tuple | Scalar) and name in ("shape", "size", "dtype", "ndim"):
        return "Pass an array: np.asarray(...) makes one of a list or a number."
    methods = ", ".join(METHODS)
    return f"Tensors have .shape, .dtype, .ndim, .size and .T, and can call {methods}. Write the rest as loops."


def select(context: Context, owner: Value, keys: Sequence[Value | slice]) -> Value:
    """What `owner[keys]` reads."""
    match owner, keys:
        case View() | Elementwise(), _:
            view = tensors.index(context, tensors.as_view(context, owner), keys)
            return view if view.shape or Static(...) in keys else context.scalar(view)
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
        return _look_up(context, [context.scalar(item) for item in items], key)
    position = context.constant(key, "the index of a tuple")
    if not -len(items) <= position < len(items):
        raise Refusal(
            f"there is no item {position}: the tuple or shape has {len(items)}",
            "Check the index, or pass an argument of the rank that the kernel expects.",
        )
    return items[position]


def _look_up(context: Context, numbers: list[Scalar], key: Value) -> Scalar:
    fault = ir.Fault(IndexError, "index {0} is out of range for a tuple of length {1}")
    position = context.writer.keep(tensors.checked_index(context, key, ir.Const(len(numbers)), fault))

    def between(low: int, high: int) -> Scalar:
        middle = (low + high) // 2
        if high - low == 1:
            return numbers[low]
        is_before = build.op("lt", position, ir.Const(middle))
        return context.arithmetic.choose(is_before, between(low, middle), between(middle, high))

    return between(0, len(numbers))
