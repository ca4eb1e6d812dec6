"""The fractal layouts, which store a matrix as a matrix of small blocks.

In a layout's name the capital is the order of the blocks, and the small letter the order within one: z is row-major,
and n column-major.
"""

from typing import Any, NamedTuple

from hybrid.array.functions import launch
from hybrid.array.operands import integers
from hybrid.errors import ShapeError, user_span
from hybrid.frontends.arrays.axes import Index
from hybrid.frontends.script.intrinsics import grid, output_tensor
from hybrid.library.operands import shape_of

BLOCK = 16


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
