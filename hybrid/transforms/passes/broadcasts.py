"""Versions a loop over operands whose lengths are data, any of which may turn out to be 1 and be repeated.

for i in range(n):                            if m != n:
    y[i] = a[i] + b[0 if m != n else i]           (the same)
                                              else:
                                                  for i in range(n): y[i] = a[i] + b[i]
"""

from dataclasses import replace
from functools import partial, reduce

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, clone, map_blocks, replace_each
from hybrid.ir.traversal import accesses, find, jumps, loops_in, may_fault, touched, unstable, variables, vars_of


def version_broadcasts(program: ir.Program) -> ir.Program:
    names = Names(program)

    def visit(block: ir.Block) -> ir.Block:
        return tuple(map(versioned, block))

    def versioned(stmt: ir.Stmt) -> ir.Stmt:
        if not (isinstance(stmt, ir.For) and (repeats := _repeats(stmt))):
            return map_blocks(stmt, visit)
        tests = dict.fromkeys(each.condition for each in repeats)
        fast = replace_each(stmt, ir.Select, lambda each: each.otherwise if each.condition in tests else each)
        slow = replace_each(clone((stmt,), names), ir.For, lambda loop: replace(loop, hint=""))
        return ir.If(reduce(partial(build.op, "or"), tests), slow, (versioned(fast),), span=stmt.span)

    return replace(program, body=visit(program.body)) if _choices(program.body) else program


def _choices(block: ir.Block) -> list[ir.Select]:
    """Of an index or 0, by lengths that are data."""
    selects = find([index for access in accesses(block) for index in access.indices], ir.Select)
    return [each for each in selects if each.then == build.ZERO and _compares_lengths(each.condition)]


def _compares_lengths(test: ir.Expr) -> bool:
    read = touched(test)
    return bool(read) and not may_fault(test) and not any(buffer.shape for buffer in read)


def _repeats(loop: ir.For) -> list[ir.Select]:
    """Those that are the same throughout, if the loop's own index is among them."""
    if loop.fixed or not (choices := _choices(loop.body)) or jumps(loop.body):
        return []
    changing, moving = unstable((loop,)), vars_of(loops_in((loop,)))
    fixed = [each for each in choices if not (touched(each.condition) & changing or variables(each.condition) & moving)]
    return fixed if any(loop.var in variables(each.otherwise) for each in fixed) else []
