"""MATRIX nests: how a 16x8 tile and its operands are dealt out among a warp's lanes, and their product by `mma`."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybrid.analysis.contractions import matrix_factors
from hybrid.codegen import syntax
from hybrid.codegen.cuda.expressions import Expressions
from hybrid.codegen.cuda.storage import elements
from hybrid.errors import InternalError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.rebuilding import Names, clone, map_blocks, substitute
from hybrid.ir.traversal import accesses, loops_in, variables
from hybrid.transforms.passes.simplify import simplify_expr

ROWS, COLUMNS = 16, 8
SIDE = 8  # every fragment is made of squares with this many rows
PAIR = 2  # neighbouring sums that a lane holds in a square
_ROW_BYTES, _WORD_BYTES = 16, 4  # of a square of factors, and of a lane's part of that row
_DEEP = 2  # squares along the terms of one nest
_LANES_IN_ROW = ir.Const(SIDE // PAIR)
_ACROSS, _DEPTH = ir.Var("the index across"), ir.Var("the depth")  # the spaces keep them apart from a program's names


@dataclass(frozen=True)
class _Square:
    """Eight rows or columns of a factor, by 16 bytes of terms. Each lane holds one word of it, in a register."""

    factor: ir.Load  # in terms of _ACROSS and _DEPTH
    top: int
    deep: int

    def offset(self, across: ir.Expr = build.ZERO, depth: ir.Expr = build.ZERO) -> ir.Expr:
        at = {_ACROSS: linear.add(across, self.top), _DEPTH: linear.add(depth, self.deep)}
        return linear.add(substitute(linear.offset(self.factor.buffer, self.factor.indices), at))


@dataclass(frozen=True)
class Product:
    """`element += left * right`, in the element's dtype, for every row, column and depth."""

    row: ir.Var
    column: ir.Var
    element: ir.Load
    left: list[_Square]  # down the rows first, and then along the terms
    right: list[_Square]

    @staticmethod
    def of(nest: ir.For) -> Product | None:
        columns = _columns(nest)
        match columns.body:
            case (ir.For(depth, ir.Const(0), ir.Const(trips), (ir.Update() as update,)),):
                pass
            case _:
                return None
        match matrix_factors((update,)):
            case ir.Load() as left, ir.Load() as right if trips * left.dtype.size == _DEEP * _ROW_BYTES:
                pass
            case _:
                return None
        if nest.var in variables(right):
            left, right = right, left
        if nest.var in variables(right) or columns.var in variables(left):
            return None

        def squares(factor: ir.Load, across: ir.Var, extent: int) -> list[_Square]:
            named, depths = (
                substitute(factor, {across: _ACROSS, depth: _DEPTH}),
                range(0, int(trips), int(trips) // _DEEP),
            )
            return [_Square(named, top, deep) for deep in depths for top in range(0, extent, SIDE)]

        factors = squares(left, nest.var, ROWS), squares(right, columns.var, COLUMNS)
        return Product(nest.var, columns.var, ir.Load(update.buffer, update.indices), *factors)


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


def multiply(nests: Sequence[ir.For], here: Expressions) -> None:
    """A run of products, which cannot change their factors. So each square is loaded once, when it is first needed."""
    products = [product for nest in nests if (product := Product.of(nest))]
    held: dict[_Square, ast.expr] = {}
    for number, product in enumerate(products):
        if product.left[0] not in held:
            held |= _loaded(product.left, here)
        if product.right[0] not in held:
            later = (each.right for each in products[number:] if each.right[0] not in (*held, product.right[0]))
            held |= _whole_squares(product.right + next(later, []), here) or _loaded(product.right, here)
        _instructions(product, held, here)


def _instructions(product: Product, held: dict[_Square, ast.expr], here: Expressions) -> None:
    """As many as it takes in the shape that this generation has."""
    dtypes = product.left[0].factor.dtype, product.right[0].factor.dtype
    rows, _, terms = shape = here.generation.tensor_cores[dtypes[0]]
    for deep in range(0, _DEEP * _ROW_BYTES // dtypes[0].size, terms):
        for top in range(0, ROWS, rows):
            left = [each for each in product.left if each.top - top in range(rows)]
            factors = [held[each] for each in left + product.right if each.deep - deep in range(terms)]
            places = [(ir.Const(row), ir.Const(side)) for row in range(top, top + rows, SIDE) for side in range(PAIR)]
            sums = [_at(product.element, {product.row: i, product.column: j}, here) for i, j in places]
            here.unpack(sums, here.code.call("mma", (*shape, *dtypes), *factors, *map(here.value, sums), name="mma"))


def _loaded(squares: list[_Square], here: Expressions) -> dict[_Square, ast.expr]:
    return _whole_squares(squares, here) or {square: _element_by_element(square, here) for square in squares}


def _whole_squares(squares: list[_Square], here: Expressions) -> dict[_Square, ast.expr]:
    """With `ldmatrix`, for which each group of eight lanes gives the addresses of one square's rows, if it can.

    It turns a square over only as 16-bit elements.
    """
    first, buffer, length = squares[0], squares[0].factor.buffer, _ROW_BYTES // squares[0].factor.dtype.size
    steps = {var: linear.slope(first.offset(_ACROSS, _DEPTH), var) for var in (_ACROSS, _DEPTH)}
    along, down = (_DEPTH, _ACROSS) if steps[_DEPTH] == build.ONE or length > SIDE else (_ACROSS, _DEPTH)
    if buffer not in here.storage.shared or steps[along] != build.ONE or (step := steps[down]) is None:
        return {}
    gaps = [linear.sub(each.offset(_ACROSS, _DEPTH), first.offset(_ACROSS, _DEPTH)) for each in squares]
    if any(each.factor.buffer != buffer for each in squares) or not all(isinstance(gap, ir.Const) for gap in gaps):
        return {}
    if not all(here.assumptions.is_aligned(None, part, length) for part in (first.offset(), step, *gaps)):
        return {}

    def digit(unit: int, base: int) -> ir.Expr:
        return build.op("mod", build.op("floordiv", here.lane, ir.Const(unit)), ir.Const(base))

    # Four squares lie at the corners of a parallelogram, so each bit of a square's number adds a constant.
    moves = [linear.mul(digit(SIDE * bit, 2), gaps[bit]) for bit in (1, 2) if bit < len(squares)]
    offset = simplify_expr(linear.add(first.offset(), linear.mul(digit(1, SIDE), step), *moves), here.ranges)
    row = ir.Load(replace(buffer, shape=(ir.Const(elements(buffer)),), strides=None), (offset,))
    order = "plain" if along == _DEPTH else "transposed"
    names = [here.code.fresh(f"{buffer.name}_word") for _ in squares]
    here.code.assign(names, here.code.call("load_squares", (len(squares), order), *here.address(row)))
    return dict(zip(squares, map(syntax.node, names), strict=True))


def _element_by_element(square: _Square, here: Expressions) -> ast.expr:
    count = _WORD_BYTES // square.factor.dtype.size
    row, first = (
        build.op("floordiv", here.lane, _LANES_IN_ROW),
        linear.mul(build.op("mod", here.lane, _LANES_IN_ROW), count),
    )
    places = ({_ACROSS: linear.add(row, square.top), _DEPTH: linear.add(first, square.deep + k)} for k in range(count))
    word = here.code.call("pack", (), *(here.value(_at(square.factor, at, here)) for at in places))
    return here.code.named(word, f"{square.factor.buffer.name}_word")


def _at(load: ir.Load, induction_vars: dict[ir.Var, ir.Expr], here: Expressions) -> ir.Load:
    indices = substitute(load.indices, induction_vars)
    return ir.Load(load.buffer, tuple(simplify_expr(index, here.ranges) for index in indices))
