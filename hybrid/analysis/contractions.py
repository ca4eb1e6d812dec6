"""Recognises contractions, for both planners, for fusion and for differentiation.

A contraction is a reduction inside two independent loops, each of which rereads an operand that the other steps
through. A tile of its results then shares every load. The operators do not matter: a matrix product, a convolution,
a table of distances and a min-plus product are all contractions.

A loop is *free* if its iterations have results of their own. The others count a result's *terms*.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, permutations

from hybrid.analysis.places import Path, band, loops_on, statement_paths
from hybrid.ir import build, traversal
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, INT32, DType
from hybrid.ir.operators import COSTLY, OPERATORS
from hybrid.ir.traversal import (
    Tree,
    allocated_in,
    find,
    loops_in,
    may_fault,
    statements,
    touched,
    variables,
    written,
)

_BYTES = {DType.INT8, DType.UINT8}


@dataclass(frozen=True)
class Contraction:
    """One way to read a nest as a product of rows and columns."""

    free: list[ir.For]
    reduction: list[ir.For]
    row: ir.For
    column: ir.For
    row_operands: list[ir.Expr]  # vary with the row and not with the column
    column_operands: list[ir.Expr]

    def loops(self, rows: bool, columns: bool) -> list[ir.For]:
        """The free loops that step through just these sides' operands."""
        down, across = variables(self.row_operands), variables(self.column_operands)
        return [loop for loop in self.free if (loop.var in down, loop.var in across) == (rows, columns)]


def contractions(free: list[ir.For], reduction: list[ir.For], sides: Sequence[ir.For]) -> Iterator[Contraction]:
    """For two perfect nests, one inside the other: each choice of a row and a column among `sides` that makes one."""

    @cache
    def operands(along: ir.Var, across: ir.Var) -> list[ir.Expr]:
        return shared_operands(free[0], reduction[-1].body, along, across)

    for row, column in permutations(sides, 2):
        if (down := operands(row.var, column.var)) and (across := operands(column.var, row.var)):
            yield Contraction(free, reduction, row, column, down, across)


def reread_each_other(uses: Sequence[set[ir.Var]], free: Iterable[ir.Var]) -> bool:
    """The quick test, given the variables of each operand."""

    def rereads(first: ir.Var, second: ir.Var) -> bool:
        return any(first not in used and second in used for used in uses)

    return any(rereads(a, b) and rereads(b, a) for a, b in combinations(free, 2))


def shared_operands(nest: ir.For, body: ir.Block, along: ir.Var, across: ir.Var) -> list[ir.Expr]:
    """The largest expressions that read tensors or are costly, and vary with one loop variable and not the other."""
    changing = written((nest,))

    def search(node: ir.Expr | ir.Stmt) -> Iterator[ir.Expr]:
        is_shared = isinstance(node, ir.Expr) and across not in variables(node) and not touched(node) & changing
        if isinstance(node, ir.Expr) and is_shared and (isinstance(node, ir.Load) or not may_fault(node)):
            is_operand = any(buffer.shape for buffer in touched(node)) or costly_parts(node)
            yield from [node] if along in variables(node) and is_operand else []
            return
        for operand in traversal.value_operands(node):
            yield from search(operand)

    return list({operand: None for stmt in statements(body) for operand in search(stmt)})


def costly_parts(tree: Tree) -> list[ir.Op]:
    return [op for op in find(tree, ir.Op) if OPERATORS[op.name].cost >= COSTLY]


def free_loops(update: ir.Update, path: Path) -> list[ir.For]:
    """The loops whose iterations accumulate into different elements, or each into accumulators of their own."""
    indexing = variables(update.indices)
    return [loop for loop in loops_on(path) if loop.var in indexing or update.buffer in allocated_in(loop)]


def is_contraction(update: ir.Update, free: list[ir.For]) -> bool:
    return reread_each_other([variables(load) for load in find(update.value, ir.Load)], (loop.var for loop in free))


def has_contraction(nest: ir.For) -> bool:
    """Whether the nest is worth a closer look: a reduction, in two loops that reread each other's operands."""
    return any(
        reread_each_other(
            [*_variables_of_loads(loops[-1]), *map(variables, costly_parts(stmt))],
            (loop.var for loop in free_loops(stmt, path)),
        )
        for stmt, path in statement_paths((nest,))
        if isinstance(stmt, ir.Update) and len(loops := loops_on(path)) > 2
    )


@ir.remembered
def _variables_of_loads(loop: ir.For) -> list[set[ir.Var]]:
    return [set(each) for each in {frozenset(variables(load)) for load in find(loop.body, ir.Load)}]


def tiled_reductions(nest: ir.Stmt) -> list[ir.For]:
    """The reduction loop of each contraction that can have a register tile as it stands."""
    found = {}
    for update, path in statement_paths((nest,)):
        if isinstance(update, ir.Update) and len(path) > 2 and (free := free_loops(update, path)):
            perfect = [loop for loop in free if any(inner is free[-1] for inner in band(loop))]
            match [stmt for stmt in free[-1].body if loops_in((stmt,))]:
                case [ir.For() as only] if free[-1] is not loops_on(path)[-1]:
                    if is_contraction(update, band(perfect[0])[: len(free) - free.index(perfect[0])]):
                        found[only.name] = only
    return list(found.values())


def rereads_matrix(row: ir.For) -> bool:
    """Whether a reduction two loops down reads a matrix that is the same for every iteration of this loop."""
    return any(
        row.var not in variables(load) and {middle.var, inner.var} <= variables(load)
        for middle in loops_in(row.body)
        for inner in loops_in(middle.body)
        if find(inner, ir.Update)
        for load in find(inner, ir.Load)
    )


def is_reduction(loop: ir.For) -> bool:
    """Whether it is a perfect nest that accumulates into the same elements throughout."""
    loops = band(loop)
    updates = find(loops[-1].body, ir.Update)
    stays = not variables([index for update in updates for index in update.indices]) & {each.var for each in loops}
    return bool(updates) and stays and not loops_in(loops[-1].body)


def half_factors(body: ir.Block) -> tuple[ir.Expr, ir.Expr] | None:
    """For a body that only adds the product of two 16-bit floats of one dtype to a float32, those two."""
    match body:
        case (ir.Update(total, _, ir.Op("mul", (ir.Cast(a), ir.Cast(b))), "add"),) if total.dtype is FLOAT32:
            if a.dtype.is_half and a.dtype is b.dtype and total not in touched((a, b)):
                return a, b
    return None


def matrix_factors(body: ir.Block) -> tuple[ir.Expr, ir.Expr] | None:
    """For a body in the form that tensor cores take: `half_factors`, or two bytes whose product it adds to an int32."""
    match body:
        case (ir.Update(total, _, ir.Op("mul", (ir.Cast(a), ir.Cast(b))), "add"),) if total.dtype is INT32:
            return (a, b) if {a.dtype, b.dtype} <= _BYTES and total not in touched((a, b)) else None
    return half_factors(body)


@dataclass(frozen=True)
class Term:
    """A body that only adds a product to an element, or takes it away, wherever some tests of indices hold."""

    update: ir.Update
    product: ir.Op
    is_negated: bool
    tests: list[ir.Expr]

    @staticmethod
    def of(body: ir.Block) -> "Term | None":
        match body:
            case (ir.If(test, then, ()),) if traversal.is_arithmetic(test) and (term := Term.of(then)):
                return replace(term, tests=[*traversal.conjuncts(test), *term.tests])
            case (ir.Update(total, _, value, "add") as update,) if total not in touched(value):
                if is_negated := isinstance(value, ir.Op) and value.name == "neg":
                    (value,) = traversal.operands(value)
                if isinstance(value, ir.Cast) and value.dtype.is_integer and value.value.dtype.is_integer:
                    value = value.value
                if isinstance(value, ir.Op) and value.name == "mul" and value.dtype is not BOOL:
                    return Term(update, value, is_negated, [])
        return None

    @property
    def factors(self) -> list[ir.Expr]:
        """Without the conversions that only widen a byte or a 16-bit float."""
        return [each.value if isinstance(each, ir.Cast) and _is_widened(each) else each for each in self.product.args]

    def matrix_dtypes(self, most_terms: float) -> tuple[DType, DType] | None:
        """Those in which tensor cores could take the factors, and give the same sum of up to so many terms."""
        first, second = dtypes = [factor.dtype for factor in self.factors]
        total, product = self.update.buffer.dtype, self.product.dtype
        if total is FLOAT32 and len(others := set(dtypes) - _BYTES) == 1:  # a 16-bit float holds any byte
            return (half, half) if (half := others.pop()).is_half else None
        if not (total.is_integer and {first, second} <= _BYTES):
            return None
        products = [a * b for a in first.limits for b in second.limits]
        wraps_alike = product.size >= total.size or all(product.holds(each) for each in products)
        fits = total.size <= INT32.size or most_terms * max(map(abs, products)) <= INT32.limits[1]
        return (first, second) if wraps_alike and fits else None


def _is_widened(cast: ir.Cast) -> bool:
    narrow = cast.value.dtype
    return narrow.size < cast.dtype.size and (narrow in _BYTES or (narrow.is_half and cast.dtype is FLOAT32))


def masked_load(value: ir.Expr) -> tuple[ir.Load, list[ir.Expr]] | None:
    """For an element of a tensor, or zero unless some tests of indices hold: those. Its index is safe regardless."""
    match value:
        case ir.Load(indices=(_, *_)) if not may_fault(value):
            return value, []
        case ir.Select(test, then, zero) if zero == build.const(0, zero.dtype) and (inner := masked_load(then)):
            if traversal.is_arithmetic((test, *inner[0].indices)):
                return inner[0], [*traversal.conjuncts(test), *inner[1]]
    return None
