"""MATRIX nests: how a 16x8 tile and its operands are dealt out among a warp's lanes, and their product as an `mma`."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace

from hybrid.codegen import syntax
from hybrid.codegen.cuda.expressions import Expressions
from hybrid.errors import InternalError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32
from hybrid.ir.nodes import LoopKind
from hybrid.ir.rebuilding import Names, clone, map_blocks, substitute
from hybrid.ir.traversal import accesses, loops_in, variables
from hybrid.transforms.passes.simplify import simplify_expr

ROWS, COLUMNS, DEPTH = 16, 8, 16
SIDE = 8  # every fragment is made of squares of this side, in which a lane holds two neighbouring elements of one row
PAIR = 2
_LANES_IN_ROW = ir.Const(SIDE // PAIR)
Operands = dict[tuple[ir.Expr, int], list[ast.expr]]  # those that are in registers


@dataclass(frozen=True)
class Product:
    """`element += f32(left) * f32(right)` for every row, column and depth."""

    row: ir.Var
    column: ir.Var
    depth: ir.Var
    element: ir.Load
    left: ir.Load
    right: ir.Load

    @staticmethod
    def of(nest: ir.For) -> Product | None:
        columns = _columns(nest)
        match columns.body:
            case (ir.For(depth, ir.Const(0), ir.Const(trips), (ir.Update(op="add") as update,)),) if trips == DEPTH:
                pass
            case _:
                return None
        match update.value:
            case ir.Op("mul", (ir.Cast(ir.Load() as left), ir.Cast(ir.Load() as right)), dtype) if dtype is FLOAT32:
                if nest.var in variables(right):
                    left, right = right, left
                is_outer = nest.var not in variables(right) and columns.var not in variables(left)
                if is_outer and left.dtype is right.dtype and left.dtype.is_half:
                    return Product(nest.var, columns.var, depth, ir.Load(update.buffer, update.indices), left, right)
        return None


def _columns(nest: ir.For) -> ir.For:
    match nest:
        case ir.For(_, ir.Const(0), ir.Const(m), (ir.For(_, ir.Const(0), ir.Const(n)) as inner,)):
            if (m, n) == (ROWS, COLUMNS):
                return inner
    raise InternalError(f"the matrix loop {nest.name} does not head a {ROWS}x{COLUMNS} nest", nest.span)


def matrix_nests(block: ir.Block) -> list[ir.For]:
    return [loop for loop in loops_in(block) if loop.kind is LoopKind.MATRIX]


def place_in_square(lane: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The row that a lane has a pair in, and the first of its two columns."""
    return build.op("floordiv", lane, _LANES_IN_ROW), linear.mul(build.op("mod", lane, _LANES_IN_ROW), PAIR)


def is_fragment(buffer: ir.Buffer, body: ir.Block) -> bool:
    """Whether only MATRIX nests use it, and each lane only the elements that it holds."""
    own = [
        use.indices[-2:] == (nest.var, _columns(nest).var)
        for nest in matrix_nests(body)
        for use in accesses(nest, buffer)
    ]
    return bool(own) and all(own) and len(own) == len(accesses(body, buffer))


def fragment_of(buffer: ir.Buffer) -> ir.Buffer:
    return replace(buffer, shape=(*buffer.shape[:-2], ir.Const(ROWS // SIDE), ir.Const(PAIR)), strides=None)


def fragment_indices(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
    *tile, row, column = indices
    return *tile, build.op("floordiv", row, ir.Const(SIDE)), build.op("mod", column, ir.Const(PAIR))


def own_elements(nest: ir.For, lane: ir.Expr, names: Names) -> ir.Block:
    """The iterations of an element-wise nest that fall to a lane."""
    columns, (row, first) = _columns(nest), place_in_square(lane)
    pairs = []
    for top in range(0, ROWS, SIDE):
        side = ir.Var(names.fresh(columns.name))
        at = {nest.var: linear.add(row, top), columns.var: linear.add(first, side)}
        body = substitute(clone(columns.body, names), at)
        pairs.append(ir.For(side, build.ZERO, ir.Const(PAIR), body, LoopKind.VECTOR, PAIR, span=nest.span))
    return tuple(pairs)


def with_tiles_written_out(block: ir.Block, names: Names) -> ir.Block:
    """Unrolls the loops that choose among the tiles of an accumulator, as registers cannot be indexed."""
    products = [product for nest in matrix_nests(block) if (product := Product.of(nest))]
    uses = [use for buffer in {product.element.buffer for product in products} for use in accesses(block, buffer)]
    choosers = {var for use in uses for var in variables(use.indices[:-2])}

    def write_out(inner: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in inner:
            match map_blocks(stmt, write_out):
                case ir.For(var, ir.Const(start), ir.Const(stop), body, LoopKind.SERIAL) if var in choosers:
                    for count in range(int(start), int(stop)):
                        result += substitute(clone(body, names), {var: ir.Const(count)})
                case other:
                    result.append(other)
        return tuple(result)

    return write_out(block) if choosers else block


def multiply(nest: ir.For, loaded: Operands, here: Expressions) -> None:
    code, product = here.code, Product.of(nest)
    assert product

    def operand(load: ir.Load, across: ir.Var, extent: int) -> list[ast.expr]:
        """A register for each square of the operand, with a pair along the depth in it."""
        key = substitute(load, {across: ir.Var("the index across"), product.depth: ir.Var("the depth")}), extent
        if key not in loaded:
            place = load, across, extent, product.depth, here
            loaded[key] = _whole_squares(*place) or _element_by_element(*place)
        return loaded[key]

    left, right = operand(product.left, product.row, ROWS), operand(product.right, product.column, COLUMNS)
    places = [(ir.Const(top), ir.Const(side)) for top in range(0, ROWS, SIDE) for side in range(PAIR)]
    elements = [_at(product.element, {product.row: i, product.column: j}, here) for i, j in places]
    here.unpack(elements, code.call("mma", (product.left.dtype,), *left, *right, *map(here.value, elements)))


def _whole_squares(
    load: ir.Load, across: ir.Var, extent: int, depth: ir.Var, here: Expressions
) -> list[ast.expr] | None:
    """With `ldmatrix`, for which each group of eight lanes gives the addresses of one square's rows."""
    offset = linear.offset(load.buffer, load.indices)
    steps = {var: linear.slope(offset, var) for var in (across, depth)}
    along, down = (depth, across) if steps[depth] == build.ONE else (across, depth)
    step = steps[down]
    if load.buffer not in here.storage.shared or steps[along] != build.ONE or step is None:
        return None
    corner = substitute(offset, {across: build.ZERO, depth: build.ZERO})
    if not all(here.assumptions.is_aligned(None, part, SIDE) for part in (corner, step)):
        return None
    stacked, side = ir.Const(extent // SIDE), ir.Const(SIDE)
    count = extent // SIDE * (DEPTH // SIDE)
    square = build.op("mod", build.op("floordiv", here.lane, side), ir.Const(count))
    at = {
        across: linear.mul(build.op("mod", square, stacked), SIDE),
        depth: linear.mul(build.op("floordiv", square, stacked), SIDE),
    }
    at[down] = linear.add(at[down], build.op("mod", here.lane, side))
    order = "plain" if along == depth else "transposed"
    names = [here.code.fresh(f"{load.buffer.name}_pair") for _ in range(count)]
    here.code.assign(names, here.code.call("load_squares", (count, order), *here.address(_at(load, at, here))))
    return [syntax.node(name) for name in names]


def _element_by_element(load: ir.Load, across: ir.Var, extent: int, depth: ir.Var, here: Expressions) -> list[ast.expr]:
    row, first = place_in_square(here.lane)
    pairs = []
    for deep in range(0, DEPTH, SIDE):
        for top in range(0, extent, SIDE):
            places = ({across: linear.add(row, top), depth: linear.add(first, deep + k)} for k in range(PAIR))
            pair = here.code.call("pack", (), *(here.value(_at(load, at, here)) for at in places))
            pairs.append(here.code.named(pair, f"{load.buffer.name}_pair"))
    return pairs


def _at(load: ir.Load, induction_vars: dict[ir.Var, ir.Expr], here: Expressions) -> ir.Load:
    indices = substitute(load.indices, induction_vars)
    return ir.Load(load.buffer, tuple(simplify_expr(index, here.ranges) for index in indices))
