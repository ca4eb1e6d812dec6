"""The rewrite that takes the branches on data out of a loop, for data that no processor can predict."""

from dataclasses import dataclass, replace
from functools import partial

from hybrid.analysis.bounds import is_in_range
from hybrid.analysis.places import Place, map_nested
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import Names, map_operands, replace_each
from hybrid.ir.traversal import accesses, allocated, find, is_arithmetic, may_fault, statements, touched, written
from hybrid.transforms.rewrites.step import Step, replace_loop

_Latest = dict[ir.Load, ir.Expr]  # the value that each element has been given


@dataclass(frozen=True)
class ConvertIfs(Step):
    """Both arms of a branch on data are computed, and selects choose between their results.

        if a[i] == b[j]:                  same = d[i - 1, j - 1]
            d[i, j] = d[i - 1, j - 1]     other = d[i, j - 1] + 1
        else:                             d[i, j] = same if a[i] == b[j] else other
            d[i, j] = d[i, j - 1] + 1

    A branch stays if it guards a load that may be out of range, or if it may leave an element of a tensor unwritten.
    """

    summary = "compute both arms of the branches in {loop}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names, readers = Names(program), list[ir.Stmt]()

        def visit(block: ir.Block, place: Place) -> ir.Block:
            result = list[ir.Stmt]()
            for stmt in block:
                flat = _flattened(stmt, names) if _chooses_by_data(stmt) and _is_harmless(stmt, place) else ()
                readers.extend(flat)
                result += flat or (map_nested(stmt, place, visit),)
            return tuple(result)

        converted = replace_loop(program, self.loop, map_nested(loop, place, visit))
        if not readers:
            raise self.refusal("it has no branch on data whose arms are both safe to compute", loop)
        self.require_written(converted, readers, loop)
        return converted


def _chooses_by_data(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.If):
        return bool(touched(stmt.condition))
    choices = (choice for choice in find(stmt, ir.Select) if touched(choice.condition))
    return any(buffer.shape for choice in choices for buffer in touched((choice.then, choice.otherwise)))


def _is_harmless(stmt: ir.Stmt, place: Place) -> bool:
    """Whether all of it can run, and each buffer that it writes is used at one element from its first store on."""
    inside = list(statements((stmt,)))
    if may_fault(stmt) or not all(isinstance(each, ir.Allocate | ir.Store | ir.If) for each in inside):
        return False
    if any(buffer.shape for buffer in allocated((stmt,))) or not all(is_arithmetic(u.indices) for u in accesses(stmt)):
        return False
    tensors = {buffer for buffer in written((stmt,)) if not ir.in_register(place.program, buffer)}
    elements = {ir.Load(each.buffer, each.indices) for each in inside if isinstance(each, ir.Store)}
    return (
        len(elements) == len(written((stmt,)))
        and tensors <= _always_written((stmt,))
        and not _rereads((stmt,), elements, set())
        and all(is_in_range(place, ir.Load(*at)) for at in {(use.buffer, use.indices) for use in accesses(stmt)})
    )


def _always_written(block: ir.Block) -> set[ir.Buffer]:
    branches = (
        _always_written(each.then) & _always_written(each.otherwise) for each in block if isinstance(each, ir.If)
    )
    return {each.buffer for each in block if isinstance(each, ir.Store)}.union(*branches)


def _rereads(block: ir.Block, elements: set[ir.Load], stored: set[ir.Buffer]) -> bool:
    """Whether a buffer is read after a store to it, other than at the stored element as that is spelled."""
    for stmt in block:
        loads = find(stmt.condition if isinstance(stmt, ir.If) else stmt, ir.Load)
        if any(load.buffer in stored and load not in elements for load in loads):
            return True
        if isinstance(stmt, ir.If) and any(_rereads(arm, elements, stored) for arm in (stmt.then, stmt.otherwise)):
            return True
        stored = stored | written((stmt,))
    return False


def _flattened(stmt: ir.Stmt, names: Names) -> ir.Block:
    """Each value gets a scalar of its own, and the stores come last."""
    ahead: list[ir.Stmt] = []

    def named(value: ir.Expr, name: str = "arm") -> ir.Load:
        scalar = ir.Buffer(names.fresh(name), value.dtype)
        ahead.extend((ir.Allocate(scalar), ir.Store(scalar, (), value, span=stmt.span)))
        return ir.Load(scalar)

    def eager(expr: ir.Expr) -> ir.Expr:
        expr = map_operands(expr, eager)
        if not isinstance(expr, ir.Select):
            return expr
        then, otherwise = (named(arm) if touched(arm) else arm for arm in (expr.then, expr.otherwise))
        return replace(expr, then=then, otherwise=otherwise)

    def run(block: ir.Block, latest: _Latest) -> _Latest:
        latest = dict(latest)
        current = partial(replace_each, kind=ir.Load, change=lambda load: latest.get(load, load))
        for each in block:
            if isinstance(each, ir.Store):
                latest[ir.Load(each.buffer, each.indices)] = named(eager(current(each.value)), each.buffer.name)
            elif isinstance(each, ir.If):
                taken = named(eager(current(each.condition)), "taken")
                then, otherwise, own = run(each.then, latest), run(each.otherwise, latest), allocated((each,))
                for at in then | otherwise:
                    if at.buffer not in own and then.get(at) != otherwise.get(at):
                        latest[at] = named(ir.Select(taken, then.get(at, at), otherwise.get(at, at)), at.buffer.name)
        return latest

    results = run((stmt,), {})
    return *ahead, *(ir.Store(at.buffer, at.indices, value, span=stmt.span) for at, value in results.items())
