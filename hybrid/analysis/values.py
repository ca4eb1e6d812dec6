"""Names for the values in memory, so that a proof can use what a test or a clamp has shown about an index."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, DType
from hybrid.ir.operators import OPERATORS, Rule
from hybrid.ir.traversal import find, map_operands, node_count, statements, touched

_EXACT = ("min", "max", "floor", "ceil", "trunc", "round")  # a math function may differ between vectors and scalars
_LARGEST = 60  # nodes in a formula that is worth remembering


@dataclass(frozen=True)
class Values:
    """What is known at one point of a program. Equal formulas from `of` have equal values, wherever they were made."""

    followed: frozenset[ir.Buffer]
    _cells: dict[ir.Load, ir.Expr] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=count)

    @staticmethod
    def behind_checks(block: ir.Block) -> Values:
        """Follows only the buffers on which a check may depend, and the variables that hold tests of them."""
        followed = touched(find(block, ir.Check))
        stores = [stmt for stmt in statements(block) if isinstance(stmt, ir.Store) and not stmt.indices]
        while more := touched([store.value for store in stores if store.buffer in followed]) - followed:
            followed |= more
        tests = {store.buffer for store in stores if store.buffer.dtype is BOOL and touched(store.value) & followed}
        return Values(frozenset(followed | tests))

    def of(self, expr: ir.Expr) -> ir.Expr:
        """A formula that loads from no followed buffer."""
        if not self.followed:
            return expr
        match expr := map_operands(expr, self.of):
            case ir.Load(buffer, indices) if buffer in self.followed:
                return self._unknown(expr) if touched(indices) else self._cells.setdefault(expr, self._unknown(expr))
            case ir.Op(name) if expr.dtype.is_float and name not in _EXACT:
                return self._unknown(expr)
            case ir.Op(name, args) if OPERATORS[name].rule is Rule.COMPARE and _is_narrow(args[0].dtype):
                return replace(expr, args=tuple(build.cast(arg, INT64) for arg in args))
        return expr

    def without(self, buffers: Collection[ir.Buffer]) -> Values:
        """A copy, for after these may have been written."""
        return replace(self, _cells={cell: value for cell, value in self._cells.items() if cell.buffer not in buffers})

    def after(self, store: ir.Store) -> Values:
        if store.buffer not in self.followed:
            return self
        value, later = self.of(store.value), self.without([store.buffer])
        if not store.indices and not touched(value) and node_count(value) <= _LARGEST:
            later._cells[ir.Load(store.buffer)] = value
        return later

    def _unknown(self, expr: ir.Expr) -> ir.Expr:
        return ir.Var(f"value {next(self._numbers)}?", expr.dtype)


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_integer and dtype.size < INT64.size
