"""Translates expressions. Most give a value and no statements; an inlined call is what can give both."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

from hybrid.frontends.script import tensors
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar, join
from hybrid.frontends.script.source import literal_number
from hybrid.frontends.script.syntax import OPERATOR_NAMES, unsupported
from hybrid.frontends.script.values import Elementwise, Refusal, Static, Value, View, describe
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.traversal import may_fault, touched

Call = Callable[[ast.Call, Value, list[Value], dict[str, Value]], Value]


def operate(context: Context, name: str, operands: Sequence[Value]) -> Value:
    if any(map(tensors.is_array, operands)):
        arrays, span = tensors.broadcast(context, operands), context.span
        return Elementwise(arrays[0].shape, lambda at: context.arithmetic.apply(name, [a.at(at) for a in arrays], span))
    match name, operands:
        case "add", [tuple() as first, tuple() as second]:
            return first + second
        case "mul", [tuple() as items, Scalar() as count] | [Scalar() as count, tuple() as items]:
            return items * min(context.constant(count, "a tuple's repeat count"), 10_000)
        case "eq" | "ne", [a, b] if not (isinstance(a, Scalar | View) and isinstance(b, Scalar | View)):
            same = _equal(context, a, b)
            return Scalar(same if name == "eq" else build.op("invert", same), weak=True)
    return context.arithmetic.apply(name, [context.scalar(operand) for operand in operands], context.span)


def _equal(context: Context, a: Value, b: Value) -> ir.Expr:
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return build.all_of(context.truth(operate(context, "eq", pair)) for pair in zip(a, b, strict=True))
    return build.TRUE if isinstance(a, Static) and isinstance(b, Static) and a.value == b.value else build.FALSE


class Expressions:
    def __init__(self, context: Context, call: Call) -> None:
        self._context, self._call = context, call

    def value(self, node: ast.expr) -> Value:
        with self._context.at(node):
            number = literal_number(node)
            return self._translate(node) if number is None else Scalar.of(number)

    def truth(self, node: ast.expr) -> ir.Expr:
        with self._context.at(node):
            if isinstance(node, ast.BoolOp):
                return self._context.truth(self._boolean(node, node.values, as_truth=True))
            return self._context.truth(self.value(node))

    def in_order(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """Left to right: a value is pinned down before a later one's statements can change what it reads."""
        writer = self._context.writer
        values: list[Value] = []
        for node in nodes:
            with writer.nested() as statements:
                value = self.value(node.value if isinstance(node, ast.Starred) else node)
            if statements:
                values = [writer.freeze(earlier) for earlier in values]
                writer.emit(*statements)
            if isinstance(node, ast.Starred) and not isinstance(value, tuple):
                raise Refusal(f"cannot unpack {describe(value)}", "Use `*` on a tuple.")
            values += value if isinstance(node, ast.Starred) and isinstance(value, tuple) else [value]
        return values

    def _translate(self, node: ast.expr) -> Value:
        context = self._context
        match node:
            case ast.Constant(constant) if not isinstance(constant, complex | bytes):
                return context.from_python(constant)
            case ast.Name(name):
                function = context.frame.function
                if name in function.local_names:
                    return context.frame.read(node)
                return context.from_python(context.captures.name(function.source.function, name, function.local_names))
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._strictly(value) for value in self.in_order(items))
            case ast.BinOp(left, op, right):
                if type(op) not in OPERATOR_NAMES:
                    raise unsupported(op)
                return operate(context, OPERATOR_NAMES[type(op)], self.in_order([left, right]))
            case ast.UnaryOp(ast.Not(), operand):
                return Scalar(build.op("invert", self.truth(operand)), weak=True)
            case ast.UnaryOp(op, operand):
                value = self.value(operand)
                return value if isinstance(op, ast.UAdd) else operate(context, OPERATOR_NAMES[type(op)], [value])
            case ast.BoolOp(_, operands):
                return self._boolean(node, operands, as_truth=False)
            case ast.Compare(left, ops, [right, *more]):
                first, second = self.in_order([left, right])
                return self._comparison(first, second, ops, more)
            case ast.IfExp(test, body, orelse):
                return self._choice(self.truth(test), lambda: self.value(body), lambda: self.value(orelse))
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name)
            case ast.Subscript():
                selected = self._select(*self.subscript(node))
                return context.scalar(selected) if isinstance(selected, View) and not selected.shape else selected
            case ast.Call(callee, args, keywords) if all(keyword.arg for keyword in keywords):
                function_value, *values = self.in_order([callee, *args, *(keyword.value for keyword in keywords)])
                split = len(values) - len(keywords)
                named = {str(keyword.arg): value for keyword, value in zip(keywords, values[split:], strict=True)}
                return self._call(node, function_value, values[:split], named)
        raise unsupported(node)

    def _strictly(self, value: Value) -> Value:
        """An item of a tuple may never be used, but it must still fault."""
        return self._context.writer.freeze(value) if isinstance(value, Scalar) and may_fault(value.expr) else value

    def _choice(self, condition: ir.Expr, *arms: Callable[[], Value]) -> Value:
        context, writer = self._context, self._context.writer
        if isinstance(condition, ir.Const):
            return arms[not condition.value]()
        blocks, values = [], []
        for arm in arms:
            with writer.nested() as block:
                values.append(context.scalar(arm()))
            blocks.append(block)
        if not any(blocks):
            return context.arithmetic.choose(condition, *values)
        type_ = join(*(value.type for value in values))
        chosen = writer.scalar("chosen", type_.dtype)
        then, otherwise = ((*b, ir.Store(chosen, (), v.to(type_.dtype))) for b, v in zip(blocks, values, strict=True))
        writer.emit(ir.If(condition, then, otherwise, span=context.span))
        return Scalar(ir.Load(chosen), type_.weak)

    def _boolean(self, node: ast.BoolOp, operands: Sequence[ast.expr], as_truth: bool) -> Value:
        first = Scalar(self.truth(operands[0]), weak=True) if as_truth else self.value(operands[0])
        if len(operands) == 1:
            return first
        return self._short_circuit(
            first, isinstance(node.op, ast.And), lambda: self._boolean(node, operands[1:], as_truth)
        )

    def _short_circuit(self, first: Value, is_and: bool, rest: Callable[[], Value]) -> Value:
        decided: Value
        if isinstance(first, Scalar) and first.dtype is BOOL:
            condition, decided = first.expr, Scalar(ir.Const(not is_and, BOOL), first.weak)
        else:
            decided = self._context.writer.freeze(first)
            condition = self._context.truth(decided)
        arms = (rest, lambda: decided)
        return self._choice(condition, *(arms if is_and else reversed(arms)))

    def _comparison(self, left: Value, right: Value, ops: Sequence[ast.cmpop], more: Sequence[ast.expr]) -> Value:
        if not more:
            return self._compare(ops[0], left, right)

        def rest() -> Value:
            return self._comparison(right, self.value(more[0]), ops[1:], more[1:])

        if (
            isinstance(right, Scalar)
            and touched(right.expr)
            and any(isinstance(n, ast.Call) for m in more for n in ast.walk(m))
        ):
            left, right = self._context.writer.freeze(left), self._context.writer.freeze(right)
        return self._short_circuit(self._compare(ops[0], left, right), True, rest)

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Value:
        context = self._context
        if isinstance(op, ast.Is | ast.IsNot) and Static(None) in (left, right):
            return Scalar.of((left == right) == isinstance(op, ast.Is))
        if isinstance(op, ast.In | ast.NotIn) and isinstance(right, tuple):
            absent = build.all_of(context.truth(operate(context, "ne", [left, item])) for item in right)
            return Scalar(absent if isinstance(op, ast.NotIn) else build.op("invert", absent), weak=True)
        if type(op) not in OPERATOR_NAMES:
            raise Refusal("`is` works only with None, and `in` only with a tuple", "Compare with `==`.")
        return operate(context, OPERATOR_NAMES[type(op)], [left, right])

    def _attribute(self, owner: Value, name: str) -> Value:
        match owner, name:
            case View(), "shape":
                return tuple(Scalar(extent, weak=True) for extent in owner.shape)
            case View(), "ndim":
                return Scalar.of(len(owner.shape))
            case View(), "size":
                return Scalar(linear.product(owner.shape), weak=True)
            case View(), "dtype":
                return Static(owner.buffer.dtype.numpy)
            case Static(inner), _:
                return self._context.from_python(self._context.captures.attribute(inner, name))
        raise Refusal(
            f"{describe(owner)} has no attribute `{name}` in a kernel",
            "Tensors have .shape, .dtype, .ndim and .size. Write anything else as a loop.",
        )

    def subscript(self, node: ast.Subscript) -> tuple[Value, list[Value | slice]]:
        """What is indexed, and one key for each axis."""
        items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        parts = [(item.lower, item.upper, item.step) if isinstance(item, ast.Slice) else (item,) for item in items]
        if not any(isinstance(item, ast.Slice) for item in items) and isinstance(node.slice, ast.Tuple):
            owner, *indices = self.in_order([node.value, *items])
            return owner, list(indices)
        if starred := [item for item in items if isinstance(item, ast.Starred)]:
            raise unsupported(starred[0])
        owner, *values = self.in_order([node.value, *(part for group in parts for part in group if part)])
        remaining = iter(values)
        groups = [[part and next(remaining) for part in group] for group in parts]
        keys: list[Any] = [slice(*group) if len(group) == 3 else group[0] for group in groups]
        if isinstance(owner, View) and not isinstance(node.slice, ast.Tuple) and isinstance(keys[0], tuple):
            keys = list(keys[0])
        return owner, keys

    def _select(self, owner: Value, keys: list[Value | slice]) -> Value:
        context = self._context
        if isinstance(owner, View):
            return tensors.index(context, owner, keys)
        if not isinstance(owner, tuple) or len(keys) != 1:
            raise Refusal(
                f"{describe(owner)} cannot be indexed like this",
                "Index a tensor or a tuple, and pass arguments of the rank that the kernel expects.",
            )
        if isinstance(key := keys[0], slice):
            parts = (key.start, key.stop, key.step)
            bounds = [None if part is None else context.constant(part, "a tuple's slice") for part in parts]
            if bounds[2] == 0:
                raise Refusal("a slice's step cannot be zero", "Use another step.")
            return owner[slice(*bounds)]
        numbers = [item for item in owner if isinstance(item, Scalar)]
        if numbers and len(numbers) == len(owner) and context.scalar(key).constant is None:
            return self._look_up(numbers, key)
        position = context.constant(key, "the index of a tuple")
        if not -len(owner) <= position < len(owner):
            raise Refusal(
                f"there is no item {position}: the tuple or shape has {len(owner)}",
                "Check the index, or pass an argument of the rank that the kernel expects.",
            )
        return owner[position]

    def _look_up(self, numbers: list[Scalar], key: Value) -> Scalar:
        context = self._context
        fault = ir.Fault(IndexError, "index {0} is out of range for a tuple of length {1}")
        position = context.writer.keep(tensors.checked_index(context, key, ir.Const(len(numbers)), fault))
        type_ = join(*(number.type for number in numbers))

        def between(low: int, high: int) -> ir.Expr:
            middle = (low + high) // 2
            if high - low == 1:
                return numbers[low].to(type_.dtype)
            return ir.Select(build.op("lt", position, ir.Const(middle)), between(low, middle), between(middle, high))

        return Scalar(between(0, len(numbers)), type_.weak)
