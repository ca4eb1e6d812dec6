"""Translates the functions that make sequences and go through them: ranges, grids, lists, `zip` and their like."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from hybrid.frontends.arrays import lists as list_methods
from hybrid.frontends.limits import LONGEST_TUPLE, MOST_UNROLLED, MOST_UNROLLED_UNASKED
from hybrid.frontends.script import foreign, intrinsics, lists, tensors
from hybrid.frontends.script.comprehensions import unrolled_if_short
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.operations import select, unpack
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import (
    Counted,
    Elementwise,
    Grid,
    Growing,
    Items,
    Refusal,
    Static,
    Value,
    View,
    describe,
)
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.transforms.passes.simplify import simplify_expr

_ZERO, _NONE = Scalar.of(0), Static(None)
_UNEQUAL = ir.Fault(ValueError, "the arguments of zip differ in length")
_ZERO_STEP = ir.Fault(ValueError, "the step of a range is zero")


def counted(context: Context, value: Value) -> Counted:
    if isinstance(value, Counted):
        return value
    if tensors.is_array(value):
        view = context.writer.freeze_view(tensors.as_view(context, value))
        return Counted(build.ZERO, view.shape[0], lambda position: select(context, view, [Scalar(position)]))
    if isinstance(value, Growing):
        item = partial(lists.item, context, value)
        lengths = frozenset([value.length])
        return Counted(build.ZERO, lists.length_of(context, value), lambda n: item(Scalar(n)), lengths=lengths)
    if isinstance(value, tuple):
        items = context.writer.freeze(tuple(value))
        return Counted(build.ZERO, ir.Const(len(value)), lambda position: select(context, items, [Scalar(position)]))
    raise Refusal(f"cannot loop over {describe(value)}", "Loop over `range(...)`.")


class Sequences:
    """Each handler has the signature that a kernel sees."""

    def __init__(self, context: Context) -> None:
        self._context = context
        hints = (intrinsics.parallel, intrinsics.vectorize, intrinsics.unroll, intrinsics.serial, intrinsics.reduce)
        self.handlers: dict[object, Callable[..., Value]] = {
            range: partial(self._range, ""),
            **{hint: partial(self._range, hint.__name__) for hint in hints},
            intrinsics.bind: lambda tag, extent: self._range("bind", extent),
            intrinsics.const_range: self._const_range,
            intrinsics.grid: self._grid,
            np.ndindex: lambda *shape: self._grid(shape[0] if shape and isinstance(shape[0], tuple) else shape),
            len: self._len,
            slice: lambda *parts: Static(
                slice(*(None if each == _NONE else context.writer.freeze(each) for each in parts))
            ),
            unrolled_if_short: self.unrolled_if_short,
            list_methods.append: lambda items, item, /: lists.append(context, items, item),
            list_methods.truncate: lambda items, length: lists.truncate(context, items, length),
            reversed: self._reversed,
            enumerate: self._enumerate,
            zip: self._zip,
            tuple: lambda items=(), /: tuple(unpack(context, items)),
            list: self.as_list,
            foreign.typed_list: self._typed_list,
        }

    def unrolled_if_short(self, items: Value) -> Value:
        context = self._context
        if isinstance(items, tuple | Grid):
            return items
        each = counted(context, items)
        count = simplify_expr(linear.sub(each.stop, each.start), context.ranges)
        context.prefer_values(count)
        if not isinstance(count, ir.Const) or count.value > LONGEST_TUPLE:
            return each
        if count.value > MOST_UNROLLED_UNASKED and unrolled_if_short not in context.storage.ways:
            context.storage.has_rolled = True
            return each
        return tuple(unpack(context, each))

    def as_list(self, items: Value = (), /) -> Value:
        if isinstance(short := self.unrolled_if_short(items), tuple):
            return Items.of(list, short)
        return self._context.inline(list_methods.copy, [short])

    def _typed_list(self, item_type: Value, allocated: Value = _ZERO) -> Value:
        """Only numbers are cast."""
        items = Items.of(list, ())
        with suppress(Refusal):
            cast(Any, items).identity.dtype = self._context.dtype(item_type)
        return items

    def _len(self, value: Value, /) -> Value:
        if isinstance(value, Growing):
            return Scalar(lists.length_of(self._context, value), weak=True)
        if isinstance(value, tuple):
            return Scalar.of(len(value))
        if isinstance(value, Counted) and not value.once:
            return Scalar(build.op("max", linear.sub(value.stop, value.start), build.ZERO), weak=True)
        if not (isinstance(value, View | Elementwise) and value.shape):
            raise Refusal(f"{describe(value)} has no length", "Use len on a tuple, or a tensor of rank 1 or more.")
        return tensors.shape_of(self._context, value)[0]

    def _range(self, hint: str, start: Value, stop: Value | None = None, step: Value | None = None, /) -> Counted:
        context, keep = self._context, self._context.writer.keep
        bounds = (Scalar.of(0), start) if stop is None else (start, stop)
        first, last = (keep(context.integer(bound, "a range's bound"), context.span) for bound in bounds)
        stride = build.ONE if step is None else context.integer(step, "a range's step")
        if stride == build.ONE:
            return Counted(first, last, lambda n: Scalar(n, weak=True), hint)
        if stride == build.ZERO:
            raise Refusal(_ZERO_STEP.message, "Use another step.")
        if isinstance(stride, ir.Const):
            distance = linear.sub(last, first) if stride.value > 0 else linear.sub(first, last)
            count = linear.ceil_div(distance, abs(int(stride.value)))
        else:
            stride = keep(ir.Check(stride, (), _ZERO_STEP, span=context.span))
            count = linear.sub(0, build.op("floordiv", linear.sub(first, last), stride))
        return Counted(build.ZERO, count, lambda n: _python_int(first, linear.mul(n, stride)), hint)

    def _const_range(self, start: Value, stop: Value | None = None, step: Value | None = None, /) -> Value:
        bounds = [self._context.constant(bound, "a const_range") for bound in (start, stop, step) if bound is not None]
        if bounds[2:] == [0]:
            raise Refusal(_ZERO_STEP.message, "Use another step.")
        if range(*bounds)[MOST_UNROLLED:]:
            raise Refusal(f"a const_range can have at most {MOST_UNROLLED} iterations", "Use `range`.")
        return tuple(map(Scalar.of, range(*bounds)))

    def _grid(self, shape: Value) -> Value:
        if not isinstance(shape, tuple):
            raise Refusal(f"grid takes a shape, not {describe(shape)}", "Pass a tuple, such as `x.shape`.")
        return Grid(tuple(self._context.writer.keep(self._context.integer(item, "an extent")) for item in shape))

    def _reversed(self, sequence: Value, /) -> Value:
        if isinstance(sequence, tuple):
            return _iterator(sequence[::-1], sequence)
        inner = counted(self._context, sequence)
        last = linear.add(inner.start, inner.stop, -1)
        return Counted(
            inner.start, inner.stop, lambda n: inner.item(linear.sub(last, n)), inner.hint, True, inner.lengths
        )

    def _enumerate(self, sequence: Value, /, start: Value = _ZERO) -> Value:
        first = self._context.writer.keep(self._context.integer(start, "the start of a count"))
        if isinstance(sequence, tuple):
            return _iterator([(_python_int(first, n), item) for n, item in enumerate(sequence)], sequence)
        inner = counted(self._context, sequence)
        shift = linear.sub(first, inner.start)
        return Counted(
            inner.start, inner.stop, lambda n: (_python_int(n, shift), inner.item(n)), inner.hint, True, inner.lengths
        )

    def _zip(self, first: Value, /, *others: Value, strict: Value = _ZERO) -> Value:
        context, sequences = self._context, (first, *others)
        tuples = [sequence for sequence in sequences if isinstance(sequence, tuple)]
        ranges = [counted(context, sequence) for sequence in sequences]
        lengths = [linear.sub(each.stop, each.start) for each in ranges]
        if (is_strict := context.truth(strict)) != build.FALSE:
            counts = [build.op("max", length, build.ZERO) for length in lengths]
            equal = build.all_of(build.op("eq", counts[0], count) for count in counts[1:])
            context.writer.emit(ir.Assert(build.select(is_strict, equal, build.TRUE), _UNEQUAL, span=context.span))
        if len(tuples) == len(sequences):
            return _iterator(zip(*tuples, strict=False), *tuples)
        count = reduce(partial(build.op, "min"), lengths)
        lists_ = frozenset[ir.Buffer]().union(*(each.lengths for each in ranges))
        return Counted(
            build.ZERO, count, lambda n: tuple(r.item(linear.add(r.start, n)) for r in ranges), "", True, lists_
        )


def _iterator(items: Iterable[Value], *sequences: tuple[Value, ...]) -> Value:
    iterator = cast(Items, Items.of(Iterator, items))
    iterator.sources = tuple(each for own in sequences if isinstance(own, Items) for each in (*own.sources, own))
    return iterator


def _python_int(*terms: ir.Expr | int) -> Scalar:
    return Scalar(linear.add(*terms), weak=True)
