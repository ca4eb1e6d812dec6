"""The operations that make tensors. Like tensors they compare by identity, and never change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from hybrid.errors import user_span
from hybrid.frontends.te.tensor import Tensor
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.expr import BufferLoad, IterVar, PrimExpr, ProducerLoad, Range, Reduce, convert
from hybrid.frontends.tir.node import Array, Node
from hybrid.frontends.tir.stmt import BufferStore, For, ProducerStore, Stmt, as_stmt

if TYPE_CHECKING:
    from hybrid.frontends.te.intrinsic import TensorIntrin

Attrs = Mapping[str, Any] | None


class Operation(Node):
    FIELDS: ClassVar[tuple[str, ...]] = ("name", "tag", "attrs", "outputs")

    def __init__(self, name: str, tag: str, attrs: Attrs, types: Iterable[tuple[Sequence[PrimExpr], str]]) -> None:
        self.name, self.tag, self.attrs, self.span = str(name), tag, convert(attrs or {}), user_span()
        self.outputs = Array(Tensor(self, index, Array(shape), dtype) for index, (shape, dtype) in enumerate(types))

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    def output(self, index: int) -> Tensor:
        return self.outputs[index]

    @property
    def input_tensors(self) -> Array[Tensor]:
        return Array()

    @property
    def root_axes(self) -> Array[IterVar]:
        """The axes that a schedule starts from."""
        return Array()

    def __repr__(self) -> str:
        return f"{type(self).__name__.removesuffix('Op').lower()}({self.name})"

    __str__ = __repr__


def _nodes(trees: Iterable[Node]) -> Iterator[Node]:
    """With those in a reduction's ranges and combiner, which may read tensors too."""
    for node in (node for tree in trees for node in functor.walk(tree)):
        yield node
        if isinstance(node, Reduce):
            yield from _nodes(bound for axis in node.axis for bound in (axis.dom.min, axis.dom.extent))
            yield from _nodes([*node.combiner.result, *node.combiner.identity_element])


def tensors_in(trees: Iterable[Node], first: Iterable[Tensor] = ()) -> Array[Tensor]:
    read = (node.producer for node in _nodes(trees) if isinstance(node, ProducerLoad))
    return Array(dict.fromkeys([*first, *read]))


def outermost_reductions(values: Iterable[Node]) -> list[list[Reduce]]:
    """The reductions that are inside no other. Those that are values of one reduction over tuples go together."""
    groups: dict[tuple[int, ...], list[Reduce]] = {}
    seen: set[int] = set()
    pending = list(values)[::-1]
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Reduce):
            parts = (node.combiner, *node.source, *node.axis, *node.init)
            groups.setdefault(tuple(map(id, parts)), []).append(node)
        else:
            pending += reversed(functor.children(node))
    return list(groups.values())


class PlaceholderOp(Operation):
    def __init__(self, name: str, shape: Sequence[PrimExpr], dtype: str) -> None:
        super().__init__(name, "", None, [(shape, dtype)])

    @property
    def shape(self) -> Array[PrimExpr]:
        return self.outputs[0].shape

    @property
    def dtype(self) -> str:
        return self.outputs[0].dtype


class BaseComputeOp(Operation):
    axis: Array[IterVar]
    reduce_axis: Array[IterVar]

    @property
    def root_axes(self) -> Array[IterVar]:
        return Array([*self.axis, *self.reduce_axis])


class ComputeOp(BaseComputeOp):
    """`reduce_axis` has the axes of the body's reduction, if it has just one. Any others cannot be scheduled."""

    FIELDS = (*Operation.FIELDS, "axis", "reduce_axis", "body")

    def __init__(self, name: str, tag: str, attrs: Attrs, axis: Iterable[IterVar], body: Iterable[PrimExpr]) -> None:
        self.axis, self.body = Array(axis), Array(body)
        reductions = outermost_reductions(self.body)
        self.reduce_axis = reductions[0][0].axis if len(reductions) == 1 else Array()
        shape = [each.dom.extent for each in self.axis]
        super().__init__(name, tag, attrs, [(shape, value.dtype) for value in self.body])

    @property
    def input_tensors(self) -> Array[Tensor]:
        return tensors_in(self.body)


class TensorComputeOp(BaseComputeOp):
    """Calls an intrinsic for each value of its first `schedulable_ndim` axes. The intrinsic spans the last axes."""

    FIELDS = (
        *Operation.FIELDS,
        "axis",
        "reduce_axis",
        "schedulable_ndim",
        "intrin",
        "inputs",
        "starts",
        "scalar_inputs",
    )

    def __init__(
        self,
        name: str,
        tag: str,
        axis: Iterable[IterVar],
        reduce_axis: Iterable[IterVar],
        schedulable_ndim: int,
        intrin: TensorIntrin,
        inputs: Iterable[Tensor],
        starts: Iterable[Array[PrimExpr]],
        scalar_inputs: Iterable[PrimExpr],
    ) -> None:
        self.axis, self.reduce_axis, self.schedulable_ndim = Array(axis), Array(reduce_axis), schedulable_ndim
        self.intrin, self.inputs, self.starts = intrin, Array(inputs), Array(starts)
        self.scalar_inputs = Array(scalar_inputs)
        shape = [each.dom.extent for each in self.axis]
        super().__init__(name, tag, None, [(shape, output.dtype) for output in intrin.op.outputs])

    @property
    def input_tensors(self) -> Array[Tensor]:
        return tensors_in([*self.scalar_inputs, *(index for start in self.starts for index in start)], self.inputs)

    @property
    def root_axes(self) -> Array[IterVar]:
        return Array([*self.axis[: self.schedulable_ndim], *self.reduce_axis])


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
