"""A tensor intrinsic: a small tensor expression, and the user's own code that computes it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.frontends.te.tensor import (
    BaseComputeOp,
    ComputeOp,
    Operation,
    PlaceholderOp,
    Tensor,
    TensorSlice,
    tensors_in,
)
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.expr import IntImm, IterVar, PrimExpr, Var, as_expr, as_exprs
from hybrid.frontends.tir.node import Array, Node, Stmt
from hybrid.frontends.tir.stmt import as_stmt


class TensorIntrin(Node):
    """`body` computes the whole of `op`. For a reduction that is done in parts, the other two start and continue it."""

    FIELDS = ("name", "op", "inputs", "buffers", "scalar_params", "body", "reduce_init", "reduce_update")

    def __init__(
        self, name: str, op: ComputeOp, buffers: Sequence[Buffer], scalars: Sequence[Var], code: Sequence[Stmt | None]
    ) -> None:
        self.name, self.op, self.inputs, self.span = name, op, op.input_tensors, user_span()
        self.buffers, self.scalar_params = Array(buffers), Array(scalars)
        self.body, self.reduce_init, self.reduce_update = code

    def __call__(self, *args: Any, reduce_axis: Any = ()) -> IntrinsicCall:
        """As the body of a `compute`. Slices of tensors and scalars may come in any mix."""
        slices = [arg for arg in args if isinstance(arg, TensorSlice)]
        scalars = as_exprs([arg for arg in args if not isinstance(arg, TensorSlice)])
        if (len(slices), len(scalars)) != (len(self.inputs), len(self.scalar_params)):
            wanted = f"{len(self.inputs)} tensors and {len(self.scalar_params)} scalars"
            problem = f"`{self.name}` takes {wanted}, but is given {len(slices)} and {len(scalars)}"
            raise CompileError(problem, user_span(), "Give a slice, such as `A[i, 0:16]`, for each tensor.")
        axes = list(reduce_axis) if isinstance(reduce_axis, list | tuple) else [reduce_axis]
        return IntrinsicCall(self, slices, scalars, axes)

    def __repr__(self) -> str:
        return f"TensorIntrin({self.name})"

    __str__ = __repr__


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


@dataclass(frozen=True)
class IntrinsicCall:
    intrin: TensorIntrin
    slices: list[TensorSlice]
    scalars: Array[PrimExpr]
    reduce_axis: list[IterVar]

    def as_operation(self, name: str, tag: str, axes: list[IterVar], indexed: int) -> TensorComputeOp:
        intrin = self.intrin
        if self.reduce_axis and intrin.reduce_update is None:
            remedy = "Return (body, reset, update) from the intrinsic's function."
            raise CompileError(f"`{intrin.name}` cannot continue a reduction", user_span(), remedy)
        sizes: dict[PrimExpr, PrimExpr] = {}
        starts = []
        for part, buffer in zip(self.slices, intrin.buffers, strict=False):
            corner, lengths = _box(part)
            _fit(part.tensor.name, part.dtype, lengths, buffer, sizes)
            starts.append(corner)
        lengths = [as_expr(1)] * indexed + [axis.dom.extent for axis in axes[indexed:]]
        for buffer in intrin.buffers[len(self.slices) :]:
            _fit(name, buffer.dtype, lengths, buffer, sizes)
        tensors = [part.tensor for part in self.slices]
        scalars = [*self.scalars, *(sizes[size] for size in size_variables(intrin))]
        return TensorComputeOp(name, tag, axes, self.reduce_axis, indexed, intrin, tensors, starts, scalars)


def size_variables(intrin: TensorIntrin) -> list[Var]:
    """The extents that the intrinsic leaves open. A call's scalars are its parameters, and then these."""
    return list(dict.fromkeys(n for buffer in intrin.buffers for n in buffer.shape if isinstance(n, Var)))


def _box(part: TensorSlice) -> tuple[Array[PrimExpr], list[PrimExpr]]:
    corner, lengths = [], []
    for axis, extent in enumerate(part.tensor.shape):
        index = part.indices[axis] if axis < len(part.indices) else slice(None)
        if isinstance(index, slice) and index.step is not None:
            raise CompileError("an intrinsic's slice has a step", part.span, "Use a slice of adjacent elements.")
        is_slice = isinstance(index, slice)
        corner.append(as_expr((0 if index.start is None else index.start) if is_slice else index))
        lengths.append((extent if index.stop is None else index.stop) - corner[-1] if is_slice else as_expr(1))
    return Array(corner), lengths


def _fit(name: str, dtype: str, lengths: list[PrimExpr], buffer: Buffer, sizes: dict[PrimExpr, PrimExpr]) -> None:
    extra = len(lengths) - len(buffer.shape)
    wanted = [as_expr(1)] * extra + list(buffer.shape)
    for length, extent in zip(lengths, wanted, strict=False):
        extent = sizes.setdefault(extent, length) if isinstance(extent, Var) else extent
        differs = isinstance(length, IntImm) and isinstance(extent, IntImm) and length.value != extent.value
        if differs or extra < 0 or dtype != buffer.dtype:
            problem = (
                f"the part of `{name}` is {dtype} {lengths!r}, but the intrinsic takes {buffer.dtype} {buffer.shape!r}"
            )
            raise ShapeError(problem, user_span(), "Slice out a box of the intrinsic's shape.")


def decl_tensor_intrin(
    op: ComputeOp,
    fcompute: Callable[..., Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, Buffer] | None = None,
    scalar_params: Sequence[Var] | None = None,
    default_buffer_params: Mapping[str, Any] | None = None,
) -> TensorIntrin:
    """`fcompute(ins, outs)` gives the code, or (body, reset, update) for a reduction. It may take the scalars too."""
    if not isinstance(op, ComputeOp) or not all(isinstance(tensor.op, PlaceholderOp) for tensor in op.input_tensors):
        remedy = "Give the `.op` of one `compute` that reads only placeholders."
        raise CompileError(f"an intrinsic cannot be declared for {op!r}", user_span(), remedy)
    buffers = [
        (binds or {}).get(tensor) or Buffer(tensor.shape, tensor.dtype, tensor.name, **(default_buffer_params or {}))
        for tensor in (*op.input_tensors, *op.outputs)
    ]
    count, scalars = len(op.input_tensors), list(scalar_params or ())
    wants_scalars = scalars and len(inspect.signature(fcompute).parameters) != 2
    made = fcompute(buffers[:count], buffers[count:], *([scalars] if wants_scalars else []))
    code = [*made, None, None][:3] if isinstance(made, list | tuple) else [made, None, None]
    return TensorIntrin(name, op, buffers, scalars, [None if part is None else as_stmt(part) for part in code])
