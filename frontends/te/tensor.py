"""Tensors, and the operations that make them. Both compare by identity, and never change.

A tensor is one output of an operation, with a shape and a dtype but no values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

from hybrid.errors import CompileError, ShapeError, Span, user_span
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, ProducerLoad, ProducerStore
from hybrid.frontends.tir.expr import ExprOp, IterVar, PrimExpr, Range, as_expr, as_exprs, convert, equals
from hybrid.frontends.tir.node import Array, Node, Stmt
from hybrid.frontends.tir.reducers import Reduce
from hybrid.frontends.tir.stmt import For, as_stmt

__all__ = ["BaseComputeOp", "ComputeOp", "ExternOp", "HybridOp", "Operation", "PlaceholderOp", "ScanOp"]
__all__ += ["Tensor", "TensorSlice", "tag_scope"]

Attrs = Mapping[str, Any] | None
_Tensors = Iterable["Tensor"]
_Buffers = Iterable[Buffer]

_TAG: ContextVar[str] = ContextVar("tag", default="")


def _on_elements(name: str, rule: Callable[..., Any], *operands: Any) -> Any:
    if not any(isinstance(operand, Tensor) and operand.shape for operand in operands):
        return rule(*(operand() if isinstance(operand, Tensor) else operand for operand in operands))
    return elementwise(name, rule, *operands)


def _both(name: str, rule: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return (lambda a, b: _on_elements(name, rule, a, b)), (lambda b, a: _on_elements(name, rule, a, b))


class Tensor(ExprOp, Node):
    """In an expression, one of rank 0 stands for its value. Arithmetic on any other gives a new tensor."""

    def __init__(self, op: Operation, value_index: int, shape: Array[PrimExpr], dtype: str) -> None:
        self.op, self.value_index, self.shape, self.dtype = op, value_index, shape, dtype

    @property
    def name(self) -> str:
        return self.op.name if self.op.num_outputs == 1 else f"{self.op.name}.v{self.value_index}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def axis(self) -> Any:
        return getattr(self.op, "axis", Array())

    def __call__(self, *indices: object) -> PrimExpr:
        return ProducerLoad(self, indices)

    def __getitem__(self, indices: Any) -> Any:
        return TensorSlice(self, ())[indices]

    def __iter__(self) -> Any:
        raise TypeError(f"`{self.name}` is one symbolic tensor, and cannot be iterated or unpacked")

    def asobject(self) -> PrimExpr:
        return self()

    __add__, __radd__ = _both("add", operator.add)
    __sub__, __rsub__ = _both("subtract", operator.sub)
    __mul__, __rmul__ = _both("multiply", operator.mul)
    __truediv__, __rtruediv__ = _both("divide", operator.truediv)

    def __neg__(self) -> Any:
        return _on_elements("negative", operator.neg, self)

    def astype(self, dtype: object, span: object = None) -> Any:
        return _on_elements("cast", lambda element: element.astype(dtype), self)

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> Any:
        return self is other if self.shape or not isinstance(other, PrimExpr | int | float) else self() == other

    def __ne__(self, other: object) -> Any:
        return self is not other if self.shape or not isinstance(other, PrimExpr | int | float) else self() != other

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape!r}, op.name={self.op.name})"


class TensorSlice(ExprOp):
    """A tensor with its first indices, as in `A[i]` of `A[i][j]`. A tensor intrinsic also takes slices among them."""

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...], span: Span | None = None) -> None:
        self.tensor, self.indices, self.span = tensor, indices, span

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    def __getitem__(self, indices: Any) -> TensorSlice:
        more = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        given = TensorSlice(self.tensor, self.indices + more, user_span())
        if len(given.indices) > self.tensor.ndim:
            given.asobject()  # says what is wrong
        return given

    def __iter__(self) -> Any:
        raise TypeError(f"an element of `{self.tensor.name}` cannot be iterated or unpacked")

    def asobject(self) -> PrimExpr:
        if any(isinstance(index, slice) for index in self.indices):
            remedy = "Give one index for each axis; only a tensor intrinsic takes slices."
            raise CompileError(f"a slice of `{self.tensor.name}` is used as a value", self.span, remedy)
        return ProducerLoad(self.tensor, self.indices, self.span)

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)!r}"


class Operation(Node):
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


def _nodes(trees: Iterable[Node]) -> Iterator[Node]:
    """With those in a reduction's ranges and combiner, which may read tensors too."""
    for node in functor.walk(*trees):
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
    for node in functor.post_order(values, lambda node: [] if isinstance(node, Reduce) else functor.children(node)):
        if isinstance(node, Reduce):
            groups.setdefault(tuple(map(id, (node.combiner, *node.source, *node.axis, *node.init))), []).append(node)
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

    def __init__(self, name: str, tag: str, attrs: Attrs, axis: Iterable[IterVar], body: Iterable[PrimExpr]) -> None:
        self.axis, self.body = Array(axis), Array(body)
        reductions = outermost_reductions(self.body)
        self.reduce_axis = reductions[0][0].axis if len(reductions) == 1 else Array()
        shape = [each.dom.extent for each in self.axis]
        super().__init__(name, tag, attrs, [(shape, value.dtype) for value in self.body])

    @property
    def input_tensors(self) -> Array[Tensor]:
        return tensors_in(self.body)


@contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """Gives a tag to the operations that are declared inside it. It is also a decorator."""
    if _TAG.get():
        raise CompileError(f"the tag {tag!r} is inside {_TAG.get()!r}", user_span(), "Do not nest `tag_scope`.")
    token = _TAG.set(tag)
    try:
        yield
    finally:
        _TAG.reset(token)


def tagged(tag: str) -> str:
    if tag and _TAG.get():
        raise CompileError(f"the tag {tag!r} is inside {_TAG.get()!r}", user_span(), "Leave out `tag=`.")
    return tag or _TAG.get()


def axes_over(shape: Sequence[PrimExpr], prefix: str = "ax") -> list[IterVar]:
    return [IterVar((0, extent), f"{prefix}{number}", IterVar.DataPar) for number, extent in enumerate(shape)]


def broadcast_shape(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    from hybrid.frontends.tir.simplify import simplify  # it loads isl, which declaring a tensor otherwise does without

    longer, shorter = sorted((as_exprs(first), as_exprs(second)), key=len, reverse=True)
    shape = list(longer)
    for axis, extent in enumerate(shorter, len(longer) - len(shorter)):
        if equals(shape[axis], 1):
            shape[axis] = extent
        elif not (equals(extent, 1) or equals(simplify(extent - shape[axis]), 0)):
            raise ShapeError(f"cannot broadcast {first} with {second}", user_span(), "Use the same extent, or 1.")
    return shape


def broadcast_element(operand: Any, indices: Sequence[Any]) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    own = zip(indices[len(indices) - operand.ndim :], operand.shape, strict=True)
    return operand(*(0 if equals(extent, 1) else index for index, extent in own))


def elementwise(name: str, rule: Callable[..., Any], *operands: Any) -> Any:
    """An operation on whole tensors, which broadcast as NumPy's do."""
    shapes = [operand.shape for operand in operands if isinstance(operand, Tensor)]
    if not shapes:
        return rule(*operands)
    shape: list[Any] = reduce(broadcast_shape, shapes, [])
    axes = axes_over(shape, "i")
    value = rule(*(broadcast_element(operand, [axis.var for axis in axes]) for operand in operands))
    return ComputeOp(f"T_{name}", tagged(""), None, axes, [as_expr(value)]).outputs[0]


class ScanOp(Operation):
    """Each output starts with the rows of its `init`. Each later row is its `update`'s, which reads earlier ones."""

    def __init__(self, name: str, tag: str, attrs: Attrs, scan_axis: IterVar, *tensors: _Tensors) -> None:
        self.scan_axis = scan_axis
        self.init, self.update, self.state_placeholder, self.inputs = map(Array, tensors)
        super().__init__(name, tag, attrs, [(state.shape, state.dtype) for state in self.state_placeholder])

    @property
    def input_tensors(self) -> Array[Tensor]:
        return tensors_in((), [*self.init, *self.update])

    @property
    def root_axes(self) -> Array[IterVar]:
        return Array([self.scan_axis])


class ExternOp(Operation):
    """A statement that reads and writes buffers which stand for the tensors. Its outputs start at zero."""

    def __init__(
        self, name: str, tag: str, attrs: Attrs, inputs: _Tensors, ins: _Buffers, outs: _Buffers, body: Stmt
    ) -> None:
        self.inputs, self.code = Array(inputs), body
        self.input_placeholders, self.output_placeholders = Array(ins), Array(outs)
        super().__init__(name, tag, attrs, [(buffer.shape, buffer.dtype) for buffer in self.output_placeholders])

    @property
    def input_tensors(self) -> Array[Tensor]:
        return tensors_in([self.code], self.inputs)

    @property
    def body(self) -> Stmt:
        return self.code


class HybridOp(ExternOp):
    """A hybrid function's statements. It has an axis for each of their loops, in the order of the text."""

    def __init__(self, name: str, inputs: _Tensors, ins: _Buffers, outs: _Buffers, body: Stmt, strict: bool) -> None:
        super().__init__(name, "hybrid", None, inputs, ins, outs, body)
        ranges = ((Range.from_min_extent(loop.min, loop.extent), loop.loop_var) for loop in _loops(body))
        self.axis, self.strict = Array(IterVar(dom, var, IterVar.DataPar) for dom, var in ranges), strict

    @property
    def root_axes(self) -> Array[IterVar]:
        return self.axis

    @property
    def body(self) -> Stmt:
        """The statements as TVM shows them: on tensors, where the code has the buffers that stand for them."""
        results = (PlaceholderOp(each.name, each.shape, each.dtype).outputs[0] for each in self.output_placeholders)
        buffers = [*self.input_placeholders, *self.output_placeholders]
        tensors = dict(zip(buffers, [*self.inputs, *results], strict=True))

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
    for child in functor.children(stmt, Stmt):
        yield from _loops(child)
