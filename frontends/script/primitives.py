"""Translates what the array library is built on: its primitives, and the functions that run while compiling."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from hybrid.analysis.ranges import Ranges
from hybrid.errors import ShapeError
from hybrid.frontends.arrays import axes, conversions, primitives
from hybrid.frontends.checks import escaped
from hybrid.frontends.element_types import ComplexType, ElementType, complex_of, part_of
from hybrid.frontends.script import complexes, tensors, unions, views
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.operations import unpack
from hybrid.frontends.script.promotion import Scalar, ScalarType, common_type
from hybrid.frontends.script.values import (
    Complex,
    Elementwise,
    Indices,
    Numeric,
    Refusal,
    Static,
    Value,
    View,
    describe,
    like,
    real_part,
)
from hybrid.frontends.script.views import Symbol
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, DType, promote
from hybrid.transforms.passes.simplify import simplify_expr

_NONE, _FLOAT64, _C_ORDER = Static(None), Static("float64"), Static("C")


class Primitives:
    """Each method has the signature that a kernel sees."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.handlers: dict[object, Callable[..., Value]] = {
            primitives.require: self._require,
            primitives.is_strict: lambda: Scalar.of(context.arithmetic.strict),
            primitives.is_python_int: lambda value: Scalar.of(isinstance(value, Scalar) and value.type.is_python_int),
            primitives.is_array: lambda value: Scalar.of(tensors.is_array(value) or isinstance(value, tuple)),
            primitives.from_parts: lambda real, imag: Complex(context.scalar(real), context.scalar(imag)),
            primitives.memory_order: lambda a: context.from_python(tensors.layout_of(context, a)),
            primitives.room: lambda a: tuple(map(Scalar, tensors.room_of(context, a))),
            primitives.is_often_over: self._is_often_over,
            primitives.source_of: self._source_of,
            primitives.zeros: self.zeros,
            primitives.zeros_within: partial(self._within, tensors.new_tensor),
            primitives.empty_within: partial(self._within, tensors.unfilled),
            primitives.astype: self._astype,
            primitives.narrowed: self._narrowed,
            primitives.element: lambda a, at: views.element(context, a, self._integers(at)),
            primitives.where: self._where,
            primitives.rearranged: lambda a, order: views.rearranged(context, a, self._known(order, "an order")),
            primitives.reshape: lambda a, shape: views.reshaped(context, a, context.shape(shape)),
            primitives.ravel: lambda a: views.reshaped(context, a, (ir.Const(-1),), True),
            primitives.broadcast_to: lambda array, shape: views.broadcast(context, array, context.shape(shape)),
            primitives.strided: lambda a, shape, strides: views.strided(
                context, a, context.shape(shape), self._integers(strides)
            ),
            primitives.remapped: self._remapped,
            primitives.standing_for: lambda copy, a: views.standing_for(context, copy, a),
            conversions.as_array: lambda a, /: tensors.as_array(context, a),
            np.result_type: self._result_type,
        }

    def run(self, function: Callable[..., Any], args: list[Value]) -> Value:
        """Calls a `compile_time` function."""
        parameters = _parameters(function)
        known = []
        for position, value in enumerate(args):
            name, is_symbolic = parameters[min(position, len(parameters) - 1)]
            known.append(self._symbolic(value) if is_symbolic else self._known(value, f"`{name}`"))
        return self._from_python(function(*known))

    def _remapped(self, a: Value, shape: tuple[Value, ...], locate: Static, *settings: Value) -> Value:
        function: Any = locate.value
        given = [self._context.writer.freeze(each) for each in settings]

        def positions(at: Indices) -> Indices:
            found: Any = self.run(function, [tuple(Scalar(each, weak=True) for each in at), *given])
            return self._integers(found)

        return views.remapped(self._context, a, self._context.shape(shape), positions)

    def _known(self, value: Value, role: str) -> Any:
        if isinstance(value, tuple):
            return tuple(self._known(item, role) for item in value)
        if isinstance(value, Static):
            return value.value
        if isinstance(value, Scalar):
            if value.constant is not None:
                return value.constant
            self._context.require_constant(value.expr)
            if isinstance(folded := simplify_expr(value.expr, self._context.ranges), ir.Const):
                return folded.value
        instead = " To compare two values, use np.maximum or np.minimum." if role == "`axis`" else ""
        raise Refusal(f"{role} must be known while compiling", f"Use a constant.{instead}")

    def _symbolic(self, value: Value) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._symbolic, value))
        return views.symbol_for(self._context.integer(value, "an extent"))

    def _from_python(self, value: Any) -> Value:
        if isinstance(value, tuple):
            return tuple(map(self._from_python, value))
        return Scalar(value.expr, weak=True) if isinstance(value, Symbol) else self._context.from_python(value)

    def _integers(self, items: tuple[Value, ...]) -> Indices:
        return tuple(self._context.integer(item, "an index") for item in items)

    def _require(
        self, condition: Value, problem: Static, remedy: Static, *shown: Value, if_reached: Value = _NONE
    ) -> Value:
        context = self._context
        holds = simplify_expr(context.truth(condition), context.ranges)
        if holds != build.TRUE:
            values = (each.value if isinstance(each, Static) else self._symbolic(each) for each in shown)
            message = str(problem.value).format(*values)
            if holds == build.FALSE and (if_reached == _NONE or context.frames[0].function.is_ours):
                raise ShapeError(message, context.span, str(remedy.value))
            context.require_shapes(holds, escaped(message), str(remedy.value))
        return _NONE

    def zeros(self, shape: Value, dtype: Value = _FLOAT64, order: Value = _C_ORDER) -> Value:
        context, kind = self._context, self._context.dtype(_FLOAT64 if dtype == _NONE else dtype)
        extents = context.shape(tuple(unpack(context, shape)) if tensors.is_array(shape) else shape)
        if order != _C_ORDER:
            if order != Static("F"):
                raise Refusal(f"{describe(order)} is not an order for a new tensor", 'Use "C" or "F".')
            return views.rearranged(
                context, tensors.new_tensor(context, extents[::-1], kind), axes.permutation(None, len(extents))
            )
        tensor = tensors.new_tensor(context, extents, kind)
        context.writer.row_major.add(tensor.buffer)
        return tensor

    def _is_often_over(self, room: Value, least: Value) -> Value:
        context = self._context
        typical = Ranges({size: (n, n) for size, n in context.integers.typical.items()}, {})
        return Scalar.of(typical.interval(context.integer(room, "a room"))[1] > context.constant(least, "a length"))

    def _source_of(self, a: Value) -> Value:
        context = self._context
        if context.is_deferred or context.arithmetic.strict or not (found := context.writer.compactions.source_of(a)):
            return _NONE
        context.writer.compactions.is_bypassed = True
        return found.whole, found.mask

    def _within(
        self, make: Callable[..., View], shape: tuple[Value, ...], room: tuple[Value, ...], dtype: Value
    ) -> Value:
        context = self._context
        return make(context, self._integers(shape), context.dtype(dtype), self._integers(room))

    def _astype(self, a: Value, dtype: Value) -> Value:
        context = self._context
        if isinstance(a, tuple):
            return tensors.from_items(context, a, None if dtype == _NONE else context.dtype(dtype))
        wanted = tensors.dtype_of(context, a) if dtype == _NONE else context.dtype(dtype)
        if isinstance(a, Scalar | Complex):
            return complexes.converted(context, a, wanted)
        return tensors.copy(context, a, wanted)

    def _types_of(self, value: Value) -> list[tuple[ElementType, bool]]:
        """Of an array, a number or a dtype, or of the items of a list. Each says whether it is weak."""
        if isinstance(value, Scalar | Complex):
            return [(value.dtype, unions.collapsed(real_part(value)).weak)]
        if isinstance(value, tuple) and value:
            return [(dtype, False) for item in value for dtype, _ in self._types_of(item)]
        if not isinstance(value, View | Elementwise | Static):
            raise Refusal(f"{describe(value)} has no dtype", "Give arrays, numbers or dtypes.")
        context = self._context
        return [(context.dtype(value) if isinstance(value, Static) else tensors.dtype_of(context, value), False)]

    def _common_type(self, *operands: Value) -> ElementType:
        found = sorted((pair for each in operands for pair in self._types_of(each)), key=lambda pair: pair[1])
        common = common_type(*(ScalarType(part_of(dtype), weak) for dtype, weak in found)).dtype  # not associative
        return complex_of(common) if any(isinstance(dtype, ComplexType) for dtype, _ in found) else common

    def _result_type(self, first: Value, /, *others: Value) -> Static:
        return Static(self._common_type(first, *others).numpy)

    def _narrowed(self, value: Value, dtype: Value, *operands: Value) -> Value:
        context = self._context
        if isinstance(value, tuple):
            return like(value, (self._narrowed(item, dtype, *operands) for item in value))
        sources = [each for each in operands if each and not isinstance(each, Static)] if dtype == _NONE else [dtype]
        if isinstance(value, Static) or not sources or tensors.dtype_of(context, value) is not FLOAT32:
            return value
        common = part_of(self._common_type(*sources))
        if not (wanted := common if common.is_float else promote(common, DType.FLOAT16)).is_half:
            return value
        if tensors.is_array(value):
            return tensors.elementwise(context, lambda number: Scalar(number.to(wanted)), [value])
        return Scalar(value.to(wanted)) if isinstance(value, Scalar) else tensors.copy(context, value, wanted)

    def _where(self, condition: Value, x: Value, y: Value, /) -> Value:
        context, span = self._context, self._context.span

        def choose(*numbers: Numeric) -> Numeric:
            test, then, otherwise = map(context.kept_number, numbers)
            if isinstance(dtype := self._common_type(then, otherwise), ComplexType):
                pairs = zip(complexes.as_complex(then).parts, complexes.as_complex(otherwise).parts, strict=True)
                parts = ((part.to(part_of(dtype)) for part in pair) for pair in pairs)
                return Complex(*(Scalar(build.select(context.truth(test), *arms)) for arms in parts))
            arms = (context.arithmetic.cast(context.scalar(arm), dtype, span) for arm in (then, otherwise))
            return Scalar(build.select(context.truth(test), *arms))

        return tensors.apply(context, choose, (condition, x, y))


@cache
def _parameters(function: Callable[..., Any]) -> list[tuple[str, bool]]:
    """Each one's name, and whether it takes symbols."""
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.annotation in (axes.Index, axes.Integer)) for each in parameters]
