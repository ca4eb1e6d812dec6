"""A tensor intrinsic: a small tensor expression, and the user's own code that computes it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.frontends.te.tensor import BaseComputeOp, ComputeOp, PlaceholderOp, Tensor, TensorSlice, tensors_in
from hybrid.frontends.tir.buffer import Buffer
from hybrid.frontends.tir.expr import IterVar, PrimExpr, Var, as_expr, as_exprs, differ
from hybrid.frontends.tir.node import Array, Node, Stmt, listed
from hybrid.frontends.tir.stmt import as_stmt


class TensorIntrin(Node):
    """`body` computes the whole of `op`. For a reduction that is done in parts, the other two start and continue it."""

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
        return IntrinsicCall(self, slices, scalars, listed(reduce_axis))

    def __repr__(self) -> str:
        return f"TensorIntrin({self.name})"


class TensorComputeOp(BaseComputeOp):
    """Calls an intrinsic for each value of its first `schedulable_ndim` axes. The intrinsic spans the last axes."""

    def __init__(self, name: str, tag: str, axes: list[IterVar], indexed: int, call: IntrinsicCall) -> None:
        intrin = self.intrin = call.intrin
        if call.reduce_axis and intrin.reduce_update is None:
            remedy = "Return (body, reset, update) from the intrinsic's function."
            raise CompileError(f"`{intrin.name}` cannot continue a reduction", user_span(), remedy)
        self.axis, self.reduce_axis, self.schedulable_ndim = Array(axes), Array(call.reduce_axis), indexed
        sizes: dict[PrimExpr, PrimExpr] = {}
        boxes, shape = list(map(_box, call.slices)), [axis.dom.extent for axis in axes]
        for part, (_, lengths), buffer in zip(call.slices, boxes, intrin.buffers, strict=False):
            _fit(part.tensor.name, part.dtype, lengths, buffer, sizes)
        for buffer in intrin.buffers[len(boxes) :]:
            _fit(name, buffer.dtype, [as_expr(1)] * indexed + shape[indexed:], buffer, sizes)
        self.inputs, self.starts = Array(part.tensor for part in call.slices), Array(corner for corner, _ in boxes)
        self.scalar_inputs = Array([*call.scalars, *(sizes[var] for var in scalars_of(intrin)[len(call.scalars) :])])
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


def scalars_of(intrin: TensorIntrin) -> list[Var]:
    """What a call gives values to: the parameters, and then the extents that the intrinsic leaves open."""
    extents = (n for buffer in intrin.buffers for n in buffer.shape if isinstance(n, Var))
    return [*intrin.scalar_params, *dict.fromkeys(extents)]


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
        if differ(length, extent) or extra < 0 or dtype != buffer.dtype:
            taken = f"{buffer.dtype} {buffer.shape!r}"
            problem = f"the part of `{name}` is {dtype} {lengths!r}, but the intrinsic takes {taken}"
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
