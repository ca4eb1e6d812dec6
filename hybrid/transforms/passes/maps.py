"""Replaces a tensor that only names a cheap formula by that formula.

Array code makes one for each step of an expression. A backward pass would recompute each, and give it a cotangent.
"""

from collections.abc import Callable
from dataclasses import replace

from hybrid.analysis.places import access_paths, loops_on
from hybrid.analysis.regions import Map, as_map
from hybrid.ir import nodes as ir
from hybrid.ir.operators import COSTLY, OPERATORS
from hybrid.ir.rebuilding import map_accesses, map_blocks
from hybrid.ir.traversal import find, is_arithmetic, may_fault, node_count, touched, variables, vars_of, written
from hybrid.transforms.passes.scalars import remove_unread
from hybrid.transforms.passes.simplify import simplify

_LARGEST = 80  # nodes


def inline_index_maps(program: ir.Program) -> ir.Program:
    """For tensors of integers such as `np.arange` makes, whose formulas tell the planner their ranges and strides."""
    return inline_maps(program, lambda value: value.dtype.is_integer and not touched(value))


def inline_maps(program: ir.Program, is_wanted: Callable[[ir.Expr], bool] = lambda _: True) -> ir.Program:
    def visit(block: ir.Block) -> ir.Block:
        stmts, uses = list(block), [touched(stmt) for stmt in block]
        for buffer in [stmt.buffer for stmt in block if isinstance(stmt, ir.Allocate) and stmt.buffer.shape]:
            users = [at for at, used in enumerate(uses) if buffer in used]
            whole = as_map(stmts[users[0]]) if users[1:] else None
            if not (whole and whole.buffer == buffer and is_wanted(whole.value)):
                continue
            if _pays(whole, stmts[users[0] + 1 : users[-1] + 1]):
                for at in users[1:]:
                    stmts[at] = _inlined(stmts[at], whole)
                    uses[at] = touched(stmts[at])
        return tuple(map_blocks(stmt, visit) for stmt in stmts)

    body = visit(program.body)
    return program if body == program.body else simplify(remove_unread(replace(program, body=body)))


def _inlined(stmt: ir.Stmt, whole: Map) -> ir.Stmt:
    return map_accesses(stmt, whole.buffer, lambda load: whole.at(load.indices))


def _pays(whole: Map, stretch: list[ir.Stmt]) -> bool:
    """Whether it is arithmetic on indices, or else each of its elements is read at most once."""
    value, reads = whole.value, access_paths(stretch, whole.buffer)
    if {whole.buffer, *touched(value)} & written(stretch) or whole.buffer in touched(value):
        return False
    if not all(isinstance(read, ir.Load) and is_arithmetic(read.indices) for read, _ in reads):
        return False
    if may_fault(value) or node_count(value) > _LARGEST:
        return False
    if any(OPERATORS[op.name].cost >= COSTLY for op in find(value, ir.Op)):
        return False
    is_once = all(vars_of(loops_on(path)) <= variables(load.indices) for load, path in reads)
    return (is_once and len(reads) == 1) or (not touched(value) and (is_once or value.dtype.is_integer))
