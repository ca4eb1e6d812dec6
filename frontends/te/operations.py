"""The operations that are more than a formula for each element: scans, and statements that fill tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import ClassVar

from hybrid.frontends.te.tensor import (
    Attrs,
    Operation,
    PlaceholderOp,
    Tensor,
    tensors_in,
)
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, ProducerLoad, ProducerStore
from hybrid.frontends.tir.expr import IterVar, Range
from hybrid.frontends.tir.node import Array, Node, Stmt
from hybrid.frontends.tir.stmt import For, as_stmt


class ScanOp(Operation):
    """Each output starts with the rows of its `init`. Each later row is its `update`'s, which reads earlier ones."""

    FIELDS = (*Operation.FIELDS, "scan_axis", "init", "update", "state_placeholder", "inputs")

    def __init__(
        self,
        name: str,
        tag: str,
        attrs: Attrs,
        scan_axis: IterVar,
        init: Iterable[Tensor],
        update: Iterable[Tensor],
        state_placeholder: Iterable[Tensor],
        inputs: Iterable[Tensor],
    ) -> None:
        self.scan_axis, self.init, self.update = scan_axis, Array(init), Array(update)
        self.state_placeholder, self.inputs = Array(state_placeholder), Array(inputs)
        super().__init__(name, tag, attrs, [(state.shape, state.dtype) for state in self.state_placeholder])

    @property
    def input_tensors(self) -> Array[Tensor]:
        return tensors_in((), [*self.init, *self.update])

    @property
    def root_axes(self) -> Array[IterVar]:
        return Array([self.scan_axis])


class ExternOp(Operation):
    """A statement that reads and writes buffers which stand for the tensors. Its outputs start at zero."""

    FIELDS: ClassVar[tuple[str, ...]] = (
        *Operation.FIELDS,
        "inputs",
        "input_placeholders",
        "output_placeholders",
        "code",
    )

    def __init__(
        self,
        name: str,
        tag: str,
        attrs: Attrs,
        inputs: Iterable[Tensor],
        input_placeholders: Iterable[Buffer],
        output_placeholders: Iterable[Buffer],
        body: Stmt,
    ) -> None:
        self.inputs, self.code = Array(inputs), body
        self.input_placeholders, self.output_placeholders = Array(input_placeholders), Array(output_placeholders)
        super().__init__(name, tag, attrs, [(buffer.shape, buffer.dtype) for buffer in self.output_placeholders])

    @property
    def input_tensors(self) -> Array[Tensor]:
        return tensors_in([self.code], self.inputs)

    @property
    def body(self) -> Stmt:
        return self.code


class HybridOp(ExternOp):
    """A hybrid function's statements. It has an axis for each of their loops, in the order of the text."""

    FIELDS = (*ExternOp.FIELDS, "axis", "strict")

    def __init__(
        self,
        name: str,
        tag: str,
        attrs: Attrs,
        inputs: Iterable[Tensor],
        input_placeholders: Iterable[Buffer],
        output_placeholders: Iterable[Buffer],
        body: Stmt,
        strict: bool = False,
    ) -> None:
        super().__init__(name, tag, attrs, inputs, input_placeholders, output_placeholders, body)
        ranges = ((Range.from_min_extent(loop.min, loop.extent), loop.loop_var) for loop in _loops(body))
        self.axis, self.strict = Array(IterVar(dom, var, IterVar.DataPar) for dom, var in ranges), strict

    @property
    def root_axes(self) -> Array[IterVar]:
        return self.axis

    @property
    def body(self) -> Stmt:
        """The statements as TVM shows them: on tensors, where the code has the buffers that stand for them."""
        results = (PlaceholderOp(each.name, each.shape, each.dtype).outputs[0] for each in self.output_placeholders)
        tensors = dict(
            zip([*self.input_placeholders, *self.output_placeholders], [*self.inputs, *results], strict=True)
        )

        def on_tensors(node: Node) -> Node | None:
            if isinstance(node, BufferLoad) and node.buffer in tensors:
                return ProducerLoad(tensors[node.buffer], node.indices, node.span)
            if isinstance(node, BufferStore) and node.buffer in tensors:
                return ProducerStore(tensors[node.buffer], node.value, node.indices, node.span)
            return None

        return as_stmt(functor.rewrite(self.code, on_tensors))


def _loops(stmt: Node) -> Iterator[For]:
    if isinstance(stmt, For):
        yield stmt
    for child in functor.children(stmt):
        if isinstance(child, Stmt):
            yield from _loops(child)
