"""Matrix products, and the bias that follows one."""

from typing import Any

import numpy as np

from hybrid.array.functions import launch
from hybrid.errors import ShapeError
from hybrid.frontends.arrays.products import transposed_matmul
from hybrid.ops.operands import arrays


def matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """NumPy's: the last two axes are a matrix, and any before them broadcast."""
    flags = {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
    return launch("matmul", transposed_matmul, *arrays((a, b)), **flags)


def channel_axis(name: str, data_format: str) -> int:
    if data_format not in ("NCHW", "NCDHW", "NHWC"):
        raise ShapeError(f"{name} has no data_format {data_format!r}", remedy='Use "NCHW", "NCDHW" or "NHWC".')
    return -1 if data_format == "NHWC" else 1


def _biased(x: Any, bias: Any, inner: Any) -> Any:
    return np.add(x, bias[(...,) + (None,) * inner])


def bias_add(x: Any, bias: Any, data_format: str = "NCHW") -> Any:
    """Adds one value to each channel."""
    x, bias = arrays((x, bias))
    channel = channel_axis("bias_add", data_format)
    if x.ndim < 2 or bias.shape != (x.shape[channel],):
        remedy = f"Give a tensor of rank 2 or more, and a vector as long as its axis {channel}."
        raise ShapeError(f"bias_add cannot add the shape {bias.shape} to {x.shape}", remedy=remedy)
    return launch("bias_add", _biased, x, bias, inner=len(x.shape[channel:]) - 1)
