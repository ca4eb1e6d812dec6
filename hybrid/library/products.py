"""The product of matrices in fractal layouts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid.array.functions import launch
from hybrid.array.operands import dtype_of
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.frontends.arrays.axes import broadcast_index, broadcast_shape
from hybrid.frontends.arrays.reductions import number_for_sums
from hybrid.frontends.script.intrinsics import grid, output_tensor
from hybrid.ir.dtypes import DType, promote
from hybrid.library.fractal import arranged, layout_named
from hybrid.library.operands import Extents, dtype_name, same, shape_of


def _product(x: Any, y: Any, bias: Any, left: Any, right: Any, result: Any, dtype: Any) -> Any:
    m_blocks, k_blocks, height, depth = arranged(x.shape[-4:], left)
    _, n_blocks, _, width = arranged(y.shape[-4:], right)
    batch = broadcast_shape(x.shape[:-4], y.shape[:-4])
    product = output_tensor(batch + arranged((m_blocks, n_blocks, height, width), result), dtype)
    for outer in grid(batch):
        in_x, in_y = broadcast_index(x.shape[:-4], outer), broadcast_index(y.shape[:-4], outer)
        for at in grid(product.shape[-4:]):
            m1, n1, m, n = arranged(at, result)
            total = number_for_sums(0, np.result_type(x, y, dtype))
            for k1 in range(k_blocks):
                for k in range(depth):
                    total += x[in_x + arranged((m1, k1, m, k), left)] * y[in_y + arranged((k1, n1, k, n), right)]
            if bias is not None:
                total += bias[n1 * width + n] if bias.ndim == 1 else bias[broadcast_index(bias.shape, outer + at)]
            product[outer + at] = total
    return product


def fractal_matmul(
    x: Any,
    y: Any,
    b: Any = None,
    out_dtype: Any = None,
    left_format: str = "zZ",
    right_format: str = "nZ",
    out_format: str = "zN",
    transpose_x: bool = False,
    transpose_y: bool = False,
    has_bias: bool = False,
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """`x @ y + b`, with AKG's arguments. A format is the layout of a matrix as it is stored, before any transposition.

    Axes before the last four broadcast. `b` broadcasts against the result, or is a vector with an item for each column.
    """
    left = layout_named("`left_format` of fractal_matmul", left_format)
    right = layout_named("`right_format` of fractal_matmul", right_format)
    result = layout_named("`out_format` of fractal_matmul", out_format)
    left, right = left.transposed() if transpose_x else left, right.transposed() if transpose_y else right
    x_shape, y_shape = shape_of("`x` of fractal_matmul", x, 4), shape_of("`y` of fractal_matmul", y, 4)
    m_blocks, k_blocks, height, depth = arranged(x_shape[-4:], left)
    y_blocks, n_blocks, y_depth, width = arranged(y_shape[-4:], right)
    if not (same(k_blocks, y_blocks) and same(depth, y_depth)):
        problem = f"`x` {x_shape} has {k_blocks} blocks of {depth} columns, but `y` {y_shape} has {y_blocks} blocks"
        remedy = "fractal_matmul needs these to agree. Check the formats and the transpositions."
        raise ShapeError(f"{problem} of {y_depth} rows", user_span(), remedy)
    x_batch, y_batch = x_shape[:-4], y_shape[:-4]
    if not all(same(a, b) or same(a, 1) or same(b, 1) for a, b in zip(x_batch[::-1], y_batch[::-1], strict=False)):
        problem = f"fractal_matmul cannot broadcast the batch axes {x_batch} and {y_batch}"
        raise ShapeError(problem, user_span(), "Counting from the last, extents must be equal or 1.")
    shape = broadcast_shape(x_batch, y_batch) + arranged((m_blocks, n_blocks, height, width), result)

    if b is not None:
        _require_bias(shape_of("the bias of fractal_matmul", b), shape, n_blocks * width)
        _float_dtype("the bias", dtype_name(b))
    elif has_bias:
        raise ShapeError("fractal_matmul is told has_bias=True, but `b` is None", user_span(), "Pass the bias.")
    if (bypass := (attrs or {}).get("bypass", 0)) not in (0, 1, 2):  # Ascend's choice of cache, which changes nothing
        raise CompileError(f'attrs["bypass"] of fractal_matmul is {bypass!r}', user_span(), "Use 0, 1 or 2.")
    operands = promote(_float_dtype("`x`", dtype_name(x)), _float_dtype("`y`", dtype_name(y)))
    stored = operands if out_dtype is None else _float_dtype("`out_dtype`", out_dtype)
    return launch("fractal_matmul", _product, x, y, b, left=left, right=right, result=result, dtype=stored.value)


def _float_dtype(title: str, spelling: Any) -> DType:
    if not (dtype := dtype_of("fractal_matmul", spelling)).is_float:
        raise ShapeError(f"{title} of fractal_matmul is {dtype}", user_span(), "Use a floating-point dtype.")
    return dtype


def _require_bias(bias: Extents, result: Extents, columns: Any) -> None:
    if len(bias) == 1:
        fits = same(bias[0], columns)
    else:
        pairs = zip(bias[::-1], result[::-1], strict=False)
        fits = len(bias) <= len(result) and all(same(own, 1) or same(own, wanted) for own, wanted in pairs)
    if not fits:
        remedy = f"Give a vector of {columns} items, or a tensor that broadcasts to {result}."
        raise ShapeError(f"the bias of fractal_matmul has the shape {bias}", user_span(), remedy)
