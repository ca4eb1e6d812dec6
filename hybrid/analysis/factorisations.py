"""Recognises a factorisation: a nest whose elements accumulate terms made of elements that it has finished earlier.

LU, Cholesky and triangular substitution are of this kind, in any order of their loops. Each term has a pivot, the
index at which it reads finished elements. That never comes after the written element's row, or its column, or both.
"""

from collections.abc import Callable
from dataclasses import dataclass

from hybrid.analysis.bounds import proves_less
from hybrid.analysis.places import Path, Place, leaves, loops_on
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import accesses, allocated, find, loops_in, touched, variables, written

ROW, COLUMN = -2, -1


@dataclass(frozen=True)
class Leaf:
    """A statement, and where it stands in the matrix of results."""

    stmt: ir.Stmt
    path: Path
    element: tuple[ir.Expr, ...]  # a row and a column, or one index where the results are a vector
    pivot: ir.Expr | None  # set if the statement accumulates terms

    @property
    def term_loop(self) -> ir.For:
        return [loop for loop in loops_on(self.path) if loop.var not in variables(self.element)][-1]


@dataclass(frozen=True)
class Factorisation:
    results: frozenset[ir.Buffer]
    sign: int  # -1 if the elements are finished from the last to the first
    axes: tuple[int, ...]
    ordered: tuple[int, ...]  # the axes on which no pivot comes after its element

    @property
    def free(self) -> int | None:
        return next((axis for axis in self.axes if axis not in self.ordered), None)

    def key(self, leaf: Leaf) -> ir.Expr:
        """It grows in the order that elements can be finished."""
        keys = [self.along(leaf, axis) for axis in self.ordered]
        return keys[0] if len(set(keys)) == 1 else build.op("min", *keys)

    def along(self, leaf: Leaf, axis: int) -> ir.Expr:
        return linear.mul(leaf.element[axis], self.sign if axis in self.ordered else 1)


def as_factorisation(place: Place, nest: ir.For, is_long: Callable[[ir.For], bool]) -> Factorisation | None:
    """Only if one of its loops over terms is long."""
    stored = written((nest,)) - allocated(nest.body)
    rank = max((len(buffer.shape) for buffer in stored), default=0)
    results = frozenset(buffer for buffer in stored if len(buffer.shape) == rank > 0)
    rereads = results & touched(find(nest, ir.Load))
    sums = [leaf for leaf in placed_leaves(nest, results) if leaf.pivot] if rereads else []
    for sign in (1, -1) if any(is_long(leaf.term_loop) for leaf in sums) else ():
        axes = (ROW, COLUMN)[-rank:]
        if ordered := tuple(axis for axis in axes if all(_trails(place, leaf, axis, sign) for leaf in sums)):
            return Factorisation(results, sign, axes, ordered)
    return None


def _trails(place: Place, leaf: Leaf, axis: int, sign: int) -> bool:
    assert leaf.pivot
    pivot, index = (linear.mul(each, sign) for each in (leaf.pivot, leaf.element[axis]))
    return proves_less(place.within(*leaf.path), pivot, index, or_equal=True)


def placed_leaves(nest: ir.For, results: frozenset[ir.Buffer]) -> list[Leaf]:
    """A statement that stores no result, such as a sum in a scalar, takes its place from the results around it."""
    found, changing = list(leaves((nest,))), written((nest,))
    stores = [[n for n in accesses(stmt) if not isinstance(n, ir.Load) and n.buffer in results] for stmt, _ in found]
    everywhere = [store for own in stores for store in own]
    reads = [index for load in find(nest, ir.Load) if load.buffer in results for index in load.indices[ROW:]]
    if not everywhere:
        return []
    axes = (ROW, COLUMN)[-len(everywhere[0].indices) :]
    moves = [
        (stmt.buffer, stmt.value) for stmt, _ in found if isinstance(stmt, ir.Store) and stmt.buffer not in results
    ]
    copies = {copy: value for copy, value in moves if isinstance(value, ir.Load) and value.buffer in results}
    placed = []
    everywhere = list({store.indices: store for store in everywhere}.values())
    reads = list(dict.fromkeys(reads))
    for (stmt, path), own in zip(found, stores, strict=True):
        choices = [[store.indices[axis] for store in own or everywhere] for axis in axes]
        element = tuple(
            _innermost(each, nest, path) or _innermost(reads, nest, path[:1]) or nest.var for each in choices
        )
        placed.append(Leaf(stmt, path, element, _pivot(stmt, path, element, changing, copies)))
    return placed


def _innermost(indices: list[ir.Expr], nest: ir.For, path: Path) -> ir.Expr | None:
    """Of the indices that have a value at the end of the path, the one that changes most often."""
    depths = {loop.var: depth for depth, loop in enumerate(loops_on(path), 1)}
    elsewhere = {loop.var for loop in loops_in((nest,))} - depths.keys()
    usable = [index for index in indices if not (variables(index) & elsewhere or touched(index))]
    return max(usable, key=lambda index: max((depths.get(var, 0) for var in variables(index)), default=0), default=None)


def _pivot(
    stmt: ir.Stmt, path: Path, element: tuple[ir.Expr, ...], changing: set[ir.Buffer], copies: dict[ir.Buffer, ir.Load]
) -> ir.Expr | None:
    """`copies` gives the finished element that each temporary holds, if that is all that it does."""
    if not isinstance(stmt, ir.Update):
        return None
    terms = {loop.var for loop in loops_on(path)} - variables(element) - variables(stmt.indices)
    loads = [copies.get(load.buffer, load) for load in find(stmt.value, ir.Load)]
    indices = [index for load in loads if load.buffer in changing for index in load.indices]
    usable = [index for index in indices if variables(index) & terms and not touched(index)]
    return min(usable, key=lambda index: len(variables(index)), default=None) if len(terms) == 1 else None
