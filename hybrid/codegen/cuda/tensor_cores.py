"""A 16x8x16 product as one `mma`, and the loads that give each lane its part of the operands."""

import ast
from collections.abc import Collection

from hybrid.codegen import syntax
from hybrid.codegen.cuda.abi import WARP
from hybrid.codegen.cuda.expressions import Expressions
from hybrid.codegen.cuda.fragments import COLUMNS, DEPTH, PAIR, ROWS, SIDE, Product, place_in_square
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import substitute
from hybrid.transforms.passes.simplify import simplify_expr


class TensorCores:
    def __init__(self, thread: ir.Var, shared: Collection[ir.Buffer]) -> None:
        self._lane, self._shared = build.op("mod", thread, ir.Const(WARP)), shared
        self._loaded: dict[tuple[ir.Expr, int], list[ast.expr]] = {}

    def forget(self) -> None:
        """Operands are reused only within a run of products, which cannot change them."""
        self._loaded.clear()

    def multiply(self, nest: ir.For, here: Expressions) -> None:
        code, product = here.code, Product.of(nest)
        assert product
        left = self._operand(product.left, product.row, ROWS, product.depth, here)
        right = self._operand(product.right, product.column, COLUMNS, product.depth, here)
        places = [(top, side) for top in range(0, ROWS, SIDE) for side in range(PAIR)]
        cells = [_at(product.cell, {product.row: ir.Const(i), product.column: ir.Const(j)}, here) for i, j in places]
        here.unpack(cells, code.call("mma", (product.left.dtype,), *left, *right, *map(here.value, cells)))

    def _operand(self, load: ir.Load, across: ir.Var, extent: int, depth: ir.Var, here: Expressions) -> list[ast.expr]:
        """A register for each square of the operand, with a pair along the depth in it."""
        key = substitute(load, {across: ir.Var("the counter across"), depth: ir.Var("the depth")}), extent
        if key not in self._loaded:
            whole = self._whole_squares(load, across, extent, depth, here)
            self._loaded[key] = whole or self._cell_by_cell(load, across, extent, depth, here)
        return self._loaded[key]

    def _whole_squares(
        self, load: ir.Load, across: ir.Var, extent: int, depth: ir.Var, here: Expressions
    ) -> list[ast.expr] | None:
        """With `ldmatrix`, for which each group of eight lanes gives the addresses of one square's rows."""
        offset = linear.offset(load.buffer, load.indices)
        steps = {var: linear.slope(offset, var) for var in (across, depth)}
        along, down = (depth, across) if steps[depth] == build.ONE else (across, depth)
        step = steps[down]
        if load.buffer not in self._shared or steps[along] != build.ONE or step is None:
            return None
        corner = substitute(offset, {across: build.ZERO, depth: build.ZERO})
        if not all(here.assumptions.is_aligned(None, part, SIDE) for part in (corner, step)):
            return None
        stacked, side = ir.Const(extent // SIDE), ir.Const(SIDE)
        count = extent // SIDE * (DEPTH // SIDE)
        square = build.op("mod", build.op("floordiv", self._lane, side), ir.Const(count))
        at = {
            across: linear.mul(build.op("mod", square, stacked), SIDE),
            depth: linear.mul(build.op("floordiv", square, stacked), SIDE),
        }
        at[down] = linear.add(at[down], build.op("mod", self._lane, side))
        order = "plain" if along == depth else "transposed"
        names = [here.code.fresh(f"{load.buffer.name}_pair") for _ in range(count)]
        here.code.assign(names, here.code.call("load_squares", (count, order), *here.address(_at(load, at, here))))
        return [syntax.node(name) for name in names]

    def _cell_by_cell(
        self, load: ir.Load, across: ir.Var, extent: int, depth: ir.Var, here: Expressions
    ) -> list[ast.expr]:
        row, first = place_in_square(self._lane)
        pairs = []
        for deep in range(0, DEPTH, SIDE):
            for top in range(0, extent, SIDE):
                places = ({across: linear.add(row, top), depth: linear.add(first, deep + k)} for k in range(PAIR))
                pair = here.code.call("pack", (), *(here.value(_at(load, at, here)) for at in places))
                pairs.append(here.code.named(pair, f"{load.buffer.name}_pair"))
        return pairs


def _at(load: ir.Load, counters: dict[ir.Var, ir.Expr], here: Expressions) -> ir.Load:
    return ir.Load(
        load.buffer, tuple(simplify_expr(index, here.ranges) for index in substitute(load.indices, counters))
    )
