"""The fractal layouts, which store a matrix as a matrix of small blocks.

In a layout's name the capital is the order of the blocks, and the small letter the order within one: z is row-major,
and n column-major.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hybrid.array.functions import dtype_of, integers, launch
from hybrid.array.tensor import Tensor
from hybrid.dispatch.placement import foreign_library
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.frontends.arrays.axes import Index, broadcast_index, broadcast_shape
from hybrid.frontends.arrays.reductions import number_for_sums
from hybrid.frontends.script.intrinsics import grid, output_tensor
from hybrid.frontends.te.tensor import Tensor as SymbolicTensor
from hybrid.frontends.tir.expr import IntImm
from hybrid.frontends.tir.functor import structural_equal
from hybrid.ir.dtypes import DType, promote

BLOCK = 16
Extents = tuple[Any, ...]  # each an int or a te expression


class Layout(NamedTuple):
    """Each is the step that reads a pair of axes as (row, column): -1 where the column comes first."""

    blocks: int
    elements: int

    def transposed(self) -> "Layout":
        """The layout in which the same memory holds the transpose."""
        return Layout(-self.blocks, -self.elements)


_LAYOUTS = {"zZ": Layout(1, 1), "zN": Layout(-1, 1), "nZ": Layout(1, -1), "nN": Layout(-1, -1)}


def layout_named(title: str, name: Any) -> Layout:
    if not isinstance(name, str) or name not in _LAYOUTS:
        raise ShapeError(f"{title} is {name!r}, which is not a layout", user_span(), f"Use {', '.join(_LAYOUTS)}.")
    return _LAYOUTS[name]


def arranged(items: Index, layout: Layout) -> Index:
    """(row of blocks, column of blocks, row, column) in the order of the layout's axes, or the other way round."""
    return items[:2][:: layout.blocks] + items[2:][:: layout.elements]


def _split(x: Any, layout: Any, height: Any, width: Any) -> Any:
    batch, rows, columns = x.shape[:-2], x.shape[-2], x.shape[-1]
    extents = ((rows + height - 1) // height, (columns + width - 1) // width, height, width)
    fractal = output_tensor(batch + arranged(extents, layout), x.dtype)
    for n in grid(batch):
        for at in grid(fractal.shape[-4:]):
            block_row, block_column, row, column = arranged(at, layout)
            i, j = block_row * height + row, block_column * width + column
            if i < rows and j < columns:
                fractal[n + at] = x[(*n, i, j)]
    return fractal


def _joined(x: Any, layout: Any, size: Any) -> Any:
    block_rows, block_columns, height, width = arranged(x.shape[-4:], layout)
    rows, columns = size if size else (block_rows * height, block_columns * width)
    matrix = output_tensor((*x.shape[:-4], rows, columns), x.dtype)
    for n in grid(x.shape[:-4]):
        for block_row, row, block_column, column in grid((block_rows, height, block_columns, width)):
            i, j = block_row * height + row, block_column * width + column
            if i < rows and j < columns:
                matrix[(*n, i, j)] = x[n + arranged((block_row, block_column, row, column), layout)]
    return matrix


def to_fractal(x: Any, layout: str = "zZ", block: int | tuple[int, int] = BLOCK) -> Any:
    """The matrix in the last two axes as four axes of blocks, padded with zeros. `block` may be (height, width)."""
    shape_of("`x` of to_fractal", x, least_rank=2)
    sides = integers("to_fractal", "block", block)
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise ShapeError(f"a block cannot have the size {block}", user_span(), "Give one or two positive integers.")
    order = layout_named("`layout` of to_fractal", layout)
    return launch("to_fractal", _split, x, layout=order, height=sides[0], width=sides[-1])


def from_fractal(x: Any, layout: str = "zZ", shape: tuple[int, int] | None = None) -> Any:
    """The matrix that the last four axes hold. `shape` is its rows and columns without the padding."""
    order = layout_named("`layout` of from_fractal", layout)
    block_rows, block_columns, height, width = arranged(shape_of("`x` of from_fractal", x, least_rank=4)[-4:], order)
    if shape is None:
        return launch("from_fractal", _joined, x, layout=order, size=())
    size, whole = integers("from_fractal", "shape", shape), (block_rows * height, block_columns * width)
    if len(size) != 2 or not all(isinstance(most, int) and 0 <= n <= most for n, most in zip(size, whole, strict=True)):
        problem = f"from_fractal cannot take the shape {size} from a matrix of {whole}"
        raise ShapeError(problem, user_span(), "Give the rows and columns, no more than the blocks hold.")
    return launch("from_fractal", _joined, x, layout=order, size=size)


def shape_of(title: str, operand: Any, least_rank: int = 0) -> Extents:
    if not isinstance(operand, Tensor | SymbolicTensor | np.ndarray) and not foreign_library(operand):
        remedy = "Pass a NumPy or DLPack array, a hybrid.Tensor or a te tensor."
        raise ShapeError(f"{title} is a {type(operand).__name__}", user_span(), remedy)
    shape = tuple(extent.value if isinstance(extent, IntImm) else extent for extent in operand.shape)
    if len(shape) < least_rank:
        raise ShapeError(f"{title} has the shape {shape}", user_span(), f"Give one of rank {least_rank} or more.")
    return shape


def dtype_name(operand: Any) -> str:
    return str(getattr(operand.dtype, "name", operand.dtype)).removeprefix("torch.")


def same(first: Any, second: Any) -> bool:
    """Whether two extents are certain to be equal."""
    if isinstance(first, int) or isinstance(second, int):
        return isinstance(first, int) and isinstance(second, int) and first == second
    return structural_equal(first, second)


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
