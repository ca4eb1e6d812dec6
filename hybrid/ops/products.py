"""Matrix products, and the bias that follows one."""

from functools import cache
from typing import Any

from hybrid.dispatch.kernel import Kernel
from hybrid.errors import ShapeError
from hybrid.frontends.script.intrinsics import grid, output_tensor
from hybrid.ir.dtypes import FLOAT32, DType, promote
from hybrid.ops.loops import broadcast_index, broadcast_shape
from hybrid.ops.operands import arrays, broadcast, dtype_of


@cache
def _multiplier(a_order: int, b_order: int, result: DType) -> Kernel:
    """An order is the step that reads a matrix's two axes: -1 where it is transposed."""
    dtype, zero = result.value, (promote(result, FLOAT32) if result.is_float else result).convert(0)

    def matmul(a: Any, b: Any) -> Any:
        # A vector has no rows on the left and no columns on the right, so its nest has no such loop.
        left, right = a.shape[-2:][::a_order], b.shape[-2:][::b_order]
        batch, rows, columns = broadcast_shape(a.shape[:-2], b.shape[:-2]), left[:-1], right[1:]
        c = output_tensor(batch + rows + columns, dtype)
        for n in grid(batch):
            in_a, in_b = broadcast_index(a.shape[:-2], n), broadcast_index(b.shape[:-2], n)
            for i in grid(rows):
                for j in grid(columns):
                    total = zero
                    for k in range(left[-1]):
                        total += a[in_a + (*i, k)[::a_order]] * b[in_b + (k, *j)[::b_order]]
                    c[n + i + j] = total
        return c

    return Kernel(matmul)


def matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """NumPy's: the last two axes are a matrix, and any before them broadcast."""
    a, b = arrays((a, b))
    a_order, b_order = -1 if transpose_a else 1, -1 if transpose_b else 1
    if not (a.ndim and b.ndim) or a.shape[-2:][::a_order][-1] != b.shape[-2:][::b_order][0]:
        left, right = (f"{x.shape}{' transposed' * bool(flag)}" for x, flag in ((a, transpose_a), (b, transpose_b)))
        remedy = "The first must have as many columns as the second has rows."
        raise ShapeError(f"matmul cannot multiply the shapes {left} and {right}", remedy=remedy)
    if a.ndim > 2 and b.ndim > 2:
        broadcast("matmul", [a.shape[:-2], b.shape[:-2]])
    return _multiplier(a_order, b_order, promote(dtype_of("matmul", a.dtype), dtype_of("matmul", b.dtype)))(a, b)


@cache
def _bias_adder(channel: int, dtype: str) -> Kernel:
    def bias_add(x: Any, bias: Any) -> Any:
        y = output_tensor(x.shape, dtype)
        for at in grid(x.shape):
            y[at] = x[at] + bias[at[channel]]
        return y

    return Kernel(bias_add)


def channel_axis(name: str, data_format: str) -> int:
    if data_format not in ("NCHW", "NCDHW", "NHWC"):
        raise ShapeError(f"{name} has no data_format {data_format!r}", remedy='Use "NCHW", "NCDHW" or "NHWC".')
    return -1 if data_format == "NHWC" else 1


def bias_add(x: Any, bias: Any, data_format: str = "NCHW") -> Any:
    """Adds one value to each channel."""
    x, bias = arrays((x, bias))
    channel = channel_axis("bias_add", data_format)
    if x.ndim < 2 or bias.shape != (x.shape[channel],):
        remedy = f"Give a tensor of rank 2 or more, and a vector as long as its axis {channel}."
        raise ShapeError(f"bias_add cannot add the shape {bias.shape} to {x.shape}", remedy=remedy)
    return _bias_adder(channel, promote(dtype_of("bias_add", x.dtype), dtype_of("bias_add", bias.dtype)).value)(x, bias)
