"""Takes the slack out of slices whose bounds are known only as the kernel runs.

`k[j0:j0 + 64]` may be cut short by the end of `k`. So its length is a formula, and a tensor that is made from it has
room for all of `k`.
"""

from dataclasses import replace
from typing import TypeVar

from hybrid.analysis.bounds import greatest, least, proves, proves_between
from hybrid.analysis.places import Guard, Path, Place, access_paths, loops_on, map_nested, map_statements
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.regions import limits
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.linear import Linear
from hybrid.ir.rebuilding import map_operands, renamed, replace_expr, transform
from hybrid.ir.traversal import (
    Access,
    allocated,
    bounds_of,
    conjuncts,
    find,
    is_arithmetic,
    jumps,
    loops_in,
    may_fault,
    touched,
    variables,
    vars_of,
    written,
)
from hybrid.transforms.passes.checks import without_proved_checks
from hybrid.transforms.passes.simplify import simplify_block, simplify_expr

_Node = TypeVar("_Node", bound=ir.Expr | ir.Stmt)


def fix_lengths(program: ir.Program) -> ir.Program:
    """Where a block asserts that a length is a constant, its loops count to that constant.

        for j in range(n):                  for j in range(64):
            s[j] = k[first + j]                 s[j] = k[min(first, len(k) - 64) + j]
        assert n == 64                      assert n == 64

    No index relies on the assertion: the clamps change nothing where it holds, and keep them in range where it fails.
    """

    def visit(block: ir.Block, place: Place) -> ir.Block:
        for stmt in block:
            for test in conjuncts(stmt.condition) if isinstance(stmt, ir.Assert) and stmt in block else ():
                match test:
                    case ir.Op("eq", (ir.Const() as value, ir.Op() as length)):
                        block = _with_length(place, block, block.index(stmt), length, value)
                    case ir.Op("eq", (ir.Op() as length, ir.Const() as value)):
                        block = _with_length(place, block, block.index(stmt), length, value)
        return tuple(map_nested(stmt, place, visit) for stmt in block)

    return replace(program, body=visit(program.body, Place(program)))


def _with_length(place: Place, block: ir.Block, assertion: int, length: ir.Op, value: ir.Const) -> ir.Block:
    if length.dtype is not INT64 or not is_arithmetic(length) or length not in bounds_of(loops_in(block)):
        return block
    own, first = allocated(block), assertion
    while first and _goes_unseen(block[first - 1], own):
        first -= 1
    result, fact = list(block[:first]), Guard(build.op("eq", length, value))
    for stmt in block[first:]:
        if isinstance(stmt, ir.Assert) or (changed := replace_expr(stmt, length, value)) == stmt:
            result.append(stmt)
            continue
        for new in without_proved_checks(simplify_block((changed,), place.ranges), place):
            result.append(clamped := _clamped(place, fact, new))
            sites = (site for access, path in access_paths((clamped,)) for site in _axes(access, path))
            if not all(proves_between(place.within(*path), build.ZERO, at, extent) for at, extent, path in sites):
                return block
    return tuple(result)


def _goes_unseen(stmt: ir.Stmt, own: set[ir.Buffer]) -> bool:
    """Whether what it computes makes no difference if a later assertion fails."""
    if isinstance(stmt, ir.Assert):
        return is_arithmetic(stmt.condition)
    endless = find(stmt, ir.While)
    return written((stmt,)) <= own and not (may_fault(stmt) or jumps((stmt,)) or endless)


def _axes(access: Access, path: Path) -> list[tuple[ir.Expr, ir.Expr, Path]]:
    return [(index, extent, path) for index, extent in zip(access.indices, access.buffer.shape, strict=True)]


def _clamped(place: Place, fact: Guard, nest: ir.Stmt) -> ir.Stmt:
    """With the start of each run of elements held so far in that the whole run fits, if the fact says that it does."""
    moving = vars_of(loops_in((nest,)))

    def index_within(index: ir.Expr, extent: ir.Expr, inside: Place) -> ir.Expr:
        if not is_arithmetic(index) or proves_between(inside, build.ZERO, index, extent):
            return index
        form = Linear.of(index)
        along = Linear({term: factor for term, factor in form.terms.items() if variables(term) & moving}).expr()
        start, (low, high) = linear.sub(index, along), inside.ranges.interval(along)
        held = greatest(place, least(place, start, linear.sub(extent, high + 1)), build.const(-low))
        return linear.add(held, along) if proves(place.within(fact), build.op("eq", held, start)) else index

    def statement(stmt: ir.Stmt, inside: Place) -> ir.Stmt:
        def change(node: _Node) -> _Node:
            if not isinstance(node, ir.Load | ir.Store | ir.Update):
                return node
            axes = zip(node.indices, node.buffer.shape, strict=True)
            return replace(node, indices=tuple(index_within(index, extent, inside) for index, extent in axes))

        return change(map_operands(stmt, lambda operand: transform(operand, change)))

    return map_statements((nest,), place, statement)[0]


def trim_tensors(program: ir.Program) -> ir.Program:
    """A temporary of which at most the first half is ever used along an axis is cut down to that part."""
    sites: dict[ir.Buffer, list[tuple[Access, Path]]] = {b: [] for b in allocated(program.body) if b.shape}
    for access, path in access_paths(program.body) if sites else ():
        sites.get(access.buffer, []).append((access, path))
    trimmed: dict[ir.Buffer, ir.Buffer] = {}
    for buffer, uses in sites.items():
        if uses and not (buffer.scope or buffer.strides or any(isinstance(use, ir.Window) for use, _ in uses)):
            axes = zip(buffer.shape, zip(*(_axes(*use) for use in uses), strict=True), strict=True)
            shape = tuple(_extent_in_use(program, extent, [(at, path) for at, _, path in on]) for extent, on in axes)
            trimmed |= {buffer: replace(buffer, shape=shape)} if shape != buffer.shape else {}
    return replace(program, body=renamed(program.body, trimmed)) if trimmed else program


def _extent_in_use(program: ir.Program, extent: ir.Expr, sites: list[tuple[ir.Expr, Path]]) -> ir.Expr:
    ends = [loop.stop for at, path in sites for loop in loops_on(path) if loop.var in variables(at)]
    is_whole = any((loop.var, loop.stop) == (at, extent) for at, path in sites for loop in loops_on(path))
    is_data = any(touched(end) and variables(end) & {size for size, _ in program.sizes} for end in ends)
    if is_whole or is_data or not all(is_arithmetic(at) for at, _ in sites):
        return extent
    stops = (simplify_expr(stop, Ranges.of(program)) for stop in limits(Place(program), sites)[1])
    used = min((stop.value for stop in stops if isinstance(stop, ir.Const)), default=0)
    return ir.Const(used) if 1 < used <= Ranges.typical(program).interval(extent)[1] // 2 else extent
