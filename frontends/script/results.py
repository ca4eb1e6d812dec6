"""What a kernel returns, as its program's outputs."""

from collections.abc import Mapping
from dataclasses import replace

from hybrid.errors import Span
from hybrid.frontends.script import empty_lists, lists, tensors
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.values import (
    Complex,
    Elementwise,
    Growing,
    Refusal,
    Static,
    Value,
    View,
    describe,
    kind_of,
)
from hybrid.frontends.signature import Result, Returns
from hybrid.ir import nodes as ir


class Results:
    def __init__(self, context: Context, inputs: Mapping[ir.Buffer, int], span: Span) -> None:
        """`inputs` gives each one's position among the arguments."""
        self._context, self._inputs, self._span = context, inputs, span
        self.outputs: list[ir.Buffer] = []

    def of(self, value: Value) -> Returns:
        context = self._context
        if value == Static(None):
            return None
        if isinstance(value, tuple):
            return getattr(kind_of(value), "_make", tuple)(map(self.of, value))
        if isinstance(value, Scalar):
            return Result("scalar", self._number(context.arithmetic.exactly(value, self._span)))
        if isinstance(value, Complex):
            return replace(self._tensor(tensors.from_items(context, value)), kind="scalar")
        if isinstance(value, Growing):
            columns, kind = lists.columns_of(context, value)
            if kind not in (None, tuple):
                raise Refusal(f"a kernel cannot return a list of {kind.__name__}s", "Return `np.array(...)` of it.")
            own = [
                replace(self._tensor(each), kind="list", is_column=bool(kind))
                for each in columns or [lists.as_array(context, value)]
            ]
            return tuple(own) if kind else own[0]
        if not isinstance(value, View | Elementwise):
            remedy = "Return tensors and numbers, or tuples of them, with the same ranks and dtypes on every path."
            raise Refusal(f"a kernel cannot return {describe(value)} here", remedy)
        result = self._tensor(tensors.as_view(context, value))
        if result.is_trimmed and (if_empty := empty_lists.dtype_if_empty(context, value)):
            return replace(result, if_empty=str(if_empty))
        context.span = self._span
        empty_lists.require_items(context, value)
        return result

    def _number(self, value: ir.Expr) -> int:
        self.outputs.append(ir.Buffer(self._context.writer.names.fresh("result"), value.dtype))
        self._context.writer.emit(ir.Store(self.outputs[-1], (), value))
        return len(self.outputs) - 1

    def _tensor(self, view: View) -> Result:
        context = self._context
        if view.is_whole and view.buffer in self._inputs:
            return Result("argument", self._inputs[view.buffer], view.is_complex)
        for extent in view.shape:
            context.prefer_values(extent)
        if not (view.is_whole or self._is_trimmable(view)):
            context.tensor_name = "result"
            view = tensors.copy(context, view, view.dtype)
        if view.buffer not in self.outputs:
            self.outputs.append(view.buffer)
        axes = () if view.is_whole else zip(view.shape, view.buffer.shape, strict=False)
        extents = tuple(None if extent == room else self._number(extent) for extent, room in axes)
        return Result("output", self.outputs.index(view.buffer), view.is_complex, extents)

    def _is_trimmable(self, view: View) -> bool:
        """Whether it is the start of a tensor that the kernel made, along the axes whose length depends on data."""
        axes = zip(view.shape, view.buffer.shape, strict=False)
        is_tight = all(extent == room or not self._context.is_size(extent) for extent, room in axes)
        return view.is_corner and is_tight and view.buffer not in self._inputs
